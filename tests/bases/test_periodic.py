"""`PeriodicBasis`: its frequency, and a waveform that tasks share."""

import pytest
import torch

import pyro_np as pnp
from tests.support import SineTasks, fit_briefly


class FastSineTasks(pnp.data.TaskSource):
    """y = sin(40 x + phase)."""

    def sample(self, num_tasks, generator, split="train"):
        x = 4 * torch.rand(num_tasks, 30, 1, generator=generator) - 2
        y = (40 * x + 6.3 * torch.rand(num_tasks, 1, 1, generator=generator)).sin()
        return pnp.Batch(x[:, :20], y[:, :20], x[:, 20:], y[:, 20:])


class SawtoothTasks(pnp.data.TaskSource):
    """y = (1.5 x + phase) mod 1, with two context points."""

    def sample(self, num_tasks, generator, split="train"):
        x = 4 * torch.rand(num_tasks, 30, 1, generator=generator) - 2
        y = (1.5 * x + torch.rand(num_tasks, 1, 1, generator=generator)) % 1
        return pnp.Batch(x[:, :2], y[:, :2], x[:, 2:], y[:, 2:])


@pytest.mark.slow
def test_fit_detects_the_frequency_of_periodic_tasks():
    net = pnp.LinearNP(1, 1, nodes=8)
    fit_briefly(net, FastSineTasks(), "exact")
    assert net.basis.log_frequency_quantiles.median().exp().item() == pytest.approx(40, rel=0.02)


def test_fit_detects_no_period_in_less_than_one_cycle():
    net = pnp.LinearNP(1, 1, nodes=8)
    fit_briefly(net, SineTasks(), "exact")
    assert type(net.basis) is pnp.bases.FourierBasis


@pytest.mark.slow
def test_shared_waveform_is_learned():
    net = pnp.LinearNP(1, 1, waves=16, nodes=64)
    pnp.fit(net, SawtoothTasks(), steps=80, progress=False)
    # Harmonics with independent coefficients reach about 1.1.
    assert pnp.evaluate(net, SawtoothTasks().batch(64), points="held_out")["joint/held_out"].value > 2.5
