"""A stencil on the CPU with a row's pixels in the lanes.

An `up_stride` of s splits the results into s phases, each a stencil without a stride, and with its own taps.

    for each row of a tile (or one row of each phase), and each vector of inputs along it:
        for each tap (d, h) that reaches it:
            load the row at each shift that a tap along w needs, once
            include each in the states of the phases that use it
        interleave the phases, and store the results

That is one operation for each tap and vector, and at most one load. Memory sees x and y once.
"""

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
    inside,
    interleave,
    kernel,
    load,
    load_between,
    splat,
    unravel,
    unrolled,
    when,
    where,
)
from ....layout import CHANNELS_FIRST, Space, Tensor
from ....plan import Plan
from ....problems import Windows
from ..copy import plan_copy
from ..epilogue import Output, finisher
from ..windows import Reach, pair, phase_taps, reach
from ..work import moved, my_tasks
from . import State, Stencil
from .cpu import TILE_ELEMENTS, Sizes, launch


def _unrolls_rows(windows: Windows) -> bool:
    """Whether a small window with a stride is also unrolled down the rows, for all of their phases."""
    _, high, wide = windows
    return high.up_stride > 1 and high.size * wide.size <= 32 and high.up_stride * wide.up_stride <= 9


def _includer(lanes: int, stencil: Stencil) -> Callable[..., tuple[State, ...]]:
    (_, high, wide), combiner, weighted = stencil.windows, stencil.combiner, stencil.weight is not None
    border, before = stencil.border, stencil.before
    # Whole strides of padding only shift the input, so they stay out of the compiled code.
    down = (
        phase_taps(high, stencil.padding.h % high.up_stride) if _unrolls_rows(stencil.windows) else [[(0, 0)]]
    )
    phases = tuple(
        tuple((kh * wide.size + kw, (i, j)) for kh, i in vertical for kw, j in horizontal)
        for vertical in down
        for horizontal in phase_taps(wide, stencil.padding.w % wide.up_stride)
    )
    shifts = tuple(sorted({shift for phase in phases for _, shift in phase}))

    @unrolled
    def include(states: Sequence[State], x: Pointer, image: int, corner: Any, taps: Pointer, s: Sizes) -> Any:
        at = Space(*corner)
        plane = (image * s.x.d + at.d) * s.x.h * s.x.w

        def read(h: int, w: int, safe: bool) -> Vec:
            """Lanes outside the plane are read and dropped, unless they may lie outside the array."""
            source, stop = x + (plane + h * s.x.w + w), where(inside(h, s.x.h), s.x.w - w, 0)
            value = load(source, lanes) if safe else load_between(source, lanes, -w, stop)
            return border.mask(before(value, Space(at.d, h, w), True, s.context), h, w, s.x.h, s.x.w)

        def read_all(safe: bool) -> tuple[Vec, ...]:
            starts = ([(at.h + i, at.w + j + k * lanes) for k in range(wide.down_stride)] for i, j in shifts)
            return tuple(every_nth([read(h, w, safe) for h, w in each]) for each in starts)

        first, last = (plane + (at.h + i) * s.x.w + at.w + j for i, j in (shifts[0], shifts[-1]))
        safe = (first >= 0) & (last + lanes * wide.down_stride <= math.prod(s.x))
        values = dict(zip(shifts, branch(safe, lambda: read_all(True), lambda: read_all(False)), strict=True))
        updated = list(states)
        for r, phase in enumerate(phases):
            for tap, shift in phase:
                updated[r] = combiner.include(updated[r], values[shift], taps[tap] if weighted else None)
        return tuple(map(combiner.settle, updated))

    return include


def _kernel(lanes: int, stencil: Stencil) -> Kernel:
    (deep, high, wide), combiner, after = stencil.windows, stencil.combiner, stencil.after
    include, finish, weighted = (
        _includer(lanes, stencil),
        finisher(stencil.epilogue),
        stencil.weight is not None,
    )
    rows, phases = high.up_stride if _unrolls_rows(stencil.windows) else 1, wide.up_stride
    depth_taps, row_taps, column_taps, advance = deep.size, high.size, wide.size, wide.down_stride

    @unrolled
    def begin(bias: Pointer) -> tuple[State, ...]:
        return (combiner.start(splat(bias[0] if weighted else 0.0, lanes)),) * (rows * phases)

    @unrolled
    def reach_down(row: int, s: Sizes) -> Reach:
        if rows > 1:
            return Reach(1, row // rows * high.down_stride + s.padding.h // rows, 0, 0, 0)
        return reach(row, s.padding.h, s.x.h, high)

    @unrolled
    def end(states: Sequence[State], out: Output, corner: Any, s: Sizes) -> None:
        at, results = Space(*corner), [combiner.result(state) for state in states]

        def end_row(i: int) -> None:
            for j, result in enumerate(interleave(results[i * phases : (i + 1) * phases])):
                first = Space(at.d, at.h + i, at.w + j * lanes)
                finish(after(result, first, True, s.context), out, i * s.y.w + j * lanes, s.y.w - first.w)

        for i in range(rows):
            when(i == 0 or at.h + i < s.y.h, functools.partial(end_row, i))

    @kernel
    def stencil_rows(item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: Sizes) -> None:
        start, stop = my_tasks(item, s.tiles)
        for tile in range(start, stop):
            image, depth, top, left = unravel(tile, s.grid)
            d, c = reach(depth, s.padding.d, s.x.d, deep), image % s.x.c
            columns = left * s.tile_columns, min((left + 1) * s.tile_columns, s.y.w)
            for row in range(top * s.tile_rows, min((top + 1) * s.tile_rows, s.y.h), rows):
                h, line = reach_down(row, s), moved(out, ((image * s.y.d + depth) * s.y.h + row) * s.y.w)
                w = columns[0] // phases * advance + s.padding.w // phases
                for column in range(columns[0], columns[1], phases * lanes):
                    states = begin(bias + c)
                    for i in range(d.count):
                        for j in range(h.count):
                            (source_d, kd), (source_h, kh) = pair(d, i), pair(h, j)
                            taps = weight + ((c * depth_taps + kd) * row_taps + kh) * column_taps
                            states = include(states, x, image, (source_d, source_h, w), taps, s)
                    end(states, moved(line, column), (depth, row, column), s)
                    w += lanes * advance

    return stencil_rows


def _real_weights(plan: Plan, weight: Tensor) -> Tensor:
    """Converting one half at a time would take longer than the products."""
    if weight.dtype == plan.real and weight.is_dense():
        return weight
    with plan.packing(weight, weight.size) as copy:
        plan_copy(plan, weight, copy.reshaped(weight.shape))
    return copy.reshaped(weight.shape)


def plan_rows(stencil: Stencil, plan: Plan) -> None:
    step = plan.lanes * stencil.windows[2].up_stride
    weight = stencil.weight and _real_weights(plan, stencil.weight)
    launch(plan, _kernel(plan.lanes, stencil), stencil, weight, CHANNELS_FIRST, TILE_ELEMENTS // step * step)
