"""The saved format: older versions, and damaged directories."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import make_network

FORMAT_1 = Path(__file__).parent / "format_1" / "np-guided"


def test_format_1_model_predicts_the_same():
    net = pnp.load(FORMAT_1)
    prediction = net.predict([[0.0], [1.0]], [[0.5], [-0.5]], [[0.25], [2.0]])
    expected = torch.tensor(json.loads((FORMAT_1 / "expected.json").read_text()), dtype=torch.float64)
    assert_close(torch.stack([prediction.mean, prediction.stddev]), expected, atol=1e-5, rtol=1e-5)
    assert isinstance(pnp.load_guide(FORMAT_1, net), pnp.guides.OnPrior)


def test_option_newer_than_a_saved_model_is_disabled_in_it():
    config = json.loads((FORMAT_1 / "model.json").read_text())["network"]["config"]
    assert "contrast" not in config
    pnp.load(FORMAT_1, into=pnp.NP(**config))
    with pytest.raises(ValueError, match=r"contrast=2\.0; expected the saved None"):
        pnp.load(FORMAT_1, into=pnp.NP(**config, contrast=2.0))


def make_manifest_edit(change):
    """A function that applies `change` to the manifest in a directory."""

    def edit_manifest(directory):
        manifest = json.loads((directory / "model.json").read_text())
        change(manifest)
        (directory / "model.json").write_text(json.dumps(manifest))

    return edit_manifest


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "model.json").unlink(), "holds no model.json"),
        (lambda directory: (directory / "model.json").write_text("{"), "expected JSON"),
        (lambda directory: next(directory.glob("weights*")).write_bytes(b"0"), "is damaged"),
        (lambda directory: next(directory.glob("weights*")).unlink(), "No such file"),
        (make_manifest_edit(lambda manifest: manifest.update(format=3)), "format is 3; expected at most 2. A newer"),
        (make_manifest_edit(lambda manifest: manifest.update(weights="../other")), "expected weights-"),
        (make_manifest_edit(lambda manifest: manifest.pop("network")), "expected an entry 'network'"),
        (
            make_manifest_edit(lambda manifest: manifest["network"]["config"].update(width=17)),
            r"has shape \(32,\); expected \(34,\)",
        ),
    ],
)
def test_damaged_directory_is_refused_with_its_cause(tmp_path, corrupt, message):
    pnp.save(tmp_path, make_network())
    corrupt(tmp_path)
    with pytest.raises(ValueError, match=message):
        pnp.load(tmp_path)
