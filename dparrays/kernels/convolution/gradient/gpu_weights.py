"""The weight gradient on a GPU: the matrix tile, with pixels as its depth.

Rows are pairs of a tap and an input channel, and columns are output channels. With channels last, both
arrive in aligned chunks however a tap shifts the pixels. Each work-group takes a share of the pixels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    barrier,
    blocks_in,
    carve,
    divisor,
    inside,
    kernel,
    local_memory,
    minimum,
    offset,
    unravel,
    unrolled,
    when,
    where,
)
from ....lang._hardware import await_copies, commit_copies, start_copy
from ....layout import Shape, Space
from ....plan import Plan, ceil_div
from ....problems import WeightGradient
from ...blocks.gemm.gpu import in_chunks, operand_type
from ...blocks.gemm.gpu.tiles import Tile, arithmetic, choose_tile
from ...blocks.work import length_of
from .splits import plan_weights

_LONGEST_SHARE = 1 << 13  # pixels, before a float32 sum drifts


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # splits, groups, tiles of rows, tiles of columns
    pixels: tuple[Divisor, ...]  # (n, d, h, w) of y
    taps: tuple[Divisor, ...]  # (d, h, w, input channel), with the channels in whole chunks
    total: int  # pixels
    share: int  # of a split
    rows: int
    inputs: int
    outputs: int
    x: Space
    lowest_shift: Space
    step: Space
    dilation: Space
    steps: int
    lengths: int  # this and the rest are strides
    x_strides: Shape  # (group, n, d, h, w), like the next
    y_strides: Shape
    partials: Shape


def _fetcher(tile: Tile) -> tuple[Callable[..., Any], Callable[..., None]]:
    """An item always copies the same few chunks of a line, for one pixel after another."""
    across = max(tile.items // tile.depth, 8)
    rows, columns = (range(0, count, across * tile.chunk) for count in (tile.rows, tile.columns))

    @unrolled
    def find_taps(item: int, top: int, s: _Sizes) -> Any:
        """For each of its chunks of x: the shift along each axis, and what that adds to an offset."""
        found = []
        for row in rows:
            *tap, c = unravel(minimum(top + item % across * tile.chunk + row, s.rows - tile.chunk), s.taps)
            shift = [s.lowest_shift[axis] + tap[axis] * s.dilation[axis] for axis in range(3)]
            found.append((*shift, offset(shift, s.x_strides[2:]) + c))
        return tuple(found)

    @unrolled
    def fetch(stage: Pointer, images: Any, taps: Any, item: int, left: int, first: int, s: _Sizes) -> None:
        (x, y, lengths), (line, chunk) = images, unravel(item, (0, across))
        for k in range(0, tile.depth, tile.items // across):
            n, *cell = unravel(minimum(first + line + k, s.total - 1), s.pixels)
            counts = (first + line + k < s.total) & (cell[2] < length_of(lengths, n, s))
            source = [at * step for at, step in zip(cell, s.step, strict=True)]
            target = stage + tile.place(chunk * tile.chunk, line + k)
            for row, (*shift, skip) in zip(rows, taps, strict=True):
                d, h, w = (inside(source[axis] + shift[axis], s.x[axis]) for axis in range(3))
                wanted = counts & d & h & w
                start_copy(
                    target + row, x + where(wanted, offset((n, *source), s.x_strides[1:]) + skip, 0), wanted
                )
            for column in columns:
                channel = left + chunk * tile.chunk + column
                start = offset((n, *cell), s.y_strides[1:]) + where(channel < s.outputs, channel, 0)
                copy = functools.partial(start_copy, target + (tile.rows + column), y + start, counts)
                when(columns.step <= tile.columns or chunk * tile.chunk < tile.columns, copy)

    return find_taps, fetch


@functools.cache
def _kernel(tile: Tile) -> Kernel:
    (begin, multiply, spill), (find_taps, fetch) = arithmetic(tile), _fetcher(tile)
    height, width, depth, items, dtype = tile.rows, tile.columns, tile.depth, tile.items, tile.dtype
    shared_bytes = tile.bytes
    result_pitch = tile.result_pitch
    ahead = tile.stages - 1
    pending = tile.stages - 2
    stage_size, stages_size = tile.stage_size, tile.stages * tile.stage_size

    @kernel
    def weight_gradient(
        item: NdItem, x: Pointer, y: Pointer, lengths: Pointer, partials: Pointer, s: _Sizes
    ) -> None:
        member, shared = item.get_local_id(0), local_memory(shared_bytes)
        split, group, top, left = unravel(item.get_group().get_group_id(0), s.grid)
        images = (x + group * s.x_strides[0], y + group * s.y_strides[0], lengths)
        top = top * height
        left = left * width
        stages, totals, taps, filling = carve(shared, 0, dtype), begin(), find_taps(member, top, s), 0
        steps = blocks_in(min(s.share, s.total - split * s.share), depth)
        for step in range(-ahead, steps):
            await_copies(pending)
            barrier()
            if step + ahead < steps:
                fetch(
                    stages + filling, images, taps, member, left, split * s.share + (step + ahead) * depth, s
                )
            commit_copies()
            filling = filling + stage_size if filling + stage_size < stages_size else 0
            if step >= 0:
                totals = multiply(totals, stages + filling, member)
        barrier()
        spill(totals, shared, member)
        barrier()
        for index in range(member, height * width, items):
            row, column = unravel(index, (0, width))
            tap, c = unravel(top + row, (0, s.taps[3]))
            if top + row < s.rows and c < s.inputs and left + column < s.outputs:
                partials[offset((split, group, c, tap, left + column), s.partials)] = shared[
                    row * result_pitch + column
                ]

    return weight_gradient


def plan_tiles(problem: WeightGradient, plan: Plan) -> None:
    conv, (groups, inputs, outputs, *taps), lengths = problem.conv, problem.conv.weight.shape, problem.lengths
    dtype, pixels = operand_type(plan, conv.x, conv.y), (conv.y.shape[0], *conv.y.shape[2:])
    x, y = (
        in_chunks(plan, image.split(1, groups).pick([1, 0, 3, 4, 5, 2]), dtype) for image in (conv.x, conv.y)
    )
    total, rows = math.prod(pixels), math.prod(taps) * x.shape[5]
    tile = choose_tile(plan, dtype, outputs, total)._replace(by_depth=True)
    tiles = groups, ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)
    wanted = max(2 * plan.device.compute_units // math.prod(tiles), ceil_div(total, _LONGEST_SHARE))
    most = (conv.x.size + conv.y.size) // conv.weight.size  # each split holds a copy of the weights
    share = ceil_div(total, max(min(wanted, most + 1), 1) * tile.depth) * tile.depth
    partials = plan.scratch((ceil_div(total, share), groups, inputs * math.prod(taps), outputs))
    grid = (partials.shape[0], *tiles)
    divisors = (tuple(map(divisor, numbers)) for numbers in (grid, pixels, (*taps, x.shape[5])))
    strides = lengths.strides[0], x.strides[:5], y.strides[:5], partials.split(2, inputs).strides
    sizes = _Sizes._make(
        (
            *divisors,
            total,
            share,
            rows,
            inputs,
            outputs,
            Space(*x.shape[2:5]),
            *problem.geometry,
            pixels[3],
            *strides,
        )
    )
    plan.launch_groups(
        _kernel(tile),
        math.prod(grid),
        x,
        y,
        lengths,
        partials,
        sizes=sizes,
        size=tile.items,
        resident=tile.resident,
    )
    plan_weights(plan, partials, conv.weight)
