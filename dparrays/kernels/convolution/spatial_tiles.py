"""Cuts a convolution's positions into spatial tiles, whose inputs fit one core's cache."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ... import language as lang
from ...layout import Space, dense_strides
from ...planning.deferral import cached_unless_symbolic, decided, deferred, is_symbolic
from ...planning.plan import ceil_div, round_up

# How many times larger the union of the taps' inputs may be than a copy for each tap, along each axis.
# Rows move as whole vectors, so it pays to keep them in one piece.
_TOLERATED_GAPS = Space(1, 1, 4)
SINGLE = Space(1, 1, 1)  # the unit of positions that are not transformed


class Extent(NamedTuple):
    n: int
    d: int
    h: int
    w: int


class SpatialTile(NamedTuple):
    corner: Extent  # its first position
    size: Extent


class Tiling(NamedTuple):
    count: int  # type: ignore[assignment]
    grid: Extent
    size: Extent  # of all tiles but the last along an axis
    positions: Extent


@lang.unrolled
def locate(index: int, tiling: Tiling) -> SpatialTile:
    """Tiles follow each other down h, along which they share their padding and most of their halo."""
    n, w, d, h = lang.unravel(index, (tiling.grid.n, tiling.grid.w, tiling.grid.d, tiling.grid.h))
    corner = Extent(*(i * size for i, size in zip((n, d, h, w), tiling.size, strict=True)))
    limits = zip(tiling.size, tiling.positions, corner, strict=True)
    return SpatialTile(corner, Extent(*(lang.minimum(size, total - first) for size, total, first in limits)))


class AxisFootprint(NamedTuple):
    """The inputs that a tile reads along one axis. They are staged without the gaps that no tap reads."""

    pieces: Sequence[tuple[int, int]]  # each one's start, from the first position's input, and its length
    cells: dict[int, int]  # for each shift, the staged cell that the first position reads
    step: int  # between the staged cells of neighbouring positions
    size: int


@cached_unless_symbolic
def _axis_footprint(shifts: tuple[int, ...], step: int, positions: int, tolerance: float) -> AxisFootprint:
    run = (positions - 1) * step + 1
    lengths = [*(min(b - a, run) for a, b in itertools.pairwise(shifts)), run]
    if sum(lengths) == _staged_cells(shifts, step, positions, tolerance):
        cells = dict(zip(shifts, itertools.accumulate(lengths, initial=0), strict=False))
        return AxisFootprint(list(zip(shifts, lengths, strict=True)), cells, step, sum(lengths))
    pieces = [(position * step + shift, 1) for position in range(positions) for shift in shifts]
    return AxisFootprint(pieces, {shift: i for i, shift in enumerate(shifts)}, len(shifts), len(pieces))


class Footprint:
    """The staged inputs of a whole tile, as a dense (n, d, h, w) array of pixels."""

    def __init__(
        self, size: Extent, shifts: Sequence[tuple[int, ...]], step: Space, unit: Space = SINGLE
    ) -> None:
        self.axes = list(map(_axis_footprint, shifts, step, size[1:], _gaps(unit)))
        self.step = step
        self.shape = Extent(size.n, *(axis.size for axis in self.axes))
        self.strides = Extent(*dense_strides(self.shape))
        self.pixels = math.prod(self.shape)

    def position_strides(self, pitch: int = 1) -> Extent:
        """Between the inputs of neighbouring positions, if pixels lie `pitch` apart."""
        steps = (1, *(axis.step for axis in self.axes))
        return Extent(*(step * stride * pitch for step, stride in zip(steps, self.strides, strict=True)))

    def pixel(self, shift: Sequence[int]) -> int:
        """The one that the first position reads at this shift."""
        (d, h, w), strides = self.axes, self.strides
        return d.cells[shift[0]] * strides.d + h.cells[shift[1]] * strides.h + w.cells[shift[2]]


def tilings(
    positions: Extent, shifts: Sequence[tuple[int, ...]], step: Space, unit: Space
) -> Iterator[tuple[Tiling, int]]:
    """Ever finer even cuts into whole `unit`s, each with the pixels that a tile stages."""
    units, parts, size, grid = [1, *unit], [1] * 4, list(map(round_up, positions, (1, *unit))), [1] * 4
    gaps, halos = _gaps(unit), [(axis[-1] - axis[0]) / s for axis, s in zip(shifts, step, strict=True)]
    cells = [size[0], *map(_staged_cells, shifts, step, size[1:], gaps)]
    # Cut where it adds the least halo: first between samples. Rows move as whole vectors, so they stay long.
    costs = [1e-30, halos[0] + 0.01, halos[1] + 0.01, halos[2] + 32]
    worth = [n / cost if n > least else 0 for n, cost, least in zip(size, costs, units, strict=True)]
    while True:
        yield Tiling(math.prod(grid), Extent._make(grid), Extent._make(size), positions), math.prod(cells)
        if not (most := max(worth)):
            return
        a = worth.index(most)
        parts[a] = max(parts[a] + ceil_div(parts[a], 8), ceil_div(positions[a], size[a] - units[a]))
        size[a] = round_up(ceil_div(positions[a], parts[a]), units[a])
        grid[a], worth[a] = ceil_div(positions[a], size[a]), size[a] / costs[a] * (size[a] > units[a])
        cells[a] = _staged_cells(shifts[a - 1], step[a - 1], size[a], gaps[a - 1]) if a else size[a]


def first_fitting(cuts: Iterator[tuple[Tiling, int]], too_large: Callable[[Tiling, int], bool]) -> Tiling:
    """Or else the last."""
    for tiling, pixels in cuts:
        if not too_large(tiling, pixels):
            break
    return tiling


def tiling_of(positions: Extent, size: Extent) -> Tiling:
    """A `size` that is deferred stays symbolic along the axes whose positions are."""
    size = Extent._make(
        (deferred if is_symbolic(n) else decided)(operator.getitem, size, axis)
        for axis, n in enumerate(positions)
    )
    grid = Extent._make(ceil_div(n, each) if each else 1 for n, each in zip(positions, size, strict=True))
    return Tiling(math.prod(grid), grid, size, positions)


def cut_tiles(
    positions: Extent,
    shifts: Sequence[tuple[int, ...]],
    step: Space,
    too_large: Callable[[Tiling, int], bool],
    unit: Space = SINGLE,
) -> tuple[Tiling, Footprint]:
    """The coarsest of the `tilings` for which `too_large(tiling, staged pixels)` is false."""

    def search(*sizes: int) -> Extent:
        return first_fitting(tilings(Extent(*sizes), shifts, step, unit), too_large).size

    tiling = tiling_of(positions, deferred(search, *positions))
    return tiling, Footprint(tiling.size, shifts, step, unit)


def _gaps(unit: Space) -> list[float]:
    """A unit's transform reads its inputs at even distances, so no gap between them may be left out."""
    return [math.inf if n > 1 else tolerated for n, tolerated in zip(unit, _TOLERATED_GAPS, strict=True)]


@cached_unless_symbolic
def _staged_cells(shifts: tuple[int, ...], step: int, positions: int, tolerance: float) -> int:
    """All that the taps span, or if that has too many gaps, a cell for each position and tap."""
    run = (positions - 1) * step + 1
    union = run + sum(min(b - a, run) for a, b in itertools.pairwise(shifts))
    return union if union <= tolerance * positions * len(shifts) else positions * len(shifts)
