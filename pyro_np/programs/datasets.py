"""A user's data sets, checked and put in the form that the program takes."""

import torch
from torch import Tensor

from ..batch import Array, Points, as_batch, as_points, as_tensor
from .designs import FixedDesign
from .program import Program


def read_datasets(program: Program, x: Array | None, y: Array, mask: Array | None = None) -> tuple[list[Points], bool]:
    """Each task's points in the program's order, with a task axis of one, and whether one task was given without it.

    A point whose y is missing stays, masked, if the likelihood factorizes over points, since its x may matter to the
    others. Otherwise it is left out. With a fixed design, x may be None.
    """
    y = as_tensor("y", y).detach().cpu()
    if x is None:
        if not isinstance(program.design, FixedDesign):
            raise ValueError("x is None; expected the points' inputs, since the tasks have no fixed design")
        x = program.design.x if y.dim() < 3 else program.design.x.expand(len(y), -1, -1)
    x = as_tensor("x", x).detach().cpu()
    batch, one_task = as_batch(x, y, context_mask=mask)
    for name, actual, expected in ("x", batch.x_dim, program.design.x_dim), ("y", batch.y_dim, program.simulator.y_dim):
        if actual != expected:
            raise ValueError(f"{name} has {actual} features; expected [points, {expected}] for {program.name}")
    x = as_points("x", x, one_task)
    y = as_points("y", y, one_task)
    is_present = batch.context_mask
    if program.structure.terms_per_point and mask is None:
        is_present = x.isfinite().all(-1)
    elif isinstance(program.design, FixedDesign) and x.shape[1] == len(program.design.x):
        return [_arrange_task(program, *task) for task in zip(x, y, is_present, strict=True)], one_task
    tasks = zip(x, y, is_present, strict=True)
    return [_arrange_task(program, x[rows], y[rows], rows[rows]) for x, y, rows in tasks], one_task


def _arrange_task(program: Program, x: Tensor, y: Tensor, is_present: Tensor) -> Points:
    if not is_present.any():  # The program needs a point to run at. Nothing is observed there.
        x = program.get_trial_x(0)[None]
        return Points(x, x.new_zeros(*x.shape[:2], y.shape[1]), torch.zeros(x.shape[:2], dtype=torch.bool))
    points, _ = program.arrange(Points(x[None], y[None], is_present[None]))
    if not points.mask.all() and not (program.is_on_design(points) and program.structure.terms_per_point):
        points = points.packed()
    return points._replace(mask=points.mask & ~points.y.isnan().all(-1))
