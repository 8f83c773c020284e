"""The microkernel, and the loops around it. The package's docstring has the loop nest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..... import language as lang
from .....dtypes import itemsize
from .....language import Pointer, Vec
from .....language._hardware import prefetch
from .....planning.deferral import decided
from .....planning.plan import DeviceInfo, ceil_div, round_up
from . import pairs
from .schedule import Schedule, Segment

Row = tuple[Vec, ...]
Tile = tuple[Row, ...]
# Of the next tile: one in each turn, so each twice in a line of 16 k. Only `tallest` tiles have more rows,
# and their A is in the cache.
_PREFETCHED_ROWS = 8
_LINE_BYTES = 64
# Reals, or 2 KiB. The L1 cache's sets repeat every 4 KiB, so rows this far apart share two sets, where the
# next tile's would evict this one's.
_ALIASING_PITCH = 512


class Microkernel(NamedTuple):
    """The shape of the tile that stays in registers."""

    heights: tuple[int, ...]  # MR, then up to two lower ones for A's last rows
    vectors: int
    lanes: int
    unroll: int = 1  # how many k the full-height loop takes in a turn
    # A and B hold "reals", or `pairs` of int16. Those are "scaled", or give "exact" sums as int32's bits.
    numbers: str = "reals"

    @property
    def has_pairs(self) -> bool:
        return self.numbers != "reals"

    @property
    def mr(self) -> int:
        return self.heights[0]

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes


def widest_panel(device: DeviceInfo) -> int:
    """In vectors. Six rows of it take three quarters of the registers: AVX-512 has 32, and AVX2 has 16."""
    return 4 if device.vector_bytes == 64 else 2


def time_of_a_multiply_add(vectors: int) -> float:
    """Relative to the processor's limit, in a tile that is so many vectors wide.

    Each value of A is loaded for `vectors` multiply-adds, and the load takes about a tenth of one's time.
    With a single vector there is a load for every multiply-add, and the loads set the pace.
    """
    return 1.25 if vectors == 1 else 1 + 0.1 / vectors


def choose_microkernel(device: DeviceInfo, lanes: int, columns: int, numbers: str = "reals") -> Microkernel:
    """The quickest for so many columns, counting those that pad the last panel."""
    return decided(_microkernel_for, widest_panel(device), lanes, ceil_div(columns, lanes), numbers)


@functools.lru_cache(256)
def _microkernel_for(widest: int, lanes: int, needed: int, numbers: str) -> Microkernel:
    """The compiler may load all of a turn's operands at once, so tiles of 8 x 3 or 5 x 5 would spill."""
    if widest == 4 and needed == 5:
        return Microkernel((4, 2), needed, lanes, numbers=numbers)
    if widest == 2 and needed > 1:  # AVX2's 16 registers hold 6 x 2 vectors, or 4 x 3
        is_odd = round_up(needed, 3) < round_up(needed, 2) and numbers == "reals"  # pairs need one to spare
        return Microkernel((4, 2), 3, lanes) if is_odd else Microkernel((6, 4, 2), 2, lanes, numbers=numbers)
    vectors = min(range(widest, 0, -1), key=lambda v: round_up(needed, v) * time_of_a_multiply_add(v))
    return Microkernel((6, 4, 2) if vectors > 2 else (8, 4), vectors, lanes, numbers=numbers)


def tallest(device: DeviceInfo, shape: Microkernel) -> Microkernel:
    """For an A of constant pitch, whose rows need no register each. Few blocks would fill over 16."""
    height = min(6 * widest_panel(device) // shape.vectors, 16)
    return shape._replace(heights=(height, 8, 4)) if height > 8 else shape


def spread_pitch(size: int, lanes: int) -> int:
    """An odd number of vectors, so that rows which are read together lie in different cache sets."""
    return (ceil_div(size, lanes) | 1) * lanes


class Prefetch(NamedTuple):
    """What the microkernel asks the cache for, a cache line of each in every turn of its loop."""

    rows: bool = False  # of A, for the next tile
    panel: bool = False  # the K block that follows in a packed B. The tiles of a block share this.
    # All of that block even for few rows, whose speed memory sets. They take the lower tiles, which have
    # time to prefetch as many lines as they read.
    streams: bool = False


NO_PREFETCH = Prefetch()


class A(NamedTuple):
    start: Pointer
    rows: Any  # the distance between rows, or an index table of where each starts
    step: int  # from one k to the next


class B(NamedTuple):
    start: Pointer
    pitch: int  # between the vectors of a row
    step: int


class StreamedB(NamedTuple):
    """A block that a task has made for itself."""

    start: Pointer
    pitch: int
    step: int
    following: Pointer  # as many elements as the block has, which are to be prefetched


class C(NamedTuple):
    """For the plain epilogue. Its elements are reals."""

    start: Pointer
    rows: Any  # as in `A`


class Placement(NamedTuple):
    """What an epilogue is told about a tile."""

    top: int  # its first row
    rows: int  # that exist, from there on: perhaps more or fewer than MR
    is_first: bool  # of the K blocks
    is_last: bool


@lang.unrolled
def row_start(rows: Any, index: int) -> int:
    start: int = rows[index] if isinstance(rows, Pointer) else rows * index
    return start


@lang.unrolled
def load_row(source: Pointer, vectors: int, lanes: int) -> Row:
    return tuple(lang.load(source + j * lanes, lanes) for j in range(vectors))


@lang.unrolled
def store_row(target: Pointer, row: Sequence[Vec]) -> None:
    for j, vector in enumerate(row):
        lang.store(target + j * vector.lanes, vector)


@lang.unrolled
def added(row: Row, source: Pointer) -> Row:
    return tuple(vector + lang.load(source + j * vector.lanes, vector.lanes) for j, vector in enumerate(row))


def each_row(tile: Tile, at: Placement, finish: Callable[[int, Row], None]) -> None:
    """Calls `finish(index, row)` for the rows that exist."""
    for i, row in enumerate(tile):
        lang.when(i == 0 or i < at.rows, functools.partial(finish, at.top + i, row))


@lang.unrolled
def store_tile(c: C, tile: Tile, at: Placement) -> None:
    """The plain epilogue: the first K block overwrites C, and the others add to it."""

    def put(add: bool, index: int, row: Row) -> None:
        target = c.start + row_start(c.rows, index)
        store_row(target, added(row, target) if add else row)

    lang.branch(
        at.is_first,
        *(functools.partial(each_row, tile, at, functools.partial(put, add)) for add in (False, True)),
    )


class _Stream(NamedTuple):
    """A tile's share of B's next K block. The step is for each k."""

    start: Pointer
    step: int


def _microkernel(shape: Microkernel, height: int, ahead: Prefetch, is_padded: bool) -> Callable[..., Tile]:
    fetches_a, fetches_b, streams = ahead
    unroll, is_scaled = shape.unroll if height == shape.mr else 1, shape.numbers == "scaled"
    multiply_add = pairs.add_products if shape.has_pairs else lang.fma

    def zeros(rows: int) -> Tile:
        return ((lang.splat(0.0, shape.lanes),) * shape.vectors,) * rows

    @lang.unrolled
    def begin(a: A, top: int, rows: int) -> tuple[Tile, tuple[Pointer, ...]]:
        """Unless A is padded, rows past its last one repeat that."""
        starts = (
            row_start(a.rows, top + i if is_padded else lang.minimum(top + i, rows - 1))
            for i in range(height)
        )
        return zeros(height), tuple(a.start + start for start in starts)

    def operands(a_rows: Sequence[Pointer], a: A, b: B, segment: Segment, k: int) -> tuple[Any, Row]:
        b_row = b.start + (segment.b + k * b.step)
        columns = tuple(lang.load(b_row + j * b.pitch, shape.lanes) for j in range(shape.vectors))
        return (lang.splat(row[segment.a + k * a.step], shape.lanes) for row in a_rows), columns

    @lang.unrolled
    def add_outer_products(
        tile: Tile, a_rows: Sequence[Pointer], a: A, b: B, segment: Segment, first: int, count: int
    ) -> Tile:
        for k in (first + i for i in range(count)):
            factors, columns = operands(a_rows, a, b, segment, k)
            tile = tuple(
                tuple(map(functools.partial(multiply_add, factor), columns, totals))
                for factor, totals in zip(factors, tile, strict=True)
            )
        return tile

    @lang.unrolled
    def as_reals(tile: Tile, a_rows: Sequence[Pointer], a: A, b: B, segment: Segment) -> Tile:
        a_scales, b_scales = operands(a_rows, a, b, segment, segment.depth)
        return tuple(
            tuple(pairs.scaled(total, b_scale, a_scale) for total, b_scale in zip(row, b_scales, strict=True))
            for row, a_scale in zip(tile, a_scales, strict=True)
        )

    @lang.unrolled
    def padded(tile: Tile) -> Tile:
        return tile + zeros(shape.mr - height)

    @lang.unrolled
    def prefetch_row(top: Pointer, spacing: int, turn: int) -> None:
        """One of those below this tile, if they are spaced like its own."""
        prefetch(top + (height + turn % _PREFETCHED_ROWS) * spacing)

    @lang.unrolled
    def prefetch_panel(start: Pointer, step: int) -> None:
        lines = (
            ceil_div(shape.nr * itemsize(start.dtype), _LINE_BYTES) if streams and height < shape.mr else 1
        )
        for line in range(lines):
            prefetch(start + line * step // lines)

    @lang.device_func
    def microkernel(a: A, b: B, top: int, rows: int, segments: Any, count: int, stream: _Stream) -> Tile:
        (tile, a_rows), wanted = begin(a, top, rows), stream.start
        spacing = row_start(a.rows, min(top + 1, rows - 1)) - row_start(a.rows, top)
        if spacing % _ALIASING_PITCH == 0:
            spacing = 0
        for index in range(count):
            segment = _segment(segments, index)
            for turn in range(segment.depth // unroll):
                k = turn * unroll
                if fetches_a:
                    prefetch_row(a_rows[0] + (segment.a + k * a.step), spacing, turn)
                if fetches_b:
                    prefetch_panel(wanted, stream.step)
                    wanted += stream.step * unroll
                tile = add_outer_products(tile, a_rows, a, b, segment, k, unroll)
            if unroll > 1:
                for k in range(segment.depth // unroll * unroll, segment.depth):
                    tile = add_outer_products(tile, a_rows, a, b, segment, k, 1)
            if is_scaled:
                tile = as_reals(tile, a_rows, a, b, segment)
        return padded(tile)

    return microkernel


@lang.unrolled
def _segment(segments: Any, index: int) -> Segment:
    found: Segment = segments if isinstance(segments, Segment) else segments[index]
    return found


@lang.unrolled
def _following(b: B | StreamedB, end: int) -> Pointer:
    return b.following if isinstance(b, StreamedB) else b.start + end


@functools.cache
def macro_kernel(
    shape: Microkernel,
    epilogue: Callable[..., None] = store_tile,
    ahead: Prefetch = NO_PREFETCH,
    is_padded: bool = False,
) -> Callable[..., None]:
    """`multiply_block(a, b, c, rows, segments, count, is_first, is_last)` takes one K block.

    `segments` is a table of `count`, or a single one, as it must be for scaled pairs.
    `epilogue(c, tile, placement)` gets each tile. If A `is_padded`, MR rows may be read from any of its rows.
    """
    mr, (_, medium_height, low_height) = shape.mr, (*shape.heights, 0, 0)[:3]
    streams = ahead.streams
    tall, medium, low = (
        _microkernel(shape, height or mr, ahead, is_padded) for height in (mr, medium_height, low_height)
    )

    @lang.device_func
    def multiply_block(
        a: A, b: B, c: Any, rows: int, segments: Any, count: int, is_first: bool, is_last: bool
    ) -> None:
        # Up to four lower tiles still multiply faster than memory brings B.
        height = medium_height if streams and 0 < rows <= 4 * medium_height else mr
        # The tiles share out the prefetching of B's next K block: each takes `depth * step` elements of it.
        depth, step = 0, lang.blocks_in(b.step, max(lang.blocks_in(rows, height), 1))
        for index in range(count):
            depth += _segment(segments, index).depth
        following = _following(b, _segment(segments, 0).b + depth * b.step)
        for index in range(lang.blocks_in(rows, height)):
            top, stream = index * height, _Stream(start=following + index * depth * step, step=step)
            left = min(rows - top, height) if streams else rows - top
            if medium_height == 0 or left > medium_height:
                tile = tall(a, b, top, rows, segments, count, stream)
            elif low_height == 0 or left > low_height:
                tile = medium(a, b, top, rows, segments, count, stream)
            else:
                tile = low(a, b, top, rows, segments, count, stream)
            epilogue(c, tile, Placement(top=top, rows=left, is_first=is_first, is_last=is_last))

    return multiply_block


def multiplier(
    shape: Microkernel,
    epilogue: Callable[..., None] = store_tile,
    ahead: Prefetch = NO_PREFETCH,
    is_padded: bool = False,
) -> Callable[..., None]:
    """`multiply(a, b, c, rows, schedule, product)` takes all K blocks of one of a schedule's products."""
    multiply_block = macro_kernel(shape, epilogue, ahead, is_padded)

    @lang.device_func
    def multiply(a: A, b: B, c: Any, rows: int, schedule: Schedule, product: int) -> None:
        blocks = schedule.products[product]
        for index in range(blocks.start, blocks.stop):
            block = schedule.blocks[index]
            segments, count = schedule.segments + block.start, block.stop - block.start
            multiply_block(a, b, c, rows, segments, count, index == blocks.start, index == blocks.stop - 1)

    return multiply
