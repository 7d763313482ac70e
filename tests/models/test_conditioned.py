"""`net.condition`, and the encoded context that `known=` reuses."""

import pytest
import torch
from pyro import poutine
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.seeding import use_seed
from tests.support import SMALL_CONFIGS, SineTasks, compute_loss, fit_briefly, make_network, make_random_batch

X_CONTEXT = torch.tensor([[-1.0], [0.5], [0.9]]).double()
Y_CONTEXT = torch.tensor([[0.3], [-0.2], [0.1]]).double()
X_TARGET = torch.linspace(-1.93, 1.87, 5)[:, None].double()


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_sequential_conditioning_equals_joint_conditioning(name):
    net = make_network(name).double()
    conditioned = net.condition(X_CONTEXT[:2], Y_CONTEXT[:2]).condition(X_CONTEXT[2:], Y_CONTEXT[2:])
    assert_close(conditioned.predict(X_TARGET).mean, net.predict(X_CONTEXT, Y_CONTEXT, X_TARGET).mean)


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_known_preserves_the_density_and_must_match_batch_and_network(name):
    net = make_network(name).double()
    batch = make_random_batch()
    conditioned = net.condition(batch.x_context, batch.y_context, context_mask=batch.context_mask)

    def compute_log_joint(**options):
        with use_seed(0):
            return poutine.trace(net.model).get_trace(batch, **options).log_prob_sum()

    assert_close(compute_log_joint(), compute_log_joint(known=conditioned))
    with pytest.raises(ValueError, match="other points"):
        net.model(make_random_batch(), known=conditioned)
    with pytest.raises(ValueError, match="another network"):
        make_network(name).double().model(batch, known=conditioned)


@pytest.mark.parametrize("objective", [pnp.MLNP(4), pnp.SINP(4)], ids=repr)
def test_loss_encodes_the_context_once(objective):
    net = make_network()
    calls = []
    net.latent_encoder.register_forward_hook(lambda *_: calls.append(1))
    compute_loss(objective, net, make_random_batch())
    assert len(calls) == 1


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_training_updates_a_conditioned_process_but_not_an_earlier_prediction(name):
    net = make_network(name).double()
    fit_briefly(net, SineTasks())
    conditioned = net.condition(X_CONTEXT, Y_CONTEXT)
    earlier_prediction = conditioned.predict(X_TARGET)
    earlier_mean = net.predict(X_CONTEXT, Y_CONTEXT, X_TARGET).mean

    fit_briefly(net, SineTasks())
    assert_close(conditioned.predict(X_TARGET).mean, net.predict(X_CONTEXT, Y_CONTEXT, X_TARGET).mean)
    assert_close(earlier_prediction.mean, earlier_mean)
