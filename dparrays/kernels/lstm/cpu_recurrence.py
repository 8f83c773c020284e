"""The recurrence on the CPU.

    for each direction and slice of the batch:            # a task, whose core keeps the weights in its cache
        for each step:
            for each panel of one vector of hidden units:  # with all four gates
                for each MR sequences that are still running:
                    gates = projected input + h W
                    h, c = cell(gates, c)

A step of a sequence takes 8 * hidden ** 2 operations. Each step of a slice reads all 4 * hidden ** 2 weights,
which is the limit for few sequences. Then several cores share a slice's panels, and wait for each other
after each step. A core takes any share that nobody has begun, so it only ever waits for work that is
under way, however the driver schedules the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem
from ...language._hardware import prefetch
from ...planning.plan import Plan, ceil_div
from ...problems import Cell, Lstm
from ..blocks.copy import packed
from ..blocks.gemm.cpu.kernel import A, B, C, load_row, spread_pitch, widest_panel
from ..blocks.gemm.cpu.packing import pack_matrices
from ..blocks.gemm.cpu.schedule import Schedule, Segment, plan_schedule
from ..blocks.loops import store_zeros
from ..blocks.work import length_of, my_tasks
from .cell import Operands, Position, Sizes, cell_function, input_gates, plan_operands, time_of
from .cpu_products import MR, VECTORS, WIDEST_SLICE, plan_projection, slice_size, state_multiplier

_FEWEST_ROWS = 12  # of a slice that pays for fetching all weights
_LEAST_SHARE_BYTES = 128 << 10  # of weights: with less, a step is over too soon to wait after it
_COUNTER_PITCH = 16  # a cache line each


class _Work(NamedTuple):
    tasks: tuple[int, int, int]  # directions, slices and shares
    slice_size: int
    panels: Array  # (direction and gate, panel, 1, k, lanes)
    schedule: Schedule
    h: Array  # (parity of the step, direction, sequence, unit)
    c: Array  # (direction, sequence, unit)
    counters: Array  # (direction, slice, share): the steps that it has begun; then the shares that have ended


class _Share(NamedTuple):
    direction: int
    first: int  # sequence
    stop: int
    index: int  # type: ignore[assignment]


@lang.unrolled
def _prefetch_cell(o: Operands, at: Position, s: Sizes) -> None:
    """What a cell will read and write can arrive while its products are taken."""
    for block in range(4):
        prefetch(o.gates + lang.offset(at, (*s.gates[:3], 1)) + block * s.hidden)
    prefetch(o.y + lang.offset(at, s.y))


def _step_function(widest: int, lanes: int, cell: Cell) -> Callable[..., None]:
    multiply, advance, nr = state_multiplier(widest, lanes), cell_function(cell), VECTORS * lanes
    area = MR * nr

    @lang.device_func
    def take_step(o: Operands, share: _Share, step: int, s: Sizes, work: _Work) -> None:
        direction, sums, running = share.direction, lang.private_array(area), 0
        rows = lang.private_array(WIDEST_SLICE, "int64")  # of the state, for each sequence still running
        sequences = lang.private_array(WIDEST_SLICE, "int64")
        times = lang.private_array(WIDEST_SLICE, "int64")
        for sequence in range(share.first, share.stop):
            length = length_of(o.lengths, sequence, s)
            if step < length:
                rows[running], sequences[running] = sequence * work.c.strides[1], sequence
                times[running] = time_of(step, length, direction, s)
                running += 1
        h, next_h = work.h.at(step & 1, direction), work.h.at(1 - (step & 1), direction)
        c = work.c.at(direction)
        panels, shares = work.panels.shape[1], work.tasks[2]
        start, stop = panels * share.index // shares, panels * (share.index + 1) // shares
        for turn in range(stop - start):
            panel = stop - 1 - turn if step & 1 else start + turn  # the last ones are still in cache
            b = B(start=work.panels.at(4 * direction, panel), pitch=work.panels.strides[0], step=lanes)
            unit, units = panel * lanes, s.hidden - panel * lanes
            for top in range(0, running, MR):
                bottom = min(top + MR, running)
                for row in range(top, bottom):
                    _prefetch_cell(o, (sequences[row], times[row], direction, unit), s)
                a = A(start=h, rows=rows + top, step=1)
                multiply(a, b, C(start=sums, rows=nr), bottom - top, work.schedule)
                for row in range(top, bottom):
                    at, state = (sequences[row], times[row], direction, unit), rows[row] + unit
                    given = input_gates(o, at, s, lanes, units)
                    products = load_row(sums + (row - top) * nr, VECTORS, lanes)
                    old = lang.load(h + state, lanes), lang.load(c + state, lanes)
                    new_h, new_c = advance(given, products, old, o, at, s, units)
                    lang.store(next_h + state, new_h)
                    lang.store(c + state, new_c)
                    lang.store(o.y + lang.offset(at, s.y), new_h, units)

    return take_step


@lang.device_func
def _begin(o: Operands, direction: int, sequence: int, s: Sizes, work: _Work) -> None:
    h, c = work.h.at(0, direction, sequence), work.c.at(direction, sequence)
    for unit in range(s.hidden):
        h[unit] = o.first_h[lang.offset((direction, sequence, unit), s.first_h)]
        c[unit] = o.first_c[lang.offset((direction, sequence, unit), s.first_c)]
    for unit in range(s.hidden, work.c.shape[2]):
        h[unit] = c[unit] = 0


@functools.cache
def _kernel(widest: int, lanes: int, cell: Cell) -> Kernel:
    take_step = _step_function(widest, lanes, cell)

    @lang.device_func
    def end(o: Operands, direction: int, sequence: int, s: Sizes, work: _Work) -> None:
        length, last = length_of(o.lengths, sequence, s), (direction * s.batch + sequence) * s.hidden
        h, c = work.h.at(length & 1, direction, sequence), work.c.at(direction, sequence)
        for unit in range(s.hidden):
            o.last_h[last + unit], o.last_c[last + unit] = h[unit], c[unit]
        for time in range(length, s.steps):
            store_zeros(o.y + lang.offset((sequence, time, direction, 0), s.y), s.hidden, lanes)

    @lang.kernel
    def lstm(item: NdItem, o: Operands, s: Sizes, work: _Work) -> None:
        directions, slices, shares = work.tasks
        start, stop = my_tasks(item, directions * slices * shares)
        for task in range(start, stop):
            direction, part, own = lang.unravel(task, work.tasks)
            first, beyond, steps = part * work.slice_size, min((part + 1) * work.slice_size, s.batch), 0
            for sequence in range(first, beyond):
                steps = max(steps, length_of(o.lengths, sequence, s))
            ended = work.counters.at(direction, part, shares)
            for step in range(-1, steps + 1):  # the first and last of these move the state in and out
                for turn in range(own, own + shares):
                    index = turn - shares if turn >= shares else turn
                    if lang.atomic_max(work.counters.at(direction, part, index), step + 2) < step + 2:
                        if 0 <= step < steps:
                            take_step(o, _Share(direction, first, beyond, index), step, s, work)
                        for sequence in range(first + index, beyond if step < 0 else 0, shares):
                            _begin(o, direction, sequence, s, work)
                        for sequence in range(first + index, beyond if step == steps else 0, shares):
                            end(o, direction, sequence, s, work)
                        lang.atomic_add(ended)
                while lang.atomic_load(ended) < (step + 2) * shares:
                    pass

    return lstm


def _count_shares(plan: Plan, sizes: Sizes) -> int:
    cores, weights = plan.device.compute_units // sizes.directions, 4 * sizes.hidden**2 * plan.real_bytes
    fits = sizes.batch >= cores and 2 * weights <= plan.device.cache_bytes
    if fits or sizes.batch >= _FEWEST_ROWS * cores or (sizes.steps + 2) * cores >= 2**31:
        return 1
    return max(min(cores // ceil_div(sizes.batch, WIDEST_SLICE), weights // _LEAST_SHARE_BYTES), 1)


def plan_lstm(problem: Lstm, plan: Plan) -> None:
    operands, sizes = plan_operands(plan, problem, plan_projection)
    directions, hidden, shares = sizes.directions, sizes.hidden, _count_shares(plan, sizes)
    size, pitch = slice_size(plan, sizes.batch, directions, shares), spread_pitch(hidden, plan.lanes)
    slices = ceil_div(sizes.batch, size)
    by_gate = packed(plan, problem.weight_hh).reshaped((4 * directions, hidden, hidden))
    counters = plan.counters(directions * slices * (shares + 1) * _COUNTER_PITCH)
    work = _Work(
        tasks=(directions, slices, shares),
        slice_size=size,
        panels=pack_matrices(plan, by_gate.pick([0, 2, 1]), vectors=1),
        schedule=plan_schedule(plan, [[Segment(a=0, b=0, depth=hidden)]], a_step=1, b_step=plan.lanes),
        h=plan.scratch((2, directions, sizes.batch, pitch)).array(),
        c=plan.scratch((directions, sizes.batch, pitch)).array(),
        counters=counters.reshaped((directions, slices, shares + 1, _COUNTER_PITCH)).array(),
    )
    lstm = _kernel(widest_panel(plan.device), plan.lanes, problem.cell)
    plan.launch_workers(lstm, directions * slices * shares, operands, sizes, sizes=work)
