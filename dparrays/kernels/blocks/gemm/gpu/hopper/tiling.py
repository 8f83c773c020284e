"""Chooses the tile, and the box of positions that makes up its rows, by estimating their time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ......dtypes import itemsize
from ......lang._hopper import (
    LONGEST_BOX,
    LONGEST_BOX_STEP,
    SWIZZLE_BYTES,
    WARPGROUP,
    WGMMA_BYTES,
    WGMMA_ROWS,
)
from ......layout import Shape
from ......plan import ceil_div, round_up
from ..product import Phase, Tap

MOST_STAGES = 8
_LOCAL_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10  # of a compute unit, and of that for each work-group
_REGISTERS = 1 << 16  # of a compute unit


class Tile(NamedTuple):
    """What the kernel is compiled for."""

    consumers: int  # warpgroups
    strips: int  # of 64 rows, for each consumer
    columns: int
    resident: int  # work-groups on a compute unit, so that one multiplies while another stores
    row_bytes: int = 128  # of one block of k
    dtype: str = "float16"
    split: bool = False  # whether float32 keeps its precision

    @property
    def rows(self) -> int:
        return self.consumers * self.strips * WGMMA_ROWS

    @property
    def depth(self) -> int:
        return self.row_bytes // itemsize(self.dtype)

    @property
    def items(self) -> int:
        return (1 + self.consumers) * WARPGROUP

    @property
    def panel_bytes(self) -> int:
        """Of the weights for one tap and one block of k."""
        return self.columns * self.row_bytes * (1 + self.split)

    @property
    def local_bytes(self) -> int:
        return _LOCAL_BYTES // self.resident - _RESERVED_BYTES

    @property
    def ring_bytes(self) -> int:
        """For the stages. Two mbarriers for each follow."""
        return self.local_bytes - 2 * 8 * MOST_STAGES

    @property
    def registers(self) -> tuple[int, int]:
        """For each item of the producer, and of a consumer."""
        at_launch, producer = _REGISTERS // (self.items * self.resident) // 8 * 8, 32
        return producer, min((at_launch * (1 + self.consumers) - producer) // self.consumers // 8 * 8, 232)


TILES = (
    Tile(consumers=2, strips=1, columns=256, resident=1),
    Tile(consumers=2, strips=1, columns=192, resident=1),
    Tile(consumers=2, strips=2, columns=128, resident=1),
    Tile(consumers=3, strips=1, columns=128, resident=1),
    Tile(consumers=2, strips=1, columns=96, resident=2),
    Tile(consumers=2, strips=2, columns=64, resident=2),
    Tile(consumers=2, strips=1, columns=64, resident=2),
    Tile(consumers=2, strips=2, columns=32, resident=2),
    Tile(consumers=2, strips=1, columns=16, resident=1),
    Tile(consumers=2, strips=2, columns=8, resident=2),
)
SPLIT_TILES = (
    Tile(consumers=2, strips=1, columns=128, resident=1),
    Tile(consumers=3, strips=1, columns=96, resident=1),
    Tile(consumers=4, strips=1, columns=64, resident=1),
    Tile(consumers=3, strips=1, columns=64, resident=1),
    Tile(consumers=2, strips=1, columns=32, resident=2),
    Tile(consumers=2, strips=1, columns=16, resident=1),
    Tile(consumers=2, strips=2, columns=8, resident=2),
)
GROUP, FIRST_SPATIAL, LAST_SPATIAL = 0, 2, 4  # among the axes of a product's x and y


class Axis(NamedTuple):
    """One of the four along which rows are cut into boxes."""

    of_tensors: int
    positions: int
    down_stride: int = 1


class Work(NamedTuple):
    """What the choice depends on."""

    axes: tuple[Axis, ...]
    phases: tuple[Phase, ...]
    columns: int
    depth: int
    dtype: str
    split: bool
    result_bytes: int  # for each element
    scattered: bool  # if set, results are adjacent along w and not from column to column
    compute_units: int


class Halo(NamedTuple):
    """Up to `taps` taps, `spacing` positions apart along the box's first axis, share one copy of x."""

    taps: int = 1
    spacing: int = 0

    @property
    def extra(self) -> int:
        return (self.taps - 1) * self.spacing


class Tiling(NamedTuple):
    tile: Tile
    axes: tuple[Axis, ...]  # from the slowest among a tile's rows to the fastest
    box: Shape
    halo: Halo

    @property
    def grid(self) -> Shape:
        return tuple(ceil_div(axis.positions, size) for axis, size in zip(self.axes, self.box, strict=True))

    @property
    def patch(self) -> Shape:
        """The box of x that a stage holds."""
        return (self.box[0] + self.halo.extra, *self.box[1:])

    @property
    def tap_rows(self) -> int:
        """Within a patch, from one tap's first row to the next one's."""
        return self.halo.spacing * math.prod(self.box[1:])

    @property
    def panels_start(self) -> int:
        """Within a stage. Spare rows of the tile are multiplied too, whatever they hold, and then dropped."""
        rows = self.tile.rows + (self.halo.taps - 1) * self.tap_rows
        return round_up(rows * self.tile.row_bytes, SWIZZLE_BYTES)

    @property
    def stage_bytes(self) -> int:
        return round_up(self.panels_start + self.halo.taps * self.tile.panel_bytes, SWIZZLE_BYTES)

    @property
    def stages(self) -> int:
        return min(self.tile.ring_bytes // self.stage_bytes, MOST_STAGES)


def lines(taps: Sequence[Tap], axis: Axis) -> list[list[Tap]]:
    """The taps in sets that differ only by whole positions along the axis, each in rising order."""
    along, found = axis.of_tensors - FIRST_SPATIAL, dict[Shape, list[Tap]]()
    for tap in sorted(taps, key=lambda tap: tap.shift):
        key = tuple(shift % axis.down_stride if i == along else shift for i, shift in enumerate(tap.shift))
        found.setdefault(key, []).append(tap)
    return list(found.values())


def segments(taps: Sequence[Tap], tiling: Tiling) -> list[list[Tap]]:
    """The taps in sets that share a stage."""
    most = tiling.halo.taps
    return [line[i : i + most] for line in lines(taps, tiling.axes[0]) for i in range(0, len(line), most)]


def _halos(work: Work) -> Iterator[tuple[tuple[Axis, ...], Halo, int]]:
    """Each with its order of the axes, and the segments of all phases together."""
    yield work.axes, Halo(), sum(len(phase.taps) for phase in work.phases)
    for axis in work.axes:
        found = [line for phase in work.phases for line in lines(phase.taps, axis)]
        longest, along = max(found, key=len), axis.of_tensors - FIRST_SPATIAL
        if len(longest) > 1 and axis.down_stride <= LONGEST_BOX_STEP:
            spacing = (longest[1].shift[along] - longest[0].shift[along]) // axis.down_stride
            order = (axis, *(other for other in work.axes if other != axis))
            for taps in sorted({ceil_div(len(longest), ceil_div(len(longest), most)) for most in (4, 16)}):
                yield order, Halo(taps, spacing), sum(ceil_div(len(line), taps) for line in found)


def _longest_side(axis: Axis, halo: int = 0) -> int:
    if axis.of_tensors == GROUP or axis.down_stride > LONGEST_BOX_STEP:
        return 1
    return min(axis.positions, LONGEST_BOX // axis.down_stride - halo)


def _sides(axis: Axis, most: int) -> list[int]:
    """Those that divide the axis, powers of two, and the longest."""
    return [n for n in range(1, most + 1) if n == most or axis.positions % n == 0 or n & (n - 1) == 0]


@functools.lru_cache(256)
def _boxes(axes: tuple[Axis, ...], rows: int, extra: int) -> list[Shape]:
    """Of at most `rows` positions: each one that needs fewer tiles than any with a smaller halo."""
    inner: list[tuple[Shape, int, int]] = [((), 1, 1)]  # sides, their product, and tiles
    for axis in reversed(axes[1:]):
        sides = _sides(axis, min(_longest_side(axis), rows))
        inner = [
            ((side, *box), side * size, tiles * ceil_div(axis.positions, side))
            for box, size, tiles in inner
            for side in sides
            if side * size <= rows
        ]
    rated, longest = [], _longest_side(axes[0], extra)
    for box, size, tiles in inner if longest > 0 else ():
        count = ceil_div(axes[0].positions, min(longest, rows // size))
        box = (ceil_div(axes[0].positions, count), *box)
        rated.append((size * extra, tiles * count, [-side for side in reversed(box)], box))  # long runs first
    boxes, fewest = [], math.inf
    for _, tiles, _, box in sorted(rated):
        if tiles < fewest:
            boxes.append(box)
            fewest = tiles
    return boxes[-4:]


def _stored_bytes(tiling: Tiling, work: Work) -> float:
    """For each result. A warp stores eight rows at once, and whole sectors of 32 bytes are moved."""
    sides = [(axis.of_tensors, side) for axis, side in zip(tiling.axes, tiling.box, strict=True) if side > 1]
    run = sides[-1][1] if sides and sides[-1][0] == LAST_SPATIAL else 1
    return 32 / min(run, 8) if work.scattered else work.result_bytes


def _cycles(tiling: Tiling, segment_count: int, work: Work) -> float:
    """A rough model, with constants fitted on an H100."""
    tile, phases = tiling.tile, len(work.phases)
    tiles = math.prod(tiling.grid) * ceil_div(work.columns, tile.columns) * phases
    blocks, patch_rows = ceil_div(work.depth, tile.depth), math.prod(tiling.patch)
    steps, taps = blocks * segment_count / phases, blocks * sum(len(p.taps) for p in work.phases) / phases
    rounds, wgmmas = ceil_div(tiles, work.compute_units), tile.row_bytes // WGMMA_BYTES
    if tile.split:  # each tap ends in a wait, which other consumers hide in part
        each_strip = wgmmas * max(tile.columns, 50) + 210 / (tile.consumers * tile.resident)
    else:  # narrow tiles wait for local memory
        each_strip = wgmmas * max(tile.columns / 2, 16 + tile.columns / 4)
    multiplying = taps * tile.consumers * tile.strips * each_strip + steps * 110 / tile.resident
    loading = (
        steps * patch_rows * max(tile.row_bytes, 84) + taps * tile.panel_bytes
    ) / 43  # from the L2 cache
    waiting = steps * 700 / ((tiling.stages - 1) * min(tile.resident, rounds))  # for the latency of copies
    busy: float = (multiplying**4 + loading**4 + waiting**4) ** 0.25  # they overlap, but not perfectly
    storing = (
        math.prod(tiling.box) * min(tile.columns, work.columns) * _stored_bytes(tiling, work) / 30 + 1100
    )
    return rounds * (busy + storing if tile.resident == 1 else math.hypot(busy, storing))


def rated_tilings(work: Work) -> Iterator[tuple[float, Tiling]]:
    """All that are worth considering, with their estimated cycles."""
    fitting = next((n for n in (32, 64) if work.depth * itemsize(work.dtype) <= n), 128)
    widest = 16 if work.columns <= 8 else max(2 * work.columns, 64)
    shapes = [t for t in (SPLIT_TILES if work.split else TILES) if t.columns < widest]
    for (axes, halo, count), shape in itertools.product(_halos(work), shapes):
        for row_bytes in sorted({fitting, min(fitting, 64)}, reverse=True):
            tile = shape._replace(row_bytes=row_bytes, dtype=work.dtype, split=work.split)
            for box in _boxes(axes, tile.rows, halo.extra):
                tiling = Tiling(tile, axes, box, halo)
                if tiling.stages >= 2:
                    yield _cycles(tiling, count, work), tiling


def choose_tiling(work: Work) -> Tiling:
    return min(rated_tilings(work), key=lambda rated: rated[0])[1]
