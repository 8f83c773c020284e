"""Adds up the partial sums of a split GEMM in a fixed order, and transposes them in local memory on the way.

A work-group takes 32 columns of some rows. It reads each partial sum once, and writes each result once.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..... import language as lang
from .....language import Divisor, Kernel, NdItem, Pointer, Vec
from .....layout import Shape, Tensor, memory_order
from .....planning.plan import Plan, ceil_div
from .pipeline import carry_over

_COLUMNS = 32
_LOADS = 8  # that an item has under way


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # two axes of groups, tiles of columns, tiles of rows
    splits: int
    columns: int
    rows: int
    row_grid: tuple[Divisor, ...]
    partial_strides: Shape
    total_strides: Shape


@functools.cache
def _kernel(items: int, lanes: int, parts: int, real_bytes: int) -> Kernel:
    """`parts` items share the splits of a vector of columns."""
    across, pitch = _COLUMNS // lanes, _COLUMNS + 1
    height, local_bytes = items // across // parts, items // across * pitch * real_bytes

    @lang.unrolled
    def zeros() -> tuple[Vec, ...]:
        return (lang.splat(0.0, lanes),)

    @lang.unrolled
    def find_source(partials: Pointer, corner: Shape, member: int, s: _Sizes) -> Pointer:
        (*groups, left, top), (row, _, vector) = corner, lang.unravel(member, (0, parts, across))
        column = lang.minimum(left * across + vector, (s.columns - 1) // lanes) * lanes
        cell = lang.unravel(lang.minimum(top * height + row, s.rows - 1), s.row_grid)
        return partials + lang.offset((0, *groups, column, *cell), s.partial_strides)

    @lang.unrolled
    def add_batch(totals: tuple[Vec, ...], source: Pointer, first: int, s: _Sizes) -> tuple[Vec, ...]:
        splits = [first + i * parts for i in range(_LOADS)]
        values = [
            lang.load(source + lang.minimum(i, s.splits - 1) * s.partial_strides[0], lanes) for i in splits
        ]
        return (
            sum((lang.where(i < s.splits, v, 0.0) for i, v in zip(splits, values, strict=True)), totals[0]),
        )

    @lang.unrolled
    def write(total: Vec, square: Pointer, target: Pointer, corner: Shape, member: int, s: _Sizes) -> None:
        (*groups, left, top), (line, vector) = corner, lang.div_mod(member, across)
        for lane in range(lanes):
            square[line * pitch + vector * lanes + lane] = total[lane]
        lang.barrier()
        for index in (member + i for i in range(0, height * _COLUMNS, items)):
            column, row = lang.div_mod(lang.minimum(index, height * _COLUMNS - 1), height)
            first, *others = (square[(row * parts + part) * pitch + column] for part in range(parts))
            column, row = left * _COLUMNS + column, top * height + row
            wanted = (index < height * _COLUMNS) & (column < s.columns) & (row < s.rows)
            cell = (
                *groups,
                lang.minimum(column, s.columns - 1),
                *lang.unravel(lang.minimum(row, s.rows - 1), s.row_grid),
            )
            lang.when(
                wanted,
                functools.partial(
                    lang.store, target + lang.offset(cell, s.total_strides), sum(others, first)
                ),
            )

    @lang.kernel
    def add_splits(item: NdItem, partials: Pointer, target: Pointer, s: _Sizes) -> None:
        member, corner = item.get_local_id(0), lang.unravel(item.get_group().get_group_id(0), s.grid)
        source, kept, rests = find_source(partials, corner, member, s), zeros(), zeros()
        for first in range(member // across % parts, s.splits, _LOADS * parts):
            kept, rests = carry_over(kept, add_batch(rests, source, first, s))
        write(kept[0], lang.local_memory(local_bytes), target, corner, member, s)

    return add_splits


def plan_total(plan: Plan, partials: Tensor, total: Tensor) -> None:
    """`total` has two axes of groups, the columns, and four of rows. `partials` has splits before those."""
    rows = [axis for axis in memory_order(total) if axis > 2]
    total, partials = total.pick([0, 1, 2, *rows]), partials.pick([0, 1, 2, 3, *(axis + 1 for axis in rows)])
    lanes, row_count = 4 if partials.cut(3, 0, 0).has_vectors(3, 4) else 1, math.prod(total.shape[3:])
    lines = plan.group_size * lanes // _COLUMNS
    plenty = total.size >= 2 * lanes * plan.group_size * plan.device.compute_units
    splits = partials.shape[0]
    parts = 1 if plenty or splits <= _LOADS else min(lines, 8) if splits <= 32 * _LOADS else lines
    grid = *total.shape[:2], ceil_div(total.shape[2], _COLUMNS), ceil_div(row_count, lines // parts)
    sizes = _Sizes(
        grid=tuple(map(lang.divisor, grid)),
        splits=splits,
        columns=total.shape[2],
        rows=row_count,
        row_grid=tuple(map(lang.divisor, total.shape[3:])),
        partial_strides=partials.strides,
        total_strides=total.strides,
    )
    run = _kernel(plan.group_size, lanes, parts, plan.real_bytes)
    plan.launch_groups(run, math.prod(grid), partials, total, sizes=sizes, resident=4)
