"""LSTM weights as panels for the CPU's tile: one vector of hidden units by the four gates."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...lang import Item, Kernel, Pointer, kernel, splat, store, unravel
from ...layout import Tensor
from ...plan import Plan, ceil_div
from ..copies import packed
from ..movers import mover
from ..tile import TileShape, accumulators
from ..work import my_tasks


def gate_tile(plan: Plan) -> TileShape:
    return TileShape(accumulators(plan) // 4, 4, plan.lanes)


class _Sizes(NamedTuple):
    directions: int
    panels: int
    hidden: int
    inputs: int


@functools.cache
def _kernel(lanes: int) -> Kernel:
    move = mover(lanes, transposed=True)

    @kernel
    def pack_gates(item: Item, weight: Pointer, panels: Pointer, s: _Sizes) -> None:
        start, stop = my_tasks(item, s.directions * s.panels)
        for task in range(start, stop):
            direction, panel = unravel(task, (0, s.panels))
            target, units = (panels + task * s.inputs * 4 * lanes, min(lanes, s.hidden - panel * lanes))
            if units < lanes:
                for vector in range(4 * s.inputs):
                    store(target + vector * lanes, splat(0.0, lanes))
            for gate in range(4):
                rows = weight + ((4 * direction + gate) * s.hidden + panel * lanes) * s.inputs
                strip = target + gate * lanes
                move(rows, s.inputs, (strip, strip), 4 * lanes, units, s.inputs)

    return pack_gates


def pack_gates(plan: Plan, weight: Tensor) -> Tensor:
    """As [direction][panel][input][gate][lane], with zeros past the last unit."""
    directions, rows, inputs = weight.shape
    sizes = _Sizes(directions, ceil_div(rows // 4, plan.lanes), rows // 4, inputs)
    tasks = directions * sizes.panels
    with plan.packing(weight, tasks * inputs * 4 * plan.lanes) as panels:
        plan.launch_workers(_kernel(plan.lanes), tasks, packed(plan, weight), panels, sizes=sizes)
    return panels
