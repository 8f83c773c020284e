"""Max pooling as stencils, or as formulas if one window covers the image.

    y         the largest of each window
    winners   where it lies, as a real: the best pair of a value and a key
    dx        for each cell, the sum of the gradients of the windows that it wins

An output takes one comparison for each tap, and x is read once. The backward pass finds the winners again,
unless the forward pass has kept the lowest byte of each one's number.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ... import language as lang
from ...language import Vec
from ...language.typed import cast
from ...layout import Space, Tensor, memory_order
from ...planning.plan import Plan
from ...problems import Backward, MaxPooling, Windows
from ..blocks.copy import image_order, plan_copy
from ..blocks.loops import Values
from ..blocks.stencil import Combiner, Place, Stencil, summing
from ..blocks.terms import Results, Terms, plan_terms
from .choice import PIXELS, Geometry, Planner, implementations, numbering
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


_LOSER = -math.inf, math.inf
_LARGEST = Combiner(
    border=(-math.inf,),
    start=lambda *_: (lang.splat(-math.inf),),
    include=lambda state, values, _: (lang.larger(state[0], values[0]),),
)
_WINNER = Combiner(
    border=_LOSER,
    start=lambda *_: tuple(map(lang.splat, _LOSER)),
    include=lambda state, values, _: _better(state, values),
    result=lambda state, *_: _cell_of(state),
    prepare=lambda values, at, size: _contender(values[0], _cell(at, size)),
)


def fits_bytes(x: Tensor, y: Tensor, windows: Windows) -> bool:
    """Whether winners can be kept so. One window over the whole image finds its own quickly."""
    depth, height, width = x.shape[2:]
    cells = (depth * (height + 255) if depth > 1 else height) * (width + 255)  # at most, by `numbering`
    return math.prod(w.reach for w in windows) <= 256 and cells <= _MOST_CELLS and math.prod(y.shape[2:]) > 1


def _lowest_byte(cell: Vec) -> Vec:
    return cast(cast(cell, "int32") & 255, "real")


@functools.cache
def _with_winner(as_byte: bool) -> Combiner:
    return _WINNER._replace(
        result=lambda state, *_: lang.where(state[1] < 0.0, math.nan, state[0]),
        second=lambda state, *_: _lowest_byte(_cell_of(state)) if as_byte else _cell_of(state),
    )


def _plan_forward(planner: Planner, problem: MaxPooling, plan: Plan) -> None:
    x, y, indices, windows = problem.x, problem.y, problem.indices, problem.windows
    if not indices:
        planner(Stencil((x,), y, windows, problem.padding, _LARGEST), plan)
        return
    as_bytes, size = indices.dtype == "uint8", numbering(x, windows, indices)
    winners = indices if as_bytes else plan.scratch(y.shape, order=memory_order(y))
    planner(Stencil((x,), y, windows, problem.padding, _with_winner(as_bytes), size, residual=winners), plan)
    if not as_bytes:
        plan_copy(plan, winners, indices)


def _add_if_won(state: Values, values: Values, _weight: None) -> Vec:
    """A state ends with its own cell, and an input is a gradient and its window's winner."""
    return lang.where(values[1] == state[-1], state[0] + values[0], state[0])  # type: ignore[no-any-return]


@functools.cache
def _collector(plain: Combiner, as_byte: bool) -> Combiner:
    def start(zeros: Vec, at: Place, size: Any) -> Values:
        return *plain.start(zeros, at, size), _lowest_byte(_cell(at, size)) if as_byte else _cell(at, size)

    return plain._replace(border=(0.0, 0.0), start=start)


def _plan_backward(planner: Planner, problem: Backward[MaxPooling], plan: Plan) -> None:
    grad, dx, windows, padding, _ = _backward_geometry(problem)
    call = problem.forward
    size, combiner = numbering(dx, call.windows, call.indices), summing(windows, _add_if_won)
    if not (winners := call.indices):
        winners = plan.scratch(grad.shape, order=image_order(call.x))
        planner(Stencil((call.x,), winners, call.windows, call.padding, _WINNER, size), plan)
    planner(
        Stencil((grad, winners), dx, windows, padding, _collector(combiner, bool(call.indices)), size), plan
    )


def _plan_whole(family: str, problem: MaxPooling | Backward[MaxPooling], plan: Plan) -> None:
    call = problem.forward if isinstance(problem, Backward) else problem

    def define(t: Terms) -> Results:
        top = t.reduce("maximum", x := t.read(call.x))
        if call is problem and not call.indices:
            return [(call.y, top)]
        pixels = call.x.shape[2:]
        cell = t.read(plan.table(np.arange(math.prod(pixels)).reshape(1, 1, *pixels), plan.real))
        key = t("select", t("isnan", x), t("sub", -1.0, cell), t("select", t("eq", x, top), cell, math.inf))
        best = t.reduce("minimum", key)
        winner = t("select", t("lt", best, 0.0), t("sub", -1.0, best), best)
        if isinstance(problem, Backward):
            return [(problem.x_grad, t("select", t("eq", cell, winner), t.read(call.y), 0.0))]
        return [(call.y, top), (call.indices, winner)]

    plan_terms(plan, family, call.x, PIXELS, define)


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
    _backward_geometry, _plan_whole, _plan_backward, plan_maximum_backward, lambda p: _refuse_large(p.x_grad)
)
