"""Estimators: the algorithms by which `fit` trains a network on a source."""

from .base import Estimator, TrainingSetup
from .factor_analysis import FactorAnalysis
from .gradient import GradientSteps
from .variational_em import VariationalEM

ESTIMATORS: frozendict[str, type[Estimator]] = frozendict(
    {estimator.name: estimator for estimator in (GradientSteps, VariationalEM, FactorAnalysis)}
)

__all__ = ["ESTIMATORS", "Estimator", "FactorAnalysis", "GradientSteps", "TrainingSetup", "VariationalEM"]
