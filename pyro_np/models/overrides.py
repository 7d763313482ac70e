"""Introspection of a user's subclass: the methods that it overrides, and the Pyro sites that it changes or adds."""

from collections.abc import Callable

import torch
from pyro import poutine
from torch import Tensor

from .. import modes
from ..batch import Batch
from ..infer.sites import Site, get_random_sites
from ..seeding import use_seed
lazy from .process import NeuralProcess

#: `check_model` subsamples the targets to at most this many, which bounds its cost.
_MAX_CHECKED_POINTS = 64
#: The relative and absolute tolerance between two log densities: float32 rounding error.
_LOG_PROB_TOLERANCE = 1e-5
#: The points of the dummy task that `find_param_sites` traces. With one, batch statistics would be undefined.
_NUM_DUMMY_POINTS = 2


def is_overridden(net: NeuralProcess, method: str) -> bool:
    """Whether the method named `method` is defined outside pyro_np."""
    return not str(getattr(net, method).__module__).startswith("pyro_np.")


def get_inherited_method(net: NeuralProcess, method: str) -> Callable:
    """The first definition of `method` by pyro_np in the method resolution order, bound to `net`."""
    owner = next(cls for cls in type(net).__mro__ if cls.__module__.startswith("pyro_np.") and method in vars(cls))
    return getattr(owner, method).__get__(net)


@torch.no_grad()
def check_model(net: NeuralProcess, batch: Batch) -> None:
    """Raise unless an overridden `model` has the density of the inherited one, which `predict` implements.

    It samples the inherited model once, replays those values in the override, and compares each site's log density.
    """
    x_context, y_context, context_mask = (values.detach() for values in batch.context)
    stride = 1 + batch.x_target.shape[1] // _MAX_CHECKED_POINTS
    x_target = batch.x_target.detach()[:, ::stride]
    target_mask = batch.target_mask[:, ::stride]
    with use_seed(0, net.device), poutine.block(), modes.parameters_hidden.set(True):
        unobserved = Batch(x_context, y_context, x_target, None, context_mask, target_mask)
        expected_sites = _trace_sites(get_inherited_method(net, "model"), unobserved, {})
        latents = {name: site["value"] for name, site in expected_sites.items()}
        y_target = latents.pop("y", x_target.new_zeros(*x_target.shape[:2], net.y_dim))
        observed = Batch(x_context, y_context, x_target, y_target.to(x_target.device), context_mask, target_mask)
        actual_sites = _trace_sites(net.model, observed, latents)
    for name in sorted(actual_sites.keys() | expected_sites.keys()):
        if not _have_equal_density(actual_sites.get(name), expected_sites.get(name)):
            raise ValueError(
                f"{type(net).__name__}.model changes the site {name!r}, which predict does not read from model; "
                "expected the change in prior, decode or a Likelihood. "
                "pyro.infer.Predictive(net.model) samples any model"
            )


def find_param_sites(net: NeuralProcess) -> dict[str, Tensor]:
    """The unconstrained values of the `pyro.param` sites that a subclass's model reads, other than module parameters.

    They are found by tracing the model on a dummy task.
    """
    if all(type(module).__module__.startswith(("pyro_np.", "torch.")) for module in net.modules()):
        return {}
    x = net.scaling.x_shift.to(net.dtype).expand(1, _NUM_DUMMY_POINTS, -1)
    y = x.new_full((1, _NUM_DUMMY_POINTS, net.y_dim), net.likelihood.placeholder)
    with use_seed(0, net.device), net.evaluating(), poutine.block(), modes.parameters_hidden.set(True):
        nodes = poutine.trace(net.model, param_only=True).get_trace(Batch(x, y, x, y)).nodes
    module_parameter_ids = {id(parameter) for parameter in net.parameters()}
    params = {name: site["value"].unconstrained() for name, site in nodes.items() if site["type"] == "param"}
    return {name: value for name, value in params.items() if id(value) not in module_parameter_ids}


def _trace_sites(model: Callable, batch: Batch, values: dict[str, Tensor]) -> dict[str, Site]:
    """The random sites of `model(batch)`, conditioned on `values`."""
    return get_random_sites(poutine.trace(poutine.condition(model, values)).get_trace(batch))


def _have_equal_density(actual_site: Site | None, expected_site: Site | None) -> bool:
    if actual_site is None or expected_site is None:
        return False
    actual = actual_site["fn"].log_prob(actual_site["value"])
    expected = expected_site["fn"].log_prob(expected_site["value"])
    if actual.shape != expected.shape:
        return False
    return torch.allclose(actual.to(expected), expected, rtol=_LOG_PROB_TOLERANCE, atol=_LOG_PROB_TOLERANCE)
