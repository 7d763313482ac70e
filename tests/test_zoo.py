"""The pretrained models that ship with the package."""

import pytest

import pyro_np as pnp
from experiments import pretrained


@pytest.mark.parametrize("name", [name for name in pretrained.OPTIONS if name.startswith("gp")])
@pytest.mark.slow
def test_score_matches_the_recorded_score(name):
    net = pnp.pretrained(name)
    recorded_value, recorded_error = map(float, net.provenance["scores"]["marginal/held_out"].split("+-"))
    tasks = pnp.data.load_evaluation_source(net)
    value, error = pnp.evaluate(net, tasks, num_batches=12, batch_size=16, seed=1)["marginal/held_out"]
    assert abs(value - recorded_value) < 4 * (error + recorded_error)


def test_provenance_contains_no_path():
    assert not any(pnp.pretrained(name).provenance.get("path") for name in pretrained.OPTIONS)


def test_total_size_is_under_10_megabytes():
    assert sum(path.stat().st_size for path in pnp.zoo.MODEL_DIRECTORY.glob("*/*/*")) < 10e6


def test_unknown_name_error_lists_the_models():
    with pytest.raises(ValueError, match="gp-rbf/np"):
        pnp.pretrained("../trained")
