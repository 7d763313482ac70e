"""A linear predictor whose stationary features are kept as products, so that covariances need no tensor of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .predictor import LinearPredictor


class FeatureBlock(NamedTuple):
    """Features of some independent latent processes: `values` times `amplitudes`."""

    #: `[tasks or problems, points, processes or 1, size]`.
    values: Tensor
    #: `[problems, processes, size]`.
    amplitudes: Tensor
    #: Each problem's index into `values`, if problems share them.
    task_index: Tensor | None = None

    def mix(self, mixing: Tensor) -> Tensor:
        """As features of the outputs, `[problems, points, y_dim, processes * size]`."""
        values = self.values if self.task_index is None else self.values[self.task_index]
        return (values[:, :, None] * self.amplitudes[:, None, None]).mul(mixing[..., None]).flatten(3)

    def compute_covariance(self, other: FeatureBlock) -> Tensor:
        """Of each process between these points and `other`'s: `[problems, processes, points, other points]`."""
        left = self._group_values()
        right = other._group_values()
        variances = self._group_variances(len(left))
        weighted = left[:, None] * variances[..., None, :]
        shares_values = left.shape[1] == 1  # Then each group takes one large product.
        products = weighted.flatten(1, 3) @ right[:, 0].mT if shares_values else weighted @ right[:, None].mT
        return products.view(*self.amplitudes.shape[:2], left.shape[2], right.shape[2])

    def compute_variance(self) -> Tensor:
        """`[problems, processes, points]`."""
        squares = self._group_values().square()
        variances = self._group_variances(len(squares))
        totals = variances.transpose(1, 2) @ squares.mT
        return totals.transpose(1, 2).flatten(0, 1)

    def _group_values(self) -> Tensor:
        """`[groups, processes or 1, points, size]`. A group is a task if all have equally many problems, else one."""
        values = self.values.double()
        if self.task_index is not None:
            count = len(self.task_index) // len(values)
            regular_index = torch.arange(len(values), device=values.device).repeat_interleave(count)
            if not torch.equal(self.task_index, regular_index):
                values = values[self.task_index]
        return values.transpose(1, 2)

    def _group_variances(self, num_groups: int) -> Tensor:
        """`[groups, problems of a group, processes, size]`."""
        return self.amplitudes.double().square().unflatten(0, (num_groups, -1))


class FactorizedPredictor(NamedTuple):
    """f = `local` + sum over blocks and processes c of mixing[..., c] (block's features of c) z."""

    local: LinearPredictor
    #: `[problems, points, y_dim, processes]`.
    mixing: Tensor
    blocks: Sequence[FeatureBlock]

    def materialize(self) -> LinearPredictor:
        features = [self.local.features, *(block.mix(self.mixing) for block in self.blocks)]
        return replace(self.local, features=torch.cat(features, dim=-1))

    def compute_covariance(self, other: FactorizedPredictor) -> Tensor:
        """Of f between these entries and `other`'s: float64 `[problems, points * y_dim, other points * y_dim]`."""
        first, *rest = map(FeatureBlock.compute_covariance, self.blocks, other.blocks, strict=True)
        stationary = sum(rest, first)
        left = self.mixing.double().permute(0, 3, 1, 2)[..., None, None]
        right = other.mixing.double().permute(0, 3, 1, 2)[:, :, None, None]
        by_process = left * stationary[:, :, :, None, :, None] * right
        mixed = by_process[:, 0] if by_process.shape[1] == 1 else by_process.sum(1)
        left_features, right_features = (side.local.features.flatten(1, 2).double() for side in (self, other))
        return mixed.flatten(3).flatten(1, 2).baddbmm(left_features, right_features.mT)

    def compute_variance(self) -> Tensor:
        """Of each entry of f: float64 `[problems, points, y_dim]`."""
        first, *rest = (block.compute_variance() for block in self.blocks)
        stationary = (self.mixing.double().square() * sum(rest, first).mT[:, :, None]).sum(-1)
        return stationary + self.local.features.double().square().sum(-1)
