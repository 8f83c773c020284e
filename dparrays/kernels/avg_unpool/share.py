"""The share of an input that each cell of its window receives."""

from __future__ import annotations

import math
from typing import Any

from ...lang import Vec, join, maximum, minimum, splat, unrolled
from ...layout import Space
from ...problems import Unpool
from ..spread import Contribution

NOTHING_COUNTED = (Space(0, 0, 0), Space(0, 0, 0))


def _windows_are_whole(problem: Unpool, counted: tuple[Space, Space]) -> bool:
    axes = zip(problem.x.shape[2:], problem.windows, problem.padding, *counted, strict=True)
    return all(
        low <= -padding and (size - 1) * window.stride - padding + window.size <= high
        for size, window, padding, low, high in axes
    )


def sharer(problem: Unpool) -> Contribution:
    """Its sizes must have the problem's `padding` and `counted`."""
    windows, activation, divides = problem.windows, problem.activation, problem.counted is not None
    whole = problem.counted is None or _windows_are_whole(problem, problem.counted)
    volume = math.prod(window.size for window in windows)

    def cover(axis: int, source: int, lanes: int, s: Any) -> Vec:
        """How many cells of each lane's window count along one axis."""
        size, stride, _ = windows[axis]
        start = source * stride - s.padding[axis]
        steps = join([splat(float(lane * stride)) for lane in range(lanes)])
        low, high = (splat(limit[axis] - start, lanes) - steps for limit in s.counted)
        return minimum(high, size) - maximum(low, 0)

    @unrolled
    def share(value: Vec, source: tuple[int, int, int], along_row: bool, s: Any) -> Vec:
        if not whole:
            lanes = (1, 1, value.lanes if along_row else 1)
            d, h, w = (cover(axis, source[axis], lanes[axis], s) for axis in range(3))
            value = value / (d * h * w)
        elif divides:  # a step such as floor's would show the rounding of a reciprocal
            value = value * (1 / volume) if activation.is_identity else value / volume
        return activation.value(value)

    return share
