"""Whole matrix products for each group g, over rows that may lie anywhere (`rows.py`).

    matmul:          c[row, g, :] = a[row, g, :] B[g] + bias[g]
    outer products:  c[g] = sum of outer(a[row, g, :], b[row, g, :])   # the rows are the GEMM's K

Both take 2 * rows * inputs * outputs operations. `matmul` takes a block of up to 240 rows, where they lie,
through each panel of B, so B is read once for each block. B is packed beforehand if it is frozen or there are
many blocks, and otherwise by each task, one K block at a time, in its core's cache.

`outer_products` packs 256 rows of up to 192 of a's features and of one panel of b's, so b is read once for
each 192 rows of c. If a is b, it leaves out the tiles below the diagonal.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..... import language as lang
from .....language import Array, Kernel, NdItem, Pointer
from .....layout import Tensor
from .....planning.plan import Plan, Tasks, ceil_div, round_up
from ...copy import packed, parameter
from ...epilogue import PLAIN, Epilogue, Output, output
from ...work import Address, claiming, first_tasks, moved, next_tasks
from .epilogue import Result, Sums, copy_bias, tile_finisher
from .kernel import A, B, C, Microkernel, Prefetch, choose_microkernel, macro_kernel, spread_pitch
from .packing import pack_matrices, panel_packer
from .rows import Rows, as_rows, count_rows, length_of_line, list_rows, plan_rows
from .schedule import KC, Segment
from .sharing import FETCH_TIME, Product, cores_for

_FEWEST_ROWS, _MOST_ROWS = 24, 240  # of a block; many cores may need still fewer
_OUTER_ROWS, _OUTER_DEPTH = 192, 256
_MOST_REPACKINGS = 2  # of B by the tasks, that cost less than a trip through memory
_SMALLEST_PART = 4096  # vector multiply-adds, that pay for claiming them


def _row_packer(lanes: int) -> Callable[..., None]:
    @lang.device_func
    def pack_rows(x: Array, listed: Pointer, count: int, group: int, first: int, block: Array) -> None:
        """Into (row, vector, lane): the features from the `first` on, with zeros past the last."""
        for row in range(count):
            source, left = x.at(0, 0, 0, 0, group, first) + listed[row], x.shape[5] - first
            for at in range(block.shape[1]):
                lang.store(block.at(row, at), lang.load(source + at * lanes, lanes, left - at * lanes))

    return pack_rows


class _Weights(NamedTuple):
    panels: Array  # (group, panel, 1, k, NR); or if the tasks pack, (worker, 1, 1, a K block, NR)
    source: Any  # in that case an array of (group, k, column), and otherwise ()
    bias: Array  # (group, column)
    depth: int
    kc: int


class _Matmul(NamedTuple):
    a: Array
    b: _Weights
    c: Array
    out: Output
    blocks: Array  # (worker, row, vector of k, lane), if a has to be converted to reals
    tasks: Tasks  # if every line has all its rows
    sums: Array  # (worker, row, NR), and after them the panel's bias
    clears: int  # whether c is zeroed past the lengths


@functools.lru_cache(256)
def _matmul_kernel(
    shape: Microkernel, epilogue: Epilogue, has_spare_columns: bool, converts: bool, transposes: bool | None
) -> Kernel:
    """Tasks pack B, and perhaps transpose it, unless `transposes` is None."""
    packs, pack_panel = transposes is not None, panel_packer(shape, bool(transposes))
    ahead = Prefetch(rows=not converts and shape.unroll == 1, panel=not packs, streams=not packs)
    multiply_block = macro_kernel(shape, tile_finisher(epilogue, has_spare_columns), ahead)
    pack_rows, lanes, nr, room = _row_packer(shape.lanes), shape.lanes, shape.nr, _MOST_ROWS + 2 * shape.mr

    @lang.unrolled
    def rows_of_a(m: _Matmul, worker: int, group: int, sources: Pointer) -> A:
        if converts:
            return A(start=m.blocks.at(worker), rows=m.blocks.strides[1], step=1)
        return A(start=m.a.at(0, 0, 0, 0, group), rows=sources, step=1)

    @lang.device_func
    def packed_block(b: _Weights, worker: int, group: int, panel: int, k: int, depth: int) -> Pointer:
        return b.panels.at(group, panel, 0, k)

    @lang.device_func
    def pack_block(b: _Weights, worker: int, group: int, panel: int, k: int, depth: int) -> Pointer:
        source, columns = b.source.at(group, k, panel * nr), b.source.shape[2] - panel * nr
        pack_panel(source, b.source.strides[1:], depth, columns, b.panels.at(worker))
        return b.panels.at(worker)

    block_of_b: Callable[..., Pointer] = pack_block if packs else packed_block

    @lang.device_func
    def clear_past_lengths(item: NdItem, rows: Rows, c: Array) -> None:
        for index in range(item.get_global_id(0), c.shape[2] * c.shape[4], item.get_global_range(0)):
            line, group = lang.unravel(index, (c.shape[2], c.shape[4]))
            for row in range(length_of_line(rows, line), rows.length):
                for at in range(0, c.shape[5], lanes):
                    lang.store(c.at(0, 0, line, row, group) + at, lang.splat(0.0, lanes), c.shape[5] - at)

    @lang.kernel
    def matmul(item: NdItem, rows: Rows, m: _Matmul) -> None:
        worker, height, existing = item.get_global_id(0), m.sums.shape[1] - 1, count_rows(rows)
        sources, places = lang.private_array(room, "int64"), lang.private_array(room, "int64")
        sums = Sums(m.sums.at(worker), rows=nr, bias=height * nr)
        blocks, panels = lang.blocks_in(existing, height), lang.blocks_in(m.c.shape[5], nr)
        total = m.c.shape[4] * blocks * panels
        tasks = Tasks(total, min(m.tasks.parts, total), m.tasks.workers, m.tasks.claimed)
        (start, stop), listed, count = first_tasks(item, tasks), -1, 0
        while start < stop:
            for task in range(start, stop):
                group, block, panel = lang.unravel(task, (0, blocks, panels))
                if task // panels != listed:
                    listed, count = task // panels, min(height, existing - block * height)
                    list_rows(rows, block * height, count, m.a, sources, m.c, places)
                    for spare in range(count, count + room - _MOST_ROWS):  # the epilogue prefetches ahead
                        places[spare] = places[count - 1]
                    if converts:
                        pack_rows(m.a, sources, count, group, 0, m.blocks[worker])
                columns = m.c.shape[5] - panel * nr
                copy_bias(m.b.bias.at(group, panel * nr), columns, sums.start + sums.bias, shape)
                a = rows_of_a(m, worker, group, sources)
                c = Result(sums, moved(m.out, group * m.c.strides[4] + panel * nr), places, columns)
                for k in range(0, m.b.depth, m.b.kc):
                    segment = Segment(a=k, b=0, depth=min(m.b.kc, m.b.depth - k))
                    b = B(block_of_b(m.b, worker, group, panel, k, segment.depth), pitch=lanes, step=nr)
                    multiply_block(a, b, c, count, segment, 1, k == 0, k + m.b.kc >= m.b.depth)
            start, stop = next_tasks(item, tasks, start)
        if m.clears:
            clear_past_lengths(item, rows, m.c)

    return matmul


def with_adjacent_features(plan: Plan, x: Tensor) -> Tensor:
    """The tensor, or a copy whose last stride is 1. Groups that share their data still do."""
    if x.strides[-1] == 1 or x.shape[-1] == 1:
        return x
    if x.strides[-2]:
        return packed(plan, x)
    shared = packed(plan, x.cut(len(x.shape) - 2, 0, 1))
    return shared.view(x.shape, (*shared.strides[:-2], 0, 1))


def _cut_rows(plan: Plan, rows: int, product: Product) -> tuple[Microkernel, int]:
    """The tile, and the height of a block. Its rows of A take up to a third of the core's cache."""
    groups, depth, columns, cores = product
    usual = choose_microkernel(plan.device, plan.lanes, columns)
    fitting = plan.device.cache_bytes // 3 // plan.real_bytes // depth
    # With fewer rows than a panel has columns, it is less to fetch A for each panel than B for each block.
    fitting = min(max(fitting, 48), _MOST_ROWS) if fitting > usual.nr else _MOST_ROWS
    fewest, panels = ceil_div(rows, fitting), groups * ceil_div(columns, usual.nr)
    if fewest >= cores or cores <= 2:  # whole rows stay in a core's cache from one layer to the next
        shares_b = depth * columns > rows * (depth + columns) and (panels % cores == 0 or panels >= 8 * cores)
        blocks = fewest if groups >= 8 * cores else min(round_up(fewest, cores), ceil_div(rows, _FEWEST_ROWS))
        return usual, round_up(ceil_div(rows, 1 if shares_b and fewest == 1 else blocks), usual.mr)
    ways, fetching_a_row = [], depth / plan.lanes * FETCH_TIME
    for shape, handicap in product.shapes(usual, plan.device):
        panels = groups * ceil_div(columns, shape.nr)
        whole_rounds = (rounds * cores // panels for rounds in (1, 2, 3, 4, 6, 8))
        for blocks in {fewest, cores, *(max(blocks, fewest) for blocks in whole_rounds)}:
            height = round_up(ceil_div(rows, blocks), shape.heights[-1])
            time = product.time(shape, ceil_div(rows, height), height, fetching_a_row)
            ways.append((time * handicap, shape, height))
    return min(ways)[1:]


def _plan_weights(plan: Plan, b: Tensor, bias: Tensor | None, shape: Microkernel, packers: int) -> _Weights:
    """So many workers pack B as they go. With none, it is packed beforehand."""
    groups, depth, columns = b.shape
    biases = parameter(plan, bias, columns).view((groups, columns), (columns if bias else 0, 1)).array()
    kc = ceil_div(depth, ceil_div(depth, KC))
    if not packers:
        return _Weights(pack_matrices(plan, b, shape.vectors), (), biases, depth, kc)
    panels = plan.scratch((packers, 1, 1, round_up(kc, plan.lanes), shape.nr))
    return _Weights(panels.array(), b.array(), biases, depth, kc)


def plan_matmul(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    c: Tensor,
    *,
    clears: bool = False,
    epilogue: Epilogue = PLAIN,
    out: Output | None = None,
) -> None:
    """`a` is (*rows, group, k), `b` (group, k, column), and `c` (*rows, group, column) with adjacent columns.

    With `lengths` the rows are (sequence, step), and `clears` zeroes c past them.
    """
    (groups, depth, columns), rows = b.shape, math.prod(a.shape[:-2])
    width, cores = round_up(depth, plan.lanes), cores_for(plan, rows * b.size // plan.lanes, fewest=2)
    shape, height = _cut_rows(plan, rows, Product(groups, width, columns, cores))
    if plan.device.vector_bytes < 64:  # one k has too few multiply-adds to hide a loop and its prefetches
        shape = shape._replace(unroll=4)
    blocks, parts = ceil_div(rows, height), max(rows * b.size // plan.lanes // _SMALLEST_PART, cores)
    packs = b.buffer not in plan.frozen and blocks <= _MOST_REPACKINGS and 1 in b.strides[1:]
    weights = plan.for_any_size(_plan_weights, b, bias, shape, packs * cores)
    tasks = plan.tasks(groups * blocks * ceil_div(columns, shape.nr), cores, parts)
    converts = a.dtype != plan.real
    block = plan.scratch((tasks.workers, height * converts, spread_pitch(width, plan.lanes))).cut(2, 0, width)
    operands = _Matmul(
        a=as_rows(with_adjacent_features(plan, a)),
        b=weights,
        c=as_rows(c),
        out=out or output(c),
        blocks=block.split(2, width // plan.lanes).array(),
        tasks=tasks,
        sums=plan.scratch((tasks.workers, height + 1, shape.nr)).array(),
        clears=int(clears),
    )
    transposes = b.strides[2] != 1 if packs else None
    multiply = _matmul_kernel(shape, epilogue, columns % shape.nr > 0, converts, transposes)
    plan.launch_workers(multiply, tasks, plan_rows(plan, operands.a, lengths), sizes=operands)


class _OuterProducts(NamedTuple):
    a: Array
    b: Array
    partials: Array  # (split of the rows, group, a's feature, b's feature)
    a_blocks: Array  # (worker, row, vector of features, lane), like the next
    b_blocks: Array
    features: Address  # where each starts in a's block, which has a strip for each vector of them
    is_symmetric: int


@functools.cache
def _outer_kernel(shape: Microkernel) -> Kernel:
    lanes, nr = shape.lanes, shape.nr
    multiply_block, pack_rows = macro_kernel(shape), _row_packer(lanes)

    @lang.device_func
    def add_split(task: int, worker: int, rows: Rows, p: _OuterProducts) -> None:
        in_a, in_b = lang.private_array(_OUTER_DEPTH, "int64"), lang.private_array(_OUTER_DEPTH, "int64")
        a_block, b_block, height = p.a_blocks[worker], p.b_blocks[worker], p.a_blocks.shape[2] * lanes
        (splits, groups, features, columns), existing = p.partials.shape, count_rows(rows)
        split, group, index = lang.unravel(task, (splits, groups, lang.blocks_in(features, height)))
        top, begin, end = index * height, existing * split // splits, existing * (split + 1) // splits
        for first in range(begin, max(end, begin + 1), _OUTER_DEPTH):  # even no rows give zeros
            segment = Segment(a=0, b=0, depth=min(_OUTER_DEPTH, end - first))
            list_rows(rows, first, segment.depth, p.a, in_a, p.b, in_b)
            pack_rows(p.a, in_a, segment.depth, group, top, a_block)
            for column in range(top // nr * nr if p.is_symmetric else 0, columns, nr):
                pack_rows(p.b, in_b, segment.depth, group, column, b_block)
                a = A(start=a_block.at(0), rows=p.features, step=lanes)
                b = B(start=b_block.at(0), pitch=lanes, step=nr)
                c = C(start=p.partials.at(split, group, top, column), rows=columns)
                bottom = min(column + nr, features) if p.is_symmetric else features
                multiply_block(a, b, c, min(height, bottom - top), segment, 1, first == begin, False)

    return claiming("outer_products", add_split)


def plan_outer_partials(plan: Plan, a: Tensor, b: Tensor, lengths: Tensor | None) -> Tensor:
    """From two of (*rows, group, feature), as (split of the rows, group, a's feature, b's feature)."""
    (*rows, groups, features), columns, cores = a.shape, b.shape[-1], plan.device.compute_units
    shape, is_symmetric = choose_microkernel(plan.device, plan.lanes, columns), a == b
    k_blocks = ceil_div(math.prod(rows), _OUTER_DEPTH)
    for_cores = min(cores // (groups * max(k_blocks, 1)), features // _FEWEST_ROWS) if cores > 2 else 1
    height = round_up(ceil_div(features, max(ceil_div(features, _OUTER_ROWS), for_cores)), plan.lanes)
    blocks = groups * ceil_div(features, height)
    # More splits keep the cores busy and the float32 sums short, but each holds a copy of c.
    even = min(cores, ceil_div(4 * cores, blocks)) if is_symmetric else cores // math.gcd(cores, blocks)
    splits = 1 if blocks >= 8 * cores else min(even, k_blocks)
    splits = max(splits, ceil_div(k_blocks, KC))
    partials = plan.scratch((splits, groups, features, round_up(columns, shape.nr)))
    tasks = plan.tasks(splits * blocks)
    strips = plan.scratch((tasks.workers, height // plan.lanes, _OUTER_DEPTH + 1, plan.lanes))  # an odd pitch
    a = with_adjacent_features(plan, a)
    operands = _OuterProducts(
        a=as_rows(a),
        b=as_rows(a if is_symmetric else with_adjacent_features(plan, b)),
        partials=partials.array(),
        a_blocks=strips.pick([0, 2, 1, 3]).array(),
        b_blocks=plan.scratch((tasks.workers, _OUTER_DEPTH, shape.vectors, plan.lanes)).array(),
        features=plan.table([i // plan.lanes * strips.strides[1] + i % plan.lanes for i in range(height)]),
        is_symmetric=int(is_symmetric),
    )
    plan.launch_workers(
        _outer_kernel(shape), tasks, tasks, sizes=(plan_rows(plan, operands.a, lengths), operands)
    )
    return partials.cut(3, 0, columns)
