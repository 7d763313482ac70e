"""The commands that train and score."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import distributed

from .. import data as sources
from .. import plot, storage
from ..checks import get_choice
from ..evaluation import evaluate as evaluate_network
from ..files import write_bytes_atomically
from ..guides import GUIDES
from ..seeding import use_seed
from ..training import fit, recipes
from ..training.distributed import get_rank_and_world_size
from .common import create_figure, given, save_figure


class _DemoModel(NamedTuple):
    label: str
    name: str
    subdirectory: str
    steps: int
    min_scale: float


_DEMO_MODELS = (_DemoModel("SI-NP", "np", "", 2500, 0.1), _DemoModel("LinearNP", "linear-np", "linear-np", 400, 0.01))
#: The demo draws the tasks, among this many, whose contexts are nearest these sizes.
_DEMO_CANDIDATE_TASKS = 64
_DEMO_CONTEXT_SIZES = (3, 8, 25)
#: Of 16 test tasks each, which gives standard errors of a few hundredths.
_DEMO_BATCH_COUNT = 16
_DEMO_FIGURE_SIZE = (12, 6.4)


def demo(out: Path = Path("runs/demo"), steps: int | None = None, overwrite: bool = False) -> None:
    """Train an SI-NP and a LinearNP on Gaussian process curves, score them, and draw their noise-free samples.

    Args:
        out: The directory for the SI-NP, linear-np/, scores.txt and demo.png. An earlier demo there is continued.
        steps: Training steps of each. By default 2,500 and 400.
        overwrite: Replace the models that the directory holds.
    """
    for file in out / "scores.txt", out / "demo.png":
        if file.exists() and not (storage.contains_model(out) or overwrite):
            raise ValueError(f"{file} exists, and is not an earlier demo's; expected a new directory, or --overwrite")
    tasks = sources.GPTasks("rbf")
    x_range = cast(tuple[float, float], tasks.x_range)
    batch = tasks.batch(_DEMO_CANDIDATE_TASKS)
    figure = create_figure(*_DEMO_FIGURE_SIZE)
    axes_rows = figure.subplots(len(_DEMO_MODELS), len(_DEMO_CONTEXT_SIZES), sharey="col")
    reports = []
    for demo_model, axes_row in zip(_DEMO_MODELS, axes_rows, strict=True):
        net = recipes.recipe("tuned", demo_model.name, tasks).build_network(tasks, min_scale=demo_model.min_scale)
        directory = out / demo_model.subdirectory
        fit(net, tasks, steps=steps or demo_model.steps, out=directory, resume=not overwrite, overwrite=overwrite)
        reports.append(str(evaluate_network(net, tasks, num_batches=_DEMO_BATCH_COUNT, batch_size=16)))
        for ax, context_size in zip(axes_row, _DEMO_CONTEXT_SIZES, strict=True):
            task_index = int((batch.context_mask.sum(1) - context_size).abs().argmin())
            plot.curves(net, batch, task_index, ax, x_range=x_range, legend=ax is axes_rows[0, 0])
            ax.set_title(f"{demo_model.label}, given {int(batch.context_mask[task_index].sum())} points")
    text = "\n\n\n".join(reports) + "\n"
    write_bytes_atomically(out / "scores.txt", text.encode())
    save_figure(figure, out / "demo.png")
    print(f"{text}\nThe models, scores.txt and demo.png are in {out}")


def train(
    data: str,
    out: Path,
    model: str | None = None,
    objective: Literal["elbo", "ml", "si", "exact"] | None = None,
    guide: str | None = None,
    recipe: str = "tuned",
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    min_scale: float | None = None,
    min_latent_scale: float | None = None,
    likelihood: str | None = None,
    noise: Literal["heteroskedastic", "homoskedastic"] | None = None,
    nodes: int | None = None,
    components: int | None = None,
    rank: int | None = None,
    particles: int | None = None,
    grad_particles: int | Literal["all"] | None = None,
    gradient: Literal["pathwise", "em"] | None = None,
    alpha: float | None = None,
    guide_update: Literal["wake", "dreg", "iwae"] | None = None,
    m_steps: int = 1,
    data_root: Path | None = None,
    context: str | None = None,
    task: tuple[str, ...] | None = None,
    x: tuple[str, ...] | None = None,
    y: tuple[str, ...] | None = None,
    covariates: tuple[str, ...] | None = None,
    outcome: tuple[str, ...] | None = None,
    origin: Literal["auto", "shared", "first"] | None = None,
    season: tuple[float, ...] | Literal["auto", "none"] | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    device: str = "cpu",
    compile: bool | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> None:
    """Train a network, save it, and score it on the test split. What is left out comes from the recipe.

    Args:
        data: gp-rbf, gp-matern, gp-periodic, mnist, fashion-mnist, cifar10 and so on, a table's file, or an .npz file.
        out: The directory for the model and its checkpoints.
        model: linear-np, cnp, np, attn-cnp, attn-np, conv-cnp, conv-np or tnp. By default np; linear-np for a table.
        objective: The ELBO, maximum likelihood (Eq. 9), SI-NP (Eq. 12), or linear-np's exact evidence.
        guide: A learned proposal or posterior: amortised, on-prior or flow.
        recipe: tuned, paper or tutorial.
        steps: Training steps.
        batch_size: Tasks in each step, for each process.
        seed: Fixes the first weights and the training tasks.
        min_scale: The lower bound on the predictive standard deviation. The paper's is 0.1.
        min_latent_scale: The lower bound on the latent's scale.
        likelihood: normal, student-t, positive, share, bernoulli, poisson or negative-binomial.
        noise: Whether the noise is predicted for each point, or learned once.
        nodes: The number of linear-np's quadrature nodes.
        components: The number of learned mixture components that replace them, as for images.
        rank: The learned features in linear-np's basis.
        particles: Particles for each task.
        grad_particles: How many of them are backpropagated through.
        gradient: SI-NP's gradient: through z, or with z fixed as in Eq. 33.
        alpha: SI-NP weights its prior term by 1 - alpha.
        guide_update: SI-NP's update of a guide. wake is Eq. 29.
        m_steps: M-steps for each E-step, with the em gradient.
        data_root: Where image sets are kept.
        context: The known pixels of images: random, half, top, bottom, left or right.
        task: The table's columns that name each series.
        x: The table's input columns: numbers, dates or times.
        y: The table's output columns.
        covariates: The table's further inputs: numbers, booleans or categories.
        outcome: For all y, or for each: auto, real, positive, zero-inflated, count, binary, share or bounded.
        origin: Whether x is shared between series, or counts from each one's first row.
        season: The period of each season, in the units of x: days, for dates.
        decimal: The table's decimal mark, where it is in doubt.
        day_first: Whether the table's 01/02/2024 is in February, where it is in doubt.
        device: A torch device, such as cuda.
        compile: Whether to compile the training step. By default only long recipes are.
        resume: Continue the run in the directory. Give the same options as before.
        overwrite: Replace the model in the directory, once the new one is finished.
    """
    source_options = given(context=context, task=task, x=x, y=y, decimal=decimal, day_first=day_first)
    source_options |= given(covariates=covariates, outcome=outcome, origin=origin)
    if season is not None:
        source_options["season"] = None if season == "none" else season
    network_options = given(min_scale=min_scale, min_latent_scale=min_latent_scale, likelihood=likelihood, noise=noise)
    network_options |= given(nodes=nodes, components=components, rank=rank)
    objective_options = given(num_particles=particles, gradient=gradient, alpha=alpha, guide_update=guide_update)
    if grad_particles is not None:
        objective_options["grad_particles"] = None if grad_particles == "all" else grad_particles
    settings = recipes.recipe(recipe, model, data)
    loss = settings.build_objective(objective or settings.get_objective_name(guide is not None), **objective_options)
    with _join_processes(_parse_device(device)) as local_device:
        tasks = sources.load(data, data_root, **source_options)
        net = settings.build_network(tasks, seed, **network_options).to(local_device)
        with use_seed(seed + 1):
            proposal = None if guide is None else get_choice("guide", guide, GUIDES)(net)
        history = fit(
            net, tasks, loss, proposal, steps, seed, recipe=settings, batch_size=batch_size, m_steps=m_steps,
            out=out, resume=resume, overwrite=overwrite, compile=compile,
        )  # fmt: skip
        process_rank, _ = get_rank_and_world_size()
    if process_rank == 0:
        print(f"{history}, saved in {out}\n\n{evaluate_network(net, tasks, proposal)}")


def evaluate(
    directory: Path,
    /,
    data: str | None = None,
    json: bool = False,
    particles: int = 32,
    guide: bool = False,
    annealing_steps: int | None = None,
    autoregressive: bool = False,
    batches: int = 64,
    batch_size: int | None = None,
    split: Literal["validation", "test"] = "test",
    seed: int = 0,
    data_root: Path | None = None,
    x_range: tuple[float, float] | None = None,
    context: str | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    device: str = "cpu",
) -> None:
    """Score a saved model.

    Args:
        directory: The saved model.
        data: The source or file to score on. By default, the one it was trained on.
        json: Print JSON in place of the table.
        particles: Particles, or annealed chains, for each task.
        guide: Let the saved guide propose, in place of the prior.
        annealing_steps: Estimate joint scores by annealing through this many temperatures.
        autoregressive: Add a conditional model's joint score by the chain rule.
        batches: How many batches to score.
        batch_size: Tasks in each batch.
        split: Which tasks to score.
        seed: Fixes the tasks and the particles.
        data_root: Where image sets, or the hare-lynx file, are kept.
        x_range: The inputs of GP tasks, to test outside the training range.
        context: The known pixels of images, as in train.
        decimal: As in train.
        day_first: As in train.
        device: A torch device, such as cuda.
    """
    net = storage.load(directory).to(_parse_device(device))
    source_options = given(x_range=x_range, context=context, decimal=decimal, day_first=day_first)
    report = evaluate_network(
        net, sources.load_evaluation_source(net, data, data_root, **source_options),
        storage.load_guide(directory, net) if guide else None, num_particles=particles,
        annealing_steps=annealing_steps, autoregressive=autoregressive, num_batches=batches,
        batch_size=batch_size, split=split, seed=seed,
    )  # fmt: skip
    print(_format_json(report.to_dict()) if json else report)


def _format_json(value: Any) -> str:
    return json.dumps(value, indent=1)


def _parse_device(name: str) -> torch.device:
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return torch.device(name)


@contextmanager
def _join_processes(device: torch.device) -> Iterator[torch.device]:
    """Join the other processes that torchrun started, if any, and give this one's device."""
    if "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()
