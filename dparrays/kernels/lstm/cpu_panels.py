"""LSTM weights as panels for the CPU's tile: a vector from each quarter of the rows, so from each gate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    blocks_in,
    device_func,
    kernel,
    minimum,
    splat,
    store,
    unravel,
    unrolled,
)
from ...layout import Tensor
from ...plan import Plan, ceil_div
from ..blocks.copy import packed
from ..blocks.copy.movers import mover
from ..blocks.epilogue import plain
from ..blocks.gemm.cpu.tile import TileShape, accumulators, multiplier, store_tile, zero_tile
from ..blocks.work import my_tasks


class GateTile(NamedTuple):
    """Rows by a whole panel. With 16 registers, tall ones are taken in two halves."""

    rows: int
    lanes: int
    in_halves: bool

    @property
    def width(self) -> int:
        return 4 * self.lanes


def gate_tile(plan: Plan) -> GateTile:
    return GateTile(6, plan.lanes, accumulators(plan) < 24)


def panel_multiplier(tile: GateTile) -> Callable[[Sequence[Pointer], Pointer, int, Pointer], None]:
    """`multiply(rows, panel, depth, sums)`, where the rows have adjacent elements."""
    shape = TileShape(tile.rows, 2 if tile.in_halves and tile.rows > 2 else 4, tile.lanes)
    multiply, (height, vectors, lanes), part, width = multiplier(shape), shape, shape.width, tile.width

    @device_func
    def multiply_panel(rows: Sequence[Pointer], panel: Pointer, depth: int, sums: Pointer) -> None:
        for at in range(0, width, part):
            store_tile(
                sums + at,
                width,
                multiply(zero_tile(height, vectors, lanes), rows, 1, panel + at, width, depth),
            )

    return multiply_panel


def panel_count(plan: Plan, rows: int) -> int:
    return ceil_div(rows, 4 * plan.lanes)


@unrolled
def strip(quarter: int, panel: int, lanes: int, rows: int) -> tuple[int, int]:
    """The first of the weight's rows that one vector of a panel holds, and how many: perhaps none."""
    size = blocks_in(rows, 4)
    first = quarter * size + panel * lanes
    return first, minimum(minimum(size - panel * lanes, rows - first), lanes)


class _Sizes(NamedTuple):
    directions: int
    panels: int
    rows: int
    inputs: int
    strides: tuple[int, ...]


@functools.cache
def _kernel(lanes: int, by_row: bool) -> Kernel:
    """The weight has adjacent inputs if `by_row`, and otherwise adjacent rows."""
    move = mover(lanes, transposed=by_row)

    @kernel
    def pack_gates(item: NdItem, weight: Pointer, panels: Pointer, s: _Sizes) -> None:
        start, stop = my_tasks(item, s.directions * s.panels)
        for task in range(start, stop):
            direction, panel = unravel(task, (0, s.panels))
            for quarter in range(4):
                first, count = strip(quarter, panel, lanes, s.rows)
                target = panels + (task * s.inputs * 4 + quarter) * lanes
                for k in range(s.inputs if count < lanes else 0):
                    store(target + k * 4 * lanes, splat(0.0, lanes))
                source = weight + direction * s.strides[0] + first * s.strides[1]
                if by_row:
                    move(source, s.strides[1], plain(target), 4 * lanes, count, s.inputs)
                else:
                    move(source, s.strides[2], plain(target), 4 * lanes, s.inputs, count)

    return pack_gates


def pack_gates(plan: Plan, weight: Tensor) -> Tensor:
    """As [direction][panel][input][gate][lane], with zeros past the last unit."""
    directions, rows, inputs = weight.shape
    count, by_row = panel_count(plan, rows), weight.strides[1] != 1 or weight.strides[2] == 1
    with plan.packing(weight, directions * count * inputs * 4 * plan.lanes) as panels:
        weight = packed(plan, weight) if by_row else weight
        sizes = _Sizes(directions, count, rows, inputs, weight.strides)
        plan.launch_workers(_kernel(plan.lanes, by_row), directions * count, weight, panels, sizes=sizes)
    return panels
