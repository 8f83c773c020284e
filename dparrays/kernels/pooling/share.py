"""Division by the number of cells in a window: of each input when unpooling, of each sum when pooling."""

from __future__ import annotations

import math
from typing import Any

from ...lang import Vec, join, maximum, minimum, splat, unrolled
from ...problems import Pooling
from ..blocks.stencil import NOTHING_COUNTED, Adjustment, Spread, unchanged


def _sharer(problem: Pooling) -> Adjustment:
    windows, activation, divides = problem.windows, problem.activation, problem.counted is not None
    volume, spacings = math.prod(w.size for w in windows), tuple(w.up_stride * w.down_stride for w in windows)
    pooled = problem.y if problem.gathers else problem.x
    axes = zip(pooled.shape[2:], windows, spacings, *problem.counted or NOTHING_COUNTED, strict=True)
    whole = not divides or all(
        low <= 0 and (n - 1) * spacing + w.size <= high for n, w, spacing, low, high in axes
    )

    def cover(axis: int, index: int, lanes: int, s: Any) -> Vec:
        """How many cells of each lane's window count along one axis."""
        steps = join([splat(float(lane * spacings[axis])) for lane in range(lanes)])
        low, high = (splat(limit[axis] - index * spacings[axis], lanes) - steps for limit in s.counted)
        return minimum(high, windows[axis].size) - maximum(low, 0)

    @unrolled
    def share(value: Vec, index: tuple[int, int, int], along_row: bool, s: Any) -> Vec:
        if not whole:
            lanes = (1, 1, value.lanes if along_row else 1)
            d, h, w = (cover(axis, index[axis], lanes[axis], s) for axis in range(3))
            value = value / (d * h * w)
        elif divides:  # a step such as floor's would show the rounding of a reciprocal
            value = value * (1 / volume) if activation.is_identity else value / volume
        return activation.function.value(value, activation.parameters)

    return share


def as_spread(problem: Pooling) -> Spread:
    before, after = (unchanged, _sharer(problem)) if problem.gathers else (_sharer(problem), unchanged)
    counted = problem.counted or NOTHING_COUNTED
    return Spread(problem.x, problem.y, problem.windows, problem.padding, before, after, counted=counted)
