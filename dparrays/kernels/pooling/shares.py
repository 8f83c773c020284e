"""Pooling as a stencil, with a division by a window's cells: of each sum, or when unpooling of each input."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ...lang import Vec, join, minimum, splat
from ...layout import Space
from ...problems import Pooling
from ..blocks.stencil import Stencil, summing

_MOST_HEADROOM = 40  # bits: no image has more cells


class _Context(NamedTuple):
    starts: Any  # of the cells that count, from the first window's start
    stops: Any
    activation: tuple[float, ...]


def as_stencil(problem: Pooling) -> Stencil:
    windows, activation, divides = problem.windows, problem.activation.function, problem.counted is not None
    volume, spacings = math.prod(w.size for w in windows), tuple(w.up_stride * w.down_stride for w in windows)
    starts, stops = problem.counted or ((), ())
    context = _Context(starts, stops, problem.activation.parameters)
    axes = zip(
        (problem.y if problem.gathers else problem.x).shape[2:],
        windows,
        spacings,
        *context[:2],
        strict=divides,
    )
    whole = all(start <= 0 and (n - 1) * spacing + w.size <= stop for n, w, spacing, start, stop in axes)
    # Inputs are added in a unit, a power of two, in which their sum cannot overflow.
    unit = 0.5 ** min((volume - 1).bit_length(), _MOST_HEADROOM) if problem.gathers and divides else 1.0

    def cells(axis: int, index: int, lanes: int, context: _Context) -> Vec:
        """How many of each lane's window count along an axis. Large terms cancel as integers."""
        steps, size = join([splat(float(lane * spacings[axis])) for lane in range(lanes)]), windows[axis].size
        start, stop = (limit[axis] - index * spacings[axis] for limit in (context.starts, context.stops))
        unclipped = minimum(splat(stop, lanes) - steps, float(size))
        return minimum(unclipped, minimum(splat(size - start, lanes) + steps, splat(stop - start)))

    def share(value: Vec, at: Space, along_row: bool, context: _Context) -> Vec:
        if not whole:
            d, h, w = (
                cells(axis, at[axis], value.lanes if along_row and axis == 2 else 1, context)
                for axis in range(3)
            )
            value = value / (d * unit * h * w)
        elif divides:  # a step such as floor's would show the rounding of a reciprocal
            value = value * (1 / (volume * unit)) if activation.is_identity else value / float(volume)
        return activation.value(value, context.activation)

    stencil = Stencil(problem.x, problem.y, windows, problem.padding, summing(windows, unit), context=context)
    return stencil._replace(after=share) if problem.gathers else stencil._replace(before=share)
