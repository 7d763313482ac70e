"""Multi-head self-attention and cross-attention to a context, on torch's fused kernel."""

import copy
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .features import Fourier, Observations, PointFeatures
from .mlp import MLP
from .shortcuts import enable_all_derivatives

#: CUDA's fused kernel for masked attention takes only heads whose size is a multiple of this.
_CUDA_HEAD_ALIGNMENT = 8
#: The ratio of the hidden width of a block's MLP to the token width.
_MLP_EXPANSION = 2


class Memory(NamedTuple):
    """A context's cached keys and values, `[tasks, heads, 1 + points, size]`, and its attention mask."""

    keys: Tensor
    values: Tensor
    mask: Tensor


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, alignment: int) -> Tensor:
    """Unscaled dot-product attention, with each head's size padded by zeros to a multiple of `alignment`."""
    head_size = values.shape[-1]
    padding = -head_size % alignment
    if padding:
        queries, keys, values = (F.pad(tensor, (0, padding)) for tensor in (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)[..., :head_size]


def _attend(queries: Tensor, memory: Memory) -> Tensor:
    """`fused_attention` of `queries` to `memory`, with derivatives of every order."""
    mask = memory.mask
    alignment = 1 if queries.is_cpu else _CUDA_HEAD_ALIGNMENT

    def attend_fused(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return fused_attention(queries, keys, values, mask, alignment)

    def attend_eagerly(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        logits = (queries @ keys.mT).where(mask, -math.inf)
        return logits.softmax(-1) @ values

    return enable_all_derivatives(attend_fused, attend_eagerly, queries, memory.keys, memory.values)


class AttentionBlock(nn.Module):
    """A pre-norm transformer block: residual multi-head attention, then a residual MLP.

    Every memory starts with a zero key and value, an attention sink, so the softmax is defined for an empty context.

    With `reach`, head h adds the Gaussian distance bias `-|x - x'|^2 / (2 l_h^2)` to its logits. The lengthscales l_h
    are learned, and start spaced geometrically over `reach`. The head also outputs its attention-weighted offset
    `(x' - x) / l_h`, and its attention mass outside the sink. With u = x / l_h, the bias is the dot product of
    `[u, 1, |u|^2 / 2]` and `[u', -|u'|^2 / 2, -1]`, so it is appended to queries and keys and the kernel stays fused.
    """

    def __init__(self, x_dim: int, width: int, heads: int, reach: tuple[float, float] | None) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width is {width}; expected a multiple of heads ({heads})")
        self.num_heads = heads
        self.head_size = width // heads
        self.norm = nn.LayerNorm(width)
        self.memory_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.query = MLP(width, width)
        self.key = MLP(width, width)
        self.value = MLP(width, width)
        num_positional_outputs = heads * (x_dim + 1) if reach else 0
        self.merge = MLP(width + num_positional_outputs, width)
        self.mlp = MLP(width, _MLP_EXPANSION * width, width)
        #: The log of each head's lengthscale.
        self.log_lengths: nn.Parameter | None = None
        if reach:
            self.log_lengths = nn.Parameter(torch.linspace(math.log(reach[0]), math.log(reach[1]), heads))

    def encode_context(self, tokens: Tensor, x: Tensor, mask: Tensor, key_inputs: Tensor | None = None) -> Memory:
        """Project `tokens` to keys and values. Keys are projected from `key_inputs` instead, if it is given."""
        tokens = self.memory_norm(tokens)
        keys = self._split_heads(self.key(tokens if key_inputs is None else key_inputs))
        values = self._split_heads(self.value(tokens))
        if self.log_lengths is not None:
            position, half_square_norm, ones = _compute_distance_terms(x, self.log_lengths)
            keys = torch.cat([keys, position, -half_square_norm, -ones], dim=-1)
            # The first `ones` sums to the attention mass. The second pads the values to the size of the keys.
            values = torch.cat([values, position, ones, ones], dim=-1)
        # Prepend the attention sink.
        keys = F.pad(keys, (0, 0, 1, 0))
        values = F.pad(values, (0, 0, 1, 0))
        mask = F.pad(mask, (1, 0), value=True)
        return Memory(keys, values, mask[:, None, None])

    def forward(self, tokens: Tensor, x: Tensor, memory: Memory) -> Tensor:
        """Update `tokens` `[tasks, points, width]` at positions `x`. Each attends to `memory`, and not to the rest."""
        queries = self._split_heads(self.query(self.norm(tokens))) * self.head_size**-0.5
        if self.log_lengths is None:
            attended = _attend(queries, memory)
        else:
            position, half_square_norm, ones = _compute_distance_terms(x, self.log_lengths)
            queries = torch.cat([queries, position, ones, half_square_norm], dim=-1)
            column_sizes = [self.head_size, x.shape[-1], 1, 1]
            content, key_position, mass, _ = _attend(queries, memory).split(column_sizes, dim=-1)
            offset = key_position - mass * position
            attended = torch.cat([content, offset, mass], dim=-1)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))

    def _split_heads(self, hidden: Tensor) -> Tensor:
        """`[tasks, points, width] -> [tasks, heads, points, head_size]`."""
        return hidden.unflatten(-1, (self.num_heads, self.head_size)).transpose(1, 2)


def _compute_distance_terms(x: Tensor, log_lengthscales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """u = x / l_h, `|u|^2 / 2` and 1 for each head h, each `[tasks, heads, points, ...]`."""
    position = x[:, None] * (-log_lengthscales).exp()[:, None, None]
    half_square_norm = position.square().sum(-1, keepdim=True) / 2
    return position, half_square_norm, torch.ones_like(half_square_norm)


class Attender(nn.Module):
    """Self-attention over a context, and cross-attention from targets to its last `target_layers` hidden states.

    With no self-attention, keys and queries share one embedding of x, as in "Attentive Neural Processes".
    The cost is O(n (n + m)) for n context points and m targets.
    """

    def __init__(
        self,
        fourier: Fourier,
        y_dim: int,
        width: int,
        heads: int,
        context_layers: int,
        target_layers: int,
        reach: tuple[float, float] | None,
    ) -> None:
        super().__init__()
        self.features = PointFeatures(copy.deepcopy(fourier), y_dim)
        self.embed_point = MLP(self.features.size, width, width)
        self.embed_place = MLP(fourier.size, width, width)
        x_dim = len(fourier.directions)
        self.context_blocks = nn.ModuleList(AttentionBlock(x_dim, width, heads, reach) for _ in range(context_layers))
        self.target_blocks = nn.ModuleList(AttentionBlock(x_dim, width, heads, reach) for _ in range(target_layers))

    def encode_context(self, context: Observations) -> list[Memory]:
        """Run the self-attention, and return one `Memory` for each cross-attention block."""
        context_blocks = cast(list[AttentionBlock], list(self.context_blocks))
        target_blocks = cast(list[AttentionBlock], list(self.target_blocks))
        tokens = self.embed_point(self.features(context))
        hidden_states = [tokens]
        for block in context_blocks:
            memory = block.encode_context(tokens, context.x, context.mask)
            tokens = block(tokens, context.x, memory)
            hidden_states.append(tokens)
        key_inputs = None if context_blocks else self._embed_positions(context.x)
        attended_states = hidden_states[-len(target_blocks) :]
        return [
            block.encode_context(state, context.x, context.mask, key_inputs)
            for block, state in zip(target_blocks, attended_states, strict=True)
        ]

    def forward(self, x: Tensor, memories: list[Memory]) -> Tensor:
        """The representation of each target at `x` after cross-attention: `[tasks, points, width]`."""
        tokens = self._embed_positions(x)
        for block, memory in zip(self.target_blocks, memories, strict=True):
            tokens = block(tokens, x, memory)
        return tokens

    def _embed_positions(self, x: Tensor) -> Tensor:
        return self.embed_place(self.features.fourier(x))
