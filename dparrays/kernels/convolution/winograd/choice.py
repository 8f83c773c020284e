"""Chooses a Winograd transform for each axis, by counting cycles.

Every convolution is a sum of plain ones, whose taps are as far apart as their outputs:

- Dilation d takes every d-th position, so d tiles interleave.
- A stride deals the taps out to pieces that each read every stride-th input. So does a long window.
- The phases of a transposed convolution share their transformed inputs, and differ in their weights.

A piece that has fewer taps than the transform is filled with zeros. That makes the weight of the point
zero or infinity vanish, and its product is then left out.

Whether a layer takes this way, and which transforms its kernel unrolls, is decided for a large image. The
size at hand only chooses between those and the ones in `tables.py`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ....language import offset
from ....layout import CHANNELS_LAST, Space, dense_strides
from ....planning.plan import DeviceInfo, ceil_div, round_up
from ....problems import Convolution, Window, Windows
from ...blocks.copy import image_order
from ...blocks.gemm.cpu.kernel import choose_microkernel
from ...blocks.gemm.cpu.packing import Term
from ...blocks.windows import phase_taps
from ..cpu_layer import lanes_for, merged_groups, most_scratch
from ..phases import Phases, common_lead
from .transforms import (
    POINTS,
    Transform,
    Transforms,
    error_growth,
    input_matrix,
    output_matrix,
    weight_matrix,
)

_MOST_ERROR_GROWTH = 16.0  # then the error is at most 8e-6 of the largest result
_MOST_POINTS = 160
_LONGEST_WINDOW = 256  # along an axis
SHORT_PITCH = 48  # of V, if its rows fit: a constant spares the GEMM registers
WIDE_COLUMNS = 4  # vectors of inputs that share a table's terms, if the channels allow
_LARGE_SIZES = 32, 70  # along an axis: most sizes that occur suit the best tile for one of these
_LARGE_BATCH = 64
SHARED_CACHE_BYTES = 12 << 20  # that weights can count on

# In units of one vector multiply-add of the GEMM, as measured on a Zen 4.
_TRANSFORM_COST = 3.0  # for each vector of a tile's points, and each axis
_TERM_COSTS = 3.0, 1.3  # for each term of a table: a vector at a time, and several
_MOVE_COSTS = 3.0, 18.0  # to store such a vector and load it again, within a core's cache and beyond
_FETCH_COSTS = 11.0, 18.0  # for a vector of weights from the shared cache, and from memory
_PACKING_COST = 20.0  # to make and store one
_NARROW_COSTS = 1.2, 2.5  # of a multiply-add with positions in the lanes, and if whole images are transposed
_LEAST_GAIN = 1.25
_LEAST_GAIN_OF_A_KIND = 1.04  # for which a second transform is worth compiling


Purpose = Literal["frozen", "repacked", "gradient"]  # of the weights
_Way = Literal["plain", "unrolled", "tabled"]  # the first is another kernel's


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


AxisPlans = tuple[AxisPlan, ...]


class Choice(NamedTuple):
    axes: AxisPlans
    lead: Space  # positions count from so many cells before the first output
    unrolled: tuple[Transforms, ...]  # that the kernel is compiled for, like the next
    is_short: bool  # whether V has `SHORT_PITCH`

    @property
    def transforms(self) -> Transforms:
        return _transforms(self.axes)


def _transforms(axes: Sequence[AxisPlan]) -> Transforms:
    return Transforms(*(axis.transform for axis in axes))


def count_tiles(axes: Sequence[AxisPlan], size: Sequence[int]) -> int:
    """Among (n, d, h, w) positions."""
    return size[0] * math.prod(map(AxisPlan.tiles, axes, size[1:]))


@functools.lru_cache(64)
def weight_blocks(axes: AxisPlans, window: Space) -> list[list[tuple[int, list[Term]]]]:
    """For each phase and point, the pieces whose weights are not zero, with the terms of those weights."""
    strides = dense_strides(window)

    def joined(terms: Sequence[Term]) -> Term:
        taps, coefficients = zip(*terms, strict=True)
        return Term(offset(taps, strides), math.prod(coefficients))

    return [
        [
            (index, [joined(terms) for terms in itertools.product(*piece)])
            for index, piece in enumerate(itertools.product(*point))
            if all(piece)
        ]
        for phase in itertools.product(*(axis.weights for axis in axes))
        for point in itertools.product(*phase)
    ]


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
    # Otherwise the windows leave single cells uncovered near both ends, which a transform would mix in.
    evenly = max(window.down_stride, window.dilation) % min(window.down_stride, window.dilation) == 0
    if window.down_stride < window.size <= _LONGEST_WINDOW and evenly:
        transforms += [
            Transform(points + 1 - r, r) for points in POINTS for r in range(2, min(longest + 1, points))
        ]
    return [_axis_plan(window, padding, transform) for transform in transforms]


def _shortlist(window: Window, padding: int, positions: int) -> Iterator[AxisPlan]:
    """For each count of points, the plan with the least work."""
    for _, plans in itertools.groupby(_axis_plans(window, padding), lambda plan: plan.transform.points):
        yield min(plans, key=lambda plan: plan.tiles(positions) * (plan.products + len(plan.starts) + 1))


class _Frame(NamedTuple):
    lead: Space
    padding: Space
    positions: Space


class _Shape(NamedTuple):
    batch: int
    inputs: int  # of merged groups, like the outputs
    outputs: int
    lanes: int
    device: DeviceInfo
    purpose: Purpose


@functools.cache
def _terms_for_a_point(transforms: Transforms) -> list[float]:
    """Of its tables, on the way in and out."""
    return [
        math.prod(np.count_nonzero(matrix(t)) / t.points for t in transforms)
        for matrix in (input_matrix, output_matrix)
    ]


def _cost(axes: AxisPlans, positions: Space, s: _Shape, way: _Way) -> float:
    points = math.prod(axis.transform.points for axis in axes)
    pieces, phases = math.prod(len(a.starts) for a in axes), math.prod(len(a.weights) for a in axes)
    tiles, nr = count_tiles(axes, (s.batch, *positions)), choose_microkernel(s.device, s.lanes, s.outputs).nr
    columns = round_up(s.outputs, nr) // s.lanes
    weights = math.prod(axis.products for axis in axes) * s.inputs * columns
    fetch = _FETCH_COSTS[weights * s.device.vector_bytes > SHARED_CACHE_BYTES]
    products = (round_up(tiles, 2) ** 3 + fetch**3) ** (1 / 3)  # the two overlap, but not perfectly
    multiplying: float = weights * (products + (s.purpose != "frozen") * _PACKING_COST)
    if way == "plain":
        return multiplying
    v, m = points * pieces * ceil_div(s.inputs, s.lanes), points * phases * columns
    smallest = math.prod(axis.spacing for axis in axes) * (v + m) * s.device.vector_bytes
    growth = math.prod(error_growth(axis.transform) for axis in axes)
    if growth > _MOST_ERROR_GROWTH or points > _MOST_POINTS or 2 * smallest > most_scratch(s.device):
        return math.inf
    sums = math.prod(axis.transform.outputs for axis in axes) * min(phases, 8)
    held = min(tiles, 16) * (v + (points + sums) * nr // s.lanes) * s.device.vector_bytes
    if s.purpose == "gradient":
        v, m = v * ceil_div(s.outputs, nr), m * ceil_div(weights // columns * nr * 8, s.device.cache_bytes)
    each = [sum(axis.transform.points > 1 for axis in axes) * _TRANSFORM_COST] * 2
    if way == "tabled":
        inward, outward = _terms_for_a_point(_transforms(axes))
        each = [inward * _TERM_COSTS[s.inputs % (WIDE_COLUMNS * s.lanes) == 0], outward * _TERM_COSTS[1]]
    moving = tiles * (v * each[0] + m * each[1] + (v + m) * _MOVE_COSTS[held > s.device.cache_bytes])
    return multiplying + moving


def _is_short(axes: Sequence[AxisPlan], s: _Shape) -> bool:
    """A vector may be stored from a row's last column on."""
    before_last = math.prod(len(axis.starts) for axis in axes) * s.inputs - (s.inputs - 1) % s.lanes - 1
    return before_last + s.lanes <= SHORT_PITCH


@functools.lru_cache(64)
def _for_large_images(windows: Windows, padding: Space, s: _Shape) -> dict[AxisPlans, float]:
    """The quickest transforms, and how many times quicker than plain sums they make the whole layer."""
    gains: dict[AxisPlans, float] = {}
    for size in _LARGE_SIZES:
        positions = Space(*(size * window.dilation for window in windows))
        direct, *others = itertools.product(*map(_shortlist, windows, padding, positions))
        costs = {axes: _cost(axes, positions, s, "unrolled") for axes in others or [direct]}
        best = min(costs, key=costs.__getitem__)
        if all(costs.get(axes, math.inf) > costs[best] * _LEAST_GAIN_OF_A_KIND for axes in gains):
            outputs = s.outputs * math.prod(window.up_stride for window in windows)
            streaming = s.batch * math.prod(positions) * (s.inputs + outputs) / s.lanes * _MOVE_COSTS[1]
            gains[best] = (_cost(direct, positions, s, "plain") + streaming) / (costs[best] + streaming)
    return gains


@functools.lru_cache(64)
def _for_size(
    windows: Windows, usual: tuple[AxisPlans, ...], frames: tuple[_Frame, ...], s: _Shape
) -> Choice:
    """Transforms need the phases aligned by a lead, which for plain sums would only add positions."""
    (aligned, plain), is_short = frames, all(_is_short(axes, s) for axes in usual)
    _, *others = itertools.product(*map(_shortlist, windows, aligned.padding, aligned.positions))
    direct = tuple(_axis_plans(*axis)[0] for axis in zip(windows, plain.padding, strict=True))
    ways: list[tuple[AxisPlans, _Frame, _Way]] = [(axes, aligned, "unrolled") for axes in usual]
    ways += [(direct, plain, "tabled"), *((axes, aligned, "tabled") for axes in others)]
    axes, frame, _ = min(
        (way for way in ways if _is_short(way[0], s) or not is_short),
        key=lambda way: _cost(way[0], way[1].positions, s, way[2]),
    )
    return Choice(axes, frame.lead, tuple(dict.fromkeys(map(_transforms, usual))), is_short)


def choose(problem: Convolution, device: DeviceInfo, purpose: Purpose) -> Choice | None:
    """None if plain sums are about as quick at any size."""
    lanes, merged = lanes_for(problem, device), merged_groups(problem, device)
    aligned, plain = (Phases(problem, (0, 0, 0), lead) for lead in (common_lead(problem), (0, 0, 0)))
    inputs, outputs = problem.group_inputs * merged, problem.group_outputs * merged
    shape = _Shape(problem.x.shape[0], inputs, outputs, lanes, device, purpose)
    large = shape._replace(batch=_LARGE_BATCH, purpose="frozen" if purpose == "repacked" else purpose)
    gains = _for_large_images(problem.windows, aligned.padding, large)
    gain = max(gains.values())
    if purpose != "gradient" and plain.step == (1, 1, 1):  # the narrow kernel leaves no lanes idle
        transposes = problem.groups > 1 and image_order(problem.y) == CHANNELS_LAST
        gain *= min(_NARROW_COSTS[transposes] * problem.group_outputs / lanes, 1)
    frames = tuple(_Frame(phases.lead, phases.padding, phases.positions) for phases in (aligned, plain))
    return _for_size(problem.windows, tuple(gains), frames, shape) if gain > _LEAST_GAIN else None
