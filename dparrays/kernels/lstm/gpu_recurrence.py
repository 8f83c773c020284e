"""The recurrence on a GPU: one launch takes every sequence through all its steps.

A crew of work-groups takes one direction of eight sequences at a time, and shares out its panels
of hidden units. Where work-groups may wait for each other, a crew has one for each panel, which
keeps the panel's weights in local memory. Elsewhere a crew is a single work-group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
    local_memory,
    offset,
    splat,
    store,
    unravel,
    unrolled,
    when,
)
from ...lang._hardware import grid_barrier
from ...layout import Shape, Tensor
from ...plan import DeviceInfo, Plan, ceil_div, round_up
from ...problems import Cell, Lstm
from ..blocks.copy import plan_copy
from ..blocks.work import length_of
from .cell import Operands, Sizes, cell_function, input_gates, plan_operands, time_of
from .gpu_projection import plan_projection

# An item is a unit and one of these: a share of the inputs in the product, a sequence in the cell.
_WAYS = 8


class _Shape(NamedTuple):
    hidden: int  # rounded up to whole panels
    units: int  # of a panel
    crew: int
    cached: bool  # whether a work-group keeps its one panel in local memory
    real_bytes: int

    @property
    def panel_size(self) -> int:
        return self.hidden * self.units * 4

    @property
    def local_sizes(self) -> tuple[int, int, int]:
        """Of h as [input][sequence], the partial products, and the cached panel."""
        return self.hidden * _WAYS, _WAYS * _WAYS * self.units * 4, self.panel_size * self.cached


class _Crews(NamedTuple):
    lstm: Sizes
    count: int  # type: ignore[assignment]  # for each direction


def refuse(problem: Lstm, device: DeviceInfo) -> str | None:
    real_bytes = 8 if problem.y.dtype == "float64" else 4
    needed = sum(_Shape(round_up(problem.y.shape[3], 8), 8, 1, False, real_bytes).local_sizes) * real_bytes
    return f"its hidden state needs {needed} bytes of local memory" if needed > device.local_bytes else None


def _product_function(shape: _Shape) -> Callable[[Pointer, Pointer, Pointer, int, int], tuple[Vec, ...]]:
    units, inputs = shape.units, shape.hidden // _WAYS
    block = next(count for count in (8, 4, 2, 1) if inputs % count == 0)

    @unrolled
    def begin() -> tuple[Vec, ...]:
        return (splat(0.0, 4),) * _WAYS

    @unrolled
    def add_block(
        totals: Sequence[Vec], h: Pointer, panel: Pointer, first: int, unit: int
    ) -> tuple[Vec, ...]:
        h, panel = h + first * _WAYS, panel + (first * units + unit) * 4
        for k in range(block):
            weights, states = load(panel + k * units * 4, 4), load(h + k * _WAYS, _WAYS)
            totals = [fma(weights, states[sequence], total) for sequence, total in enumerate(totals)]
        return tuple(totals)

    @unrolled
    def exchange(totals: Sequence[Vec], partials: Pointer, way: int, unit: int) -> tuple[Vec, ...]:
        for sequence, total in enumerate(totals):
            store(partials + ((way * _WAYS + sequence) * units + unit) * 4, total)
        barrier(True)
        shares = [load(partials + ((share * _WAYS + way) * units + unit) * 4, 4) for share in range(_WAYS)]
        gates = sum(shares[1:], shares[0])
        return tuple(gates[gate] for gate in range(4))

    @device_func
    def product(h: Pointer, panel: Pointer, partials: Pointer, way: int, unit: int) -> tuple[Vec, ...]:
        """The four gates of this item's unit, for the sequence that is its way."""
        totals = begin()
        for k in range(0, inputs, block):
            totals = add_block(totals, h, panel, way * inputs + k, unit)
        return exchange(totals, partials, way, unit)

    return product


def _step_function(shape: _Shape, cell: Cell) -> Callable[..., None]:
    product, advance, (hidden, units, crew, cached, _) = _product_function(shape), cell_function(cell), shape
    (state_size, partials_size, _), panel_size = shape.local_sizes, shape.panel_size

    @device_func
    def take_step(
        o: Operands,
        panels: Pointer,
        states: Pointer,
        shared: Pointer,
        me: tuple[int, ...],
        step: int,
        s: Sizes,
    ) -> None:
        item, member, direction, sequence, length = me
        (way, lane), partials = unravel(item, (0, units)), shared + state_size
        h, next_h = states + (step & 1) * state_size, states + (1 - (step & 1)) * state_size
        for at in range(4 * item, state_size, 4 * _WAYS * units):
            store(shared + at, load(h + at, 4))
        for first in range(member * units, hidden, crew * units):
            unit = first + lane
            position = (sequence, time_of(step, length, direction, s), direction, unit)
            state = unit * _WAYS + way
            running, given, c = step < length and unit < s.hidden, _no_gates(), states[2 * state_size + state]
            if running:  # fetched before the product, which hides the wait
                given = input_gates(o, position, s)
            barrier(True)
            if cached:
                gates = product(shared, partials + partials_size, partials, way, lane)
            else:
                gates = product(shared, panels + first // units * panel_size, partials, way, lane)
            new_h = shared[state]
            if running:
                new_h, states[2 * state_size + state] = advance(given, gates, (new_h, c), o, position, s)
                o.y[offset(position, s.y)] = new_h
            next_h[state] = new_h

    return take_step


@unrolled
def _no_gates() -> tuple[Vec, ...]:
    return (splat(0.0),) * 4


def _end_functions(shape: _Shape) -> tuple[Callable[..., None], Callable[..., None]]:
    """Each item reads and writes only the states that it also updates."""
    hidden, units, crew, state_size = *shape[:3], shape.local_sizes[0]

    @device_func
    def start(o: Operands, states: Pointer, me: tuple[int, ...], s: Sizes) -> None:
        item, member, direction, sequence, _ = me
        way, lane = unravel(item, (0, units))
        for unit in range(member * units + lane, hidden, crew * units):
            h = c = splat(0.0)
            if sequence < s.batch and unit < s.hidden:
                h = o.first_h[offset((direction, sequence, unit), s.first_h)]
                c = o.first_c[offset((direction, sequence, unit), s.first_c)]
            states[unit * _WAYS + way], states[2 * state_size + unit * _WAYS + way] = h, c

    @device_func
    def finish(o: Operands, states: Pointer, me: tuple[int, ...], steps: int, s: Sizes) -> None:
        item, member, direction, sequence, length = me
        way, lane = unravel(item, (0, units))
        for unit in range(member * units + lane, s.hidden if sequence < s.batch else 0, crew * units):
            last, state = (direction * s.batch + sequence) * s.hidden + unit, states + unit * _WAYS + way
            o.last_h[last], o.last_c[last] = state[(steps & 1) * state_size], state[2 * state_size]
            for time in range(length, s.steps):
                o.y[offset((sequence, time, direction, unit), s.y)] = 0

    return start, finish


@functools.cache
def _kernel(shape: _Shape, cell: Cell) -> Kernel:
    take_step = _step_function(shape, cell)
    start, finish = _end_functions(shape)
    _, units, crew, _, real_bytes = shape
    state_size, partials_size, cache_size = shape.local_sizes
    direction_size, shared_bytes = 4 * shape.hidden**2, sum(shape.local_sizes) * real_bytes

    @unrolled
    def gather_crew(item: int, counter: Pointer, meetings: int) -> int:
        barrier(True)
        if crew > 1:
            when(item == 0, lambda: grid_barrier(counter, (meetings + 1) * crew))
            barrier(True)
        return meetings + 1

    @kernel
    def lstm(
        item: NdItem, o: Operands, weights: Pointer, all_states: Pointer, counters: Pointer, z: _Crews
    ) -> None:
        s, i, shared = z.lstm, item.get_local_id(0), local_memory(shared_bytes)
        index, member = unravel(item.get_group().get_group_id(0), (0, crew))
        direction, first_slice = unravel(index, (0, z.count))
        panels = weights + direction * direction_size
        states = all_states + index * 3 * state_size
        meetings = 0
        for at in range(4 * i, cache_size, 4 * _WAYS * units):
            store(shared + state_size + partials_size + at, load(panels + member * cache_size + at, 4))
        for first in range(first_slice * _WAYS, s.batch, z.count * _WAYS):
            sequence, steps = first + i // units, 0
            for other in range(first, min(first + _WAYS, s.batch)):
                steps = max(steps, length_of(o.lengths, other, s))
            me = (
                i,
                member,
                direction,
                sequence,
                length_of(o.lengths, sequence, s) if sequence < s.batch else 0,
            )
            start(o, states, me, s)
            for step in range(steps):
                meetings = gather_crew(i, counters + 32 * index, meetings)
                take_step(o, panels, states, shared, me, step, s)
            meetings = gather_crew(i, counters + 32 * index, meetings)
            finish(o, states, me, steps, s)

    return lstm


class _Packing(NamedTuple):
    total: int
    shape: Shape
    hidden: int
    weight: Shape


@kernel
def _pack_recurrent(item: NdItem, weight: Pointer, packed: Pointer, s: _Packing) -> None:
    for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
        direction, panel, k, lane, gate = unravel(index, s.shape)
        unit, value = panel * s.shape[3] + lane, splat(0.0)
        if unit < s.hidden and k < s.hidden:
            value = weight[offset((direction, gate * s.hidden + unit, k), s.weight)]
        packed[index] = value


def _pack(plan: Plan, weight: Tensor, shape: _Shape) -> Tensor:
    """As [direction][panel][input][unit][gate], with zeros past the last unit."""
    axes = weight.shape[0], shape.hidden // shape.units, shape.hidden, shape.units, 4
    sizes = _Packing(axes[0] * 4 * shape.hidden**2, axes, weight.shape[2], weight.strides)
    with plan.packing(weight, sizes.total) as packed:
        plan.launch_items(_pack_recurrent, sizes.total, weight, packed, sizes=sizes)
    return packed


def _choose_shape(plan: Plan, hidden: int, directions: int) -> _Shape:
    device, shapes = plan.device, []
    for units in sorted({plan.group_size // _WAYS, 8}, reverse=True):
        panels = ceil_div(hidden, units)
        crew = min(panels, device.compute_units // directions) if device.cooperative_groups else 1
        shapes += [
            _Shape(panels * units, units, max(crew, 1), c, plan.real_bytes) for c in {crew == panels, False}
        ]
    fitting = [shape for shape in shapes if sum(shape.local_sizes) * plan.real_bytes <= device.local_bytes]
    return max(fitting, key=lambda shape: (shape.cached, shape.units))


def plan_lstm(problem: Lstm, plan: Plan) -> None:
    operands, sizes = plan_operands(plan, problem, plan_projection)
    shape, slices = _choose_shape(plan, sizes.hidden, sizes.directions), ceil_div(sizes.batch, _WAYS)
    at_once = plan.device.compute_units * (1 if shape.crew > 1 else 8)
    count = min(slices, max(at_once // (shape.crew * sizes.directions), 1))
    crews, weights = count * sizes.directions, _pack(plan, problem.weight_hh, shape)
    states, counters = plan.scratch((crews, 3, shape.local_sizes[0])), plan.scratch((crews, 32), "float32")
    if shape.crew > 1:  # a cache line for each crew; zero as a float is zero as an integer
        plan_copy(plan, plan.filled(counters.shape), counters)
    plan.launch_groups(
        _kernel(shape, problem.cell),
        crews * shape.crew,
        operands,
        weights,
        states,
        counters,
        sizes=_Crews(sizes, count),
        size=_WAYS * shape.units,
        cooperative=shape.crew > 1,
    )
