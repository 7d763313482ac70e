"""The bases of `LinearNP`: modules from x and u to a `LinearPredictor`."""

from ..linear_gaussian import LinearPredictor
from .base import Basis
from .fourier import FourierBasis
from .mixed_effects import MixedEffectsBasis
from .periodic import PeriodicBasis
from .pixel import PixelBasis

#: The bases that a saved model can name.
BASES: frozendict[str, type[Basis]] = frozendict(
    {basis.__name__: basis for basis in (FourierBasis, PeriodicBasis, PixelBasis, MixedEffectsBasis)}
)

__all__ = ["BASES", "Basis", "FourierBasis", "LinearPredictor", "MixedEffectsBasis", "PeriodicBasis", "PixelBasis"]
