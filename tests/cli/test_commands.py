"""The `pyro-np` commands."""

import json
import stat

import numpy as np
import pandas as pd
import pytest

import pyro_np as pnp
from pyro_np.cli import main
from tests.support import SMALL_CONFIGS, fit_briefly, make_network, make_panel


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """A function that runs a command line in `tmp_path` and returns its standard output."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        main(command.split())
        return capsys.readouterr().out

    return run_command


@pytest.mark.slow
def test_demo_is_reproducible_and_writes_a_model_scores_and_a_figure(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_np.cli.training._DEMO_BATCH_COUNT", 2)
    assert run_command("demo --out demo --steps 2") == run_command("demo --out demo --steps 2")
    assert "exact GP" in (tmp_path / "demo/scores.txt").read_text()
    assert (tmp_path / "demo/demo.png").read_bytes().startswith(b"\x89PNG")
    assert isinstance(pnp.load("demo"), pnp.NP)


def test_demo_does_not_overwrite_unrelated_files(run_command, tmp_path):
    (tmp_path / "scores.txt").write_text("original")
    with pytest.raises(SystemExit, match="not an earlier demo's"):
        run_command("demo --out .")


@pytest.mark.slow
def test_train_and_evaluate_pass_their_options_to_the_api(run_command):
    run_command(
        "train --data gp-matern --out model --objective si --gradient em --alpha 0.5 --grad-particles all "
        "--guide on-prior --min-scale 0.1 --steps 1"
    )
    result = json.loads(run_command("evaluate model --json --batches 2 --guide --x-range -6 -2"))
    assert "gradient='em', alpha=0.5, grad_particles=None" in result["settings"]["objective"]

    net = pnp.load("model")
    report = pnp.evaluate(net, pnp.data.GPTasks("matern", (-6, -2)), pnp.load_guide("model", net), num_batches=2)
    assert result == report.to_dict()
    assert net.min_scale == 0.1


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=pytest.mark.slow) if name == "linear-np" else name for name in SMALL_CONFIGS]
)
def test_predict_writes_quantile_columns(run_command, tmp_path, model):
    frame = make_panel().assign(other=lambda frame: frame.level.where(frame.day > 1) * 2)
    frame.to_csv("train.csv", sep=";", decimal=",", index=False)
    columns = "--task id --x day --y level other"
    training_output = run_command(f"train --data train.csv {columns} --out model --steps 1 --model {model}")
    assert run_command("evaluate model") in training_output

    query = frame[:8].assign(id=["007"] * 4 + ["=1"] * 4, level=[1.5, np.nan] * 4)
    query.to_csv("query.csv", index=False)
    with_picture = model == "np"
    picture_option = "--picture picture.png" if with_picture else ""
    run_command(f"predict model query.csv --out predictions.csv {picture_option}")
    result = pd.read_csv("predictions.csv", dtype={"id": str})
    assert list(result.id) == ["007"] * 4 + ["'=1"] * 4
    np.testing.assert_allclose(result.other_q05, pnp.predict_table(pnp.load("model"), query).other_q05)
    assert (tmp_path / "picture.png").exists() == with_picture


def test_predict_requires_overwrite_and_never_replaces_the_model(run_command, tmp_path):
    make_panel().to_csv("table.csv", index=False)
    fit_briefly(make_network(), pnp.data.TableTasks("table.csv", "id", "day", "level"), out="model")
    existing = tmp_path / "existing.csv"
    existing.write_text("original")
    existing.chmod(0o600)
    for options in "--out existing.csv", "--out new.csv --picture existing.csv":
        with pytest.raises(SystemExit, match="--overwrite"):
            run_command(f"predict model table.csv {options}")
    weights_path = next(tmp_path.glob("model/weights*"))
    with pytest.raises(SystemExit, match="would replace"):
        run_command(f"predict model table.csv --overwrite --out {weights_path}")
    assert existing.read_text() == "original"

    run_command("predict model table.csv --out existing.csv --overwrite")
    assert "level_mean" in existing.read_text()
    assert stat.S_IMODE(existing.stat().st_mode) == 0o600


def test_train_reads_images_from_an_npz_file(run_command):
    np.savez("images.npz", images=np.zeros((5, 4, 4), np.uint8))
    run_command("train --data images.npz --model conv-cnp --context top --steps 1 --out model")
    assert json.loads(run_command("evaluate model --json --batches 1"))["settings"]["data"] == "images.npz"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data gp-rfb --out m", "unknown data source 'gp-rfb'; expected one of: gp-rbf"),
        ("train --data gp-rbf --model anp --out m", "unknown model 'anp'"),
        ("train --data gp-rbf --model cnp --guide flow --out m", "has no latent"),
        ("train --data gp-rbf --objective ml --alpha 0.5 --out m", "no option 'alpha'"),
        ("train --data t.csv --out m", "names of its columns"),
        ("train --data t.csv --task a --x b --y c --out m", "No such file"),
        ("train --data gp-rbf --steps 0 --out m", "steps is 0"),
        ("evaluate m", "holds no model.json"),
        ("predict m t.csv --out t.csv", "would replace the table"),
    ],
)
def test_invalid_command_exits_with_a_message_and_writes_nothing(run_command, tmp_path, command, message):
    with pytest.raises(SystemExit, match=message):
        run_command(command)
    assert not list(tmp_path.iterdir())
