import pytest
import torch

from pyro_np.training.optimizer import Optimizer


@pytest.mark.parametrize("shape", [(32, 32), (64, 24), (24, 64)])
def test_muon_update_matches_torch(shape):
    actual = torch.zeros(shape, requires_grad=True)
    expected = torch.zeros(shape, requires_grad=True)
    optimizer = Optimizer([actual], 0, 0.01, None)
    reference_optimizer = torch.optim.Muon([expected], lr=0.01, weight_decay=0)
    for _ in range(8):
        expected.grad = torch.randn(shape)
        optimizer.step(torch.zeros(()), [expected.grad.clone()])
        reference_optimizer.step()
    # Both orthogonalize only approximately: torch by five Newton-Schulz iterations in bfloat16, `Optimizer` by four.
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) > 0.95
    assert actual.norm().item() == pytest.approx(expected.norm().item(), rel=0.1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("index", [0, 1, 2], ids=["loss", "muon", "adam"])
def test_nonfinite_step_changes_no_weight_or_state(index, value):
    optimizer = Optimizer([torch.randn(16, 16), torch.randn(3)], 0.1, 0.1, 1.0)
    inputs = [torch.randn(()), torch.randn(16, 16), torch.randn(3)]
    assert optimizer.step(inputs[0], inputs[1:])
    tensors = [*optimizer.parameters, *optimizer.state()]
    expected = [tensor.clone() for tensor in tensors]
    inputs[index].view(-1)[0] = value
    assert not optimizer.step(inputs[0], inputs[1:])
    assert all(map(torch.equal, tensors, expected, strict=True))
