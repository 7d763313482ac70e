"""Plots of curves and image completions."""

import pytest
import torch

import pyro_np as pnp
from tests.support import make_network


@pytest.mark.parametrize("name", ["np", "cnp"])
def test_curves_labels_every_element(name):
    _, labels = pnp.plot.curves(make_network(name), pnp.data.GPTasks().batch()).get_legend_handles_labels()
    assert {"samples", "mean", "exact GP", "context"} <= set(labels)


def test_completions_shows_the_original_image():
    images = torch.randint(256, (1, 5, 5, 3), dtype=torch.uint8).expand(3, -1, -1, -1)
    axes = pnp.plot.completions(make_network("np", 2, 3), pnp.data.ImageTasks(images).batch(2), samples=1)
    assert torch.allclose(torch.tensor(axes[0, 1].images[0].get_array().data), images[0] / 255)
