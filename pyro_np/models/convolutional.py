"""Translation-equivariant networks: ConvCNP and ConvNP."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..checks import check_minimum
from ..likelihoods import Likelihood
from ..nn import CNN, MLP, Grid, GridEncoder, Observations, Stencil
from ..ranges import Extrapolation
from .process import NeuralProcess
from .scaling import ScaledBatch

# The defaults for each `x_dim`. In 1-D they give a receptive field of radius 44 cells, or 1.4 in scaled x. A 2-D grid
# is coarser and its CNN shallower, because its cell count is quadratic in the resolution.
_DEFAULT_DILATIONS = frozendict({1: (1, 2, 4, 8, 4, 2, 1), 2: (1, 2, 4, 2, 1)})
_DEFAULT_SPACINGS = frozendict({1: 1 / 32, 2: 1 / 8})
#: z is `[samples, tasks, 1, *cells, latent_dim]`.
_FIRST_CELL_AXIS = 3


class Convolutional(NeuralProcess):
    """A set convolution onto each task's `Grid`, a CNN, and an MLP on its value at each target."""

    has_grid = True
    supported_extrapolation = Extrapolation.X
    #: The radius of the decoder's receptive field: the cells of z that it needs beyond the points.
    margin = 0
    kernel: int | None = None

    def configure_grid(self, width: int, dilations: Sequence[int] | None, spacing: float | None, on_grid: bool) -> None:
        """Validate and store the options of the grid and its encoder, with the defaults for `x_dim`."""
        if self.x_dim > 2:
            raise ValueError(f"x_dim is {self.x_dim}; {type(self).__name__} expects 1 or 2. Try an attentive network")
        self.dilations = tuple(dilations or _DEFAULT_DILATIONS[self.x_dim])
        self.spacing = _DEFAULT_SPACINGS[self.x_dim] if spacing is None else spacing
        if not self.spacing > 0:
            raise ValueError(f"spacing is {spacing}; expected a positive number")
        # Record the resolved defaults, so that changing one cannot change a saved network.
        for name, value in ("dilations", self.dilations), ("spacing", self.spacing):
            if name in self.config and self.config[name] is None:
                self.config[name] = value
        self.width = width
        self.on_grid = on_grid

    def build_grid(self, context: Observations, x_target: Tensor, target_mask: Tensor) -> Grid:
        radius = self.margin + CNN.compute_radius(self.x_dim, self.dilations, self.kernel)
        grid = Grid.from_points(context, x_target, target_mask, self.spacing, self.on_grid, radius)
        return grid.pad(self.margin)

    def set_encoder(self, y_dim: int, outputs: int) -> nn.Module:
        return GridEncoder(self.x_dim, y_dim, self.width, self.dilations, outputs, self.kernel)


class ConvCNP(Convolutional):
    """The convolutional CNP.

    `spacing` is the grid's, in scaled x: by default 1/32 in 1-D and 1/8 in 2-D. With `on_grid`, points must lie on
    cells, as pixels do, and are not smoothed. The CNN has one layer for each of `dilations`. `NeuralProcess`
    describes the last three options.

    >>> pnp.ConvCNP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        width: int = 32,
        dilations: Sequence[int] | None = None,
        spacing: float | None = None,
        on_grid: bool = False,
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
    ) -> None:
        super().__init__(x_dim, y_dim, min_scale=min_scale, likelihood=likelihood, noise=noise)
        self.configure_grid(width, dilations, spacing, on_grid)
        self.encoder = self.set_encoder(y_dim, self.width)
        self.head = MLP(self.width, self.width, self.num_outputs)

    def encode(self, task: ScaledBatch) -> Tensor:
        return self.encoder(task.context, task.grid)

    def query(self, encoded: Tensor, task: ScaledBatch) -> Tensor:
        assert task.grid is not None
        stencil = task.grid.build_stencil(task.x_target, task.target_mask)
        return stencil.interpolate(encoded[None])[0]

    def decode(self, features: Tensor, z: None) -> Tensor:
        return self.head(features)


class ConvNP(Convolutional):
    """The convolutional NP: z is a function on the grid, `[tasks, 1, *cells, latent_dim]`, between two CNNs.

    With `global_latent`, half of z's channels are averaged over the context's bounding box. With `kernel`,
    both CNNs have depthwise-separable layers of that size, as the tutorial's do. The other options are as in
    `ConvCNP` and `NeuralProcess`.

    >>> pnp.ConvNP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        latent_dim: int = 8,
        decoder_width: int = 32,
        decoder_dilations: Sequence[int] = (1, 2, 1),
        global_latent: bool = False,
        kernel: int | None = None,
        width: int = 32,
        dilations: Sequence[int] | None = None,
        spacing: float | None = None,
        on_grid: bool = False,
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
        min_latent_scale: float = 0.1,
        latent_link: str = "sigmoid",
    ) -> None:
        check_minimum(2 if global_latent else 1, latent_dim=latent_dim)
        super().__init__(
            x_dim, y_dim, latent_dim, min_scale=min_scale, likelihood=likelihood, noise=noise,
            min_latent_scale=min_latent_scale, latent_link=latent_link,
        )  # fmt: skip
        if kernel is not None and not (kernel > 1 and kernel % 2 == 1):
            raise ValueError(f"kernel is {kernel}; expected an odd number above 1, or None")
        self.kernel = kernel
        self.configure_grid(width, dilations, spacing, on_grid)
        self.latent_encoder = self.set_encoder(y_dim, 2 * latent_dim)
        self.decoder = CNN(x_dim, latent_dim, decoder_width, decoder_dilations, decoder_width, kernel)
        self.head = MLP(decoder_width, decoder_width, self.num_outputs)
        self.margin = self.decoder.radius
        self.global_latent = global_latent

    def query(self, encoded: None, task: ScaledBatch) -> tuple[Stencil, Tensor | None]:
        """The targets' stencil on the decoder's output grid, and the pooling weights of the global channels."""
        assert task.grid is not None
        stencil = task.grid.pad(-self.margin).build_stencil(task.x_target, task.target_mask)
        if not self.global_latent:
            return stencil, None
        return stencil, task.grid.compute_context_window()[:, None, ..., None]

    def decode(self, features: tuple[Stencil, Tensor | None], z: Tensor) -> Tensor:
        stencil, window = features
        if window is not None:
            local_channels, global_channels = z.chunk(2, dim=-1)
            cell_axes = tuple(range(_FIRST_CELL_AXIS, z.dim() - 1))
            pooled = (global_channels * window).sum(cell_axes, keepdim=True)
            z = torch.cat([local_channels, pooled.expand_as(global_channels)], dim=-1)
        field = self.decoder(z.flatten(0, 2)).unflatten(0, z.shape[:2])
        return self.head(stencil.interpolate(field))
