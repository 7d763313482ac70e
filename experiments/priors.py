"""The shipped RBF process as a prior in other programs, and in Thompson sampling, beside the exact GP."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import infer, poutine
from torch import Tensor

import pyro_np as pnp
from pyro_np.data.gaussian_process import KERNELS, GaussianProcess
from pyro_np.evaluation import Estimate

from .records import Parts, format_estimate, markdown

_MODEL = "gp-rbf/linear-np"
(_KERNEL,) = KERNELS["rbf"]
_COVERAGE_LEVEL = 0.9
_NUTS_SAMPLE_COUNT = 150
_NUTS_WARMUP_COUNT = 100
_NUTS_MAX_TREE_DEPTH = 6
_POISSON_CURVE_COUNT = 10
_SVI_STEP_COUNT = 1000
_THOMPSON_RUN_COUNT = 500
_THOMPSON_STEP_COUNT = 12
_THOMPSON_GRID_SIZE = 128
_CURVE_METHODS = frozendict(
    {"Poisson regression": ("with LinearNP", "with the exact GP"), "hierarchical": ("under AutoNormal", "under NUTS")}
)


def parts(data: Path | None = None) -> Parts:
    return {
        "Poisson regression": measure_poisson_regression,
        "hierarchical": measure_hierarchical_program,
        "Thompson sampling": measure_thompson_sampling,
    }


def table(results: dict[str, Any]) -> str:
    curve_rows = [
        [name, method, f"{results[name][f'RMSE {method}']:.3f}", f"{results[name][f'coverage {method}']:.2f}"]
        for name, methods in _CURVE_METHODS.items()
        for method in methods
    ]
    thompson = results["Thompson sampling"]
    regret_rows = [
        [name, format_estimate(Estimate(thompson[f"regret of {name}"], thompson[f"its standard error ({name})"]))]
        for name in ("LinearNP", "the exact GP", "random search")
    ]
    curve_table = markdown(["Program", "Inference", "RMSE of the function", "90% coverage"], curve_rows)
    return curve_table + "\n\n" + markdown(["Sampler", "Regret"], regret_rows)


def measure_poisson_regression() -> dict[str, float]:
    """NUTS on counts whose log rate is an RBF curve, under the network and under the curves' true prior."""
    net = pnp.pretrained(_MODEL)
    x = torch.linspace(-2, 2, 60)[:, None]

    def sample_network() -> Tensor:
        return net.function("log_rate")(x)[..., 0]

    def sample_exact_gp() -> Tensor:
        amplitude = pyro.sample("amplitude", dist.Uniform(*_KERNEL.amplitude))
        lengthscale = pyro.sample("lengthscale", dist.Uniform(*_KERNEL.lengthscale))
        correlation = (-0.5 * ((x - x.T).double() / lengthscale) ** 2).exp() + 1e-6 * torch.eye(len(x))
        noise = pyro.sample("e", dist.Normal(0, 1).expand([len(x)]).to_event())
        return amplitude * torch.linalg.cholesky(correlation).float() @ noise

    def model(sample_prior: Callable[[], Tensor], y: Tensor | None = None) -> Tensor:
        f = sample_prior()
        with pyro.plate("points", len(x)):
            pyro.sample("y", dist.Poisson((2.5 + f).exp()), obs=y)
        return f

    simulations = [poutine.trace(model).get_trace(sample_exact_gp).nodes for _ in range(_POISSON_CURVE_COUNT)]
    true_curves = torch.stack([simulation["_RETURN"]["value"] for simulation in simulations])
    results: dict[str, float] = {}
    for label, sample_prior in ("LinearNP", sample_network), ("the exact GP", sample_exact_gp):
        curves = []
        for simulation in simulations:
            samples = _run_nuts(model, sample_prior, simulation["y"]["value"])
            draws = [dict(zip(samples, values, strict=True)) for values in zip(*samples.values(), strict=True)]
            curves.append(torch.stack([poutine.condition(sample_prior, draw)() for draw in draws]))
        results |= _score_curves(torch.stack(curves, dim=1), true_curves, f"with {label}")
    return results


def measure_hierarchical_program() -> dict[str, float]:
    """One shared function and one for each of four groups, on one simulated data set."""
    net = pnp.pretrained(_MODEL)
    x = torch.linspace(-2, 2, 25)[:, None]

    def model(y: Tensor | None = None) -> None:
        shared = net.function("shared")
        with pyro.plate("groups", 4, dim=-2):
            f = pyro.deterministic("f", (shared(x) + 0.3 * net.function("own")(x))[..., 0], event_dim=0)
            with pyro.plate("points", len(x), dim=-1):
                pyro.sample("y", dist.Normal(f, 0.2), obs=y)

    simulation = poutine.trace(model).get_trace().nodes
    true_curves = simulation["f"]["value"]
    y = simulation["y"]["value"]
    guide = infer.autoguide.AutoNormal(model)
    elbo = infer.Trace_ELBO(4, max_plate_nesting=2, vectorize_particles=True)
    with pyro.get_param_store().scope():
        svi = infer.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.997}), elbo)
        for _ in range(_SVI_STEP_COUNT):
            svi.step(y)
        svi_curves = infer.Predictive(model, guide=guide, num_samples=200, parallel=True)()["f"]
    nuts_curves = infer.Predictive(model, _run_nuts(model, y), parallel=True)()["f"]
    return {
        "RMSE of the data themselves": (y - true_curves).square().mean().sqrt().item(),
        **_score_curves(svi_curves, true_curves, "under AutoNormal"),
        **_score_curves(nuts_curves, true_curves, "under NUTS"),
    }


def measure_thompson_sampling() -> dict[str, float]:
    """Each step observes the grid point at which one noise-free posterior sample is highest."""
    net = pnp.pretrained(_MODEL)
    process = pnp.data.GPTasks().batch(_THOMPSON_RUN_COUNT).process
    assert isinstance(process, GaussianProcess)
    x = torch.linspace(-2, 2, _THOMPSON_GRID_SIZE, dtype=torch.float64)[:, None].expand(_THOMPSON_RUN_COUNT, -1, -1)
    identity = torch.eye(_THOMPSON_GRID_SIZE)
    covariance = process.covariance(x, x)
    cholesky_factor = torch.linalg.cholesky(covariance + 1e-8 * identity)
    f = cholesky_factor @ torch.randn_like(x)
    y = f + _KERNEL.noise * torch.randn_like(f)

    def sample_network(observed: Tensor) -> Tensor:
        return net.predict(x, y, x, context_mask=observed, extrapolate=True).sample(noise=False)

    def sample_exact_gp(observed: Tensor) -> Tensor:
        """By Matheron's rule: a prior sample, corrected by its residuals at the observed points."""
        prior_sample = cholesky_factor @ torch.randn_like(x)
        residuals = (y - prior_sample - _KERNEL.noise * torch.randn_like(y)) * observed[..., None]
        observed_covariance = process.noisy(x).where(observed[:, None] & observed[..., None], identity)
        return prior_sample + covariance @ torch.linalg.solve(observed_covariance, residuals)

    samplers: dict[str, Callable[[Tensor], Tensor]] = {
        "LinearNP": sample_network,
        "the exact GP": sample_exact_gp,
        "random search": lambda observed: torch.rand_like(x),
    }
    results: dict[str, float] = {}
    for name, sample in samplers.items():
        observed = torch.zeros(x.shape[:2], dtype=torch.bool)
        for _ in range(_THOMPSON_STEP_COUNT):
            best_index = sample(observed)[..., 0].masked_fill(observed, -torch.inf).argmax(1)
            observed[torch.arange(len(x)), best_index] = True
        regret = Estimate.from_samples(f.amax((1, 2)) - f[..., 0].masked_fill(~observed, -torch.inf).amax(1))
        results |= {f"regret of {name}": regret.value, f"its standard error ({name})": regret.error}
    return results


def _run_nuts(model: Callable, *arguments: Any) -> dict[str, Tensor]:
    kernel = infer.NUTS(model, max_tree_depth=_NUTS_MAX_TREE_DEPTH)
    mcmc = infer.MCMC(kernel, _NUTS_SAMPLE_COUNT, _NUTS_WARMUP_COUNT, disable_progbar=True)
    mcmc.run(*arguments)
    return mcmc.get_samples()


def _score_curves(samples: Tensor, true_curves: Tensor, label: str) -> dict[str, float]:
    """The RMSE of the mean of `samples` `[samples, ...]`, and the coverage of their central intervals."""
    quantile_level = (samples < true_curves).double().mean(0)
    is_covered = (quantile_level - 0.5).abs() <= _COVERAGE_LEVEL / 2
    rmse = (samples.mean(0) - true_curves).square().mean().sqrt()
    return {f"RMSE {label}": rmse.item(), f"coverage {label}": is_covered.double().mean().item()}
