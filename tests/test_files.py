"""Atomic file writes."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd

import pyro_np as pnp


def test_concurrent_writes_into_one_directory_do_not_interfere(tmp_path):
    def write_repeatedly(name):
        path = tmp_path / f"{name}.csv"
        for _ in range(50):
            pnp.write_table(pd.DataFrame({name: [1]}), path)
            assert path.read_text().split() == [name, "1"]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_repeatedly, ["a", "b"]))
