"""Results do not depend on the caller's autograd or autocast mode."""

import copy

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import SineTasks, fit_briefly, flatten_parameters, make_network, make_random_batch


@pytest.mark.parametrize(
    "compute_estimate",
    [
        lambda net, guide, batch: pnp.TaskImportance(net.model, guide, 4).run(batch).log_weights,
        lambda net, guide, batch: pnp.AnnealedImportance(net.model, 2, 2, 1).run(batch).log_weights,
        lambda net, guide, batch: pnp.AnnealedImportance(net.model, 2, 2, 1).bracket(batch).upper,
        lambda net, guide, batch: pnp.evaluate(net, batch, guide)["joint/all"].value,
        lambda net, guide, batch: pnp.evaluate(net, batch, annealing_steps=2, points="all")["joint/all"].value,
        lambda net, guide, batch: pnp.inference_gaps(net, batch, guide, steps=2).best_elbo,
    ],
    ids=["importance", "annealing", "bracket", "evaluate", "evaluate-annealed", "gaps"],
)
def test_estimates_are_equal_in_inference_mode(compute_estimate):
    net = make_network()
    guide = pnp.guides.OnPrior(net)
    torch.nn.init.normal_(guide.encoder.head.last.bias)
    estimates = []
    for enabled in True, False:
        torch.manual_seed(0)
        with torch.inference_mode(enabled):
            estimates.append(compute_estimate(net, guide, make_random_batch()))
    assert_close(*estimates)


@pytest.mark.parametrize("enter_mode", [lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad])
def test_fit_gives_equal_parameters_in_every_mode(enter_mode):
    net = make_network("attn-np")
    reference = copy.deepcopy(net)
    fit_briefly(reference, SineTasks())
    with enter_mode():
        fit_briefly(net, SineTasks())
    assert torch.equal(flatten_parameters(net), flatten_parameters(reference))
