"""Five tasks of "Benchmarking Simulation-Based Inference", as Pyro programs with one site "theta"."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

POPULATION = 1e6
#: Runge-Kutta steps between two measurements.
SIR_STEPS = 8
LOTKA_VOLTERRA_STEPS = 14


class Task(NamedTuple):
    """`observations` is `[10, points, y_dim]`, at the design `x`."""

    program: Callable[[Tensor], Tensor]
    prior: dist.TorchDistribution
    x: Tensor
    observations: Tensor


def integrate(derivative: Callable[[Tensor], Tensor], state: Tensor, times: Tensor, num_steps: int) -> Tensor:
    """The states at `times`, by the classical Runge-Kutta method with `num_steps` between each two."""
    states = [state]
    for step in times.diff() / num_steps:
        half_step = step / 2
        for _ in range(num_steps):
            first = derivative(state)
            second = derivative(state.addcmul(half_step, first))
            third = derivative(state.addcmul(half_step, second))
            fourth = derivative(state.addcmul(step, third))
            state = state.addcmul(step / 6, (first + fourth).add(second + third, alpha=2))
        states.append(state)
    return torch.stack(states)


def make_sir(data: Mapping[str, Tensor]) -> Task:
    prior = dist.LogNormal(torch.tensor([0.4, 0.125]).log(), torch.tensor([0.5, 0.2])).to_event(1)

    def sir(x: Tensor) -> Tensor:
        contact_rate, recovery_rate = pyro.sample("theta", prior)
        slope = contact_rate * torch.tensor([-1.0, 1.0])
        intercept = recovery_rate * torch.tensor([0.0, -1.0])
        start = torch.tensor([math.log1p(-1 / POPULATION), -math.log(POPULATION)])
        log_fractions = integrate(
            lambda state: intercept.addcmul(slope, state.exp().flip(0)), start, x[:, 0], SIR_STEPS
        )
        return pyro.sample("y", dist.Binomial(1000, log_fractions[:, 1].exp().clamp(max=1)).to_event(1))

    return Task(sir, prior, data["times"][:, None], data["observations"][..., None])


def make_lotka_volterra(data: Mapping[str, Tensor]) -> Task:
    prior = dist.LogNormal(torch.tensor([-0.125, -3, -0.125, -3]), 0.5).to_event(1)

    def lotka_volterra(x: Tensor) -> Tensor:
        alpha, beta, gamma, delta = pyro.sample("theta", prior)
        slope = torch.stack([-beta, delta])
        intercept = torch.stack([alpha, -gamma])
        start = torch.tensor([30.0, 1.0]).log()
        log_states = integrate(
            lambda state: intercept.addcmul(slope, state.exp().flip(0)), start, x[:, 0], LOTKA_VOLTERRA_STEPS
        )
        return pyro.sample("y", dist.LogNormal(log_states.clamp(math.log(1e-10), math.log(1e4)), 0.1).to_event(2))

    return Task(lotka_volterra, prior, data["times"][:, None], data["observations"].unflatten(1, (2, -1)).mT)


def make_slcp(data: Mapping[str, Tensor]) -> Task:
    prior = dist.Uniform(torch.full((5,), -3.0), 3.0).to_event(1)

    def slcp(x: Tensor) -> Tensor:
        theta = pyro.sample("theta", prior)
        stddev = theta[2:4].square()
        correlation = torch.eye(2) + theta[4].tanh() * (1 - torch.eye(2))
        covariance = stddev.outer(stddev) * correlation + 1e-6 * torch.eye(2)
        return pyro.sample("y", dist.MultivariateNormal(theta[:2], covariance).expand([len(x)]).to_event(1))

    return Task(slcp, prior, torch.arange(4.0)[:, None], data["observations"].unflatten(1, (4, 2)))


def make_bernoulli_glm_raw(data: Mapping[str, Tensor]) -> Task:
    prior = dist.MultivariateNormal(torch.zeros(10), precision_matrix=data["prior_precision"])

    def bernoulli_glm_raw(x: Tensor) -> Tensor:
        return pyro.sample("y", dist.Bernoulli(logits=x @ pyro.sample("theta", prior)).to_event(1))

    return Task(bernoulli_glm_raw, prior, data["design_matrix"], data["observations"][..., None])


def make_two_moons(data: Mapping[str, Tensor]) -> Task:
    prior = dist.Uniform(torch.full((2,), -1.0), 1.0).to_event(1)

    def two_moons(x: Tensor) -> Tensor:
        first, second = pyro.sample("theta", prior)
        angle = pyro.sample("angle", dist.Uniform(-math.pi / 2, math.pi / 2))
        radius = pyro.sample("radius", dist.Normal(0.1, 0.01))
        moon = torch.stack([radius * angle.cos() + 0.25, radius * angle.sin()])
        return (moon + torch.stack([-(first + second).abs(), second - first]) / math.sqrt(2))[None]

    return Task(two_moons, prior, torch.zeros(1, 1), data["observations"][:, None])


TASKS = frozendict(
    two_moons=make_two_moons,
    sir=make_sir,
    lotka_volterra=make_lotka_volterra,
    slcp=make_slcp,
    bernoulli_glm_raw=make_bernoulli_glm_raw,
)
