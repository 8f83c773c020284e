"""Runs a program on every `Row` of some arrays.

    for each row, or piece of one (a vector of rows at a time if the lanes run across them):
        program(row, scalars)

The first array has the full shape, and its memory order is followed. The others broadcast against it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from types import MethodType
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem
from ....layout import Shape, Tensor, memory_order, merge_axes
from ....planning.plan import Plan, Tasks, ceil_div, round_up
from ..copy import packed, packed_result
from ..loops import RUN
from ..work import Address, first_tasks, next_tasks, streaming_tasks, vector_lanes
from . import shared_reals
from .row import DEPTH, MOST_FIELDS, Row, Share, Split, Tiling

Program = Callable[[Row, Any], None]
Arrays = Mapping[str, Tensor | None]

_ITEMS_PER_UNIT = 1024  # that keep a GPU's memory busy
_FEWEST_ADJACENT = 4  # items that read side by side, when each lane has its own row
_SHORTEST_SPLIT, _SHORTEST_PIECE = 1 << 16, 1 << 13  # elements: a shorter row is over before its launches
_FEWEST_PIECES, _MOST_PIECES = 3, 64  # that repay the further reads; that every task may combine for itself


class _Operand(NamedTuple):
    first: Address
    strides: Shape  # along the grid
    step: int  # along a row


class _Rows(NamedTuple):
    grid: Shape  # the pieces, if rows are cut, and then the other axes
    length: int
    span: (
        int | None
    )  # of a piece, or zero for whole rows. None unless it is a reduction's, or they are split.
    along: bool


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[Divisor, ...]  # of which the last axis may count vectors
    columns: int  # the size of that last axis
    length: int
    span: int
    width: Divisor  # items for a row
    partials: Any  # if rows are split, a `Split`'s for each task
    rows: int  # the tasks that have the same piece


def _kernel(family: str, program: Program, tiling: Tiling, cut: str, real_bytes: int) -> Kernel:
    """Rows are `cut` "never", "apart" into pieces that are rows of their own, or are "split"."""
    lanes = tiling.state_lanes
    shared_bytes = shared_reals(MOST_FIELDS * lanes, tiling.group_size) * real_bytes

    @lang.unrolled
    def run(operands: tuple[_Operand, ...], scalars: Any, task: int, s: _Sizes, share: Any = None) -> None:
        *outer, last = lang.unravel(task, s.grid)
        at, split = (*outer, last * lanes), None
        length = s.length if cut == "never" else lang.minimum(s.length - at[0] * s.span, s.span)
        arrays = [(operand.first + lang.offset(at, operand.strides), operand.step) for operand in operands]
        rows = s.columns - at[-1] if lanes > 1 and not share else None
        if cut == "split":
            partials = s.partials + (task - at[0] * s.rows) * (MOST_FIELDS * lanes)
            split = Split(at[0], s.grid[0].value, partials, s.rows * (MOST_FIELDS * lanes), s.length)
        program(
            Row(tiling, dict(zip(tiling.names, arrays, strict=True)), length, rows, share, split), scalars
        )

    @lang.unrolled
    def run_together(operands: Any, scalars: Any, index: int, member: int, s: _Sizes) -> None:
        task, rank = lang.div_mod(index, s.width)
        share = Share(rank, s.width, member, task < s.tasks, lang.local_memory(shared_bytes))
        run(operands, scalars, lang.minimum(task, s.tasks - 1), s, share)

    def rows_by_worker(item: NdItem, operands: Any, scalars: Any, tasks: Tasks, s: _Sizes) -> None:
        first, stop = first_tasks(item, tasks)
        while first < stop:
            for task in range(first, stop):
                run(operands, scalars, task, s)
            first, stop = next_tasks(item, tasks, first)

    def rows_by_items(item: NdItem, operands: Any, scalars: Any, s: _Sizes) -> None:
        run_together(operands, scalars, item.get_global_id(0), item.get_local_id(0), s)

    def rows_in_turn(item: NdItem, operands: Any, scalars: Any, s: _Sizes) -> None:
        for task in range(item.get_global_id(0), s.tasks, item.get_global_range(0)):
            run(operands, scalars, task, s)

    return lang.kernel(
        rows_by_worker if family == "cpu" else rows_by_items if family == "gpu" else rows_in_turn
    )


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.view(shape, [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.strides, strict=True)])


def _unbroadcast(tensor: Tensor) -> Tensor:
    shape = [n if s else min(n, 1) for n, s in zip(tensor.shape, tensor.strides, strict=True)]
    return tensor.view(shape, tensor.strides)


def _order(first: Tensor, axes: range) -> tuple[list[int], list[int]]:
    """The axes of more or less than one element from slow to fast, with a row's together; and a row's."""
    order = [axis for axis in memory_order(first) if first.shape[axis] != 1]
    inside = [axis for axis in order if axis in axes]
    if inside and order.index(inside[-1]) - order.index(inside[0]) >= len(inside):
        order = [axis for axis in order if axis not in axes] + inside
    return order, inside


def _width(plan: Plan, along: bool, vectors: int, tasks: int, held: int) -> int:
    """How many of a GPU's items share a row."""
    needed = min(1 << (max(ceil_div(vectors, held), 1) - 1).bit_length(), plan.group_size)
    filling = 1 << (ceil_div(plan.device.compute_units * _ITEMS_PER_UNIT, tasks) - 1).bit_length()
    return needed if along else min(needed, max(filling, 32 // _FEWEST_ADJACENT))


def piece_length(plan: Plan, family: str, x: Tensor, axis: int) -> int:
    """Of the pieces that rows should be cut into, to keep the device busy."""
    length, along = x.shape[axis], _order(x, range(axis, axis + 1))[0][-1:] == [axis]
    if family == "cpu" and not along:  # the next vector of rows then finds its lines on their way
        return RUN * DEPTH
    lanes = {"cpu": plan.lanes, "gpu": 4}.get(family, 1)
    items = (plan.group_size if along else 32 // _FEWEST_ADJACENT) if family == "gpu" else 1
    busy = plan.device.compute_units * (_ITEMS_PER_UNIT if plan.for_gpu else 8) // items
    pieces = ceil_div(busy * (1 if along else lanes) * max(length, 1), max(x.size, 1))
    shortest = DEPTH * items * (lanes if along else 1) * (4 if family == "gpu" else 8 * RUN)
    span = round_up(max(ceil_div(length, pieces), 1), shortest)
    return min(span, RUN * DEPTH * items) if family == "gpu" and not along else span  # for a plain loop


def _split_span(plan: Plan, family: str, rows: int, length: int, along: bool) -> int:
    """The length of a piece, or zero if whole rows keep the device busy."""
    lanes = 1 if along else {"cpu": plan.lanes, "gpu": 4}.get(family, 1)
    elements = length * min(lanes, rows)
    pieces = min(
        plan.device.compute_units // ceil_div(rows, lanes), elements // _SHORTEST_PIECE, _MOST_PIECES
    )
    if family == "reference" or elements < _SHORTEST_SPLIT or pieces < _FEWEST_PIECES:
        return 0
    return round_up(ceil_div(length, pieces), 64)  # whole vectors of any width


def plan_rows(
    plan: Plan,
    family: str,
    program: Program,
    axes: range,
    inputs: Arrays,
    outputs: Arrays,
    scalars: Any = (),
    span: int | None = None,
    reductions: int | None = None,
) -> None:
    """A row lies along these `axes`.

    A reduction gives a `span`. If not zero, it cuts a row into pieces, each with a cell of the outputs.
    Any other program says how many `reductions` it makes, so that long rows may be split.
    """
    first = next(filter(None, inputs.values()))
    shape, (order, inside) = first.shape, _order(first, axes)
    others = [axis for axis in order if axis not in axes]
    if not math.prod(shape[axis] for axis in others):
        return
    dense = [axis for axis in range(len(shape)) if axis not in order] + order

    def suits(tensor: Tensor) -> bool:
        strides = [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.strides, strict=True)]
        is_line = all(strides[a] == strides[b] * shape[b] for a, b in itertools.pairwise(inside))
        return is_line and (family == "reference" or not order or strides[order[-1]] in (0, 1))

    with ExitStack() as stack:
        arrays = {
            name: broadcast(t if suits(t) else packed(plan, _unbroadcast(t), dense), shape)
            for name, t in inputs.items()
            if t
        }
        results = {
            name: broadcast(t if suits(t) else stack.enter_context(packed_result(plan, t, dense)), shape)
            for name, t in outputs.items()
            if t
        }
        arrays |= results
        steps = [t.strides[inside[-1]] if inside else 0 for t in arrays.values()]
        # The merging follows a dense array, since the first may be a broadcast.
        guide, *grids = merge_axes(
            first.reshaped([shape[axis] for axis in others]), *(t.pick(others) for t in arrays.values())
        )
        grid, strides = guide.shape or (1,), [t.strides or (0,) for t in grids]
        length, along = math.prod(shape[axis] for axis in inside), bool(inside) and order[-1] in axes
        split = 0 if reductions is None else _split_span(plan, family, math.prod(grid), length, along)
        operands = dict(zip(arrays, map(_Operand, arrays.values(), strides, steps), strict=True))
        if cut := span or split:
            grid, span = (max(ceil_div(length, cut), 1), *grid), cut
            for name, a in operands.items():
                jump, step = (a.step, 0) if name in results and not split else (a.step * cut, a.step)
                operands[name] = _Operand(a.first, (jump, *a.strides), step)
        rows = _Rows(grid, length, span, along)
        _launch(plan, family, program, operands, scalars, rows, reductions if split else None)


@functools.lru_cache(256)
def _known_kernel(family: str, function: Callable[..., None], owner: Hashable, *kind: Any) -> Kernel:
    """For a program that is a method: those of equal owners do not count as equal themselves."""
    return _kernel(family, MethodType(function, owner), *kind)


def _launch(
    plan: Plan,
    family: str,
    program: Program,
    operands: dict[str, _Operand],
    scalars: Any,
    rows: _Rows,
    reductions: int | None,
) -> None:
    """`reductions` is None unless the rows are split."""
    grid, length, span, along = rows
    uniform = tuple(name for name, a in operands.items() if not (a.step if along else a.strides[-1]))
    lanes, longest = plan.lanes if family == "cpu" else 1, min(span or length, length)
    if family == "gpu" and (varying := [a for name, a in operands.items() if name not in uniform]):
        views = (a.first.view((*grid, length), (*a.strides, a.step)) for a in varying)
        lanes = vector_lanes(len(grid) - (not along), *views)
    if family == "reference":
        uniform, along = tuple(operands), False
    vectors = ceil_div(longest, lanes) if along else longest
    counts = (*grid[:-1], grid[-1] if along else ceil_div(grid[-1], lanes))
    tasks, held, width = math.prod(counts), 0, 1
    if family == "gpu":
        held = DEPTH if lanes > 1 else 2 * DEPTH
        width = _width(plan, along, vectors, tasks, held)
        held = held if 0 < vectors <= held * width else 0
    # Plain loops for short rows. A CPU's reductions along a row gain too little to compile both kinds.
    one_kind = family == "reference" or (family == "cpu" and along and span is not None)
    levels = 5 if one_kind or vectors > RUN * DEPTH * width else 1
    tiling = Tiling(tuple(operands), uniform, lanes, along, plan.group_size * (family == "gpu"), held, levels)
    cut = "split" if reductions is not None else "apart" if span else "never"
    partials = plan.scratch((tasks, MOST_FIELDS, tiling.state_lanes)) if cut == "split" else ()
    arguments = tuple(a._replace(first=_unbroadcast(a.first)) for a in operands.values()), scalars
    axes = tuple(map(lang.divisor, counts))
    sizes = _Sizes(
        tasks, axes, grid[-1], length, span or 0, lang.divisor(width), partials, tasks // counts[0]
    )
    for known in range((reductions or 0) + 1):
        kind = tiling._replace(known=known), cut, plan.real_bytes
        if isinstance(program, MethodType):
            run = _known_kernel(family, program.__func__, program.__self__, *kind)
        else:
            run = _kernel(family, program, *kind)
        if family == "gpu":
            plan.launch_groups(run, ceil_div(tasks * width, plan.group_size), *arguments, sizes=sizes)
        elif family == "cpu":
            claims = streaming_tasks(plan, tasks, math.prod(grid) * longest)
            plan.launch_workers(run, claims, *arguments, claims, sizes=sizes)
        else:
            plan.launch_items(run, tasks, *arguments, sizes=sizes)
