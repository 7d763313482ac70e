import numpy as np
import pytest
import statsmodels.formula.api as smf
import torch
from statsmodels.regression.mixed_linear_model import MixedLMParams
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.bases import MixedEffectsBasis
from pyro_np.bases.mixed_effects_priors import Normal, PopulationScales
from pyro_np.tables.mixed_model import MixedModelFit
from tests.tables.simulation import FIXED_OPTIONS, simulate_lines


def make_panel(frame):
    return pnp.data.TableTasks(frame, "id", "t", "y", **FIXED_OPTIONS).prepare_for_mixed_model().panel()


def test_mixed_model_form_agrees_with_statsmodels():
    frame = simulate_lines(80, 8)
    # From its default start, statsmodels does not converge on this table. These are the simulation's variances.
    start = MixedLMParams.from_components(np.zeros(2), cov_re=np.diag([25, 0.09]))
    reference = smf.mixedlm("y ~ t", frame, groups="id", re_formula="~t").fit(start_params=start, method="bfgs")
    net = pnp.LinearNP(1, 1, nodes=1, min_scale=1e-3).double()
    net.set_parts(MixedEffectsBasis(1, 1, form="mixed model"), net.quadrature)
    fit = MixedModelFit(net, make_panel(frame), seed=0, num_rounds=2)
    fit.state.antithetic = True  # Otherwise the M-step has a Monte Carlo error of 2.5% in the variances.
    for index in range(fit.num_rounds):
        fit.run_round(index)

    t = np.arange(8.0)
    design = np.stack([np.ones(8), t], axis=1)
    prior = net.predict(t[:0], t[:0], t)
    np.testing.assert_allclose(prior.mean[:, 0], design @ reference.fe_params, atol=0.02)
    np.testing.assert_allclose(prior.noise_variance[:, 0], reference.scale, rtol=0.02)
    effect_covariance = reference.cov_re.to_numpy() + reference.cov_params().to_numpy()[:2, :2]
    expected_covariance = design @ effect_covariance @ design.T + reference.scale * np.eye(8)
    np.testing.assert_allclose(prior.covariance, expected_covariance, rtol=0.02)
    y = torch.tensor(frame.y.to_numpy()).view(80, 8, 1)
    x = torch.tensor(t).expand(80, 8)[..., None]
    np.testing.assert_allclose(net.predict(x, y, x).mean.flatten(), reference.fittedvalues, atol=0.05)


@pytest.mark.parametrize("serial_correlation", [False, True])
def test_e_step_matches_dense_gaussian(serial_correlation):
    series_count = 5
    panel = make_panel(simulate_lines(series_count, 6))
    basis = MixedEffectsBasis(1, 1, form="GP", serial_correlation=serial_correlation)
    fixed_scales = PopulationScales(*(Normal(prior.loc, 0.0) for prior in basis.priors.population))
    basis.priors = basis.priors._replace(population=fixed_scales)
    net = pnp.LinearNP(1, 1, basis=basis, nodes=1).double()
    fit = MixedModelFit(net, panel, seed=0)
    log_evidence = fit.state.run_e_step(fit.nodes)

    with torch.no_grad():
        x = (panel.x[None, :6] - net.scaling.x_shift) / net.scaling.x_scale
        design = fit.basis.compute_design_matrices(x)
        series = fit.basis.compute_series_predictor(design, torch.tensor([0]), fit.nodes.u)
        noise_scale = net.make_observation_model().compute_noise_scale(series).flatten()
        noise_correlation = torch.eye(6).double()
        if serial_correlation:
            fraction, lengthscale = fit.basis.compute_serial_correlation()
            noise_correlation = noise_correlation.lerp((-(x[0] - x[0].T).abs() / lengthscale).exp(), fraction)
        features = series.features[0, :, 0]
        within = features @ features.T + noise_scale[:, None] * noise_correlation * noise_scale
        prior_scales = fit.basis.compute_population_scales(torch.zeros(1, 7).double())[0]
    population = design.population[0].repeat(series_count, 1) * prior_scales
    covariance = population @ population.T + torch.block_diag(*[within] * series_count)
    y = ((panel.y - net.scaling.y_shift) / net.scaling.y_scale).flatten()
    gain = torch.linalg.solve(covariance, population).T
    assert_close(fit.basis.population_mean[0], prior_scales * (gain @ y), atol=1e-4, rtol=1e-4)
    expected_covariance = prior_scales[:, None] * (torch.eye(len(gain)) - gain @ population) * prior_scales
    assert_close(fit.basis.population_root @ fit.basis.population_root.T, expected_covariance, atol=1e-4, rtol=1e-3)
    expected = MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y) - len(y) * net.scaling.y_scale.log()
    # The hyperparameters of the population's prior are integrated by importance sampling, here of a constant.
    assert log_evidence == pytest.approx(expected.item(), abs=0.1)
