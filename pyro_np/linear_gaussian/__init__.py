"""Mixtures of Bayesian linear regressions: tensors in, distributions out. Nothing here knows a network.

    u ~ a `Quadrature`'s nodes      task-level hyperparameters
    z ~ N(0, I)                     coefficients
    y ~ likelihood(mean(x, u) + features(x, u) z)

A *problem* is the regression of one task at one node. Tensors have a leading axis of problems.

>>> from pyro_np.linear_gaussian import solve_dual
>>> posterior = solve_dual(torch.ones(1, 3, 1).double(), torch.full((1, 3, 1), 2.0).double())
>>> round(posterior.mean.item(), 3)
1.5
"""

from .importance import ImportanceQuadrature
from .marginal import MarginalDistribution
from .mixture import Latent, MixturePosterior
from .model import FeatureMap, LinearGaussianModel, ObservationModel, Problems
from .predictor import LinearPredictor
from .quadrature import LearnedComponents, Nodes, Quadrature, SobolQuadrature
from .refinement import RefinedQuadrature
from .regression import RegressionPosterior, solve_dual, solve_primal
from .solver import PosteriorSolver

#: The quadratures that a saved model can name.
QUADRATURES: frozendict[str, type[Quadrature]] = frozendict(
    {
        quadrature.__name__: quadrature
        for quadrature in (SobolQuadrature, ImportanceQuadrature, RefinedQuadrature, LearnedComponents)
    }
)

__all__ = [
    "QUADRATURES",
    "FeatureMap",
    "ImportanceQuadrature",
    "Latent",
    "LearnedComponents",
    "LinearGaussianModel",
    "LinearPredictor",
    "MarginalDistribution",
    "MixturePosterior",
    "Nodes",
    "ObservationModel",
    "PosteriorSolver",
    "Problems",
    "Quadrature",
    "RefinedQuadrature",
    "RegressionPosterior",
    "SobolQuadrature",
    "solve_dual",
    "solve_primal",
]
