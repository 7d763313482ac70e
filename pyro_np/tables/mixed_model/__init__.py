"""Empirical Bayes for a table: `LinearNP` with a `MixedEffectsBasis`, fitted to all series by variational EM."""

from .fitting import MixedModelFit, fit_mixed_model, is_mixed_model, select_mixed_model_parts
from .panel import Panel

__all__ = ["MixedModelFit", "Panel", "fit_mixed_model", "is_mixed_model", "select_mixed_model_parts"]
