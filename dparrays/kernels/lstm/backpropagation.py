"""Backpropagation through time: from the gradient of y and the last state to that of the gates.

    for each direction, and each sequence (or on a CPU, slice of the batch):
        for each step, from the last:
            the gates' gradient and that of c, from those of y, h and c
            the gradient of h = the gates' gradient times the recurrent weights

As in the forward pass, a step of a sequence takes 8 * hidden ** 2 operations, and each step of a task
reads all the weights.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer, Vec
from ...layout import Tensor
from ...planning.plan import Plan, ceil_div
from ...problems import Cell
from ..blocks.copy import packed
from ..blocks.gemm.cpu.kernel import A, B, C, widest_panel
from ..blocks.gemm.cpu.packing import pack_matrices
from ..blocks.gemm.cpu.schedule import Schedule, Segment, plan_schedule
from ..blocks.reduce.sums import add, empty_sum
from ..blocks.work import length_of, my_tasks
from .cell import Sizes, time_of
from .cell_gradient import Operands, gradient_function
from .cpu_products import VECTORS, WIDEST_SLICE, slice_size, state_multiplier

_RUN, _LONG_RUN = 16, 64  # products whose loads are under way together; NVIDIA has the registers for more
_LONGEST_LAUNCH = 1 << 28  # steps times hidden ** 2: drivers reset a GPU that is busy for seconds


@lang.unrolled
def _run_total(gates: Pointer, column: Pointer, first: int, run: int, s: Sizes) -> Vec:
    total = lang.splat(0.0)
    for row in (first + i for i in range(run)):
        nearest = lang.minimum(row, 4 * s.hidden - 1)
        total = lang.where(row == nearest, lang.fma(gates[nearest], column[nearest * s.hidden], total), total)
    return total


@functools.cache
def _sequence_kernel(cell: Cell, items: int, run: int) -> Kernel:
    step_back = gradient_function(cell, 1)

    @lang.kernel
    def backpropagate(item: NdItem, o: Operands, weight: Array, steps: tuple[int, int], s: Sizes) -> None:
        direction, sequence = lang.unravel(item.get_group().get_group_id(0), (s.directions, s.batch))
        length = length_of(o.lengths, sequence, s)
        for step in range(min(length, steps[1]) - 1, steps[0] - 1, -1):
            time = time_of(step, length, direction, s)
            for unit in range(item.get_local_id(0), s.hidden, items):
                step_back(o, (sequence, time, direction, unit), s)
            lang.barrier(True)
            for unit in range(item.get_local_id(0), s.hidden, items):
                gates, column = o.gates.at(sequence, time, direction), weight.at(direction) + unit
                total = empty_sum()
                for first in range(0, 4 * s.hidden, run):
                    total = add(total, _run_total(gates, column, first, run, s))
                o.h.at(direction, sequence)[unit] = total[0]

    return backpropagate


def plan_by_sequence(plan: Plan, cell: Cell, operands: Operands, weight: Tensor, sizes: Sizes) -> None:
    """A work-group for each sequence and direction. With one item each, it is the reference."""
    items, groups = plan.group_size if plan.for_gpu else 1, sizes.directions * sizes.batch
    run = _sequence_kernel(cell, items, _LONG_RUN if plan.device.tensor_cores else _RUN)
    weights = packed(plan, weight).array()
    waves = ceil_div(groups * items, 64 * plan.device.compute_units)
    count = max(_LONGEST_LAUNCH // (waves * max(sizes.hidden, items) * sizes.hidden or 1), 1)
    for first in reversed(range(0, sizes.steps, count)):
        plan.launch_groups(run, groups, operands, weights, (first, first + count), sizes=sizes, size=items)


class _Slices(NamedTuple):
    count: int  # type: ignore[assignment]
    size: int
    panels: Array  # (direction, panel, 1, k, NR)
    schedule: Schedule


@functools.cache
def _slice_kernel(widest: int, lanes: int, cell: Cell) -> Kernel:
    step_back, multiply, nr = gradient_function(cell, lanes), state_multiplier(widest, lanes), VECTORS * lanes

    @lang.kernel
    def backpropagate(item: NdItem, o: Operands, s: Sizes, slices: _Slices) -> None:
        gate_rows = lang.private_array(WIDEST_SLICE, "int64")
        h_rows = lang.private_array(WIDEST_SLICE, "int64")
        start, stop = my_tasks(item, s.directions * slices.count)
        for task in range(start, stop):
            direction, part = lang.unravel(task, (s.directions, slices.count))
            panels = slices.panels.shape[1]
            for step in range(s.steps - 1, -1, -1):
                running = 0
                for sequence in range(part * slices.size, min((part + 1) * slices.size, s.batch)):
                    length = length_of(o.lengths, sequence, s)
                    if step < length:
                        time = time_of(step, length, direction, s)
                        for unit in range(0, s.hidden, lanes):
                            step_back(o, (sequence, time, direction, unit), s)
                        gate_rows[running] = lang.offset((sequence, time, direction), o.gates.strides[:3])
                        h_rows[running] = lang.offset((direction, sequence), o.h.strides[:2])
                        running += 1
                for turn in range(panels):
                    panel = panels - 1 - turn if step & 1 else turn  # the last ones are still in cache
                    a = A(start=o.gates.at(0), rows=gate_rows, step=1)
                    b = B(start=slices.panels.at(direction, panel), pitch=lanes, step=nr)
                    multiply(a, b, C(start=o.h.at(0) + panel * nr, rows=h_rows), running, slices.schedule)

    return backpropagate


def plan_by_slice(plan: Plan, cell: Cell, operands: Operands, weight: Tensor, sizes: Sizes) -> None:
    """For the CPU. The rows of `operands.h` must have room for whole panels."""
    size, nr = slice_size(plan, sizes.batch, sizes.directions), VECTORS * plan.lanes
    slices = _Slices(
        count=ceil_div(sizes.batch, size),
        size=size,
        panels=pack_matrices(plan, weight, VECTORS),
        schedule=plan_schedule(plan, [[Segment(a=0, b=0, depth=4 * sizes.hidden)]], a_step=1, b_step=nr),
    )
    backpropagate = _slice_kernel(widest_panel(plan.device), plan.lanes, cell)
    plan.launch_workers(backpropagate, sizes.directions * slices.count, operands, sizes, sizes=slices)
