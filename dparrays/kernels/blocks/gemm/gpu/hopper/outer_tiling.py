"""Chooses the tile, the box and the splits of a sum of outer products, by estimating their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ......language._hopper import SWIZZLE_BYTES, WGMMA_ROWS
from ......layout import Shape
from ......planning.plan import ceil_div, round_up
from ..product import Tap
from ..tiles import longest_sum
from .boxes import GROUP, Axis, Boxes, Halo, halos, lines, longest_side, sides
from .tile import MOST_STAGES, Tile, copy_cycles, overlapped

DEPTH = 16  # pixels of one `wgmma`
_MOST_PIXELS = 256  # of a box
TILES = (
    Tile(consumers=2, strips=1, columns=256, resident=1),
    Tile(consumers=2, strips=1, columns=192, resident=1),
    Tile(consumers=2, strips=2, columns=128, resident=1),
    Tile(consumers=3, strips=1, columns=128, resident=1),
    Tile(consumers=2, strips=1, columns=128, resident=1),
    Tile(consumers=3, strips=3, columns=64, resident=1),
    Tile(consumers=2, strips=2, columns=64, resident=1),
    Tile(consumers=3, strips=1, columns=64, resident=1),
    Tile(consumers=3, strips=2, columns=32, resident=1),
    Tile(consumers=3, strips=1, columns=32, resident=1),
)


class Work(NamedTuple):
    """What the choice depends on."""

    axes: tuple[Axis, ...]
    whole: tuple[Axis, ...]  # those that boxes must not overhang
    taps: tuple[Tap, ...]
    groups: int
    channels: int  # of x
    columns: int
    dtype: str
    compute_units: int


class Piece(NamedTuple):
    """The rows of a tile for one tap and one block of channels."""

    channel: int  # the first
    line: int  # pieces of one channel and line share a patch
    tap: Tap


def y_row_bytes(tile: Tile) -> int:
    return min(2 * tile.columns, 128)


class Tiling(NamedTuple):
    tile: Tile
    boxes: Boxes
    jobs: list[list[list[Piece]]]  # for each tile of rows: its patches
    share: int = 0  # boxes for each split

    @property
    def pixels(self) -> int:
        return math.prod(self.boxes.box)

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of boxes, in a group."""
        return math.prod(
            n for axis, n in zip(self.boxes.axes, self.boxes.grid, strict=True) if axis[0] != GROUP
        )

    @property
    def patch_pitch(self) -> int:
        return round_up(math.prod(self.boxes.patch) * self.tile.row_bytes, SWIZZLE_BYTES)

    @property
    def patches_start(self) -> int:
        """Within a stage, after the box of y."""
        return self.pixels * self.tile.columns * 2

    @property
    def stage_bytes(self) -> int:
        return self.patches_start + max(map(len, self.jobs)) * self.patch_pitch

    @property
    def stages(self) -> int:
        return min(self.tile.ring_bytes // self.stage_bytes, MOST_STAGES)


def _jobs(work: Work, tile: Tile, found: Sequence[Sequence[Tap]]) -> list[list[list[Piece]]]:
    channels, size = range(0, work.channels, tile.depth), tile.rows // tile.depth
    pieces = [Piece(channel, i, tap) for channel in channels for i, line in enumerate(found) for tap in line]
    return [
        [list(patch) for _, patch in itertools.groupby(pieces[first : first + size], lambda piece: piece[:2])]
        for first in range(0, len(pieces), size)
    ]


def _boxes(work: Work, axes: tuple[Axis, ...], extra: int) -> list[Shape]:
    """For each number of pixels, the box that copies the fewest rows."""
    boxes: list[Shape] = [()]
    for axis in axes:
        longest = longest_side(axis, extra if axis == axes[0] else 0)
        lengths = [n for n in sides(axis, longest) if axis not in work.whole or axis.positions % n == 0]
        boxes = [(*box, n) for box in boxes for n in lengths if math.prod(box) * n <= _MOST_PIXELS]

    def rating(box: Shape) -> tuple[int, list[int]]:
        count = math.prod(ceil_div(axis.positions, n) for axis, n in zip(axes, box, strict=True))
        return count * (box[0] + extra) * math.prod(box[1:]), [-n for n in reversed(box)]  # long runs first

    best = {math.prod(box): box for box in sorted(boxes, key=rating, reverse=True)}
    return [box for pixels, box in best.items() if pixels % DEPTH == 0]


def _with_splits(tiling: Tiling, work: Work) -> tuple[float, Tiling]:
    """And its cycles, by a rough model with constants fitted on an H100."""
    tile, units, count = tiling.tile, work.compute_units, tiling.count
    tiles = work.groups * len(tiling.jobs) * ceil_div(work.columns, tile.columns)
    multiplying = tiling.pixels // DEPTH * tile.rows // WGMMA_ROWS * tile.wgmma_cycles + 100
    patches = sum(map(len, tiling.jobs)) / len(tiling.jobs) * math.prod(tiling.boxes.patch)
    loading = copy_cycles(patches, tile.row_bytes) + copy_cycles(1, tiling.patches_start)
    each_box = overlapped(multiplying, loading, 1200 / (tiling.stages - 1)) * (
        1.1 if tiling.stages == 2 else 1
    )
    storing = tile.rows * tile.columns * 4 / 9  # and reading the partial sums again

    def cycles(share: int) -> float:
        total = tiles * ceil_div(count, share)
        return float(ceil_div(total, units) * (share * each_box + 3000) + total / units * storing)

    fewest = ceil_div(count * tiling.pixels, longest_sum(tile.dtype))
    waves = range(ceil_div(tiles * fewest, units), ceil_div(tiles * fewest, units) + 4)
    share = min((ceil_div(count, wave * units // tiles) for wave in waves), key=cycles)
    return cycles(share), tiling._replace(share=share)


def rated_tilings(work: Work) -> Iterator[tuple[float, Tiling]]:
    """All that are worth considering, with their estimated cycles. There may be none."""
    row_bytes = 64 if round_up(work.channels, 32) % 64 and work.channels < 256 else 128
    tiles = [t._replace(row_bytes=row_bytes, dtype=work.dtype) for t in TILES]
    for axes, halo in halos(work.axes, [work.taps]):
        found = lines(work.taps, axes[0]) if halo.taps > 1 else [[tap] for tap in work.taps]
        for tile in (tile for tile in tiles if tile.columns < max(2 * work.columns, 64)):
            jobs = _jobs(work, tile, found)
            needed = Halo(max(len(patch) for job in jobs for patch in job), halo.spacing)
            for box in _boxes(work, axes, needed.extra):
                if (tiling := Tiling(tile, Boxes(axes, box, needed), jobs)).stages >= 2:
                    yield _with_splits(tiling, work)


def choose_tiling(work: Work) -> Tiling | None:
    return min(rated_tilings(work), key=lambda rated: rated[0], default=(0, None))[1]
