"""Guides that would give wrong importance weights are rejected."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_np as pnp
from tests.conjugate_model import FreeGuide, LinearGaussian


def guide_without_task_plate(y):
    pyro.sample("z", dist.Normal(torch.zeros(len(y), 1, 2), 1).to_event(3))


def point_mass_guide(y):
    with pyro.plate("tasks", len(y), dim=-2):
        pyro.sample("z", dist.Delta(torch.zeros(2), event_dim=1))


def subsampled_guide(y):
    with pyro.plate("tasks", len(y), subsample_size=1, dim=-2):
        pyro.sample("z", dist.Normal(torch.zeros(2), 1).to_event(1))


def guide_without_point_axis(y):
    with pyro.plate("tasks", len(y), dim=-2):
        pyro.sample("z", dist.Normal(torch.zeros(len(y), 2), 1).to_event(1))


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (guide_without_task_plate, "'z'"),
        (point_mass_guide, "point mass"),
        (subsampled_guide, "subsampled|shape"),
        (guide_without_point_axis, "shape"),
        (poutine.scale(FreeGuide(), 2.0), "tempers"),
    ],
)
def test_invalid_guide_is_rejected(guide, message):
    model = LinearGaussian()
    with pytest.raises(ValueError, match=message):
        pnp.SINP().differentiable_loss(model, guide, model.simulate())
