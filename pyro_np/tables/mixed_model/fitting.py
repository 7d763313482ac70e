"""Sizing a mixed model for a panel, and running variational EM on it."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from ...bases import MixedEffectsBasis
from ...bases.mixed_effects import U_DIM
from ...bases.mixed_effects_features import warp_inputs
from ...likelihoods import Normal
from ...linear_gaussian import Nodes, ObservationModel, Quadrature, SobolQuadrature
from ...models import LinearNP
from ...periodicity import count_harmonics
from ...ranges import Ranges, compute_bounds
from ...seeding import use_cpu, use_seed
from ...source import Network
from .panel import Panel, SampleLimits
from .robustness import exclude_contaminated_rows, keep_longest_runs, winsorize
from .series_scales import SeriesScales, estimate_series_scales
from .variational_em import VariationalEMState

#: The subsample from which the hyperparameters and the population curve are learned.
TRAINING_LIMITS = SampleLimits(num_rows=12_000, num_series=1_000, rows_per_series=400)
#: EM rounds. The first ones use the single node u = 0, which is much cheaper and gets close.
DEFAULT_NUM_ROUNDS = 5
_NUM_WARMUP_ROUNDS = 2
#: Later rounds stop once the log evidence has changed by less than this, in nats.
_EVIDENCE_TOLERANCE = 0.01
#: Quadrature nodes. A Laplace approximation costs about eight solves, so it gets an eighth of them.
_NUM_NODES = 32
_NUM_LAPLACE_NODES = 4
#: A long series costs far more at each node, and its own rows make up for a coarser prior.
_NUM_LONG_SERIES_NODES = 12
#: A scale mixture needs more, and the network's unit of y is this many standard deviations below the mean log scale.
_NUM_SCALE_MIXTURE_NODES = 256
_SMALLEST_SCALE_DEVIATIONS = 3
#: A process gets this many more frequencies than there are time points, within these bounds.
_EXTRA_FREQUENCIES = 4
_MIN_FREQUENCIES = 12
_MIN_POPULATION_FREQUENCIES = 16
_MAX_FREQUENCIES = 48
#: Beside serially correlated noise, which takes the finer detail, a series' own process needs fewer.
_NUM_COARSE_FREQUENCIES = 24
#: The most feature entries of one group of series: 128 MiB in float64.
_MAX_GROUP_ENTRIES = 2**24
#: The input warps that are tried, from 10^-2 (the identity) to 10^2.5, and the penalty on the log of their strength.
_LOG10_WARP_STRENGTHS = (-2, 2.5, 19)
_WARP_PENALTY = 0.004
_IDENTITY_WARP = 0.01
#: Student's t with n degrees of freedom has a 95% quantile about exp(1.2 / n) times the Gaussian's. The random effects
#: are inflated by that, since their scales are point estimates from n series.
_SMALL_SAMPLE_INFLATION = 1.2


def is_mixed_model(net: Network) -> bool:
    return isinstance(net, LinearNP) and isinstance(net.basis, MixedEffectsBasis)


@use_cpu()
def select_mixed_model_parts(net: LinearNP, panel: Panel, seed: int) -> tuple[MixedEffectsBasis, Quadrature]:
    """A new basis of the sizes that `panel` calls for, and the default quadrature for it."""
    net.options.check_only(("nodes", "noise"), "a table's MixedEffectsBasis")
    with use_seed(seed):
        sample = panel.subsample(TRAINING_LIMITS)
    step_count = sample.count_time_steps()
    config: dict[str, Any] = {
        "form": panel.form,
        "outcome": panel.outcome,
        "num_frequencies": _count_frequencies(round(step_count), _MIN_FREQUENCIES),
        "num_population_frequencies": _count_frequencies(len(sample.x[:, 0].unique()), _MIN_POPULATION_FREQUENCIES),
        "num_harmonics": [count_harmonics(period, _compute_resolution(panel)) for period in panel.periods],
        "time_varying_inputs": panel.find_time_varying_inputs(),
        "heteroskedastic": net.options.heteroskedastic,
    }
    likelihood = net.build_likelihood(MixedEffectsBasis(net.x_dim, net.y_dim, outcome=panel.outcome))
    num_nodes = _NUM_NODES if likelihood.gaussian else _NUM_LAPLACE_NODES
    if panel.form == "flexible" and likelihood.gaussian and step_count > _MAX_FREQUENCIES:
        config |= {"serial_correlation": True, "num_frequencies": _NUM_COARSE_FREQUENCIES}
        num_nodes = _NUM_LONG_SERIES_NODES
    config["level_shifts"] = panel.form == "flexible" and likelihood.gaussian
    has_free_quadrature = net.options.nodes is None and "quadrature" not in net.given_parts
    if panel.form == "flexible" and type(likelihood) is Normal and has_free_quadrature:
        config["scale_mixture"] = estimate_series_scales(panel) is not None
    basis = MixedEffectsBasis(net.x_dim, net.y_dim, **config)
    return basis, net.options.build_quadrature(basis, _NUM_SCALE_MIXTURE_NODES if basis.scale_mixture else num_nodes)


def fit_mixed_model(net: LinearNP, panel: Panel, seed: int = 0) -> float:
    """Give `net` new parts for `panel`, except any that it was given, and fit them. Returns the log evidence."""
    with torch.inference_mode(False):
        if "basis" not in net.given_parts:
            basis, quadrature = select_mixed_model_parts(net, panel, seed)
            net.set_parts(basis, net.quadrature if "quadrature" in net.given_parts else quadrature)
        fit = MixedModelFit(net, panel, seed)
        for index in range(fit.num_rounds):
            fit.run_round(index)
    return float(fit.log_evidence)


class MixedModelFit:
    """The rounds of variational EM on a float64 copy of `net.basis`. Each round writes its result to the network."""

    @use_cpu()
    @torch.no_grad()
    def __init__(
        self, net: LinearNP, panel: Panel, seed: int, num_rounds: int | None = None, max_series: int | None = None
    ) -> None:
        """`max_series` limits how many series are solved together."""
        if not isinstance(net.basis, MixedEffectsBasis):
            raise ValueError(f"the basis is a {type(net.basis).__name__}; variational EM expects a MixedEffectsBasis")
        self.net = net
        self.basis = copy.deepcopy(net.basis).double()
        nodes = SobolQuadrature(_NUM_NODES)(U_DIM) if self.basis.scale_mixture else net.get_nodes()
        nodes = nodes.to(net.scaling.x_shift)
        self.nodes = Nodes(nodes.u.detach(), nodes.log_weights.detach())
        self.num_rounds = num_rounds or (DEFAULT_NUM_ROUNDS if net.nodes > 1 else _NUM_WARMUP_ROUNDS)
        #: Fits with one node are compared by their evidence, so they keep every row.
        self.is_robust = bool(net.contamination) and net.likelihood.gaussian and net.nodes > 1
        self.ranges = Ranges(
            x=compute_bounds(panel.x.numpy()).tolist(),
            y=compute_bounds(panel.y.numpy()).tolist(),
            context=[0, int(panel.series_lengths.max())],
        )
        with use_seed(seed, net.device):
            scales = estimate_series_scales(panel) if self.basis.scale_mixture else None
            sample = (panel if scales is None else scales.normalize(panel)).subsample(TRAINING_LIMITS)
            self._initialize_from_data(panel, sample)
            self.likelihood = copy.deepcopy(net.likelihood).double()
            observation = ObservationModel(self.likelihood, net.scaling.y_shift.clone(), net.scaling.y_scale.clone())
            #: The log Jacobian of the normalization, for as many rows as were sampled.
            self.log_jacobian = 0.0
            if scales is not None:
                self._initialize_scale_mixture(scales)
                observation = ObservationModel(
                    self.likelihood, torch.zeros_like(observation.y_shift), torch.ones_like(observation.y_scale)
                )
                self.log_jacobian = -float(scales.log_scales.nanmean(0) @ sample.y.isfinite().sum(0).double())
            max_rows = _MAX_GROUP_ENTRIES // (len(nodes.u) * self.basis.num_features)
            groups = (points.to(net.device) for points in sample.iterate_groups(max_rows, max_series))
            scaled = [points._replace(x=net.scaling.inputs(points.x, points.mask, torch.float64)) for points in groups]
            self.state = VariationalEMState(self.basis, observation, scaled)
        self.num_rows = len(sample.x)
        self.num_series = len(sample.series_lengths)
        #: A lower bound for the sampled rows, less the hyperparameters' penalty, as of the latest E-step.
        self.log_evidence = torch.tensor(-math.inf, dtype=torch.float64)
        self.converged = False

    def get_state(self) -> list[Tensor]:
        """What a checkpoint needs in order to continue."""
        weights = [*self.basis.state_dict().values(), *self.likelihood.parameters()]
        return [*(values.detach() for values in weights), *self.state.get_state(), self.log_evidence]

    @use_cpu()
    @torch.no_grad()
    def run_round(self, index: int) -> None:
        num_warmup_rounds = _NUM_WARMUP_ROUNDS if self.net.nodes == 1 else min(_NUM_WARMUP_ROUNDS, self.num_rounds // 2)
        nodes = self.nodes
        if index < num_warmup_rounds:
            nodes = Nodes(torch.zeros_like(nodes.u[:1]), torch.zeros_like(nodes.log_weights[:1]))
        if index == 0:
            if num_warmup_rounds and self.is_robust:
                keep_longest_runs(self.state.groups)
            self.state.initialize_population(nodes)
        if index >= num_warmup_rounds > 0 and self.is_robust:
            exclude_contaminated_rows(self.state.groups, self.nodes)
        log_evidence = self.state.run_e_step(nodes) + self.log_jacobian
        change = abs(log_evidence - float(self.log_evidence))
        self.converged = index >= DEFAULT_NUM_ROUNDS and change < _EVIDENCE_TOLERANCE
        self.state.run_m_step()
        if self.converged or index == self.num_rounds - 1:
            log_evidence = self.state.run_e_step(self.nodes) + self.log_jacobian
            if self.basis.form == "flexible":
                self.basis.inflate_random_effects(_SMALL_SAMPLE_INFLATION / self.num_series)
        self.log_evidence.fill_(log_evidence)
        self.net.basis.load_state_dict(self.basis.state_dict())
        self.net.likelihood.load_state_dict(self.likelihood.state_dict())
        self.net.ranges = self.ranges

    def _initialize_from_data(self, panel: Panel, sample: Panel) -> None:
        net = self.net
        net.likelihood.check(panel.y.where(~panel.y.isnan(), net.likelihood.placeholder))
        net.likelihood.initialize_from_data(panel.y)
        y = winsorize(panel.y) if self.is_robust else panel.y
        net.scaling.initialize_from_data(panel.x, y if net.likelihood.rescales else torch.zeros_like(y))
        net.initialize_input_scaling(panel.x)
        if len(panel.periods) != len(self.basis.num_harmonics):
            raise ValueError(f"the periods are {panel.periods}; expected one for each of the basis's num_harmonics")
        periods = torch.tensor(panel.periods, dtype=torch.float64)
        self.basis.seasonal_frequencies.copy_(math.pi * panel.time_span / periods)
        if self.basis.serial_correlation:
            self.basis.time_step.fill_(2 / sample.count_time_steps())
        self.basis.warp_strength.fill_(_IDENTITY_WARP)
        if self.basis.form == "flexible":
            scaled_x = (sample.x.to(net.device) - net.scaling.x_shift) / net.scaling.x_scale
            self.basis.warp_strength.copy_(torch.stack([_select_warp(column) for column in scaled_x.T]))

    def _initialize_scale_mixture(self, scales: SeriesScales) -> None:
        """The unit of y is that of the smallest series, so that the likelihood's `min_scale` widens none of them."""
        offset = _SMALLEST_SCALE_DEVIATIONS * scales.log_scale_stddev.abs()
        self.net.scaling.y_shift.copy_(scales.center)
        self.net.scaling.y_scale.copy_((scales.log_scale_mean - offset).exp())
        self.basis.log_scale_moments.copy_(torch.stack([offset, scales.log_scale_stddev]))


def _compute_resolution(panel: Panel) -> float:
    """The time step of all series together, which is finer than each one's if their times differ."""
    steps = panel.x[:, 0].unique().diff()
    return float(steps.median()) if len(steps) else math.inf


def _count_frequencies(num_time_points: int, minimum: int) -> int:
    return min(max(num_time_points + _EXTRA_FREQUENCIES, minimum), _MAX_FREQUENCIES)


def _select_warp(values: Tensor) -> Tensor:
    """The strength of the warp that spaces the distinct `values`, in [-1, 1], most evenly.

    Measurements are denser where a curve changes faster, so curves are closer to stationary on that scale.
    """
    strengths = torch.logspace(*_LOG10_WARP_STRENGTHS).to(values)
    distinct = values.unique()
    evenly_spaced = torch.linspace(-1, 1, len(distinct)).to(values)
    squared_error = (warp_inputs(distinct[:, None], strengths) - evenly_spaced[:, None]).square().mean(0)
    return strengths[(squared_error + _WARP_PENALTY * strengths.log1p()).argmin()]
