"""The library `neuralprocesses`, assembled from its own parts to match our networks. It has no SI objective."""

from unittest.mock import patch

import torch
from torch import Tensor, nn

from .cases import CONV_CELLS_PER_UNIT, CONV_LATENT_DIM, CONV_LAYERS, CONV_WIDTH, WIDTH, Case

# Its backend imports `torch.jit.trace`, which torch no longer has and the benchmark never calls.
with patch.object(torch.jit, "trace", None, create=True):
    import neuralprocesses.torch as nps


def build_network(case: Case) -> nn.Module:
    x_dim, y_dim = case.dims
    if case.model == "conv-np":
        num_layers = CONV_LAYERS + 2  # Its first and last layers only change the number of channels.
        return nps.construct_convgnp(
            x_dim,
            y_dim,
            points_per_unit=CONV_CELLS_PER_UNIT,
            likelihood="het",
            conv_arch="conv",
            conv_layers=num_layers,
            conv_channels=CONV_WIDTH,
            dim_lv=CONV_LATENT_DIM,
            conv_receptive_field=(4 * num_layers + 1) / CONV_CELLS_PER_UNIT,
        )
    num_encoder_layers, num_decoder_layers = case.layer_counts
    point_encoder = nps.MLP(x_dim + y_dim, WIDTH, layers=(WIDTH,) * (num_encoder_layers - 1))
    set_encoder = nps.DeepSet(point_encoder, agg=lambda hidden: hidden.relu().mean(-1, keepdim=True))
    if case.model == "cnp":
        head = [nps.Linear(WIDTH, WIDTH, dtype=None), nps.DeterministicLikelihood()]
    else:
        head = [nps.Linear(WIDTH, 2 * WIDTH, dtype=None), nps.HeterogeneousGaussianLikelihood()]
    paths = [nps.Chain(nps.InputsCoder(), nps.DeterministicLikelihood()), nps.Chain(set_encoder, *head)]
    if case.model == "attn-np":
        attention = nps.Attention(x_dim, y_dim, WIDTH, num_heads=1, num_enc_layers=1)
        paths.append(nps.Chain(attention, nps.DeterministicLikelihood()))
    decoder = nps.MLP(x_dim + WIDTH * (len(paths) - 1), 2 * y_dim, layers=(WIDTH,) * num_decoder_layers)
    return nps.Model(
        nps.Chain(nps.SqueezeParallel(), nps.Copy(len(paths)), nps.Parallel(*paths)),
        nps.Chain(nps.Concatenate(), decoder, nps.HeterogeneousGaussianLikelihood()),
    )


def run_operation(case: Case, net: nn.Module, *tensors: Tensor) -> Tensor:
    x_context, y_context, x, y = (values.mT for values in tensors)
    options = dict(num_samples=case.num_particles, dtype_lik=torch.float32)
    if case.operation == "predict":
        return nps.predict(net, x_context, y_context, x, **options)[0]
    if case.operation == "elbo":
        held_out = slice(x_context.shape[2], None)  # `nps.elbo` adds the context to the targets itself.
        return nps.elbo(net, x_context, y_context, x[..., held_out], y[..., held_out], subsume_context=True, **options)
    return nps.loglik(net, x_context, y_context, x, y, **options)
