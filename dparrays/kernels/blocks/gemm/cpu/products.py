"""Whole matrix products over the steps of sequences, of which only those before each length are touched.

    matmul:          c[n, t, g, :] = a[n, t, g, :] B[g] + bias[g]        # the steps are the GEMM's rows
    outer products:  c[g] = sum of outer(a[n, t, g, :], b[n, t, g, :])   # the steps are its K

Both take 2 * steps * rows * columns operations. `matmul` takes a block of up to 240 steps, where they lie,
through each panel of B, so B is read once for each block. `outer_products` packs 256 steps of up to 192 of
a's features and of one panel of b's, so b is read once for each 192 rows of c.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .....language import (
    Array,
    Kernel,
    NdItem,
    Pointer,
    Records,
    blocks_in,
    clamp,
    device_func,
    kernel,
    load,
    offset,
    private_array,
    splat,
    store,
    unravel,
    unrolled,
)
from .....layout import Tensor
from .....planning.plan import Plan, Tasks, ceil_div, round_up
from ...copy import packed, parameter, plan_copy
from ...epilogue import PLAIN, Epilogue, Output, output
from ...work import Address, first_tasks, moved, my_tasks, next_tasks
from ..splits import plan_total
from .epilogue import Result, Sums, copy_bias, tile_finisher
from .kernel import A, B, C, Microkernel, choose_microkernel, macro_kernel, multiplier, spread_pitch
from .packing import pack_matrices
from .schedule import KC, Schedule, Segment, plan_schedule

_FEWEST_ROWS, _MOST_ROWS = 24, 240  # of a block of `matmul`
_OUTER_ROWS, _OUTER_DEPTH = 192, 256


class _Step(NamedTuple):
    sequence: int
    time: int


class _Steps(NamedTuple):
    lengths: Array
    longest: int
    listed: Records[_Step]  # room for a block of them for each worker


@device_func
def _count_steps(steps: _Steps) -> int:
    total = 0
    for sequence in range(steps.lengths.shape[0]):
        total += clamp(steps.lengths.at(sequence)[0], 0, steps.longest)
    return total


@device_func
def _list_steps(steps: _Steps, first: int, count: int, listed: Records[_Step]) -> None:
    """From the `first`-th of those that exist."""
    sequence, passed = 0, 0
    while passed < first + count:
        length = clamp(steps.lengths.at(sequence)[0], 0, steps.longest)
        for time in range(max(first - passed, 0), min(first + count - passed, length)):
            listed[passed + time - first] = _Step(sequence=sequence, time=time)
        sequence, passed = sequence + 1, passed + length


def _step_packer(lanes: int) -> Callable[..., None]:
    @device_func
    def pack_steps(
        x: Array, listed: Records[_Step], count: int, group: int, first: int, block: Array
    ) -> None:
        """As many features from the `first` on as the block's rows hold, with zeros past the last."""
        for row in range(count):
            source = x.at(listed[row].sequence, listed[row].time, group, first)
            for at in range(0, block.shape[1], lanes):
                store(block.at(row) + at, load(source + at, lanes, x.shape[3] - first - at))

    return pack_steps


class Gaps(NamedTuple):
    """Further elements that lie in a after every so many sequences."""

    every: int = 1
    elements: int = 0


class _Matmul(NamedTuple):
    a: Array
    gaps: Gaps
    b: Array  # (group, panel, 1, k, NR)
    bias: Address
    c: Array
    out: Output
    schedule: Schedule
    blocks: Array  # (worker, row, k), if a has to be converted to reals
    tasks: Tasks  # if every sequence has all its steps
    sums: Array  # (worker, row, NR), and after them the panel's bias
    clears: int  # whether c is zeroed past the lengths


@functools.lru_cache(256)
def _matmul_kernel(shape: Microkernel, epilogue: Epilogue, has_spare_columns: bool, converts: bool) -> Kernel:
    prefetches = "b" if converts or shape.unroll > 1 else "ab"
    multiply = multiplier(shape, tile_finisher(epilogue, has_spare_columns), prefetches)
    pack_steps, lanes, nr, room = _step_packer(shape.lanes), shape.lanes, shape.nr, _MOST_ROWS + shape.mr

    @unrolled
    def rows_of_a(m: _Matmul, worker: int, group: int, sources: Pointer) -> A:
        if converts:
            return A(start=m.blocks.at(worker), rows=m.blocks.strides[1], step=1)
        return A(start=m.a.at(0, 0, group), rows=sources, step=1)

    @device_func
    def clear_past_lengths(item: NdItem, steps: _Steps, c: Array) -> None:
        for index in range(item.get_global_id(0), c.shape[0] * c.shape[2], item.get_global_range(0)):
            sequence, group = unravel(index, (c.shape[0], c.shape[2]))
            for time in range(clamp(steps.lengths.at(sequence)[0], 0, steps.longest), steps.longest):
                for at in range(0, c.shape[3], lanes):
                    store(c.at(sequence, time, group) + at, splat(0.0, lanes), c.shape[3] - at)

    @kernel
    def matmul(item: NdItem, steps: _Steps, m: _Matmul) -> None:
        worker, height, existing = item.get_global_id(0), m.sums.shape[1] - 1, _count_steps(steps)
        sources, places = private_array(room, "int64"), private_array(room, "int64")
        listed, sums = steps.listed + worker * height, Sums(m.sums.at(worker), rows=nr, bias=height * nr)
        groups, blocks, panels = m.b.shape[0], blocks_in(existing, height), m.b.shape[1]
        count = groups * blocks * panels
        tasks = Tasks(count, min(m.tasks.parts, count), m.tasks.workers, m.tasks.claimed)
        (start, stop), current, rows = first_tasks(item, tasks), -1, 0
        while start < stop:
            for task in range(start, stop):
                group, index, panel = unravel(task, (groups, blocks, panels))
                if task // panels != current:
                    current, rows = task // panels, min(height, existing - index * height)
                    _list_steps(steps, index * height, rows, listed)
                    if converts:
                        pack_steps(m.a, listed, rows, group, 0, m.blocks[worker])
                    for row in range(rows + room - _MOST_ROWS):
                        step = listed[min(row, rows - 1)]
                        sources[row], places[row] = (
                            offset(step, m.a.strides[:2]),
                            offset(step, m.c.strides[:2]),
                        )
                        if m.gaps.elements:
                            sources[row] += step.sequence // m.gaps.every * m.gaps.elements
                columns = m.c.shape[3] - panel * nr
                copy_bias(
                    m.bias + (group * m.c.shape[3] + panel * nr), columns, sums.start + sums.bias, shape
                )
                b = B(start=m.b.at(group, panel), pitch=lanes, step=nr)
                c = Result(sums, moved(m.out, group * m.c.strides[2] + panel * nr), places, columns)
                multiply(rows_of_a(m, worker, group, sources), b, c, rows, m.schedule, 0)
            start, stop = next_tasks(item, tasks, start)
        if m.clears:
            clear_past_lengths(item, steps, m.c)

    return matmul


def with_adjacent_features(plan: Plan, x: Tensor) -> Tensor:
    """The tensor, or a copy whose last stride is 1. Groups that share their data still do."""
    if x.strides[3] == 1 or x.shape[3] == 1:
        return x
    if x.strides[2]:
        return packed(plan, x)
    shared = packed(plan, x.cut(2, 0, 1))
    return shared.view(x.shape, (*shared.strides[:2], 0, 1))


def _plan_steps(plan: Plan, lengths: Tensor, longest: int, room: int) -> _Steps:
    return _Steps(lengths=lengths.array(), longest=longest, listed=plan.scratch_records(room, _Step(0, 0)))


def _count_blocks(plan: Plan, rows: int, depth: int, columns: int, panels: int) -> int:
    """Cores share the rows, unless those are few beside B and its panels divide evenly among the cores."""
    cores = plan.device.compute_units
    fitting = min(max(plan.device.cache_bytes // 3 // plan.real_bytes // depth, 48), _MOST_ROWS)
    b_is_larger = depth * columns > rows * (depth + columns)
    if rows <= fitting and b_is_larger and (panels % cores == 0 or panels >= 8 * cores):
        return 1
    return min(round_up(ceil_div(rows, fitting), cores), ceil_div(rows, _FEWEST_ROWS))


def plan_matmul(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    lengths: Tensor,
    c: Tensor,
    *,
    clears: bool,
    epilogue: Epilogue = PLAIN,
    out: Output | None = None,
    gaps: Gaps = Gaps(),  # noqa: B008
) -> None:
    """`b` is (group, k, column), and c's columns are adjacent. `clears` zeroes c past the lengths.

    With `gaps`, a must hold reals, and have adjacent features.
    """
    (batch, longest, groups, depth), columns = a.shape, c.shape[3]
    shape, width = choose_microkernel(plan.device, plan.lanes, columns), round_up(depth, plan.lanes)
    if plan.device.vector_bytes < 64:  # one k has too few multiply-adds to hide a loop and its prefetches
        shape = shape._replace(unroll=4)
    blocks = _count_blocks(plan, batch * longest, width, columns, groups * ceil_div(columns, shape.nr))
    height = round_up(ceil_div(batch * longest, blocks), shape.mr)
    tasks = plan.tasks(groups * blocks * ceil_div(columns, shape.nr))
    workers, converts = tasks.workers, a.dtype != plan.real
    block = plan.scratch((workers, height * converts, spread_pitch(width, plan.lanes))).cut(2, 0, width)
    operands = _Matmul(
        a=with_adjacent_features(plan, a).array(),
        gaps=gaps,
        b=pack_matrices(plan, b, shape.vectors),
        bias=parameter(plan, bias, groups * columns),
        c=c.array(),
        out=out or output(c),
        schedule=plan_schedule(plan, [[Segment(a=0, b=0, depth=depth)]], a_step=1, b_step=shape.nr),
        blocks=block.array(),
        tasks=tasks,
        sums=plan.scratch((workers, height + 1, shape.nr)).array(),
        clears=int(clears),
    )
    steps = _plan_steps(plan, lengths, longest, workers * height)
    plan.launch_workers(
        _matmul_kernel(shape, epilogue, columns % shape.nr > 0, converts), tasks, steps, sizes=operands
    )


class _OuterProducts(NamedTuple):
    a: Array
    b: Array
    partials: Array  # (split of the steps, group, row, column)
    a_blocks: Array  # (worker, step, row)
    b_blocks: Array  # (worker, step, NR)


@functools.cache
def _outer_kernel(shape: Microkernel) -> Kernel:
    multiply_block, pack_steps, lanes, nr = (
        macro_kernel(shape),
        _step_packer(shape.lanes),
        shape.lanes,
        shape.nr,
    )

    @kernel
    def outer_products(item: NdItem, steps: _Steps, p: _OuterProducts) -> None:
        worker, height, existing = item.get_global_id(0), p.a_blocks.shape[2], _count_steps(steps)
        a_block, b_block, listed = (
            p.a_blocks[worker],
            p.b_blocks[worker],
            steps.listed + worker * _OUTER_DEPTH,
        )
        splits, groups, rows, columns = p.partials.shape
        start, stop = my_tasks(item, splits * groups * blocks_in(rows, height))
        for task in range(start, stop):
            split, group, index = unravel(task, (splits, groups, blocks_in(rows, height)))
            top, begin, end = index * height, existing * split // splits, existing * (split + 1) // splits
            for first in range(begin, max(end, begin + 1), _OUTER_DEPTH):  # even no steps give zeros
                segment = Segment(a=0, b=0, depth=min(_OUTER_DEPTH, end - first))
                _list_steps(steps, first, segment.depth, listed)
                pack_steps(p.a, listed, segment.depth, group, top, a_block)
                for column in range(0, columns, nr):
                    pack_steps(p.b, listed, segment.depth, group, column, b_block)
                    a = A(start=a_block.at(0), rows=1, step=a_block.strides[0])
                    b = B(start=b_block.at(0), pitch=lanes, step=nr)
                    c = C(start=p.partials.at(split, group, top, column), rows=columns)
                    multiply_block(a, b, c, min(height, rows - top), segment, 1, first == begin, False)

    return outer_products


def plan_outer_products(plan: Plan, a: Tensor, b: Tensor, lengths: Tensor, c: Tensor) -> None:
    (batch, longest, groups, rows), cores = a.shape, plan.device.compute_units
    shape = choose_microkernel(plan.device, plan.lanes, c.shape[2])
    height = round_up(ceil_div(rows, ceil_div(rows, _OUTER_ROWS)), plan.lanes)
    blocks, k_blocks = groups * ceil_div(rows, height), ceil_div(batch * longest, _OUTER_DEPTH)
    # More splits keep the cores busy and the float32 sums short, but each holds a copy of c.
    splits = 1 if blocks >= 8 * cores else min(cores // math.gcd(cores, blocks), k_blocks)
    splits = max(splits, ceil_div(k_blocks, KC))
    partials, workers = (
        plan.scratch((splits, groups, rows, round_up(c.shape[2], shape.nr))),
        plan.workers(splits * blocks),
    )
    operands = _OuterProducts(
        a=with_adjacent_features(plan, a).array(),
        b=with_adjacent_features(plan, b).array(),
        partials=partials.array(),
        a_blocks=plan.scratch((workers, _OUTER_DEPTH, spread_pitch(height, plan.lanes)))
        .cut(2, 0, height)
        .array(),
        b_blocks=plan.scratch((workers, _OUTER_DEPTH, shape.nr)).array(),
    )
    steps = _plan_steps(plan, lengths, longest, workers * _OUTER_DEPTH)
    plan.launch_workers(_outer_kernel(shape), splits * blocks, steps, sizes=operands)
    plan_copy(plan, plan_total(plan, partials).cut(2, 0, c.shape[2]), c)
