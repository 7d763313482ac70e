"""Recipes: the network, objective and optimizer settings for a model on a kind of data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyro.infer import ELBO, Trace_ELBO, TraceMeanField_ELBO

from ..checks import check_choice, check_minimum, get_choice
from ..data import ProgramTasks, TaskSource, get_family
from ..infer import MLNP, SINP, Exact
from ..models import MODELS, NeuralProcess, ProgramNP
from ..models.construction import unwrap_compiled
from ..programs.designs import FixedDesign
from ..programs.simulations import Simulations
from ..programs.sleep import Sleep
from ..seeding import use_seed
from ..source import as_source
from .settings import (
    FIXED_DESIGN_STEPS,
    MAX_EPOCHS_WITHOUT_STOPPING,
    MAX_KEPT_EPOCHS,
    MIN_KEPT_EPOCHS,
    MIN_KEPT_STEPS,
    MIN_SIMULATIONS_PER_VALUE,
    PROGRAM_EARLY_STOPPING,
    PROGRAM_MODEL,
    RECIPES,
)

OBJECTIVES = ("elbo", "ml", "si", "exact", "sleep", "wake")
#: The trapezoid schedule rises for this many steps or this fraction of them, and falls for the last fraction.
_MAX_WARMUP_STEPS = 50
_MAX_WARMUP_FRACTION = 0.25
_DECAY_FRACTION = 0.7


@dataclass(frozen=True)
class Recipe:
    """Settings for `fit`. Get one from `recipe`, and change it with `dataclasses.replace`."""

    name: str
    model: str
    #: Options of the network's constructor.
    network: Mapping[str, Any] = field(default_factory=dict)
    objective: str = "si"
    num_particles: int = 8
    #: Particles for `MLNP`, where a recipe gives it another number.
    ml_particles: int | None = None
    grad_particles: int | None = 1
    #: Whether training scores "all" points or only the "held_out" ones.
    points: str = "held_out"
    #: The most targets of a task that one step scores; a random subset beyond that.
    max_targets: int | None = None
    #: None leaves this, and `adam_rate`, to the estimator that `fit` selects.
    steps: int | None = 3000
    batch_size: int = 32
    adam_rate: float | None = 2e-3
    #: The rate for hidden matrices. At 0, Adam trains them too.
    muon_rate: float = 8e-3
    #: "trapezoid" warms up, holds and falls to zero; "tenfold" decays exponentially to a tenth; "constant".
    schedule: str = "trapezoid"
    clip: float | None = 1.0
    #: Tasks that each validation scores, and how many validations a run makes.
    validation_tasks: int = 128
    validations: int = 20
    #: Whether to end with the weights that validated best, and how many worse validations end the run.
    keep_best: bool = False
    patience: int | None = None

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("points", self.points, ("all", "held_out"))
        check_choice("schedule", self.schedule, ("trapezoid", "tenfold", "constant"))
        check_minimum(
            1, steps=1 if self.steps is None else self.steps, batch_size=self.batch_size, validations=self.validations
        )
        if not ((self.adam_rate or 0) >= 0 and self.muon_rate >= 0):
            raise ValueError(f"the rates are {self.adam_rate} and {self.muon_rate}; expected none below 0")
        object.__setattr__(self, "network", frozendict(self.network))

    def build_network(self, tasks: TaskSource, seed: int = 0, **options: Any) -> NeuralProcess:
        """A new network of the size that `tasks` need. `options` override the recipe's."""
        if self.model == PROGRAM_MODEL:
            with use_seed(seed):
                return ProgramNP(tasks, **self.network | options)  # type: ignore[arg-type, operator]
        batch = tasks.batch(1, "train")
        options = {**self.network, **tasks.get_network_options(self.model), **options}
        with use_seed(seed):
            return MODELS[self.model](batch.x_dim, batch.y_dim, **options)

    def get_settings(self) -> dict[str, Any]:
        """What a checkpoint records. The network's options are compared when it is loaded."""
        return {name: value for name, value in vars(self).items() if name != "network"}

    def get_objective_name(self, has_guide: bool) -> str:
        """The default objective. "exact" cannot train a guide."""
        return "si" if has_guide and self.objective == "exact" else self.objective

    def build_objective(self, name: str | None = None, **options: Any) -> ELBO:
        """The objective of this name in `OBJECTIVES`. `options` go to its constructor. "wake" is Algorithm 1."""
        name = check_choice("objective", name or self.objective, OBJECTIVES)
        if name in ("exact", "sleep"):
            for option in options:
                raise ValueError(f"objective {name!r} has no option {option!r}; expected 'elbo', 'ml' or 'si' with it")
            return Exact() if name == "exact" else Sleep()
        if name == "wake":
            return self.build_objective("si", gradient="em", guide_update="wake", **options)
        common_options = {"num_particles"} if name == "elbo" else {"num_particles", "grad_particles"}
        for option in options.keys() - common_options:
            if name != "si":
                raise ValueError(f"objective {name!r} has no option {option!r}; expected 'si' with it")
        if name == "elbo":
            model_class = ProgramNP if self.model == PROGRAM_MODEL else MODELS[self.model]
            elbo_class = Trace_ELBO if model_class.has_discrete_latents else TraceMeanField_ELBO
            return elbo_class(max_plate_nesting=2, vectorize_particles=True, **options)
        particles = self.ml_particles if name == "ml" and self.ml_particles else self.num_particles
        options = {"num_particles": particles, "grad_particles": self.grad_particles} | options
        return MLNP(**options) if name == "ml" else SINP(**options)

    def rate(self, step: int) -> float:
        """The factor on the learning rates at `step`, counted from 0."""
        assert self.steps is not None
        fraction = step / self.steps
        if self.schedule == "trapezoid":
            warmup_steps = min(_MAX_WARMUP_STEPS, self.steps * _MAX_WARMUP_FRACTION)
            return min((step + 1) / warmup_steps, 1, (1 - fraction) / _DECAY_FRACTION)
        return 0.1**fraction if self.schedule == "tenfold" else 1.0


def recipe(name: str = "tuned", model: str | NeuralProcess | None = None, data: str | TaskSource = "gp-rbf") -> Recipe:
    """The recipe "tuned", "paper" or "tutorial" for a model and a source, each given by name or as itself.

    The model defaults to "np", and to "linear-np" for a table.

    >>> pnp.recipe("paper", "np", "gp-rbf").steps
    100000
    """
    get_settings = get_choice("recipe", name, RECIPES)
    model = unwrap_compiled(model)
    if isinstance(model, ProgramNP) or model == PROGRAM_MODEL:
        return _make_program_recipe(name, data)
    if isinstance(model, NeuralProcess):
        fallback = "np" if model.latent_dim else "cnp"
        model = next((key for key, model_class in MODELS.items() if isinstance(model, model_class)), fallback)
    family = get_family(data) if isinstance(data, str) else as_source(data).family
    source_name = data if isinstance(data, str) else as_source(data).name
    model = check_choice("model", model or ("linear-np" if family == "table" else "np"), MODELS)
    return Recipe(name, model, **get_settings(model, family, source_name))


def _make_program_recipe(name: str, data: str | TaskSource) -> Recipe:
    if name != "tuned" or isinstance(data, str):
        raise ValueError(f"received the recipe {name!r} for {data!r}; a ProgramNP expects 'tuned', and a source")
    source = as_source(data)
    if not isinstance(source, ProgramTasks | Simulations):
        return Recipe(name, PROGRAM_MODEL, **RECIPES[name](PROGRAM_MODEL, source.family, source.name))
    settings = dict(RECIPES[name](PROGRAM_MODEL, Simulations.family, source.name))
    steps = FIXED_DESIGN_STEPS if isinstance(source.program.design, FixedDesign) else settings["steps"]
    num_kept = source.keep if isinstance(source, ProgramTasks) else source.num_kept
    if num_kept is not None:
        _, max_points = source.data_sizes if isinstance(source, ProgramTasks) else source.sizes
        if num_kept >= MIN_SIMULATIONS_PER_VALUE * max_points * source.program.simulator.y_dim:
            steps = max(steps, MIN_KEPT_EPOCHS * num_kept // settings["batch_size"])
        # A guide that overfits few simulations is too confident, so it trains less and keeps its best weights.
        steps = min(steps, max(MIN_KEPT_STEPS, MAX_KEPT_EPOCHS * num_kept // settings["batch_size"]))
        if steps * settings["batch_size"] > MAX_EPOCHS_WITHOUT_STOPPING * num_kept:
            settings |= PROGRAM_EARLY_STOPPING
    settings["steps"] = steps
    return Recipe(name, PROGRAM_MODEL, **settings)
