"""y = A z + noise, whose evidence and posterior are known exactly."""

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import MultivariateNormal


class LinearGaussian(nn.Module):
    """A user-defined Pyro model. Its argument is y, `[tasks, points]`."""

    def __init__(self, latents=2, points=5, noise=1.0, orthogonal=False):
        super().__init__()
        matrix = torch.randn(points, latents, dtype=torch.float64)
        self.matrix = nn.Parameter(torch.linalg.qr(matrix)[0] if orthogonal else matrix / 2)
        self.loc = nn.Parameter(torch.randn(latents, dtype=torch.float64) / 2)
        self.log_scale = nn.Parameter(torch.zeros(latents, dtype=torch.float64))
        self.noise = noise

    def forward(self, y):
        with pyro.plate("tasks", len(y), dim=-2):
            z = pyro.sample("z", dist.Normal(self.loc, self.log_scale.exp()).to_event(1))
            with pyro.plate("points", y.shape[1], dim=-1):
                pyro.sample("y", dist.Normal((z * self.matrix).sum(-1), self.noise), obs=y)

    def prior_guide(self, y, detach=False):
        loc = self.loc
        scale = self.log_scale.exp()
        if detach:
            loc = loc.detach()
            scale = scale.detach()
        with pyro.plate("tasks", len(y), dim=-2):
            pyro.sample("z", dist.Normal(loc, scale).to_event(1))

    def marginal(self):
        factor = self.matrix * self.log_scale.exp()
        noise = self.noise**2 * torch.eye(len(factor), dtype=factor.dtype)
        return MultivariateNormal(self.matrix @ self.loc, factor @ factor.T + noise)

    def simulate(self, tasks=3):
        return self.marginal().sample((tasks,))

    def evidence(self, y):
        return self.marginal().log_prob(y)

    @torch.no_grad()
    def posterior(self, y):
        precision = (-2 * self.log_scale).exp()
        covariance = (precision.diag() + self.matrix.T @ self.matrix / self.noise**2).inverse()
        return MultivariateNormal((precision * self.loc + y @ self.matrix / self.noise**2) @ covariance, covariance)


class FreeGuide(nn.Module):
    """A diagonal Gaussian for each task."""

    def __init__(self, tasks=3, latents=2):
        super().__init__()
        self.loc = nn.Parameter(torch.randn(tasks, 1, latents, dtype=torch.float64) / 4)
        self.log_scale = nn.Parameter(torch.zeros(tasks, 1, latents, dtype=torch.float64))

    def forward(self, y):
        with pyro.plate("tasks", len(y), dim=-2):
            pyro.sample("z", dist.Normal(self.loc, self.log_scale.exp()).to_event(1))
