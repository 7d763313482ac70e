"""Permutation-invariant set encoders."""

import torch
from torch import Tensor, nn

from .features import Fourier, Observations, PointFeatures
from .mlp import MLP

#: Divides log(1 + set size), so that this input is near 1 for a typical context of 50 points.
_LOG_COUNT_SCALE = 4


class MeanEncoder(nn.Module):
    """A Deep Sets encoder, `head(mean_i MLP(x_i, y_i))`: `Observations -> [tasks, 1, outputs]`.

    With `pooled_layers=0` the head is linear, as in the papers. Otherwise it is an MLP that also takes the log of
    the set's size, to which a mean is invariant. `contrast` is that of `PointFeatures`.
    """

    def __init__(
        self,
        fourier: Fourier,
        y_dim: int,
        width: int,
        layers: int,
        pooled_layers: int,
        outputs: int,
        contrast: float | None = None,
    ) -> None:
        super().__init__()
        self.features = PointFeatures(fourier, y_dim, contrast)
        self.each = MLP(self.features.size, *[width] * layers)
        self.encodes_count = pooled_layers > 0
        head_inputs = width + 1 if self.encodes_count else width
        self.head = MLP(head_inputs, *[width] * pooled_layers, outputs)

    def forward(self, points: Observations, grid: None = None) -> Tensor:
        return self.pool(self.embed_points(points), points.mask)

    def embed_points(self, points: Observations) -> Tensor:
        """`[tasks, points, width]`. Without `contrast`, a point's embedding depends on no other point."""
        return self.each(self.features(points)).relu()

    def pool(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """Encode the set of the points in `mask`, from their `embeddings`."""
        mask = mask[:, None].to(embeddings.dtype)
        count = mask.sum(-1, keepdim=True)
        pooled = (mask / count.clamp(min=1)) @ embeddings
        if self.encodes_count:
            pooled = torch.cat([pooled, count.log1p() / _LOG_COUNT_SCALE], dim=-1)
        return self.head(pooled)
