"""Copies between any two views, and the repacking that lets tuned kernels assume dense arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..lang import Item, Kernel, Pointer, device_func, kernel, offset, private_array, unravel
from ..layout import CHANNELS_FIRST, CHANNELS_LAST, Shape, Tensor, memory_order, merge_axes
from ..plan import Plan, ceil_div
from .epilogue import PLAIN, Epilogue, Output, finisher, output
from .movers import mover
from .work import moved, my_tasks

_RANK = 5  # views are padded to this many axes, so that they share compiled code
_TASK_ELEMENTS = 1 << 15
_SQUARE = 128  # rows and columns of one transposing task


class _Strided(NamedTuple):
    total: int
    shape: Shape
    x: Shape
    residual: Shape
    y: Shape


@functools.cache
def _element_kernel(epilogue: Epilogue) -> Kernel:
    finish = finisher(epilogue)

    @kernel
    def elementwise(item: Item, x: Pointer, out: Output, s: _Strided) -> None:
        for i in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            at = unravel(i, s.shape)
            finish(x[offset(at, s.x)], (out[0] + offset(at, s.y), out[1] + offset(at, s.residual)))

    return elementwise


def plan_elements(plan: Plan, x: Tensor, y: Tensor, residual: Tensor | None, epilogue: Epilogue) -> None:
    """One work item for each element."""
    y, x, addend = map(_padded, merge_axes(y, x, residual or y))
    sizes = _Strided(y.size, y.shape, x.strides, addend.strides, y.strides)
    plan.launch_items(_element_kernel(epilogue), y.size, x, (y, addend), sizes=sizes)


class _Blocks(NamedTuple):
    """A stack of matrices, cut into blocks."""

    tasks: int
    grid: Shape  # the stack's axes, then the blocks down and across a matrix
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    x: Shape  # strides of the stack, rows and columns
    y: Shape


@functools.cache
def _rows_kernel(lanes: int, epilogue: Epilogue) -> Kernel:
    move, finish = mover(lanes, epilogue), finisher(epilogue)

    @kernel
    def copy_rows(item: Item, x: Pointer, out: Output, s: _Blocks) -> None:
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            block = unravel(task, s.grid)
            top, left = block[-2] * s.block_rows, block[-1] * s.block_columns
            rows, columns = min(s.block_rows, s.rows - top), min(s.block_columns, s.columns - left)
            corner = block[:-2] + (top, left)
            source, target = x + offset(corner, s.x), moved(out, offset(corner, s.y))
            if s.x[-1] == 1 and s.y[-1] == 1:
                move(source, s.x[-2], target, s.y[-2], rows, columns)
                continue
            for row in range(rows):
                for column in range(columns):
                    value = source[row * s.x[-2] + column * s.x[-1]]
                    finish(value, target, row * s.y[-2] + column * s.y[-1])

    return copy_rows


def plan_rows(plan: Plan, x: Tensor, y: Tensor, residual: Tensor | None, epilogue: Epilogue) -> None:
    """In the memory order of `y`, whose strides the residual must have."""
    y, x = map(_padded, merge_axes(y, x))
    *stack, rows, columns = y.shape
    block_columns = min(columns, _TASK_ELEMENTS)
    block_rows = _TASK_ELEMENTS // block_columns
    grid = (*stack, ceil_div(rows, block_rows), ceil_div(columns, block_columns))
    sizes = _Blocks(math.prod(grid), grid, rows, columns, block_rows, block_columns, x.strides, y.strides)
    plan.launch_workers(_rows_kernel(plan.lanes, epilogue), sizes.tasks, x, output(y, residual), sizes=sizes)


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


@device_func
def _list_lines(table: Pointer, first: int, side: _Side) -> int:
    count = min(_SQUARE, side.size - first)
    outer, inner = unravel(first, (0, side.inner_size))
    for i in range(count):
        table[i] = outer * side.outer_stride + inner * side.inner_stride
        inner += 1
        if inner == side.inner_size:
            outer, inner = outer + 1, 0
    return count


@functools.cache
def _transposing_kernel(lanes: int) -> Kernel:
    move = mover(lanes, transposed=True)

    @kernel
    def copy_transposed(item: Item, x: Pointer, y: Pointer, s: _Transposition) -> None:
        row_starts, column_starts = private_array(_SQUARE, "int64"), private_array(_SQUARE, "int64")
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            block = unravel(task, s.grid)
            top, left = block[-2] * _SQUARE, block[-1] * _SQUARE
            rows, columns = (
                _list_lines(row_starts, top, s.rows),
                _list_lines(column_starts, left, s.columns),
            )
            source, target = x + offset(block[:-2], s.x) + left, y + offset(block[:-2], s.y) + top
            move(source, row_starts, (target, target), column_starts, rows, columns)

    return copy_transposed


def _plan_transposition(plan: Plan, x: Tensor, y: Tensor) -> None:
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
    x, y = _padded(x.pick(stack), _RANK - 2), _padded(y.pick(stack), _RANK - 2)
    grid = (*y.shape, ceil_div(rows.size, _SQUARE), ceil_div(columns.size, _SQUARE))
    sizes = _Transposition(math.prod(grid), grid, rows, columns, x.strides, y.strides)
    plan.launch_workers(_transposing_kernel(plan.lanes), sizes.tasks, x, y, sizes=sizes)


def _padded(tensor: Tensor, rank: int = _RANK) -> Tensor:
    return tensor.pick([*[None] * (rank - len(tensor.shape)), *range(len(tensor.shape))])


def plan_copy(plan: Plan, x: Tensor, y: Tensor) -> None:
    if plan.device.kind != "cpu" or not y.size:
        plan_elements(plan, x, y, None, PLAIN)
        return
    y, x = merge_axes(y, x)
    if y.strides[-1:] == (1,) and x.strides[-1] != 1 and x.strides.count(1) == 1:
        _plan_transposition(plan, x, y)
    else:
        plan_rows(plan, x, y, None, PLAIN)


def packed(plan: Plan, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """The tensor if it is dense in this order, and otherwise a copy that is."""
    if tensor.is_dense(order):
        return tensor
    copy = plan.scratch(tensor.shape, tensor.dtype, order)
    plan_copy(plan, tensor, copy)
    return copy


@contextmanager
def packed_result(plan: Plan, tensor: Tensor, order: Sequence[int] | None = None) -> Iterator[Tensor]:
    """Dense memory for the launches inside the block, from which `tensor` is then filled."""
    if tensor.is_dense(order):
        yield tensor
        return
    copy = plan.scratch(tensor.shape, tensor.dtype, order)
    yield copy
    plan_copy(plan, copy, tensor)


def parameter(plan: Plan, tensor: Tensor | None, size: int, default: float = 0.0) -> Tensor:
    """A dense vector. An absent one becomes a table, which spares compiling a kernel without it."""
    return packed(plan, tensor) if tensor else plan.table(np.full(size, default), plan.real)


def image_order(image: Tensor) -> Shape:
    """The nearer of the two orders that tuned kernels work in."""
    fastest = [axis for axis in memory_order(image) if image.shape[axis] > 1][-1:]
    return CHANNELS_LAST if fastest == [1] else CHANNELS_FIRST
