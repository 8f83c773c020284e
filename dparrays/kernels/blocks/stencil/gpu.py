"""Spreading on a GPU: an item computes a short column of results, for one channel or a vector of them.

Neighbouring items write neighbouring results in either memory order, at any width and alignment.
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
    clamp,
    divisor,
    fma,
    inside,
    kernel,
    load,
    offset,
    splat,
    unravel,
    unrolled,
    when,
    where,
)
from ....layout import CHANNELS_FIRST, CHANNELS_LAST, Axes, Shape, Space
from ....plan import Plan, ceil_div
from ....problems import Windows
from ..copy import image_order, parameter
from ..epilogue import Output, apart, finisher, output
from ..windows import pair, phase_taps, reach
from ..work import vector_lanes
from . import Spread, weights_by_tap

_TALLEST_STRIDE, _TALLEST_WINDOW = 16, 64  # down a column, which is unrolled
_TOTALS = 16  # that an item keeps, if its stride and lanes allow so few


class _Sizes(NamedTuple):
    items: int
    grid: tuple[Divisor, ...]  # (n, vector of channels, d, column's block, w), in memory order
    x: Axes
    height: int
    padding: Space
    counted: tuple[Space, Space]
    x_strides: Shape
    weight_strides: Shape
    y_strides: Shape
    residual_strides: Shape


def refuse(windows: Windows) -> str | None:
    if windows[1].up_stride > _TALLEST_STRIDE or windows[1].size > _TALLEST_WINDOW:
        return f"it unrolls a column's stride up to {_TALLEST_STRIDE} and its window up to {_TALLEST_WINDOW}"
    return None


def _kernel(spread: Spread, lanes: int, positions: int, order: Shape) -> Kernel:
    (deep, high, wide), contribution = spread.windows, spread.contribution
    weighted, finish, stride = spread.weight is not None, finisher(spread.epilogue), high.up_stride
    conclusion = spread.conclusion
    phases = tuple(map(tuple, phase_taps(high, spread.padding.h % stride)))

    @unrolled
    def locate(index: int, s: _Sizes) -> Axes:
        coordinates = unravel(index, s.grid)
        at = Axes(*(coordinates[order.index(axis)] for axis in range(5)))
        return at._replace(c=at.c * lanes, h=at.h * positions)

    @unrolled
    def begin(bias: Pointer, at: Axes) -> tuple[Vec, ...]:
        return (load(bias + at.c, lanes) if weighted else splat(0.0, lanes),) * (positions * stride)

    @unrolled
    def add(totals: Sequence[Vec], x: Pointer, weight: Pointer, at: Axes, pairs: Any, s: _Sizes) -> Any:
        ((d, kd), (w, kw)), values, sums = pairs, {}, list(totals)
        for row in sorted(
            {m * high.down_stride + shift for m in range(positions) for phase in phases for _, shift in phase}
        ):
            h = at.h * high.down_stride + s.padding.h // stride + row
            value = load(x + offset((at.n, at.c, d, clamp(h, 0, s.x.h - 1), w), s.x_strides), lanes)
            values[row] = where(inside(h, s.x.h), contribution(value, (d, h, w), False, s), 0.0)
        for r, phase in enumerate(phases):
            for kh, shift in phase:
                factor = (
                    load(weight + offset((at.c, kd, kh, kw), s.weight_strides), lanes) if weighted else None
                )
                for m in range(positions):
                    i, value = m * stride + r, values[m * high.down_stride + shift]
                    sums[i] = sums[i] + value if factor is None else fma(value, factor, sums[i])
        return tuple(sums)

    @unrolled
    def end(totals: Sequence[Vec], out: Output, at: Axes, s: _Sizes) -> None:
        for i, total in enumerate(totals):
            cell = at._replace(h=at.h * stride + i)
            target = apart(out, offset(cell, s.y_strides), offset(cell, s.residual_strides))
            when(cell.h < s.height, functools.partial(finish, conclusion(total, cell[2:], False, s), target))

    @kernel
    def spread_columns(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes
    ) -> None:
        if item.get_global_id(0) < s.items:
            at = locate(item.get_global_id(0), s)
            d, w = reach(at.d, s.padding.d, s.x.d, deep), reach(at.w, s.padding.w, s.x.w, wide)
            totals = begin(bias, at)
            for i in range(d.count):
                for k in range(w.count):
                    totals = add(totals, x, weight, at, (pair(d, i), pair(w, k)), s)
            end(totals, out, at, s)

    return spread_columns


def plan_columns(spread: Spread, plan: Plan) -> None:
    x, y, residual, size = spread.x, spread.y, spread.residual or spread.y, Axes(*spread.y.shape)
    weight, stride = spread.weight, spread.windows[1].up_stride
    bias = parameter(plan, spread.bias, size.c) if weight else None
    lanes = vector_lanes(1, x, y, residual) if stride <= 8 and (not bias or bias.aligned) else 1
    if weight and lanes > 1:
        weight = weights_by_tap(plan, weight)
    flat = spread.windows[1].size == stride == 1 and size.h == 1
    positions = (
        1 if flat else max(_TOTALS * min(lanes, 2) // (lanes * stride * spread.windows[1].down_stride), 1)
    )
    order = CHANNELS_LAST if image_order(y) == CHANNELS_LAST else CHANNELS_FIRST
    grid = size._replace(c=size.c // lanes, h=ceil_div(size.h, positions * stride))
    sizes = _Sizes(
        math.prod(grid),
        tuple(divisor(grid[axis]) for axis in order),
        Axes(*x.shape),
        size.h,
        spread.padding,
        spread.counted,
        x.strides,
        weight.strides if weight else (0,) * 4,
        y.strides,
        residual.strides,
    )
    groups, spreader = ceil_div(sizes.items, plan.group_size), _kernel(spread, lanes, positions, order)
    plan.launch_groups(
        spreader,
        groups,
        x,
        weight or x,
        bias or x,
        output(y, residual, spread.scalars),
        sizes=sizes,
        resident=3,
    )
