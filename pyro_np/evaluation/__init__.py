"""Scores and diagnostics."""

from .gaps import Gaps, inference_gaps
from .report import Estimate, Report
from .scores import evaluate

__all__ = ["Estimate", "Gaps", "Report", "evaluate", "inference_gaps"]
