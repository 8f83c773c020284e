"""Any formula over broadcast operands, in one pass.

    for each row of the merged axes, in the first result's memory order:
        for each vector of the row:
            load every operand, or repeat its one element along the row
            evaluate the formula
            store every result

Each operand is read once and each result written once, so memory sets the speed. A result may be the very
same view as an operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...dtypes import FLOAT_TYPES
from ...language import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    Vec,
    divisor,
    kernel,
    load,
    minimum,
    offset,
    splat,
    store,
    unravel,
    unrolled,
    when,
)
from ...layout import Shape, Tensor, memory_order, merge_axes
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...planning.selector import Implementation
from ...scalars.activations import ActivationFunction
from ...scalars.formulas import Formula, element
from ..blocks.copy import packed
from ..blocks.work import my_tasks, vector_lanes

_RANK = 4  # views are padded to this many axes, so that they share compiled code
_TASK_ELEMENTS = 1 << 14
_DEPTH = 2  # vectors that a GPU's item loads before it stores any
_VECTOR_TYPES = (*FLOAT_TYPES, "uint8")


@dataclass(frozen=True)
class Fused:
    """All tensors have one shape. An operand is broadcast where its stride is zero."""

    formula: Formula
    parameters: tuple[Any, ...]
    operands: Sequence[Tensor]
    results: Sequence[Tensor]


class _Arrays(NamedTuple):
    operands: tuple[Pointer, ...]
    results: tuple[Pointer, ...]
    operand_strides: tuple[Shape, ...]
    result_strides: tuple[Shape, ...]
    parameters: tuple[Any, ...]


def _merged(problem: Fused) -> Fused:
    """With few axes, and truth values as bytes."""
    views = merge_axes(*problem.results, *problem.operands)
    axes = [*[None] * (_RANK - len(views[0].shape)), *range(len(views[0].shape))]
    views = [replace(t.pick(axes), dtype="uint8" if t.dtype == "bool" else t.dtype) for t in views]
    return replace(problem, results=views[: len(problem.results)], operands=views[len(problem.results) :])


def _arrays(problem: Fused) -> _Arrays:
    operands, results = tuple(problem.operands), tuple(problem.results)
    strides = (tuple(tensor.strides for tensor in tensors) for tensors in (operands, results))
    return _Arrays._make((operands, results, *strides, problem.parameters))


def _transposed_alike(problem: Fused, plan: Plan) -> Fused:
    """An operand whose adjacent elements lie along another axis is read from a transposed copy."""
    y = problem.results[0]
    order = [axis for axis in memory_order(y) if y.shape[axis] > 1]

    def alike(x: Tensor) -> Tensor:
        strides = [x.strides[axis] for axis in order]
        turns = x.dtype in FLOAT_TYPES and 0 not in strides and 1 in strides[:-1] and x.size > _TASK_ELEMENTS
        return packed(plan, x, memory_order(y)) if turns else x

    return _merged(replace(problem, operands=[alike(x) for x in problem.operands]))


@unrolled
def _moved(a: _Arrays, position: Sequence[int]) -> _Arrays:
    return a._replace(
        operands=tuple(p + offset(position, s) for p, s in zip(a.operands, a.operand_strides, strict=True)),
        results=tuple(p + offset(position, s) for p, s in zip(a.results, a.result_strides, strict=True)),
    )


def _steps(formula: Formula, lanes: int, repeated: tuple[bool, ...]) -> tuple[Callable[..., Any], ...]:
    """Those of one vector. `repeated` says which operands are broadcast along the row."""
    function = ActivationFunction("function", formula)

    @unrolled
    def read(a: _Arrays, at: int, count: int | None = None) -> tuple[Vec, ...]:
        return tuple(
            p[at * strides[-1]]
            if lanes == 1
            else splat(p[0], lanes)
            if repeats
            else load(p + at, lanes, count)
            for p, strides, repeats in zip(a.operands, a.operand_strides, repeated, strict=True)
        )

    @unrolled
    def write(a: _Arrays, at: int, values: Sequence[Vec], count: int | None = None) -> None:
        results = function.results(values, a.parameters)
        for p, strides, result in zip(a.results, a.result_strides, results, strict=True):
            store(p + (at * strides[-1] if lanes == 1 else at), splat(result, lanes), count)

    return read, write


class _Blocks(NamedTuple):
    tasks: int
    grid: Shape  # the leading axes, then the blocks down and across the last two
    rows: int
    columns: int
    block_rows: int
    block_columns: int


@functools.cache
def _cpu_kernel(formula: Formula, lanes: int, repeated: tuple[bool, ...]) -> Kernel:
    read, write = _steps(formula, lanes, repeated)

    @kernel
    def fused(item: NdItem, a: _Arrays, s: _Blocks) -> None:
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            block = unravel(task, s.grid)
            top, left = block[-2] * s.block_rows, block[-1] * s.block_columns
            columns = min(s.block_columns, s.columns - left)
            whole = columns - columns % lanes
            for row in range(top, min(top + s.block_rows, s.rows)):
                line = _moved(a, block[:-2] + (row, left))
                for at in range(0, whole, lanes):
                    write(line, at, read(line, at))
                if whole < columns:
                    write(line, whole, read(line, whole, columns - whole), columns - whole)

    return fused


def _plan_cpu(problem: Fused, plan: Plan) -> None:
    problem = _transposed_alike(problem, plan)
    *stack, rows, columns = problem.results[0].shape
    adjacent = all(x.strides[-1] in (0, 1) for x in problem.operands)
    adjacent &= all(y.strides[-1] == 1 for y in problem.results)
    lanes = plan.lanes if adjacent or columns == 1 else 1
    block_columns = min(columns, _TASK_ELEMENTS)
    block_rows = _TASK_ELEMENTS // block_columns
    grid = (*stack, ceil_div(rows, block_rows), ceil_div(columns, block_columns))
    sizes = _Blocks(math.prod(grid), grid, rows, columns, block_rows, block_columns)
    repeated = tuple(x.strides[-1] == 0 and columns > 1 for x in problem.operands)
    plan.launch_workers(
        _cpu_kernel(problem.formula, lanes, repeated), sizes.tasks, _arrays(problem), sizes=sizes
    )


class _Items(NamedTuple):
    total: int
    shape: tuple[Divisor, ...]  # the last axis counts vectors


@functools.cache
def _gpu_kernel(formula: Formula, lanes: int, repeated: tuple[bool, ...], size: int) -> Kernel:
    read, write = _steps(formula, lanes, repeated)

    @unrolled
    def compute(group: int, member: int, a: _Arrays, s: _Items) -> None:
        indices = [(group * _DEPTH + i) * size + member for i in range(_DEPTH)]
        places = [unravel(minimum(index, s.total - 1), s.shape) for index in indices]
        lines = [_moved(a, (*place[:-1], place[-1] * lanes)) for place in places]
        loaded = [read(line, 0) for line in lines]
        for index, line, values in zip(indices, lines, loaded, strict=True):
            when(index < s.total, functools.partial(write, line, 0, values))

    @kernel
    def fused(item: NdItem, a: _Arrays, s: _Items) -> None:
        compute(item.get_group().get_group_id(0), item.get_local_id(0), a, s)

    return fused


def _plan_gpu(problem: Fused, plan: Plan) -> None:
    problem = _transposed_alike(problem, plan)
    y, repeated = problem.results[0], tuple(x.strides[-1] == 0 for x in problem.operands)
    lanes = vector_lanes(-1, *problem.results, *(x for x in problem.operands if x.strides[-1]))
    sizes = _Items(y.size // lanes, tuple(map(divisor, (*y.shape[:-1], y.shape[-1] // lanes))))
    fused = _gpu_kernel(problem.formula, lanes, repeated, plan.group_size)
    plan.launch_groups(fused, ceil_div(sizes.total, _DEPTH * plan.group_size), _arrays(problem), sizes=sizes)


class _Elements(NamedTuple):
    total: int
    shape: Shape


@functools.cache
def _reference_kernel(formula: Formula) -> Kernel:
    function = ActivationFunction("function", formula)

    @unrolled
    def compute(a: _Arrays) -> None:
        results = function.results([element(p)[()] for p in a.operands], a.parameters)
        for p, result in zip(a.results, results, strict=True):
            element(p)[()] = result

    @kernel
    def fused(item: NdItem, a: _Arrays, s: _Elements) -> None:
        for i in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            compute(_moved(a, unravel(i, s.shape)))

    return fused


def _plan_reference(problem: Fused, plan: Plan) -> None:
    problem = _merged(problem)
    y = problem.results[0]
    plan.launch_items(
        _reference_kernel(problem.formula), y.size, _arrays(problem), sizes=_Elements(y.size, y.shape)
    )


def _refuse_integers(problem: Fused, _device: DeviceInfo) -> str | None:
    types = {tensor.dtype for tensor in (*problem.operands, *problem.results)}
    whole = any(step[0].startswith(("as int", "as uint")) for step in problem.formula)
    return "vectors hold no integers" if whole or types - {*_VECTOR_TYPES, "bool"} else None


IMPLEMENTATIONS = (
    Implementation("cpu_vectors", "cpu", _plan_cpu, _refuse_integers),
    Implementation("gpu_vectors", "gpu", _plan_gpu, _refuse_integers),
    Implementation("reference", "reference", _plan_reference),
)
