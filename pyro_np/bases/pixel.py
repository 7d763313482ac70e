"""The basis for images."""

import torch
from torch import Tensor, nn

from ..checks import check_minimum
from ..linear_gaussian import LinearPredictor
from ..ranges import Extrapolation
from .base import Basis


class PixelBasis(Basis):
    """A mixture of factor analyzers: each component has a mean, loadings and a noise scale for every pixel.

    See "The EM Algorithm for Mixtures of Factor Analyzers". x is (row, column), and f is constant within a pixel. u is
    a component's index. The parameters start at zero, and the estimator `FactorAnalysis` sets them.

    Args:
        y_dim: the number of channels.
        rank: the number of factors.
        heteroskedastic: whether the noise differs between pixels and components.
    """

    supported_extrapolation = Extrapolation.SMALL_CONTEXTS | Extrapolation.LARGE_CONTEXTS
    #: A pixel far from its prediction is an edge, which is the most informative kind, and not an error.
    allows_contamination = False
    num_components: int

    def __init__(
        self, height: int, width: int, y_dim: int, *, num_components: int, rank: int, heteroskedastic: bool = True
    ) -> None:
        check_minimum(1, height=height, width=width, num_components=num_components, rank=rank)
        super().__init__(2, y_dim, u_dim=0, num_features=rank)
        self.height = height
        self.width = width
        self.num_components = num_components
        shape = (num_components, height * width, y_dim)
        self.means = nn.Parameter(torch.zeros(shape))
        #: Before the likelihood's softplus.
        self.noise_scales = nn.Parameter(torch.zeros(shape if heteroskedastic else (1, 1, y_dim)))
        self.loadings = nn.Parameter(torch.zeros(*shape, rank))

    def compute_input_scaling(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """To pixel indices, from coordinates in which the longer side spans [0, 1]."""
        spacing = 1 / max(1, self.height - 1, self.width - 1)
        return torch.zeros(2, dtype=torch.float64), torch.full((2,), spacing, dtype=torch.float64)

    def compute_shared(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> LinearPredictor:
        row, column = x.round().long().unbind(-1)
        pixel_index = row.clamp(0, self.height - 1) * self.width + column.clamp(0, self.width - 1)
        index = u[:, None] * self.means.shape[1] + pixel_index[task_index]

        def look_up(table: Tensor) -> Tensor:
            return table.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)

        noise_scales = look_up(self.noise_scales.expand_as(self.means))
        return LinearPredictor(look_up(self.means), look_up(self.loadings), noise_scales[..., None])
