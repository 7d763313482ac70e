"""Muon (momentum, orthogonalized by Newton-Schulz iterations) on matrices, and Adam on the other parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

#: A matrix with fewer rows or columns takes Adam.
_MIN_MUON_SIZE = 16
_MUON_MOMENTUM = 0.95
#: The quintic's coefficients, from "Muon: An optimizer for hidden layers in neural networks".
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 4
_NORM_EPSILON = 1e-12
_ADAM_BETA1 = 0.9
#: Adam's usual value, and a shorter memory for the short runs beside Muon.
_ADAM_BETA2 = 0.999
_ADAM_BETA2_WITH_MUON = 0.99
_ADAM_EPSILON = 1e-8


def uses_muon(parameter: Tensor) -> bool:
    """Every matrix that is large enough, a network's first and last included."""
    return parameter.dim() in (2, 4) and min(len(parameter), parameter[0].numel()) >= _MIN_MUON_SIZE


class Optimizer:
    """Takes steps on `parameters`, and none on a gradient that is not finite.

    With `muon_rate=0` it is plain Adam. `torch.optim.Muon` iterates in bfloat16, one matrix at a time, which
    is many times slower on most CPUs than these float32 batches.
    """

    def __init__(self, parameters: Iterable[Tensor], adam_rate: float, muon_rate: float, clip: float | None) -> None:
        self.parameters = list(parameters)
        self.adam_rate = adam_rate
        self.muon_rate = muon_rate
        self.clip = clip
        self._adam_beta2 = _ADAM_BETA2_WITH_MUON if muon_rate else _ADAM_BETA2
        self._adam_parameters: list[Tensor] = []
        groups_by_shape = defaultdict(list)
        for parameter in self.parameters:
            if muon_rate and uses_muon(parameter):
                groups_by_shape[len(parameter), parameter[0].numel()].append(parameter)
            else:
                self._adam_parameters.append(parameter)
        self._muon_groups = list(groups_by_shape.values())
        self._momenta = [group[0].new_zeros(len(group), *shape) for shape, group in groups_by_shape.items()]
        self._first_moments = [torch.zeros_like(parameter) for parameter in self._adam_parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in self._adam_parameters]
        self._step_counts = [parameter.new_zeros((), dtype=torch.float32) for parameter in self._adam_parameters]

    def state(self) -> list[Tensor]:
        """Every tensor that a checkpoint needs."""
        return [*self._momenta, *self._first_moments, *self._second_moments, *self._step_counts]

    @torch.no_grad()
    def step(self, loss: Tensor, gradients: list[Tensor], rate: float | Tensor = 1.0) -> Tensor:
        """Move by `rate` times the base rates. Returns whether the loss and gradients were finite.

        If they were not, nothing changes. That is decided on the device, so a GPU does not synchronize.
        """
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        is_finite = (norm + loss).isfinite()
        clipped = torch._foreach_mul(gradients, (self.clip / norm).clamp(max=1) if self.clip else 1.0)
        gradients_by_id = {
            id(parameter): _match_strides(gradient, parameter)
            for parameter, gradient in zip(self.parameters, clipped, strict=True)
        }
        adam_gradients = [gradients_by_id[id(parameter)] for parameter in self._adam_parameters]
        if adam_gradients and isinstance(rate, Tensor):  # As in a traced step.
            self._step_traced_adam(adam_gradients, rate, is_finite)
        elif adam_gradients:
            self._step_adam(adam_gradients, float(rate), is_finite)
        for group, momentum in zip(self._muon_groups, self._momenta, strict=True):
            gradient = torch.stack([gradients_by_id[id(parameter)].flatten(1) for parameter in group])
            self._step_muon(group, gradient, momentum, rate, is_finite)
        return is_finite

    def _step_adam(self, gradients: list[Tensor], rate: float, is_finite: Tensor) -> None:
        """One fused kernel."""
        adam(
            self._adam_parameters,
            gradients,
            self._first_moments,
            self._second_moments,
            [],
            self._step_counts,
            fused=True,
            found_inf=(~is_finite).float(),
            amsgrad=False,
            beta1=_ADAM_BETA1,
            beta2=self._adam_beta2,
            lr=self.adam_rate * rate,
            weight_decay=0,
            eps=_ADAM_EPSILON,
            maximize=False,
        )

    def _step_traced_adam(self, gradients: list[Tensor], rate: Tensor, is_finite: Tensor) -> None:
        """`_step_adam` in operators that the compiler can fuse, since it has no rule for the fused kernel.

        The bias corrections are shared and written with `exp`, which the compiler evaluates once. It would repeat the
        powers of torch's own unfused Adam for every entry.
        """
        step_count = self._step_counts[0].double() + 1
        step_size = self.adam_rate * rate / (1 - (step_count * math.log(_ADAM_BETA1)).exp())
        second_correction = (1 - (step_count * math.log(self._adam_beta2)).exp()).rsqrt()
        states = zip(self._adam_parameters, gradients, self._first_moments, self._second_moments, strict=True)
        for parameter, gradient, first_moment, second_moment in states:
            first_moment.copy_(first_moment.lerp(gradient, 1 - _ADAM_BETA1).where(is_finite, first_moment))
            second_moment.copy_(
                second_moment.lerp(gradient.square(), 1 - self._adam_beta2).where(is_finite, second_moment)
            )
            update = step_size * first_moment / (second_moment.sqrt() * second_correction + _ADAM_EPSILON)
            parameter.sub_(update.where(is_finite, 0))
        for count in self._step_counts:
            count.add_(is_finite)

    def _step_muon(
        self, group: list[Tensor], gradient: Tensor, momentum: Tensor, rate: float | Tensor, is_finite: Tensor
    ) -> None:
        """Nesterov momentum, for a stack of matrices of one shape."""
        gradient = gradient.where(is_finite, momentum)  # Interpolating between equal values changes nothing.
        momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
        updates = _orthogonalize(gradient.lerp(momentum, _MUON_MOMENTUM))
        step_size = self.muon_rate * rate * max(1, updates.shape[1] / updates.shape[2]) ** 0.5
        updates = updates * (is_finite.to(updates.dtype) * step_size)
        reshaped = [update.view(parameter.shape) for update, parameter in zip(updates, group, strict=True)]
        torch._foreach_sub_(group, reshaped)


def _match_strides(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Fused Adam pairs entries by their offset in memory, which `channels_last` changes."""
    return gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Move every singular value towards 1, by iterating X <- a X + (b G + c G^2) X with G = X X^T."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + _NORM_EPSILON)
    for iteration in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        if iteration == 0:  # A tighter bound on the largest singular value, which saves an iteration.
            bound = gram.norm(dim=(1, 2), keepdim=True) + _NORM_EPSILON
            x = x / bound.sqrt()
            gram = gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).contiguous()
