"""Average pooling and unpooling: sums, with a division by a window's cells of each sum or of each input."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ... import language as lang
from ...language import Vec
from ...layout import Tensor
from ...planning.plan import Plan
from ...planning.selector import Implementation
from ...problems import Pooling, UnpoolingBackward, Windows
from ...scalars.activations import ActivationFunction
from ..blocks.loops import Values
from ..blocks.stencil import Combiner, Place, Stencil, summing
from ..blocks.terms import Results, Terms, plan_sums, plan_terms
from .choice import PIXELS, Geometry, Planner, implementations
from .reference import plan_average

_MOST_HEADROOM = 40  # bits: no image has more cells


class _Context(NamedTuple):
    starts: Any  # of the cells that count, from the first window's start
    stops: Any
    activation: tuple[float, ...]


@functools.lru_cache(256)
def _combiner(
    windows: Windows, activation: ActivationFunction, gathers: bool, divides: bool, whole: bool
) -> Combiner:
    """If windows are `whole`, all their cells count."""
    volume, spacings = math.prod(w.size for w in windows), tuple(w.up_stride * w.down_stride for w in windows)
    # Inputs are added in a unit, a power of two, in which their sum cannot overflow.
    unit = 0.5 ** min((volume - 1).bit_length(), _MOST_HEADROOM) if gathers and divides else 1.0

    def cells(axis: int, at: Place, context: _Context) -> Vec:
        """How many of each lane's window count along an axis. Large terms cancel as integers."""
        steps, size = at.steps(spacings[axis]) if axis == 2 else 0.0, windows[axis].size
        start, stop = (limit[axis] - at[axis] * spacings[axis] for limit in (context.starts, context.stops))
        unclipped = lang.minimum(lang.splat(stop) - steps, float(size))
        return lang.minimum(
            unclipped, lang.minimum(lang.splat(size - start) + steps, lang.splat(stop - start))
        )

    def share(value: Vec, at: Place, context: _Context) -> Vec:
        if not whole:
            value = value / (cells(0, at, context) * unit * cells(1, at, context) * cells(2, at, context))
        elif divides:  # a step such as floor's would show the rounding of a reciprocal
            value = value * (1 / (volume * unit)) if activation.is_identity else value / float(volume)
        return activation.value(value, context.activation)

    def grow(state: Values, values: Values, _weight: None) -> Vec:
        return state[0] + values[0] if unit == 1 else lang.fma(values[0], unit, state[0])

    plain = summing(windows, grow)
    if gathers:
        return plain._replace(result=lambda state, *rest: share(plain.result(state, *rest), *rest))
    return plain._replace(prepare=lambda values, *rest: (share(values[0], *rest),))


def _plan_stencil(planner: Planner, problem: Pooling, plan: Plan) -> None:
    windows, divides, (starts, stops) = problem.windows, bool(problem.counted), problem.counted or ((), ())
    counts = (problem.y if problem.gathers else problem.x).shape[2:]
    ends = [(n - 1) * w.up_stride * w.down_stride + w.size for n, w in zip(counts, windows, strict=True)]
    whole = all(start <= 0 and end <= stop for start, end, stop in zip(starts, ends, stops, strict=divides))
    combiner = _combiner(windows, problem.activation.function, problem.gathers, divides, whole)
    context = _Context(starts, stops, problem.activation.parameters)
    planner(Stencil((problem.x,), problem.y, windows, problem.padding, combiner, context), plan)


def _plan_whole(family: str, problem: Pooling, plan: Plan) -> None:
    limits = zip(problem.windows, *problem.counted, strict=True) if problem.counted else ()
    cells = float(math.prod(min(stop, window.size) - max(start, 0) for window, start, stop in limits))

    def repeat(t: Terms) -> Results:
        return [(problem.y, t.activated(t.read(problem.x) / t.number(cells)))]

    if problem.gathers:
        plan_sums(plan, family, problem.x, problem.y, cells)
    else:
        plan_terms(plan, family, problem.y, PIXELS, repeat, problem.activation)


def _plan_unpooling_backward(pooling: Implementation, problem: UnpoolingBackward, plan: Plan) -> None:
    """Pools the gradient, and multiplies that by the activation's slope at each share."""
    gathering, x = problem.gathering, problem.x
    pooling.plan(gathering, plan)
    if problem.activation.is_identity or not x.size:
        return

    def counted(axis: int) -> Tensor:
        """Each window's cells that count, along this axis."""
        window, cells = gathering.windows[axis], np.ones(1)
        if limits := gathering.counted:
            first = np.arange(x.shape[2 + axis]) * window.down_stride
            cells = np.minimum(first + window.size, limits[1][axis]) - np.maximum(first, limits[0][axis])
        return plan.table(cells.reshape(1, 1, *(-1 if a == axis else 1 for a in range(3))), plan.real)

    def times_slope(t: Terms) -> Results:
        d, h, w = (t.read(counted(axis)) for axis in range(3))
        return [(gathering.y, t.read(gathering.y) * t.activated(t.read(x) / (d * h * w), slope=0))]

    plan_terms(plan, "reference", x, (), times_slope, problem.activation)


def _for_unpooling_backward(pooling: Implementation) -> Implementation:
    plan = functools.partial(_plan_unpooling_backward, pooling)
    return pooling._replace(
        plan=plan, refuse=lambda problem, device: pooling.refuse(problem.gathering, device)
    )


IMPLEMENTATIONS = implementations(Geometry.of, _plan_whole, _plan_stencil, plan_average)
UNPOOLING_BACKWARD_IMPLEMENTATIONS = list(map(_for_unpooling_backward, IMPLEMENTATIONS))
