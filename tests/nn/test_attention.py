import torch
from torch.testing import assert_close

from pyro_np.nn.attention import fused_attention


def test_padding_the_head_dimension_does_not_change_attention():
    query, key, value = torch.randn(3, 2, 4, 5, 11)
    mask = torch.arange(5)[None] < 3
    assert_close(fused_attention(query, key, value, mask, 8), fused_attention(query, key, value, mask, 1))
