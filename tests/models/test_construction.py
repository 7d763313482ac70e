"""Validation and recording of constructor options."""

import pytest

import pyro_np as pnp
from tests.support import flatten_parameters


@pytest.mark.parametrize(
    ("options", "message"),
    [(dict(widht=3), "widht"), (dict(likelihood="cauchy"), "student-t"), (dict(min_scale=-1), "at least 0")],
)
def test_invalid_option_error_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        pnp.NP(1, 1, **options)


def test_config_rebuilds_a_subclass():
    class NarrowNP(pnp.NP):
        def __init__(self, size, **options):
            super().__init__(1, 1, width=size, **options)

    net = NarrowNP(8, latent_dim=3)
    assert "width" not in net.config
    assert net.config["size"] == 8
    assert net.config["latent_dim"] == 3
    assert net.config["min_scale"] == 0.01
    assert flatten_parameters(NarrowNP(**net.config)).shape == flatten_parameters(net).shape
