"""Learned posteriors and proposals."""

from .base import Guide
from .flow import Flow
from .gaussian import Amortised, OnPrior

GUIDES: frozendict[str, type[Guide]] = frozendict({"amortised": Amortised, "on-prior": OnPrior, "flow": Flow})

__all__ = ["GUIDES", "Amortised", "Flow", "Guide", "OnPrior"]
