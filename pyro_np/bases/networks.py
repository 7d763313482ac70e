"""The two small networks of `FourierBasis`: one of u alone, and one of x and u."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..nn import MLP, sine_features

#: Output layers start this much smaller than torch's default, so that training starts from a stationary process.
_INITIAL_OUTPUT_GAIN = 0.1
#: The angular frequencies of the sine features that the local network sees.
_INPUT_FREQUENCIES = (1.0, 2.0, 4.0, 8.0)
#: How many features of each input locate it relative to a position that u sets.
NUM_POSITION_FEATURES = 4
#: The bounds of a log amplitude. The upper one keeps the solve's matrix factorable when SI-NP's prior term inflates it.
_MIN_LOG_VALUE = -12
_MAX_LOG_VALUE = 4.5


def exponentiate(log_values: Tensor) -> Tensor:
    """exp, with bounds."""
    return log_values.clamp(_MIN_LOG_VALUE, _MAX_LOG_VALUE).exp()


class HyperNetwork(nn.Module):
    """From u to named tensors: a linear head, which `FourierBasis` initializes, plus an MLP head that starts small."""

    def __init__(self, u_dim: int, width: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.shapes = dict(shapes)
        output_size = sum(map(math.prod, shapes.values()))
        self.linear_head = nn.Linear(u_dim, output_size)
        self.mlp_head = MLP(u_dim, width, output_size)
        shrink_layer(self.mlp_head.last)

    def forward(self, u: Tensor) -> dict[str, Tensor]:
        """Each `[problems, *shape]`."""
        return self.split(self.linear_head(u) + self.mlp_head(u), dim=1)

    def split(self, values: Tensor, dim: int = 0) -> dict[str, Tensor]:
        """Views of `values` by name, along the axis `dim` of outputs."""
        parts = values.split([math.prod(shape) for shape in self.shapes.values()], dim=dim)
        return {
            name: part.unflatten(dim, shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class LocalOutputs(NamedTuple):
    """Each is `[problems, points, y_dim, ...]`."""

    #: The mean of f, followed by the likelihood's parameters.
    outputs: Tensor
    #: A positive factor on the stationary features.
    gain: Tensor
    features: Tensor


class LocalNetwork(nn.Module):
    """What is not stationary: a residual MLP of x, whose hidden layer u modulates as in FiLM."""

    def __init__(self, x_dim: int, y_dim: int, num_likelihood_inputs: int, rank: int, width: int) -> None:
        super().__init__()
        self.output_sizes = [num_likelihood_inputs, 1, rank]
        #: The features of each input: itself, its relative position, and its sines and cosines.
        self.input_sizes = [1, NUM_POSITION_FEATURES, 2 * len(_INPUT_FREQUENCIES)]
        self.input_layer = nn.Linear(x_dim * sum(self.input_sizes), width)
        self.hidden_layer = nn.Linear(width, width)
        self.output_layer = nn.Linear(width, y_dim * sum(self.output_sizes))
        shrink_layer(self.output_layer)

    def forward(self, x: Tensor, positions: Tensor, film_scale: Tensor, film_shift: Tensor) -> LocalOutputs:
        """x is `[problems, points, x_dim]`, `positions` has a further axis, and the others are `[problems, width]`."""
        phases = x[..., None] * x.new_tensor(_INPUT_FREQUENCIES)
        inputs = torch.cat([x[..., None], positions, sine_features(phases) / 2], dim=-1)
        hidden = self.input_layer(inputs.flatten(2))
        hidden = F.silu(torch.addcmul(film_shift[:, None], hidden, 1 + film_scale[:, None]))
        hidden = hidden + F.silu(self.hidden_layer(hidden))
        result = self.output_layer(hidden).unflatten(-1, (-1, sum(self.output_sizes)))
        outputs, log_gain, features = result.split(self.output_sizes, dim=-1)
        return LocalOutputs(outputs, exponentiate(log_gain[..., 0]), features)

    def get_feature_weights(self) -> Tensor:
        """The rows of the output layer that give the learned features."""
        weights = self.output_layer.weight.unflatten(0, (-1, sum(self.output_sizes)))
        return weights[:, -self.output_sizes[-1] :]


@torch.no_grad()
def shrink_layer(layer: nn.Linear) -> None:
    layer.weight.mul_(_INITIAL_OUTPUT_GAIN)
    layer.bias.zero_()
