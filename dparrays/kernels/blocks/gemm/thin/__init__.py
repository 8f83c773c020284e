"""Thin products: a few rows times a matrix, which is read once where it lies. So memory sets their speed.

    for each piece of k:
        partials[piece, batch, row, column] = sum over its k of few[batch, row, k] * matrix[batch, column, k]
    y = epilogue(bias + sum of the partials)    # one more thin product, with a row of ones

Lanes run along whichever axis of the matrix is adjacent: along k they make dot products, and along the
columns axpys. Most products are one piece, and go straight to y. Several keep a long sum from drifting, or
fill a device that the columns alone would not. A matrix times a few columns is this product transposed.

An int8 matrix comes with `scales`, one for each block of its adjacent axis, and is widened in registers.
"""

from __future__ import annotations

import numpy as np

from .....layout import Tensor, merge_axes
from .....planning.plan import Plan
from ...copy import packed_result, plan_copy
from ...epilogue import Target
from . import cpu, gpu


def plan_thin(
    plan: Plan, family: str, few: Tensor, matrix: Tensor, target: Target, scales: Tensor | None = None
) -> None:
    if matrix.strides[2] == 1 != few.strides[2] and few.shape[2] > 1:  # dots load vectors of both
        with plan.packing(few, few.size, few.dtype) as memory:
            plan_copy(plan, few, few := memory.reshaped(few.shape))
    if partials := (gpu if family == "gpu" else cpu).plan_pieces(plan, few, matrix, target, scales):
        plan_sum(plan, family, partials, target)


def plan_sum(plan: Plan, family: str, partials: Tensor, target: Target) -> None:
    """Adds up (piece, batch, row, column) in a fixed order. Only a batch of one may have an epilogue."""
    pieces, batch, rows, columns = partials.shape
    if batch > 1 and len(merge_axes(partials.pick([1, 2]), target.y.pick([0, 1]))[0].shape) > 1:
        with packed_result(plan, target.y) as y:
            plan_sum(plan, family, partials, Target(y))
        return

    def by_row(t: Tensor) -> Tensor:
        return t.view((batch * rows, 1, columns), (t.strides[1 if rows > 1 else 0], 0, t.strides[2]))

    ones = plan.table(np.ones(pieces), plan.real).view((batch * rows, 1, pieces), (0, 0, 1))
    row, _, column = by_row(partials.pick([1, 2, 3])).strides
    matrix = partials.view((batch * rows, columns, pieces), (row, column, partials.strides[0]))
    plan_thin(plan, family, ones, matrix, target.viewed(by_row))
