"""`fit`, its estimators and recipes, and its history."""

from . import estimators
from .estimators import Estimator
from .fit import fit
from .history import History
from .recipes import Recipe, recipe

__all__ = ["Estimator", "History", "Recipe", "estimators", "fit", "recipe"]
