"""The ways in which a transform can serve one axis of a window.

Every convolution is a sum of plain ones, whose taps are as far apart as their outputs:

- Dilation d takes every d-th position, so d tiles interleave.
- A stride deals the taps out to pieces that each read every stride-th input. So does a long window.
- The phases of a transposed convolution share their transformed inputs, and differ in their weights.

A piece that has fewer taps than the transform is filled with zeros. That makes the weight of the point
zero or infinity vanish, and its product is then left out.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .... import language as lang
from ....layout import Space, dense_strides
from ....planning.deferral import lesser
from ....planning.plan import ceil_div
from ....problems import Window
from ...blocks.gemm.cpu.packing import Term
from ...blocks.windows import phase_taps
from .transforms import POINTS, Transform, weight_matrix

_LONGEST_WINDOW = 256
DIRECT = Transform(1, 1)


class Weight(NamedTuple):
    """A transformed weight that is not zero."""

    phase: int
    point: int
    piece: int
    terms: tuple[Term, ...]  # of the window's taps


class AxisPlan:
    def __init__(self, window: Window, padding: int, transform: Transform) -> None:
        taps = [{shift: tap for tap, shift in phase} for phase in phase_taps(window, padding)]
        spacing = window.dilation // math.gcd(window.dilation, window.up_stride * window.down_stride)
        self.transform, self.phases = transform, len(taps)
        self.spacing = spacing if transform.outputs > 1 else 1  # between the positions of a tile
        self.gap = self.spacing * window.down_stride  # between its inputs
        self.unit = transform.outputs * self.spacing  # the positions that `spacing` interleaved tiles cover
        left, pieces = set().union(*taps), list[range]()  # of shifts
        while left:
            pieces.append(range(min(left), min(left) + transform.taps * self.gap, self.gap))
            left -= set(pieces[-1])
        self.starts, self.shifts = [piece.start for piece in pieces], tuple(sorted(itertools.chain(*pieces)))
        self.weights: list[Weight] = []
        for (phase, own), (point, row), (piece, shifts) in itertools.product(
            enumerate(taps), enumerate(weight_matrix(transform).tolist()), enumerate(pieces)
        ):
            if terms := tuple(Term(own[at], g) for at, g in zip(shifts, row, strict=True) if g and at in own):
                self.weights.append(Weight(phase, point, piece, terms))

    def tiles(self, positions: int) -> int:
        whole, rest = divmod(positions, self.unit)
        return whole * self.spacing + lesser(rest, self.spacing)


AxisPlans = tuple[AxisPlan, ...]


def count_tiles(axes: AxisPlans, size: Sequence[int]) -> int:
    """Among (n, d, h, w) positions."""
    return size[0] * math.prod(map(AxisPlan.tiles, axes, size[1:]))


@functools.lru_cache(64)
def axis_plans(window: Window, padding: int) -> list[AxisPlan]:
    """By their count of points, with the direct one first."""
    stride = window.up_stride * window.down_stride
    longest = ceil_div(window.size, stride // math.gcd(window.dilation, stride))  # of a piece
    # Otherwise the windows leave single cells uncovered near both ends, which a transform would mix in.
    evenly = max(window.down_stride, window.dilation) % min(window.down_stride, window.dilation) == 0
    transforms = [DIRECT]
    if window.down_stride < window.size <= _LONGEST_WINDOW and evenly:
        transforms += [Transform(n + 1 - r, r) for n in POINTS for r in range(2, min(longest + 1, n))]
    return [AxisPlan(window, padding, transform) for transform in transforms]


def shortlist(window: Window, padding: int, positions: int) -> dict[int, AxisPlan]:
    """For each count of points, the plan with the least work."""
    return {
        points: min(
            plans, key=lambda plan: plan.tiles(positions) * (len(plan.weights) + len(plan.starts) + 1)
        )
        for points, plans in itertools.groupby(
            axis_plans(window, padding), lambda plan: plan.transform.points
        )
    }


@functools.lru_cache(64)
def whole_weights(axes: AxisPlans, window: Space) -> list[Weight]:
    """Those of all axes together, in order. Phases, points, pieces and taps are numbered in C order."""
    counts = [(axis.phases, axis.transform.points, len(axis.starts)) for axis in axes]
    *numbering, tap_strides = map(dense_strides, (*zip(*counts, strict=True), window))

    def joined(terms: Sequence[Term]) -> Term:
        taps, coefficients = zip(*terms, strict=True)
        return Term(lang.offset(taps, tap_strides), math.prod(coefficients))

    found = []
    for weights in itertools.product(*(axis.weights for axis in axes)):
        *places, terms = zip(*weights, strict=True)
        phase, point, piece = map(lang.offset, places, numbering)
        found.append(Weight(phase, point, piece, tuple(map(joined, itertools.product(*terms)))))
    return sorted(found)
