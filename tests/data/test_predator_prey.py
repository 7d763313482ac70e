"""The Lotka-Volterra simulator and the hare-lynx series."""

import io

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_np.data import HareLynxTasks, LotkaVolterraTasks, predator_prey
from tests.support import assert_mean


def test_gillespie_step_has_the_lotka_volterra_rates():
    states = predator_prey.gillespie(20_000, np.random.default_rng(0), 1, 1)[:, 0]
    time, predators, prey = torch.from_numpy(states).T
    # At the initial state (50, 100) the four rates are 50, 25, 100 and 50, which sum to 225.
    increments = torch.stack([time * 225, predators - 50, prey - 100], 1)
    assert_mean(increments, torch.tensor([1, 25 / 225, 50 / 225]))


def test_tasks_are_standardized_by_their_context():
    batch = LotkaVolterraTasks(8).batch(4, "train")
    values = torch.cat([batch.x_context, batch.y_context], -1)
    assert_close(values.mean(1), torch.zeros(4, 3), atol=1e-4, rtol=0)
    assert_close(values.std(1, correction=0), torch.ones(4, 3), atol=1e-4, rtol=0)


def test_hare_lynx_download_is_verified_by_checksum(tmp_path, monkeypatch):
    content = "".join(f"{1845 + index} {index} {2 * index}\n" for index in range(40)).encode()
    monkeypatch.setattr(predator_prey.urllib.request, "urlopen", lambda *_, **__: io.BytesIO(content))
    with pytest.raises(ValueError, match="checksum"):
        HareLynxTasks(tmp_path)

    monkeypatch.setattr(predator_prey, "HARE_LYNX_SHA256", predator_prey.checksum(np.loadtxt(content.splitlines())))
    assert HareLynxTasks(tmp_path).table[1].tolist() == [1846, 2, 1]


def test_real_hare_lynx_series_matches_the_checksum(real_data):
    path = real_data / "LynxHare.txt"
    assert predator_prey.checksum(np.loadtxt(path)) == predator_prey.HARE_LYNX_SHA256
    assert HareLynxTasks(path).table[:, 0].tolist() == list(range(1845, 1936))
