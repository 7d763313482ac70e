"""The compiled step: traced graphs, compiled by `torch.compile`, and on a GPU replayed as CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor
lazy from torch.fx import GraphModule

from ...batch import Batch
from ..distributed import get_rank_and_world_size, sum_across_processes
from ..optimizer import Optimizer
from .padding import StepShape
from .step import StepProgram, skip_validation
from .tracing import ModuleState, trace_gradients, trace_update


def compile_graph(graph: GraphModule, device: torch.device) -> Callable:
    """Inductor compiles at the first call, or loads the result from torch's cache."""
    options: dict[str, str | int | bool | Callable] = {
        "fallback_random": True,  # Draw the random numbers that the eager step would.
        "cpp_wrapper": device.type == "cpu",  # One call of the C++ compiler, and no Python between kernels.
        "deterministic": device.type != "cpu",  # No kernel is selected by its time, so that a resumed run repeats.
    }
    return torch.compile(graph, fullgraph=True, dynamic=False, options=options)


class CompiledStep:
    """A graph of the loss and gradients for each padded shape, and one graph of the optimizer's update.

    `examples` has a batch of each shape, on the network's device. Construction changes no weight.
    """

    def __init__(self, program: StepProgram, optimizer: Optimizer, examples: dict[StepShape, Batch]) -> None:
        self.device = program.net.device
        self.shapes = list(examples)
        state = ModuleState(program)
        self._module_tensors = list(state.get_tensors().values())
        self._optimizer_tensors = [*optimizer.parameters, *optimizer.state()]
        # Each batch and learning rate is copied into these, so the graphs' inputs never change strides or address.
        self._inputs = {shape: [*map(torch.clone, batch.get_tensors().values())] for shape, batch in examples.items()}
        self._rate = torch.zeros((), dtype=torch.float32, device=self.device)
        saved_buffers = [(buffer, buffer.clone()) for buffer in state.buffers()]
        # An objective finds the plates by an extra run in its first loss, whose random draws a trace would keep.
        program.compute_sums(examples[self.shapes[0]], optimizer.parameters)
        traces = {
            shape: trace_gradients(program, optimizer.parameters, batch, shape.grid_shape)
            for shape, batch in examples.items()
        }
        #: Each shape's captured step, and the tensor to which it writes its loss.
        self._cuda_graphs: dict[StepShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        with torch.no_grad(), skip_validation():
            self._gradient_graphs = {shape: compile_graph(trace, self.device) for shape, trace in traces.items()}
            sums = self._compute_sums(self.shapes[0])
            self._update_graph = compile_graph(trace_update(optimizer, sums, self._rate), self.device)
            for shape in self.shapes:
                self._warm_up(shape)
            if self.device.type == "cuda" and get_rank_and_world_size()[1] == 1:
                self._capture_cuda_graphs()
            for buffer, saved in saved_buffers:  # Such as the running statistics of batch normalization.
                buffer.copy_(saved)

    @torch.no_grad()
    def run(self, batch: Batch, shape: StepShape, rate: float) -> Tensor:
        """One step on `batch`, padded to `shape`. Returns the loss per point, or NaN if the step was skipped."""
        self._load_batch(batch, shape)
        self._rate.fill_(rate)
        if shape not in self._cuda_graphs:
            return self._apply_sums(sum_across_processes(self._compute_sums(shape)))
        cuda_graph, loss = self._cuda_graphs[shape]
        cuda_graph.replay()
        return loss.clone()

    @torch.no_grad()
    def compute_sums(self, batch: Batch, shape: StepShape) -> list[Tensor]:
        """The compiled `StepProgram.compute_sums` alone, with no update."""
        self._load_batch(batch, shape)
        return self._compute_sums(shape)

    def _load_batch(self, batch: Batch, shape: StepShape) -> None:
        padded = batch.pad(shape.num_context, shape.num_targets)
        for graph_input, values in zip(self._inputs[shape], padded.get_tensors().values(), strict=True):
            graph_input.copy_(values, non_blocking=not graph_input.is_cpu)

    def _compute_sums(self, shape: StepShape) -> list[Tensor]:
        return list(self._gradient_graphs[shape](*self._module_tensors, *self._inputs[shape]))

    def _apply_sums(self, sums: list[Tensor]) -> Tensor:
        return self._update_graph(*self._optimizer_tensors, *sums, self._rate)

    def _warm_up(self, shape: StepShape) -> None:
        """Run both graphs, with a loss of NaN so that the update is skipped."""
        loss, *other_sums = self._compute_sums(shape)
        self._apply_sums([torch.full_like(loss, torch.nan), *other_sums])

    def _capture_cuda_graphs(self) -> None:
        """Capturing records kernels and does not run them. No two graphs run at once, so they share a memory pool."""
        with torch.cuda.device(self.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            pool = torch.cuda.graph_pool_handle()
            for shape in self.shapes:
                with torch.cuda.stream(stream):
                    self._warm_up(shape)  # Libraries allocate a workspace for each stream.
                cuda_graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode="thread_local"):
                    loss = self._apply_sums(self._compute_sums(shape))
                self._cuda_graphs[shape] = cuda_graph, loss
            torch.cuda.current_stream().wait_stream(stream)
