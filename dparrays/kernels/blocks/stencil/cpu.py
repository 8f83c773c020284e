"""Stencils on a CPU. A tile is a column of vectors: the taps along w loop, and those along h share loads.

    for each block (of channels, or of a row), and each band (a column's height of rows) of it:
        for each tile along the band, in the order of memory:  compute it in registers, as `tiles.py` says

So each line of input and of results is one plain stream, and what depends on the band is worked out once.
The lanes are channels if those are last (`channel_tile`), and otherwise run along the row (`row_tile`).
A column of 7 under a window 3 high takes 9 loads for 21 multiply-adds. A single row is its own column.
Memory sees each array once. The limits on a tile's shape weigh its code's size against its speed, by timing.
"""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from .... import language as lang
from ....language import Kernel, NdItem
from ....layout import CHANNELS_FIRST, CHANNELS_LAST, Shape, Tensor, dense_strides
from ....planning.plan import Plan, Tasks, ceil_div
from ....problems import Window, Windows
from ..copy import image_order, packed, packed_result
from ..padding import finite_checker, plan_suspects
from ..work import first_tasks, next_tasks, streaming_tasks
from . import Arithmetic, Combiner, Stencil
from .cpu_reading import reading_channels, reading_rows
from .tiles import Operands, Span, Tile, operands_of, plain_function, tile_function

_VECTORS = 7  # of a column: they hide an addition's latency, and divide the sizes of ImageNet's networks
_BLOCK_WEIGHTS = 2048  # vectors, of the channels that go through the image together: for the L2 cache
_WIDEST_STRIDE, _MOST_PHASE_TAPS = 8, 256  # along a row
_FEWEST_CHANNELS = 8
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


def _column(
    window: Window, padding: int, size: int, stencil: Stencil, phases: int = 1, fewest: int = 1
) -> Span:
    """With a stride it is shorter, since it reads more lines, and a processor fetches only so many ahead.

    Pooling has no arithmetic to hide that behind, so there only overlapping windows gain by a second result.
    """
    stride = window.up_stride * window.down_stride
    pooled = 2 if window.size > stride else fewest
    vectors = _VECTORS if stride == 1 else 4 if stencil.weight else pooled
    span = Span.of(window, padding, max(vectors // (window.up_stride * phases * len(stencil.inputs)), 1))
    # Results a dilation apart share their inputs, if the axis has room for a few of them.
    interleaves = stride == 1 and size >= 4 * window.dilation and span.phases
    return span._replace(spacing=window.dilation) if interleaves else span


def row_tile(plan: Plan, stencil: Stencil) -> Tile:
    images, y, (deep, high, wide), padding = stencil[:4]
    is_small = high.size * wide.size <= 32 and high.up_stride * wide.up_stride <= 9  # enough to unroll whole
    repeats_rows = high.up_stride >= high.size > 1 and len(images) == 1  # which then have no load to share
    if y.shape[3] == 1 or repeats_rows or not (high.up_stride == 1 or is_small):
        # No column, but up to 8 vectors side by side.
        down, positions = Span(high), max(8 // (len(images) * wide.up_stride * wide.down_stride), 1)
    else:
        fewest = 2 if high.down_stride == 2 else 1  # to repay the work of finding a tile
        down, positions = _column(high, padding.h, y.shape[3], stencil, wide.up_stride, fewest), 1
    across = Span.of(wide, padding.w, positions, plan.lanes, is_small and wide.size <= 3 + wide.down_stride)
    reading = reading_rows(has_mask_registers=plan.device.vector_bytes >= 64)
    return Tile((Span(deep), down, across), plan.lanes, CHANNELS_FIRST, reading)


def channel_tile(plan: Plan, stencil: Stencil) -> Tile:
    _, y, (deep, high, wide), padding = stencil[:4]
    if y.shape[3] == 1:
        spans = Span(deep), Span(high), _column(wide, padding.w, y.shape[4], stencil)
    else:
        is_small_tiling = not stencil.weight and 1 < wide.size <= min(wide.down_stride, 3)
        across = Span.of(wide, padding.w, unroll=is_small_tiling)
        spans = Span(deep), _column(high, padding.h, y.shape[3], stencil), across
    return Tile(spans, plan.lanes, CHANNELS_LAST, reading_channels, y.shape[1] % plan.lanes > 0)


def zero_line(plan: Plan, tile: Tile, images: tuple[Tensor, ...], combiner: Combiner) -> tuple[Tensor, ...]:
    """A line of zeros, if that may be read in place of those beyond the border, which spares branches."""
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
    tasks: Tasks
    grid: Shape  # of tasks: the blocks of the tiles' last axis, and then their other axes
    block: int  # tiles of a task: vectors of channels whose weights stay in cache, or a stretch of a row
    tiles: int  # along the last axis
    suspects: Any  # the weights as one array, which is empty unless they may meet the padding


@lang.unrolled
def _next_line(line: Shape, grid: Shape) -> Shape:
    """Counts on as an odometer does, which spares dividing."""
    following, carry = [], 1
    for index, size in zip(line[::-1], grid[-2::-1], strict=True):
        wraps = index + carry == size
        following.append(lang.where(wraps, 0, index + carry))
        carry = lang.where(wraps, 1, 0)
    return tuple(following[::-1])


@functools.lru_cache(256)
def _kernel(tile: Tile, arithmetic: Arithmetic) -> Kernel:
    compute, write_plainly = tile_function(tile, arithmetic), plain_function(arithmetic)
    are_finite: Any = finite_checker(tile.lanes) if arithmetic.weighted else lang.unrolled(lambda _: True)

    @lang.kernel
    def stencil_tiles(item: NdItem, operands: Operands, s: _Sizes) -> None:
        if not are_finite(s.suspects):
            write_plainly(operands, (0, 0, 0, 0, 0), operands.shape, item.get_global_id(0), s.tasks.workers)
            return
        claimed, stop = first_tasks(item, s.tasks)
        while claimed < stop:
            start, at = claimed, lang.unravel(claimed, s.grid)
            line, first = at[:4], at[4]
            while start < stop:
                count, block = min(s.grid[4] - first, stop - start), line[0] * s.block
                for outer in range(first, first + count):
                    for inner in range(block, min(block + s.block, s.tiles)):
                        compute(operands, (line[1], line[2], line[3], outer, inner))
                line, first, start = _next_line(line, s.grid), 0, start + count
            claimed, stop = next_tasks(item, s.tasks, claimed)

    return stencil_tiles


def _plan_tiles(plan: Plan, tile: Tile, stencil: Stencil) -> None:
    y, (*others, tiles) = stencil.y, tile.grid(stencil.y.shape)
    taps = math.prod(ceil_div(window.size, window.up_stride) for window in stencil.windows)
    blocks = ceil_div(8 * plan.device.compute_units, math.prod(others))  # for eight tasks to a core
    block = ceil_div(tiles, blocks if tile.along_row else max(blocks, ceil_div(tiles * taps, _BLOCK_WEIGHTS)))
    grid = (ceil_div(tiles, block), *others)
    tasks = streaming_tasks(plan, math.prod(grid), y.size * ceil_div(taps, 4))  # 4 taps count as an element
    stencil = stencil._replace(inputs=tuple(with_lanes(plan, tile, image) for image in stencil.inputs))
    with ExitStack() as stack:

        def written(image: Tensor) -> Tensor:
            return (
                image
                if has_lanes(tile, image)
                else stack.enter_context(packed_result(plan, image, tile.order))
            )

        if residual := stencil.residual:
            residual = written(residual) if stencil.combiner.second else with_lanes(plan, tile, residual)
        operands = operands_of(plan, tile, stencil._replace(y=written(y), residual=residual))
        operands = operands._replace(zeros=zero_line(plan, tile, stencil.inputs, stencil.combiner))
        suspects = (
            plan_suspects(plan, stencil.as_convolution(), operands.weight.data) if stencil.weight else ()
        )
        sizes = _Sizes(tasks, grid, block, tiles, suspects)
        plan.launch_workers(_kernel(tile, stencil.arithmetic), tasks, operands, sizes=sizes)


def _fold_batch(stencil: Stencil, plan: Plan) -> Stencil:
    """With the batch last in memory, one sample of `channels * batch` channels."""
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
