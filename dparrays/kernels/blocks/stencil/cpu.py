"""Stencils on a CPU. Each worker takes a run of tiles, in the order of memory.

With channels first, the lanes run along a row, and a tile is a column of vectors: the taps along w loop, and
those along h share their loads. With channels last, the lanes are channels, and a tile is part of a row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from ....lang import (
    Array,
    NdItem,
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
from ....layout import CHANNELS_FIRST, CHANNELS_LAST, Shape, Space, Tensor, dense_strides
from ....plan import Plan
from ....problems import Windows
from ..copy import image_order, packed, packed_result
from ..loops import Values
from ..work import my_tasks
from . import Place, Stencil, unchanged
from .tiles import Operands, Reader, Source, Span, Tile, operands_of, tile_function

_VECTORS = 8  # of results in a tile: enough to hide an addition's latency
_WIDEST_STRIDE, _MOST_PHASE_TAPS = 8, 256  # along a row
_FEWEST_CHANNELS = 8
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


def _or_border(is_inside: bool, read: Callable[[], Values], source: Source, lanes: int) -> Values:
    border = tuple(splat(value, lanes) for value in source.combiner.border)
    return branch(is_inside, lambda: tuple(splat(value, lanes) for value in read()), lambda: border)


def _reading_channels(tile: Tile, source: Source, use: Callable[[Reader], Values]) -> Values:
    (_, high, wide), at, size = tile.spans, source.corner, source.images[0].shape
    count, corners = tile.channels_left(at.c, size.c), [image.at(*at) for image in source.images]

    def read(i: int, j: int) -> Values:
        def prepared() -> Values:
            places = (
                first + offset((i, j), image.strides[3:])
                for first, image in zip(corners, source.images, strict=True)
            )
            values = tuple(load(place, tile.lanes, count) for place in places)
            return source.combiner.prepare(
                values, Place(at.d, at.h + i, at.w + j, tile.lanes, 0), source.context
            )

        in_height = not high.overhangs or inside(at.h + i, size.h)
        return _or_border(
            in_height & (not wide.overhangs or inside(at.w + j, size.w)), prepared, source, tile.lanes
        )

    return use(read)


def _load_edge(image: Array, at: int, lanes: int, start: int, stop: int) -> Vec:
    """For types that the processor cannot mask: lanes outside the row are read too, if the array has them."""
    reaches = [(size - 1) * stride for size, stride in zip(image.shape, image.strides, strict=True)]
    safe = (at >= sum(minimum(r, 0) for r in reaches)) & (
        at + lanes - 1 <= sum(maximum(r, 0) for r in reaches)
    )
    return branch(
        safe, lambda: load(image.data + at, lanes), lambda: load_between(image.data + at, lanes, start, stop)
    )


def _reading_rows(has_masks: bool, tile: Tile, source: Source, use: Callable[[Reader], Values]) -> Values:
    (_, high, wide), at, size, lanes = tile.spans, source.corner, source.images[0].shape, tile.lanes
    combiner, stride, columns = source.combiner, wide.window.down_stride, [j for j, _, _ in wide.links]
    corners = [offset(at[:4], image.strides[:4]) + at.w for image in source.images]

    def adjacent(is_whole: bool, i: int, j: int) -> Values:
        start, stop = -(at.w + j), size.w - (at.w + j)

        def load_one(image: Array, first: int) -> Vec:
            place = first + i * image.strides.h + j
            if is_whole:
                return load(image.data + place, lanes)
            return (
                load_between(image.data + place, lanes, start, stop)
                if has_masks
                else _load_edge(image, place, lanes, start, stop)
            )

        def prepared() -> Values:
            values = tuple(map(load_one, source.images, corners))
            values = combiner.prepare(values, Place(at.d, at.h + i, at.w + j, lanes, 1), source.context)
            if is_whole or (has_masks and combiner.prepare is unchanged and not any(combiner.border)):
                return values
            return tuple(
                where(lanes_between(start, stop, lanes), *pair)
                for pair in zip(values, combiner.border, strict=True)
            )

        return _or_border(not high.overhangs or inside(at.h + i, size.h), prepared, source, lanes)

    def reader(is_whole: bool) -> Reader:
        cached = functools.cache(functools.partial(adjacent, is_whole))

        def read(i: int, j: int) -> Values:
            """With a stride, neighbouring taps pick their lanes from the same vectors."""
            skip = (j - min(columns)) % stride
            runs = zip(*(cached(i, j - skip + k * lanes) for k in range(stride)), strict=True)
            return tuple(every_nth(_without_first(run, skip)) for run in runs)

        return read

    if wide.positions == 1:  # a column's vectors share their masks
        return use(reader(False))
    is_whole = (at.w + min(columns) >= 0) & (at.w + max(columns) + lanes * stride <= size.w)
    return branch(is_whole, lambda: use(reader(True)), lambda: use(reader(False)))


def _without_first(run: Values, skip: int) -> Values:
    """Of vectors laid end to end. What moves in at the far end means nothing."""
    lanes = range(skip, skip + run[0].lanes)
    return tuple(shuffle(a, b, lanes) for a, b in zip(run, (*run[1:], run[-1]), strict=True)) if skip else run


def row_tile(plan: Plan, images: tuple[Tensor, ...], y: Tensor, windows: Windows, padding: Space) -> Tile:
    deep, high, wide = windows
    vectors = max(_VECTORS // (wide.up_stride * len(images)), 1)
    is_small = high.size * wide.size <= 32 and high.up_stride * wide.up_stride <= 9
    if y.shape[3] == 1 or not (high.up_stride == 1 or is_small):
        down, positions = Span(high), max(vectors // wide.down_stride, 1)
    else:
        down, positions = Span.of(high, padding.h, max(vectors // high.up_stride, 1)), 1
    across = Span.of(wide, padding.w, positions, plan.lanes, unroll=wide.size <= 4 and is_small)
    has_masks = plan.device.vector_bytes >= 64 or all(image.itemsize >= 4 for image in images)
    return Tile(
        (Span(deep), down, across), plan.lanes, CHANNELS_FIRST, functools.partial(_reading_rows, has_masks)
    )


def channel_tile(plan: Plan, images: tuple[Tensor, ...], y: Tensor, windows: Windows, padding: Space) -> Tile:
    deep, high, wide = windows
    is_small = high.size > 1 and high.size * wide.size <= 9 * high.up_stride * wide.up_stride <= 81
    down = Span.of(high, padding.h, unroll=is_small)
    across = Span.of(wide, padding.w, max(_VECTORS // (down.extent * wide.up_stride * len(images)), 1))
    return Tile(
        (Span(deep), down, across), plan.lanes, CHANNELS_LAST, _reading_channels, y.shape[1] % plan.lanes > 0
    )


def has_lanes(tile: Tile, image: Tensor) -> bool:
    return image.strides[tile.order[-1]] == 1 or image.shape[tile.order[-1]] == 1


def with_lanes(plan: Plan, tile: Tile, image: Tensor) -> Tensor:
    return image if has_lanes(tile, image) else packed(plan, image, tile.order)


class _Sizes(NamedTuple):
    tiles: int
    grid: Shape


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
        start, stop = my_tasks(item, s.tiles)
        at = unravel(start, s.grid)
        line, first = at[:4], at[4]
        while start < stop:
            count = min(s.grid[4] - first, stop - start)
            for last in range(first, first + count):
                compute(operands, (line[0], line[1], line[2], line[3], last))
            line, first, start = _next_line(line, s.grid), 0, start + count

    y, grid = stencil.y, tile.grid(stencil.y.shape)
    stencil = stencil._replace(
        inputs=tuple(with_lanes(plan, tile, image) for image in stencil.inputs),
        residual=stencil.residual and with_lanes(plan, tile, stencil.residual),
    )
    with ExitStack() as stack:
        y = y if has_lanes(tile, y) else stack.enter_context(packed_result(plan, y, tile.order))
        operands, sizes = operands_of(plan, tile, stencil._replace(y=y)), _Sizes(math.prod(grid), grid)
        plan.launch_workers(stencil_tiles, sizes.tiles, operands, sizes=sizes)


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
    _plan_tiles(plan, row_tile(plan, *stencil[:4]), stencil)


def plan_channels(stencil: Stencil, plan: Plan) -> None:
    stencil = _fold_batch(stencil, plan) if _has_batch_last(stencil.y) else stencil
    _plan_tiles(plan, channel_tile(plan, *stencil[:4]), stencil)
