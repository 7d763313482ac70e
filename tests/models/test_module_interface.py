"""A network behaves as an ordinary `torch.nn.Module`, at any batch size."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from tests.support import SMALL_CONFIGS, SineTasks, fit_briefly, flatten_parameters, make_network, make_random_batch

#: Sizes below and above the threshold for the fused kernels.
every_size = pytest.mark.parametrize("num_points", [3, 900])
#: Wide enough for the fused kernels.
WIDTH = 32
X_CONTEXT = torch.tensor([[-1.0], [0.5]])
Y_CONTEXT = torch.tensor([[0.3], [-0.2]])


class LogLikelihood(nn.Module):
    """Exposes a network's mean log-likelihood as `forward`, for `torch.func.functional_call`."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch):
        return self.net.prepare(batch).likelihood(None).log_prob(batch.y_target).mean()


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_forward_hook_calls_do_not_depend_on_the_point_count(name):
    net = make_network(name, width=WIDTH)
    calls = []
    for layer in net.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda layer, *_: calls[-1].append(layer))
    for num_points in 2, 900:
        calls.append([])
        net.predict(X_CONTEXT, Y_CONTEXT, torch.linspace(-1, 1, num_points))
    assert calls[0] == calls[1] != []


@every_size
def test_parametrization_is_applied(num_points):
    net = make_network(width=WIDTH)
    reference = copy.deepcopy(net)
    parametrize.register_parametrization(net.decoder.rest.layers[0], "weight", nn.Tanh())
    reference.decoder.rest.layers[0].weight.detach().tanh_()
    x = torch.linspace(-1, 1, num_points)
    assert_close(net.predict(X_CONTEXT, Y_CONTEXT, x).mean, reference.predict(X_CONTEXT, Y_CONTEXT, x).mean)


@every_size
@pytest.mark.parametrize("name", ["cnp", "attn-cnp", "conv-cnp", "tnp"])
def test_func_grad_matches_autograd_and_second_derivatives_match_float64(name, num_points):
    net = make_network(name, width=WIDTH)
    batch = make_random_batch(num_tasks=1, num_targets=num_points)

    def compute_second_derivatives(net):
        module = LogLikelihood(net)
        parameters = dict(module.named_parameters())

        def call_module(parameters):
            return torch.func.functional_call(module, parameters, batch)

        gradients = torch.autograd.grad(call_module(parameters), list(parameters.values()), create_graph=True)
        func_gradients = torch.func.grad(call_module)(parameters)
        assert_close(list(func_gradients.values()), list(gradients), atol=1e-4, rtol=1e-3)

        squared_norm = sum(gradient.square().sum() for gradient in gradients)
        derivatives = torch.autograd.grad(squared_norm, list(parameters.values()))
        return torch.cat([derivative.flatten() for derivative in derivatives]).double()

    actual = compute_second_derivatives(net)
    expected = compute_second_derivatives(copy.deepcopy(net).double())
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_fit_accepts_a_compiled_network_and_a_list_of_batches():
    net = make_network()
    initial_parameters = flatten_parameters(net)
    batches = [SineTasks().batch(4, seed=seed) for seed in range(4)]
    fit_briefly(torch.compile(net, backend="eager"), batches)
    assert not torch.equal(flatten_parameters(net), initial_parameters)


def test_mps_device_is_rejected_before_any_tensor_moves():
    with pytest.raises(ValueError, match="'mps' has no float64"):
        make_network()._apply(lambda _: SimpleNamespace(device=torch.device("mps")))
