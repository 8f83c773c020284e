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
from typing import NamedTuple

from ... import language as lang
from ...language import Divisor, Kernel, NdItem
from ...language._hardware import prefetch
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
_BATCH = 4  # elements that are loaded before any is stored
_AHEAD = 64  # of the element whose bin is prefetched


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[Divisor, ...]  # pieces, outer, owners, and columns if each is a task
    piece: int
    table: int  # the stride between the pieces' tables
    shift: int  # an owner has runs of 2**shift bins


def _task(walk: Callable[..., None]) -> Callable[..., None]:
    @lang.unrolled
    def run(task: int, _worker: int, a: Arrays, s: _Sizes) -> None:
        piece, outer, owner, column = lang.unravel(task, s.grid)
        a, start = a.of_column(outer, column), piece * s.piece
        walk(a._replace(y=a.y + piece * s.table), start, lang.minimum(start + s.piece, a.count), owner, s)

    return run


def _rows(by: Combiner, lanes: int, a: Arrays, start: int, stop: int, owner: int, s: _Sizes) -> None:
    """With one lane, only one column."""

    def step(i: int) -> None:
        at = bin_at(a, i)
        target, source = a.y + at * a.shape[2], a.values + i * a.value_strides[1]

        def update(j: int = 0, count: int | None = None) -> None:
            by.update(target + j, by.load(source + j, lanes, count), count)

        is_mine = (at >= 0) & ((at >> s.shift) & (s.grid[2].value - 1) == owner)
        lang.when(is_mine, (lambda: over_vectors(a.shape[2], lanes, update)) if lanes > 1 else update)

    lang.repeat(start, stop, step)


def _elements(by: Combiner, misses: bool, a: Arrays, start: int, stop: int, _owner: int, _s: _Sizes) -> None:
    """For rows of one element and one owner. So lean a loop keeps all that it needs in registers."""
    a = a._replace(index_stride=1)

    def step(first: int, count: int) -> None:
        places = [first + i for i in range(count)]
        for i in places * misses:
            prefetch(a.y + bin_at(a, lang.minimum(i + _AHEAD, stop - 1)))
        loaded = [(bin_at(a, i), by.load(a.values + i * a.value_strides[1])) for i in places]
        for at, value in loaded:
            lang.when(at >= 0, functools.partial(by.update, a.y + at, value))

    batches = lang.maximum(stop - start, 0) // _BATCH
    lang.repeat(0, batches, lambda batch: step(start + batch * _BATCH, _BATCH))
    lang.repeat(start + batches * _BATCH, stop, lambda i: step(i, 1))


@functools.cache
def _cpu_kernel(walk: Callable[..., None], by: Combiner, variant: int) -> Kernel:
    return claiming("scatter_in_order", _task(functools.partial(walk, by, variant)))


@functools.cache
def _item_kernel(by: Combiner) -> Kernel:
    run = _task(functools.partial(_rows, by, 1))

    @lang.kernel
    def scatter_in_order(item: NdItem, a: Arrays, s: _Sizes) -> None:
        for task in range(item.get_global_id(0), s.tasks, item.get_global_range(0)):
            run(task, 0, a, s)

    return scatter_in_order


def _sizes(grid: tuple[int, ...], piece: int, table: int = 0, shift: int = 0) -> _Sizes:
    return _Sizes(math.prod(grid), tuple(map(lang.divisor, grid)), piece, table, shift)


def plan_items(plan: Plan, problem: Scatter, owners: int = 1) -> None:
    """An item for each column and owner. The owners are a power of two."""
    outer, count, inner = problem.values.shape
    sizes = _sizes((1, outer, owners, inner), count)
    plan.launch_items(_item_kernel(problem.combiner), sizes.tasks, problem.arrays(), sizes=sizes)


def _plan_workers(plan: Plan, problem: Scatter, pieces: int = 1, table: int = 0) -> None:
    y, (outer, count, inner) = problem.y, problem.values.shape
    # A further owner pays only if an update takes much longer than reading its index.
    most = ceil_div(inner, 8) if count * inner >= _SHORTEST_PIECE else 1
    owners = 1 << (min(ceil_div(plan.device.compute_units, pieces * outer), most) - 1).bit_length()
    shift = (256 // (inner * y.itemsize)).bit_length()  # so that owners share few cache lines
    sizes = _sizes((pieces, outer, owners, 1), ceil_div(count, pieces), table, shift)
    tasks = streaming_tasks(plan, sizes.tasks, 4 * problem.values.size)
    if inner > 1:
        kernel = _cpu_kernel(_rows, problem.combiner, plan.lanes)
    else:
        misses = min(y.shape[1] * y.itemsize, count * 64) > plan.device.cache_bytes // 4
        kernel = _cpu_kernel(_elements, problem.combiner, misses)
        problem = problem._replace(index=packed(plan, problem.index))
    plan.launch_workers(kernel, tasks, tasks, sizes=(problem.arrays(), sizes))


def plan_cpu(plan: Plan, problem: Scatter) -> None:
    y, index, values, by, _ = problem
    (outer, count, inner), cells = values.shape, y.size // y.shape[0]
    values = values if inner == 1 or values.strides[2] == 1 else packed(plan, values)
    pieces = min(
        count // (_INDICES_FOR_A_BIN * y.shape[1]), count * inner // _SHORTEST_PIECE, _MOST_PIECES // outer
    )
    if pieces < 2 or by.primitive == SET or not by.may_regroup or cells * y.itemsize > _LARGEST_TABLE:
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
