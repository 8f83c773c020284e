"""The LSTM's recurrence in reverse: from the gradient of y and the last state to that of the gates."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    Vec,
    barrier,
    device_func,
    fma,
    kernel,
    load,
    minimum,
    private_array,
    splat,
    store,
    unravel,
    unrolled,
    where,
)
from ...layout import Tensor
from ...plan import Plan, ceil_div
from ...problems import Cell
from ..blocks.copy import packed
from ..blocks.work import length_of, my_tasks
from .cell import time_of
from .cell_gradient import Operands, Sizes, gates_at, retreat_function
from .cpu_panels import GateTile, gate_tile, pack_gates, panel_count, strip
from .cpu_recurrence import WIDEST_SLICE, product_function, slice_size


@functools.cache
def _sequence_kernel(cell: Cell, items: int) -> Kernel:
    retreat, block = retreat_function(cell, 1), 1 if items == 1 else 16

    @unrolled
    def add_block(total: Vec, gates: Pointer, column: Pointer, first: int, s: Sizes) -> Vec:
        for row in (first + i for i in range(block)):
            nearest = minimum(row, 4 * s.hidden - 1)
            total = where(row == nearest, fma(gates[nearest], column[nearest * s.hidden], total), total)
        return total

    @kernel
    def retrace(item: NdItem, o: Operands, weight: Pointer, s: Sizes) -> None:
        member, index = item.get_local_id(0), item.get_group().get_group_id(0)
        direction, sequence = unravel(index, (0, s.batch))
        length, weights = length_of(o.lengths, sequence, s), weight + direction * 4 * s.hidden * s.hidden
        for step in range(length - 1, -1, -1):
            time = time_of(step, length, direction, s)
            for unit in range(member, s.hidden, items):
                retreat(o, (sequence, time, direction, unit), s)
            barrier(True)
            gates = o.gates + gates_at(sequence, time, direction, s)
            for unit in range(member, s.hidden, items):
                total = splat(0.0)
                for first in range(0, 4 * s.hidden, block):
                    total = add_block(total, gates, weights + unit, first, s)
                o.h[index * s.hidden + unit] = total

    return retrace


def plan_by_sequence(plan: Plan, cell: Cell, operands: Any, weight: Tensor, sizes: Sizes) -> None:
    """A work-group for each sequence and direction. With one item each, it is the reference."""
    items = plan.group_size if plan.for_gpu else 1
    retrace = _sequence_kernel(cell, items)
    plan.launch_groups(
        retrace, sizes.directions * sizes.batch, operands, packed(plan, weight), sizes=sizes, size=items
    )


class _Slices(NamedTuple):
    lstm: Sizes
    count: int  # type: ignore[assignment]
    size: int
    panels: int


@functools.cache
def _slice_kernel(shape: GateTile, cell: Cell) -> Kernel:
    retreat, product = retreat_function(cell, shape.lanes), product_function(shape)
    height = shape.rows
    lanes = shape.lanes
    width = shape.width
    area = shape.rows * shape.width
    room = WIDEST_SLICE + shape.rows

    @device_func
    def carry_h(
        o: Operands, panel: Pointer, index: int, rows: Pointer, targets: Pointer, running: int, s: Sizes
    ) -> None:
        sums = private_array(area)
        for top in range(0, running, height):
            product(o.gates, rows + top, running - top, panel, 4 * s.hidden, sums)
            for quarter in range(4):
                column, count = strip(quarter, index, lanes, s.hidden)
                for row in range(min(height, running - top)):
                    store(
                        o.h + targets[top + row] + column,
                        load(sums + row * width + quarter * lanes, lanes),
                        count,
                    )

    @kernel
    def retrace(item: NdItem, o: Operands, panels: Pointer, z: _Slices) -> None:
        s, rows, targets = z.lstm, private_array(room, "int64"), private_array(room, "int64")
        start, stop = my_tasks(item, s.directions * z.count)
        for task in range(start, stop):
            direction, part = unravel(task, (0, z.count))
            for step in range(s.steps - 1, -1, -1):
                running = 0
                for sequence in range(part * z.size, min((part + 1) * z.size, s.batch)):
                    length = length_of(o.lengths, sequence, s)
                    if step < length:
                        time = time_of(step, length, direction, s)
                        for unit in range(0, s.hidden, lanes):
                            retreat(o, (sequence, time, direction, unit), s)
                        rows[running] = gates_at(sequence, time, direction, s)
                        targets[running] = (direction * s.batch + sequence) * s.hidden
                        running += 1
                for spare in range(running, running + height):
                    rows[spare] = rows[0]
                for turn in range(z.panels):
                    index = z.panels - 1 - turn if step & 1 else turn
                    carry_h(
                        o,
                        panels + (direction * z.panels + index) * 4 * s.hidden * width,
                        index,
                        rows,
                        targets,
                        running,
                        s,
                    )

    return retrace


def plan_by_slice(plan: Plan, cell: Cell, operands: Any, weight: Tensor, sizes: Sizes) -> None:
    """For the CPU: tasks and tiles as in the forward pass, with the weights transposed."""
    size = slice_size(plan, sizes.batch, sizes.directions)
    slices = _Slices(sizes, ceil_div(sizes.batch, size), size, panel_count(plan, sizes.hidden))
    panels, retrace = pack_gates(plan, weight.pick([0, 2, 1])), _slice_kernel(gate_tile(plan), cell)
    plan.launch_workers(retrace, sizes.directions * slices.count, operands, panels, sizes=slices)
