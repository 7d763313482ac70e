"""`fit`: from a user's arguments to a run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pyro.infer import ELBO

from .. import modes, storage
from ..batch import Batch
from ..checks import check_minimum
from ..evaluation.scores import describe_guide
from ..infer import Exact
from ..infer.objective import Objective
from ..models import LinearNP, NeuralProcess
from ..models.construction import unwrap_compiled
from ..seeding import use_seed
from ..source import TaskSource, as_source
from . import losses, recipes
from .defaults import Request, Selection, complete_recipe, needs_initialization, select_defaults
from .directory import claim_directory
from .distributed import get_rank_and_world_size
from .estimators import Estimator, GradientSteps, TrainingSetup
from .history import History
from .loop import run_steps
from .run import Progress, Run, compute_sample_summary
from .scaling import check_units
from .validation import draw_validation_batches


def fit(
    net: NeuralProcess,
    tasks: TaskSource | Sequence[Batch],
    objective: ELBO | str | None = None,
    guide: Callable | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    recipe: str | recipes.Recipe = "tuned",
    estimator: Estimator | str | None = None,
    batch_size: int | None = None,
    m_steps: int = 1,
    train_model: bool = True,
    compile: bool | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callback: Callable[[dict[str, float]], None] | None = None,
    progress: bool = True,
) -> History:
    """Train `net`, and `guide` if given, in place. Whatever is left out comes from `recipe`.

    `tasks` is a source, or a list of batches. The first `fit` of an untrained network learns its units from them.
    `objective` is `MLNP`, `SINP`, any Pyro ELBO (which uses `net.guide` unless given another), or one of the
    names "elbo", "ml", "si" and "exact". `m_steps` is Algorithm 1's number of M-steps for each E-step. With
    `train_model=False` only the guide learns. `callback` gets each record of the `History` as it is made.

    `estimator` is an `Estimator` or its name. The default is "gradient", except that a new `LinearNP` takes
    "variational-em" on a table and "factor-analysis" on images. An argument that the estimator cannot use is an error.

    `compile=True` traces the step once and runs it through `torch.compile`, or raises with the reason why it cannot.
    The trace fixes the Python values that the program reads. The default compiles only long runs of unmodified parts.

    With `out`, that output directory always holds a recent checkpoint, which `load` opens and `resume=True` continues.
    With `overwrite`, the model that is there stays until the new one is finished. Ctrl-C and SIGTERM finish the
    step and write a checkpoint before they take effect. A second `fit` continues with new tasks.
    Under `torch.distributed`, each process draws its own batch and their gradients are summed.

    >>> pnp.fit(pnp.NP(1, 1), pnp.data.GPTasks(), pnp.SINP(), steps=2, progress=False)["step"]
    [1, 2]
    """
    start_time = time.monotonic()
    check_minimum(1, m_steps=m_steps)
    if compile is not None and not isinstance(compile, bool):
        raise ValueError(f"compile is {compile!r}; expected True, False or None")
    net = unwrap_compiled(net)
    guide = unwrap_compiled(guide)
    tasks = as_source(tasks).prepare_for_training(net)
    recipe = _resolve_recipe(recipe, net, tasks, steps=steps, batch_size=batch_size)
    objective = _resolve_objective(objective, guide, recipe)
    gradient_argument = _find_gradient_argument(objective, guide, m_steps, train_model)
    request = Request(estimator, gradient_argument, recipe.steps, batch_size, seed)
    rank, world_size = get_rank_and_world_size()

    with claim_directory(out, resume, overwrite) as directory, _enter_training_modes(net):
        with use_seed(0, net.device):
            net.check_shapes(tasks.batch(1, "train"))
        checkpoint = directory.checkpoint_path if directory is not None and directory.resuming else None
        saved = None if checkpoint is None else Progress.read(checkpoint)
        initialize = needs_initialization(net, tasks, train_model) if saved is None else saved.initialize
        selection = select_defaults(net, tasks, request, initialize)
        tasks = selection.tasks
        log = {
            "data": tasks.name,
            "recipe": recipe.name,
            "estimator": selection.estimator.describe(),
            "objective": _describe_objective(net, objective, guide, selection.estimator),
        }
        identity = tasks.get_identity()
        settings = recipe.get_settings() | log | identity | {"seed": seed, "m_steps": m_steps, "processes": world_size}
        sample = None if directory is None else compute_sample_summary(tasks)
        state = saved or Progress(settings, net.provenance.get("steps", 0), sample=sample, initialize=initialize)
        if checkpoint is not None:
            state.check_resumable(settings, sample)
            storage.load(checkpoint, into=net)
        _prepare_network(net, selection, initialize and checkpoint is None, initialize)

        recipe = complete_recipe(recipe, net, selection.estimator, request)
        validation_batches = draw_validation_batches(tasks, recipe, net.device)
        setup = TrainingSetup(
            net, tasks, recipe, objective, guide, seed, m_steps, train_model, state.earlier_steps, validation_batches
        )
        with nullcontext() if train_model else net.frozen():
            with use_seed(0, net.device):
                selection.estimator.prepare(setup)
            run = Run(selection.estimator, state, directory)
            if checkpoint is not None:
                run.restore(checkpoint)
            if not state.finished:
                state.compiled = _compile_step(selection.estimator, compile, saved)
            if checkpoint is None and train_model:
                net.provenance.update(log, source=identity, path=tasks.path and str(tasks.path))
                net.schema = tasks.get_schema()
            run_steps(run, start_time, callback, progress and rank == 0)
    return History(state.records)


def _resolve_recipe(
    recipe: str | recipes.Recipe, net: NeuralProcess, tasks: TaskSource, **changes: Any
) -> recipes.Recipe:
    base = recipes.recipe(recipe, net, tasks) if isinstance(recipe, str) else recipe
    return replace(base, **{name: value for name, value in changes.items() if value is not None})


def _resolve_objective(objective: ELBO | str | None, guide: Callable | None, recipe: recipes.Recipe) -> ELBO:
    if objective is None or isinstance(objective, str):
        return recipe.build_objective(objective or recipe.get_objective_name(has_guide=guide is not None))
    return losses.check_objective(objective)


def _find_gradient_argument(objective: ELBO, guide: Callable | None, m_steps: int, train_model: bool) -> str | None:
    """The first argument whose value only gradient steps can use. Every estimator maximizes the default `Exact()`."""
    needs_gradients = {
        "guide": guide is not None,
        "objective": repr(objective) != repr(Exact()),
        "m_steps": m_steps > 1,
        "train_model": not train_model,
    }
    return next((name for name, is_set in needs_gradients.items() if is_set), None)


def _compile_step(estimator: Estimator, compile: bool | None, saved: Progress | None) -> bool:
    """Compile the estimator's step if `compile` asks for it. None follows the `saved` run, or else the recipe."""
    if saved is not None and compile not in (None, saved.compiled):
        raise ValueError(f"cannot resume with compile={compile}; expected the run's {saved.compiled}")
    if not isinstance(estimator, GradientSteps):
        if compile:
            raise ValueError(f"the estimator {estimator.name!r} has no step to compile; expected compile=False")
        return False
    if compile is not None:
        return compile and estimator.compile_step(required=True)
    should_compile = estimator.is_worth_compiling if saved is None else saved.compiled
    return should_compile and estimator.compile_step(required=False)


def _prepare_network(net: NeuralProcess, selection: Selection, is_new: bool, initializing_run: bool) -> None:
    """Give a new network its parts and scaling, or check that the tasks are in a trained one's units."""
    with use_seed(0, net.device), torch.no_grad():
        if not is_new:
            if not initializing_run:
                check_units(net, selection.tasks)
            return
        if isinstance(net, LinearNP) and selection.parts is not None:
            net.set_parts(*selection.parts)
            net.config["estimator"] = selection.estimator.name
            net.ranges = None
            net.mark_untrained()
        net.initialize_from_data(selection.tasks)


@contextmanager
def _enter_training_modes(net: NeuralProcess) -> Iterator[None]:
    """Gradients on and full precision, whatever the caller has set: autocast breaks attention and convolutions."""
    if any(parameter.is_inference() for parameter in net.parameters()):
        raise ValueError("the network was built under torch.inference_mode; expected weights that can be trained")
    full_precision = torch.autocast(net.device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), full_precision, modes.parameters_hidden.set(True):
        yield


def _describe_objective(net: NeuralProcess, objective: ELBO, guide: Callable | None, estimator: Estimator) -> str:
    if estimator.objective_name is not None:
        return estimator.objective_name
    if not net.latent_dim:
        return "maximum likelihood"
    name = repr(objective) if isinstance(objective, Objective) else type(objective).__name__
    return name if guide is None else f"{name} with the guide {describe_guide(guide)}"
