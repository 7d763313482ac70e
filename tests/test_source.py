"""What every task source guarantees."""

import numpy as np
import pytest
import torch

import pyro_np as pnp
from tests.support import SineTasks, make_panel

SOURCES = {
    "gp": pnp.data.GPTasks,
    "custom": SineTasks,
    "images": lambda: pnp.data.ImageTasks(np.arange(80, dtype=np.uint8).reshape(5, 4, 4)),
    "table": lambda: pnp.data.TableTasks(make_panel(), "id", "day", "level"),
    "program": lambda: pnp.data.ProgramTasks(lambda x: x + torch.randn(())),
    "lotka-volterra": lambda: pnp.data.LotkaVolterraTasks(4),
}


@pytest.mark.parametrize("make_source", SOURCES.values(), ids=SOURCES)
def test_batches_do_not_depend_on_the_default_device(make_source):
    with torch.device("meta"):
        batch = make_source().batch(3)
    assert torch.equal(batch.y_target, make_source().batch(3).y_target)
