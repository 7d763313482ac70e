"""Whether to compile a run's step, and for which shapes. Both follow from the recipe, never from a clock."""

from itertools import islice

from pyro.poutine.runtime import am_i_wrapped
lazy from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from ...batch import Batch
from ...models import CNP, NP
from ...seeding import use_seed
from ..optimizer import Optimizer
from ..validation import prepare_batch
from .base import TrainingSetup
from .compiled import CompiledStep
from .host import BatchValidator, is_built_in, replace_pyro_elbo
from .padding import StepShape, select_shapes
from .step import StepProgram

#: Compiling one graph takes about as long as this many steps: on a CPU, and as an estimate on a GPU.
_CPU_STEPS_PER_GRAPH = 3000
_GPU_STEPS_PER_GRAPH = 100_000
#: By default, runs of at least this many steps are compiled.
MIN_CPU_STEPS = 50_000
#: The shapes are selected on this many batches. About one in as many later ones is larger, and runs eagerly.
_SAMPLE_BATCH_COUNT = 128


def is_worth_compiling(setup: TrainingSetup, program: StepProgram, num_steps: int) -> bool:
    """The default: a long run of a pooled network on a CPU, where the gain has been measured.

    Its parts must be unmodified, and under no Pyro handler, since a trace would silently freeze a user's Python values.
    """
    is_measured = setup.net.device.type == "cpu" and isinstance(setup.net, NP | CNP)
    return is_measured and num_steps >= MIN_CPU_STEPS and is_built_in(program) and not am_i_wrapped()


def build_compiled_step(
    setup: TrainingSetup, program: StepProgram, optimizer: Optimizer, num_steps: int
) -> CompiledStep:
    """Trace and compile the step for the source's shapes. Raises a ValueError with the reason if that fails."""
    if setup.m_steps > 1:
        raise ValueError(f"cannot compile the step with m_steps={setup.m_steps}; expected 1, or compile=False")
    device = setup.net.device
    with use_seed(0, device):
        examples = _draw_examples(setup, num_steps)
        try:
            return CompiledStep(replace_pyro_elbo(program), optimizer, examples)
        except Exception as error:  # Any code of the user's, of torch's or of the C++ compiler's may have failed.
            raise ValueError(f"cannot compile the step: {_describe_failure(error)}; expected compile=False") from error


def _describe_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
        return f"it reads a tensor's values, in {error.func}"
    return f"{type(error).__name__}: {first_line}"


def _draw_examples(setup: TrainingSetup, num_steps: int) -> dict[StepShape, Batch]:
    """The shapes to compile, each with a padded batch on the network's device. A resumed run gets the same ones."""
    recipe = setup.recipe
    device = setup.net.device
    validator = BatchValidator(setup.net)
    batches: dict[StepShape, Batch] = {}
    samples = []
    for batch in islice(setup.tasks.batches(recipe.batch_size), min(num_steps, _SAMPLE_BATCH_COUNT)):
        prepared = prepare_batch(batch, recipe, batch.x_context.device, recipe.max_targets)
        samples.append(StepShape.from_batch(prepared, validator.validate(prepared)))
        batches.setdefault(samples[-1], prepared)
    steps_per_graph = _CPU_STEPS_PER_GRAPH if device.type == "cpu" else _GPU_STEPS_PER_GRAPH
    examples = {}
    for shape in select_shapes(samples, min_saving=steps_per_graph / num_steps):
        batch = next(batch for sample, batch in batches.items() if shape.covers(sample))
        examples[shape] = batch.pad(shape.num_context, shape.num_targets).to(device)
    return examples
