"""What the released format stored opens, predicts as it did, and resumes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.storage import released

FIXTURES = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
BASES = {
    "curves": "FourierBasis",
    "components": "FourierBasis",
    "seasons": "PeriodicBasis",
    "images": "PixelBasis",
    "sites": "FourierBasis",
    "table": "MixedEffectsBasis",
}


def assert_predicts_as_released(name, net, tolerance=1e-4):
    for key, actual in released.compute_predictions(name, net).items():
        # The sites' means are of 20,000 draws, each with a standard deviation of about one.
        key_tolerance = 0.04 if key in ("rate", "offset") else tolerance
        expected = torch.tensor(EXPECTED[name][key])
        assert_close(torch.tensor(actual), expected, atol=key_tolerance, rtol=tolerance, equal_nan=True, msg=key)


@pytest.mark.parametrize("name", released.MODELS)
def test_model_predicts_as_released_before_and_after_saving_again(name, tmp_path):
    net = pnp.load(FIXTURES / name)
    assert_predicts_as_released(name, net)
    pnp.save(tmp_path, net)
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 2
    assert_predicts_as_released(name, pnp.load(tmp_path))


@pytest.mark.parametrize(("name", "basis"), BASES.items())
def test_migration_names_the_basis_in_the_config(name, basis):
    net = pnp.load(FIXTURES / name)
    assert net.config["basis"]["class"] == type(net.basis).__name__ == basis


@pytest.mark.parametrize("name", released.MODELS)
def test_model_loads_into_a_new_network(name):
    _, network_class, options = released.MODELS[name]
    saved = pnp.load(FIXTURES / name)
    assert_predicts_as_released(name, pnp.load(FIXTURES / name, into=network_class(saved.x_dim, 1, **options)))


@pytest.mark.parametrize("name", released.RUNS)
def test_interrupted_run_resumes_to_the_result_of_an_unbroken_one(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    net = released.train(released.RUNS[name], out=directory, resume=True)
    assert pnp.History.of(net)["step"] == [2, 4, 6, 8]
    assert_predicts_as_released(name, net, tolerance=1e-3)


@pytest.mark.parametrize("name", ["images", "table", "table-tnp"])
def test_resuming_a_finished_run_changes_nothing(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    assert_predicts_as_released(name, released.train(released.MODELS[name], out=directory, resume=True))


def test_simulation_cache_is_accepted(tmp_path):
    cache = Path(shutil.copy(FIXTURES / "cache.safetensors", tmp_path))
    tasks = released.make_program_tasks(keep=released.CACHED_TASK_COUNT, cache=cache)
    assert_close(tasks.batch(2, "train").y_target, torch.tensor(EXPECTED["cache"]))
    assert cache.read_bytes() == (FIXTURES / "cache.safetensors").read_bytes()
