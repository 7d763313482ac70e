import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp


def test_contrast_makes_fourier_products_invariant_to_a_shift_in_y():
    point_features = pnp.nn.PointFeatures(pnp.nn.Fourier(1, 4, (1, 8)), 2, contrast=3.0)
    x = torch.randn(2, 9, 1)
    y = torch.randn(2, 9, 2)
    observed = torch.rand(2, 9, 2) < 0.7

    def compute_features(shift):
        return point_features(pnp.nn.Observations(x, (y + shift) * observed, observed, observed.any(-1)))

    original = compute_features(0)
    shifted = compute_features(5)
    # Columns 9 and 10 hold contrast * y, and the products follow.
    assert_close((shifted - original)[..., 9:11], 15.0 * observed)
    assert_close(shifted[..., 11:], original[..., 11:], atol=1e-4, rtol=0)


def test_zero_contrast_is_rejected():
    with pytest.raises(ValueError, match="contrast is 0"):
        pnp.NP(1, 1, contrast=0)
