"""The equations of "Bridge the Inference Gaps of Neural Processes via Expectation Maximization".

Arguments are `[particles, tasks]`, for particles z_1 ... z_B drawn from a proposal q; results are `[tasks]`.
C is a task's context, and T its targets.
"""

import math

import torch
from torch import Tensor


def log_importance_weights(log_likelihood: Tensor, log_prior: Tensor, log_proposal: Tensor) -> Tensor:
    """Under Eq. 12:  omega_b = p(T | z_b) p(z_b | C) / q(z_b).  It is p(T | z_b) where the prior proposes."""
    return log_likelihood + (log_prior - log_proposal)


def normalize_weights(log_weights: Tensor) -> Tensor:
    """Under Eq. 12:  w_b = omega_b / sum_b' omega_b',  within each task."""
    return log_weights.softmax(0)


def log_mean_weight(log_weights: Tensor) -> Tensor:
    """Eq. 9, ML-NP's objective, and Eq. 39, the score:  ln [ (1 / B) sum_b omega_b ]."""
    return log_weights.logsumexp(0) - math.log(len(log_weights))


def expected_log_joint(weights: Tensor, log_likelihood: Tensor, log_prior: Tensor, alpha: float = 0.0) -> Tensor:
    """Eq. 12, SI-NP's objective, and with alpha Eq. 38:  sum_b w_b [ ln p(T | z_b) + (1 - alpha) ln p(z_b | C) ]."""
    return weighted_sum(weights, log_likelihood + (1 - alpha) * log_prior)


def wake_loss(weights: Tensor, log_proposal: Tensor) -> Tensor:
    """Eq. 29, which the proposal minimizes:  - sum_b w_b ln q(z_b)."""
    return -weighted_sum(weights, log_proposal)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """sum_b w_b v_b, with the weights held constant. A particle of zero weight adds 0, even if v_b is infinite.

    With z held constant too, that makes Eq. 12's gradient Eq. 33:  sum_b w_b [ d ln p(z_b | C) + d ln p(T | z_b) ].
    """
    return (weights.detach() * values.where(weights != 0, 0)).sum(0)


def effective_sample_size(log_weights: Tensor) -> Tensor:
    """Kish's effective sample size:  1 / sum_b w_b^2."""
    return normalize_weights(log_weights).square().sum(0).reciprocal()


def score_function(log_weights: Tensor, log_proposal: Tensor) -> Tensor:
    """The score-function (REINFORCE) surrogate of Eq. 9:  sum_b (L - L_without_b) ln q(z_b),  with L held constant.

    `log_proposal` is the log density of the sites that cannot be reparameterized. L is Eq. 9, and L_without_b is Eq. 9
    of the other particles: a leave-one-out baseline, as in "Variational Inference for Monte Carlo Objectives".
    """
    learning_signal = log_mean_weight(log_weights)
    num_others = len(log_weights) - 1
    if num_others > 0:
        baseline = _logsumexp_leave_one_out(log_weights) - math.log(num_others)
        learning_signal = learning_signal - baseline.nan_to_num(neginf=0)
    return (learning_signal.detach() * log_proposal).sum(0)


def _logsumexp_leave_one_out(log_weights: Tensor) -> Tensor:
    """For each b,  ln sum_{b' != b} omega_b',  from exclusive prefix and suffix sums, which avoid cancellation."""
    padded = torch.nn.functional.pad(log_weights, (0, 0, 1, 1), value=-math.inf)
    prefix = padded.logcumsumexp(0)[:-2]
    suffix = padded.flip(0).logcumsumexp(0).flip(0)[2:]
    return prefix.logaddexp(suffix)
