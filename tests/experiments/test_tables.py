"""The comparison on public tables."""

import numpy as np
import pandas as pd
import pytest

from experiments import tables


@pytest.mark.slow
def test_default_table_model_outscores_the_reference_gp_on_chick_weights(real_data):
    rows = tables.compare_with_gp(pd.read_csv(real_data / "tables/ChickWeight.csv"), "ChickWeight", 0)
    assert np.mean([row["ours"] - row["gp"] for row in rows]) > 0.05
