"""The attentive neural process."""

import pyro_np as pnp
from tests.support import compute_loss, make_network, make_random_batch


def test_attention_runs_once_for_all_particles():
    net = make_network("attn-np")
    objective = pnp.SINP(16)
    batch = make_random_batch()
    compute_loss(objective, net, batch)

    calls = []
    net.attender.register_forward_hook(lambda *_: calls.append(1))
    compute_loss(objective, net, batch)
    assert len(calls) == 1


def test_deterministic_path_can_be_disabled():
    assert make_network("attn-np", deterministic_path=False).attender is None
