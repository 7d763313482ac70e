"""The training step, eager and compiled, beside plain PyTorch both ways."""

import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from pyro.infer import ELBO

import pyro_np as pnp
from pyro_np import modes
from pyro_np.guides import GUIDES
from pyro_np.seeding import derive_seed, use_seed
from pyro_np.training.estimators import GradientSteps, TrainingSetup
from pyro_np.training.estimators.host import BatchValidator
from pyro_np.training.estimators.padding import StepShape, find_shape
from pyro_np.training.validation import prepare_batch

from ..records import Parts, hardware, markdown
from ..simulators import curve_choice
from .cases import CASES, Case, CyclicTasks, get_source
from .contenders import BASELINES, build_network, get_builders, make_recipe, timed
from .plain import PlainNP, make_round

#: The shapes are selected as for a run of the paper's length.
_RUN_STEPS = 100_000
_NUM_THREADS = 2
_NUM_ROUNDS = 3
#: A round has this many times a case's batches, so that its padding is typical of the source.
_BATCH_FACTOR = 2
#: The largest relative error of a compiled gradient. One ReLU that rounds to the other side of zero causes about 1e-4.
_GRADIENT_TOLERANCE = 1e-2
_ALL_PARTICLES = ", all particles"
#: The model, objective and any guide of the steps that are compiled and checked but not timed.
_CHECKED_STEPS = (
    *((model, "ml") for model in ("attn-cnp", "conv-cnp", "tnp")),
    *product(("attn-np", "conv-np"), ("elbo", "ml", "si")),
    ("np", "si", "on-prior"),
    ("program-np", "sleep"),
)


@dataclass(frozen=True)
class Contest:
    """A case's implementations, each as a function that runs one round and returns its seconds."""

    case: Case
    rounds: dict[str, Callable[[], float]]
    #: What was measured while they were built.
    measurements: dict[str, float]


def parts(data: Path | None = None) -> Parts:
    timings: Parts = {name: partial(measure_with_empty_cache, *variant) for name, variant in get_variants().items()}
    return timings | {f"gradient: {', '.join(names)}": partial(_check_gradient, *names) for names in _CHECKED_STEPS}


def get_variants(cases: list[Case] = CASES) -> dict[str, tuple[Case, dict[str, Any]]]:
    """Each training case with its objective's options, and the paper's GP step with all particles' gradients too."""
    variants: dict[str, tuple[Case, dict[str, Any]]] = {}
    for case in cases:
        if case.is_training:
            variants[case.name] = case, {}
        if case.name in ("gp, np, ml", "gp, np, si"):
            variants[case.name + _ALL_PARTICLES] = case, {"grad_particles": None}
    return variants


def build_contest(case: Case, options: dict[str, Any]) -> Contest:
    """Build and compile every implementation. Raises if the compiled gradient differs from the eager one."""
    torch.set_num_threads(_NUM_THREADS)
    case = replace(case, num_batches=_BATCH_FACTOR * case.num_batches)
    eager_estimator = _prepare_estimator(case, options)
    estimator = _prepare_estimator(case, options)
    with modes.parameters_hidden.set(True):
        start_seconds = _get_cpu_seconds()
        estimator.compile_step(required=True)
        measurements = {"compile_seconds": _get_cpu_seconds() - start_seconds}
        measurements |= _compare_gradients(estimator)
    rounds = {"eager": _make_round(case, eager_estimator), "compiled": _make_round(case, estimator)}
    builders = get_builders(case)
    if "plain" in builders:
        rounds["plain"] = builders["plain"]().time_round
        net = PlainNP(case).to(case.device)
        rounds["plain, compiled"] = partial(timed, make_round(case, net, torch.compile(net)))
        rounds["plain, compiled"]()  # It compiles again when a size changes, which one round covers.
    if find_spec("neuralprocesses"):
        rounds["peer"] = builders["peer"]().time_round
    return Contest(case, rounds, measurements)


def time_contest(contest: Contest) -> dict[str, Any]:
    """Each implementation's median milliseconds for one step. Rounds are interleaved, after one warm-up."""
    rounds = [{name: run_round() for name, run_round in contest.rounds.items()} for _ in range(1 + _NUM_ROUNDS)][1:]
    milliseconds = {
        name: 1000 * statistics.median(seconds[name] for seconds in rounds) / contest.case.num_batches
        for name in contest.rounds
    }
    return {"hardware": hardware(contest.case.device), "ms": milliseconds, **contest.measurements}


def measure_with_empty_cache(case: Case, options: dict[str, Any]) -> dict[str, Any]:
    torch.compiler.reset()
    with (
        tempfile.TemporaryDirectory() as directory,
        # One thread compiles in this process and its children, whose CPU time is counted.
        patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=directory, TORCHINDUCTOR_COMPILE_THREADS="1"),
    ):
        return time_contest(build_contest(case, options))


def _get_cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _prepare_estimator(case: Case, options: dict[str, Any]) -> GradientSteps:
    recipe = replace(make_recipe(case), steps=_RUN_STEPS)
    objective = recipe.build_objective(case.operation, num_particles=case.num_particles, **options)
    return _build_estimator(build_network(case), get_source(case.data), recipe, objective)


def _build_estimator(
    net: pnp.NeuralProcess,
    source: pnp.data.TaskSource,
    recipe: pnp.Recipe,
    objective: ELBO,
    guide: Callable | None = None,
) -> GradientSteps:
    validation_batches = [source.batch(1, "validation")]
    setup = TrainingSetup(
        net, source, recipe, objective, guide,
        seed=0, m_steps=1, train_model=True, earlier_steps=0, validation_batches=validation_batches,
    )  # fmt: skip
    estimator = GradientSteps()
    with modes.parameters_hidden.set(True):
        estimator.prepare(setup)
    return estimator


def _check_gradient(model: str, objective_name: str, guide_name: str | None = None) -> dict[str, float]:
    """Compile one step of the tuned network on a few small tasks. Raises if its gradient differs from the eager one."""
    tasks = pnp.data.ProgramTasks(curve_choice) if model == "program-np" else get_source("tiny")
    recipe = replace(pnp.recipe("tuned", model, tasks), steps=1, batch_size=4, muon_rate=0)
    net = pnp.ProgramNP(tasks) if isinstance(tasks, pnp.data.ProgramTasks) else recipe.build_network(tasks)
    guide = GUIDES[guide_name](net) if guide_name else None
    source = tasks.prepare_for_training(net)
    estimator = _build_estimator(net, source, recipe, recipe.build_objective(objective_name), guide)
    with modes.parameters_hidden.set(True):
        estimator.compile_step(required=True)
        return _compare_gradients(estimator)


def _make_round(case: Case, estimator: GradientSteps) -> Callable[[], float]:
    """The steps that `fit` takes, on the batches that the baselines get."""
    source = CyclicTasks(case)
    device = estimator.setup.net.device

    def run_round() -> None:
        losses = []
        for step in range(case.num_batches):
            with modes.parameters_hidden.set(True), use_seed(derive_seed(0, step), device):
                losses.append(estimator.train_on_batch(source.sample(case.num_tasks), 1.0))
        if None in [loss() if callable(loss) else loss for loss in losses]:
            raise FloatingPointError(f"a step of {case.name} was not finite")

    return partial(timed, run_round)


def _compare_gradients(estimator: GradientSteps) -> dict[str, float]:
    """The relative error of the compiled gradient on one padded batch, with the same random numbers."""
    compiled_step = estimator.compiled_step
    assert compiled_step is not None
    setup = estimator.setup
    net = setup.net
    batch = prepare_batch(next(setup.tasks.batches(setup.recipe.batch_size)), setup.recipe, torch.device("cpu"))
    shape = find_shape(compiled_step.shapes, StepShape.from_batch(batch, BatchValidator(net).validate(batch)))
    assert shape is not None
    with use_seed(0, net.device):
        actual = compiled_step.compute_sums(batch, shape)
    with use_seed(0, net.device), modes.grid_shape.set(shape.grid_shape):
        expected = estimator.program.compute_sums(batch.to(net.device), estimator.get_parameters())
    actual_gradient, expected_gradient = (torch.cat([*map(torch.flatten, sums[2:])]) for sums in (actual, expected))
    error = ((actual_gradient - expected_gradient).norm() / expected_gradient.norm()).item()
    if not error < _GRADIENT_TOLERANCE:
        raise AssertionError(f"the compiled gradient of {type(net).__name__} has a relative error of {error}")
    return {"graphs": len(compiled_step.shapes), "gradient_error": error}


def compute_ratio(milliseconds: dict[str, float], name: str) -> float:
    """The time of the faster eager baseline, divided by that of the implementation `name`."""
    return min(milliseconds[baseline] for baseline in BASELINES if baseline in milliseconds) / milliseconds[name]


def table(results: dict[str, Any]) -> str:
    header = ["Case", "Eager, ms", "Compiled, ms", "Plain, ms", "Plain compiled, ms", "Peer, ms"]
    header += ["Ratio, eager", "Ratio, compiled"]
    rows = [_format_row(name, results[name]) for name in get_variants() if name in results]
    return markdown([*header, "Shapes", "Compiling, s", "Pays after"], rows)


def _format_row(name: str, result: dict[str, Any]) -> list[str]:
    milliseconds = result["ms"]
    columns = "eager", "compiled", "plain", "plain, compiled", "peer"
    times = [f"{milliseconds[column]:.3g}" if column in milliseconds else "" for column in columns]
    has_baseline = any(baseline in milliseconds for baseline in BASELINES)
    ratios = [f"{compute_ratio(milliseconds, ours):.1f}" if has_baseline else "" for ours in columns[:2]]
    saved_seconds = (milliseconds["eager"] - milliseconds["compiled"]) / 1000
    break_even = f"{round(result['compile_seconds'] / saved_seconds, -2):,.0f} steps" if saved_seconds > 0 else "never"
    return [name, *times, *ratios, f"{result['graphs']:.0f}", f"{result['compile_seconds']:.0f}", break_even]
