"""An interactive plot whose context points are edited with the mouse."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
lazy from matplotlib.axes import Axes
lazy from matplotlib.backend_bases import MouseButton, MouseEvent

from ..batch import Batch
from ..models import NeuralProcess
from .canvas import get_or_create_axes
from .predictions import curves

#: The distance, in pixels, within which a click selects a point.
_PICK_RADIUS = 12
#: Function samples drawn for a latent network.
_NUM_SAMPLES = 5


class Explorer:
    """Click to add a context point, drag to move it, and right-click to remove it.

    For a network with one input and one output. It needs an interactive backend: a window, or
    `%matplotlib widget` in a notebook. `points` is the list of (x, y), and `ax` the axes.
    """

    def __init__(
        self,
        net: NeuralProcess,
        points: Sequence[tuple[float, float]] = (),
        ax: Axes | None = None,
        *,
        x_range: tuple[float, float] = (-2, 2),
        y_range: tuple[float, float] = (-2, 2),
    ) -> None:
        self.net = net
        self.points = list(points)
        self.ax = get_or_create_axes(ax)
        self._x_range = x_range
        self._y_range = y_range
        self._dragged_index: int | None = None
        for name in "button_press_event", "motion_notify_event", "button_release_event":
            # matplotlib holds a method only weakly; the lambda keeps the explorer alive with its figure.
            self.ax.figure.canvas.mpl_connect(name, lambda event: self._handle_event(cast(MouseEvent, event)))
        self._redraw()

    def _handle_event(self, event: MouseEvent) -> None:
        if event.name == "button_release_event":
            self._dragged_index = None
        is_panning_or_zooming = self.ax.get_navigate_mode() is not None
        if event.inaxes is not self.ax or is_panning_or_zooming:
            return
        assert event.xdata is not None and event.ydata is not None
        position = (float(event.xdata), float(event.ydata))
        if event.name == "button_press_event":
            picked_index = self._pick_point(event.x, event.y)
            if event.button == MouseButton.RIGHT and picked_index is not None:
                del self.points[picked_index]
                self._dragged_index = None
                self._redraw()
            elif event.button == MouseButton.LEFT:
                if picked_index is None:
                    picked_index = len(self.points)
                    self.points.append(position)
                self._dragged_index = picked_index
        if self._dragged_index is not None:
            self.points[self._dragged_index] = position
            self._redraw()

    def _pick_point(self, x: float, y: float) -> int | None:
        """The index of the point nearest to the display coordinates (x, y), if it is within `_PICK_RADIUS`."""
        display_points = self.ax.transData.transform(np.reshape(self.points, (-1, 2)))
        distances = np.linalg.norm(display_points - (x, y), axis=1)
        return int(distances.argmin()) if (distances < _PICK_RADIUS).any() else None

    def _redraw(self) -> None:
        points = torch.tensor(self.points, dtype=torch.float64).view(1, len(self.points), 2)
        x, y = points.split(1, dim=-1)
        for artist in [*self.ax.lines, *self.ax.collections, *self.ax.patches]:
            artist.remove()
        samples = _NUM_SAMPLES if self.net.latent_dim else 0  # Autoregressive samples are too slow to follow a drag.
        curves(self.net, Batch(x, y, x), ax=self.ax, samples=samples, x_range=self._x_range, legend=False)
        self.ax.set(xlim=self._x_range, ylim=self._y_range)
        self.ax.legend(fontsize="small", ncols=4, loc="upper center")
        self.ax.figure.canvas.draw_idle()
