import pandas as pd
import pytest

import pyro_np as pnp
from pyro_np.cli import main
from pyro_np.data import TableTasks
from tests.support import make_panel
from tests.tables.simulation import FIXED_OPTIONS, VISITS, fit_table, fit_tnp, simulate_lines


def test_report_names_baseline_that_beats_model():
    frame = make_panel()
    report = pnp.evaluate(*fit_tnp(frame.assign(level=frame.day**2)))
    assert report["rmse/level/average series"].value == 0 < report["rmse/level/interpolation"].value
    assert "does not beat the baseline 'average series'" in str(report)
    assert report.settings["num_batches"] == 3


@pytest.mark.slow
def test_small_table_is_cross_validated_and_second_fit_forgets_no_series():
    first = simulate_lines(10, VISITS)
    options = FIXED_OPTIONS | {"season": 12.0}
    net = fit_table(first, **options)
    report = pnp.evaluate(net, TableTasks(first, "id", "t", "y"))
    assert (report.settings["folds"], report.settings["num_batches"]) == (5, 10)
    baselines = {f"rmse/y/{name}" for name in ("mixed model", "last value", "seasonal naive")}
    assert {*baselines, "GP/marginal/held_out", "coverage_visits_left_out"} < report.batches.keys()

    second = simulate_lines(10, VISITS, seed=1)
    pnp.fit(net, TableTasks(second, "id", "t", "y", **FIXED_OPTIONS), progress=False)
    extended = pd.concat([first, simulate_lines(12, VISITS, seed=2)[40:]])
    assert sorted(TableTasks.unseen_by(net.schema, extended).ids("test")) == ["10", "11"]
    assert pnp.evaluate(net, TableTasks(extended, "id", "t", "y")).settings["num_batches"] <= 2


@pytest.mark.slow
def test_commands_train_report_predict_and_sample(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = simulate_lines(8, VISITS)
    pnp.write_table(frame.assign(arm=frame.id % 2 == 0), "t.xlsx")
    options = "--covariates arm --outcome positive --origin first --season none"
    main(f"train --data t.xlsx --task id --x t --y y {options} --out m".split())
    assert "The outcome is 'positive'" in capsys.readouterr().out
    main(["predict", "m", "t.xlsx", "--out", "p.parquet", "--level", "0.8", "--grid", "1", "2", "--picture", "p.png"])
    assert pd.read_parquet("p.parquet").y_q10.count() == 8 * 6
    main(["sample", "m", "t.xlsx", "--out", "s.csv.gz", "--draws", "3", "--grid", "9", "--noise-free"])
    assert len(pd.read_csv("s.csv.gz")) == 3 * 8 * 9
