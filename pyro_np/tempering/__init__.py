"""Sequential Monte Carlo on tensors: log densities in, particles and evidence out. It knows nothing of Pyro."""

from .mixture import StudentMixture
from .moves import move_hamiltonian
from .sampler import LogDensityPair, TemperingResult, run_smc

__all__ = ["LogDensityPair", "StudentMixture", "TemperingResult", "move_hamiltonian", "run_smc"]
