"""The one decision rule by which the manual judges a claim that a difference is positive."""

from pyro_np.evaluation import Estimate

#: A verdict requires a difference of this many standard errors.
MIN_STANDARD_ERRORS = 3
SUPPORTED = "supported"
CONTRADICTED = "contradicted"
UNDECIDED = "undecided"


def decide_verdict(estimate: Estimate, margin: float = 0.0) -> str:
    """Test the claim that `estimate` is above zero. An estimate of NaN is undecided."""
    if not abs(estimate.value) > MIN_STANDARD_ERRORS * estimate.error + margin:
        return UNDECIDED
    return SUPPORTED if estimate.value > 0 else CONTRADICTED
