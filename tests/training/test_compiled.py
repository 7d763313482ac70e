"""`fit(compile=...)`. All but one test run the traced graphs as they are, since the C++ compiler is slow."""

import json
import signal
from unittest.mock import Mock

import pyro
import pytest
import torch
from pyro.infer import TraceGraph_ELBO
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.seeding import use_seed
from pyro_np.training.estimators import GradientSteps, compilation, compiled
from tests.support import SineTasks, fit_briefly, flatten_parameters, make_network

TASKS = pnp.data.GPTasks()


@pytest.fixture
def graphs(monkeypatch):
    """Skip `torch.compile`, and collect the graphs that it would have received, as mocks that count their calls."""
    received = []

    def collect_graph(graph, device):
        received.append(Mock(wraps=graph))
        return received[-1]

    monkeypatch.setattr(compiled, "compile_graph", collect_graph)
    return received


@pytest.fixture
def short_runs_compile(monkeypatch):
    monkeypatch.setattr(compilation, "MIN_CPU_STEPS", 6)


def build_network(name="np", **options):
    with use_seed(0):
        return make_network(name, **options)


def train_network(name="np", *arguments, tasks=TASKS, **options):
    net = build_network(name)
    fit_briefly(net, tasks, *arguments, **options)
    return flatten_parameters(net)


def count_compiled_steps(graphs):
    """The calls of the update's graph, which is the last, less its warm-up call for each shape."""
    *gradient_graphs, update_graph = graphs
    return update_graph.call_count - len(gradient_graphs)


def send_interrupt(record):
    signal.raise_signal(signal.SIGINT)


def read_manifest(directory):
    return json.loads((directory / "model.json").read_text())


class BranchingNP(pnp.NP):
    def decode(self, features, z):
        return super().decode(features, z if z.sum() > 0 else -z)


@pytest.mark.slow
def test_compiled_run_matches_the_eager_one_and_resumes_exactly(tmp_path, monkeypatch):
    def train_tiny_network(**options):
        net = build_network(encoder_layers=1, decoder_layers=1, frequencies=0)
        fit_briefly(net, TASKS, "si", **options)
        return flatten_parameters(net)

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    rng_state = torch.get_rng_state()
    unbroken = train_tiny_network(compile=True)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.distributions.Distribution._validate_args
    assert_close(unbroken, train_tiny_network(compile=False), atol=1e-4, rtol=0)
    with pytest.raises(KeyboardInterrupt):
        train_tiny_network(compile=True, out=tmp_path, callback=send_interrupt)
    assert read_manifest(tmp_path)["run"]["compiled"]
    assert torch.equal(train_tiny_network(out=tmp_path, resume=True), unbroken)


@pytest.mark.slow
def test_changing_sizes_share_few_graphs_and_train_as_eager_steps_do(graphs, monkeypatch):
    monkeypatch.setattr(compilation, "_CPU_STEPS_PER_GRAPH", 0)
    options = dict(steps=30, recipe={"points": "all", "muon_rate": 0})
    assert_close(train_network("cnp", compile=True, **options), train_network("cnp", **options), atol=1e-4, rtol=0)
    assert len(graphs) == 8 + 1  # The optimizer has a graph of its own.
    assert count_compiled_steps(graphs) == 30


@pytest.mark.slow
@pytest.mark.parametrize(("name", "objective"), [("conv-cnp", "ml"), ("np", "elbo")])
def test_traced_run_trains_the_eager_weights(name, objective, graphs):
    assert_close(train_network(name, objective, compile=True), train_network(name, objective), atol=1e-4, rtol=0)
    assert count_compiled_steps(graphs) == 6


def test_batch_beyond_every_shape_runs_eagerly(graphs, monkeypatch):
    monkeypatch.setattr(compilation, "_SAMPLE_BATCH_COUNT", 1)
    assert_close(train_network("cnp", compile=True), train_network("cnp"), atol=1e-4, rtol=0)
    assert 0 < count_compiled_steps(graphs) < 6


@pytest.mark.slow
def test_callback_can_change_the_objective(graphs):
    def train_with_annealing(compile):
        objective = pnp.SINP(3)
        return train_network("np", objective, compile=compile, callback=lambda _: setattr(objective, "alpha", 1.0))

    assert_close(train_with_annealing(True), train_with_annealing(False), atol=1e-4, rtol=0)
    assert count_compiled_steps(graphs) == 2


def test_nonfinite_steps_change_no_weight(graphs):
    class OverflowingTasks(SineTasks):
        standardized = True

    net = build_network("cnp")
    initial_parameters = flatten_parameters(net)
    with pytest.raises(FloatingPointError, match="not finite for 6 steps"):
        fit_briefly(net, OverflowingTasks(amplitude=1e30), compile=True)
    assert torch.equal(flatten_parameters(net), initial_parameters)
    assert net.ranges is None
    assert count_compiled_steps(graphs) == 6


@pytest.mark.parametrize(
    ("build", "arguments", "reason"),
    [
        (lambda: BranchingNP(1, 1, width=8), {}, "reads a tensor's values"),
        (build_network, {"objective": TraceGraph_ELBO()}, "reads a tensor's values"),
        (build_network, {"objective": pnp.SINP(2, "em"), "m_steps": 2}, "m_steps=2"),
    ],
)
def test_untraceable_step_is_refused_with_the_reason(build, arguments, reason, graphs):
    with pytest.raises(ValueError, match=f"cannot compile the step.*{reason}"):
        fit_briefly(build(), TASKS, compile=True, **arguments)


def test_linear_network_is_refused(graphs):
    with pytest.raises(ValueError, match="cannot compile the step"):
        pnp.fit(build_network("linear-np"), TASKS, steps=2, batch_size=2, compile=True, progress=False)


def signed_line(x):
    is_positive = pyro.sample("is_positive", pyro.distributions.Bernoulli(0.3))
    slope, intercept = pyro.sample("coefficients", pyro.distributions.LogNormal(torch.zeros(2), 0.5).to_event(1))
    return pyro.sample("y", pyro.distributions.Normal((2 * is_positive - 1) * slope * x + intercept, 0.5).to_event(2))


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"x": torch.linspace(1, 0, 6)[:, None], "points": (2, 5)}])
def test_traced_sleep_phase_has_the_eager_losses(design, graphs):
    tasks = pnp.data.ProgramTasks(signed_line, **design)

    def train_guide(compile):
        with use_seed(0):
            net = pnp.ProgramNP(tasks, 16)
        history = fit_briefly(net, tasks, pnp.Sleep(), compile=compile)
        assert net.is_sleep_trained
        return history["loss"]

    assert_close(train_guide(compile=True), train_guide(compile=False), atol=1e-4, rtol=0)
    assert count_compiled_steps(graphs) > 3


def test_value_outside_the_support_is_refused_before_the_graph_runs(graphs):
    class NegatingSteps(GradientSteps):
        def train_on_batch(self, batch, rate_factor):
            return super().train_on_batch(batch.with_tensors({"y_target": -batch.y_target}), rate_factor)

    counts = torch.ones(2, 3, 1)
    batches = [pnp.Batch(counts, counts, counts, counts)]
    net = build_network("cnp", likelihood="poisson")
    with pytest.raises(ValueError, match=r"^y holds -1"):
        fit_briefly(net, batches, compile=True, estimator=NegatingSteps())
    assert graphs


@pytest.mark.parametrize(("name", "objective"), [("np", "elbo"), ("conv-np", "si")])
def test_validating_on_the_host_as_for_a_gpu_trains_the_same_weights(name, objective):
    class HostValidatedSteps(GradientSteps):
        def prepare(self, setup):
            super().prepare(setup)
            self._validates_on_host = True

    actual = train_network(name, objective, steps=3, estimator=HostValidatedSteps())
    assert_close(actual, train_network(name, objective, steps=3), atol=1e-4, rtol=0)


def test_param_site_is_refused(graphs):
    class TemperedCNP(pnp.CNP):
        def decode(self, features, z):
            return features * pyro.param("gain", torch.ones(()))

    with pytest.raises(ValueError, match=r"trains a pyro\.param site"):
        fit_briefly(TemperedCNP(1, 1, width=8), TASKS, compile=True)


def test_default_compiles_a_long_recipe_only(graphs, short_runs_compile):
    train_network("cnp", steps=5)
    train_network("cnp", compile=False)
    assert not graphs
    train_network("cnp")
    assert graphs


@pytest.mark.parametrize("modification", ["subclass", "hook", "method", "objective"])
def test_default_leaves_modified_parts_eager(modification, graphs, short_runs_compile):
    net = type("Subclass", (pnp.NP,), {})(1, 1, width=8) if modification == "subclass" else build_network()
    objective = type("Subclass", (pnp.MLNP,), {})(2) if modification == "objective" else pnp.MLNP(2)
    if modification == "hook":
        net.decoder.register_forward_hook(lambda *_: None)
    if modification == "method":
        net.decode = net.decoder.forward
    fit_briefly(net, TASKS, objective)
    assert not graphs


def test_default_trains_eagerly_without_a_compiler(short_runs_compile, monkeypatch, tmp_path):
    def fail_to_compile(graph, device):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compiled, "compile_graph", fail_to_compile)
    assert torch.equal(train_network("cnp", out=tmp_path), train_network("cnp", compile=False))
    assert not read_manifest(tmp_path)["run"]["compiled"]
    with pytest.raises(ValueError, match=r"No working C\+\+ compiler"):
        train_network("cnp", compile=True)


def test_eager_checkpoint_resumes_eagerly(graphs, short_runs_compile, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_network("cnp", compile=False, out=tmp_path, callback=send_interrupt)
    with pytest.raises(ValueError, match="cannot resume with compile=True"):
        train_network("cnp", compile=True, out=tmp_path, resume=True)
    assert torch.equal(train_network("cnp", out=tmp_path, resume=True), train_network("cnp", compile=False))
    assert not graphs


def test_deferred_losses_give_the_same_history():
    class DeferredSteps(GradientSteps):
        def take_step(self, step):
            loss = None if step == 3 else super().take_step(step)
            return (lambda: loss) if self.defers else loss

    def get_history(defers):
        estimator = DeferredSteps()
        estimator.defers = defers
        history = fit_briefly(
            build_network("cnp"), TASKS, estimator=estimator, steps=70, batch_size=1, recipe={"validations": 2}
        )
        return history["loss"], history["skipped"]

    losses, skipped = get_history(defers=True)
    assert skipped == [1, 1]
    assert (losses, skipped) == get_history(defers=False)
