import pytest
import torch
from pyro.infer import TraceMeanField_ELBO
from torch.testing import assert_close

from pyro_np.seeding import use_seed
from tests.support import flatten_gradient, make_network, make_random_batch

BATCH_FORMS = {
    "held out": lambda batch: batch,
    "all": lambda batch: batch.including_context(),
    "packed": lambda batch: batch.including_context().packed(),
    "subsampled": lambda batch: batch.including_context().packed(4),
}


@pytest.mark.parametrize("form", BATCH_FORMS)
@pytest.mark.parametrize(("name", "options"), [("np", {}), ("attn-np", {"contrast": None}), ("np", {"contrast": 2.0})])
def test_sharing_embeddings_keeps_the_elbo_and_its_gradient(name, options, form):
    net = make_network(name, **options).double()
    batch = BATCH_FORMS[form](make_random_batch())

    def compute_loss_and_gradient(model, guide):
        with use_seed(0):
            loss = TraceMeanField_ELBO(max_plate_nesting=2).differentiable_loss(model, guide, batch)
        return loss, flatten_gradient(loss, net.parameters())

    shared = compute_loss_and_gradient(*net.share(net.model, net.guide, batch))
    assert_close(shared, compute_loss_and_gradient(net.model, net.guide))


def test_each_point_is_embedded_once_under_the_elbo():
    net = make_network()
    batch = make_random_batch(num_context=5, num_targets=7).including_context()
    input_shapes = []
    net.latent_encoder.each.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape[:2]))
    TraceMeanField_ELBO(max_plate_nesting=2).loss(*net.share(net.model, net.guide, batch), batch)
    assert input_shapes == [torch.Size([3, 12])]
