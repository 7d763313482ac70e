"""Per-task importance weights, and the objectives and estimators built on them, for any Pyro model."""

from .annealing import AnnealedImportance
from .exact import Exact
from .importance import TaskImportance
from .mlnp import MLNP
from .sinp import SINP
from .smc import TaskSMC

__all__ = ["MLNP", "SINP", "AnnealedImportance", "Exact", "TaskImportance", "TaskSMC"]
