"""`ProgramNP`: a neural process whose decoder is the user's Pyro program."""

import math
from itertools import islice
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import ELBO
from torch import Tensor, nn
from torch.distributions import Distribution

from .. import modes
from ..batch import Array, Batch, Points
from ..checks import check_minimum
from ..infer import Exact
from ..infer.equations import log_mean_weight
from ..nn import Observations
from ..programs.batches import TaskGroups
from ..programs.datasets import read_datasets
from ..programs.designs import FixedDesign
from ..programs.distributions import CONTINUOUS_SITE, DiscreteSite, ModelRun, ProgramSite, get_site_name
from ..programs.posterior import Posterior
from ..programs.program import Program, Strategy
from ..programs.simulations import SimulatedBatch
from ..programs.simulator import seed_all_generators
from ..programs.sleep import Sleep
from ..programs.tasks import ProgramTasks
from ..source import TaskSource
from .conditioned import Conditioned
from .process import NeuralProcess
from .program_conditioned import ProgramConditioned
from .program_encoders import DesignEncoder, OutputScaling, SetEncoder
from .program_flow import MixtureFlow
from .program_guide import AmortizedPosterior, PosteriorHead
from .program_prediction import ProgramLikelihood
from .program_sampling import ProposalSource, sample_positions, to_posterior

#: The scaling is estimated from this many batches of this many tasks.
SCALING_BATCHES = 16
SCALING_BATCH_SIZE = 64
#: A program's signature may differ by this fraction between machines.
SIGNATURE_TOLERANCE = 1e-5
#: Particles for each task in `estimate_log_evidence`.
EVIDENCE_PARTICLES = 256


class ProgramNP(NeuralProcess):
    """The posterior of a Pyro program: a learned proposal, checked and corrected by the program's own density.

    Args:
        tasks: the program, its inputs and the sites to infer.
        width: of the vector into which a data set is encoded.
        encoder: in place of the default, a module `(Observations, None) -> [tasks, 1, width]`. The observations hold
            standardized x, and two features of each output in y.
        flow: in place of the default, a module from a context `[..., width]` to a distribution over the standardized
            continuous latents `[..., latent_dim]`, such as `zuko.flows.NSF(latent_dim, width)`.

    >>> def line(x):
    ...     slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
    ...     return pyro.sample("y", pyro.distributions.Normal(slope * x, 0.5).to_event(2))
    >>> net = pnp.ProgramNP(pnp.data.ProgramTasks(line))
    >>> net.sample_posterior([1.0, 2.0], [0.9, 2.1]).samples["slope"].shape
    torch.Size([1000])
    """

    conditioned: type[ProgramConditioned] = ProgramConditioned
    has_discrete_latents = True  # Neither those nor the flow have the closed-form KL of a mean-field ELBO.
    #: The fewest and most points of the data sets of training.
    data_sizes: Tensor
    #: If `Sleep` was the last to train the guide, the signature of the program that it simulated. Otherwise NaN.
    sleep_signature: Tensor

    def __init__(
        self, tasks: ProgramTasks, width: int = 128, *, encoder: nn.Module | None = None, flow: nn.Module | None = None
    ) -> None:
        if not isinstance(tasks, ProgramTasks):
            raise ValueError(f"tasks is a {type(tasks).__name__}; expected pnp.data.ProgramTasks(program)")
        check_minimum(1, width=width)
        self.program = tasks.program
        structure = self.program.structure
        y_dim = self.program.simulator.y_dim
        super().__init__(tasks.x_dim, y_dim, max(1, structure.continuous_size), likelihood=ProgramLikelihood)
        self.config["tasks"] = {"class": type(tasks).__name__, "latents": structure.describe()}  # Loading compares it.
        self.width = width
        self.design = tasks.design if isinstance(tasks.design, FixedDesign) else None
        self.output_scaling = OutputScaling(1 if self.design is None else len(self.design.x), y_dim)
        self.encoder = self.set_encoder(y_dim, None) if encoder is None else encoder
        if flow is None and structure.continuous_size:
            flow = MixtureFlow(structure.continuous_size, width)
        self.head = PosteriorHead(structure, width, flow)
        self.register_buffer("data_sizes", torch.tensor(tasks.data_sizes))
        self.register_buffer("sleep_signature", torch.tensor(math.nan))
        if self.program.simulation_strategy is not Strategy.LOOP:  # Cheap, and stock SVI never calls `fit`.
            self.initialize_from_data(tasks.get_simulations())

    # For users

    def sample_posterior(
        self,
        x: Array | None,
        y: Array,
        num_samples: int = 1000,
        seed: int = 0,
        *,
        correct: bool = True,
        proposal: ProposalSource | None = None,
        extrapolate: bool = False,
    ) -> Posterior:
        """Draws of the program's sites given one data set `[points, features]`, or each of `[tasks, points, features]`.

        The guide proposes, mixed with a little of the prior, and the program's density weighs. If the weights' ESS and
        Pareto k pass, that is the answer. Otherwise SMC tempers from the proposal to the posterior, in independent
        populations. If they disagree it adds particles, and in the end raises ValueError. An untrained network proposes
        from the prior. `proposal` is another guide of `model`, or a `LinearNP` that was fitted to the program.

        Without a density, or with `correct=False`, the draws are the guide's own. Data whose size or values lie outside
        training are then refused, unless you `extrapolate`. NaN in y is missing. With a fixed design, x may be None.
        """
        check_minimum(1, num_samples=num_samples)
        datasets, one_task = read_datasets(self.program, x, y)
        options = {"correct": correct, "proposal": proposal, "extrapolate": extrapolate}
        results = [sample_positions(self, points, num_samples, seed, **options) for points in datasets]  # type: ignore[arg-type]
        return to_posterior(self.program, datasets, results, one_task)

    # The Pyro program

    def model(self, batch: Batch) -> Tensor:  # type: ignore[override]
        """Sites "z" `[tasks, 1, latent_dim]`, each discrete latent, and "y" `[tasks, 1, points, y_dim]`.

        "z" is the program's continuous latents, unconstrained, under its prior. "y" is all of a task's points, context
        first, under its likelihood. Without `y_target`, y is sampled at all of them.
        """
        self.check_shapes(batch)
        self.program.check_density("model")
        structure = self.program.structure
        if batch.y_target is None:
            x = torch.cat([batch.x_context, batch.x_target], dim=1)
            mask = torch.cat([batch.context_mask, batch.target_mask], dim=1)
            y = None
        else:
            x, y, mask = batch.get_all_points()
            y = y[:, None].to(self.device)
        for name in self.program.find_params():
            pyro.param(name)  # Densities are computed after the run, where no handler would see these.
        run = ModelRun(TaskGroups(self.program, x, mask), self.device)
        sites: dict[str, Distribution] = {}
        for latent in structure.discrete:
            if latent.is_fixed:
                sites[get_site_name(latent)] = ProgramSite(run, get_site_name(latent), latent.shape, is_discrete=True)
        if structure.continuous_size:
            sites[CONTINUOUS_SITE] = ProgramSite(run, CONTINUOUS_SITE, [structure.continuous_size])
        for latent in structure.discrete:
            if not latent.is_fixed:
                sites[get_site_name(latent)] = ProgramSite(run, get_site_name(latent), latent.shape, is_discrete=True)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            for name, site in sites.items():
                run.values[name] = pyro.sample(name, site)
            run.values["y"] = pyro.sample("y", ProgramSite(run, "y", [mask.shape[1], self.y_dim]), obs=y)
        return run.values["y"]

    def guide(self, batch: Batch, known: Conditioned | None = None) -> None:
        """The encoder on all of a task's points, categories for each discrete latent, and the flow for "z"."""
        self.register()
        is_training = torch.is_grad_enabled() and not self.is_frozen
        # Only `Sleep` can be traced, and a traced step reads no value.
        if is_training and not modes.batch_validated.get() and not self.sleep_signature.isnan():
            self.sleep_signature.fill_(math.nan)  # `Sleep` sets it again. Other objectives may drop a mode.
        if known is None:
            self.check_shapes(batch)
            posterior = self.build_amortized_posterior(batch.get_all_points())
        else:
            posterior = self.prepare(batch, known).proposal(self)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            indices = []
            for site in posterior.discrete:
                value = pyro.sample(get_site_name(site.latent), site)
                indices.append(site.latent.to_index(value, value.shape[: value.dim() - len(site.event_shape)]))
            if self.program.structure.continuous_size:
                pyro.sample(CONTINUOUS_SITE, posterior.get_continuous(indices))

    def posterior(self, known: Conditioned) -> AmortizedPosterior:  # type: ignore[override]
        return self.build_amortized_posterior(known.batch.get_all_points())

    def build_amortized_posterior(self, points: Points) -> AmortizedPosterior:
        return AmortizedPosterior(self.program.structure, self.head, self.encoder(self.to_observations(points), None))

    def compute_log_weights(self, points: Points, num_particles: int) -> tuple[Tensor, Tensor]:
        """The guide's draws `[particles, tasks, size]`, and their log importance weights.

        The prior proposes for a task with no points, and for an untrained network.
        """
        groups = TaskGroups(self.program, points.x, points.mask)
        is_guided = points.mask.any(1).cpu() & self.trained
        posterior = self.build_amortized_posterior(points)
        position = posterior.sample(num_particles).cpu()
        if not is_guided.all():
            position = position.where(is_guided[:, None], groups.sample_prior(position, ()))
        log_densities = groups.compute_log_densities(position, points.y[None])
        guided_log_weights = log_densities.log_joint - posterior.log_prob(position).cpu()
        return position, guided_log_weights.where(is_guided, log_densities.log_likelihood)

    def estimate_log_evidence(self, batch: Batch) -> Tensor:
        """Of all of each task's points, by importance sampling with no check: a lower bound in expectation."""
        self.program.check_density("the evidence")
        return log_mean_weight(self.compute_log_weights(batch.get_all_points(), EVIDENCE_PARTICLES)[1])

    # The encoder's inputs

    def can_encode(self, points: Points) -> bool:
        return self.design is None or self.design.place(points.to(torch.device("cpu"))) is not None

    def check_design_order(self, points: Points) -> None:
        """A traced step cannot search for a point's row of the fixed design, so each must be at its row already."""
        if self.design is not None and not self.design.is_in_order(points):
            raise ValueError("the batch's points are not the rows of the network's fixed design, in their order")

    def to_observations(self, points: Points) -> Observations:
        """In the network's units: on the fixed design's rows, or else sorted by x with masked points last."""
        points = self._arrange(points).to(self.device)
        observed = points.observed
        features = self.output_scaling(points.y)
        y = features.where(torch.cat([observed, observed], dim=-1), 0).to(self.dtype)
        return Observations(self.scaling.inputs(points.x, points.mask, self.dtype), y, observed, points.mask)

    def _arrange(self, points: Points) -> Points:
        if self.design is None:
            order = points.x[..., 0].where(points.mask, torch.inf).argsort(dim=1, stable=True)
            x, y = (values.take_along_dim(order[..., None], dim=1) for values in (points.x, points.y))
            return Points(x, y, points.mask.gather(1, order))
        if modes.batch_validated.get():  # By `check_design_order`.
            return points
        placed = self.design.place(points.to(torch.device("cpu")))
        if placed is None:
            raise ValueError("x holds a point that is no row of the tasks' fixed design; the guide expects only those")
        return placed[0]

    # For the guides in `pyro_np.guides`

    def set_encoder(self, y_dim: int, outputs: int | None) -> nn.Module:
        if self.design is None:
            return SetEncoder(self.x_dim, y_dim, self.width, outputs)
        return DesignEncoder(len(self.design.x), y_dim, self.width, outputs)

    def gaussian(self, outputs: Tensor, grid: Any = None) -> Distribution:
        loc, log_scale = outputs.chunk(2, dim=-1)
        shift, scale = (values.to(outputs) for values in (self.head.scaling.shift, self.head.scaling.scale))
        return dist.Normal(shift + scale * loc, scale * log_scale.exp(), validate_args=False).to_event(1)

    def sample_unguided_sites(self, known: Conditioned) -> None:
        for latent in self.program.structure.discrete:
            assert latent.logits is not None
            logits = latent.logits if latent.is_fixed else torch.zeros_like(latent.logits)
            pyro.sample(get_site_name(latent), DiscreteSite(latent, logits.to(self.device)))

    # For training and storage

    @property
    def is_sleep_trained(self) -> bool:
        """Whether the guide was last trained by `Sleep`, whose optimum covers every mode, on this very program."""
        return math.isclose(self.sleep_signature.item(), self.program.structure.signature, rel_tol=SIGNATURE_TOLERANCE)

    def check_program(self, program: Program) -> None:
        expected = self.program.structure.describe()
        actual = program.structure.describe()
        if actual != expected:
            raise ValueError(f"the tasks have the latents {actual}; expected the network's {expected}")

    def check_objective(self, objective: ELBO, train_model: bool) -> None:
        if isinstance(objective, Exact):
            raise ValueError("a ProgramNP has no collapsed model; expected another objective than 'exact'")
        if not isinstance(objective, Sleep):
            self.program.check_density(f"the objective {type(objective).__name__}")

    def describe_inference(self) -> dict[str, Any]:
        return {"min_scale": None, "min_latent_scale": None}

    def check_rescalable(self) -> None:
        raise ValueError("a ProgramNP's units are its program's; rescale expects another network. Change the program")

    def record_sleep(self, sizes: tuple[int, int], signature: float) -> None:
        self.sleep_signature.fill_(signature)
        self.data_sizes.copy_(torch.tensor(sizes))

    @torch.no_grad()
    def initialize_from_data(self, tasks: TaskSource) -> None:
        """Estimate the scaling of x and y from `tasks`, and that of the latents from the program's prior."""
        batches = list(islice(tasks.batches(SCALING_BATCH_SIZE), SCALING_BATCHES))
        parts = [self._arrange(batch.get_all_points()) for batch in batches]
        x = torch.cat([points.x[points.mask] for points in parts])
        self.scaling.initialize_from_data(x, torch.zeros(len(x), self.y_dim))
        if self.design is None:
            y = torch.cat([points.y[points.mask] for points in parts])[:, None]
        else:
            y = torch.cat([points.y.where(points.observed, torch.nan) for points in parts])
        self.output_scaling.initialize_from_data(y)
        if isinstance(batches[0], SimulatedBatch):
            position = torch.cat([batch.sites for batch in batches])  # type: ignore[misc]
        else:
            with seed_all_generators(0):
                trial_x = self.program.get_trial_x(0).expand(SCALING_BATCHES * SCALING_BATCH_SIZE, -1, -1)
                position = self.program.sample_prior(trial_x)
            sizes = torch.cat([points.mask.sum(1) for points in parts])
            self.data_sizes.copy_(torch.stack(sizes.aminmax()))
        if self.program.structure.continuous_size:
            self.head.scaling.initialize_from_data(position[:, : self.program.structure.continuous_size])
