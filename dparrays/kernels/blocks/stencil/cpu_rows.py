"""Spreading on the CPU with a row's pixels in the lanes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ....lang import (
    Kernel,
    NdItem,
    Pointer,
    Vec,
    branch,
    every_nth,
    fma,
    inside,
    interleave,
    kernel,
    lanes_between,
    load,
    load_between,
    splat,
    unravel,
    unrolled,
    when,
    where,
)
from ....layout import CHANNELS_FIRST, Tensor
from ....plan import Plan
from ....problems import Windows
from ..copy import plan_copy
from ..epilogue import Output, finisher
from ..windows import Reach, pair, phase_taps, reach
from ..work import moved, my_tasks
from . import Spread
from .cpu import TASK_ELEMENTS, Sizes, launch


def _rows_at_once(windows: Windows) -> int:
    """One for each phase if a small window with a stride is also unrolled down the rows, else zero."""
    _, high, wide = windows
    return (
        high.up_stride
        if high.up_stride > 1 and high.size * wide.size <= 32 and high.up_stride * wide.up_stride <= 9
        else 0
    )


def _row_adder(lanes: int, spread: Spread) -> Callable[..., tuple[Vec, ...]]:
    """`add(totals, plane, taps, (d, h, w), s)` adds a plane's part to each phase of `lanes` positions."""
    (_, high, wide), contribution, weighted = spread.windows, spread.contribution, spread.weight is not None
    # Whole strides of padding only shift the input, so they stay out of the compiled code.
    down = (
        phase_taps(high, spread.padding.h % high.up_stride) if _rows_at_once(spread.windows) else [[(0, 0)]]
    )
    across = phase_taps(wide, spread.padding.w % wide.up_stride)
    phases = tuple(
        tuple((kh * wide.size + kw, (i, j)) for kh, i in vertical for kw, j in horizontal)
        for vertical in down
        for horizontal in across
    )
    shifts = tuple(sorted({shift for phase in phases for _, shift in phase}))

    @unrolled
    def add(
        totals: Sequence[Vec], x: Pointer, plane: int, taps: Pointer, at: Any, s: Sizes
    ) -> tuple[Vec, ...]:
        def read(h: int, w: int, safe: bool) -> Any:
            """Lanes outside the plane are read and dropped, unless they may lie outside the array."""
            source, stop = x + (plane + h * s.x.w + w), where(inside(h, s.x.h), s.x.w - w, 0)
            value = load(source, lanes) if safe else load_between(source, lanes, -w, stop)
            wanted = lanes_between(-w, s.x.w - w, lanes) & inside(h, s.x.h)
            return where(wanted, contribution(value, (at[0], h, w), True, s), 0.0)

        def read_all(safe: bool) -> tuple[Vec, ...]:
            starts = (
                [(at[1] + i, at[2] + j + k * lanes) for k in range(wide.down_stride)] for i, j in shifts
            )
            return tuple(every_nth([read(h, w, safe) for h, w in each]) for each in starts)

        first, last = (plane + (at[1] + i) * s.x.w + at[2] + j for i, j in (shifts[0], shifts[-1]))
        safe = (first >= 0) & (last + lanes * wide.down_stride <= math.prod(s.x))
        values = dict(zip(shifts, branch(safe, lambda: read_all(True), lambda: read_all(False)), strict=True))
        sums = list(totals)
        for r, phase in enumerate(phases):
            for tap, shift in phase:
                sums[r] = fma(values[shift], taps[tap], sums[r]) if weighted else sums[r] + values[shift]
        return tuple(sums)

    return add


def _kernel(lanes: int, spread: Spread) -> Kernel:
    (deep, high, wide), conclusion, weighted = spread.windows, spread.conclusion, spread.weight is not None
    add, finish, at_once = _row_adder(lanes, spread), finisher(spread.epilogue), _rows_at_once(spread.windows)
    tall, stride, step, breadth = max(at_once, 1), wide.up_stride, wide.down_stride, wide.size
    area, volume = high.size * wide.size, deep.size * high.size * wide.size

    @unrolled
    def begin(bias: Vec) -> tuple[Vec, ...]:
        return (splat(bias, lanes),) * (tall * stride)

    @unrolled
    def reach_down(row: int, s: Sizes) -> Reach:
        if at_once:
            return Reach(1, row // high.up_stride * high.down_stride + s.padding.h // high.up_stride, 0, 0, 0)
        return reach(row, s.padding.h, s.x.h, high)

    @unrolled
    def end(totals: Sequence[Vec], out: Output, at: tuple[int, int, int], s: Sizes) -> None:
        def end_row(i: int) -> None:
            for j, total in enumerate(interleave(totals[i * stride : (i + 1) * stride])):
                finish(conclusion(total, at, True, s), out, i * s.y.w + j * lanes, s.y.w - at[2] - j * lanes)

        for i in range(tall):
            when(i == 0 or at[1] + i < s.y.h, functools.partial(end_row, i))

    @kernel
    def spread_rows(item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: Sizes) -> None:
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            image, depth, top, left = unravel(task, s.grid)
            d, c = reach(depth, s.padding.d, s.x.d, deep), image % s.x.c
            level = bias[c] if weighted else splat(0.0)
            columns = left * s.block_columns, min((left + 1) * s.block_columns, s.y.w)
            for row in range(top * s.block_rows, min((top + 1) * s.block_rows, s.y.h), tall):
                h, line = reach_down(row, s), moved(out, ((image * s.y.d + depth) * s.y.h + row) * s.y.w)
                w = columns[0] // stride * step + s.padding.w // stride
                for column in range(columns[0], columns[1], stride * lanes):
                    totals = begin(level)
                    for i in range(d.count):
                        for j in range(h.count):
                            (source_d, kd), (source_h, kh) = pair(d, i), pair(h, j)
                            plane = (image * s.x.d + source_d) * s.x.h * s.x.w
                            taps = c * volume + kd * area + kh * breadth
                            totals = add(totals, x, plane, weight + taps, (source_d, source_h, w), s)
                    end(totals, moved(line, column), (depth, row, column), s)
                    w += lanes * step

    return spread_rows


def _real_weights(plan: Plan, weight: Tensor) -> Tensor:
    """Converting one half at a time would take longer than the products."""
    if weight.dtype == plan.real and weight.is_dense():
        return weight
    with plan.packing(weight, weight.size) as copy:
        plan_copy(plan, weight, copy.reshaped(weight.shape))
    return copy.reshaped(weight.shape)


def plan_rows(spread: Spread, plan: Plan) -> None:
    step = plan.lanes * spread.windows[2].up_stride
    weight = spread.weight and _real_weights(plan, spread.weight)
    launch(plan, _kernel(plan.lanes, spread), spread, weight, CHANNELS_FIRST, TASK_ELEMENTS // step * step)
