"""Tracing a step to graphs of torch operators.

Tracing runs the Pyro program, its handlers and autograd once, on fake tensors, which have shapes and no values. So code
that reads a value raises, and is not silently specialized to one batch.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
lazy from torch._subclasses import FakeTensorMode
lazy from torch.fx import GraphModule
lazy from torch.fx.experimental.proxy_tensor import make_fx

from ...batch import Batch
from ...models import ProgramNP
from ..optimizer import Optimizer
from .step import StepProgram, apply_sums, skip_validation


class ModuleState(nn.Module):
    """The parameters and buffers of a program's network and guide, which are a graph's first inputs."""

    def __init__(self, program: StepProgram) -> None:
        super().__init__()
        self.net = program.net
        self.guide = program.guide if isinstance(program.guide, nn.Module) else None

    def get_tensors(self) -> dict[str, Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def forward[T](self, function: Callable[[], T]) -> T:
        return function()


def trace_gradients(
    program: StepProgram, parameters: list[Tensor], batch: Batch, grid_shape: tuple[int, ...]
) -> GraphModule:
    """`program.compute_sums`, as a graph whose inputs are the `ModuleState`'s tensors and then the batch's."""
    state = ModuleState(program)
    state_tensors = state.get_tensors()
    batch_tensors = batch.get_tensors()
    index_by_id = {id(tensor): index for index, tensor in enumerate(state_tensors.values())}
    if any(id(parameter) not in index_by_id for parameter in parameters):
        raise ValueError("the program trains a pyro.param site; expected only parameters of the network and guide")

    def compute_sums(*inputs: Tensor) -> list[Tensor]:
        traced_state = dict(zip(state_tensors, inputs[: len(state_tensors)], strict=True))
        traced_batch = batch.with_tensors(dict(zip(batch_tensors, inputs[len(state_tensors) :], strict=True)))
        traced_parameters = [inputs[index_by_id[id(parameter)]] for parameter in parameters]
        sums = torch.func.functional_call(
            state, traced_state, lambda: program.compute_sums(traced_batch, traced_parameters)
        )
        return [values.contiguous() for values in sums]  # The graphs of all shapes then feed one update graph.

    with skip_validation(grid_shape):
        # The categories and prior logits of a program's discrete sites are constants outside the modules.
        has_constants = isinstance(program.net, ProgramNP)
        return _trace_function(compute_sums, [*state_tensors.values(), *batch_tensors.values()], has_constants)


def trace_update(optimizer: Optimizer, sums: list[Tensor], rate: Tensor) -> GraphModule:
    """`apply_sums`, as a graph whose inputs are the parameters, the optimizer's state, `sums` and `rate`."""
    mutated_tensors = [*optimizer.parameters, *optimizer.state()]

    def update(*inputs: Tensor) -> Tensor:
        replacements = {id(tensor): traced for tensor, traced in zip(mutated_tensors, inputs, strict=False)}
        traced_optimizer = copy.deepcopy(optimizer, memo=replacements)
        *traced_sums, traced_rate = inputs[len(mutated_tensors) :]
        return apply_sums(traced_optimizer, traced_sums, traced_rate)

    return _trace_function(update, [tensor.detach() for tensor in (*mutated_tensors, *sums, rate)])


def _trace_function(function: Callable, inputs: Sequence[Tensor], has_constants: bool = False) -> GraphModule:
    fake_mode = FakeTensorMode(allow_non_fake_inputs=has_constants)
    # Copies, so that two inputs that happen to be one tensor stay two inputs.
    copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    decompositions = {torch.ops.aten._foreach_norm.Scalar: _compute_norms}
    graph_module = make_fx(function, decompositions, tracing_mode="fake")(*map(fake_mode.from_tensor, copies))
    graph = graph_module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        # The graph runs without autograd, and these nodes would only lengthen compilation.
        node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
    graph_module.recompile()
    return graph_module


def _compute_norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """`_foreach_norm` as separate reductions. Inductor fuses those, and has no kernel for the other."""
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
