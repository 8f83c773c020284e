"""Scatters that go through the indices in their order, which is the reference and the CPU's way.

    for each piece of the indices, each outer position, and each owner:       a task or an item
        for each index of the piece whose bin is the owner's:
            combine its row of values into the bin's row

Owners share the bins, so they change no result: each reads all the indices, and only its own rows. If the
bins are few and the indices many, a CPU cuts those into pieces, each with its own table in the cache. Only
the shape decides the cuts, and the tables are combined in their order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer
from ...language._hardware import either
from ...layout import Tensor
from ...planning.plan import Plan, ceil_div, round_up
from ..blocks.combining import SET, Combiner
from ..blocks.copy import packed, plan_copy
from ..blocks.loops import over_vectors
from ..blocks.work import claiming, streaming_tasks
from .operands import Arrays, Scatter, bin_at

_LARGEST_TABLE = 1 << 20  # bytes
_MOST_PIECES, _SHORTEST_PIECE = 64, 1 << 14
_INDICES_FOR_A_BIN = 8  # of each piece, so that clearing and merging the tables costs little
_BATCH = 8
_SPARE = 64  # elements for each worker


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[Divisor, ...]  # pieces, outer, owners, and columns if each is a task
    piece: int
    table: int  # the stride between the pieces' tables
    shift: int  # an owner has runs of 2**shift bins
    mask: int  # picks the owner from the number of a run, and keeps a sign


def _task(by: Combiner, lanes: int, batch: int = 1) -> Callable[..., None]:
    """It takes whole rows if it has several `lanes`, and else one column, a `batch` of elements at a time."""

    @lang.unrolled
    def run(task: int, worker: int, a: Arrays, spare: Pointer, s: _Sizes) -> None:
        piece, outer, owner, column = lang.unravel(task, s.grid)
        a, start = a.of_column(outer, column), piece * s.piece
        table, stop = a.y + piece * s.table, lang.minimum(start + s.piece, a.count)

        def locate(i: int) -> tuple[Any, Pointer, Pointer]:
            at = bin_at(a, i)
            is_mine = (at >> s.shift) & s.mask == owner
            return is_mine, table + at * (1 if batch > 1 else a.shape[2]), a.values + i * a.value_strides[1]

        def step(i: int) -> None:
            is_mine, target, source = locate(i)

            def update(j: int, count: int | None) -> None:
                by.update(target + j, by.load(source + j, lanes, count), count)

            lang.when(is_mine, lambda: over_vectors(a.shape[2], lanes, update) if lanes > 1 else update(0, None))

        def step_batch(turn: int) -> None:
            """Its loads come before its stores. Others' elements go to spare memory, to need no branch."""
            found = [locate(start + turn * batch + i) for i in range(batch)]
            values = [by.load(source) for *_, source in found]
            for i, (is_mine, target, _) in enumerate(found):
                by.update(either(is_mine, target, spare + (worker * _SPARE + i)), values[i])

        batches = lang.maximum(stop - start, 0) // batch if batch > 1 else 0
        if batch > 1:
            lang.repeat(0, batches, step_batch)
        lang.repeat(start + batches * batch, stop, step)

    return run


@functools.cache
def _cpu_kernel(by: Combiner, lanes: int) -> Kernel:
    return claiming("scatter_in_order", _task(by, lanes, _BATCH if lanes == 1 else 1))


@functools.cache
def _item_kernel(by: Combiner) -> Kernel:
    run = _task(by, 1)

    @lang.kernel
    def scatter_in_order(item: NdItem, a: Arrays, s: _Sizes) -> None:
        for task in range(item.get_global_id(0), s.tasks, item.get_global_range(0)):
            run(task, 0, a, a.y, s)

    return scatter_in_order


def _sizes(grid: tuple[int, ...], piece: int, table: int = 0, shift: int = 0) -> _Sizes:
    return _Sizes(math.prod(grid), tuple(map(lang.divisor, grid)), piece, table, shift, grid[2] - 1 - 2**63)


def plan_items(plan: Plan, problem: Scatter, owners: int = 1) -> None:
    """An item for each column and owner. The owners are a power of two."""
    outer, count, inner = problem.values.shape
    sizes = _sizes((1, outer, owners, inner), count)
    plan.launch_items(_item_kernel(problem.combiner), sizes.tasks, problem.arrays(), sizes=sizes)


def _plan_workers(plan: Plan, problem: Scatter, pieces: int = 1, table: int = 0) -> None:
    y, (outer, count, inner) = problem.y, problem.values.shape
    # A further owner pays only if an update takes much longer than reading its index.
    misses = y.shape[1] * y.itemsize > plan.device.cache_bytes
    most = max(inner // 4, 4 if misses else 1) if count * inner >= _SHORTEST_PIECE else 1
    owners = 1 << (min(ceil_div(plan.device.compute_units, pieces * outer), most) - 1).bit_length()
    shift = (256 // (inner * y.itemsize)).bit_length()  # so that owners share few cache lines
    sizes = _sizes((pieces, outer, owners, 1), ceil_div(count, pieces), table, shift)
    tasks = streaming_tasks(plan, sizes.tasks, 4 * problem.values.size)
    kernel = _cpu_kernel(problem.combiner, plan.lanes if inner > 1 else 1)
    spare = plan.scratch((tasks.workers, _SPARE), y.dtype)
    plan.launch_workers(kernel, tasks, tasks, sizes=(problem.arrays(), spare, sizes))


def plan_cpu(plan: Plan, problem: Scatter) -> None:
    y, index, values, by, _ = problem
    (outer, count, inner), cells = values.shape, y.size // y.shape[0]
    values = values if inner == 1 or values.strides[2] == 1 else packed(plan, values)
    pieces = min(
        count // (_INDICES_FOR_A_BIN * y.shape[1]), count * inner // _SHORTEST_PIECE, _MOST_PIECES // outer
    )
    if pieces < 2 or by.primitive == SET or cells * y.itemsize > _LARGEST_TABLE:
        _plan_workers(plan, Scatter(y, index, values, by))
        return
    pitch = round_up(y.size, 32)  # tables share no cache line
    tables = plan.scratch((pieces, pitch), by.dtype)
    plan_copy(plan, _repeated(plan, by.identity, by.dtype, tables.shape), tables)
    _plan_workers(plan, Scatter(tables.reshaped(y.shape), index, values, by), pieces, pitch)
    rows = tables.view((outer, pieces, cells), (cells, pitch, 1))  # which all go to one bin
    _plan_workers(
        plan, Scatter(y.reshaped((outer, 1, cells)), _repeated(plan, 0, "int16", [pieces]), rows, by)
    )


def _repeated(plan: Plan, number: float, dtype: str, shape: tuple[int, ...] | list[int]) -> Tensor:
    return plan.table([number], dtype).view(shape, [0] * len(shape))
