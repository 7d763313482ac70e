import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import flatten_gradient


@pytest.mark.parametrize("num_rows", [300, 17_001])
def test_tiled_mlp_matches_sequential_layers(num_rows):
    mlp = pnp.nn.MLP(40, 64, 48, 2)
    x = torch.randn(num_rows, 40, requires_grad=True)
    expected = mlp.layers[2](mlp.layers[1](mlp.layers[0](x).relu()).relu())

    inputs = [x, *mlp.parameters()]
    gradient = flatten_gradient(mlp(x).square().mean(), inputs)
    expected_gradient = flatten_gradient(expected.square().mean(), inputs)
    assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(mlp(x), expected)
