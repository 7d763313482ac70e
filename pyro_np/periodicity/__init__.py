"""Detecting periods. One Bayesian harmonic regression scores the candidate frequencies, which come from two sources.

A short, irregular curve is scored on a dense grid (`detect_period`). A table's series may have thousands of cycles and
several periods, so their candidates are the peaks of a periodogram (`find_candidate_periods`).
"""

from .harmonic_regression import detect_period
from .periodogram import MAX_SEASONS, count_harmonics, find_candidate_periods

__all__ = ["MAX_SEASONS", "count_harmonics", "detect_period", "find_candidate_periods"]
