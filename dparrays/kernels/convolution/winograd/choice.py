"""Chooses a Winograd transform for each axis, by counting cycles.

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
from collections.abc import Iterator
from typing import NamedTuple

from ....layout import Space
from ....plan import DeviceInfo, ceil_div, round_up
from ....problems import Convolution, Window, Windows
from ...blocks.gemm.cpu.kernel import choose_microkernel
from ...blocks.gemm.cpu.packing import Term
from ...blocks.windows import phase_taps
from ..phases import Phases, common_lead
from .transforms import POINTS, Transform, error_growth, weight_matrix

_MOST_ERROR_GROWTH = 12.0
_MOST_POINTS = 160
_LONGEST_WINDOW = 256  # along an axis
_MOST_SCRATCH = 8 << 20  # bytes for each core, of the smallest spatial tile

# In units of one vector multiply-add of the GEMM.
_TRANSFORM_COST = 3.0  # for each point of a tile and each axis
_MOVE_COST = 3.0  # for each point of a tile, to store it and load it again
_WEIGHT_COST = 8.0  # to fetch a vector of weights from beyond a core's cache
_LAUNCH_COST = 20_000  # a gain below the time of a launch is not worth compiling for
_LEAST_GAIN = 1.1
TILES_FOR_A_FETCH = 48  # that share each fetch of such weights


class AxisPlan(NamedTuple):
    transform: Transform
    spacing: int  # between the positions of a tile
    gap: int  # between its inputs
    starts: tuple[int, ...]  # the shift of each piece's first tap
    weights: tuple[tuple[tuple[tuple[Term, ...], ...], ...], ...]  # by phase, point and piece
    products: int  # weights that are not zero

    @property
    def unit(self) -> int:
        """The positions that `spacing` interleaved tiles cover."""
        return self.transform.outputs * self.spacing

    @property
    def shifts(self) -> tuple[int, ...]:
        return tuple(
            sorted(start + k * self.gap for start in self.starts for k in range(self.transform.taps))
        )

    def tiles(self, positions: int) -> int:
        whole, rest = divmod(positions, self.unit)
        return whole * self.spacing + min(rest, self.spacing)


def _axis_plan(window: Window, padding: int, transform: Transform) -> AxisPlan:
    taps = [{shift: tap for tap, shift in phase} for phase in phase_taps(window, padding)]
    left, starts = set().union(*taps), []
    spacing = window.dilation // math.gcd(window.dilation, window.up_stride * window.down_stride)
    spacing = spacing if transform.outputs > 1 else 1
    gap, matrix = spacing * window.down_stride, weight_matrix(transform)
    while left:
        starts.append(min(left))
        left -= {starts[-1] + k * gap for k in range(transform.taps)}
    weights = tuple(
        tuple(
            tuple(
                tuple(Term(phase[at], g) for k, g in enumerate(row) if g and (at := start + k * gap) in phase)
                for start in starts
            )
            for row in matrix.tolist()
        )
        for phase in taps
    )
    products = sum(bool(terms) for phase in weights for point in phase for terms in point)
    return AxisPlan(transform, spacing, gap, tuple(starts), weights, products)


@functools.lru_cache(64)
def _axis_plans(window: Window, padding: int) -> list[AxisPlan]:
    """The direct one first."""
    longest = ceil_div(
        window.size,
        window.up_stride
        * window.down_stride
        // math.gcd(window.dilation, window.up_stride * window.down_stride),
    )
    transforms = [Transform(1, 1)]
    if window.down_stride < window.size <= _LONGEST_WINDOW:
        transforms += [
            Transform(points + 1 - r, r) for points in POINTS for r in range(2, min(longest + 1, points))
        ]
    return [_axis_plan(window, padding, transform) for transform in transforms]


def _shortlist(window: Window, padding: int, positions: int) -> Iterator[AxisPlan]:
    """For each count of points, the plan with the least work."""
    for _, plans in itertools.groupby(_axis_plans(window, padding), lambda plan: plan.transform.points):
        yield min(plans, key=lambda plan: plan.tiles(positions) * (plan.products + len(plan.starts) + 1))


class _Shape(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    lanes: int
    device: DeviceInfo


def _cost(axes: tuple[AxisPlan, ...], positions: Space, s: _Shape) -> float:
    points = math.prod(axis.transform.points for axis in axes)
    pieces, phases = (
        math.prod(len(axis.starts) for axis in axes),
        math.prod(len(axis.weights) for axis in axes),
    )
    tiles = s.batch * math.prod(map(AxisPlan.tiles, axes, positions))
    columns = round_up(s.outputs, choose_microkernel(s.device, s.lanes, s.outputs).nr) // s.lanes
    weights = math.prod(axis.products for axis in axes) * s.inputs * columns
    moved = points * (pieces * ceil_div(s.inputs, s.lanes) + phases * columns) if points > 1 else 0
    smallest = math.prod(axis.spacing for axis in axes) * moved * s.device.vector_bytes
    growth = math.prod(error_growth(axis.transform) for axis in axes)
    if growth > _MOST_ERROR_GROWTH or points > _MOST_POINTS or smallest > _MOST_SCRATCH:
        return math.inf
    transformed = sum(axis.transform.points > 1 for axis in axes)
    is_cached = weights * s.device.vector_bytes <= s.device.cache_bytes // 2
    fetches = 1 if is_cached else max(tiles / TILES_FOR_A_FETCH / (1 if points > 1 else 4), 1)
    return weights * (round_up(tiles, 2) + fetches * _WEIGHT_COST) + tiles * moved * (
        transformed * _TRANSFORM_COST + _MOVE_COST
    )


@functools.lru_cache(16)
def _choose(windows: Windows, padding: Space, positions: Space, s: _Shape) -> tuple[AxisPlan, ...] | None:
    direct, *others = itertools.product(*map(_shortlist, windows, padding, positions))
    best = min(others, key=lambda axes: _cost(axes, positions, s), default=direct)
    return (
        best if _cost(best, positions, s) * _LEAST_GAIN + _LAUNCH_COST < _cost(direct, positions, s) else None
    )


def choose_axes(problem: Convolution, device: DeviceInfo, lanes: int) -> tuple[AxisPlan, ...] | None:
    """None if the direct kernel is about as quick. Positions count from `common_lead`."""
    phases = Phases(problem, (0, 0, 0), common_lead(problem))
    shape = _Shape(problem.x.shape[0], problem.group_inputs, problem.group_outputs, lanes, device)
    return _choose(problem.windows, phases.padding, phases.positions, shape)
