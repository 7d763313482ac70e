"""Neural processes as Pyro programs.

The examples assume `import pandas, pyro, torch` and `import pyro_np as pnp`. Equation numbers are those of "Bridge the
Inference Gaps of Neural Processes via Expectation Maximization".
"""

from . import bases, data, guides, likelihoods, linear_gaussian, nn, plot
from .batch import Batch, Points
from .evaluation import Report, evaluate, inference_gaps
from .infer import MLNP, SINP, AnnealedImportance, Exact, TaskImportance, TaskSMC
from .models import (
    CNP,
    NP,
    TNP,
    AttnCNP,
    AttnNP,
    Conditioned,
    ConvCNP,
    ConvNP,
    LinearNP,
    NeuralProcess,
    Prediction,
    ProgramNP,
    autoregressive,
)
from .programs.posterior import Posterior
from .programs.sleep import Sleep
from .storage import load, load_guide, save
from .tables import predict_table, sample_table, write_table
from .training import Estimator, History, Recipe, estimators, fit, recipe
from .zoo import pretrained, pretrained_guide

__version__ = "0.2.0"

__all__ = [
    "CNP",
    "MLNP",
    "NP",
    "SINP",
    "TNP",
    "AnnealedImportance",
    "AttnCNP",
    "AttnNP",
    "Batch",
    "Conditioned",
    "ConvCNP",
    "ConvNP",
    "Estimator",
    "Exact",
    "History",
    "LinearNP",
    "NeuralProcess",
    "Points",
    "Posterior",
    "Prediction",
    "ProgramNP",
    "Recipe",
    "Report",
    "Sleep",
    "TaskImportance",
    "TaskSMC",
    "autoregressive",
    "bases",
    "data",
    "estimators",
    "evaluate",
    "fit",
    "guides",
    "inference_gaps",
    "likelihoods",
    "linear_gaussian",
    "load",
    "load_guide",
    "nn",
    "plot",
    "predict_table",
    "pretrained",
    "pretrained_guide",
    "recipe",
    "sample_table",
    "save",
    "write_table",
]
