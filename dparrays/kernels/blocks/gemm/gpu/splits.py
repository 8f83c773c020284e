"""Adds up the partial sums of a split GEMM in a fixed order, and transposes them in local memory on the way.

A work-group takes 32 columns of some rows. It reads each partial sum once, and writes each result once.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    Vec,
    barrier,
    div_mod,
    divisor,
    kernel,
    local_memory,
    minimum,
    offset,
    splat,
    store,
    unravel,
    unrolled,
    when,
    where,
)
from .....layout import Shape, Tensor, memory_order
from .....plan import Plan, ceil_div
from .pipeline import carry_over

_COLUMNS = 32
_LOADS = 16  # that an item has under way


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # two axes of groups, tiles of columns, tiles of rows
    splits: int
    columns: int
    rows: int
    row_grid: tuple[Divisor, ...]
    partial_strides: Shape
    total_strides: Shape


@functools.cache
def _kernel(items: int, rows_each: int, parts: int, real_bytes: int) -> Kernel:
    """`parts` items share the splits of `rows_each` rows."""
    lines, pitch, batch = items // _COLUMNS, _COLUMNS + 1, _LOADS // rows_each
    height, local_bytes = lines // parts * rows_each, lines * rows_each * pitch * real_bytes

    @unrolled
    def begin() -> tuple[Vec, ...]:
        return (splat(0.0),) * rows_each

    @unrolled
    def add_batch(
        totals: tuple[Vec, ...], partials: Pointer, corner: Shape, first: int, member: int, s: _Sizes
    ) -> tuple[Vec, ...]:
        (*groups, left, top), (line, part, column), sums = corner, unravel(member, (0, parts, _COLUMNS)), []
        for row, total in enumerate(totals):
            cell = unravel(minimum(top * height + line * rows_each + row, s.rows - 1), s.row_grid)
            source = partials + offset(
                (0, *groups, minimum(left * _COLUMNS + column, s.columns - 1), *cell), s.partial_strides
            )
            splits = [first + i * parts + part for i in range(batch)]
            values = [
                where(i < s.splits, source[minimum(i, s.splits - 1) * s.partial_strides[0]], 0.0)
                for i in splits
            ]
            sums.append(sum(values, total))
        return tuple(sums)

    @unrolled
    def write(
        totals: tuple[Vec, ...], square: Pointer, target: Pointer, corner: Shape, member: int, s: _Sizes
    ) -> None:
        (*groups, left, top), (line, column) = corner, div_mod(member, _COLUMNS)
        for row, total in enumerate(totals):
            square[(line * rows_each + row) * pitch + column] = total
        barrier()
        for index in (member + i for i in range(0, height * _COLUMNS, items)):
            column, row = div_mod(minimum(index, height * _COLUMNS - 1), height)
            first, *others = (square[(row * parts + part) * pitch + column] for part in range(parts))
            column, row = left * _COLUMNS + column, top * height + row
            wanted = (index < height * _COLUMNS) & (column < s.columns) & (row < s.rows)
            cell = *groups, minimum(column, s.columns - 1), *unravel(minimum(row, s.rows - 1), s.row_grid)
            when(wanted, functools.partial(store, target + offset(cell, s.total_strides), sum(others, first)))

    @kernel
    def add_splits(item: NdItem, partials: Pointer, target: Pointer, s: _Sizes) -> None:
        member, corner = item.get_local_id(0), unravel(item.get_group().get_group_id(0), s.grid)
        kept, rests = begin(), begin()
        for first in range(0, s.splits, batch * parts):
            kept, rests = carry_over(kept, add_batch(rests, partials, corner, first, member, s))
        write(kept, local_memory(local_bytes), target, corner, member, s)

    return add_splits


def plan_total(plan: Plan, partials: Tensor, total: Tensor) -> None:
    """`total` has two axes of groups, the columns, and four of rows. `partials` has splits before those."""
    rows = [axis for axis in memory_order(total) if axis > 2]
    total, partials = total.pick([0, 1, 2, *rows]), partials.pick([0, 1, 2, 3, *(axis + 1 for axis in rows)])
    lines, row_count = plan.group_size // _COLUMNS, math.prod(total.shape[3:])
    plenty = total.size >= 4 * plan.group_size * plan.device.compute_units
    rows_each, parts = (4, 1) if plenty or partials.shape[0] < _LOADS else (1, lines)
    grid = (
        *total.shape[:2],
        ceil_div(total.shape[2], _COLUMNS),
        ceil_div(row_count, lines // parts * rows_each),
    )
    sizes = _Sizes(
        grid=tuple(map(divisor, grid)),
        splits=partials.shape[0],
        columns=total.shape[2],
        rows=row_count,
        row_grid=tuple(map(divisor, total.shape[3:])),
        partial_strides=partials.strides,
        total_strides=total.strides,
    )
    plan.launch_groups(
        _kernel(plan.group_size, rows_each, parts, plan.real_bytes),
        math.prod(grid),
        partials,
        total,
        sizes=sizes,
    )
