"""Outside its training ranges, a network either predicts correctly or raises."""

import pyro
import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import SineTasks, compute_rmse, fit_briefly, make_network, predict_batch

X = torch.linspace(-2, 2, 9)


@pytest.mark.parametrize("name", ["gp-rbf/np", "gp-rbf/attn-np", "gp-rbf/conv-cnp"])
def test_out_of_range_y_is_rejected_unless_extrapolate_is_set(name):
    net = pnp.pretrained(name)
    with pytest.raises(ValueError, match=r"y_context holds .* extrapolate=True"):
        net.predict(X, 1000 + X.sin(), X)
    assert net.predict(X, 1000 + X.sin(), X, extrapolate=True).mean.isfinite().all()


def test_out_of_range_x_is_rejected_except_by_a_convolutional_network():
    with pytest.raises(ValueError, match="x_target holds 3"):
        pnp.pretrained("gp-rbf/attn-np").predict(X, X.sin(), X + 5)
    net = pnp.pretrained("gp-rbf/conv-cnp")
    assert_close(net.predict(X + 50, X.sin(), X + 50).mean, net.predict(X, X.sin(), X).mean, atol=1e-3, rtol=0)


def test_large_context_is_rejected_except_with_mean_pooling():
    x = torch.linspace(-2, 2, 500)
    with pytest.raises(ValueError, match="a context has 500 points"):
        pnp.pretrained("gp-rbf/conv-cnp").predict(x, x.sin(), X)
    mean = pnp.pretrained("gp-rbf/np").predict(x, x.sin(), X).mean[:, 0]
    assert (mean - X.sin()).abs().max() < 0.3


def test_ranges_grow_with_training_are_saved_and_do_not_restrict_evaluate(tmp_path):
    net = make_network()
    fit_briefly(net, SineTasks())
    shifted_tasks = SineTasks(offset=3)
    assert pnp.evaluate(net, shifted_tasks.batch(2))["rmse"].value > 1
    with pytest.raises(ValueError, match="y_context"):
        predict_batch(net, shifted_tasks.batch(2))

    fit_briefly(net, shifted_tasks, out=tmp_path)
    assert pnp.load(tmp_path).ranges == net.ranges
    assert [bound for (bound,) in net.ranges.y] == pytest.approx([-1, 4], abs=0.01)


def test_fit_does_not_rescale_a_network_trained_by_svi():
    net = make_network()
    pyro.infer.SVI(net.model, None, pyro.optim.Adam({}), pnp.MLNP(2)).step(SineTasks(offset=3).batch(4))
    fit_briefly(net, SineTasks(offset=3))
    assert net.scaling.y_shift == 0


@pytest.mark.parametrize("tasks", [SineTasks(5000, 1000), SineTasks(5, 1e-4)])
def test_second_fit_in_different_units_is_rejected(tasks):
    net = make_network("cnp")
    fit_briefly(net, SineTasks(offset=5))
    with pytest.raises(ValueError, match="expected the same units"):
        fit_briefly(net, tasks)


def test_poisson_network_learns_large_counts_and_rejects_negative_ones():
    class CountTasks(SineTasks):
        def sample(self, num_tasks, generator, split="train"):
            rates = super().sample(num_tasks, generator, split)
            y_context = torch.poisson(rates.y_context, generator)
            y_target = torch.poisson(rates.y_target, generator)
            return pnp.Batch(rates.x_context, y_context, rates.x_target, y_target)

    net = pnp.CNP(1, 1, width=32, likelihood="poisson")
    tasks = CountTasks(offset=3000, amplitude=300)
    pnp.fit(net, tasks, steps=200, progress=False)
    assert compute_rmse(net, tasks) < 150  # A constant prediction has an RMSE of 220.
    with pytest.raises(ValueError, match="y holds -5"):
        net.predict([0.0, 1.0], [3000.0, -5.0], X)
