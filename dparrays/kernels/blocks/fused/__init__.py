"""Any formula over broadcast operands, with its reductions.

The axes of its loop nest are, in this order:

    the grid     whose positions are independent
    the row      what its long reductions run over
    inner        at most one more long axis, which each lane reduces by itself
    short axes   of a few elements, which are unrolled, so that the lanes run along a long one

A softmax of (n, c) has the grid n and the row c. Summed over j, the squared distances between points
x[i, 3] and y[j, 3] have the grid i, the row j and a short axis of 3. `scalars/formulas.py` defines formulas.

A result may be the very same view as an operand. A view of `POSITIONS` lies nowhere: each element is its own
offset, which gives a formula its coordinates. An input or result of type "real" converts pixels as an
epilogue does. Every reduction combines its values in a fixed order, so results repeat.

    nest, access, elements   the problem; loads and stores; the formula at one place
    pointwise, rows          the kernels without and with a row
    tiling                   how a row's passes are laid over a device
    stages                   long rows, in several launches
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ....dtypes import IMAGE_TYPES
from ....layout import Shape, Tensor, memory_order
from ....planning.plan import Plan, ceil_div
from ....scalars.formulas import copying, tables_of
from . import pointwise
from .nest import POSITIONS, RANK, Fused, access_of, form_of, merged, padded, unbroadcast
from .rows import launch_rows
from .stages import in_pieces, staged, without_rows
from .tiling import Tiling, passes_of

__all__ = ["POSITIONS", "RANK", "Fused", "padded", "plan_converting", "plan_fused", "unbroadcast"]

Packer = Callable[[Plan, Tensor, Shape], Tensor]  # gives a copy in another order

_POINTWISE = {"cpu": pointwise.plan_cpu, "gpu": pointwise.plan_gpu, "reference": pointwise.plan_reference}
_SMALL = 1 << 14  # elements: fewer are read as they lie
_SHORTEST_LINE, _MOST_UNROLLED = 5, 400  # elements that fill enough lanes; steps
_LEAST_REUSE = 8  # reads of each element that repay a copy in a better order
_WARP, _LONG_LINE = 32, 4096


def _with_short_last_axis(problem: Fused) -> Fused:
    """Coordinates and colours are unrolled, even if nothing is reduced over them."""
    axis, stop = problem.grid[-1], len(problem.shape) - problem.loops.short
    size = problem.shape[axis]
    if (
        not 1 < size < _SHORTEST_LINE
        or math.prod(problem.shape) < _SMALL
        or problem.steps * size > _MOST_UNROLLED
    ):
        return problem
    if not any(x.strides[axis] == 1 and size in x.strides for x in problem.stored):
        return problem
    order = [*range(axis), *range(axis + 1, stop), axis, *range(stop, len(problem.shape))]
    loops = problem.loops._replace(short=problem.loops.short + 1)
    return merged(problem.viewing((x.pick(order) for x in problem.tensors), loops=loops))


def _is_reused(problem: Fused, x: Tensor) -> bool:
    return _LEAST_REUSE * unbroadcast(x).size <= x.size > _SMALL and x not in problem.results


def _lanes_run_along(problem: Fused, lanes: int) -> bool:
    """Whether that is quicker than giving each lane a row of its own."""

    def time_of_a_vector(axis: int) -> float:
        """In loads: one for the loop, one for every eight steps, and those that each array takes."""
        streams = [x for x in problem.stored if x.strides[axis] and not _is_reused(problem, x)]
        accesses = (access_of(problem, x, axis, lanes) for x in streams)
        return 1 + len(problem.formula) / 8 + sum(1 if a.woven else a.pitch or lanes for a in accesses)

    along, across = problem.row[-1], problem.grid[-1]
    # Combining a row's lanes at its end counts as two more vectors.
    length, columns, combining = problem.shape[along], problem.shape[across], 2
    time_along = (ceil_div(length, lanes) + combining) * columns * time_of_a_vector(along)
    return time_along <= ceil_div(columns, lanes) * length * time_of_a_vector(across)


def _repacked(plan: Plan, problem: Fused, axis: int, packed: Packer) -> Fused:
    """An operand whose adjacent elements lie along another axis is read from a copy, where that pays."""
    tables = tables_of(problem.formula)

    def alike(x: Tensor) -> Tensor:
        if x.buffer == POSITIONS or x.strides[axis] in (0, 1) or x.shape[axis] == 1 or x.size <= _SMALL:
            return x
        own = unbroadcast(x)
        turns = 1 in x.strides and x.dtype in IMAGE_TYPES and not access_of(problem, x, axis, 2).woven
        if not (_is_reused(problem, x) or (turns and not any(problem.loops))):
            return x
        order = [a for a in (memory_order(own) if any(problem.loops) else range(len(x.shape))) if a != axis]
        copy = packed(plan, own, (*order, axis))
        return copy.view(x.shape, [s * bool(old) for s, old in zip(copy.strides, x.strides, strict=True)])

    operands = [x if i in tables else alike(x) for i, x in enumerate(problem.operands)]
    return problem if operands == problem.operands else merged(replace(problem, operands=operands))


def _has_ragged_lines(problem: Fused) -> bool:
    """Long ones without whole vectors. A GPU's items would load a line's own operands for each element."""
    of_a_line = sum(not x.strides[-1] for x in problem.stored)
    is_long = (
        not any(problem.loops) and problem.shape[-1] >= _LONG_LINE and problem.results[0].strides[-1] == 1
    )
    return is_long and of_a_line > 2 and problem.shape[-2] > 1 and pointwise.gpu_lanes(problem, -1) == 1


def plan_fused(plan: Plan, family: str, problem: Fused, packed: Packer | None = None) -> None:
    problem = merged(problem)
    if family == "cpu" or (family == "gpu" and problem.row):
        problem = _with_short_last_axis(problem)
    if not problem.row:
        problem = _repacked(plan, problem, problem.grid[-1], packed) if packed else problem
        if family == "gpu" and _has_ragged_lines(problem):
            lines = merged(replace(problem, loops=problem.loops._replace(row=1)))
            if (tiling := Tiling.of(plan, family, lines, along=True)).pieces == 1:
                launch_rows(plan, family, in_pieces(lines, 1), tiling)
                return
        _POINTWISE[family](plan, problem)
        return
    passes = passes_of(form_of(problem, problem.row[-1], 1))
    if not any(passes.folds):
        parts = list(without_rows(problem, passes))
    else:
        along = family != "reference" and _lanes_run_along(problem, plan.lanes if family == "cpu" else _WARP)
        if packed:
            problem = _repacked(plan, problem, (problem.row if along else problem.grid)[-1], packed)
        tiling = Tiling.of(plan, family, problem, along)
        first, *parts = staged(plan, problem, tiling) if tiling.pieces > 1 else [in_pieces(problem, 1)]
        launch_rows(plan, family, first, tiling)
    for part in parts:
        plan_fused(plan, family, part, packed)


def plan_converting(plan: Plan, x: Tensor, y: Tensor) -> None:
    """A copy along rows. Pixels and floats pass through reals, and other types stay exact."""
    formula = copying("real" if x.dtype in IMAGE_TYPES and y.dtype in IMAGE_TYPES else x.dtype)
    plan_fused(plan, "gpu" if plan.for_gpu else "cpu", Fused(formula, (), [x], [y]))
