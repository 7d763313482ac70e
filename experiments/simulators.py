"""Pyro programs to amortize."""

import math
from collections.abc import Sequence

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import pad


def growth(x: Tensor) -> Tensor:
    """Logistic growth with an unknown rate, height and midpoint."""
    rate = pyro.sample("rate", dist.LogNormal(1.0, 0.4))
    top = pyro.sample("top", dist.LogNormal(0.0, 0.4))
    middle = pyro.sample("middle", dist.Normal(0.0, 0.5))
    return pyro.sample("y", dist.Normal(top * torch.sigmoid(rate * (x - middle)), 0.1).to_event(2))


def epidemic(x: Tensor) -> Tensor:
    """The infected share in the SIR equations, by 20 Euler steps from x = -2 to 2."""
    contact = pyro.sample("contact", dist.LogNormal(1.2, 0.25))
    recovery = pyro.sample("recovery", dist.LogNormal(-0.3, 0.3))
    susceptible, infected = torch.tensor(0.97), [torch.tensor(0.03)]
    for _ in range(20):
        new = 0.2 * contact * susceptible * infected[-1]
        susceptible = susceptible - new
        infected.append(infected[-1] + new - 0.2 * recovery * infected[-1])
    path, place = torch.stack(infected), (x + 2) / 0.2
    before = place.long().clamp(0, 19)
    return pyro.sample("y", dist.Normal(path[before].lerp(path[before + 1], place - before), 0.03).to_event(2))


PROGRAMS = frozendict(growth=(growth, ["rate", "top", "middle"]), epidemic=(epidemic, ["contact", "recovery"]))


def sinusoid(x: Tensor) -> Tensor:
    """Unknown frequency, phase and amplitude. With few points the posterior has many modes."""
    frequency = pyro.sample("frequency", dist.Uniform(0.5, 6.0))
    phase = pyro.sample("phase", dist.Uniform(-math.pi, math.pi))
    amplitude = pyro.sample("amplitude", dist.LogNormal(0.0, 0.4))
    return pyro.sample("y", dist.Normal(amplitude * (frequency * x + phase).sin(), 0.2).to_event(2))


def pharmacokinetics(x: Tensor) -> Tensor:
    """The concentration after an oral dose of 100, in two compartments, with additive and proportional noise."""
    absorption = pyro.sample("absorption", dist.LogNormal(0.7, 0.4))
    clearance = pyro.sample("clearance", dist.LogNormal(1.6, 0.4))
    central_volume = pyro.sample("central_volume", dist.LogNormal(3.0, 0.4))
    exchange = pyro.sample("exchange", dist.LogNormal(1.8, 0.4))
    peripheral_volume = pyro.sample("peripheral_volume", dist.LogNormal(3.7, 0.4))
    additive_noise = pyro.sample("additive_noise", dist.LogNormal(-3.5, 0.4))
    proportional_noise = pyro.sample("proportional_noise", dist.LogNormal(-2.3, 0.4))
    elimination = clearance / central_volume
    return_rate = exchange / peripheral_volume
    total_rate = elimination + exchange / central_volume + return_rate
    root = (total_rate.square() - 4 * elimination * return_rate).sqrt()
    fast_rate = (total_rate + root) / 2
    slow_rate = (total_rate - root) / 2
    fast_fraction = (fast_rate - return_rate) / root
    absorbed = (-absorption * x).exp()
    fast = fast_fraction * ((-fast_rate * x).exp() - absorbed) / (absorption - fast_rate)
    slow = (1 - fast_fraction) * ((-slow_rate * x).exp() - absorbed) / (absorption - slow_rate)
    concentration = 100 * absorption / central_volume * (fast + slow)
    return pyro.sample("y", dist.Normal(concentration, additive_noise + proportional_noise * concentration).to_event(2))


class OrnsteinUhlenbeck(dist.TorchDistribution):
    """A stationary path `[points, 1]` at sorted times x, with its exact Markov density."""

    arg_constraints = frozendict()
    support = constraints.independent(constraints.real, 2)

    def __init__(self, x: Tensor, mean: Tensor, rate: Tensor, scale: Tensor) -> None:
        gaps = x.diff(dim=0).clamp(min=1e-6)
        self.level = mean
        self.correlation = pad((-rate * gaps).exp(), (0, 0, 1, 0), value=0)
        self.innovation_scale = scale * pad((-(-2 * rate * gaps).expm1()).sqrt(), (0, 0, 1, 0), value=1)
        super().__init__(self.correlation.shape[:-2], x.shape, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        innovations = self.innovation_scale * torch.randn(*sample_shape, *self.event_shape)
        path = [innovations[..., 0, :]]
        for correlation, innovation in zip(self.correlation[1:], innovations.unbind(-2)[1:], strict=True):
            path.append(correlation * path[-1] + innovation)
        return self.level + torch.stack(path, dim=-2)

    def log_prob(self, value: Tensor) -> Tensor:
        deviation = value - self.level
        transition = dist.Normal(self.correlation * deviation.roll(1, -2), self.innovation_scale, validate_args=False)
        return transition.log_prob(deviation).sum((-2, -1))


def ornstein_uhlenbeck(x: Tensor) -> Tensor:
    """All points are one Markov site."""
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    rate = pyro.sample("rate", dist.LogNormal(0.5, 0.7))
    scale = pyro.sample("scale", dist.LogNormal(-0.5, 0.5))
    return pyro.sample("y", OrnsteinUhlenbeck(x, mean, rate, scale))


def curve_choice(x: Tensor) -> Tensor:
    """A step or a bump, which look alike unless there are points on both sides of the centre."""
    is_bump = pyro.sample("is_bump", dist.Bernoulli(0.5))
    height = pyro.sample("height", dist.Normal(0.0, 1.0))
    center = pyro.sample("center", dist.Normal(0.0, 1.0))
    width = pyro.sample("width", dist.LogNormal(-0.3, 0.4))
    distance = (x - center) / width
    shape = is_bump * (-distance.square() / 2).exp() + (1 - is_bump) * (2 * distance + 2).sigmoid()
    return pyro.sample("y", dist.Normal(height * shape, 0.3).to_event(2))


def ricker(x: Tensor) -> np.ndarray:
    """Poisson counts of a population with Ricker dynamics and process noise, in NumPy. It has no density."""
    growth_rate = pyro.sample("growth_rate", dist.Uniform(0.2, 2.0)).item()
    capacity = pyro.sample("capacity", dist.LogNormal(4.0, 0.5)).item()
    process_noise = pyro.sample("process_noise", dist.LogNormal(-2.0, 0.5)).item()
    population = [5.0]
    for shock in np.random.normal(0, process_noise, 30):
        population.append(population[-1] * math.exp(growth_rate * (1 - population[-1] / capacity) + shock))
    return np.random.poisson(np.array(population)[x[:, 0].numpy().astype(int)])


#: The programs that have a density, and the range of their x.
DENSITY_PROGRAMS = frozendict(
    {
        "sinusoid": (sinusoid, (-2.0, 2.0)),
        "pharmacokinetics": (pharmacokinetics, (0.1, 24.0)),
        "Ornstein-Uhlenbeck": (ornstein_uhlenbeck, (0.0, 10.0)),
        "curve choice": (curve_choice, (-2.0, 2.0)),
    }
)
