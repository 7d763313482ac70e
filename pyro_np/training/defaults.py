"""`select_defaults`: the one place where a basis, a quadrature and an estimator are chosen for a source."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..bases import Basis, FourierBasis, MixedEffectsBasis, PeriodicBasis, PixelBasis
from ..checks import get_choice
from ..data import ImageTasks, ProgramTasks
from ..likelihoods import Normal
from ..linear_gaussian import ImportanceQuadrature, Quadrature, RefinedQuadrature
from ..linear_gaussian.quadrature import DEFAULT_NUM_NODES
from ..models import LinearNP, NeuralProcess
from ..models.linear_sites import SiteHead
from ..periodicity import detect_period
from ..seeding import use_seed
from ..source import TaskSource
from ..tables import TableTasks
from ..tables.mixed_model import select_mixed_model_parts
from .estimators import ESTIMATORS, Estimator, FactorAnalysis, GradientSteps, VariationalEM
from .recipes import Recipe
from .settings import LINEAR_ADAM_RATE, LINEAR_BATCH_SIZE, LINEAR_STEPS

#: Gradient steps only fine-tune a `PixelBasis`, and a larger rate undoes its factor analysis.
_PIXEL_ADAM_RATE = 1e-4
#: A `PixelBasis` has a factor for this many values of a grey or colour image, and for this many images.
_VALUES_PER_GREY_FACTOR = 12
_VALUES_PER_COLOR_FACTOR = 8
_IMAGES_PER_FACTOR = 8
_MAX_PIXEL_RANK = 384
#: Its components are limited by the cost of their solves (components x rank^2), by the images, and in number.
_MAX_PIXEL_SOLVE_COST = 2**18
_IMAGES_PER_COMPONENT_FACTOR = 16
_MAX_PIXEL_COMPONENTS = 48
#: A simulator's sites explain most of a curve, so it gets few frequencies for each input, more nodes, and two more
#: learned features than it has site entries.
_SIMULATOR_NODES = 512
_SIMULATOR_FREQUENCIES_PER_INPUT = 8
_SIMULATOR_MAX_INPUTS = 4
_SIMULATOR_RANK_BOUNDS = (4, 32)
_SITE_SCALING_DRAWS = 256
#: An `ImportanceQuadrature` proposes this many nodes for each coordinate of u, and at least this many.
_PROPOSED_NODES_PER_COORDINATE = 4
_MIN_PROPOSED_NODES = 16
#: A lengthscale for each input takes further coordinates beside those of lengthscale, amplitude and noise.
_MIN_U_DIM_FOR_INPUTS = 3
#: Tasks get a constant of their own if their means differ by this many times their own variation. The upper bound keeps
#: the solve's condition number within float64.
_MIN_OFFSET_RATIO = 5
_MAX_OFFSET_RATIO = 1e4
_OFFSET_BATCH_COUNT = 4
#: Periods are searched for in this many batches of this many tasks, on at most this many points of each.
_PERIOD_BATCH_COUNT = 12
_PERIOD_BATCH_SIZE = 16
_MIN_PERIOD_POINTS = 8
_MAX_PERIOD_POINTS = 64
#: A task is periodic above this log Bayes factor, and a source if this fraction of its tasks are.
_MIN_LOG_BAYES_FACTOR = 3.0
_MIN_PERIODIC_FRACTION = 0.15
#: Neighbouring nodes' seasons then drift apart by about a hundredth of a cycle over the range of x.
_NODES_PER_CYCLE = 128
_MAX_PERIODIC_NODES = 2048
#: They give 36 harmonics, which a rough season needs. Several outputs, whose solves cost more, keep the default.
_PERIODIC_FREQUENCIES = 96
#: A training step on periodic curves solves this many regressions of one output. On validation tasks, many nodes for
#: few tasks scored higher than the reverse, in less time.
_PERIODIC_SOLVES_PER_STEP = 2048
#: A validation then costs as much as sixty steps.
_PERIODIC_VALIDATIONS = 2


@dataclass(frozen=True)
class Request:
    """What the caller of `fit` asked for explicitly."""

    estimator: Estimator | str | None
    #: The argument that only gradient steps can use, if any: "objective", "guide", "m_steps" or "train_model".
    gradient_argument: str | None
    steps: int | None
    batch_size: int | None
    seed: int


class Parts(NamedTuple):
    basis: Basis
    quadrature: Quadrature
    site_head: SiteHead | None = None


class Selection(NamedTuple):
    estimator: Estimator
    #: The source as the estimator reads it.
    tasks: TaskSource
    #: The parts of a `LinearNP` that is being initialized.
    parts: Parts | None = None


def needs_initialization(net: NeuralProcess, tasks: TaskSource, train_model: bool) -> bool:
    """Only an untrained network does, except that empirical Bayes on a second table replaces the first."""
    refits = isinstance(net, LinearNP) and isinstance(net.basis, MixedEffectsBasis) and isinstance(tasks, TableTasks)
    return net.needs_initialization or (refits and train_model)


def select_defaults(net: NeuralProcess, tasks: TaskSource, request: Request, initialize: bool) -> Selection:
    """The estimator for this `fit` and, if it is to `initialize` a `LinearNP`, the parts that were not given.

    | Source | Basis | Quadrature | Estimator |
    | --- | --- | --- | --- |
    | a table | `MixedEffectsBasis` | `SobolQuadrature` | `VariationalEM` |
    | images | `PixelBasis` | `LearnedComponents` | `FactorAnalysis` |
    | curves with a period | `PeriodicBasis` | `RefinedQuadrature` | `GradientSteps` |
    | a simulator with sites to infer | `FourierBasis` | `SobolQuadrature` | `GradientSteps` |
    | any other | `FourierBasis` | `ImportanceQuadrature` | `GradientSteps` |
    """
    if not (initialize and isinstance(net, LinearNP)):
        return Selection(_build_estimator(request.estimator or GradientSteps.name, request), tasks)
    requested = request.estimator or (net.config.get("estimator") if net.needs_initialization else None)
    estimator = None if requested is None else _build_estimator(requested, request)
    if isinstance(net.basis, PixelBasis) and isinstance(estimator, GradientSteps) and estimator.initializer is None:
        estimator = GradientSteps(FactorAnalysis())  # Its loadings start at zero, where their gradient vanishes.
    with use_seed(request.seed), torch.no_grad():
        if isinstance(tasks, TableTasks) and _allows(net, estimator, MixedEffectsBasis, VariationalEM):
            estimator = estimator or _build_estimator(VariationalEM.name, request)
            tasks = tasks.prepare_for_mixed_model()
            parts = _select_table_parts(net, tasks, request.seed)
        elif isinstance(tasks, ImageTasks) and _allows(net, estimator, PixelBasis, FactorAnalysis):
            fine_tunes = request.gradient_argument or request.steps or request.batch_size
            estimator = estimator or (GradientSteps(FactorAnalysis()) if fine_tunes else FactorAnalysis())
            parts = _select_image_parts(net, tasks)
        elif isinstance(estimator, VariationalEM | FactorAnalysis):  # Refused before the network is changed.
            raise ValueError(
                f"the estimator {estimator.name!r} cannot train this network on {tasks.name}; 'variational-em' expects "
                "a table and a MixedEffectsBasis, and 'factor-analysis' images, a PixelBasis and Gaussian noise"
            )
        else:
            estimator = estimator or GradientSteps()
            parts = _select_curve_parts(net, tasks, trains_proposal=request.gradient_argument is None)
    if "quadrature" in net.given_parts:
        parts = parts._replace(quadrature=net.quadrature)
    return Selection(estimator, tasks, parts)


def complete_recipe(recipe: Recipe, net: NeuralProcess, estimator: Estimator, request: Request) -> Recipe:
    """Fill in the settings of gradient steps that `recipe` leaves to the network's parts."""
    if not isinstance(estimator, GradientSteps):
        return recipe
    adam_rate = recipe.adam_rate
    if adam_rate is None:
        fine_tunes = isinstance(net, LinearNP) and isinstance(net.basis, PixelBasis)
        adam_rate = _PIXEL_ADAM_RATE if fine_tunes else LINEAR_ADAM_RATE
    has_default_batches = recipe.batch_size == LINEAR_BATCH_SIZE and not request.batch_size
    quadrature = net.quadrature if isinstance(net, LinearNP) else None
    if isinstance(quadrature, RefinedQuadrature) and has_default_batches and request.gradient_argument is None:
        recipe = _limit_periodic_cost(recipe, quadrature.num_training_nodes * net.y_dim**3)
    return replace(recipe, steps=recipe.steps or LINEAR_STEPS, adam_rate=adam_rate)


def _limit_periodic_cost(recipe: Recipe, solves_per_task: int) -> Recipe:
    batch_size = max(1, min(recipe.batch_size, _PERIODIC_SOLVES_PER_STEP // solves_per_task))
    return replace(recipe, batch_size=batch_size, validations=min(recipe.validations, _PERIODIC_VALIDATIONS))


def _build_estimator(estimator: Estimator | str, request: Request) -> Estimator:
    if not isinstance(estimator, Estimator):
        estimator_class = get_choice("estimator", estimator, ESTIMATORS)
        estimator = VariationalEM(request.batch_size) if estimator_class is VariationalEM else estimator_class()
    unused_argument = request.gradient_argument
    if isinstance(estimator, FactorAnalysis) and request.batch_size:
        unused_argument = unused_argument or "batch_size"
    if isinstance(estimator, VariationalEM | FactorAnalysis) and unused_argument:
        raise ValueError(
            f"the estimator {estimator.name!r} does not use the argument {unused_argument}; expected it to be left "
            "out, or estimator='gradient'"
        )
    return estimator


def _allows(net: LinearNP, estimator: Estimator | None, basis_class: type[Basis], default: type[Estimator]) -> bool:
    """Whether the parts that were given leave room for `basis_class` with its `default` estimator."""
    if "basis" in net.given_parts and not isinstance(net.basis, basis_class):
        return False
    if basis_class is PixelBasis and type(net.build_likelihood()) is not Normal:
        return False
    starts_with = estimator.initializer if isinstance(estimator, GradientSteps) else estimator
    return estimator is None or isinstance(starts_with, default)


def _select_table_parts(net: LinearNP, tasks: TableTasks, seed: int) -> Parts:
    if "basis" in net.given_parts:
        return Parts(net.basis, net.quadrature)
    return Parts(*select_mixed_model_parts(net, tasks.panel(), seed))


def _select_image_parts(net: LinearNP, tasks: ImageTasks) -> Parts:
    if "basis" in net.given_parts:
        return Parts(net.basis, net.quadrature)
    options = net.options
    options.check_only(("components", "rank", "noise"), "the PixelBasis of images")
    num_images, height, width, channels = tasks.get_training_images().shape
    values_per_factor = _VALUES_PER_GREY_FACTOR if channels == 1 else _VALUES_PER_COLOR_FACTOR
    rank_limits = height * width * channels // values_per_factor, num_images // _IMAGES_PER_FACTOR, _MAX_PIXEL_RANK
    rank = options.rank or max(1, min(rank_limits))
    component_limits = _MAX_PIXEL_SOLVE_COST // rank**2, num_images // (_IMAGES_PER_COMPONENT_FACTOR * rank)
    count = options.components or max(1, min(*component_limits, _MAX_PIXEL_COMPONENTS))
    if "quadrature" in net.given_parts:
        count = net.nodes
    basis = PixelBasis(
        height, width, channels, num_components=count, rank=rank, heteroskedastic=options.heteroskedastic
    )
    return Parts(basis, options.build_quadrature(basis))


def _select_curve_parts(net: LinearNP, tasks: TaskSource, trains_proposal: bool) -> Parts:
    options = net.options
    is_given = "basis" in net.given_parts
    sites = tasks.sites if isinstance(tasks, ProgramTasks) else []
    frequencies = _find_seasonal_frequencies(net, tasks)
    num_nodes = _SIMULATOR_NODES if sites else DEFAULT_NUM_NODES
    basis = net.basis
    if isinstance(tasks, ProgramTasks) and sites and not is_given:
        min_rank, max_rank = _SIMULATOR_RANK_BOUNDS
        basis = net.build_fourier_basis(
            periodic=frequencies is not None,
            outcome=tasks.select_outcome(),
            default_num_frequencies=_SIMULATOR_FREQUENCIES_PER_INPUT * min(net.x_dim, _SIMULATOR_MAX_INPUTS),
            default_rank=min(max(min_rank, sum(site.size for site in sites) + 2), max_rank),
        )
    elif not is_given:
        offset_scales = _find_offset_scales(net, tasks)
        per_input = net.x_dim > 1 and options.u_dim >= _MIN_U_DIM_FOR_INPUTS and not options.components
        if frequencies is not None or offset_scales or per_input or net.config.get("basis"):
            basis = net.build_fourier_basis(
                periodic=frequencies is not None,
                default_num_frequencies=_PERIODIC_FREQUENCIES if frequencies is not None and net.y_dim == 1 else None,
                per_input_lengthscales=per_input,
                offset_scales=tuple(offset_scales),
            )
    if isinstance(basis, PeriodicBasis) and frequencies is not None:
        basis.initialize_from_data(frequencies)
        num_nodes = max(num_nodes, _count_periodic_nodes(frequencies, net.y_dim))
    site_head = None
    if isinstance(tasks, ProgramTasks) and sites:
        site_head = _build_site_head(basis, tasks)
    quadrature = options.build_quadrature(basis, num_nodes)
    # A Gaussian proposal cannot cover the many modes of a period, and only `Exact` trains one.
    if isinstance(basis, PeriodicBasis) and site_head is None:
        quadrature = RefinedQuadrature(quadrature.num_nodes) if quadrature.approximates_normal else quadrature
    elif trains_proposal and type(basis) is FourierBasis and site_head is None and quadrature.approximates_normal:
        num_proposed = max(_MIN_PROPOSED_NODES, _PROPOSED_NODES_PER_COORDINATE * basis.u_dim)
        sizes = dict(x_dim=net.x_dim, y_dim=net.y_dim, u_dim=basis.u_dim, num_proposed=num_proposed)
        quadrature = ImportanceQuadrature(quadrature.num_nodes, **sizes)
    return Parts(basis, quadrature, site_head)


def _find_offset_scales(net: LinearNP, tasks: TaskSource) -> list[float]:
    """For each output, the standard deviation between tasks in units of that within them, if any such ratio is large.

    y is then scaled by the one within tasks, so that `min_scale` does not erase their signal.
    """
    if tasks.standardized or not net.likelihood.additive:
        return []
    means = []
    variances = []
    for batch in islice(tasks.batches(_PERIOD_BATCH_SIZE), _OFFSET_BATCH_COUNT):
        points = batch.get_all_points()
        y = points.y.double().where(points.observed, math.nan)
        counts = points.observed.sum(1)
        means.append(y.nanmean(1))
        variances.append(((y - means[-1][:, None]).square().nansum(1) / (counts - 1)).where(counts > 1, math.nan))
    task_means = torch.cat(means)
    between = (task_means - task_means.nanmean(0)).square().nanmean(0)
    ratios = (between / torch.cat(variances).nanmean(0)).sqrt().nan_to_num(0, posinf=0).clamp(max=_MAX_OFFSET_RATIO)
    return ratios.tolist() if ratios.max() > _MIN_OFFSET_RATIO else []


def _build_site_head(basis: Basis, tasks: ProgramTasks) -> SiteHead:
    rank = basis.num_features
    num_shared = 0
    if isinstance(basis, FourierBasis):
        rank = basis.rank
        num_shared = basis.num_inner_features - rank
    site_head = SiteHead([list(site) for site in tasks.sites], basis.u_dim, rank, num_shared)
    values = tasks.batch(_SITE_SCALING_DRAWS, "train").sites
    assert values is not None
    site_head.initialize_from_data(values)
    return site_head


def _find_seasonal_frequencies(net: LinearNP, tasks: TaskSource) -> Tensor | None:
    """The angular frequencies of the periodic tasks in the basis's units, or None if there are too few of them."""
    required = isinstance(net.basis, PeriodicBasis) if "basis" in net.given_parts else net.options.seasonal
    if required is False or net.x_dim > 1 or net.options.components:
        return None
    shift, scale = net.basis.compute_input_scaling(tasks.get_training_rows()[0])
    half_width = net.basis.input_half_width
    task_count = 0
    cycles = []
    for batch_index, batch in enumerate(islice(tasks.batches(_PERIOD_BATCH_SIZE), _PERIOD_BATCH_COUNT)):
        points = batch.get_all_points()
        scaled_x = (points.x[..., 0] - shift) / (scale * half_width)
        for x, y, observed in zip(scaled_x, points.y[..., 0].double(), points.observed[..., 0], strict=True):
            if observed.sum() < _MIN_PERIOD_POINTS or y[observed].std() == 0:
                continue
            period = detect_period(x[observed][:_MAX_PERIOD_POINTS], y[observed][:_MAX_PERIOD_POINTS])
            task_count += 1
            if period.log_bayes_factor > _MIN_LOG_BAYES_FACTOR:
                cycles.append(period.cycles)
        is_hopeless = (batch_index == 0 or task_count) and len(cycles) <= _MIN_PERIODIC_FRACTION / 2 * task_count
        if is_hopeless and not required:
            return None
    if not cycles or (len(cycles) < _MIN_PERIODIC_FRACTION * task_count and not required):
        return None
    return torch.tensor(cycles) * math.pi / half_width


def _count_periodic_nodes(frequencies: Tensor, y_dim: int) -> int:
    """A power of two. A solve costs the cube of the number of outputs, so several outputs get fewer."""
    cycles = frequencies * PeriodicBasis.input_half_width / math.pi
    low, high = cycles.quantile(cycles.new_tensor([0.1, 0.9]))
    return min(2 ** round(math.log2(1 + _NODES_PER_CYCLE * (high - low))), _MAX_PERIODIC_NODES // y_dim**3)
