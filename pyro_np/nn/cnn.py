"""Convolutional networks on a task's grid."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from .features import Observations
from .grid import SET_CONVOLUTION_CHANNELS, Grid
from .mlp import MLP

#: The side of a dense kernel for each `x_dim`.
_DEFAULT_KERNEL_SIZES = frozendict({1: 5, 2: 3})


class CNN(nn.Module):
    """Residual dilated convolutions in 1-D or 2-D: `[n, *shape, inputs] -> [n, *smaller shape, outputs]`.

    The convolutions are unpadded: the output loses `radius` cells at each edge, so no value depends on the grid's
    extent. There is no normalization layer, so no value depends on another task. With `kernel`, the layers are
    depthwise-separable and of that size.
    """

    def __init__(
        self, x_dim: int, inputs: int, width: int, dilations: Sequence[int], outputs: int, kernel: int | None = None
    ) -> None:
        super().__init__()
        side = kernel or _DEFAULT_KERNEL_SIZES[x_dim]
        # A 1-D grid runs as a 2-D grid of height 1, because channels-last kernels exist only in 2-D.
        kernel_shape = (1, side) if x_dim == 1 else (side, side)

        def build_layer(dilation: int) -> nn.Module:
            if not kernel:
                return nn.Conv2d(width, width, kernel_shape, dilation=dilation)
            depthwise = nn.Conv2d(width, width, kernel_shape, dilation=dilation, groups=width)
            pointwise = nn.Conv2d(width, width, 1)
            return nn.Sequential(depthwise, pointwise)

        self.embed = MLP(inputs, width)
        self.layers = nn.ModuleList(map(build_layer, dilations))
        self.head = MLP(width, outputs)
        self.radius = self.compute_radius(x_dim, dilations, kernel)

    @staticmethod
    def compute_radius(x_dim: int, dilations: Sequence[int], kernel: int | None = None) -> int:
        """The radius of the receptive field, in cells."""
        side = kernel or _DEFAULT_KERNEL_SIZES[x_dim]
        return sum(dilations) * (side // 2)

    def forward(self, field: Tensor) -> Tensor:
        is_1d = field.dim() == 3
        if is_1d:
            field = field[:, None]
        hidden = self.embed(field).permute(0, 3, 1, 2)
        for layer in self.layers:
            update = layer(F.gelu(hidden))
            hidden = update + _crop_center(hidden, *update.shape[2:])
        output = self.head(hidden.permute(0, 2, 3, 1))
        return output[:, 0] if is_1d else output


def _crop_center(images: Tensor, height: int, width: int) -> Tensor:
    """The central `height` by `width` cells of `[n, channels, rows, columns]`."""
    top = (images.shape[2] - height) // 2
    left = (images.shape[3] - width) // 2
    return images[:, :, top : images.shape[2] - top, left : images.shape[3] - left]


class GridEncoder(nn.Module):
    """A set convolution, then a CNN: `Observations, Grid -> [tasks, 1, *grid.shape, outputs]`."""

    def __init__(
        self, x_dim: int, y_dim: int, width: int, dilations: Sequence[int], outputs: int, kernel: int | None = None
    ) -> None:
        super().__init__()
        self.cnn = CNN(x_dim, SET_CONVOLUTION_CHANNELS * y_dim, width, dilations, outputs, kernel)

    @property
    def head(self) -> MLP:
        return self.cnn.head

    def forward(self, points: Observations, grid: Grid) -> Tensor:
        field = grid.pad(self.cnn.radius).apply_set_convolution(points)
        return self.cnn(field)[:, None]
