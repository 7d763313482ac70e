"""The torch modules that networks are built from. None of them depends on Pyro."""

from .attention import Attender, AttentionBlock, Memory
from .cnn import CNN, GridEncoder
from .features import Fourier, Observations, PointFeatures, sine_features
from .grid import Grid, Stencil
from .mlp import MLP, TILE_ROWS, Decoder
from .pooling import MeanEncoder
from .shortcuts import is_hooked

__all__ = [
    "CNN",
    "MLP",
    "TILE_ROWS",
    "Attender",
    "AttentionBlock",
    "Decoder",
    "Fourier",
    "Grid",
    "GridEncoder",
    "MeanEncoder",
    "Memory",
    "Observations",
    "PointFeatures",
    "Stencil",
    "is_hooked",
    "sine_features",
]
