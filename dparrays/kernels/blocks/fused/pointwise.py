"""Formulas that reduce no long axis, in one pass.

    for each line of the merged axes, in the first result's memory order:
        for each vector of the line:
            load every operand, or repeat its one element along the line
            evaluate the formula
            store every result

Each operand is read once and each result written once, so memory sets the speed. A CPU's task is a block of
the last two axes. A GPU's item takes `depth` vectors, a work-group apart, so that neighbours read neighbours.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem
from ....layout import Shape
from ....planning.plan import Plan, Tasks, ceil_div
from ....scalars.formulas import is_costly, results_of
from ..work import first_tasks, next_tasks, streaming_tasks, vector_lanes
from .elements import Elements
from .nest import Arguments, Form, Fused, arguments_of, form_of

_TASK_ELEMENTS = 1 << 14  # at most, and an eighth of that if many cores would otherwise idle
_LOADS = 4  # that a GPU's item has under way before it stores anything, or two of each operand
_MOST_STEPS = 600  # of a formula, times its lanes on a GPU. With more, a vector only adds code and registers.


class _Blocks(NamedTuple):
    tasks: Tasks
    grid: Shape  # the leading axes, then the blocks down and across the last two
    rows: int
    columns: int
    block_rows: int
    block_columns: int


@functools.cache
def _cpu_kernel(form: Form) -> Kernel:
    lanes, results = form.lanes, tuple(results_of(form.formula))

    @lang.unrolled
    def compute(a: Arguments, task: int, s: _Blocks) -> None:
        *stack, down, across = lang.unravel(task, s.grid)
        top, left = down * s.block_rows, across * s.block_columns
        columns = lang.minimum(s.columns - left, s.block_columns)
        whole = columns // lanes

        def compute_line(row: int) -> None:
            line = Elements(form, a).at((*stack, row, left))

            def compute_vector(vector: int, count: int | None = None) -> None:
                line.along_lanes(vector * lanes, count).store(results)

            lang.repeat(0, whole, compute_vector)
            lang.when(whole * lanes < columns, lambda: compute_vector(whole, columns - whole * lanes))

        lang.repeat(top, lang.minimum(top + s.block_rows, s.rows), compute_line)

    @lang.kernel
    def fused(item: NdItem, a: Arguments, s: _Blocks) -> None:
        start, stop = first_tasks(item, s.tasks)
        while start < stop:
            for task in range(start, stop):
                compute(a, task, s)
            start, stop = next_tasks(item, s.tasks, start)

    return fused


def plan_cpu(plan: Plan, problem: Fused) -> None:
    *stack, rows, columns = problem.shape[: problem.grid.stop]
    size, cell = math.prod(problem.shape), math.prod(problem.shape[problem.grid.stop :])
    elements = _TASK_ELEMENTS // (8 if size < 8 * _TASK_ELEMENTS * plan.device.compute_units else 1)
    elements = max(elements >> (cell.bit_length() - 1), plan.lanes)
    block_columns = min(columns, elements)
    block_rows = elements // block_columns
    grid = (*stack, ceil_div(rows, block_rows), ceil_div(columns, block_columns))
    tasks, form = (
        streaming_tasks(plan, math.prod(grid), problem.work),
        form_of(problem, len(grid) - 1, plan.lanes),
    )
    if not problem.steps and any(x.pitch is None for x in (*form.operands, *form.results)):
        form = form_of(problem, len(grid) - 1, 1)  # a copy gains nothing by gathering vectors
    sizes = _Blocks(tasks, grid, rows, columns, block_rows, block_columns)
    plan.launch_workers(_cpu_kernel(form), tasks, arguments_of(problem), sizes=sizes)


class _Items(NamedTuple):
    total: int
    shape: tuple[Divisor, ...]  # the last axis counts vectors


@functools.cache
def _gpu_kernel(form: Form, size: int, depth: int) -> Kernel:
    results = tuple(results_of(form.formula))

    @lang.unrolled
    def compute(group: int, member: int, a: Arguments, s: _Items) -> None:
        indices = [(group * depth + i) * size + member for i in range(depth)]
        places = [lang.unravel(lang.minimum(index, s.total - 1), s.shape) for index in indices]
        vectors = [Elements(form, a).at((*place[:-1], place[-1] * form.lanes)) for place in places]
        for elements in vectors:
            elements.load(results)
        for index, elements in zip(indices, vectors, strict=True):
            lang.when(index < s.total, functools.partial(elements.store, results))

    @lang.kernel
    def fused(item: NdItem, a: Arguments, s: _Items) -> None:
        compute(item.get_group().get_group_id(0), item.get_local_id(0), a, s)

    return fused


def gpu_lanes(problem: Fused, axis: int) -> int:
    """A chunk of elements if every array has whole, aligned ones along this axis, or else one."""
    varying = [x for x in problem.stored if x.strides[axis]]
    lanes = vector_lanes(axis, *varying) if varying else 1
    pairs = zip(problem.operands, problem.depths, strict=False)
    return 1 if any(depth % lanes for x, depth in pairs if x.strides[axis]) else lanes


def plan_gpu(plan: Plan, problem: Fused) -> None:
    *stack, columns = problem.shape[: problem.grid.stop]
    lanes = gpu_lanes(problem, len(stack))
    while lanes > 2 and lanes * len(problem.formula) > _MOST_STEPS:
        lanes //= 2
    shape = (*stack, columns // lanes)
    is_light = len(problem.stored) - len(problem.results) == 1 and sum(map(is_costly, problem.formula)) <= 1
    depth = 1 if problem.short else _LOADS if is_light else 2
    fused = _gpu_kernel(form_of(problem, len(stack), lanes), plan.group_size, depth)
    sizes = _Items(math.prod(shape), tuple(map(lang.divisor, shape)))
    groups = ceil_div(sizes.total, depth * plan.group_size)
    plan.launch_groups(fused, groups, arguments_of(problem), sizes=sizes)


class _Grid(NamedTuple):
    total: int
    shape: Shape


@functools.cache
def _reference_kernel(form: Form) -> Kernel:
    results = tuple(results_of(form.formula))

    @lang.unrolled
    def compute(a: Arguments, position: Shape) -> None:
        Elements(form, a).at(position).store(results)

    @lang.kernel
    def fused(item: NdItem, a: Arguments, s: _Grid) -> None:
        for i in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            compute(a, lang.unravel(i, s.shape))

    return fused


def plan_reference(plan: Plan, problem: Fused) -> None:
    """One work item for each element."""
    shape = problem.shape[: problem.grid.stop]
    fused, sizes = _reference_kernel(form_of(problem, len(shape) - 1, 1)), _Grid(math.prod(shape), shape)
    plan.launch_items(fused, sizes.total, arguments_of(problem), sizes=sizes)
