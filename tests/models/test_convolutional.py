"""ConvCNP and ConvNP."""

import copy

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import SineTasks, fit_briefly, flatten_parameters, make_network, make_random_batch


@pytest.mark.parametrize("x_dim", [1, 2])
@pytest.mark.parametrize("name", ["conv-cnp", "conv-np"])
def test_predictions_are_translation_equivariant(name, x_dim):
    net = make_network(name, x_dim).double()
    batch = make_random_batch(x_dim, ragged=False)
    shift = 17.31
    original = net.predict(batch.x_context, batch.y_context, batch.x_target)
    shifted = net.predict(batch.x_context + shift, batch.y_context, batch.x_target + shift)
    assert_close(shifted.functions(), original.functions())
    assert_close(shifted.stddev, original.stddev)


def test_grid_padding_does_not_change_the_prior_density():
    net = make_network("conv-np").double()
    x = torch.tensor([[[0.0], [1.0]], [[0.0], [30.0]]])
    batch = pnp.Batch(x, torch.ones(2, 2, 1), x)
    padded = net.prior(batch)
    unpadded = net.prior(batch[0])
    assert padded.event_shape != unpadded.event_shape
    assert_close(padded.log_prob(padded.mean)[0], unpadded.log_prob(unpadded.mean)[0])


def test_invalid_grids_are_rejected():
    with pytest.raises(ValueError, match="expects 1 or 2"):
        pnp.ConvCNP(5, 1)
    with pytest.raises(ValueError, match="grid cells"):
        make_network("conv-cnp").predict([[0.0]], [[0.0]], [[1e9]])
    with pytest.raises(ValueError, match="between cells"):
        make_network("conv-cnp", on_grid=True).predict([[0.0]], [[0.0]], [[0.1]])


def test_channels_last_does_not_change_training():
    net = make_network("conv-cnp", x_dim=2)
    batches = [make_random_batch(2)]
    channels_last_net = copy.deepcopy(net).to(memory_format=torch.channels_last)
    fit_briefly(net, batches)
    fit_briefly(channels_last_net, batches)
    assert_close(flatten_parameters(channels_last_net), flatten_parameters(net), atol=1e-4, rtol=0)


def test_separable_convolution_trains_when_a_linear_layer_has_the_same_shape():
    net = make_network("conv-np", width=16, kernel=7)
    initial_weight = net.latent_encoder.cnn.layers[0][1].weight.clone()
    fit_briefly(net, SineTasks())
    assert not torch.equal(net.latent_encoder.cnn.layers[0][1].weight, initial_weight)
