"""The weight gradient on a GPU: the matrix tile, with pixels as its depth.

Rows are pairs of an input channel and a tap, and columns are output channels. Shifted pixels are not
aligned, so items fetch single elements. Each work-group takes a share of the pixels.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ...lang import (
    Divisor,
    Item,
    Kernel,
    Pointer,
    barrier,
    carve,
    divisor,
    inside,
    kernel,
    local_memory,
    minimum,
    offset,
    unravel,
    unrolled,
    where,
)
from ...layout import Axes, Shape, Space
from ...plan import Plan, ceil_div
from ...problems import Correlation
from ..gpu_product import operand_type
from ..gpu_product.tiles import Tile, arithmetic, choose_tile
from ..work import length_of
from .splits import plan_weights

_LONGEST_SHARE = 1 << 13  # pixels, before a float32 sum drifts


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # splits, groups, tiles of rows, tiles of columns
    pixels: tuple[Divisor, ...]  # (n, d, h, w) of y
    taps: tuple[Divisor, ...]  # (input channel, d, h, w)
    total: int  # pixels
    share: int  # of a split
    rows: int
    outputs: int
    x: Space
    lowest_shift: Space
    step: Space
    dilation: Space
    steps: int
    lengths: int  # this and the rest are strides
    x_strides: Axes
    y_strides: Axes
    partials: Shape


@functools.cache
def _kernel(tile: Tile) -> Kernel:
    (begin, multiply, spill), lines = arithmetic(tile), tile.items // tile.depth
    height, width, depth, items, dtype = tile.rows, tile.columns, tile.depth, tile.items, tile.dtype
    shared_bytes, result_pitch = tile.bytes, tile.result_pitch

    @unrolled
    def fetch(
        stage: Pointer, x: Pointer, y: Pointer, lengths: Pointer, at: tuple[int, ...], s: _Sizes
    ) -> None:
        item, group, top, left, first = at
        line, k = unravel(item, (0, depth))
        n, *cell = unravel(minimum(first + k, s.total - 1), s.pixels)
        counts = (first + k < s.total) & (cell[2] < length_of(lengths, n, s))
        values = []
        for row in range(0, height, lines):
            c, *tap = unravel(minimum(top + line + row, s.rows - 1), s.taps)
            source = [cell[a] * s.step[a] + s.lowest_shift[a] + tap[a] * s.dilation[a] for a in range(3)]
            d, h, w = map(inside, source, s.x)
            start = where(d & h & w, offset((n, group * s.taps[0].value + c, *source), s.x_strides), 0)
            values.append(where(counts & d & h & w, x[start], 0.0))
        for column in range(0, width, lines):
            channel = group * s.outputs + minimum(left + line + column, s.outputs - 1)
            values.append(where(counts, y[offset((n, channel, *cell), s.y_strides)], 0.0))
        for i, value in enumerate(values):
            stage[tile.place(line + i * lines, k)] = value

    @kernel
    def weight_gradient(
        item: Item, x: Pointer, y: Pointer, lengths: Pointer, partials: Pointer, s: _Sizes
    ) -> None:
        member, shared = item.get_local_id(0), local_memory(shared_bytes)
        split, group, top, left = unravel(item.get_group().get_group_id(0), s.grid)
        top, left, stage, totals = top * height, left * width, carve(shared, 0, dtype), begin()
        for first in range(split * s.share, min((split + 1) * s.share, s.total), depth):
            fetch(stage, x, y, lengths, (member, group, top, left, first), s)
            barrier()
            totals = multiply(totals, stage, member)
            barrier()
        spill(totals, shared, member)
        barrier()
        for index in range(member, height * width, items):
            row, column = unravel(index, (0, width))
            if top + row < s.rows and left + column < s.outputs:
                partials[offset((split, group, top + row, left + column), s.partials)] = shared[
                    row * result_pitch + column
                ]

    return weight_gradient


def plan_tiles(problem: Correlation, plan: Plan) -> None:
    conv, (groups, inputs, outputs, *taps), lengths = problem.conv, problem.conv.weight.shape, problem.lengths
    x, y, rows = conv.x, conv.y, inputs * math.prod(taps)
    pixels = (y.shape[0], *y.shape[2:])
    tile = choose_tile(plan, operand_type(plan, x, y), outputs, 1)._replace(stages=1)
    total = math.prod(pixels)
    tiles = groups, ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)
    wanted = max(2 * plan.device.compute_units // math.prod(tiles), ceil_div(total, _LONGEST_SHARE))
    splits = max(
        min(wanted, (x.size + y.size) // conv.weight.size // 2), 1
    )  # each holds a copy of the weights
    share = ceil_div(total, splits * tile.depth) * tile.depth
    partials = plan.scratch((ceil_div(total, share), groups, rows, outputs))
    grid = (partials.shape[0], *tiles)
    divisors = (tuple(map(divisor, numbers)) for numbers in (grid, pixels, (inputs, *taps)))
    strides = lengths.strides[0], Axes(*x.strides), Axes(*y.strides), partials.strides
    sizes = _Sizes._make(
        (*divisors, total, share, rows, outputs, Space(*x.shape[2:]), *problem.geometry, y.shape[4], *strides)
    )
    plan.launch_groups(_kernel(tile), math.prod(grid), x, y, lengths, partials, sizes=sizes, size=tile.items)
    plan_weights(plan, partials, conv.weight)
