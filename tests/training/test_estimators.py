"""`fit`'s seed, callback, checkpoints and record reach every estimator."""

import json
import signal
import time

import pytest
import torch

import pyro_np as pnp
from pyro_np.tables.mixed_model import fitting
from pyro_np.tables.mixed_model.panel import SampleLimits
from pyro_np.training import run
from tests.bases.documented import RadialBasis, SignDescent
from tests.support import SineTasks, compute_rmse, flatten_parameters, make_network
from tests.training.sources import SOURCES, fit_quickly, make_linear_network, predict_moments

#: A factory of each estimator, with its source and the options of a small network.
CASES = {
    "variational-em": (pnp.estimators.VariationalEM, "table", dict(nodes=4)),
    "factor-analysis": (pnp.estimators.FactorAnalysis, "images", dict(components=5, rank=2)),
    "gradient": (pnp.estimators.GradientSteps, "curves", dict(nodes=4, waves=4, seasonal=False)),
    "sign-descent": (SignDescent, "curves", dict(nodes=4, waves=4, seasonal=False)),
}
every_estimator = pytest.mark.parametrize("name", CASES)


def train(name, **options):
    """A new network that the estimator `name` has trained, and its history."""
    estimator_class, source, network_options = CASES[name]
    net = make_linear_network(source, **network_options)
    return net, fit_quickly(net, source, estimator=estimator_class(), **options)


def patch_steps(monkeypatch, name, before_step):
    """Call `before_step(step)` at the start of each step of the estimator `name`."""
    estimator_class = CASES[name][0]
    take_step = estimator_class.take_step

    def take_patched_step(self, step):
        before_step(step)
        return take_step(self, step)

    monkeypatch.setattr(estimator_class, "take_step", take_patched_step)


@every_estimator
def test_seed_fixes_the_result_and_leaves_the_global_generator(name, monkeypatch):
    # Variational EM is random in the subsample of a large table.
    monkeypatch.setattr(fitting, "TRAINING_LIMITS", SampleLimits(num_rows=30, num_series=5, rows_per_series=6))
    make_linear_network(CASES[name][1], **CASES[name][2])
    expected_state = torch.get_rng_state()
    first, repeated, other = (flatten_parameters(train(name, seed=seed)[0]) for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), expected_state)


@every_estimator
def test_callback_history_and_saved_record_agree(name, tmp_path):
    records = []
    _, history = train(name, out=tmp_path, callback=records.append)
    assert len(records) > 1
    assert records == history.records
    metrics = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [record["loss"] for record in metrics] == history["loss"]
    loaded = pnp.load(tmp_path)
    assert loaded.provenance["estimator"] == name
    assert loaded.provenance["steps"] == records[-1]["step"]
    assert loaded.provenance["objective"] == (CASES[name][0].objective_name or repr(pnp.Exact()))
    assert loaded.ranges is not None


@every_estimator
def test_history_counts_the_time_of_the_steps(name, monkeypatch):
    steps = []
    patch_steps(monkeypatch, name, steps.append)
    monkeypatch.setattr(time, "monotonic", lambda: 100.0 * len(steps))
    _, history = train(name)
    assert history["seconds"] == [100.0 * step for step in history["step"]]


@every_estimator
@pytest.mark.parametrize("interruption", ["signal", "kill"])
def test_interrupted_run_resumes_to_the_same_network(name, interruption, tmp_path, monkeypatch):
    """A kill leaves the checkpoint that was on disk when the third step began."""

    def interrupt(step):
        if step == 1 and interruption == "signal":
            signal.raise_signal(signal.SIGINT)
        if step == 2:
            patch.setattr(run.Run, "write_checkpoint", lambda self: None)
            raise KeyboardInterrupt

    expected, expected_history = train(name)
    with monkeypatch.context() as patch:
        patch.setattr(run.Run, "is_checkpoint_due", interruption == "kill")
        patch_steps(patch, name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(name, out=tmp_path)
    assert pnp.load(tmp_path).provenance["steps"] == 2

    steps = []
    patch_steps(monkeypatch, name, steps.append)
    actual, history = train(name, out=tmp_path, resume=True)
    assert steps[0] == 2
    assert history["log_likelihood"] == expected_history["log_likelihood"]
    assert torch.equal(predict_moments(actual), predict_moments(expected))
    assert actual.ranges == expected.ranges


def test_resuming_with_another_estimator_is_refused(tmp_path):
    train("sign-descent", out=tmp_path)
    with pytest.raises(ValueError, match="cannot resume with estimator='gradient'"):
        train("gradient", out=tmp_path, resume=True)


def test_factor_analysis_separates_the_prototypes():
    net, _ = train("factor-analysis")
    # The pixels' uniform noise has a standard deviation of 0.023, and the prototypes differ by about 0.2.
    batch = SOURCES["images"]().batch(32)
    points = batch.get_all_points()
    prediction = net.predict(points.x[:, :6], points.y[:, :6], points.x[:, 6:], context_mask=points.mask[:, :6])
    assert (prediction.mean - points.y[:, 6:])[points.mask[:, 6:]].square().mean().sqrt() < 0.04


def test_custom_estimator_trains_and_records_the_training_ranges():
    net = pnp.LinearNP(1, 1, basis=RadialBasis(1, 1, num_centers=12), nodes=4)
    pnp.fit(net, SineTasks(), steps=100, batch_size=4, estimator=SignDescent(), progress=False)
    assert compute_rmse(net, SineTasks()) < 0.15
    with pytest.raises(ValueError, match="extrapolate"):
        net.predict([0.0], [0.0], [10.0])


def test_custom_estimator_trains_another_architecture():
    net = make_network("cnp")
    history = pnp.fit(net, SineTasks(), steps=40, batch_size=4, estimator=SignDescent(), progress=False)
    assert history[-1]["log_likelihood"] > history[0]["log_likelihood"]
