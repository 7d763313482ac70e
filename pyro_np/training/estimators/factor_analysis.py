"""Fitting a mixture of factor analyzers to whole images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...bases import PixelBasis
from ...data import ImageTasks
from ...likelihoods import Normal
from ...linear_gaussian import LearnedComponents, solve_primal
from ...linear_gaussian.model import HALF_LOG_TWO_PI
from ...models import LinearNP
from ...ranges import Ranges
from ...seeding import derive_seed, use_seed
from .base import Estimator, TrainingSetup

_KMEANS_ITERATIONS = 10
_MAX_PIXEL_VALUE = 255
#: Images whose log densities are computed at once.
_CHUNK_SIZE = 1024
#: The loss is measured on this many images, where no E-step measures it on all.
_LOSS_SAMPLE_SIZE = 256
#: A component's noise variance is shrunk towards a quarter of that of all images, as if by this many more of them.
_PRIOR_IMAGE_COUNT = 20
_PRIOR_VARIANCE_FRACTION = 0.25
#: The noise starts at this fraction of the images' standard deviation, and is never below `_MIN_NOISE`.
_INITIAL_NOISE_FRACTION = 0.25
_MIN_NOISE = 1e-3
#: The randomized SVD's extra dimensions and power iterations.
_SVD_OVERSAMPLING = 16
_SVD_ITERATIONS = 4
#: Keeps every factor's loadings above zero, where their gradient would vanish.
_MIN_FACTOR_VARIANCE = 1e-6


class FactorAnalysis(Estimator):
    """Hard EM for a `PixelBasis`, started by k-means.

    A step fits each component to its images, by "Probabilistic Principal Component Analysis" in units of its noise,
    and then assigns each image to its most probable component. It costs O(images x components x pixels x rank).
    Gradient steps from a random start take many times as long to reach the same score.
    """

    name = "factor-analysis"
    objective_name = "hard EM on the likelihood of whole images"

    def __init__(self, num_rounds: int = 3) -> None:
        """`fit`'s `steps` overrides `num_rounds`."""
        self.num_rounds = num_rounds

    @torch.no_grad()
    def prepare(self, setup: TrainingSetup) -> None:
        super().prepare(setup)
        net = setup.net
        if not (
            isinstance(setup.tasks, ImageTasks)
            and isinstance(net, LinearNP)
            and isinstance(net.basis, PixelBasis)
            and isinstance(net.quadrature, LearnedComponents)
            and isinstance(net.likelihood, Normal)
        ):
            raise ValueError(f"the estimator {self.name!r} expects images, a PixelBasis and the likelihood 'normal'")
        images = setup.tasks.get_training_images()
        expected_shape = (net.basis.height, net.basis.width, net.y_dim)
        if images.shape[1:] != expected_shape:
            raise ValueError(f"the images have shape {tuple(images.shape[1:])}; the basis expects {expected_shape}")
        self.num_steps = setup.recipe.steps or self.num_rounds
        self.basis = net.basis
        self.logits = net.quadrature.logits
        self.likelihood = net.likelihood
        self.images = images.flatten(1).to(self.basis.means) / _MAX_PIXEL_VALUE
        self.pixel_variance = self.images.var(0, correction=0)
        self.min_noise = max(net.min_scale, _MIN_NOISE)
        initial_noise = max(self.min_noise, _INITIAL_NOISE_FRACTION * self.pixel_variance.mean().sqrt().item())
        self.noise_scales = self.images.new_full((self.basis.num_components, self.images.shape[1]), initial_noise)
        self.assignments = torch.zeros(len(images), dtype=torch.long, device=self.images.device)

    def get_state(self) -> list[Tensor]:
        return [self.assignments, self.noise_scales]

    @torch.no_grad()
    def take_step(self, step: int) -> float:
        net = self.setup.net
        with use_seed(derive_seed(self.setup.seed, step), net.device):  # The same in every process.
            if step == 0:
                self._run_kmeans()
            self._fit_components()
        net.ranges = Ranges.from_batches(self.setup.validation_batches, net.ranges)
        reassigns = step < self.num_steps - 1 and self.basis.num_components > 1
        images = self.images if reassigns else self.images[:_LOSS_SAMPLE_SIZE]
        log_joint = torch.cat([self._compute_log_joint(chunk) for chunk in images.split(_CHUNK_SIZE)], dim=1)
        if reassigns:
            self.assignments.copy_(log_joint.argmax(0))
        return -log_joint.logsumexp(0).mean().item() / self.basis.means.shape[1]

    def _run_kmeans(self) -> None:
        """Lloyd's algorithm, from random images."""
        num_components = self.basis.num_components
        centroids = self.images[torch.randint(len(self.images), (num_components,), device=self.images.device)]
        for _ in range(_KMEANS_ITERATIONS):
            self.assignments.copy_((2 * self.images @ centroids.T - centroids.square().sum(1)).argmax(1))
            counts = self.assignments.bincount(minlength=num_components)[:, None]
            totals = torch.zeros_like(centroids).index_add(0, self.assignments, self.images)
            centroids = (totals / counts).where(counts > 0, centroids)
        self.basis.means.copy_(centroids.view_as(self.basis.means))

    def _fit_components(self) -> None:
        basis = self.basis
        prior_sum_of_squares = _PRIOR_IMAGE_COUNT * _PRIOR_VARIANCE_FRACTION * self.pixel_variance
        for component, mean in enumerate(basis.means.flatten(1)):
            members = self.images[self.assignments == component]
            if len(members):
                mean.copy_(members.mean(0))
            loadings, residual_variance = _fit_ppca(members - mean, self.noise_scales[component], basis.num_features)
            variance = (len(members) * residual_variance + prior_sum_of_squares) / (len(members) + _PRIOR_IMAGE_COUNT)
            basis.loadings[component] = loadings.view(basis.loadings.shape[1:])
            self.noise_scales[component] = variance.sqrt().clamp(min=self.min_noise)
        self.logits.copy_((self.assignments.bincount(minlength=basis.num_components) + 1.0).log())
        noise_scales = self.noise_scales.view_as(basis.means)
        if basis.noise_scales.shape != noise_scales.shape:  # Homoskedastic.
            noise_scales = noise_scales.square().mean((0, 1), keepdim=True).sqrt()
        basis.noise_scales.copy_(self.likelihood.invert_scale(noise_scales))

    def _compute_log_joint(self, images: Tensor) -> Tensor:
        """log p(component, image): `[components, images]`. Whole images share one solve for each component."""
        components = zip(self.basis.means.flatten(1), self.basis.loadings.flatten(1, 2), self.noise_scales, strict=True)
        log_likelihoods = []
        for mean, loadings, noise in components:
            posterior = solve_primal([((loadings / noise[:, None]).double(), ((images - mean) / noise).double().T)])
            log_likelihoods.append(posterior.log_evidence - (noise.log() + HALF_LOG_TWO_PI).sum())
        return torch.stack(log_likelihoods) + self.logits.log_softmax(0)[:, None]


def _fit_ppca(centered: Tensor, noise: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Probabilistic PCA in units of `noise`: the loadings `[pixels, rank]`, and each pixel's residual variance."""
    rows = F.pad(centered, (0, 0, 0, 1)) / noise  # A row of zeros, so that an empty component has one.
    svd_rank = min(rank + _SVD_OVERSAMPLING, *rows.shape)
    _, singular_values, directions = torch.svd_lowrank(rows, svd_rank, niter=_SVD_ITERATIONS)
    variances = singular_values[:rank].square() / len(rows)
    directions = directions[:, :rank]
    total_variance = rows.square().mean(0)
    isotropic_variance = (total_variance - directions.square() @ variances).mean().clamp(min=0)
    factor_scales = (variances - isotropic_variance).clamp(min=_MIN_FACTOR_VARIANCE).sqrt()
    loadings = F.pad(directions * factor_scales, (0, rank - len(factor_scales)))
    residual_variance = (total_variance - loadings.square().sum(1)).clamp(min=0)
    return loadings * noise[:, None], residual_variance * noise.square()
