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


class Stage(NamedTuple):
    panels_start: int  # in bytes, after the patch
    size: int
    fitting: int  # how many of them the ring has


class Tiling(NamedTuple):
    tile: Tile
    boxes: Boxes

    @property
    def stage(self) -> Stage:
        return _stage(self.tile, self.boxes.halo.taps, self.boxes.tap_rows)


@functools.lru_cache(4096)
def _stage(tile: Tile, taps: int, tap_rows: int) -> Stage:
    """Spare rows of the tile are multiplied too, whatever they hold, and then dropped."""
    panels_start = round_up((tile.rows + (taps - 1) * tap_rows) * tile.row_bytes, SWIZZLE_BYTES)
    size = round_up(panels_start + taps * tile.panel_bytes, SWIZZLE_BYTES)
    return Stage(panels_start, size, min(tile.ring_bytes // size, MOST_STAGES))


def segments(taps: Sequence[Tap], axis: Axis, halo: Halo) -> list[list[Tap]]:
    """The taps in sets that share a stage."""
    return [line[i : i + halo.taps] for line in lines(taps, axis) for i in range(0, len(line), halo.taps)]


@functools.lru_cache(256)
def _boxes(axes: tuple[Axis, ...], rows: int, extra: int) -> list[tuple[Shape, int]]:
    """Of at most `rows` positions, with their counts: each that needs fewer than any with a smaller halo."""
    inner: list[tuple[Shape, int, int]] = [((), 1, 1)]  # sides, their product, and tiles
    for axis in reversed(axes[1:]):
        lengths = sides(axis, min(longest_side(axis), rows))
        inner = [
            ((side, *box), side * size, tiles * -(-axis.positions // side))
            for box, size, tiles in inner
            for side in lengths
            if side * size <= rows
        ]
    rated, longest, positions = [], longest_side(axes[0], extra), axes[0].positions
    for box, size, tiles in inner if longest > 0 else ():
        count = ceil_div(positions, min(longest, rows // size))
        box = (ceil_div(positions, count), *box)
        rated.append((size * extra, tiles * count, [-side for side in reversed(box)], box))  # long runs first
    boxes, fewest = [], math.inf
    for _, tiles, _, box in sorted(rated):
        if tiles < fewest:
            boxes.append((box, tiles))
            fewest = tiles
    return boxes[-4:]


class _Estimate:
    """The cycles of a tile with a halo, for any box. A rough model, with constants fitted on an H100.

    Its choice is about 1% slower than the best.
    """

    def __init__(self, work: Work, tile: Tile, axes: tuple[Axis, ...], halo: Halo) -> None:
        self.work, self.tile, self.halo = work, tile, halo
        self.order = [work.axes.index(axis) for axis in axes]
        blocks, phases = ceil_div(work.depth, tile.depth), len(work.phases)
        self.jobs = ceil_div(work.columns, tile.columns) * phases  # for each box
        self.steps = blocks * sum(len(segments(phase.taps, axes[0], halo)) for phase in work.phases) / phases
        taps, wgmmas = blocks * sum(len(p.taps) for p in work.phases) / phases, tile.row_bytes // WGMMA_BYTES
        each_strip = wgmmas * (max(tile.columns, 32) + 12 if tile.split else tile.wgmma_cycles)
        self.multiplying = taps * tile.consumers * tile.strips * each_strip
        # Each step has some upkeep, and each split tap ends in a wait. Another work-group hides them in part.
        self.upkeep = self.steps * 200 + tile.split * taps * tile.strips * 150
        misaligned = work.row_stride % min(tile.row_bytes, 64) != 0  # then the TMA takes about thrice as long
        self.loading_a_row = self.steps * copy_cycles(1, tile.row_bytes) * (3 if misaligned else 1)
        self.loading_panels = taps * copy_cycles(1, tile.panel_bytes)
        self.storing_a_byte = min(tile.columns, work.columns) / 20  # of each result in a row

    def cycles(self, boxes: int, rows: int, patch_rows: int, stages: int, result_bytes: float) -> float:
        rounds = ceil_div(boxes * self.jobs, self.work.compute_units)
        resident = min(self.tile.resident, rounds)
        loading = patch_rows * self.loading_a_row + self.loading_panels
        waiting = self.steps * 950 / ((stages - 1) * resident)  # for the latency of copies
        busy = overlapped(self.multiplying + self.upkeep / resident, loading, waiting)
        storing = rows * result_bytes * self.storing_a_byte + 700
        return rounds * (busy + storing if resident == 1 else overlapped(busy, storing, power=1.3))

    def least_cycles(self, positions: int) -> float:
        """No box does better than full tiles without a halo, which could leave part of a round empty."""
        rounds = ceil_div(ceil_div(positions, self.tile.rows) * self.jobs, self.work.compute_units)
        rows = positions * self.jobs / self.work.compute_units  # of a compute unit
        multiplying = rounds * (self.multiplying + self.upkeep / self.tile.resident)
        busy = overlapped(multiplying, rows * self.loading_a_row + rounds * self.loading_panels)
        storing = rows * self.work.result_bytes * self.storing_a_byte + rounds * 700
        return busy + storing if self.tile.resident == 1 else overlapped(busy, storing, power=1.3)

    def rated(self, work: Work) -> Iterator[tuple[float, Tiling]]:
        axes, halo = tuple([work.axes[i] for i in self.order]), self.halo
        for box, count in _boxes(axes, self.tile.rows, halo.extra):
            layer = math.prod(box[1:])
            if (stages := _stage(self.tile, halo.taps, halo.spacing * layer).fitting) >= 2:
                rows, stored = (
                    box[0] * layer,
                    _scattered_bytes(axes, box) if work.scattered else work.result_bytes,
                )
                cycles = self.cycles(count, rows, rows + halo.extra * layer, stages, stored)
                yield cycles, Tiling(self.tile, Boxes(axes, box, halo))


def _scattered_bytes(axes: tuple[Axis, ...], box: Shape) -> float:
    """For each result. A warp stores eight rows at once, and whole sectors of 32 bytes are moved."""
    long = [(axis.of_tensors, side) for axis, side in zip(axes, box, strict=True) if side > 1]
    return 32 / min(long[-1][1] if long and long[-1][0] == LAST_SPATIAL else 1, 8)


@functools.lru_cache(256)
def _estimates_for(work: Work, shapes: tuple[Tile, ...]) -> list[_Estimate]:
    fitting = next((n for n in (32, 64) if work.depth * itemsize(work.dtype) <= n), 128)
    widest = 16 if work.columns <= 8 else max(2 * work.columns, 64)
    tiles = [
        shape._replace(row_bytes=row_bytes, dtype=work.dtype, split=work.split)
        for shape in shapes
        for row_bytes in sorted({fitting, min(fitting, 64)}, reverse=True)
        if shape.columns < widest
    ]
    return [
        _Estimate(work, tile, axes, whole._replace(taps=taps))
        for axes, whole in halos(work.axes, [phase.taps for phase in work.phases])
        for taps in sorted({ceil_div(whole.taps, ceil_div(whole.taps, most)) for most in (4, 16)})
        for tile in tiles
    ]


def _estimates(work: Work) -> list[_Estimate]:
    """They do not depend on the image's size."""
    sizeless = work._replace(axes=tuple([axis._replace(positions=0) for axis in work.axes]))
    return _estimates_for(sizeless, tuple(SPLIT_TILES if work.split else TILES))


def rated_tilings(work: Work) -> Iterator[tuple[float, Tiling]]:
    """All that are worth considering, with their estimated cycles."""
    return itertools.chain.from_iterable(estimate.rated(work) for estimate in _estimates(work))


def choose_tiling(work: Work) -> Tiling:
    """The first of the quickest `rated_tilings`. Boxes are sought only for tiles that may beat the best."""
    positions, estimates = math.prod([axis.positions for axis in work.axes]), _estimates(work)
    found: list[tuple[float, int, Tiling]] = []
    for least, rank in sorted([(each.least_cycles(positions), i) for i, each in enumerate(estimates)]):
        if found and least > found[0][0]:
            break
        found += [(cycles, rank, tiling) for cycles, tiling in estimates[rank].rated(work)]
        found = sorted(found, key=lambda rated: rated[:2])[:1]
    return found[0][2]
