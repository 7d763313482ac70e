"""Plots of reports and training histories."""

import pyro_np as pnp
from tests.support import fit_briefly, make_network

TASKS = pnp.data.GPTasks()


def test_history_plot_shows_the_log_likelihood():
    history = fit_briefly(make_network(), TASKS)
    assert list(history.plot().lines[0].get_ydata()) == history["log_likelihood"]


def test_report_plots_show_the_reported_values():
    net = make_network()
    report = pnp.evaluate(net, TASKS, net.guide, num_batches=2)
    assert list(pnp.plot.calibration(report).lines[1].get_ydata()) == list(report.calibration.values())
    assert len(pnp.plot.latent_scales(report).lines[0].get_ydata()) == 6
    assert pnp.plot.sweep({1: report}, "guide_kl").lines[0].get_ydata() == report["guide_kl"].value
