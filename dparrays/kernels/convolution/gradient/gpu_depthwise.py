"""A depthwise weight's gradient on a GPU, by the walk of `../gpu_depthwise.py`.

    for each vector of channels and split, an item:
        for each of the split's strips, and each step down it:
            loads the inputs that the step brings into the window, and one more row of y
            for each tap:  its sum += the inputs x the row of y that they reach through it
        stores its sums
    add the splits in a fixed order

It takes 2 operations for each tap and element of y. Memory sees x and y once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .... import language as lang
from ....language import Array, Kernel, NdItem, Pointer, Vec
from ....language._hardware import prefetch
from ....layout import CHANNELS_LAST
from ....planning.plan import DeviceInfo, Plan, ceil_div
from ....problems import WeightGradient
from ...blocks.copy import image_order, packed
from ...blocks.gemm.gpu.splits import plan_total
from ...blocks.gemm.gpu.tiles import longest_sum
from ..gpu_depthwise import (
    ITEMS,
    Cell,
    Strips,
    Walk,
    as_cells,
    choose_walk,
    cut_strips,
    locate,
    read_step,
    refuse_window,
    upright,
)

Vectors = tuple[Vec, ...]


class _Sizes(NamedTuple):
    strips: Strips
    items: int


def refuse(problem: WeightGradient, device: DeviceInfo) -> str | None:
    if not problem.conv.x.size or not problem.conv.y.size:
        return "an operand is empty"
    return refuse_window(problem.conv, device)


@functools.lru_cache(256)
def _kernel(walk: Walk, ragged: bool) -> Kernel:
    """Rows and columns outside y are left out and not read as zeros, since x may be infinite."""
    (down, across, lanes, width, *_), warm_up = walk, walk.down.pending - 1

    @lang.unrolled
    def zeros(count: int) -> Vectors:
        return (lang.splat(0.0, lanes),) * count

    @lang.unrolled
    def with_next_row(rows: Sequence[Vec], y: Array, at: Cell, step: int) -> Vectors:
        def nearest(row: int, column: int) -> Pointer:
            return y.at(
                at.n, lang.minimum(row, y.shape[1] - 1), lang.minimum(at.w + column, y.shape[2] - 1), at.c
            )

        for i in range(width * bool(walk.ahead)):
            prefetch(nearest(step + walk.ahead, i))
        return *(lang.load(nearest(step, i), lanes) for i in range(width)), *rows[:-width]

    @lang.unrolled
    def include(
        sums: Sequence[Vec], rows: Sequence[Vec], x: Array, y: Array, at: Cell, step: int, s: _Sizes
    ) -> Vectors:
        inputs = read_step(x, at, step, walk, s.strips)
        height = lang.minimum(s.strips.height, s.strips.rows - at.h)

        def add_row(totals: Vectors, age: int, row: int) -> Vectors:
            for i, grad in enumerate(rows[age * width : (age + 1) * width]):
                factors = (inputs[row, i * across.window.down_stride + tap.shift] for tap in across.taps)
                exists = not ragged or at.w + i < y.shape[2]
                totals = tuple(
                    lang.where(exists, lang.fma(f, grad, t), t) for f, t in zip(factors, totals, strict=True)
                )
            return totals

        updated = list[Vec]()
        for tap in down.taps:
            age, row = divmod(tap.shift, down.window.down_stride)
            own = tuple(sums[len(updated) : len(updated) + len(across.taps)])
            updated += lang.branch(
                lang.inside(step - age - at.h, height),
                functools.partial(add_row, own, age, row),
                functools.partial(tuple, own),
            )
        return tuple(updated)

    @lang.unrolled
    def write(sums: Sequence[Vec], partials: Array, index: int, s: _Sizes) -> None:
        split, vector = lang.div_mod(index, s.strips.grid[3])
        for (high, tap), total in zip(itertools.product(down.taps, across.taps), sums, strict=True):
            lang.store(partials.at(split, high.cell, tap.cell) + vector * lanes, total)

    taps, pending = len(down.taps) * len(across.taps), down.pending * width

    @lang.kernel
    def depthwise_gradient(item: NdItem, x: Array, y: Array, partials: Array, s: _Sizes) -> None:
        if item.get_global_id(0) < s.items:
            sums = zeros(taps)
            for index in range(item.get_global_id(0), s.strips.count, s.items):
                at, rows = locate(index, walk, s.strips), zeros(pending)
                for step in range(at.h, min(at.h + s.strips.height, s.strips.rows) + warm_up):
                    rows = with_next_row(rows, y, at, step)
                    sums = include(sums, rows, x, y, at, step, s)
            write(sums, partials, item.get_global_id(0), s)

    return depthwise_gradient


def plan_depthwise(problem: WeightGradient, plan: Plan) -> None:
    x, y = (
        t if image_order(t) == CHANNELS_LAST else packed(plan, t, CHANNELS_LAST)
        for t in (problem.conv.x, problem.conv.y)
    )
    conv = upright(replace(problem.conv, x=x, y=y))
    x, y = as_cells(conv.x), as_cells(conv.y)
    walk = choose_walk(conv, next((n for n in (4, 2) if x.has_vectors(3, n) and y.has_vectors(3, n)), 1))
    assert walk is not None
    strips, vectors = cut_strips(plan, conv, walk), y.shape[3] // walk.lanes
    at_once, each = plan.device.compute_units * walk.resident * ITEMS, strips.count // vectors
    turns = min(
        ceil_div(each, max(at_once // vectors, 1)), longest_sum(plan.real) // (strips.height * walk.width)
    )
    partials = plan.scratch((ceil_div(each, turns), *conv.weight.shape[4:], y.shape[3]))
    sizes, run = _Sizes(strips, items=partials.shape[0] * vectors), _kernel(walk, y.shape[2] % walk.width > 0)
    operands = x.array(), y.array(), partials.array()
    plan.launch_groups(
        run, ceil_div(sizes.items, ITEMS), *operands, sizes=sizes, size=ITEMS, resident=walk.resident
    )
    plan_total(
        plan,
        partials.pick([0, None, None, 3, None, None, 1, 2]),
        conv.weight.pick([None, None, 0, 1, 3, 4, 5]),
    )
