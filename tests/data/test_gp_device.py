from itertools import islice

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.data.gp_device import draw_in_blocks


@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": "tutorial-mixture"}, {"x_dim": 2, "lengthscale": (0.2, 1.0), "context": (0, 9)}],
    ids=str,
)
def test_blocks_give_the_batches_of_the_source(options):
    tasks = pnp.data.GPTasks(**options)
    actual = draw_in_blocks(tasks, 2, seed=3, start=62, device=torch.device("cpu"))
    for batch, expected in zip(islice(actual, 4), tasks.batches(2, "train", 3, 62), strict=False):
        assert_close(batch.get_tensors(), expected.get_tensors())
