"""The decomposition of the inference gap."""

import torch

import pyro_np as pnp
from tests.support import make_network


def test_gaps_have_the_expected_signs_and_are_plotted():
    net = make_network(latent_dim=2, min_latent_scale=0.5, noise="homoskedastic")
    with torch.no_grad():
        net.likelihood.log_noise.fill_(-2)
    gaps = pnp.inference_gaps(net, pnp.data.GPTasks().batch(3), steps=100)
    assert (gaps.approximation > -0.3).all()
    assert gaps.amortisation.sum() > 1
    assert len(pnp.plot.gaps(gaps).patches) == 6
