import pytest

import pyro_np as pnp
from pyro_np.data import TableTasks
from tests.support import make_panel
from tests.tables.simulation import fit_tnp


def test_whole_series_are_held_out_and_blends_use_none_of_them():
    frame = make_panel()
    tasks = TableTasks(frame, "id", "day", "level")
    names = [name for split in ("train", "validation", "test") for name in tasks.ids(split)]
    assert sorted(names) == sorted(set(frame.id))
    marked = frame.assign(level=frame.level.where(frame.id.isin(tasks.ids("train")), 1e6))
    assert TableTasks(marked, "id", "day", "level").batch(200, "train").get_all_points().y.abs().max() < 100


def test_every_category_keeps_a_training_series():
    frame = make_panel()
    rare_id = TableTasks(frame, "id", "day", "level").ids("test")[0]
    frame["site"] = (frame.id == rare_id).map({True: "rare", False: "common"})
    tasks = TableTasks(frame, "id", "day", "level", covariates="site")
    assert rare_id in tasks.ids("train")
    assert rare_id not in tasks.ids("test")


def test_tasks_include_gap_filling_and_forecasts():
    batch = TableTasks(make_panel(length=30), "id", "day", "level").batch(300, "train")
    last_context_x = batch.x_context.amax((1, 2))
    first_target_x = batch.x_target[..., 0].where(batch.target_mask, 99).amin(1)
    assert 0.2 < (last_context_x < first_target_x).double().mean() < 0.6


def test_longer_table_is_scored_only_on_unseen_series():
    net, tasks = fit_tnp(make_panel(30)[:120])
    unseen = TableTasks.unseen_by(net.schema, make_panel(30))
    assert set(unseen.ids("test")) == {*tasks.ids("test"), *(f"s{index}" for index in range(20, 30))}


def test_counts_are_not_blended():
    frame = make_panel()
    net, _ = fit_tnp(frame.assign(level=frame.level.abs().round()), likelihood="poisson")
    assert net.provenance["source"]["blend"] is False


def test_too_few_series_are_refused():
    with pytest.raises(ValueError, match=r"2 series .* expected 3 or more"):
        fit_tnp(make_panel(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(outcome="count"), "'level' cannot be 'count'"),
        (dict(outcome=["real", "real"]), "one for each of the 1 outputs"),
        (dict(outcome={"height": "real"}), "height"),
        (dict(season="weekly"), "season is 'weekly'"),
        (dict(season=[7, -1]), "a positive period"),
        (dict(validation=0.5, test=0.5), "less than 1"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pnp.data.TableTasks(make_panel(), "id", "day", "level", **options)
