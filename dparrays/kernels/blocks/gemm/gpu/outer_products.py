"""A weight's gradient is a sum of outer products over all pixels or steps: a GEMM with pixels for k.

    for each split of the pixels, group, and tile of rows (a tap and a channel of x) and columns (of y):
        a work-group runs `pipeline` over the split's pixels, and stores its tile of partial sums
    add the splits in a fixed order

With channels last, both operands arrive in aligned chunks however a tap shifts the pixels. It takes
2 operations for each weight and pixel. x is read once for each tap and tile of columns, and y once for each
tile of rows. If x is y, tiles whose columns all lie past their rows are left out, and hold anything.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..... import language as lang
from .....language import Divisor, Kernel, NdItem, Pointer
from .....language._hardware import start_copy
from .....layout import Shape, Space, Tensor
from .....planning.plan import Plan, ceil_div, round_up
from ...copy import plan_copy
from ...work import length_of
from .hopper import gathered as hopper_tiles
from .hopper import outer_products as hopper
from .pipeline import Fetch, pipeline
from .product import Product, in_chunks, merged_groups, operand_type, with_margins
from .splits import plan_total
from .tiles import Tile, choose_tile
from .unfolding import gains_by_unfolding, unfolded


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # splits, groups, tiles of rows, tiles of columns
    pixels: int
    pixel_grid: tuple[Divisor, ...]  # (n, d, h, w) of y
    share: int  # pixels of a split
    rows: int
    row_grid: tuple[Divisor, ...]  # the window's d, h and w, and channels in whole chunks
    columns: int
    x: Space
    padding: Space
    down_stride: Space
    dilation: Space
    steps: int
    is_symmetric: int
    lengths: int  # this and the rest are strides
    x_strides: Shape  # (group, n, d, h, w), like the next
    y_strides: Shape
    partial_strides: Shape  # (split, group, row)


class _Source(NamedTuple):
    x: Pointer
    y: Pointer
    lengths: Pointer
    taps: tuple[tuple[Space, int], ...]  # for each of the item's chunks of x: a shift, and where that leads
    left: int
    sizes: _Sizes


def _loader(tile: Tile, ragged: bool) -> tuple[Callable[..., tuple[tuple[Space, int], ...]], Fetch]:
    """An item copies the same few chunks of a line for pixel after pixel. Its cursor is a pixel."""
    across = max(tile.items // tile.depth, 8)
    rows, columns = (range(0, count, across * tile.chunk) for count in (tile.rows, tile.columns))

    @lang.unrolled
    def find_taps(member: int, top: int, s: _Sizes) -> tuple[tuple[Space, int], ...]:
        found = []
        for row in (top + member % across * tile.chunk + i for i in rows):
            *cell, channel = lang.unravel(lang.minimum(row, s.rows - tile.chunk), s.row_grid)
            shift = Space(*(s.padding[axis] - cell[axis] * s.dilation[axis] for axis in range(3)))
            spare = shift._replace(
                d=lang.where(row < s.rows, shift.d, s.x.d)
            )  # rows past the last fall outside x
            found.append((spare, lang.offset(shift, s.x_strides[2:]) + channel))
        return tuple(found)

    @lang.unrolled
    def fetch(stage: Pointer, first: int, member: int, source: _Source) -> int:
        (line, chunk), s = lang.div_mod(member, across), source.sizes
        for k in range(0, tile.depth, tile.items // across):
            n, *cell = lang.unravel(lang.minimum(first + line + k, s.pixels - 1), s.pixel_grid)
            present = (first + line + k < s.pixels) & (
                not ragged or cell[2] < length_of(source.lengths, n, s)
            )
            corner = [at * stride for at, stride in zip(cell, s.down_stride, strict=True)]
            target = stage + tile.place(chunk * tile.chunk, line + k)
            for row, (shift, skip) in zip(rows, source.taps, strict=True):
                d, h, w = (lang.inside(corner[axis] + shift[axis], s.x[axis]) for axis in range(3))
                start = lang.where(present & d & h & w, lang.offset((n, *corner), s.x_strides[1:]) + skip, 0)
                start_copy(target + tile.place(row, 0), source.x + start, present & d & h & w)
            for column in columns:
                channel = source.left + chunk * tile.chunk + column
                start = lang.offset((n, *cell), s.y_strides[1:]) + lang.where(channel < s.columns, channel, 0)
                ends = target + tile.place(tile.rows + column, 0), source.y + start
                copy = functools.partial(start_copy, *ends, present & (channel < s.columns))
                lang.when(columns.step <= tile.columns or chunk * tile.chunk < tile.columns, copy)
        return first + tile.depth

    return find_taps, fetch


@functools.cache
def _kernel(tile: Tile, ragged: bool, long: bool) -> Kernel:
    find_taps, fetch = _loader(tile, ragged)
    multiply_tile, local_bytes, pitch = pipeline(tile, fetch, long), tile.bytes, tile.result_pitch
    height, width, depth, items = tile.rows, tile.columns, tile.depth, tile.items

    @lang.kernel
    def weight_gradient(
        item: NdItem, x: Pointer, y: Pointer, lengths: Pointer, partials: Pointer, s: _Sizes
    ) -> None:
        member, memory = item.get_local_id(0), lang.local_memory(local_bytes)
        split, group, row_tile, column_tile = lang.unravel(item.get_group().get_group_id(0), s.grid)
        top, left, first = row_tile * height, column_tile * width, split * s.share
        if s.is_symmetric and top + height <= left:
            return
        source = _Source(
            x + group * s.x_strides[0],
            y + group * s.y_strides[0],
            lengths,
            find_taps(member, top, s),
            left,
            s,
        )
        multiply_tile(member, memory, lang.blocks_in(min(s.share, s.pixels - first), depth), first, source)
        for index in range(4 * member, height * width, 4 * items):
            row, column = lang.div_mod(index, width)
            if top + row < s.rows and left + column < s.columns:
                target = partials + (
                    lang.offset((split, group, top + row), s.partial_strides) + left + column
                )
                lang.store(target, lang.load(memory + (row * pitch + column), 4))

    return weight_gradient


def _share(plan: Plan, tile: Tile, tiles: int, pixels: int, most_splits: int) -> int:
    """Pixels for each split: the last wave of work-groups should be nearly full, and no sum long."""
    at_once = plan.device.compute_units * tile.resident
    fewest = min(ceil_div(pixels, tile.longest_sum), most_splits)
    counts = range(fewest, min(fewest + 4 * at_once // tiles + 1, most_splits) + 1)
    shares = [round_up(ceil_div(pixels, splits), tile.depth) for splits in counts]
    overhead = 8 * tile.depth  # storing a tile and adding it up take about as long as so many pixels
    return min(
        shares, key=lambda share: ceil_div(tiles * ceil_div(pixels, share), at_once) * (share + overhead)
    )


def _plan_partials(plan: Plan, product: Product, dtype: str) -> Tensor:
    """As (split, group, the window's d, h and w, k, column)."""
    (groups, *pixel_grid, columns), window = product.y.shape, [window.size for window in product.windows]
    x, lengths, is_symmetric = in_chunks(plan, product.x, dtype), product.lengths, product.x == product.y
    y = x if is_symmetric else in_chunks(plan, product.y, dtype)
    pixels, rows = math.prod(pixel_grid), math.prod(window) * x.shape[5]
    tile = hopper_tiles.choose_tile(plan, dtype, columns, product.precision)
    tile = tile or choose_tile(plan, dtype, columns, pixels, k_adjacent=False)
    tiles = groups, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    most_splits = 2 * (x.size + y.size) // (groups * rows * columns) + 1  # each holds a copy of the weights
    skipped = sum(left // tile.rows for left in range(0, columns, tile.columns)) if is_symmetric else 0
    share = _share(plan, tile, math.prod(tiles) - groups * skipped, pixels, most_splits)
    partials = plan.scratch((ceil_div(pixels, share), groups, *window, x.shape[5], round_up(columns, 4)))
    sizes = _Sizes(
        grid=tuple(map(lang.divisor, (partials.shape[0], *tiles))),
        pixels=pixels,
        pixel_grid=tuple(map(lang.divisor, pixel_grid)),
        share=share,
        rows=rows,
        row_grid=tuple(map(lang.divisor, (*window, x.shape[5]))),
        columns=columns,
        x=Space(*x.shape[2:5]),
        padding=product.padding,
        down_stride=product.down_stride,
        dilation=Space(*(window.dilation for window in product.windows)),
        steps=pixel_grid[3],
        is_symmetric=int(is_symmetric),
        lengths=lengths.strides[0] if lengths else 0,
        x_strides=x.strides[:5],
        y_strides=y.strides[:5],
        partial_strides=partials.pick([0, 1, 5]).strides,
    )
    x = with_margins(x, product.windows, product.padding, Space(*pixel_grid[1:]))
    multiply = _kernel(tile, lengths is not None, share > tile.longest_sum)
    work_groups = partials.shape[0] * math.prod(tiles)
    plan.launch_groups(
        multiply,
        work_groups,
        x,
        y,
        lengths or y,
        partials,
        sizes=sizes,
        size=tile.items,
        resident=tile.resident,
    )
    return partials


def plan_outer_products(plan: Plan, product: Product) -> None:
    """weight[g, tap, column, k] = sum over rows of y[g, row, column] * x[g, row + shift, k]

    That is the gradient of the product's weight, if y is that of its result. No window may have an up stride.
    """
    weight, dtype = product.weight, operand_type(plan, product, product.y)
    if not product.x.size or not product.y.size:
        plan_copy(plan, plan.filled(weight.shape), weight)
        return
    product, merged = merged_groups(product)
    pitch = 0  # from tap to tap along w, if those are unfolded into k
    if merged == 1 and gains_by_unfolding(product, dtype):
        (product, pitch), weight = unfolded(plan, product, dtype, whole=True), weight.flipped([3])
    tiling = hopper.find_tiling(plan, product, dtype)
    partials = hopper.plan_partials(plan, product, tiling) if tiling else _plan_partials(plan, product, dtype)
    split, group, d, h, w, k, column = partials.strides
    *_, columns, depth = weight.shape
    # Both as (group, member, column, k, d, h, w). Merged members lie on the partials' diagonal.
    total = weight.split(0, weight.shape[0] // merged).pick([0, 1, 5, 6, 2, 3, 4])
    strides = split, group, depth * k + columns * column, column, k, d, h, pitch * k or w
    plan_total(plan, partials.view((partials.shape[0], *total.shape), strides), total)
