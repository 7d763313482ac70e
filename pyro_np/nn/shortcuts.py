"""Guards for fused kernels: when they may replace eager torch operations, and their higher-order derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_hooked(module: nn.Module, recurse: bool = True) -> bool:
    """Whether a global hook is registered, or a hook on `module` or, with `recurse`, on one of its submodules."""
    if torch_module._has_any_global_hook():
        return True
    modules = module.modules() if recurse else [module]
    return any(vars(submodule)[name] for submodule in modules for name in _HOOK_ATTRIBUTES)


def is_transformed() -> bool:
    """Whether the compiler, autocast, a `torch.func` transform or forward-mode AD is active."""
    return (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def enable_all_derivatives(kernel: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `kernel(*inputs)`, with support for double backward and function transforms.

    A fused `kernel` implements only the first reverse-mode derivative. `reference` computes the same function from
    eager operations, and supplies every other derivative.
    """
    if is_transformed():
        return reference(*inputs)
    output = kernel(*inputs)
    if not output.requires_grad:
        return output
    return _DoubleBackwardFallback.apply(reference, output, *inputs)


class _DoubleBackwardFallback(torch.autograd.Function):
    """The identity on a kernel's output. Under `create_graph=True`, backward takes the VJP of `reference` instead."""

    @staticmethod
    def forward(ctx: Any, reference: Callable[..., Tensor], output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, grad_output, *(None for _ in inputs)
        compute_vjp = torch.func.vjp(ctx.reference, *inputs)[1]
        return None, None, *compute_vjp(grad_output)
