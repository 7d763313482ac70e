"""The measures that `evaluate` reports."""

import json

import pytest
import torch

import pyro_np as pnp
from pyro_np.infer.program import BoundProgram
from tests.support import fit_briefly, make_network, make_random_batch, predict_batch

TASKS = pnp.data.GPTasks()


def test_scores_match_their_definitions():
    net = make_network("cnp").double()
    batch = make_random_batch()
    report = pnp.evaluate(net, batch, summed=True)
    for points, scored_batch in ("held_out", batch), ("all", batch.including_context()):
        log_probs = predict_batch(net, scored_batch).log_prob(scored_batch.y_target)
        per_point = log_probs / scored_batch.target_mask.sum(1)
        assert report.score("joint", points).value == pytest.approx(per_point.mean())
        assert report.score("marginal", points).value == pytest.approx(per_point.mean())
        assert report.score("summed", points).value == pytest.approx(log_probs.mean())

    prediction = predict_batch(net, batch)
    residuals = (prediction.mean - batch.y_target)[batch.target_mask]
    assert report["rmse"].value == pytest.approx(residuals.square().mean().sqrt())

    lower, upper = prediction.quantile([0.05, 0.95])
    covered = (lower < batch.y_target) & (batch.y_target < upper)
    assert report["coverage"].value == pytest.approx(covered[batch.target_mask].double().mean())


@pytest.mark.slow
def test_prior_guided_and_annealed_estimators_agree_on_the_joint_score():
    net = make_network(latent_dim=2, min_latent_scale=0.9).double()
    batch = make_random_batch()
    log_probs = predict_batch(net, batch, num_samples=50_000).log_prob(batch.y_target)
    expected = (log_probs / batch.target_mask.sum(1)).mean().item()
    for options in dict(), dict(guide=net.guide), dict(annealing_steps=10):
        report = pnp.evaluate(net, batch, num_particles=2000, **options)
        standard_error = (1 / report["ess"].value - 1 / 2000) ** 0.5 + 50_000**-0.5
        assert report["joint/held_out"].value == pytest.approx(expected, abs=standard_error)


def test_scores_do_not_depend_on_the_particle_chunk_size(monkeypatch):
    net = make_network(min_latent_scale=0.9).double()
    batch = make_random_batch()
    particles = torch.randn(12, 3, 1, 6).double()
    original_run = BoundProgram.run

    def evaluate_in_chunks(chunk_elements):
        remaining = iter(particles)

        def run_with_fixed_particles(program, num_particles):
            z = torch.stack([next(remaining) for _ in range(num_particles)])
            return original_run(program, num_particles, {"z": z})

        monkeypatch.setattr("pyro_np.infer.program._CHUNK_ELEMENTS", chunk_elements)
        monkeypatch.setattr(BoundProgram, "run", run_with_fixed_particles)
        return pnp.evaluate(net, batch, num_particles=12)

    unchunked = evaluate_in_chunks(10**6)
    chunked = evaluate_in_chunks(180)
    for name, values in unchunked.batches.items():
        assert chunked.batches[name] == pytest.approx(values)


def test_exact_gp_scores_match_the_published_values():
    report = pnp.evaluate(make_network("cnp"), TASKS, num_batches=32)
    published_error = 0.015
    for name, published in ("exact_gp/marginal/held_out", 1.53), ("exact_gp/joint/held_out", 1.81):
        value, error = report[name]
        assert abs(value - published) < 4 * (error**2 + published_error**2) ** 0.5


def test_report_is_reproducible_and_global_state_is_unchanged():
    net = make_network()
    batch = make_random_batch()
    rng_state = torch.get_rng_state()
    num_threads = torch.get_num_threads()

    fit_briefly(net, TASKS)
    predict_batch(net, batch)
    report, repeated, reseeded = (pnp.evaluate(net, TASKS, num_batches=2, seed=seed) for seed in (0, 0, 1))
    assert report.batches == repeated.batches != reseeded.batches
    assert report.difference(repeated, "joint/all") == (0, 0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == num_threads


def test_report_converts_to_json_and_a_data_frame():
    report = pnp.evaluate(make_network(), TASKS, num_batches=2)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["settings"]["num_particles"] == 32
    assert report.to_frame().loc["joint/all", "value"] == report["joint/all"].value


def test_notes_flag_a_collapsed_prior_and_a_loose_bound():
    collapsed_net = make_network(min_latent_scale=0.0)
    low_noise_net = make_network(min_latent_scale=0.9, noise="homoskedastic")
    with torch.no_grad():
        collapsed_net.latent_encoder.head.last.bias[6:] = -30
        low_noise_net.likelihood.log_noise.fill_(-30)
    notes = [" ".join(pnp.evaluate(net, TASKS, num_batches=1).notes) for net in (collapsed_net, low_noise_net)]
    assert ["collapsed" in text and "ignored" in text for text in notes] == [True, False]
    assert ["loose" in text for text in notes] == [False, True]
