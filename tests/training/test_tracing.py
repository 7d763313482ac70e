"""Each traced step equals the eager one. Tracing is on fake tensors, so it also proves that no value is read."""

import copy

import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np import modes
from pyro_np.guides import GUIDES
from pyro_np.seeding import use_seed
from pyro_np.training.estimators.host import BatchValidator, replace_pyro_elbo
from pyro_np.training.estimators.step import StepProgram, apply_sums
from pyro_np.training.estimators.tracing import ModuleState, trace_gradients, trace_update
from pyro_np.training.optimizer import Optimizer
from pyro_np.training.validation import get_guide
from tests.support import LATENT_MODELS, make_network, make_random_batch

OBJECTIVES = {
    "elbo": lambda: Trace_ELBO(2, max_plate_nesting=2, vectorize_particles=True),
    "mean-field": lambda: TraceMeanField_ELBO(max_plate_nesting=2),
    "ml": lambda: pnp.MLNP(4),
    "ml-all": lambda: pnp.MLNP(4, grad_particles=None),
    "si": lambda: pnp.SINP(4),
    "si-em": lambda: pnp.SINP(4, "em", alpha=0.5, guide_update="wake"),
}
#: Network, objective and guide. Every pair of a network and a kind of objective occurs, and every guide.
CASES = [
    *((name, "ml", None) for name in ("cnp", "attn-cnp", "conv-cnp", "tnp")),
    *((name, objective, None) for name in LATENT_MODELS for objective in ("mean-field", "ml", "si")),
    ("cnp", "mean-field", None),
    ("np", "elbo", None),
    ("np", "ml-all", None),
    ("np", "si", "on-prior"),
    ("np", "si-em", "amortised"),
    ("np", "mean-field", "flow"),
    ("attn-np", "ml", "amortised"),
    ("conv-np", "elbo", "on-prior"),
]


@pytest.fixture(autouse=True)
def hide_parameters():
    with modes.parameters_hidden.set(True):
        yield


def make_program(name, objective_name, guide_name=None, **options):
    net = make_network(name, 1, 2, **options).double()
    guide = GUIDES[guide_name](net) if guide_name else None
    objective = OBJECTIVES[objective_name]()
    program = StepProgram(net, get_guide(net, objective, guide), objective)
    with torch.no_grad():  # A new guide equals the prior, where many gradients are zero.
        for parameter in ModuleState(program).parameters():
            parameter.add_(torch.randn_like(parameter) / 20)
    return program


def assert_trace_matches_eager(program):
    """Trace on one batch, and compare on a padded one with other values and masks."""
    parameters = list(ModuleState(program).parameters())
    example = make_random_batch(1, 2, num_context=8, num_targets=9, ragged=False).including_context()
    batch = make_random_batch(1, 2).including_context()
    grid_shape = BatchValidator(program.net).validate(batch)
    traceable = replace_pyro_elbo(program)
    traceable.compute_sums(example, parameters)  # As in `fit`, the objective has found the plates before it is traced.
    graph = trace_gradients(traceable, parameters, example, grid_shape)

    with use_seed(1):
        expected = program.compute_sums(batch, parameters)
    with use_seed(1), torch.no_grad():
        actual = graph(*ModuleState(program).get_tensors().values(), *batch.pad(8, 17).get_tensors().values())
    assert_close(actual, expected, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "objective_name", "guide_name"), CASES)
def test_traced_gradient_equals_the_eager_one(name, objective_name, guide_name):
    assert_trace_matches_eager(make_program(name, objective_name, guide_name))


@pytest.mark.slow
def test_subsampled_particles_are_traced(monkeypatch):
    monkeypatch.setattr(pnp.infer.objective, "_SMALL_RUN_DIVISOR", 2**30)
    assert_trace_matches_eager(make_program("np", "si"))


@pytest.mark.parametrize("name", ["conv-cnp", "conv-np"])
def test_larger_grid_changes_no_density(name):
    net = make_network(name).double()
    batch = make_random_batch()
    (length,) = BatchValidator(net).validate(batch)

    def compute_log_prob():
        known = net.prepare(batch)
        z = known.prior.mean if net.latent_dim else None
        return known.likelihood(z).log_prob(known.y_target).where(known.observed, 0)

    with modes.grid_shape.set((length + 16,)):
        actual = compute_log_prob()
    assert_close(actual, compute_log_prob())


def test_traced_update_follows_the_learning_rate_and_skips_nonfinite_steps():
    optimizer = Optimizer([torch.randn(16, 20), torch.randn(5)], adam_rate=0.1, muon_rate=0.2, clip=1.0)
    reference = copy.deepcopy(optimizer)

    def draw_sums():
        return [torch.randn(()), torch.tensor(7), torch.randn(16, 20), torch.randn(5)]

    graph = trace_update(optimizer, draw_sums(), torch.tensor(1.0))
    for rate in 0.5, 0.25:
        sums = draw_sums()
        loss = graph(*optimizer.parameters, *optimizer.state(), *sums, torch.tensor(rate))
        assert_close(loss, apply_sums(reference, sums, rate))
        sums[2][0, 0] = torch.inf
        assert graph(*optimizer.parameters, *optimizer.state(), *sums, torch.tensor(rate)).isnan()
    assert_close([*optimizer.parameters, *optimizer.state()], [*reference.parameters, *reference.state()])
