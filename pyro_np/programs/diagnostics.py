"""Whether a network's amortized posterior can be trusted: over the program's tasks, and for the data at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy import stats

from ..batch import Array, Batch, as_batch
from ..checks import check_minimum
from ..seeding import derive_seed
from .designs import FixedDesign
from .protocols import ProgramNetwork, SiteNetwork
from .simulator import seed_all_generators
from .sites import Site
lazy from .tasks import ProgramTasks

#: A context is flagged if no more than this fraction of the program's own are as unlikely.
FLAGGED_P_VALUE = 0.005
#: Coverage by context size is reported in this many bins with about as many tasks each.
NUM_SIZE_BINS = 4
#: A `ProgramNP`'s calibration draws for this many tasks at once.
TASKS_PER_BATCH = 48


@dataclass(frozen=True, repr=False)
class Ranks:
    """The ranks of "Validating Bayesian Inference Algorithms with Simulation-Based Calibration", each in (0, 1).

    For each entry of each site, `ranks` holds the fraction of the draws below its true value in each task. `joint`
    holds the rank of the true values' Mahalanobis distance among those of the draws, which also sees wrong
    correlations. A calibrated posterior makes all of them uniform. `pyro_np.plot.ranks` draws them.
    """

    ranks: dict[str, np.ndarray]
    joint: np.ndarray
    context_sizes: np.ndarray

    def coverage(self, level: float = 0.9) -> dict[str, float]:
        """Of each entry's central interval."""
        return {name: _compute_coverage(ranks, level) for name, ranks in self.ranks.items()}

    def joint_coverage(self, level: float = 0.9) -> float:
        """Of the ellipsoid that holds this fraction of the draws."""
        return float((self.joint <= level).mean())

    def by_context_size(self, num_bins: int = NUM_SIZE_BINS) -> dict[tuple[int, int], Ranks]:
        """The ranks of the tasks in each range (fewest, most) of context sizes."""
        edges = np.quantile(self.context_sizes, np.linspace(0, 1, num_bins + 1)[1:-1])
        bin_index = np.searchsorted(edges, self.context_sizes)
        bins = {}
        for index in np.unique(bin_index):
            rows = bin_index == index
            sizes = self.context_sizes[rows]
            ranks = {name: values[rows] for name, values in self.ranks.items()}
            bins[int(sizes.min()), int(sizes.max())] = Ranks(ranks, self.joint[rows], sizes)
        return bins

    def p_values(self) -> dict[str, float]:
        """Of the Kolmogorov-Smirnov test of uniformity."""
        return {name: _test_uniformity(ranks) for name, ranks in self.ranks.items()}

    def __repr__(self) -> str:
        bins = self.by_context_size()
        rows = {name: [ranks.coverage()[name] for ranks in (self, *bins.values())] for name in self.ranks}
        rows["all sites jointly"] = [ranks.joint_coverage() for ranks in (self, *bins.values())]
        p_values = [*self.p_values().values(), _test_uniformity(self.joint)]
        width = max(map(len, rows))
        columns = ["all", *(f"{low}-{high}" for low, high in bins), "uniform p"]
        lines = ["90% coverage by context size", " " * width + "".join(f"{column:>11}" for column in columns)]
        for (name, values), p_value in zip(rows.items(), p_values, strict=True):
            lines.append(name.ljust(width) + "".join(f"{value:11.2f}" for value in values) + f"{p_value:11.2g}")
        return "\n".join(lines)


class Surprise(NamedTuple):
    """`p_value` is the fraction of the program's contexts that are no likelier. Distrust a `flagged` context."""

    log_density: float
    p_value: float
    flagged: bool


def check_sites(sites: Sequence[Site], net: object) -> None:
    inferred = net.inferred if isinstance(net, SiteNetwork) else []
    if not sites or [site.without_bounds() for site in inferred] != [site.without_bounds() for site in sites]:
        raise ValueError(
            f"the tasks infer {[site.name for site in sites]}, and the network was trained without those sites; "
            "expected some sites, and a LinearNP that is new or was fitted to them"
        )


def compute_ranks(
    tasks: ProgramTasks, net: SiteNetwork | ProgramNetwork, num_tasks: int, num_draws: int, seed: int
) -> Ranks:
    check_minimum(1, num_tasks=num_tasks, draws=num_draws)
    draw = _draw_from_guide if isinstance(net, ProgramNetwork) else _draw_from_site_network
    with seed_all_generators(derive_seed("calibration", seed)):
        values, sizes = draw(tasks, net, num_tasks, num_draws, seed)  # type: ignore[arg-type]
        columns = {
            f"{name}{list(index) or ''}": site_values[:, :, *index].double()
            for name, site_values in values.items()
            for index in np.ndindex(*site_values.shape[2:])
        }
        ranks = {name: _rank_first(column).numpy() for name, column in columns.items()}
        joint = _rank_first(_compute_mahalanobis_distances(torch.stack(list(columns.values()), dim=-1)))
    return Ranks(ranks, joint.numpy(), sizes.numpy())


def _draw_from_site_network(
    tasks: ProgramTasks, net: SiteNetwork, num_tasks: int, num_draws: int, seed: int
) -> tuple[dict[str, Tensor], Tensor]:
    """Each site's true value followed by its draws, `[1 + num_draws, tasks, ...]`, and the context sizes."""
    check_sites(tasks.sites, net)
    batch = tasks.batch(num_tasks, "test", seed)
    assert batch.sites is not None
    conditioned = net.condition(batch.x_context, batch.y_context, context_mask=batch.context_mask)
    draws = conditioned.draws(num_draws, seed, extrapolate=True)
    values = {}
    for site, truth in zip(tasks.sites, batch.sites.split([site.size for site in tasks.sites], dim=1), strict=True):
        values[site.name] = torch.cat([site.to_constrained(truth)[0][None], draws[site.name].cpu()])
    return values, batch.context_mask.sum(1)


def _draw_from_guide(
    tasks: ProgramTasks, net: ProgramNetwork, num_tasks: int, num_draws: int, seed: int
) -> tuple[dict[str, Tensor], Tensor]:
    program = tasks.program
    net.check_program(program)
    program.check_no_factors("calibration")
    parts: list[dict[str, Tensor]] = []
    sizes = []
    batches = tasks.get_simulations().batches(min(num_tasks, TASKS_PER_BATCH), "test", seed)
    while len(parts) < num_tasks:
        batch = next(batches)
        assert batch.sites is not None
        draws = net.build_amortized_posterior(batch.targets).sample(num_draws).cpu()
        positions = torch.cat([batch.sites[None], draws]).unbind(1)
        for position, x, mask in zip(positions, batch.x_target, batch.target_mask, strict=True):
            x = program.design.x if isinstance(program.design, FixedDesign) else x[mask]
            parts.append(program.compute_values(position, x.expand(len(position), -1, -1)))
        sizes.append(batch.target_mask.sum(1))
    values = {name: torch.stack([part[name] for part in parts[:num_tasks]], dim=1) for name in parts[0]}
    return values, torch.cat(sizes)[:num_tasks]


def _rank_first(values: Tensor) -> Tensor:
    """The first row's rank among all rows, `[rows, tasks] -> [tasks]`. Ties, as of discrete sites, break at random."""
    values = values.nan_to_num(torch.inf)  # A site that a branch skips ranks above all others.
    num_ties = (values == values[0]).sum(0)
    rank = (values < values[0]).sum(0) + (num_ties * torch.rand(num_ties.shape, device="cpu")).floor()
    return (rank.double() + 0.5) / len(values)


def _compute_mahalanobis_distances(values: Tensor) -> Tensor:
    """`[rows, tasks, entries] -> [rows, tasks]`, on each entry's normal scores. All rows are treated alike."""
    jittered = torch.rand(values.shape, device="cpu").argsort(0)
    order = jittered.gather(0, values.nan_to_num(torch.inf).gather(0, jittered).argsort(dim=0, stable=True))
    scores = torch.special.ndtri((order.argsort(0).double() + 0.5) / len(values)).transpose(0, 1)
    precision = torch.linalg.pinv(scores.mT @ scores, rtol=1e-9, hermitian=True)
    return ((scores @ precision) * scores).sum(-1).T


def _compute_coverage(ranks: np.ndarray, level: float) -> float:
    return float((np.abs(ranks - 0.5) <= level / 2).mean())


def _test_uniformity(ranks: np.ndarray) -> float:
    return float(stats.kstest(ranks, "uniform").pvalue)


@torch.no_grad()
def compute_surprise(
    tasks: ProgramTasks, net: SiteNetwork | ProgramNetwork, x: Array, y: Array, num_tasks: int, seed: int
) -> Surprise:
    check_minimum(round(1 / FLAGGED_P_VALUE), num_tasks=num_tasks)
    batch = as_batch(x, y)[0].to("cpu")
    net.check_shapes(batch)
    if len(batch) > 1 or not batch.context_mask.any():
        raise ValueError(f"received {batch}; expected one task with some points")
    placed = tasks.design.place(batch.context) if isinstance(tasks.design, FixedDesign) else None
    points = placed[0] if placed else tasks.design.arrange(batch.context)[0].packed()
    simulated = tasks.simulate(num_tasks, derive_seed("surprise", seed), "simulated", points.x[0])[1]
    y = torch.cat([points.y, simulated.to(points.y)]).where(points.observed, torch.nan)
    x = points.x.expand(len(y), -1, -1)
    datasets = Batch(x[:, :0], y[:, :0], x, y)
    if isinstance(net, ProgramNetwork):
        with seed_all_generators(derive_seed("surprise", seed)):
            scores = net.estimate_log_evidence(datasets)
    else:
        scores = net.prepare(datasets).predict_targets().log_prob(y)
    p_value = (~(scores > scores[0])).double().mean().item()
    return Surprise(scores[0].item(), p_value, p_value <= FLAGGED_P_VALUE)
