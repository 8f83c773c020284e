"""Max pooling as stencils, or as row programs if one window covers the image.

    y         the largest of each window
    winners   where it lies, as a real: the best pair of a value and a key
    dx        for each cell, the sum of the gradients of the windows that it wins

An output takes one comparison for each tap. x is read once for y, and once more for the winners.
The backward pass finds the winners again, which moves fewer bytes than reading int64 indices would.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ... import language as lang
from ...language import Vec
from ...layout import Space, Tensor
from ...planning.plan import Plan
from ...problems import Backward, MaxPooling
from ..blocks.copy import image_order, plan_copy
from ..blocks.reduce import Reduction, Values
from ..blocks.reduce.axes import plan_extremes, plan_reduction
from ..blocks.reduce.row import Row
from ..blocks.reduce.rows import plan_rows
from ..blocks.stencil import Combiner, Place, Stencil, summing
from .choice import PIXELS, Geometry, Planner, implementations
from .reference import plan_maximum, plan_maximum_backward

_MOST_CELLS = (1 << 24) - 16  # of a channel, for float32 to number them


def _contender(value: Vec, cell: Vec) -> Values:
    """Of equal values the lower key wins: the first cell, or the last NaN."""
    is_nan = value != value
    return lang.where(is_nan, math.inf, value), lang.where(is_nan, -1.0 - cell, cell)


def _better(best: Values, other: Values) -> Values:
    """Neither field waits for a comparison of the other."""
    key = lang.where(other[0] == best[0], lang.minimum(best[1], other[1]), best[1])
    return lang.maximum(best[0], other[0]), lang.where(other[0] > best[0], other[1], key)


def _cell_of(best: Values) -> Vec:
    """Minus one for a window that only has padding."""
    cell: Vec = lang.where(best[1] < 0.0, -1.0 - best[1], lang.where(best[1] == math.inf, -1.0, best[1]))
    return cell


def _cell(at: Place, size: Space) -> Vec:
    """The mask only makes the conversion cheap. A vector starts less than its lanes before a row."""
    first = ((at.d * size.h + at.h) * size.w + at.w + at.lanes) & (2**31 - 1)
    return lang.splat(first) + (at.steps() - at.lanes)


_CONTEST = Reduction((-math.inf, math.inf), _better, _better)
_LARGEST = Combiner(
    border=(-math.inf,),
    start=lambda *_: (lang.splat(-math.inf),),
    include=lambda state, values, _: (lang.larger(state[0], values[0]),),
)
_WINNER = Combiner(
    border=_CONTEST.identity,
    start=lambda *_: tuple(map(lang.splat, _CONTEST.identity)),
    include=lambda state, values, _: _better(state, values),
    result=lambda state, *_: _cell_of(state),
    prepare=lambda values, at, size: _contender(values[0], _cell(at, size)),
)


def _plan_winners(planner: Planner, problem: MaxPooling, plan: Plan) -> Tensor:
    x, winners = problem.x, plan.scratch(problem.y.shape, order=image_order(problem.x))
    planner(Stencil((x,), winners, problem.windows, problem.padding, _WINNER, Space(*x.shape[2:])), plan)
    return winners


def _plan_forward(planner: Planner, problem: MaxPooling, plan: Plan) -> None:
    planner(Stencil((problem.x,), problem.y, problem.windows, problem.padding, _LARGEST), plan)
    if problem.indices:
        plan_copy(plan, _plan_winners(planner, problem, plan), problem.indices)


def _add_if_won(state: Values, values: Values, _weight: None) -> Vec:
    """A state ends with its own cell, and an input is a gradient and its window's winner."""
    return lang.where(values[1] == state[-1], state[0] + values[0], state[0])  # type: ignore[no-any-return]


@functools.cache
def _collector(plain: Combiner) -> Combiner:
    return plain._replace(
        border=(0.0, 0.0), start=lambda zeros, at, size: (*plain.start(zeros, at, size), _cell(at, size))
    )


def _plan_backward(planner: Planner, problem: Backward[MaxPooling], plan: Plan) -> None:
    grad, dx, windows, padding, _ = _backward_geometry(problem)
    inputs = grad, _plan_winners(planner, problem.forward, plan)
    combiner = _collector(summing(windows, _add_if_won))
    planner(Stencil(inputs, dx, windows, padding, combiner, Space(*dx.shape[2:])), plan)


def _cells(plan: Plan, x: Tensor) -> Tensor:
    return plan.table(np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:]), plan.real)


def _plan_whole(family: str, problem: MaxPooling, plan: Plan) -> None:
    plan_extremes(plan, family, problem.x, problem.y, "max")
    if problem.indices:
        winners, inputs = plan.scratch(problem.y.shape), {"x": problem.x, "cell": _cells(plan, problem.x)}
        steps = lambda e, _: _contender(e.x, e.cell), lambda best, _: {"y": _cell_of(best)}
        plan_reduction(plan, family, _CONTEST, *steps, inputs, {"y": winners})
        plan_copy(plan, winners, problem.indices)


def _spread(row: Row, _scalars: Any) -> None:
    winner = _cell_of(row.reduce(_CONTEST, lambda e: _contender(e.x, e.cell)))
    row.write(lambda e: {"x_grad": lang.where(e.cell == winner, e.grad, 0.0)})


def _plan_whole_backward(family: str, problem: Backward[MaxPooling], plan: Plan) -> None:
    x = problem.forward.x
    inputs = {"x": x, "cell": _cells(plan, x), "grad": problem.forward.y}
    plan_rows(plan, family, _spread, PIXELS, inputs, {"x_grad": problem.x_grad}, reductions=1)


def _refuse_large(x: Tensor) -> str | None:
    is_large = math.prod(x.shape[2:]) > _MOST_CELLS
    return f"it numbers at most {_MOST_CELLS} cells of a channel" if is_large else None


def _backward_geometry(problem: Backward[MaxPooling]) -> Geometry:
    assert problem.x_grad
    return Geometry.of(problem.forward).adjoint()._replace(y=problem.x_grad)


IMPLEMENTATIONS = implementations(
    Geometry.of, _plan_whole, _plan_forward, plan_maximum, lambda p: p.indices and _refuse_large(p.x)
)
BACKWARD_IMPLEMENTATIONS = implementations(
    _backward_geometry,
    _plan_whole_backward,
    _plan_backward,
    plan_maximum_backward,
    lambda p: _refuse_large(p.x_grad),
)
