"""Transposing copies on a GPU, square by square in local memory. Each element moves once."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem, Pointer
from ....layout import Shape, Tensor
from ....planning.plan import Plan, ceil_div
from ..fused import RANK, padded, plan_converting

_SIDE = 64
_NARROWEST_SIDE = 8


class _Squares(NamedTuple):
    grid: tuple[Divisor, ...]  # the stack's axes, then the squares down and across x
    rows: int
    columns: int  # adjacent in x
    x: Shape  # strides of the stack and the rows
    y: Shape  # strides of the stack and the columns


@functools.cache
def _transposing_kernel(lanes: int, size: int, itemsize: int) -> Kernel:
    across, pitch = _SIDE // lanes, _SIDE + 1  # the odd pitch spreads a column over the banks
    lines, square_bytes = range(0, _SIDE, size // across), _SIDE * pitch * itemsize

    @lang.unrolled
    def move(group: int, member: int, x: Pointer, y: Pointer, square: Pointer, s: _Squares) -> None:
        *stack, top, left = lang.unravel(group, s.grid)
        top, left, (line, vector) = top * _SIDE, left * _SIDE, lang.unravel(member, (0, across))
        at = vector * lanes
        source = x + lang.offset(stack, s.x[:-1]) + lang.minimum(left + at, s.columns - lanes)
        values = [
            lang.load(source + lang.minimum(top + line + i, s.rows - 1) * s.x[-1], lanes) for i in lines
        ]
        for i, value in zip(lines, values, strict=True):
            for lane in range(lanes):
                square[(line + i) * pitch + at + lane] = value[lane]
        lang.barrier()
        for i in lines:
            value = lang.join([square[(at + lane) * pitch + line + i] for lane in range(lanes)])
            target = y + (lang.offset((*stack, left + line + i), s.y) + top + at)
            lang.when(
                (left + line + i < s.columns) & (top + at < s.rows),
                functools.partial(lang.store, target, value),
            )

    @lang.kernel
    def copy_transposed(item: NdItem, x: Pointer, y: Pointer, s: _Squares) -> None:
        move(item.get_group().get_group_id(0), item.get_local_id(0), x, y, lang.local_memory(square_bytes), s)

    return copy_transposed


def plan_transposition(plan: Plan, x: Tensor, y: Tensor) -> None:
    down, across = y.strides.index(1), x.strides.index(1)
    rows, columns = x.shape[down], x.shape[across]
    if min(rows, columns) < _NARROWEST_SIDE:
        plan_converting(plan, x, y)
        return
    lanes = 4 if x.has_vectors(across, 4) and y.has_vectors(down, 4) else 1
    stack = [axis for axis in range(len(x.shape)) if axis not in (down, across)]
    source, target = padded(x.pick([*stack, down]), RANK), padded(y.pick([*stack, across]), RANK)
    grid = (*source.shape[:-1], ceil_div(rows, _SIDE), ceil_div(columns, _SIDE))
    sizes = _Squares(tuple(map(lang.divisor, grid)), rows, columns, source.strides, target.strides)
    copy = _transposing_kernel(lanes, plan.group_size, plan.real_bytes)
    plan.launch_groups(copy, math.prod(grid), x, y, sizes=sizes)
