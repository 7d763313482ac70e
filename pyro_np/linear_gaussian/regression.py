"""Bayesian linear regression in whitened form, in float64:  z ~ N(0, I),  r ~ N(A z, I).

With n rows and F features, the posterior and the evidence need one Cholesky factor L. By the Woodbury identity it can
be that of the dual form, I + A A^T, in O(n^2 F), or that of the primal form, I + A^T A, in O(n F^2). See "Gaussian
Processes for Machine Learning", section 2.1.

Each column of r is a regression of its own with the same design matrix A. A row of zeros in both has no effect.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular

#: Keeps the gradient of a square root finite where rounding has made a variance zero or negative.
MIN_VARIANCE = 1e-300


@dataclass(frozen=True)
class RegressionPosterior:
    """p(z | r) for a batch of problems."""

    #: L: `[problems, size, size]`.
    cholesky: Tensor
    #: L^-1 r in the dual form, and L^-1 A^T r in the primal form: `[problems, size, columns]`.
    whitened: Tensor
    #: A in the dual form, and None in the primal form.
    design: Tensor | None
    #: log p(r) + n/2 log 2 pi: `[problems, columns]`.
    log_evidence: Tensor

    @cached_property
    def mean(self) -> Tensor:
        """`[problems, F, columns]`."""
        solution = solve_triangular(self.cholesky.mT, self.whitened, upper=True)
        return solution if self.design is None else self.design.mT @ solution

    def compute_stddev(self, rows: Tensor) -> Tensor:
        """The standard deviation of each entry of `rows @ z`, at half the cost of `multiply_by_root`."""
        if self.design is None:
            return self.multiply_by_root(rows).norm(dim=-1)
        # Solving from the right would save a transpose, but on two threads MKL takes six times as long for it.
        explained = solve_triangular(self.cholesky, (rows @ self.design.mT).mT, upper=False)
        variance = rows.norm(dim=-1).square() - explained.square().sum(-2)
        return variance.clamp(min=MIN_VARIANCE).sqrt()

    def multiply_by_root(self, rows: Tensor) -> Tensor:
        """`rows @ S`, where S S^T is the posterior covariance.

        In the primal form S = L^-T. In the dual form S = I - A^T L^-T (L + I)^-1 A, from Andrews's "A Square Root
        Formulation of the Kalman Covariance Equations", which never forms an F x F matrix.
        """
        if self.design is None:
            return solve_triangular(self.cholesky, rows.mT, upper=False).mT
        explained = solve_triangular(self.cholesky, self.design @ rows.mT, upper=False)
        gain = solve_triangular(add_identity(self.cholesky).mT, explained, upper=True)
        return rows.baddbmm(gain.mT, self.design, alpha=-1)


def solve_dual(design: Tensor, residual: Tensor) -> RegressionPosterior:
    """From A `[problems, rows, F]` and r `[problems, rows, columns]`, by the factor of I + A A^T."""
    cholesky, half_log_det = factorize(add_identity(design @ design.mT))
    whitened = solve_triangular(cholesky, residual, upper=False)
    log_evidence = -whitened.square().sum(-2) / 2 - half_log_det[..., None]
    return RegressionPosterior(cholesky, whitened, design, log_evidence)


def solve_primal(blocks: Iterable[tuple[Tensor, Tensor]]) -> RegressionPosterior:
    """From blocks of rows of A and r, by the factor of I + A^T A. Only one block is held at a time."""
    gram = projection = sum_of_squares = torch.zeros(())
    for design, residual in blocks:
        gram = design.mT @ design + gram
        projection = design.mT @ residual + projection
        sum_of_squares = residual.square().sum(-2) + sum_of_squares
    cholesky, half_log_det = factorize(add_identity(gram))
    whitened = solve_triangular(cholesky, projection, upper=False)
    log_evidence = (whitened.square().sum(-2) - sum_of_squares) / 2 - half_log_det[..., None]
    return RegressionPosterior(cholesky, whitened, None, log_evidence)


def solve(blocks: Iterable[tuple[Tensor, Tensor]], dual: bool) -> RegressionPosterior:
    """`solve_dual` of the only block, or `solve_primal` of all blocks."""
    if not dual:
        return solve_primal(blocks)
    ((design, residual),) = blocks
    return solve_dual(design, residual)


def factorize(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor, and half of the log determinant, which is NaN where the factorization fails."""
    cholesky, error_code = torch.linalg.cholesky_ex(matrices)
    half_log_det = cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return cholesky, half_log_det.where(error_code == 0, torch.nan)


def add_identity(matrices: Tensor) -> Tensor:
    return matrices + torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
