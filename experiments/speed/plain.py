"""A baseline: the pooled networks in plain PyTorch, transcribed directly from the equations."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from .cases import LEARNING_RATE, WIDTH, Case, CyclicTasks


def _build_mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(sizes):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class PlainNP(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        x_dim, y_dim = case.dims
        num_encoder_layers, num_decoder_layers = case.layer_counts
        self.point_encoder = _build_mlp(x_dim + y_dim, *[WIDTH] * num_encoder_layers)
        self.head = nn.Linear(WIDTH, WIDTH if case.model == "cnp" else 2 * WIDTH)
        self.decoder = _build_mlp(x_dim + WIDTH, *[WIDTH] * num_decoder_layers, 2 * y_dim)

    def encode(self, x: Tensor, y: Tensor) -> Tensor:
        return self.head(self.point_encoder(torch.cat([x, y], -1)).relu().mean(1, keepdim=True))

    def infer_latent(self, x: Tensor, y: Tensor) -> Normal:
        loc, log_variance = self.encode(x, y).chunk(2, -1)
        return Normal(loc, (log_variance / 2).exp() + 1e-6, validate_args=False)

    def decode(self, x: Tensor, z: Tensor) -> Normal:
        inputs = torch.cat([x.expand(len(z), -1, -1, -1), z.expand(-1, -1, x.shape[1], -1)], -1)
        loc, raw_scale = self.decoder(inputs).chunk(2, -1)
        return Normal(loc, 0.1 + 0.9 * nn.functional.softplus(raw_scale), validate_args=False)

    def forward(self, x_context: Tensor, y_context: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the case's objective or score for each task, or its predictive moments."""
        if self.case.model == "cnp":
            return self.decode(x, self.encode(x_context, y_context)[None]).log_prob(y).sum((0, 2, 3))
        operation = self.case.operation
        prior = self.infer_latent(x_context, y_context)
        proposal = self.infer_latent(x, y) if operation == "elbo" else prior
        z = proposal.rsample((self.case.num_particles,))
        likelihood = self.decode(x, z)
        if operation == "predict":
            variance = likelihood.variance.mean(0) + likelihood.mean.var(0)
            return torch.stack([likelihood.mean.mean(0), variance.sqrt()])
        log_likelihood = likelihood.log_prob(y).sum((2, 3))
        if operation == "elbo":
            return log_likelihood.mean(0) - kl_divergence(proposal, prior).sum((1, 2))
        if operation == "si":
            weights = log_likelihood.softmax(0).detach()
            return (weights * (log_likelihood + prior.log_prob(z).sum((2, 3)))).sum(0)
        return log_likelihood.logsumexp(0) - math.log(len(z))


def make_round(case: Case, net: nn.Module, run_operation: Callable[..., Tensor]) -> Callable[[], None]:
    """Return a function that calls `run_operation` on each batch, with a fused Adam step if the case trains."""
    source = CyclicTasks(case)
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True)

    def run_round() -> None:
        for _ in range(case.num_batches):
            with torch.set_grad_enabled(case.is_training):
                result = run_operation(*source.sample_tensors())
            if case.is_training:
                optimizer.zero_grad()
                (-result.mean()).backward()
                optimizer.step()

    return run_round
