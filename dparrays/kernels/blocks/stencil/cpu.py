"""Stencils on a CPU. A tile is a column of vectors: the taps along w loop, and those along h share loads.

    for each of this worker's bands (a column's height of rows):
        for each tile along the band, in the order of memory:  compute it

So each line of input and of results is one plain stream, and what depends on the band is worked out once.
The lanes are channels if those are last, and otherwise run along the row. A single row is its own column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ....dtypes import itemsize
from ....language import (
    Array,
    NdItem,
    Pointer,
    Vec,
    branch,
    every_nth,
    inside,
    kernel,
    lanes_between,
    load,
    load_between,
    maximum,
    minimum,
    offset,
    shuffle,
    splat,
    unravel,
    unrolled,
    where,
)
from ....language._hardware import either, load_masked, prefetch
from ....layout import CHANNELS_FIRST, CHANNELS_LAST, Shape, Tensor, dense_strides
from ....planning.plan import Plan, ceil_div
from ....problems import Window, Windows
from ..copy import image_order, packed, packed_result
from ..loops import Values
from ..work import my_tasks, worth_waking
from . import Combiner, Place, Stencil
from .tiles import Operands, Reader, Source, Span, Tile, operands_of, tile_function

_VECTORS = 7  # of a column: they hide an addition's latency, and divide the sizes of ImageNet's networks
_BLOCK_WEIGHTS = 2048  # vectors, of the channels that go through the image together
_WIDEST_STRIDE, _MOST_PHASE_TAPS = 8, 256  # along a row
_FEWEST_CHANNELS, _FEW_TAPS = 8, 4
_FETCHED_AHEAD = 1024  # elements
_LONGEST_ZERO_LINE = 1 << 18  # elements, which the plan keeps
_BATCH_LAST = (2, 3, 4, 1, 0)  # clDNN's yxfb: the batch then counts as further channels


def _has_batch_last(y: Tensor) -> bool:
    return y.shape[0] > 1 and y.is_dense(_BATCH_LAST)


def refuse_rows(y: Tensor, windows: Windows) -> str | None:
    wide = windows[2]
    if wide.up_stride * wide.down_stride > _WIDEST_STRIDE or (
        wide.up_stride > 1 and wide.size > _MOST_PHASE_TAPS
    ):
        return f"it unrolls a row's stride up to {_WIDEST_STRIDE}, with up to {_MOST_PHASE_TAPS} taps"
    if (image_order(y) == CHANNELS_LAST or _has_batch_last(y)) and not refuse_channels(y):
        return "the result has its channels or its batch last"
    return None


def refuse_channels(y: Tensor) -> str | None:
    few = y.shape[1] * (y.shape[0] if _has_batch_last(y) else 1) < _FEWEST_CHANNELS
    return f"fewer than {_FEWEST_CHANNELS} channels would leave most lanes idle" if few else None


def _read_line(
    source: Source, exists: Any, starts: Sequence[int], read: Callable[[list[Pointer]], Values], lanes: int
) -> Values:
    """`read` gets the start of a line in each image. For one beyond the border, zeros cost no branch."""
    lines = [image.data + start for image, start in zip(source.images, starts, strict=True)]
    if source.zeros:
        return read([either(exists, lines[0], source.zeros[0])])
    border = tuple(splat(value, lanes) for value in source.combiner.border)
    return branch(exists, lambda: tuple(splat(value, lanes) for value in read(lines)), lambda: border)


def _reading_channels(tile: Tile, source: Source, use: Callable[[Reader], Values]) -> Values:
    (_, high, wide), at, size = tile.spans, source.corner, source.images[0].shape
    count, corner = tile.channels_left(at.c, size.c), at._replace(c=0, w=at.w if wide.overhangs else 0)

    def read(i: int, j: int) -> Values:
        def prepared(lines: list[Pointer]) -> Values:
            shifts = (at.c + (0 if wide.overhangs else at.w * image.strides.w) for image in source.images)
            values = tuple(
                load(line + shift, tile.lanes, count) for line, shift in zip(lines, shifts, strict=True)
            )
            place = Place(at.d, at.h + i, at.w + j, tile.lanes, 0)
            return source.combiner.prepare(values, place, source.context)

        exists = (not high.overhangs or _inside(at.h + i, size.h)) & (
            not wide.overhangs or _inside(at.w + j, size.w)
        )
        starts = [
            offset(corner, image.strides) + offset((i, j), image.strides[3:]) for image in source.images
        ]
        return _read_line(source, exists, starts, prepared, tile.lanes)

    return use(read)


def _inside(index: int, size: int) -> bool:
    return inside(index, maximum(size, 0))  # which lets LLVM make it one comparison


def _load_edge(image: Array, at: int, lanes: int, start: int, stop: int) -> Vec:
    """For types that the processor cannot mask: lanes outside the row are read too, if the array has them."""
    reaches = [(size - 1) * stride for size, stride in zip(image.shape, image.strides, strict=True)]
    safe = (at >= sum(minimum(r, 0) for r in reaches)) & (
        at + lanes - 1 <= sum(maximum(r, 0) for r in reaches)
    )
    return branch(
        safe, lambda: load(image.data + at, lanes), lambda: load_between(image.data + at, lanes, start, stop)
    )


def _reading_rows(
    has_mask_registers: bool, tile: Tile, source: Source, use: Callable[[Reader], Values]
) -> Values:
    (_, high, wide), at, size, lanes = tile.spans, source.corner, source.images[0].shape, tile.lanes
    combiner, stride, columns = source.combiner, wide.window.down_stride, [j for j, _, _ in wide.links]
    has_masks = has_mask_registers or all(itemsize(image.data.dtype) >= 4 for image in source.images)
    source, is_column = source if has_masks else source._replace(zeros=()), wide.positions == 1

    @functools.cache
    def mask(j: int) -> Vec:
        return lanes_between(-(at.w + j), size.w - (at.w + j), lanes)

    def adjacent(is_whole: bool, i: int, j: int) -> Values:
        starts = [offset(at[:4], image.strides[:4]) + i * image.strides.h for image in source.images]
        wanted = None if is_whole else mask(j)

        def load_one(line: Pointer, image: Array, start: int) -> Vec:
            if high.window.down_stride > 1 and j == min(columns):  # the processor foresees these lines badly
                prefetch(line + (at.w + j + _FETCHED_AHEAD))
            if wanted is None:
                return load(line + (at.w + j), lanes)
            if has_masks:
                return load_masked(line + (at.w + j), wanted)
            return _load_edge(image, start + at.w + j, lanes, -(at.w + j), size.w - (at.w + j))

        def prepared(lines: list[Pointer]) -> Values:
            values = tuple(map(load_one, lines, source.images, starts))
            values = combiner.prepare(values, Place(at.d, at.h + i, at.w + j, lanes, 1), source.context)
            if is_whole or (has_masks and combiner.has_zero_border):
                return values
            return tuple(where(wanted, *pair) for pair in zip(values, combiner.border, strict=True))

        exists = (is_whole and is_column) or not high.overhangs or _inside(at.h + i, size.h)
        return _read_line(source, exists, starts, prepared, lanes)

    def run_start(j: int) -> int:
        """With a stride, neighbouring taps share a run of vectors. The last run ends with the last tap."""
        return min(j - (j - min(columns)) % stride, max(max(columns) - stride + 1, min(columns)))

    def reader(is_whole: bool) -> Reader:
        cached = functools.cache(functools.partial(adjacent, is_whole))

        def read(i: int, j: int) -> Values:
            runs = zip(*(cached(i, run_start(j) + k * lanes) for k in range(stride)), strict=True)
            return tuple(every_nth(_without_first(run, j - run_start(j))) for run in runs)

        return read

    # A column's vectors share their masks. It has a version without any where they cost more than the taps.
    if is_column and combiner.has_zero_border and (has_mask_registers or wide.taps > _FEW_TAPS):
        return use(reader(False))
    is_whole = (at.w + min(columns) >= 0) & (at.w + run_start(max(columns)) + lanes * stride <= size.w)
    if is_column and high.overhangs:
        rows = [i for i, _, _ in high.links]
        is_whole &= (at.h + min(rows) >= 0) & (at.h + max(rows) < size.h)
    return branch(is_whole, lambda: use(reader(True)), lambda: use(reader(False)))


def _without_first(run: Values, skip: int) -> Values:
    """Of vectors laid end to end. What moves in at the far end means nothing."""
    lanes = range(skip, skip + run[0].lanes)
    return tuple(shuffle(a, b, lanes) for a, b in zip(run, (*run[1:], run[-1]), strict=True)) if skip else run


def _column(
    window: Window, padding: int, size: int, stencil: Stencil, phases: int = 1, fewest: int = 1
) -> Span:
    """A stride needs more lines, each a stream for the processor to fetch ahead. Pooling waits for those."""
    stride = window.up_stride * window.down_stride
    pooled = 2 if window.size > stride else fewest
    vectors = _VECTORS if stride == 1 else 4 if stencil.weight else pooled
    span = Span.of(window, padding, max(vectors // (window.up_stride * phases * len(stencil.inputs)), 1))
    shares = stride == 1 and size >= 4 * window.dilation and span.phases
    return span._replace(spacing=window.dilation) if shares else span


def row_tile(plan: Plan, stencil: Stencil) -> Tile:
    images, y, (deep, high, wide), padding = stencil[:4]
    is_small = high.size * wide.size <= 32 and high.up_stride * wide.up_stride <= 9
    repeats_rows = high.up_stride >= high.size > 1 and len(images) == 1  # which then have no load to share
    if y.shape[3] == 1 or repeats_rows or not (high.up_stride == 1 or is_small):
        down, positions = Span(high), max(8 // (len(images) * wide.up_stride * wide.down_stride), 1)
    else:
        fewest = 2 if high.down_stride == 2 else 1  # to repay the work of finding a tile
        down, positions = _column(high, padding.h, y.shape[3], stencil, wide.up_stride, fewest), 1
    across = Span.of(wide, padding.w, positions, plan.lanes, is_small and wide.size <= 3 + wide.down_stride)
    reading = functools.partial(_reading_rows, plan.device.vector_bytes >= 64)
    return Tile((Span(deep), down, across), plan.lanes, CHANNELS_FIRST, reading)


def channel_tile(plan: Plan, stencil: Stencil) -> Tile:
    _, y, (deep, high, wide), padding = stencil[:4]
    if y.shape[3] == 1:
        spans = Span(deep), Span(high), _column(wide, padding.w, y.shape[4], stencil)
    else:
        is_small_tiling = not stencil.weight and 1 < wide.size <= min(wide.down_stride, 3)
        across = Span.of(wide, padding.w, unroll=is_small_tiling)
        spans = Span(deep), _column(high, padding.h, y.shape[3], stencil), across
    return Tile(spans, plan.lanes, CHANNELS_LAST, _reading_channels, y.shape[1] % plan.lanes > 0)


def zero_line(plan: Plan, tile: Tile, images: tuple[Tensor, ...], combiner: Combiner) -> tuple[Tensor, ...]:
    """To stand in for the lines beyond the border, if it may."""
    (_, high, wide), x = tile.spans, images[0]
    low, stop = x.pick([4] if tile.along_row else [1] if wide.overhangs else [1, 4]).span()
    wanted = high.overhangs or (wide.overhangs and not tile.along_row)
    if not (wanted and combiner.has_zero_border and len(images) == 1 and stop - low <= _LONGEST_ZERO_LINE):
        return ()
    zeros = plan.table(np.zeros((stop - low) * x.itemsize), "uint8")
    return (Tensor(zeros.buffer, x.dtype, (stop,), (1,), zeros.offset // x.itemsize - low),)


def has_lanes(tile: Tile, image: Tensor) -> bool:
    return image.strides[tile.order[-1]] == 1 or image.shape[tile.order[-1]] == 1


def with_lanes(plan: Plan, tile: Tile, image: Tensor) -> Tensor:
    return image if has_lanes(tile, image) else packed(plan, image, tile.order)


class _Sizes(NamedTuple):
    tasks: int
    grid: Shape  # the blocks of the tiles' last axis, and their other axes
    block: int
    tiles: int  # along the last axis


@unrolled
def _next_line(line: Shape, grid: Shape) -> Shape:
    """Counts on as an odometer does, which spares dividing."""
    following, carry = [], 1
    for index, size in zip(line[::-1], grid[-2::-1], strict=True):
        wraps = index + carry == size
        following.append(where(wraps, 0, index + carry))
        carry = where(wraps, 1, 0)
    return tuple(following[::-1])


def _plan_tiles(plan: Plan, tile: Tile, stencil: Stencil) -> None:
    compute = tile_function(tile, stencil)

    @kernel
    def stencil_tiles(item: NdItem, operands: Operands, s: _Sizes) -> None:
        start, stop = my_tasks(item, s.tasks)
        at = unravel(start, s.grid)
        line, first = at[:4], at[4]
        while start < stop:
            count, block = min(s.grid[4] - first, stop - start), line[0] * s.block
            for outer in range(first, first + count):
                for inner in range(block, min(block + s.block, s.tiles)):
                    compute(operands, (line[1], line[2], line[3], outer, inner))
            line, first, start = _next_line(line, s.grid), 0, start + count

    y, (*others, tiles) = stencil.y, tile.grid(stencil.y.shape)
    taps = math.prod(ceil_div(window.size, window.up_stride) for window in stencil.windows)
    blocks = ceil_div(8 * plan.device.compute_units, math.prod(others))
    block = ceil_div(tiles, blocks if tile.along_row else max(blocks, ceil_div(tiles * taps, _BLOCK_WEIGHTS)))
    grid = (ceil_div(tiles, block), *others)
    sizes = _Sizes(math.prod(grid), grid, block, tiles)
    stencil = stencil._replace(
        inputs=tuple(with_lanes(plan, tile, image) for image in stencil.inputs),
        residual=stencil.residual and with_lanes(plan, tile, stencil.residual),
    )
    with ExitStack() as stack:
        y = y if has_lanes(tile, y) else stack.enter_context(packed_result(plan, y, tile.order))
        operands = operands_of(plan, tile, stencil._replace(y=y))
        operands = operands._replace(zeros=zero_line(plan, tile, stencil.inputs, stencil.combiner))
        work = y.size * ceil_div(taps, 4)
        plan.launch_workers(stencil_tiles, worth_waking(sizes.tasks, work), operands, sizes=sizes)


def _fold_batch(stencil: Stencil, plan: Plan) -> Stencil:
    batch, channels = stencil.y.shape[:2]

    def folded(image: Tensor) -> Tensor:
        image, shape = packed(plan, image, _BATCH_LAST), (1, channels * batch, *image.shape[2:])
        return image.view(shape, dense_strides(shape, CHANNELS_LAST))

    def repeated(parameter: Tensor | None) -> Tensor | None:
        if not parameter:
            return None
        (stride, *strides), taps = parameter.strides, parameter.shape[1:]
        copy = packed(plan, parameter.view((channels, batch, *taps), (stride, 0, *strides)))
        return copy.reshaped((channels * batch, *taps))

    return stencil._replace(
        inputs=tuple(map(folded, stencil.inputs)),
        y=folded(stencil.y),
        residual=stencil.residual and folded(stencil.residual),
        weight=repeated(stencil.weight),
        bias=repeated(stencil.bias),
    )


def plan_rows(stencil: Stencil, plan: Plan) -> None:
    _plan_tiles(plan, row_tile(plan, stencil), stencil)


def plan_channels(stencil: Stencil, plan: Plan) -> None:
    stencil = _fold_batch(stencil, plan) if _has_batch_last(stencil.y) else stencil
    _plan_tiles(plan, channel_tile(plan, stencil), stencil)
