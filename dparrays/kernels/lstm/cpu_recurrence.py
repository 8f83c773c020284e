"""The recurrence on the CPU: a task takes one direction of a slice of the batch through every step.

A core keeps one direction's weights in its cache. With few sequences, a team of cores shares the hidden
units instead, and meets after each step. A member takes any share that nobody has begun, so it
only ever waits for work that is under way, however the driver schedules the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    Vec,
    atomic_add,
    atomic_load,
    atomic_max,
    device_func,
    kernel,
    load,
    offset,
    private_array,
    splat,
    store,
    unravel,
    unrolled,
)
from ...lang._hardware import prefetch
from ...plan import Plan, ceil_div, round_up
from ...problems import Cell, Lstm
from ..blocks.gemm.cpu.tile import rows_at
from ..blocks.work import length_of, my_tasks
from .cell import Operands, Position, Sizes, cell_function, input_gates, plan_operands, time_of
from .cpu_panels import GateTile, gate_tile, pack_gates, panel_multiplier
from .cpu_projection import plan_projection

WIDEST_SLICE = 96
_FEWEST_ROWS = 12  # of a slice that pays for fetching all weights
_LEAST_SHARE_BYTES = 128 << 10  # of weights: with less, a step is over too soon to meet after it
_COUNTER_PITCH = 16  # a cache line each


class _Slices(NamedTuple):
    lstm: Sizes
    count: int  # type: ignore[assignment]
    size: int
    team: int
    panels: int
    pitch: int  # between a sequence's three rows of state: h at even steps, h at odd steps, c


def product_function(shape: GateTile) -> Callable[[Pointer, Pointer, int, Pointer, int, Pointer], None]:
    """A tile's products with a panel, on the lowest of four heights that holds the rows."""
    one, two, four, six = (panel_multiplier(shape._replace(rows=height)) for height in (1, 2, 4, 6))

    @device_func
    def product(h: Pointer, active: Pointer, rows: int, panel: Pointer, hidden: int, sums: Pointer) -> None:
        if rows == 1:
            one(rows_at(h, active, 1), panel, hidden, sums)
        elif rows == 2:
            two(rows_at(h, active, 2), panel, hidden, sums)
        elif rows <= 4:
            four(rows_at(h, active, 4), panel, hidden, sums)
        else:
            six(rows_at(h, active, 6), panel, hidden, sums)

    return product


@unrolled
def _expect(o: Operands, at: Position, s: Sizes) -> None:
    """What a cell will read and write can arrive while its products are taken."""
    for block in range(4):
        prefetch(o.gates + offset(at, (*s.gates[:3], 1)) + block * s.hidden)
    prefetch(o.y + offset(at, s.y))


def _step_function(shape: GateTile, cell: Cell) -> Callable[..., None]:
    product, advance = product_function(shape), cell_function(cell)
    height = shape.rows
    lanes = shape.lanes
    width = shape.width
    area = shape.rows * shape.width
    room = WIDEST_SLICE + shape.rows

    @unrolled
    def gate_sums(sums: Pointer) -> tuple[Vec, ...]:
        return tuple(load(sums + gate * lanes, lanes) for gate in range(4))

    @device_func
    def take_step(
        o: Operands,
        weights: Pointer,
        states: Pointer,
        task: tuple[int, int, int],
        share: int,
        step: int,
        z: _Slices,
    ) -> None:
        (direction, first, count), s, sums = task, z.lstm, private_array(area)
        active = private_array(room, "int64")
        sequences = private_array(room, "int64")
        times = private_array(room, "int64")
        running = 0
        for sequence in range(first, first + count):
            length = length_of(o.lengths, sequence, s)
            if step < length:
                active[running], sequences[running] = 3 * (sequence - first) * z.pitch, sequence
                times[running] = time_of(step, length, direction, s)
                running += 1
        for spare in range(running, running + height):
            active[spare] = 0
        h = states + (step & 1) * z.pitch
        next_h = states + (1 - (step & 1)) * z.pitch
        c = states + 2 * z.pitch
        start, stop = z.panels * share // z.team, z.panels * (share + 1) // z.team
        for turn in range(stop - start):
            panel = (
                stop - 1 - turn if step & 1 else start + turn
            )  # the last step's last ones are still in cache
            unit = panel * lanes
            for top in range(0, running, height):
                for row in range(top, min(top + height, running)):
                    _expect(o, (sequences[row], times[row], direction, unit), s)
                product(h, active + top, running - top, weights + panel * s.hidden * width, s.hidden, sums)
                for row in range(top, min(top + height, running)):
                    at, state = (sequences[row], times[row], direction, unit), active[row] + unit
                    products = gate_sums(sums + (row - top) * width)
                    given = input_gates(o, at, s, lanes, s.hidden - unit)
                    old = load(h + state, lanes), load(c + state, lanes)
                    new_h, new_c = advance(given, products, old, o, at, s, s.hidden - unit)
                    store(next_h + state, new_h)
                    store(c + state, new_c)
                    store(o.y + offset(at, s.y), new_h, s.hidden - unit)

    return take_step


def _end_functions(lanes: int) -> tuple[Callable[..., None], Callable[..., None]]:
    @device_func
    def begin(o: Operands, state: Pointer, direction: int, sequence: int, z: _Slices) -> None:
        for at in range(0, 3 * z.pitch, lanes):
            store(state + at, splat(0.0, lanes))
        for unit in range(z.lstm.hidden):
            state[unit] = o.first_h[offset((direction, sequence, unit), z.lstm.first_h)]
            state[2 * z.pitch + unit] = o.first_c[offset((direction, sequence, unit), z.lstm.first_c)]

    @device_func
    def end(o: Operands, state: Pointer, direction: int, sequence: int, z: _Slices) -> None:
        s = z.lstm
        length, last = length_of(o.lengths, sequence, s), (direction * s.batch + sequence) * s.hidden
        for unit in range(s.hidden):
            o.last_h[last + unit] = state[(length & 1) * z.pitch + unit]
            o.last_c[last + unit] = state[2 * z.pitch + unit]
        for time in range(length, s.steps):
            row = o.y + offset((sequence, time, direction, 0), s.y)
            for unit in range(0, s.hidden, lanes):
                store(row + unit, splat(0.0, lanes), s.hidden - unit)

    return begin, end


@functools.cache
def _kernel(shape: GateTile, cell: Cell) -> Kernel:
    take_step, (begin, end), width = _step_function(shape, cell), _end_functions(shape.lanes), shape.width

    @kernel
    def lstm(
        item: NdItem, o: Operands, panels: Pointer, workspace: Pointer, counters: Pointer, z: _Slices
    ) -> None:
        s = z.lstm
        start, stop = my_tasks(item, s.directions * z.count * z.team)
        for task in range(start, stop):
            direction, part, member = unravel(task, (0, z.count, z.team))
            first, count, steps = part * z.size, min(z.size, s.batch - part * z.size), 0
            for sequence in range(first, first + count):
                steps = max(steps, length_of(o.lengths, sequence, s))
            states = workspace + (direction * s.batch + first) * 3 * z.pitch
            weights = panels + direction * z.panels * s.hidden * width
            finished = counters + (direction * z.count + part) * (z.team + 1) * _COUNTER_PITCH
            for step in range(-1, steps + 1):
                for turn in range(member, member + z.team):
                    share = turn - z.team if turn >= z.team else turn
                    if atomic_max(finished + (share + 1) * _COUNTER_PITCH, step + 2) < step + 2:
                        if 0 <= step < steps:
                            take_step(o, weights, states, (direction, first, count), share, step, z)
                        for i in range(share, count if step < 0 else 0, z.team):
                            begin(o, states + 3 * i * z.pitch, direction, first + i, z)
                        for i in range(share, count if step == steps else 0, z.team):
                            end(o, states + 3 * i * z.pitch, direction, first + i, z)
                        atomic_add(finished)
                while atomic_load(finished) < (step + 2) * z.team:
                    pass

    return lstm


def _team_size(plan: Plan, sizes: Sizes) -> int:
    cores, weights = plan.device.compute_units // sizes.directions, 4 * sizes.hidden**2 * plan.real_bytes
    wide = sizes.batch >= _FEWEST_ROWS * cores or (
        sizes.batch >= cores and 2 * weights <= plan.device.cache_bytes
    )
    if wide or (sizes.steps + 2) * cores >= 2**31:
        return 1
    return max(min(cores // ceil_div(sizes.batch, WIDEST_SLICE), weights // _LEAST_SHARE_BYTES), 1)


def slice_size(plan: Plan, batch: int, directions: int, team: int = 1) -> int:
    for_each_core = ceil_div(plan.device.compute_units // team, directions)
    return ceil_div(batch, round_up(ceil_div(batch, WIDEST_SLICE), for_each_core))


def plan_lstm(problem: Lstm, plan: Plan) -> None:
    operands, sizes = plan_operands(plan, problem, plan_projection)
    team = _team_size(plan, sizes)
    size = slice_size(plan, sizes.batch, sizes.directions, team)
    pitch = round_up(sizes.hidden, 2 * plan.lanes) + plan.lanes
    slices = _Slices(
        sizes, ceil_div(sizes.batch, size), size, team, ceil_div(sizes.hidden, plan.lanes), pitch
    )
    teams, panels = sizes.directions * slices.count, pack_gates(plan, problem.weight_hh)
    workspace = plan.scratch((sizes.directions, sizes.batch, 3, pitch))
    counters = plan.counters(teams * (team + 1) * _COUNTER_PITCH)
    plan.launch_workers(
        _kernel(gate_tile(plan), problem.cell),
        teams * team,
        operands,
        panels,
        workspace,
        counters,
        sizes=slices,
    )
