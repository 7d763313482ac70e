import torch

from pyro_np.tables.mixed_model.panel import Panel, SampleLimits


def make_panel(series_count, length, covariate):
    time = torch.arange(length).repeat(series_count)
    x = torch.stack([time, covariate], dim=1).double()
    return Panel(x, torch.zeros(len(x), 1), torch.arange(series_count).repeat_interleave(length))


def test_subsample_keeps_rare_category():
    sample = make_panel(10_000, 2, torch.arange(20_000) // 2 == 77).subsample(SampleLimits(200, 100, 10))
    assert sample.x[:, 1].sum() == 2
    assert len(sample.x) == 200


def test_subsample_of_long_series_keeps_runs_latest_rows_and_rare_events():
    sample = make_panel(2, 10_000, torch.arange(20_000) == 123).subsample(SampleLimits(10_000, 10, 400))
    assert 400 < len(sample.x) < 1200
    assert (sample.x[:, 0].diff() == 1).double().mean() > 0.9
    assert (sample.x[:, 0] == 9_999).sum() == 2
    assert sample.x[:, 1].sum() == 1
