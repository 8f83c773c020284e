"""Packs weights for the dense CPU kernel, as [group][panel][slab][input channel][output channel]."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...lang import Kernel, NdItem, Pointer, kernel, load, splat, store, unravel
from ...layout import Tensor
from ...plan import Plan, ceil_div, round_up
from ..blocks.copy.movers import mover
from ..blocks.epilogue import plain
from ..blocks.gemm.cpu.tile import TileShape
from ..blocks.work import my_tasks
from .phases import Slab, pack_columns

_TURNED_ROWS = 128  # pairs of an input channel and a tap that are turned at once, in the first-level cache


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[int, int, int]  # groups, panels and chunks of inputs
    chunk: int
    inputs: int
    outputs: int
    taps: int
    strides: tuple[int, ...]  # of groups, inputs and outputs


@functools.cache
def _kernel(shape: TileShape) -> Kernel:
    move, lanes, width = mover(shape.lanes, transposed=True), shape.lanes, shape.width

    @kernel
    def pack_panels(
        item: NdItem, weight: Pointer, table: Pointer, work: Pointer, packed: Pointer, s: _Sizes
    ) -> None:
        turned = work + item.get_global_id(0) * s.chunk * s.taps * width  # [input][tap][output]
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            group, panel, chunk = unravel(task, s.grid)
            first, outputs = chunk * s.chunk, min(width, s.outputs - panel * width)
            inputs = min(s.chunk, s.inputs - first)
            source = weight + group * s.strides[0] + first * s.strides[1] + panel * width * s.strides[2]
            for at in range(0, inputs * s.taps * width if outputs < width else 0, lanes):
                store(turned + at, splat(0.0, lanes))
            together = inputs if s.strides[1] == s.taps else 1
            for i in range(0, inputs, together):
                rows = turned + i * s.taps * width
                move(source + i * s.strides[1], s.strides[2], plain(rows), width, outputs, together * s.taps)
            for slab in range(s.taps):
                target = packed + (((group * s.grid[1] + panel) * s.taps + slab) * s.inputs + first) * width
                source_tap, sign = turned + table[2 * slab] * width, splat(table[2 * slab + 1])
                for i in range(inputs):
                    for at in range(0, width, lanes):
                        store(
                            target + i * width + at, load(source_tap + i * s.taps * width + at, lanes) * sign
                        )

    return pack_panels


def pack_panels(plan: Plan, weight: Tensor, slabs: Sequence[Slab], shape: TileShape) -> Tensor:
    """`slabs` are those of the first output channel."""
    (groups, inputs, outputs), window = weight.shape[:3], weight.pick([3, 4, 5])
    lowest, beyond = window.span()
    with plan.packing(weight, groups * inputs * round_up(outputs, shape.width) * len(slabs)) as packed:
        if beyond - lowest == window.size and not window.overlaps_itself():
            table = plan.table([(at - lowest, sign) for (at,), sign in slabs])
            _plan_turning(plan, weight.view(weight.shape, weight.strides, lowest), table, shape, packed)
        else:  # taps that lie apart
            panels = (range(outputs)[at : at + shape.width] for at in range(0, outputs, shape.width))
            columns = [
                Slab([at + o * weight.strides[2] for o in panel], sign)
                for panel in panels
                for (at,), sign in slabs
            ]
            pack_columns(plan, weight, columns, shape.width, packed)
    return packed


def _plan_turning(plan: Plan, weight: Tensor, table: Tensor, shape: TileShape, packed: Tensor) -> None:
    (groups, inputs, outputs), taps = weight.shape[:3], table.shape[0]
    chunk = ceil_div(_TURNED_ROWS, taps)
    grid = groups, ceil_div(outputs, shape.width), ceil_div(inputs, chunk)
    sizes = _Sizes(math.prod(grid), grid, chunk, inputs, outputs, taps, weight.strides[:3])
    work = plan.scratch((plan.workers(sizes.tasks), chunk * taps * shape.width))
    plan.launch_workers(_kernel(shape), sizes.tasks, weight, table, work, packed, sizes=sizes)
