"""Cuts a convolution's positions into spatial tiles, whose inputs fit one core's cache."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...language import minimum, unravel, unrolled
from ...layout import Space, dense_strides
from ...planning.plan import ceil_div, round_up

# How many times larger the union of the taps' inputs may be than a copy for each tap, along each axis.
# Rows move as whole vectors, so it pays to keep them in one piece.
_TOLERATED_GAPS = Space(1, 1, 4)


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


@unrolled
def locate(index: int, tiling: Tiling) -> SpatialTile:
    """Tiles follow each other down h, along which they share their padding and most of their halo."""
    n, w, d, h = unravel(index, (tiling.grid.n, tiling.grid.w, tiling.grid.d, tiling.grid.h))
    corner = Extent(*(i * size for i, size in zip((n, d, h, w), tiling.size, strict=True)))
    limits = zip(tiling.size, tiling.positions, corner, strict=True)
    return SpatialTile(corner, Extent(*(minimum(size, total - first) for size, total, first in limits)))


class AxisFootprint(NamedTuple):
    """The inputs that a tile reads along one axis. They are staged without the gaps that no tap reads."""

    pieces: Sequence[tuple[int, int]]  # each one's start, from the first position's input, and its length
    cells: dict[int, int]  # for each shift, the staged cell that the first position reads
    step: int  # between the staged cells of neighbouring positions
    size: int


@functools.lru_cache(256)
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
        self,
        size: Extent,
        shifts: Sequence[tuple[int, ...]],
        step: Space,
        gaps: Sequence[float] = _TOLERATED_GAPS,
    ) -> None:
        self.axes = list(map(_axis_footprint, shifts, step, size[1:], gaps))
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


def cut_tiles(
    positions: Extent,
    shifts: Sequence[tuple[int, ...]],
    step: Space,
    too_large: Callable[[Tiling, int], bool],
    unit: Space = Space(1, 1, 1),  # noqa: B008
) -> tuple[Tiling, Footprint]:
    """Split evenly into whole `unit`s, until `too_large(tiling, staged pixels)` is false or none is left."""
    units, parts = Extent(1, *unit), [1, 1, 1, 1]
    halo = Space(*((axis[-1] - axis[0]) / s for axis, s in zip(shifts, step, strict=True)))  # type: ignore[arg-type]
    # A unit's transform reads its inputs at even distances, so no gap between them may be left out.
    gaps = [math.inf if n > 1 else tolerated for n, tolerated in zip(unit, _TOLERATED_GAPS, strict=True)]
    while True:
        size = Extent(*map(round_up, map(ceil_div, positions, parts), units))
        grid = Extent(*map(ceil_div, positions, size))
        tiling = Tiling(count=math.prod(grid), grid=grid, size=size, positions=positions)
        divisible = [axis for axis in range(4) if size[axis] > units[axis]]
        pixels = size.n * math.prod(map(_staged_cells, shifts, step, size[1:], gaps))
        if not divisible or not too_large(tiling, pixels):
            return tiling, Footprint(size, shifts, step, gaps)
        # Cut where it adds the least halo, but keep rows long: they move as whole vectors.
        worth = [math.inf, size.d / (halo.d + 0.01), size.h / (halo.h + 0.01), size.w / (halo.w + 32)]
        axis = max(divisible, key=worth.__getitem__)
        parts[axis] = max(
            parts[axis] + ceil_div(parts[axis], 8), ceil_div(positions[axis], size[axis] - units[axis])
        )


def _staged_cells(shifts: tuple[int, ...], step: int, positions: int, tolerance: float) -> int:
    """All that the taps span, or if that has too many gaps, a cell for each position and tap."""
    run = (positions - 1) * step + 1
    union = run + sum(min(b - a, run) for a, b in itertools.pairwise(shifts))
    return union if union <= tolerance * positions * len(shifts) else positions * len(shifts)
