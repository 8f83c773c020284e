"""The LSTM's recurrence on a GPU. The hidden units are cut into panels, and the batch into slices of eight.

    for each direction and slice, a team of work-groups, which share out the panels:
        for each step, once the whole team has finished the one before:
            copy the slice's h to local memory
            for each of the work-group's panels, an item (a unit, and one of eight ways):
                multiplies its way's eighth of h by the unit's weights, for all eight sequences
                exchanges those partial gates, and advances the cell of the sequence that is its way

Where work-groups may wait for each other, one launch takes all steps, and each work-group keeps its panel in
local memory if that fits. Elsewhere the end of a launch is the team's barrier, so each step has its own.
A step takes 8 * hidden ** 2 operations for each sequence, and reads all weights once for each slice.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import language as lang
from ...language import Kernel, NdItem, Pointer, Vec
from ...language._hardware import grid_barrier
from ...layout import Tensor
from ...planning.plan import Plan, ceil_div
from ...problems import Cell, Lstm, Projection
from ..blocks.copy import plan_copy
from ..blocks.gemm import gpu
from ..blocks.work import Address, length_of
from .cell import Operands, Sizes, cell_function, input_gates, plan_operands, time_of

_WAYS = 8
_COUNTER_PITCH = 32  # a cache line for each team
_LONGEST_LAUNCH = 1 << 12  # steps of a single panel: drivers reset a GPU that is busy for seconds


class _Team(NamedTuple):
    """What the kernel is compiled for."""

    hidden: int  # rounded up to whole panels
    units: int  # of a panel
    size: int  # work-groups
    waits: bool  # whether they wait for each other within a launch
    copies_h: bool  # to local memory, like the next
    keeps_panel: bool
    real_bytes: int

    @property
    def items(self) -> int:
        return _WAYS * self.units

    @property
    def state_size(self) -> int:
        """Of h or c, as [unit][sequence]."""
        return self.hidden * _WAYS

    @property
    def panel_size(self) -> int:
        return self.hidden * self.units * 4

    @property
    def local_sizes(self) -> tuple[int, int, int]:
        """Of the partial gates, h, and the panel."""
        return _WAYS * self.items * 4, self.state_size * self.copies_h, self.panel_size * self.keeps_panel

    @property
    def local_bytes(self) -> int:
        return sum(self.local_sizes) * self.real_bytes


class _Memory(NamedTuple):
    panels: Address  # [direction][panel][input][unit][gate]
    states: Address  # for each team: h of even steps, h of odd steps, and c
    counters: Address


class _Launch(NamedTuple):
    lstm: Sizes
    teams: int  # for each direction
    first_step: int  # -1 sets the first state
    stop_step: int  # a slice's last state is stored in the step after its last


class _Role(NamedTuple):
    """Of an item, for one slice."""

    member: int  # of the work-group
    rank: int  # of that, in the team
    way: int
    unit: int  # within a panel
    direction: int
    sequence: int
    length: int


def _product_function(team: _Team) -> Callable[[Pointer, Pointer, Pointer, _Role], tuple[Vec, ...]]:
    units, inputs = team.units, team.hidden // _WAYS
    block = math.gcd(inputs, 8)

    @lang.unrolled
    def zeros() -> tuple[Vec, ...]:
        return (lang.splat(0.0, 4),) * _WAYS

    @lang.unrolled
    def add_block(
        totals: Sequence[Vec], h: Pointer, panel: Pointer, first: int, me: _Role
    ) -> tuple[Vec, ...]:
        h, panel = h + first * _WAYS, panel + (first * units + me.unit) * 4
        for k in range(block):
            weights, states = lang.load(panel + k * units * 4, 4), lang.load(h + k * _WAYS, _WAYS)
            totals = [lang.fma(weights, states[sequence], total) for sequence, total in enumerate(totals)]
        return tuple(totals)

    @lang.unrolled
    def exchange(totals: Sequence[Vec], partials: Pointer, me: _Role) -> tuple[Vec, ...]:
        def partial(way: int, sequence: int) -> Pointer:
            return partials + ((way * _WAYS + sequence) * units + me.unit) * 4

        for sequence, total in enumerate(totals):
            lang.store(partial(me.way, sequence), total)
        lang.barrier()
        first, *others = (lang.load(partial(way, me.way), 4) for way in range(_WAYS))
        gates = sum(others, first)
        return tuple(gates[gate] for gate in range(4))

    @lang.device_func
    def product(h: Pointer, panel: Pointer, partials: Pointer, me: _Role) -> tuple[Vec, ...]:
        """The four gates of this item's unit and sequence."""
        totals = zeros()
        for k in range(0, inputs, block):
            totals = add_block(totals, h, panel, me.way * inputs + k, me)
        return exchange(totals, partials, me)

    return product


def _step_function(team: _Team, cell: Cell) -> Callable[..., None]:
    product, advance = _product_function(team), cell_function(cell)

    @lang.unrolled
    def no_gates() -> tuple[Vec, ...]:
        return (lang.splat(0.0),) * 4

    @lang.unrolled
    def sources(local: Pointer, h: Pointer, panel: Pointer) -> tuple[Pointer, Pointer]:
        partials, copy, _ = team.local_sizes
        h = local + partials if team.copies_h else h
        return h, local + (partials + copy) if team.keeps_panel else panel

    @lang.device_func
    def take_step(step: int, me: _Role, local: Pointer, m: _Memory, o: Operands, s: Sizes) -> None:
        h, next_h = m.states + (step & 1) * team.state_size, m.states + (1 - (step & 1)) * team.state_size
        c, time = m.states + 2 * team.state_size, time_of(step, me.length, me.direction, s)
        for at in range(4 * me.member, team.local_sizes[1], 4 * team.items):
            lang.store(local + team.local_sizes[0] + at, lang.load(h + at, 4))
        for index in range(me.rank, team.hidden // team.units, team.size):
            unit = index * team.units + me.unit
            old_h, panel = sources(local, h, m.panels + index * team.panel_size)
            position, own = (me.sequence, time, me.direction, unit), unit * _WAYS + me.way
            running, given, old_c = step < me.length and unit < s.hidden, no_gates(), c[own]
            if running:  # fetched before the product, which hides the wait
                given = input_gates(o, position, s)
            lang.barrier()
            gates, new_h = product(old_h, panel, local, me), old_h[own]
            if running:
                new_h, c[own] = advance(given, gates, (new_h, old_c), o, position, s)
                o.y[lang.offset(position, s.y)] = new_h
            next_h[own] = new_h

    return take_step


def _end_functions(team: _Team) -> tuple[Callable[..., None], Callable[..., None]]:
    """Each item reads and writes only the states that it also updates."""

    @lang.device_func
    def set_first_state(me: _Role, states: Pointer, o: Operands, s: Sizes) -> None:
        for unit in range(me.rank * team.units + me.unit, team.hidden, team.size * team.units):
            h = c = lang.splat(0.0)
            if me.sequence < s.batch and unit < s.hidden:
                h = o.first_h[lang.offset((me.direction, me.sequence, unit), s.first_h)]
                c = o.first_c[lang.offset((me.direction, me.sequence, unit), s.first_c)]
            own = states + unit * _WAYS + me.way
            own[0], own[2 * team.state_size] = h, c

    @lang.device_func
    def store_last_state(steps: int, me: _Role, states: Pointer, o: Operands, s: Sizes) -> None:
        stop = s.hidden if me.sequence < s.batch else 0
        for unit in range(me.rank * team.units + me.unit, stop, team.size * team.units):
            last = (me.direction * s.batch + me.sequence) * s.hidden + unit
            own = states + unit * _WAYS + me.way
            o.last_h[last], o.last_c[last] = own[(steps & 1) * team.state_size], own[2 * team.state_size]
            for time in range(me.length, s.steps):
                o.y[lang.offset((me.sequence, time, me.direction, unit), s.y)] = 0

    return set_first_state, store_last_state


@functools.lru_cache(256)
def _kernel(team: _Team, cell: Cell) -> Kernel:
    take_step, (set_first_state, store_last_state) = _step_function(team, cell), _end_functions(team)
    local_bytes, kept_size, kept_start = team.local_bytes, team.local_sizes[2], sum(team.local_sizes[:2])

    @lang.unrolled
    def team_barrier(member: int, counter: Pointer, passed: int) -> int:
        lang.barrier(True)
        if team.waits:
            lang.when(member == 0, lambda: grid_barrier(counter, (passed + 1) * team.size))
            lang.barrier(True)
        return passed + 1

    @lang.kernel
    def lstm(item: NdItem, o: Operands, all_teams: _Memory, launch: _Launch) -> None:
        s, member, local, barriers = launch.lstm, item.get_local_id(0), lang.local_memory(local_bytes), 0
        index, rank = lang.div_mod(item.get_group().get_group_id(0), team.size)
        direction, first_slice = lang.div_mod(index, launch.teams)
        way, unit = lang.div_mod(member, team.units)
        m = _Memory(
            all_teams.panels + direction * 4 * team.hidden * team.hidden,
            all_teams.states + index * 3 * team.state_size,
            all_teams.counters + index * _COUNTER_PITCH,
        )
        for at in range(4 * member, kept_size, 4 * team.items):
            lang.store(local + kept_start + at, lang.load(m.panels + rank * kept_size + at, 4))
        for first in range(first_slice * _WAYS, s.batch, launch.teams * _WAYS):
            steps, length = 0, length_of(o.lengths, first + way, s) if first + way < s.batch else 0
            for sequence in range(first, min(first + _WAYS, s.batch)):
                steps = max(steps, length_of(o.lengths, sequence, s))
            me = _Role(member, rank, way, unit, direction, first + way, length)
            if launch.first_step < 0:
                set_first_state(me, m.states, o, s)
            for step in range(max(launch.first_step, 0), min(launch.stop_step, steps)):
                barriers = team_barrier(member, m.counters, barriers)
                take_step(step, me, local, m, o, s)
            barriers = team_barrier(member, m.counters, barriers)
            if launch.first_step <= steps < launch.stop_step:
                store_last_state(steps, me, m.states, o, s)

    return lstm


def _pack(plan: Plan, weight: Tensor, team: _Team) -> Tensor:
    """With zeros past the last unit."""
    (directions, _, hidden), by_gate = weight.shape, weight.split(1, 4)
    with plan.packing(weight, directions * 4 * team.hidden**2) as packed:
        if hidden < team.hidden:
            given, by_gate = by_gate, plan.scratch((directions, 4, team.hidden, team.hidden))
            plan_copy(plan, plan.filled(by_gate.shape), by_gate)
            plan_copy(plan, given, by_gate.cut(2, 0, hidden).cut(3, 0, hidden))
        panels = by_gate.split(2, team.hidden // team.units).pick([0, 2, 4, 3, 1])
        plan_copy(plan, panels, packed.reshaped(panels.shape))
    return packed


def _choose_team(plan: Plan, hidden: int, directions: int) -> _Team:
    """With as much in local memory as fits."""
    device, teams = plan.device, []
    for units in {plan.group_size // _WAYS, 8}:
        panels = ceil_div(hidden, units)
        size = (
            min(panels, max(device.compute_units // directions, 1)) if device.cooperative_groups else panels
        )
        waits = device.cooperative_groups and size > 1
        keeps = size == panels and (waits or size == 1)
        for copies_h, keeps_panel in (True, keeps), (True, False), (False, False):
            teams.append(_Team(panels * units, units, size, waits, copies_h, keeps_panel, plan.real_bytes))
    fitting = (team for team in teams if team.local_bytes <= device.local_bytes)
    return max(fitting, key=lambda team: (team.keeps_panel, team.copies_h, team.units))


def plan_projection(problem: Projection, plan: Plan) -> None:
    """A product whose groups are the directions, and whose rows are the steps."""
    product = gpu.over_steps(problem.x, problem.weight, problem.y, problem.lengths)
    gpu.plan_product(plan, replace(product, bias=problem.bias, zero_fill=problem.zero_fill))


def plan_lstm(problem: Lstm, plan: Plan) -> None:
    operands, sizes = plan_operands(plan, problem, plan_projection)
    team, teams = _choose_team(plan, sizes.hidden, sizes.directions), ceil_div(sizes.batch, _WAYS)
    steps_each = _LONGEST_LAUNCH if team.size == 1 else 1
    if team.waits:  # all must be resident at once
        teams = min(teams, max(plan.device.compute_units // (team.size * sizes.directions), 1))
        steps_each = sizes.steps + 2
    memory = _Memory(
        panels=_pack(plan, problem.weight_hh, team),
        states=plan.scratch((sizes.directions * teams, 3, team.state_size)),
        counters=plan.scratch((sizes.directions * teams, _COUNTER_PITCH), "float32"),
    )
    if team.waits:  # zero as a float is zero as an integer
        plan_copy(plan, plan.filled(memory.counters.shape), memory.counters)
    run, groups = _kernel(team, problem.cell), sizes.directions * teams * team.size
    for first in range(-1, sizes.steps + 1, steps_each):
        launch = _Launch(sizes, teams, first_step=first, stop_step=first + steps_each)
        plan.launch_groups(
            run, groups, operands, memory, sizes=launch, size=team.items, cooperative=team.waits
        )
