"""Chooses the tile, and the box of positions that makes up its rows, by estimating their time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ......dtypes import itemsize
from ......language._hopper import SWIZZLE_BYTES, WGMMA_BYTES
from ......layout import Shape
from ......planning.plan import ceil_div, round_up
from ..product import Phase, Tap
from .boxes import LAST_SPATIAL, Axis, Boxes, Halo, halos, lines, longest_side, sides
from .tile import MOST_STAGES, Tile, copy_cycles, overlapped

TILES = (
    Tile(consumers=2, strips=1, columns=256, resident=1),
    Tile(consumers=3, strips=1, columns=192, resident=1),
    Tile(consumers=2, strips=1, columns=160, resident=1),
    Tile(consumers=2, strips=2, columns=128, resident=1),
    Tile(consumers=3, strips=1, columns=128, resident=1),
    Tile(consumers=2, strips=1, columns=128, resident=1),
    Tile(consumers=2, strips=1, columns=96, resident=2),
    Tile(consumers=2, strips=2, columns=64, resident=2),
    Tile(consumers=2, strips=1, columns=64, resident=2),
    Tile(consumers=2, strips=1, columns=64, resident=1),
    Tile(consumers=1, strips=1, columns=64, resident=1),
    Tile(consumers=2, strips=2, columns=32, resident=2),
    Tile(consumers=2, strips=2, columns=16, resident=2),
    Tile(consumers=2, strips=2, columns=8, resident=2),
)
SPLIT_TILES = (
    Tile(consumers=2, strips=1, columns=128, resident=1),
    Tile(consumers=3, strips=1, columns=96, resident=1),
    Tile(consumers=4, strips=1, columns=64, resident=1),
    Tile(consumers=3, strips=1, columns=64, resident=1),
    Tile(consumers=2, strips=1, columns=64, resident=1),
    Tile(consumers=4, strips=1, columns=32, resident=1),
    Tile(consumers=2, strips=1, columns=32, resident=2),
    Tile(consumers=2, strips=2, columns=16, resident=2),
    Tile(consumers=2, strips=2, columns=8, resident=2),
)


class Work(NamedTuple):
    """What the choice depends on."""

    axes: tuple[Axis, ...]
    phases: tuple[Phase, ...]
    columns: int
    depth: int
    row_stride: int  # of x, in bytes
    dtype: str
    split: bool
    result_bytes: int  # for each element
    scattered: bool  # if set, results are adjacent along w and not from column to column
    compute_units: int


class Tiling(NamedTuple):
    tile: Tile
    boxes: Boxes

    @property
    def panels_start(self) -> int:
        """Within a stage. Spare rows of the tile are multiplied too, whatever they hold, and then dropped."""
        rows = self.tile.rows + (self.boxes.halo.taps - 1) * self.boxes.tap_rows
        return round_up(rows * self.tile.row_bytes, SWIZZLE_BYTES)

    @property
    def stage_bytes(self) -> int:
        return round_up(self.panels_start + self.boxes.halo.taps * self.tile.panel_bytes, SWIZZLE_BYTES)

    @property
    def stages(self) -> int:
        return min(self.tile.ring_bytes // self.stage_bytes, MOST_STAGES)


def segments(taps: Sequence[Tap], axis: Axis, halo: Halo) -> list[list[Tap]]:
    """The taps in sets that share a stage."""
    return [line[i : i + halo.taps] for line in lines(taps, axis) for i in range(0, len(line), halo.taps)]


def _halos(work: Work) -> Iterator[tuple[tuple[Axis, ...], Halo, int]]:
    """Each with its order of the axes, and the segments of all phases together."""
    for axes, whole in halos(work.axes, [phase.taps for phase in work.phases]):
        for taps in sorted({ceil_div(whole.taps, ceil_div(whole.taps, most)) for most in (4, 16)}):
            halo = whole._replace(taps=taps)
            yield axes, halo, sum(len(segments(phase.taps, axes[0], halo)) for phase in work.phases)


@functools.lru_cache(256)
def _boxes(axes: tuple[Axis, ...], rows: int, extra: int) -> list[Shape]:
    """Of at most `rows` positions: each one that needs fewer tiles than any with a smaller halo."""
    inner: list[tuple[Shape, int, int]] = [((), 1, 1)]  # sides, their product, and tiles
    for axis in reversed(axes[1:]):
        lengths = sides(axis, min(longest_side(axis), rows))
        inner = [
            ((side, *box), side * size, tiles * ceil_div(axis.positions, side))
            for box, size, tiles in inner
            for side in lengths
            if side * size <= rows
        ]
    rated, longest = [], longest_side(axes[0], extra)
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
    axes, box, _ = tiling.boxes
    long = [(axis.of_tensors, side) for axis, side in zip(axes, box, strict=True) if side > 1]
    run = long[-1][1] if long and long[-1][0] == LAST_SPATIAL else 1
    return 32 / min(run, 8) if work.scattered else work.result_bytes


def _cycles(tiling: Tiling, segment_count: int, work: Work) -> float:
    """A rough model, with constants fitted on an H100. Its choice is about 1% slower than the best."""
    (tile, boxes), phases = tiling, len(work.phases)
    rounds = ceil_div(
        math.prod(boxes.grid) * ceil_div(work.columns, tile.columns) * phases, work.compute_units
    )
    resident, blocks = min(tile.resident, rounds), ceil_div(work.depth, tile.depth)
    steps, taps = blocks * segment_count / phases, blocks * sum(len(p.taps) for p in work.phases) / phases
    wgmmas = tile.row_bytes // WGMMA_BYTES
    if tile.split:  # each tap ends in a wait, which other consumers hide in part
        each_strip = wgmmas * (max(tile.columns, 32) + 12) + 150 / (tile.consumers * resident)
    else:
        each_strip = wgmmas * tile.wgmma_cycles
    multiplying = taps * tile.consumers * tile.strips * each_strip + steps * 200 / resident
    misaligned = work.row_stride % min(tile.row_bytes, 64) != 0  # then the TMA takes about thrice as long
    patch = copy_cycles(math.prod(boxes.patch), tile.row_bytes) * (3 if misaligned else 1)
    loading = steps * patch + taps * copy_cycles(1, tile.panel_bytes)
    waiting = steps * 950 / ((tiling.stages - 1) * resident)  # for the latency of copies
    busy = overlapped(multiplying, loading, waiting)
    storing = math.prod(boxes.box) * min(tile.columns, work.columns) * _stored_bytes(tiling, work) / 20 + 700
    return rounds * overlapped(busy, storing, power=1 if resident == 1 else 1.3)


def rated_tilings(work: Work) -> Iterator[tuple[float, Tiling]]:
    """All that are worth considering, with their estimated cycles."""
    fitting = next((n for n in (32, 64) if work.depth * itemsize(work.dtype) <= n), 128)
    widest = 16 if work.columns <= 8 else max(2 * work.columns, 64)
    shapes = [t for t in (SPLIT_TILES if work.split else TILES) if t.columns < widest]
    for (axes, halo, count), shape in itertools.product(_halos(work), shapes):
        for row_bytes in sorted({fitting, min(fitting, 64)}, reverse=True):
            tile = shape._replace(row_bytes=row_bytes, dtype=work.dtype, split=work.split)
            for box in _boxes(axes, tile.rows, halo.extra):
                tiling = Tiling(tile, Boxes(axes, box, halo))
                if tiling.stages >= 2:
                    yield _cycles(tiling, count, work), tiling


def choose_tiling(work: Work) -> Tiling:
    return min(rated_tilings(work), key=lambda rated: rated[0])[1]
