"""A baseline: GPyTorch's exact GP with an RBF kernel, built as in its manual."""

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        batch_shape = x.shape[:-2]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch_shape))
        rbf = gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[-1], batch_shape=batch_shape)
        self.kernel = gpytorch.kernels.ScaleKernel(rbf, batch_shape=batch_shape)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))

    def set_hyperparameters(self, amplitude: float, lengthscale: float, noise_scale: float) -> None:
        self.kernel.outputscale = amplitude**2
        self.kernel.base_kernel.lengthscale = lengthscale
        self.likelihood.noise = noise_scale**2

    def fit_hyperparameters(self, steps: int = 50) -> None:
        """Maximize each task's marginal likelihood by Adam."""
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        log_evidence = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = -log_evidence(self(*self.train_inputs), self.train_targets).sum()
            loss.backward()
            optimizer.step()

    @torch.no_grad()
    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predictive mean and standard deviation."""
        prediction = self.eval().likelihood(self(x))
        return prediction.mean, prediction.stddev
