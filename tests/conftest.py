import os
from pathlib import Path

import matplotlib
import pyro
import pytest
import torch
from hypothesis import settings
from matplotlib import pyplot

matplotlib.use("agg")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # Subprocesses use one thread too, since tests run in parallel.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def reset_global_state():
    pyro.clear_param_store()
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    """The directory of public data sets that are not in the repository: tables/, mnist/, LynxHare.txt, CIFAR-10."""
    directory = os.environ.get("PYRO_NP_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set PYRO_NP_TEST_DATA to a directory of the public data sets")
    return Path(directory)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")
