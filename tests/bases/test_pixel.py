"""`PixelBasis`."""

import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import fit_briefly


def test_saved_components_complete_an_image(tmp_path):
    vertical_bars = (255 * torch.eye(4, dtype=torch.uint8))[torch.arange(200) % 4, None].expand(-1, 4, -1)
    tasks = pnp.data.ImageTasks(vertical_bars)
    fit_briefly(pnp.LinearNP(2, 1, components=8, rank=2), tasks, "exact", out=tmp_path)
    top_row, bottom_row = (torch.tensor([[row, column] for column in range(4)]) * tasks.spacing for row in (0, 3))
    pixels = torch.eye(4)[2]
    assert_close(pnp.load(tmp_path).predict(top_row, pixels, bottom_row).mean[:, 0], pixels, atol=0.15, rtol=0)
