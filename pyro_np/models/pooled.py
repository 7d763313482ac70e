"""The CNP and the NP: the context is encoded as one mean-pooled vector."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from ..batch import Batch
from ..checks import check_minimum
from ..likelihoods import Likelihood
from ..nn import Decoder, Fourier, MeanEncoder, is_hooked
from ..ranges import Extrapolation
from .conditioned import Conditioned
from .overrides import is_overridden
from .process import NeuralProcess
from .scaling import ScaledBatch

#: The methods that `Pooled.share` bypasses, and that a subclass's override must still reach.
_BYPASSED_METHODS = ("model", "guide", "prepare", "condition", "prior", "posterior")


class Pooled(NeuralProcess):
    """A mean-pooling encoder, and an MLP decoder on its output and each target's x."""

    def build_modules(
        self,
        width: int,
        encoder_layers: int,
        pooled_layers: int,
        decoder_layers: int,
        fourier: Fourier,
        contrast: float | None,
        gated: bool,
        target_features: int = 0,
    ) -> None:
        """Build the decoder and any latent encoder. `target_features` counts decoder inputs beyond those of x."""
        check_minimum(1, width=width, encoder_layers=encoder_layers, decoder_layers=decoder_layers)
        self.width = width
        self.encoder_layers = encoder_layers
        self.pooled_layers = pooled_layers
        self.contrast = contrast
        self.fourier = fourier
        feature_size = fourier.size + target_features
        code_size = self.latent_dim or width
        self.decoder = Decoder(feature_size, code_size, width, decoder_layers, self.num_outputs, gated)
        if self.latent_dim:
            self.latent_encoder = self.set_encoder(self.y_dim, 2 * self.latent_dim)
        if not pooled_layers and not target_features:
            # The network sees only a mean over the context, which converges as the context grows.
            self.supported_extrapolation = Extrapolation.LARGE_CONTEXTS

    def set_encoder(self, y_dim: int, outputs: int) -> nn.Module:
        fourier = copy.deepcopy(self.fourier)
        return MeanEncoder(fourier, y_dim, self.width, self.encoder_layers, self.pooled_layers, outputs, self.contrast)

    def query(self, encoded: Any, task: ScaledBatch) -> Tensor:
        return self.decoder.embed_target(self.fourier(task.x_target))

    def decode(self, features: Tensor, z: Tensor) -> Tensor:
        return self.decoder(features, z)

    def share(
        self, model: Callable, guide: Any, batch: Batch, known: Conditioned | None = None
    ) -> tuple[Callable, Callable | None]:
        """As in `NeuralProcess`. With the network's own guide, the prior and the guide also share their embeddings."""
        if known is None and model == self.model and guide == self.guide and self._can_share_embeddings():
            self.check_shapes(batch)
            known = self._condition_with_proposal(batch)
        return super().share(model, guide, batch, known)

    def _can_share_embeddings(self) -> bool:
        if not self.latent_dim or self.contrast or type(self.latent_encoder) is not MeanEncoder:
            return False
        is_modified = any(is_overridden(self, method) for method in _BYPASSED_METHODS)
        return not is_modified and not is_hooked(self.latent_encoder, recurse=False)

    def _condition_with_proposal(self, batch: Batch) -> Conditioned:
        """Embed each point once. The prior pools the embeddings of the context, and the guide all of them."""
        encoder = cast(MeanEncoder, self.latent_encoder)
        device_batch = batch.to(self.device)
        points = self.scaling(device_batch.get_all_points(), self.dtype)
        embeddings = encoder.embed_points(points)
        prior = self.gaussian(encoder.pool(embeddings, device_batch.mark_context_points()))
        proposal = self.gaussian(encoder.pool(embeddings, points.mask))
        context = batch.drop_targets()
        task = self.scale(context)
        known = self.conditioned(self, context, task, self.version(), encoded=self.encode(task), prior=prior)
        return replace(known.at(batch), proposals={self: proposal})


class NP(Pooled):
    """The latent neural process: z is one vector of size `latent_dim`.

    Layer counts are of hidden layers. `frequencies` and `band` set the `Fourier` features of x, `contrast` is
    that of `PointFeatures`, and `gated` that of `Decoder`. The papers' networks have `frequencies=0, gated=False`.
    `NeuralProcess` describes the last five options.

    >>> pnp.NP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        latent_dim: int = 64,
        width: int = 128,
        encoder_layers: int = 2,
        pooled_layers: int = 0,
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
        self.build_modules(width, encoder_layers, pooled_layers, decoder_layers, fourier, contrast, gated)


class CNP(Pooled):
    """The conditional neural process, Eq. 8: a deterministic pooled vector, with no latent. Options are as in `NP`.

    >>> pnp.CNP(1, 1).predict([0.0, 1.0], [0.3, 0.5], [0.2, 0.4, 0.6]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        width: int = 128,
        encoder_layers: int = 2,
        pooled_layers: int = 0,
        decoder_layers: int = 2,
        frequencies: int = 16,
        band: tuple[float, float] = (1.0, 32.0),
        contrast: float | None = None,
        gated: bool = True,
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
    ) -> None:
        super().__init__(x_dim, y_dim, min_scale=min_scale, likelihood=likelihood, noise=noise)
        fourier = Fourier(x_dim, frequencies, band)
        self.build_modules(width, encoder_layers, pooled_layers, decoder_layers, fourier, contrast, gated)
        self.encoder = self.set_encoder(y_dim, width)

    def encode(self, task: ScaledBatch) -> Tensor:
        return self.encoder(task.context)

    def query(self, encoded: Tensor, task: ScaledBatch) -> Tensor:
        """With no latent, the whole decoder runs here, and `decode` is the identity."""
        embedded_targets = super().query(None, task)
        return self.decoder(embedded_targets, encoded)

    def decode(self, features: Tensor, z: Tensor | None) -> Tensor:
        return features
