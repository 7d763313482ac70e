"""What trial runs show of a program: its latent sites, their coordinates, and whether it has a density."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Transform

from .designs import Design
from .observations import compute_log_prob_terms, count_terms_per_point
from .simulator import Message, Run, Simulator, is_deterministic, is_factor, is_latent, seed_all_generators
from .sites import Site, get_base_distribution, get_exact_support
from .vectorization import are_close, isolate_program

NUM_TRIALS = 12
#: Further runs of a program that has a discrete latent or whose sites vary, to find the sites of rare branches.
NUM_BRANCH_TRIALS = 300
#: Runs that are repeated at other points, or with other random numbers, to see what changes.
NUM_REPLAYS = 4
MAX_CATEGORIES = 128


@dataclass(frozen=True)
class Latent:
    """One inferred site, which takes the `columns` of a position."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    size: int
    #: For a continuous site, its support in the first run. That holds in every run if `is_fixed`.
    site: Site | None = None
    #: For a discrete site, its values `[categories, ...]`, and their log prior `[size, categories]` in the first run.
    #: That holds in every run if `is_fixed`.
    categories: Tensor | None = None
    logits: Tensor | None = None
    is_fixed: bool = True
    #: Whether some branches of the program lack the site.
    is_optional: bool = False
    #: Whether it is a deterministic site that depends on randomness other than the inferred sites.
    is_deterministic: bool = False
    offset: int = 0

    @property
    def columns(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    @cached_property
    def transform(self) -> Transform:
        assert self.site is not None
        return self.site.transform

    @cached_property
    def unconstrained_shape(self) -> torch.Size:
        return self.transform.inverse_shape(self.shape)

    def to_value(self, index: Tensor) -> Tensor:
        """A discrete site's value `[..., *shape]` at category indices `[..., size]`."""
        assert self.categories is not None
        values = self.categories.index_select(0, index.long().flatten().to(self.categories.device))
        return values.reshape((*index.shape[:-1], *self.shape))

    def to_index(self, value: Tensor, batch_shape: Sequence[int] = ()) -> Tensor:
        assert self.categories is not None
        categories = self.categories.reshape(len(self.categories), -1).to(value.device)
        return (value.reshape(*batch_shape, self.size, 1, -1) == categories).all(-1).long().argmax(-1)


@dataclass(frozen=True)
class Structure:
    """A position is a float64 vector: the continuous latents unconstrained, then the discrete ones' indices."""

    latents: tuple[Latent, ...]
    #: The sites whose values follow from a position, with a value of each from a trial run.
    available: dict[str, Tensor]
    #: Those of them that a posterior reports.
    reported: tuple[str, ...]
    #: Sites that change the density and that simulation ignores, such as those of `pyro.factor`.
    factors: tuple[str, ...]
    #: The names of the `pyro.param` sites.
    params: tuple[str, ...]
    #: A summary of the trial runs' y, which changes when the program or its inputs do.
    signature: float
    #: Why the program has no density over the latents and y, or None if it has one.
    density_obstacle: str | None
    #: A value of the site "y", if the program returns such a site, with a density.
    example_y: Tensor | None
    has_discrete_y: bool
    #: As `count_terms_per_point` gives it.
    terms_per_point: int
    #: Whether a point's density is also unchanged by removing other points.
    is_pointwise: bool

    @cached_property
    def by_name(self) -> dict[str, Latent]:
        return {latent.name: latent for latent in self.latents}

    @cached_property
    def discrete(self) -> list[Latent]:
        return [latent for latent in self.latents if latent.categories is not None]

    @property
    def size(self) -> int:
        return sum(latent.size for latent in self.latents)

    @property
    def continuous_size(self) -> int:
        return self.size - sum(latent.size for latent in self.discrete)

    @property
    def category_counts(self) -> list[int]:
        """For each discrete column."""
        return [latent.logits.shape[1] for latent in self.discrete for _ in range(latent.size)]  # type: ignore[union-attr]

    @property
    def has_density(self) -> bool:
        return self.density_obstacle is None

    def describe(self) -> list[list]:
        """As JSON: two programs with equal descriptions have the same coordinates."""
        return [
            [latent.name, list(latent.shape), latent.site.support if latent.site and latent.is_fixed else None]
            for latent in self.latents
        ]


def analyze_program(simulator: Simulator, design: Design, sizes: tuple[int, int]) -> Structure:
    """Run the program some tens of times, or some hundreds if it may branch."""
    trial_sizes = (sizes[1], (sizes[0] + sizes[1] + 1) // 2)

    def run_trials(count: int) -> list[Run]:
        return simulator.run_many(count, lambda index: design.sample(trial_sizes[index % 2]), "trial")

    with seed_all_generators(0):
        runs = run_trials(NUM_TRIALS)
        has_discrete = any(is_latent(site) and _is_discrete(site) for site in runs[0].sites.values())
        per_point_site = _find_per_point_site(simulator, runs)
        if not per_point_site and (has_discrete or any(run.sites.keys() != runs[0].sites.keys() for run in runs)):
            runs += run_trials(NUM_BRANCH_TRIALS)
    occurrences: dict[str, list[Message]] = {}
    for run in runs:
        for name, site in run.sites.items():
            occurrences.setdefault(name, []).append(site)

    candidates = {}
    obstacles = {}
    for name, sites in occurrences.items():
        if is_latent(sites[0]) or is_deterministic(sites[0]):
            try:
                candidates[name] = _describe_latent(sites, is_optional=len(sites) < len(runs))
            except ValueError as error:
                obstacles[name] = str(error)
    for name in simulator.infer:
        if name not in candidates:
            cause = obstacles.get(name, f"it has no site {name!r} that is latent or deterministic")
            raise ValueError(f"in the program {simulator.name}, {cause}; expected to infer some of {list(candidates)}")

    y_obstacle = _check_y_site(runs)
    latent_obstacles = [cause for name, cause in obstacles.items() if is_latent(occurrences[name][0])]
    if per_point_site:
        latent_obstacles.insert(0, f"site {per_point_site!r} has a value for each point")
    obstacle = y_obstacle or next(iter(latent_obstacles), None) or _find_hidden_randomness(simulator, runs)

    # Without a density, only the sites in `infer` are inferred, and the rest of the program is part of its noise.
    available = [name for name in candidates if name != "y"]
    if obstacle is not None and simulator.infer:
        available = list(simulator.infer)
    names = [name for name in available if not candidates[name].is_deterministic]
    if obstacle is not None:
        names += _find_unexplained_sites(simulator, runs, names, available)
    if not names:
        raise ValueError(f"{simulator.name} has no latent site of fixed shape; expected some to infer")
    terms_per_point = 0 if y_obstacle else min(count_terms_per_point(run.sites["y"], len(run.x)) for run in runs)
    params = tuple(dict.fromkeys(name for run in runs for name in run.params))
    # A param may set a support or a discrete prior, and changes when it is trained.
    latents = [replace(candidates[name], is_fixed=False) if params else candidates[name] for name in names]
    return Structure(
        latents=_assign_columns(latents),
        params=params,
        signature=sum(run.y.double().asinh().abs().mean().item() for run in runs[:NUM_TRIALS]),
        available={name: torch.as_tensor(occurrences[name][0]["value"]) for name in available},
        reported=tuple(simulator.infer or available),
        factors=tuple(name for name, sites in occurrences.items() if is_factor(sites[0])),
        density_obstacle=obstacle,
        example_y=None if y_obstacle else runs[0].sites["y"]["value"],
        has_discrete_y=not y_obstacle and _is_discrete(runs[0].sites["y"]),
        terms_per_point=terms_per_point,
        is_pointwise=obstacle is None and terms_per_point > 0 and _is_pointwise(simulator, runs),
    )


def _is_discrete(site: Message) -> bool:
    try:
        return site["fn"].support.is_discrete
    except NotImplementedError, AttributeError:
        return False


def _describe_latent(sites: list[Message], is_optional: bool) -> Latent:
    """From the site's occurrences in the trial runs. Raises ValueError if it cannot be inferred."""
    name = sites[0]["name"]
    values = [torch.as_tensor(site["value"]) for site in sites]
    if any(value.shape != values[0].shape for value in values):
        raise ValueError(f"the shape of site {name!r} differs between tasks")
    latent = Latent(name, values[0].shape, values[0].dtype, 0, is_optional=is_optional)
    if is_deterministic(sites[0]) or not _is_discrete(sites[0]):
        try:
            supports = [Site.from_value(name, values[0], get_exact_support(site["fn"])) for site in sites]
        except (NotImplementedError, AttributeError) as error:
            raise ValueError(f"site {name!r} declares no support") from error
        return replace(
            latent,
            size=supports[0].size,
            site=supports[0],
            is_fixed=all(support == supports[0] for support in supports),
            is_deterministic=is_deterministic(sites[0]),
        )
    categories, logits = zip(*map(_enumerate_site, sites), strict=True)
    if not all(torch.equal(other, categories[0]) for other in categories):
        raise ValueError(f"the values that the discrete site {name!r} can take differ between tasks")
    is_fixed = all(torch.equal(other, logits[0]) for other in logits)
    return replace(latent, size=len(logits[0]), categories=categories[0], logits=logits[0], is_fixed=is_fixed)


def _enumerate_site(site: Message) -> tuple[Tensor, Tensor]:
    distribution = get_base_distribution(site["fn"])
    try:
        values = distribution.enumerate_support(expand=False)
    except NotImplementedError:
        values = None
    if values is None or len(values) > MAX_CATEGORIES:
        raise ValueError(f"site {site['name']!r} is discrete with more than {MAX_CATEGORIES} values")
    logits = distribution.log_prob(values).reshape(len(values), -1).T
    return values.reshape(len(values), *distribution.event_shape), logits


def _assign_columns(latents: list[Latent]) -> tuple[Latent, ...]:
    assigned = []
    offset = 0
    for latent in sorted(latents, key=lambda latent: latent.categories is not None):
        assigned.append(replace(latent, offset=offset))
        offset += latent.size
    return tuple(assigned)


def _replay(simulator: Simulator, x: Tensor, values: dict[str, Tensor], seed: int) -> dict[str, Message] | None:
    """The sample sites of a run with some of them given, or None if the program fails."""
    with seed_all_generators(seed), isolate_program():
        try:
            nodes = poutine.trace(poutine.condition(simulator.program, values)).get_trace(x.clone()).nodes
        except Exception:
            return None
    return {name: site for name, site in nodes.items() if site["type"] == "sample"}


def _get_latent_values(run: Run) -> dict[str, Tensor]:
    return {name: site["value"] for name, site in run.sites.items() if is_latent(site)}


def _find_per_point_site(simulator: Simulator, runs: list[Run]) -> str | None:
    """A latent that changes shape or vanishes when the same random numbers are used for fewer points."""
    for seed, run in enumerate(runs[:NUM_REPLAYS]):
        whole = _replay(simulator, run.x, {}, seed)
        shorter = _replay(simulator, run.x[:-1] if len(run.x) > 1 else run.x, {}, seed)
        if whole is None or shorter is None:
            continue
        for name, site in whole.items():
            if is_latent(site) and not poutine.util.site_is_subsample(site):
                shapes = [torch.as_tensor(sites[name]["value"]).shape for sites in (whole, shorter) if name in sites]
                is_lost = len(shapes) == 1 and shorter.keys() < whole.keys() and len(whole) >= len(run.x) - 1
                if is_lost or shapes[0] != shapes[-1]:
                    return name
    return None


def _check_y_site(runs: list[Run]) -> str | None:
    for run in runs:
        site = run.sites.get("y")
        if site is None or site["is_observed"]:
            return "it samples no site 'y'"
        value = torch.as_tensor(site["value"])
        if value.numel() != run.y.numel() or not torch.equal(value.reshape(run.y.shape).double(), run.y.double()):
            return "what it returns is not the value of its site 'y'"
    try:
        runs[0].sites["y"]["fn"].log_prob(runs[0].sites["y"]["value"])
    except NotImplementedError, AttributeError:
        return "its site 'y' has no log_prob"
    return None


def _find_hidden_randomness(simulator: Simulator, runs: list[Run]) -> str | None:
    for run in runs[:NUM_TRIALS]:
        values = _get_latent_values(run) | {"y": run.sites["y"]["value"]}
        replayed = _replay(simulator, run.x, values, seed=1)
        for name, value in values.items():
            if replayed is None or name not in replayed:
                return "its sites depend on random numbers that are drawn outside pyro.sample"
            try:
                first, second = (sites[name]["fn"].log_prob(value) for sites in (run.sites, replayed))
            except NotImplementedError, AttributeError:
                return f"its site {name!r} has no log_prob"
            if not torch.allclose(first, second, equal_nan=True):
                return f"site {name!r} depends on random numbers that are drawn outside pyro.sample"
    return None


def _find_unexplained_sites(simulator: Simulator, runs: list[Run], given: list[str], names: list[str]) -> list[str]:
    """Those of `names` whose values the `given` sites do not determine."""
    names = [name for name in names if name not in given]
    unexplained = set()
    for run in runs[:NUM_REPLAYS] if names else ():
        values = {name: run.sites[name]["value"] for name in given if name in run.sites}
        replayed = _replay(simulator, run.x, values, seed=1) or {}
        for name in run.sites.keys() & names:
            if name not in replayed or not torch.equal(replayed[name]["value"], run.sites[name]["value"]):
                unexplained.add(name)
    return [name for name in names if name in unexplained]


def _is_pointwise(simulator: Simulator, runs: list[Run]) -> bool:
    if any(is_factor(site) for site in runs[0].sites.values()):
        return False
    for run in runs[:NUM_REPLAYS]:
        rows = torch.arange(1, len(run.x), 2) if len(run.x) > 1 else torch.arange(1)
        site = run.sites["y"]
        values = _get_latent_values(run)
        replayed = _replay(simulator, run.x[rows], values, seed=1)
        if replayed is None or math.prod(replayed["y"]["fn"].shape()) != run.y[rows].numel():
            return False
        subset = replayed["y"] | {
            "value": site["value"].reshape(run.y.shape)[rows].reshape(replayed["y"]["fn"].shape())
        }
        expected = [compute_log_prob_terms(site).reshape(len(run.x), -1)[rows]]
        actual = [compute_log_prob_terms(subset).reshape(len(rows), -1)]
        for name, value in values.items():
            expected.append(run.sites[name]["fn"].log_prob(value))
            actual.append(replayed[name]["fn"].log_prob(value) if name in replayed else torch.empty(0))
        if not are_close(expected, actual):
            return False
    return True
