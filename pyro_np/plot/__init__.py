"""Pictures of predictions and diagnostics. Each takes matplotlib axes, or makes some, and returns them."""

from .canvas import next_colour
from .diagnostics import calibration, gaps, latent_scales, learning_curve, ranks, sweep
from .explorer import Explorer
from .posteriors import pairs
from .predictions import completions, curves
from .tables import population, series

__all__ = [
    "Explorer",
    "calibration",
    "completions",
    "curves",
    "gaps",
    "latent_scales",
    "learning_curve",
    "next_colour",
    "pairs",
    "population",
    "ranks",
    "series",
    "sweep",
]
