"""Pooling as a stencil, with a division by a window's cells: of each sum, or when unpooling of each input."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Vec
from ...problems import Pooling, Windows
from ...scalars.activations import ActivationFunction
from ..blocks.loops import Values
from ..blocks.stencil import Combiner, Place, Stencil, summing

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


def as_stencil(problem: Pooling) -> Stencil:
    windows, divides, (starts, stops) = problem.windows, bool(problem.counted), problem.counted or ((), ())
    counts = (problem.y if problem.gathers else problem.x).shape[2:]
    ends = [(n - 1) * w.up_stride * w.down_stride + w.size for n, w in zip(counts, windows, strict=True)]
    whole = all(start <= 0 and end <= stop for start, end, stop in zip(starts, ends, stops, strict=divides))
    combiner = _combiner(windows, problem.activation.function, problem.gathers, divides, whole)
    context = _Context(starts, stops, problem.activation.parameters)
    return Stencil((problem.x,), problem.y, windows, problem.padding, combiner, context)
