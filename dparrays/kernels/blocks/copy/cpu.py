"""Transposing copies on the CPU, square by square. Each element is read and written once."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .... import language as lang
from ....language import Kernel, NdItem, Pointer
from ....layout import Shape, Tensor
from ....planning.plan import Plan, ceil_div, round_up
from ..epilogue import plain
from ..fused import RANK, padded
from ..work import my_tasks
from .movers import mover

_SQUARE = 256  # rows and columns of one transposing task


class _Side(NamedTuple):
    """One or two axes that are adjacent in one array, with their strides in the other."""

    size: int
    inner_size: int
    inner_stride: int
    outer_stride: int


class _Transposition(NamedTuple):
    tasks: int
    grid: Shape
    rows: _Side  # adjacent in y
    columns: _Side  # adjacent in x
    x: Shape  # strides of the stack
    y: Shape
    pitch: int  # of a block in the workspace
    block_size: int


@lang.device_func
def _list_lines(table: Pointer, first: int, side: _Side) -> int:
    count = min(_SQUARE, side.size - first)
    outer, inner = lang.unravel(first, (0, side.inner_size))
    for i in range(count):
        table[i] = outer * side.outer_stride + inner * side.inner_stride
        inner += 1
        if inner == side.inner_size:
            outer, inner = outer + 1, 0
    return count


@functools.cache
def _transposing_kernel(lanes: int) -> Kernel:
    move, move_rows = mover(lanes, transposed=True), mover(lanes)

    @lang.kernel
    def copy_transposed(item: NdItem, x: Pointer, y: Pointer, workspace: Pointer, s: _Transposition) -> None:
        """A block passes through the cache, so that both arrays are met in long runs."""
        row_starts, column_starts = lang.private_array(_SQUARE, "int64"), lang.private_array(_SQUARE, "int64")
        block = workspace + item.get_global_id(0) * 2 * s.block_size
        turned, pitch = block + s.block_size, s.pitch
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            at = lang.unravel(task, s.grid)
            top, left = at[-2] * _SQUARE, at[-1] * _SQUARE
            rows, columns = _list_lines(row_starts, top, s.rows), _list_lines(column_starts, left, s.columns)
            source, target = x + lang.offset(at[:-2], s.x) + left, y + lang.offset(at[:-2], s.y) + top
            if rows < lanes or columns < lanes:
                move(source, row_starts, plain(target), column_starts, rows, columns)
                continue
            for row in range(rows):
                move_rows(source + row_starts[row], 0, plain(block + row * pitch), 0, 1, columns)
            move(block, pitch, plain(turned), pitch, rows, columns)
            for column in range(columns):
                move_rows(turned + column * pitch, 0, plain(target + column_starts[column]), 0, 1, rows)

    return copy_transposed


def plan_transposition(plan: Plan, x: Tensor, y: Tensor) -> None:
    stack = [axis for axis, strides in enumerate(zip(x.strides, y.strides, strict=True)) if 1 not in strides]

    def side(near: Tensor, far: Tensor) -> _Side:
        inner = near.strides.index(1)
        size = near.shape[inner]
        for outer in stack:
            if size < _SQUARE and near.strides[outer] == size:  # a short axis alone wastes lanes
                stack.remove(outer)
                return _Side(size * near.shape[outer], size, far.strides[inner], far.strides[outer])
        return _Side(size, size, far.strides[inner], 0)

    if x.shape[x.strides.index(1)] < y.shape[y.strides.index(1)]:
        columns, rows = side(x, y), side(y, x)
    else:
        rows, columns = side(y, x), side(x, y)
    x, y = padded(x.pick(stack), RANK - 1), padded(y.pick(stack), RANK - 1)
    grid = (*y.shape, ceil_div(rows.size, _SQUARE), ceil_div(columns.size, _SQUARE))
    side_length = min(max(rows.size, columns.size), _SQUARE)
    pitch = round_up(side_length, 2 * plan.lanes) + plan.lanes
    sizes = _Transposition(
        math.prod(grid), grid, rows, columns, x.strides, y.strides, pitch, side_length * pitch
    )
    with plan.passing_scratch():
        workspace = plan.scratch((plan.workers(sizes.tasks), 2 * sizes.block_size))
        plan.launch_workers(_transposing_kernel(plan.lanes), sizes.tasks, x, y, workspace, sizes=sizes)
