"""The interactive figure."""

import pytest
from matplotlib.backend_bases import MouseEvent

import pyro_np as pnp
from tests.support import make_network


def test_mouse_events_add_drag_and_remove_points():
    net = make_network()
    explorer = pnp.plot.Explorer(net)
    canvas = explorer.ax.figure.canvas

    def send_mouse_event(name, position, button=1):
        event = MouseEvent(name, canvas, *explorer.ax.transData.transform(position), button)
        canvas.callbacks.process(name, event)

    send_mouse_event("button_press_event", (1, 1))
    send_mouse_event("motion_notify_event", (-1, 0.5))
    send_mouse_event("button_release_event", (-1, 0.5))
    send_mouse_event("motion_notify_event", (0, 0))
    [(x, y)] = explorer.points
    assert (x, y) == pytest.approx((-1, 0.5), abs=0.02)

    [mean_line] = [line for line in explorer.ax.lines if line.get_label() == "mean"]
    expected = net.predict([[x]], [[y]], [[-2.0]], 64).mean.item()
    assert mean_line.get_ydata()[0] == pytest.approx(expected, abs=1e-5)

    send_mouse_event("button_press_event", (-1, 0.5), button=3)
    assert explorer.points == []
