"""Any formula over broadcast operands, in one pass.

    for each row of the merged axes, in the first result's memory order:
        for each vector of the row:
            load every operand, or repeat its one element along the row
            evaluate the formula
            store every result

Each operand is read once and each result written once, so memory sets the speed. A result may be the very
same view as an operand. A view of `POSITIONS` lies nowhere: each element is its own offset, which gives a
formula its coordinates. An input or result of type "real" converts pixels as an epilogue does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import language as lang
from ...dtypes import IMAGE_TYPES
from ...language import Divisor, Kernel, NdItem, Pointer, Vec
from ...language.complaints import Complaint
from ...language.typed import as_index, cast, lane_numbers, load_typed, store_typed
from ...layout import Shape, Tensor, merge_axes
from ...planning.plan import Plan, Tasks, ceil_div
from ...scalars.formulas import Formula, copying, evaluate, is_costly, tables_of
from .work import first_tasks, next_tasks, streaming_tasks, vector_lanes

POSITIONS = "positions"
RANK = 4  # views are padded to this many axes, so that they share compiled code
_TASK_ELEMENTS = 1 << 14  # at most, and an eighth of that if many cores would otherwise idle
_LOADS = 4  # that a GPU's item has under way before it stores anything, or two of each operand


@dataclass(frozen=True)
class Fused:
    """All tensors but tables have one shape. An operand is broadcast where its stride is zero."""

    formula: Formula
    parameters: tuple[Any, ...]
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    depths: tuple[int, ...] = ()  # once the tables have lost their last axis, its strides


class _Arrays(NamedTuple):
    operands: tuple[Any, ...]  # pointers, and an integer for each view of POSITIONS
    results: tuple[Pointer, ...]
    operand_strides: tuple[Shape, ...]
    result_strides: tuple[Shape, ...]
    parameters: tuple[Any, ...]
    depths: tuple[int, ...]
    complaints: tuple[Complaint, ...]


def padded(tensor: Tensor, rank: int = RANK) -> Tensor:
    return tensor.pick([*[None] * (rank - len(tensor.shape)), *range(len(tensor.shape))])


def _merged(problem: Fused) -> Fused:
    operands, depths, count = list(problem.operands), [], len(problem.results)
    for i in tables_of(problem.formula):
        depths.append(operands[i].strides[-1])
        operands[i] = operands[i].pick(range(len(operands[i].shape) - 1))
    views = [padded(view) for view in merge_axes(*problem.results, *operands)]
    return Fused(problem.formula, problem.parameters, views[count:], views[:count], tuple(depths))


def _arrays(problem: Fused) -> _Arrays:
    operands = tuple(x.offset if x.buffer == POSITIONS else x for x in problem.operands)
    strides = (tuple(x.strides for x in tensors) for tensors in (problem.operands, problem.results))
    complaints = tuple(Complaint(*step.detail) for step in problem.formula if step.name == "check")
    return _Arrays._make(
        (operands, tuple(problem.results), *strides, problem.parameters, problem.depths, complaints)
    )


@lang.unrolled
def _moved(a: _Arrays, position: Sequence[int]) -> _Arrays:
    return a._replace(
        operands=tuple(
            p + lang.offset(position, s) for p, s in zip(a.operands, a.operand_strides, strict=True)
        ),
        results=tuple(p + lang.offset(position, s) for p, s in zip(a.results, a.result_strides, strict=True)),
    )


def _read_at(start: Pointer, depth: int, lanes: int, count: int | None, index: Vec) -> Vec:
    """From a table whose row begins at `start`, and has one element for each lane or one for all."""
    skips = cast(index, "int64") * cast(depth, "int64")
    if index.lanes == 1:
        return load_typed(start + as_index(skips), lanes, count if lanes > 1 else None)
    last = lanes - 1 if count is None or lanes == 1 else count - 1
    return lang.join(
        [load_typed(start + lang.minimum(i, last) + as_index(skips[i]), 1) for i in range(index.lanes)]
    )


def _check(complaint: Complaint, count: int | None, holds: Vec, value: Vec) -> None:
    """Lanes from `count` on hold no element."""
    lanes = max(holds.lanes, value.lanes)
    fails = cast(holds, "bool", lanes) ^ True
    flags = cast(fails if count is None else fails & lang.lanes_between(0, count, lanes), "int32")

    def complain() -> None:
        wrong = lang.where(flags != 0, cast(value, "int64", lanes), -(2**63))
        complaint.unless(False, as_index(lang.lane_reduce(wrong, lang.larger)))

    lang.when(lang.lane_reduce(flags, operator.or_) != 0, complain)


def _steps(formula: Formula, lanes: int, repeated: tuple[bool, ...]) -> tuple[Callable[..., Any], ...]:
    """Those of one vector. `repeated` says which operands are broadcast along the row."""
    as_reals = tuple(step.detail for step in formula if step.name == "input" and step.dtype == "real")
    stores = tuple(
        lang.store if step.dtype == "real" else store_typed for step in formula if step.name == "result"
    )

    tables = tuple(tables_of(formula))

    def read(a: _Arrays, at: int, count: int | None = None) -> list[Any]:
        values: list[Any] = []
        for i, (source, strides) in enumerate(zip(a.operands, a.operand_strides, strict=True)):
            fetch = lang.load if i in as_reals else load_typed
            if not isinstance(source, Pointer):
                step = cast(strides[-1], "int64")
                values.append(cast(source, "int64") + (cast(at, "int64") + lane_numbers(lanes)) * step)
            elif i in tables:
                width = 1 if lanes == 1 or repeated[i] else lanes
                start, depth = source + at * strides[-1], a.depths[tables.index(i)]
                values.append(functools.partial(_read_at, start, depth, width, count))
            elif lanes == 1:
                values.append(fetch(source + at * strides[-1], 1))
            else:
                values.append(fetch(source, 1) if repeated[i] else fetch(source + at, lanes, count))
        return values

    def write(a: _Arrays, at: int, values: Sequence[Vec], count: int | None = None) -> None:
        results = evaluate(
            formula, values, a.parameters, [functools.partial(_check, c, count) for c in a.complaints]
        )
        for put, target, strides, y in zip(stores, a.results, a.result_strides, results, strict=True):
            spread = cast(y, "bool" if y.kind == "mask" else y.kind, lanes)
            put(target + (at * strides[-1] if lanes == 1 else at), spread, count)

    return read, write


class _Blocks(NamedTuple):
    tasks: Tasks
    grid: Shape  # the leading axes, then the blocks down and across the last two
    rows: int
    columns: int
    block_rows: int
    block_columns: int


@functools.cache
def _cpu_kernel(formula: Formula, lanes: int, repeated: tuple[bool, ...]) -> Kernel:
    read, write = _steps(formula, lanes, repeated)

    @lang.unrolled
    def compute(a: _Arrays, at: int, count: int | None = None) -> None:
        write(a, at, read(a, at, count), count)

    @lang.kernel
    def fused(item: NdItem, a: _Arrays, s: _Blocks) -> None:
        start, stop = first_tasks(item, s.tasks)
        while start < stop:
            for task in range(start, stop):
                block = lang.unravel(task, s.grid)
                top, left = block[-2] * s.block_rows, block[-1] * s.block_columns
                columns = min(s.block_columns, s.columns - left)
                whole = columns - columns % lanes
                for row in range(top, min(top + s.block_rows, s.rows)):
                    line = _moved(a, block[:-2] + (row, left))
                    for at in range(0, whole, lanes):
                        compute(line, at)
                    if whole < columns:
                        compute(line, whole, columns - whole)
            start, stop = next_tasks(item, s.tasks, start)

    return fused


def _plan_cpu(plan: Plan, problem: Fused) -> None:
    y, stored = problem.results[0], [x for x in problem.operands if x.buffer != POSITIONS]
    *stack, rows, columns = y.shape
    adjacent = all(x.strides[-1] in (0, 1) for x in stored) and all(
        y.strides[-1] == 1 for y in problem.results
    )
    lanes = plan.lanes if adjacent or columns == 1 else 1
    elements = _TASK_ELEMENTS // (8 if y.size < 8 * _TASK_ELEMENTS * plan.device.compute_units else 1)
    block_columns = min(columns, elements)
    block_rows = elements // block_columns
    grid = (*stack, ceil_div(rows, block_rows), ceil_div(columns, block_columns))
    # A costly step takes as long as moving an element does.
    work = y.size * (len(stored) + len(problem.results) + sum(map(is_costly, problem.formula)))
    tasks = streaming_tasks(plan, math.prod(grid), work)
    repeated = tuple(lanes > 1 and x.strides[-1] == 0 and columns > 1 for x in problem.operands)
    sizes = _Blocks(tasks, grid, rows, columns, block_rows, block_columns)
    plan.launch_workers(_cpu_kernel(problem.formula, lanes, repeated), tasks, _arrays(problem), sizes=sizes)


class _Items(NamedTuple):
    total: int
    shape: tuple[Divisor, ...]  # the last axis counts vectors


@functools.cache
def _gpu_kernel(formula: Formula, lanes: int, repeated: tuple[bool, ...], size: int, depth: int) -> Kernel:
    read, write = _steps(formula, lanes, repeated)

    @lang.unrolled
    def compute(group: int, member: int, a: _Arrays, s: _Items) -> None:
        indices = [(group * depth + i) * size + member for i in range(depth)]
        places = [lang.unravel(lang.minimum(index, s.total - 1), s.shape) for index in indices]
        lines = [_moved(a, (*place[:-1], place[-1] * lanes)) for place in places]
        loaded = [read(line, 0) for line in lines]
        for index, line, values in zip(indices, lines, loaded, strict=True):
            lang.when(index < s.total, functools.partial(write, line, 0, values))

    @lang.kernel
    def fused(item: NdItem, a: _Arrays, s: _Items) -> None:
        compute(item.get_group().get_group_id(0), item.get_local_id(0), a, s)

    return fused


def _plan_gpu(plan: Plan, problem: Fused) -> None:
    y, stored = problem.results[0], [x for x in problem.operands if x.buffer != POSITIONS]
    lanes = vector_lanes(-1, *problem.results, *(x for x in stored if x.strides[-1]))
    tables = zip(tables_of(problem.formula), problem.depths, strict=True)
    lanes = 1 if any(depth % lanes for i, depth in tables if problem.operands[i].strides[-1]) else lanes
    repeated = tuple(lanes > 1 and x.strides[-1] == 0 for x in problem.operands)
    sizes = _Items(y.size // lanes, tuple(map(lang.divisor, (*y.shape[:-1], y.shape[-1] // lanes))))
    depth = _LOADS if len(stored) == 1 and sum(map(is_costly, problem.formula)) <= 1 else 2
    fused = _gpu_kernel(problem.formula, lanes, repeated, plan.group_size, depth)
    plan.launch_groups(fused, ceil_div(sizes.total, depth * plan.group_size), _arrays(problem), sizes=sizes)


def plan_vectors(plan: Plan, problem: Fused) -> None:
    (_plan_gpu if plan.for_gpu else _plan_cpu)(plan, _merged(problem))


def plan_converting(plan: Plan, x: Tensor, y: Tensor) -> None:
    """A copy along rows. Pixels and floats pass through reals, and other types stay exact."""
    formula = copying("real" if x.dtype in IMAGE_TYPES and y.dtype in IMAGE_TYPES else x.dtype)
    plan_vectors(plan, Fused(formula, (), [x], [y]))


class _Elements(NamedTuple):
    total: int
    shape: Shape


@functools.cache
def _reference_kernel(formula: Formula) -> Kernel:
    read, write = _steps(formula, 1, ())

    @lang.unrolled
    def compute(a: _Arrays) -> None:
        write(a, 0, read(a, 0))

    @lang.kernel
    def fused(item: NdItem, a: _Arrays, s: _Elements) -> None:
        for i in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            compute(_moved(a, lang.unravel(i, s.shape)))

    return fused


def plan_elements(plan: Plan, problem: Fused) -> None:
    """One work item for each element."""
    problem = _merged(problem)
    y, fused = problem.results[0], _reference_kernel(problem.formula)
    plan.launch_items(fused, y.size, _arrays(problem), sizes=_Elements(y.size, y.shape))
