"""Stochastic gradient steps on an objective."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn

from ...batch import Batch
from ...data.gp_device import draw_training_batches
from ...infer import SINP
from ...models import ProgramNP
from ...ranges import Ranges
from ...seeding import derive_seed
from .. import losses
from ..distributed import broadcast_from_first_process, get_rank_and_world_size, sum_across_processes
from ..optimizer import Optimizer
from ..validation import get_guide, prepare_batch
from .base import DeferredLoss, Estimator, TrainingSetup
from .compilation import build_compiled_step, is_worth_compiling
from .compiled import CompiledStep
from .host import BatchValidator, is_built_in, replace_pyro_elbo
from .padding import StepShape, find_shape
from .step import StepProgram, apply_sums, skip_validation

#: The targets of the run that finds the `pyro.param` sites.
_PROBE_TARGETS = 16
_SCALAR_TYPES = (int, float, str)


class GradientSteps(Estimator):
    """Minibatch steps of Adam, and of Muon on matrices, on the gradient of the objective.

    An `initializer` runs to its end within the first step, for a network that gradients cannot start from scratch.
    """

    name = "gradient"

    def __init__(self, initializer: Estimator | None = None) -> None:
        self.initializer = initializer

    def describe(self) -> str:
        return self.name if self.initializer is None else f"{self.initializer.describe()}, then {self.name}"

    def prepare(self, setup: TrainingSetup) -> None:
        super().prepare(setup)
        net = setup.net
        recipe = setup.recipe
        net.check_objective(setup.objective, setup.train_model)
        if setup.m_steps > 1 and not isinstance(setup.objective, SINP):
            raise ValueError(f"m_steps is {setup.m_steps}; several M-steps expect SINP(gradient='em')")
        if getattr(setup.guide, "net", net) is not net:
            raise ValueError("the guide was built on another network; expected Guide(net) of the one being trained")
        assert recipe.adam_rate is not None
        self.guide = get_guide(net, setup.objective, setup.guide)
        self.optimizer = Optimizer(self._find_parameters(), recipe.adam_rate, recipe.muon_rate, recipe.clip)
        broadcast_from_first_process([*self.optimizer.parameters, *net.buffers()])
        self._batches: Iterator[Batch] | None = None
        #: The validation tasks show ranges that a short run would miss, so the first step records theirs too.
        self._unrecorded_batches = list(setup.validation_batches)
        source_ranges = setup.tasks.get_ranges()
        self._source_ranges = source_ranges and source_ranges.merge(net.ranges)
        self.program = StepProgram(net, self.guide, setup.objective)
        self.compiled_step: CompiledStep | None = None
        self._traced_settings: list[object] = []
        self._validator = BatchValidator(net)
        #: On a GPU, our own parts run without reading a value, compiled or not.
        self._validates_on_host = net.device.type != "cpu" and is_built_in(self.program) and not am_i_wrapped()
        self._device_program = replace_pyro_elbo(self.program)

    def compile_step(self, required: bool) -> bool:
        """After `prepare`, compile the step and return whether that succeeded. If `required`, a failure raises."""
        try:
            self.compiled_step = build_compiled_step(self.setup, self.program, self.optimizer, self.num_steps)
        except ValueError:
            if required:
                raise
            return False
        self._traced_settings = self._get_settings()
        return True

    @property
    def is_worth_compiling(self) -> bool:
        return is_worth_compiling(self.setup, self.program, self.num_steps)

    def get_parameters(self) -> list[Tensor]:
        return self.optimizer.parameters

    def get_state(self) -> list[Tensor]:
        return self.optimizer.state()

    def take_step(self, step: int) -> float | DeferredLoss | None:
        setup = self.setup
        if step == 0 and self.initializer is not None:
            self.initializer.prepare(replace(setup, recipe=replace(setup.recipe, steps=None)))
            for initializer_step in range(self.initializer.num_steps):
                self.initializer.take_step(initializer_step)
        if self._batches is None:
            rank, _ = get_rank_and_world_size()
            seed = derive_seed(setup.seed, rank) if rank else setup.seed
            start = setup.earlier_steps + step
            self._batches = draw_training_batches(setup.tasks, setup.recipe.batch_size, seed, start, setup.net.device)
        return self.train_on_batch(next(self._batches), setup.recipe.rate(step))

    def train_on_batch(self, batch: Batch, rate_factor: float) -> float | DeferredLoss | None:
        """One step. Returns the loss per point or None if it was not finite; on a GPU, a function that reads that."""
        setup = self.setup
        prepared = prepare_batch(batch, setup.recipe, batch.x_context.device, setup.recipe.max_targets)
        loss = self._run_compiled(prepared, rate_factor)
        if loss is None:
            loss = self._run_eagerly(prepared, rate_factor)
        read_loss = partial(self._read_loss, loss, batch)
        return read_loss() if loss.is_cpu else read_loss

    def _run_compiled(self, batch: Batch, rate_factor: float) -> Tensor | None:
        """None if no graph applies: the batch exceeds every shape, or a callback has changed a traced setting."""
        if self.compiled_step is None or self._get_settings() != self._traced_settings:
            return None
        actual_shape = StepShape.from_batch(batch, self._validator.validate(batch))
        shape = find_shape(self.compiled_step.shapes, actual_shape)
        return None if shape is None else self.compiled_step.run(batch, shape, rate_factor)

    def _run_eagerly(self, batch: Batch, rate_factor: float) -> Tensor:
        device = self.setup.net.device
        if not self._validates_on_host:
            return self._take_optimizer_steps(self.program, batch.to(device), rate_factor)
        with skip_validation(self._validator.validate(batch)):
            return self._take_optimizer_steps(self._device_program, batch.to(device, non_blocking=True), rate_factor)

    def _take_optimizer_steps(self, program: StepProgram, batch: Batch, rate_factor: float) -> Tensor:
        """One optimizer step, or Algorithm 1's E-step and `m_steps` of them."""
        parameters = self.optimizer.parameters
        if self.setup.m_steps == 1:
            sums = program.compute_sums(batch, parameters)
            return apply_sums(self.optimizer, sum_across_processes(sums), rate_factor)
        compute_m_step_loss = program.objective.e_step(program.net.model, program.guide, batch)
        for _ in range(self.setup.m_steps):
            loss, gradients = losses.differentiate(compute_m_step_loss(), parameters)
            sums = [loss, program.count_scored_points(batch), *gradients]
            loss = apply_sums(self.optimizer, sum_across_processes(sums), rate_factor)
        return loss

    def _read_loss(self, loss: Tensor, batch: Batch) -> float | None:
        value = loss.item()
        if math.isnan(value):
            return None
        if self.setup.train_model:
            self._record_ranges(batch)
        return value

    def _get_settings(self) -> list[object]:
        """The Python values that a trace freezes, and that a callback might anneal."""
        net = self.setup.net
        owners = self.setup.objective, self.optimizer, net, net.likelihood
        return [value for owner in owners for value in vars(owner).values() if isinstance(value, _SCALAR_TYPES)]

    def _record_ranges(self, batch: Batch) -> None:
        net = self.setup.net
        net.ranges = Ranges.from_batches([batch, *self._unrecorded_batches], net.ranges)
        self._unrecorded_batches = []
        if self._source_ranges is not None:
            net.ranges = replace(self._source_ranges, context=net.ranges.context)

    def _find_parameters(self) -> list[Tensor]:
        """The modules' weights, and any `pyro.param` sites, which appear only when the program runs."""
        setup = self.setup
        net = setup.net
        example = next(batch for batch in setup.validation_batches if batch.target_mask.any())
        example = prepare_batch(example, setup.recipe, net.device)
        if not isinstance(net, ProgramNP):  # A program may hard-code the size of its design.
            example = example.packed(_PROBE_TARGETS)
        with poutine.block(), poutine.trace(param_only=True) as tracer:
            if losses.has_graph(setup.objective):
                setup.objective.differentiable_loss(net.model, self.guide, example)
            else:
                Trace_ELBO().loss(net.model, self.guide, example)
        parameters: list[Tensor] = list(net.parameters())
        if isinstance(self.guide, nn.Module):
            parameters += self.guide.parameters()
        parameters += [site["value"].unconstrained() for site in tracer.trace.nodes.values()]
        trainable = list({id(parameter): parameter for parameter in parameters if parameter.requires_grad}.values())
        if not trainable:
            raise ValueError("nothing is trainable; expected a network or a guide with weights to train")
        return trainable
