"""Sharding, resuming and storing a grid of runs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import pyro_np as pnp
from experiments.examples import Example, decode_png
from experiments.grid import execute_pending_runs
from experiments.records import read_json
from experiments.run import Run, Scoring, replicate_with_seeds
from experiments.sources import Source, load_tasks, make_synthetic_tasks

SMOKE_RUN = Run("SI-NP", Source("gp-rbf"), scores={"test": Scoring()}).to_smoke_size()


def test_shards_fill_one_file_and_finished_runs_are_skipped(tmp_path):
    runs = replicate_with_seeds([SMOKE_RUN], 3)
    path = tmp_path / "study.json"
    for shard in 1, 0:
        execute_pending_runs(runs, runs[shard::2], path, tmp_path, make_synthetic_tasks)
    stored = read_json(path)
    assert [result["settings"]["seed"] for result in stored] == [0, 1, 2]
    assert execute_pending_runs(runs, runs, path, tmp_path / "other", pytest.fail) == stored


def test_interrupted_run_resumes_to_the_same_scores(tmp_path):
    run = replace(SMOKE_RUN, changes=SMOKE_RUN.changes | {"steps": 40, "batch_size": 3})
    trained_steps = []

    class InterruptingTasks(pnp.data.GPTasks):
        name = "gp-rbf"
        interrupt_step = None

        def batches(self, batch_size, split="train", seed=0, start=0):
            for step, batch in enumerate(super().batches(batch_size, split, seed, start), start):
                if split == "train" and step == self.interrupt_step:
                    raise KeyboardInterrupt
                if split == "train" and batch_size == 3:
                    trained_steps.append(step)
                yield batch

    def execute_run(work_directory, interrupt_step=None):
        InterruptingTasks.interrupt_step = interrupt_step
        return run.execute(work_directory, lambda _: InterruptingTasks())

    with pytest.raises(KeyboardInterrupt):
        execute_run(tmp_path / "interrupted", 30)
    resumed = execute_run(tmp_path / "interrupted")
    assert trained_steps == list(range(40))
    assert resumed["scores"] == execute_run(tmp_path / "uninterrupted")["scores"]


def test_unavailable_data_is_reported_and_other_runs_continue(tmp_path, capsys):
    (tmp_path / "svhn.npz").write_text("not an archive")
    runs = [replace(SMOKE_RUN, source=Source("svhn")), SMOKE_RUN]
    results = execute_pending_runs(runs, runs, tmp_path / "study.json", tmp_path, partial(load_tasks, root=tmp_path))
    assert [result["key"] for result in results] == [SMOKE_RUN.key]
    assert "not run: svhn SI-NP seed 0" in capsys.readouterr().out


def test_stored_results_contain_predictions_but_no_public_data(tmp_path):
    series_examples = {"real": Example((5,), Source("hare-lynx")), "simulated": Example((5,))}
    runs = [
        replace(SMOKE_RUN, source=Source("mnist"), examples={"test": Example((5,))}),
        replace(SMOKE_RUN, source=Source("lotka-volterra"), examples=series_examples),
    ]
    results = execute_pending_runs(runs, runs, tmp_path / "study.json", tmp_path, make_synthetic_tasks)
    full_images, full_series = (result["examples"] for result in results)
    stored_images, stored_series = (result["examples"] for result in read_json(tmp_path / "study.json"))

    assert stored_images["test"]["rows"] == ["mean", "std. dev."]
    assert np.array_equal(decode_png(stored_images["test"]["png"]), decode_png(full_images["test"]["png"])[2 * 28 :])
    assert stored_series["real"]["curves"][0] == full_series["real"]["curves"][0] | {"context": [], "held_out": []}
    assert stored_series["simulated"] == full_series["simulated"]


def test_key_depends_on_all_settings_and_model_directory_on_training_settings(tmp_path):
    rescored = replace(SMOKE_RUN, scores={})
    wider = replace(SMOKE_RUN, network={"width": 9})
    assert len({SMOKE_RUN.key, rescored.key, wider.key}) == 3
    assert rescored.get_model_directory(tmp_path) == SMOKE_RUN.get_model_directory(tmp_path)
    assert wider.get_model_directory(tmp_path) != SMOKE_RUN.get_model_directory(tmp_path)
