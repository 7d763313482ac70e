"""The statistics computed from stored results."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments import records
from experiments.verdicts import decide_verdict
from pyro_np.evaluation import Estimate


def test_training_cost_distinguishes_gpu_minutes_from_core_minutes(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Test Device")
    cpu_run = {"hardware": records.hardware("cpu"), "steps": 5, "seconds": 60, "threads": 2}
    gpu_run = cpu_run | {"hardware": records.hardware("cuda")}
    assert records.format_training_cost([cpu_run]) == "1 x 5 steps, 2.0 min"
    assert records.format_training_cost([gpu_run]) == "1 x 5 steps, 1.0 min, GPU"
    assert records.format_training_cost([cpu_run, gpu_run]) == "2 x 5 steps, 1.5 min, partly GPU"


def test_standard_error_matches_the_variance_of_repeated_studies():
    rng = np.random.default_rng(0)
    seed_effects = rng.normal(0, 0.02, (2000, 3, 1))
    batch_effects = rng.normal(0, 0.1, (2000, 1, 64))
    variances = np.array([records.estimate_mean(scores).error ** 2 for scores in seed_effects + batch_effects])
    expected = 0.02**2 / 3 + 0.1**2 / 64
    assert variances.mean() == pytest.approx(expected, abs=4 * variances.std() / math.sqrt(2000))


def test_differences_are_paired_by_seed_and_batch():
    def make_result(seed, *scores):
        return {"settings": {"seed": seed}, "batches": {"test": {"joint/all": scores}}}

    runs = [make_result(0, 9, 9), make_result(1, 5, 7)]
    baseline = [make_result(1, 4, 5), make_result(2, 0, 0)]
    assert records.compute_paired_differences(runs, baseline, "test", "joint/all").tolist() == [[1, 2]]


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0, 1))
def test_verdict_requires_three_standard_errors_beyond_the_margin(magnitude, error, margin):
    verdicts = [decide_verdict(Estimate(value, error), margin) for value in (magnitude, -magnitude)]
    if magnitude > 3 * error + margin:
        assert verdicts == ["supported", "contradicted"]
    else:
        assert verdicts == ["undecided", "undecided"]
