"""Observation models: from a decoder's outputs to the distribution of y."""

from .base import Likelihood, LocationScale, TransformedNormal
from .continuous import Bounded, Normal, Positive, Share, StudentT
from .discrete import Bernoulli, NegativeBinomial, Poisson
from .hurdle import ZeroInflated

LIKELIHOODS: frozendict[str, type[Likelihood]] = frozendict(
    {
        "normal": Normal,
        "student-t": StudentT,
        "bernoulli": Bernoulli,
        "poisson": Poisson,
        "negative-binomial": NegativeBinomial,
        "positive": Positive,
        "share": Share,
        "bounded": Bounded,
        "zero-inflated": ZeroInflated,
    }
)
#: The name of the likelihood for each outcome type of a table.
OUTCOMES = frozendict(
    {
        "real": "normal",
        "positive": "positive",
        "zero-inflated": "zero-inflated",
        "count": "negative-binomial",
        "binary": "bernoulli",
        "share": "share",
        "bounded": "bounded",
    }
)

__all__ = [
    "LIKELIHOODS",
    "OUTCOMES",
    "Bernoulli",
    "Bounded",
    "Likelihood",
    "LocationScale",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Positive",
    "Share",
    "StudentT",
    "TransformedNormal",
    "ZeroInflated",
]
