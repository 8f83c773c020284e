"""A stencil on a GPU: an item computes a short column of results, for one channel or a vector of them.

    for each tap (d, w) that reaches the column:
        load each row of inputs that it needs, once
        for each tap down the column, include them in the states of the results that they reach
    store the results

That is one operation for each tap and result, and a load for each input row. Neighbouring items write
neighbouring results in either memory order, at any width and alignment. Memory sees x and y once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    Vec,
    divisor,
    kernel,
    load,
    offset,
    splat,
    unravel,
    unrolled,
    when,
)
from ....layout import CHANNELS_FIRST, CHANNELS_LAST, Axes, Shape, Space
from ....plan import Plan, ceil_div
from ....problems import Windows
from ..copy import image_order, parameter
from ..epilogue import Output, apart, finisher, output
from ..windows import pair, phase_taps, reach
from ..work import vector_lanes
from . import RUN, State, Stencil, weights_by_tap

_TALLEST_STRIDE = 16  # down a column, which is unrolled
_LONGEST_STRIDE, _LONGEST_REACH = 1 << 15, 1 << 28  # for positions of 32 bits
_STATES = 16  # that an item keeps, if its stride and lanes allow so few


class _Sizes(NamedTuple):
    items: int
    grid: tuple[Divisor, ...]  # (n, vector of channels, d, column's block, w), in memory order
    x: Axes
    height: int
    padding: Space
    context: Any
    x_strides: Shape
    weight_strides: Shape
    y_strides: Shape
    residual_strides: Shape


def refuse(windows: Windows, padding: Space) -> str | None:
    if windows[1].up_stride > _TALLEST_STRIDE or windows[1].size > RUN:
        return f"it unrolls a column's stride up to {_TALLEST_STRIDE} and its window up to {RUN}"
    strides = max(max(window.up_stride, window.down_stride) for window in windows)
    if (
        strides > _LONGEST_STRIDE
        or max(*map(abs, padding), *(w.size * w.dilation for w in windows)) > _LONGEST_REACH
    ):
        return (
            f"it is for strides up to {_LONGEST_STRIDE}, and windows and padding up to {_LONGEST_REACH} cells"
        )
    return None


def _kernel(stencil: Stencil, lanes: int, positions: int, order: Shape) -> Kernel:
    """An item has so many `positions` of each phase down its column."""
    (deep, high, wide), combiner, weighted = stencil.windows, stencil.combiner, stencil.weight is not None
    border, before, after, finish = stencil.border, stencil.before, stencil.after, finisher(stencil.epilogue)
    phases = tuple(map(tuple, phase_taps(high, stencil.padding.h % high.up_stride)))
    rows = sorted(
        {m * high.down_stride + shift for m in range(positions) for taps in phases for _, shift in taps}
    )

    @unrolled
    def locate(index: int, s: _Sizes) -> Axes:
        coordinates = unravel(index, s.grid)
        at = Axes(*(coordinates[order.index(axis)] for axis in range(5)))
        return at._replace(c=at.c * lanes, h=at.h * positions)

    @unrolled
    def begin(bias: Pointer, at: Axes) -> tuple[State, ...]:
        state = combiner.start(load(bias + at.c, lanes) if weighted else splat(0.0, lanes))
        return (state,) * (positions * len(phases))

    @unrolled
    def include(states: Sequence[State], x: Pointer, weight: Pointer, at: Axes, pairs: Any, s: _Sizes) -> Any:
        ((d, kd), (w, kw)), updated = pairs, list(states)

        def value_at(h: int) -> Vec:
            return before(
                load(x + offset((at.n, at.c, d, h, w), s.x_strides), lanes), Space(d, h, w), False, s.context
            )

        top = at.h * high.down_stride + s.padding.h // high.up_stride
        values = {row: border.read(value_at, top + row, s.x.h) for row in rows}
        for r, taps in enumerate(phases):
            for kh, shift in taps:
                factor = (
                    load(weight + offset((at.c, kd, kh, kw), s.weight_strides), lanes) if weighted else None
                )
                for m in range(positions):
                    i = m * len(phases) + r
                    updated[i] = combiner.include(updated[i], values[m * high.down_stride + shift], factor)
        return tuple(map(combiner.settle, updated))

    @unrolled
    def end(states: Sequence[State], out: Output, at: Axes, s: _Sizes) -> None:
        for i, state in enumerate(states):
            cell = at._replace(h=at.h * len(phases) + i)
            result = after(combiner.result(state), Space(cell.d, cell.h, cell.w), False, s.context)
            target = apart(out, offset(cell, s.y_strides), offset(cell, s.residual_strides))
            when(cell.h < s.height, functools.partial(finish, result, target))

    @kernel
    def stencil_columns(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes
    ) -> None:
        if item.get_global_id(0) < s.items:
            at = locate(item.get_global_id(0), s)
            d, w = reach(at.d, s.padding.d, s.x.d, deep), reach(at.w, s.padding.w, s.x.w, wide)
            states = begin(bias, at)
            for i in range(d.count):
                for k in range(w.count):
                    states = include(states, x, weight, at, (pair(d, i), pair(w, k)), s)
            end(states, out, at, s)

    return stencil_columns


def plan_columns(stencil: Stencil, plan: Plan) -> None:
    x, y, residual, size = stencil.x, stencil.y, stencil.residual or stencil.y, Axes(*stencil.y.shape)
    weight, high = stencil.weight, stencil.windows[1]
    bias = parameter(plan, stencil.bias, size.c) if weight else None
    lanes = vector_lanes(1, x, y, residual) if high.up_stride <= 8 and (not bias or bias.aligned) else 1
    if weight and lanes > 1:
        weight = weights_by_tap(plan, weight)
    flat = high.size == high.up_stride == size.h == 1
    positions = 1 if flat else max(_STATES * min(lanes, 2) // (lanes * high.up_stride * high.down_stride), 1)
    order = CHANNELS_LAST if image_order(y) == CHANNELS_LAST else CHANNELS_FIRST
    grid = size._replace(c=size.c // lanes, h=ceil_div(size.h, positions * high.up_stride))
    sizes = _Sizes(
        items=math.prod(grid),
        grid=tuple(divisor(grid[axis]) for axis in order),
        x=Axes(*x.shape),
        height=size.h,
        padding=stencil.padding,
        context=stencil.context,
        x_strides=x.strides,
        weight_strides=weight.strides if weight else (),
        y_strides=y.strides,
        residual_strides=residual.strides,
    )
    groups, run = ceil_div(sizes.items, plan.group_size), _kernel(stencil, lanes, positions, order)
    out = output(y, residual, stencil.scalars)
    plan.launch_groups(run, groups, x, weight or x, bias or x, out, sizes=sizes, resident=3)
