"""LSTM weights as panels for the CPU's tile: a vector from each quarter of the rows, so from each gate."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...lang import Item, Kernel, Pointer, blocks_in, kernel, minimum, splat, store, unravel, unrolled
from ...layout import Tensor
from ...plan import Plan, ceil_div
from ..copies import packed
from ..movers import mover
from ..tile import TileShape, accumulators
from ..work import my_tasks


def gate_tile(plan: Plan) -> TileShape:
    return TileShape(accumulators(plan) // 4, 4, plan.lanes)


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


@functools.cache
def _kernel(lanes: int) -> Kernel:
    move = mover(lanes, transposed=True)

    @kernel
    def pack_gates(item: Item, weight: Pointer, panels: Pointer, s: _Sizes) -> None:
        start, stop = my_tasks(item, s.directions * s.panels)
        for task in range(start, stop):
            direction, panel = unravel(task, (0, s.panels))
            for quarter in range(4):
                first, count = strip(quarter, panel, lanes, s.rows)
                target = panels + (task * s.inputs * 4 + quarter) * lanes
                for k in range(s.inputs if count < lanes else 0):
                    store(target + k * 4 * lanes, splat(0.0, lanes))
                move(
                    weight + (direction * s.rows + first) * s.inputs,
                    s.inputs,
                    (target, target),
                    4 * lanes,
                    count,
                    s.inputs,
                )

    return pack_gates


def pack_gates(plan: Plan, weight: Tensor) -> Tensor:
    """As [direction][panel][input][gate][lane], with zeros past the last unit."""
    directions, rows, inputs = weight.shape
    sizes = _Sizes(directions, panel_count(plan, rows), rows, inputs)
    tasks = directions * sizes.panels
    with plan.packing(weight, tasks * inputs * 4 * plan.lanes) as panels:
        plan.launch_workers(_kernel(plan.lanes), tasks, packed(plan, weight), panels, sizes=sizes)
    return panels
