import torch

from pyro_np.data import TableTasks
from tests.support import assert_mean, make_panel


def test_blends_keep_mean_and_variance(monkeypatch):
    monkeypatch.setattr("pyro_np.tables.augmentation._FEW_SERIES", 0)
    frame = make_panel()
    tasks = TableTasks(frame, "id", "day", "level")
    observed = torch.tensor(frame[frame.id.isin(tasks.ids("train")) & (frame.day == 5)].level.to_numpy())
    x, y, _ = tasks.batch(4000, "train").get_all_points()
    assert len(y[x == 5].unique()) > 1000
    assert_mean(y[x == 5], observed.mean())
    assert_mean(y[x == 5] ** 2, (observed**2).mean())


def test_noise_doubles_variance_of_few_series():
    frame = make_panel(14)
    tasks = TableTasks(frame.assign(level=frame.index // 6), "id", "day", "level")
    levels = torch.tensor([float(name[1:]) for name in tasks.ids("train")])
    assert len(levels) == 8
    assert_mean((tasks.batch(4000, "train").y_target[:, 0, 0] - levels.mean()) ** 2, 2 * levels.var(correction=0))
