"""Multilayer perceptrons, where nearly all of a neural process's arithmetic is done."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .shortcuts import is_hooked, is_transformed

#: Rows in a tile, chosen so that its activations stay in the CPU's cache from one layer to the next.
TILE_ROWS = 8192
#: With fewer rows, the fast path's checks cost more than it saves.
_MIN_FAST_PATH_ROWS = 256
#: Just under 32 MiB, the largest value to which glibc raises its dynamic mmap threshold.
_MMAP_THRESHOLD_BYTES = 2**25 - 2**16


@cache
def _raise_mmap_threshold() -> None:
    """Free one large block, after which glibc reuses activations' memory. Otherwise a step takes up to 50% longer."""
    torch.empty(_MMAP_THRESHOLD_BYTES, dtype=torch.uint8, device="cpu")


class MLP(nn.Module):
    """Linear layers of the given sizes with ReLU between them: `[..., sizes[0]] -> [..., sizes[-1]]`."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        _raise_mmap_threshold()
        layers = [nn.Linear(in_features, out_features) for in_features, out_features in pairwise(sizes)]
        for layer in layers[:-1]:
            # He initialization. torch's default shrinks the activations' variance at each ReLU.
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        self.layers = nn.ModuleList(layers)
        self.out_features = sizes[-1]

    @property
    def last(self) -> nn.Linear:
        """The output layer."""
        return cast(nn.Linear, self.layers[-1])

    def forward(self, x: Tensor) -> Tensor:
        if not self._can_use_fast_path(x):
            return self._run_layers(x, torch.relu)
        rows = x.flatten(0, -2)
        if len(rows) > 2 * TILE_ROWS and not torch.is_grad_enabled():
            output = torch.cat([self._run_layers(tile, torch.relu_) for tile in rows.split(TILE_ROWS)])
        else:
            output = self._run_layers(rows, torch.relu_)
        return output.view(*x.shape[:-1], self.out_features)

    def _can_use_fast_path(self, x: Tensor) -> bool:
        """The fast path tiles the rows and overwrites each layer's output, which hooks and transforms would see."""
        if x.numel() < _MIN_FAST_PATH_ROWS * x.shape[-1]:
            return False
        unmodified = all(type(layer) is nn.Linear and "forward" not in vars(layer) for layer in self.layers)
        return unmodified and x.is_cpu and not is_transformed() and not any(map(is_hooked, self.layers))

    def _run_layers(self, hidden: Tensor, relu: Callable[[Tensor], Tensor]) -> Tensor:
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            hidden = relu(layer(hidden))
        return output_layer(hidden)


class Decoder(nn.Module):
    """An MLP on each pair of a target's features and a task's code, which is z or the pooled representation.

    The first layer is linear, so it is factorized into an embedding of each: its cost is per target, not per pair.
    With `gated`, the code also scales the target's embedding, which is feature-wise linear modulation (FiLM).
    """

    def __init__(self, features: int, code: int, width: int, layers: int, outputs: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.embed_target = MLP(features, width)
        self.embed_code = MLP(code, 2 * width if gated else width)
        self.rest = MLP(*[width] * layers, outputs)

    def forward(self, embedded: Tensor, code: Tensor) -> Tensor:
        """`embed_target`'s `[tasks, points, width]`, `[..., tasks, 1, code]` -> `[..., tasks, points, outputs]`."""
        modulation = self.embed_code(code)
        if self.gated:
            shift, gate = modulation.chunk(2, dim=-1)
            preactivation = torch.addcmul(shift, embedded, 1 + gate)
        else:
            preactivation = embedded + modulation
        return self.rest(F.relu_(preactivation))
