"""Networks whose targets attend to the context: AttnCNP, AttnNP and TNP."""

import torch
from torch import Tensor, nn

from ..checks import check_minimum
from ..likelihoods import Likelihood
from ..nn import MLP, Attender, Fourier, Memory
from .pooled import Pooled
from .process import NeuralProcess
from .scaling import ScaledBatch


class AttnNP(Pooled):
    """The attentive neural process: a global latent z, and a deterministic path that all samples of z share.

    The path is an `Attender` with `context_layers` of self-attention and one of cross-attention, and `reach` as
    in `AttnCNP`. `deterministic_path=False` removes it. The other options are as in `NP`.

    >>> pnp.AttnNP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        latent_dim: int = 16,
        attention_width: int = 48,
        heads: int = 4,
        context_layers: int = 2,
        reach: tuple[float, float] | None = (0.05, 1.0),
        deterministic_path: bool = True,
        width: int = 64,
        encoder_layers: int = 2,
        pooled_layers: int = 1,
        decoder_layers: int = 2,
        frequencies: int = 16,
        band: tuple[float, float] = (1.0, 32.0),
        contrast: float | None = None,
        gated: bool = True,
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
        min_latent_scale: float = 0.1,
        latent_link: str = "sigmoid",
    ) -> None:
        check_minimum(1, latent_dim=latent_dim)
        super().__init__(
            x_dim, y_dim, latent_dim, min_scale=min_scale, likelihood=likelihood, noise=noise,
            min_latent_scale=min_latent_scale, latent_link=latent_link,
        )  # fmt: skip
        fourier = Fourier(x_dim, frequencies, band)
        target_features = attention_width if deterministic_path else 0
        self.build_modules(
            width, encoder_layers, pooled_layers, decoder_layers, fourier, contrast, gated, target_features
        )
        self.attender = None
        if deterministic_path:
            self.attender = Attender(
                fourier, y_dim, attention_width, heads, context_layers, target_layers=1, reach=reach
            )

    def encode(self, task: ScaledBatch) -> list[Memory] | None:
        return None if self.attender is None else self.attender.encode_context(task.context)

    def query(self, encoded: list[Memory] | None, task: ScaledBatch) -> Tensor:
        if self.attender is None:
            return super().query(None, task)
        features = [self.fourier(task.x_target), self.attender(task.x_target, encoded)]
        return self.decoder.embed_target(torch.cat(features, dim=-1))


class Attentive(NeuralProcess):
    """A conditional neural process made of an `Attender` and an MLP decoder on each target's representation."""

    def build_modules(self, attender: Attender, width: int, decoder_layers: int) -> None:
        self.attender = attender
        self.decoder: nn.Module = MLP(width, *[width] * decoder_layers, self.num_outputs)

    def encode(self, task: ScaledBatch) -> list[Memory]:
        return self.attender.encode_context(task.context)

    def query(self, encoded: list[Memory], task: ScaledBatch) -> Tensor:
        return self.attender(task.x_target, encoded)

    def decode(self, features: Tensor, z: None) -> Tensor:
        return self.decoder(features)


class AttnCNP(Attentive):
    """The attentive CNP: `context_layers` of self-attention, then one layer of cross-attention from the targets.

    `reach` is the range, in scaled x, of the initial lengthscales of the heads' Gaussian distance bias; None is plain
    dot-product attention. `frequencies` and `band` set the `Fourier` features of x. `NeuralProcess` describes the
    last three options.

    >>> pnp.AttnCNP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        context_layers: int = 2,
        width: int = 48,
        heads: int = 4,
        decoder_layers: int = 1,
        reach: tuple[float, float] | None = (0.05, 1.0),
        frequencies: int = 16,
        band: tuple[float, float] = (0.5, 16.0),
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
    ) -> None:
        super().__init__(x_dim, y_dim, min_scale=min_scale, likelihood=likelihood, noise=noise)
        fourier = Fourier(x_dim, frequencies, band)
        attender = Attender(fourier, y_dim, width, heads, context_layers, target_layers=1, reach=reach)
        self.build_modules(attender, width, decoder_layers)


class TNP(Attentive):
    """A transformer neural process: at each of `layers`, context and targets attend to the context.

    The other options are as in `AttnCNP`.

    >>> pnp.TNP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        layers: int = 3,
        width: int = 48,
        heads: int = 4,
        decoder_layers: int = 1,
        reach: tuple[float, float] | None = (0.05, 1.0),
        frequencies: int = 16,
        band: tuple[float, float] = (0.5, 16.0),
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
    ) -> None:
        check_minimum(1, layers=layers)
        super().__init__(x_dim, y_dim, min_scale=min_scale, likelihood=likelihood, noise=noise)
        fourier = Fourier(x_dim, frequencies, band)
        attender = Attender(fourier, y_dim, width, heads, context_layers=layers - 1, target_layers=layers, reach=reach)
        self.build_modules(attender, width, decoder_layers)
