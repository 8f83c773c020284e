"""Whole matrix products for each group g, over rows that may lie anywhere (`rows.py`).

    c[row, g, :] = epilogue(a[row, g, :] B[g] + bias[g])

It takes 2 * rows * inputs * outputs operations. A task takes a block of up to 240 rows through one panel of
B, so B is read once for each block. The rows are read where they lie, unless they have to be converted,
transposed or rounded to 16-bit `pairs`: a worker does that once for all its panels. B is packed beforehand
if it is frozen or there are many blocks, and otherwise by each task (`weights.py`).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from ..... import language as lang
from .....language import Array, Kernel, NdItem, Pointer, Vec
from .....layout import Tensor
from .....planning.deferral import decided, deferred, lesser
from .....planning.plan import Plan, Tasks, ceil_div, round_up
from ...copy import packed
from ...copy.movers import mover
from ...epilogue import PLAIN, Epilogue, Output, finisher, output, plain
from ...work import first_tasks, moved, next_tasks
from . import pairs
from .epilogue import Result, Sums, copy_bias, tile_finisher
from .kernel import A, B, C, Microkernel, Prefetch, choose_microkernel, load_row, macro_kernel, spread_pitch
from .rows import Rows, as_rows, count_rows, length_of_line, list_rows, plan_rows
from .schedule import Segment
from .sharing import FETCH_TIME, Product, cores_for
from .weights import Source, Weights, block_getter, choose_source, element_reader, plan_weights

FEWEST_ROWS, MOST_ROWS = 24, 240  # of a block; many cores may need still fewer
# Of B by the tasks, that cost less than a trip through memory: plain copies, and transposing ones.
_MOST_COPIES, _MOST_TURNS = 4, 2
_PLAIN_DEPTH = 64  # k that the fallback copies at a time
_SMALLEST_PART = 4096  # vector multiply-adds, that pay for claiming them


def row_packer(lanes: int) -> Callable[..., None]:
    @lang.device_func
    def pack_rows(x: Array, listed: Pointer, count: int, group: int, first: int, block: Array) -> None:
        """Into (row, vector, lane): the features from the `first` on, with zeros past the last."""
        for row in range(count):
            source, left = x.at(0, 0, 0, 0, group, first) + listed[row], x.shape[5] - first
            for at in range(block.shape[1]):
                lang.store(block.at(row, at), lang.load(source + at * lanes, lanes, left - at * lanes))

    return pack_rows


class _Matmul(NamedTuple):
    a: Array
    b: Weights
    c: Array
    out: Output
    blocks: Array  # (worker, row, vector of k, lane), if a has to be converted to reals or to pairs
    tasks: Tasks  # if every line has all its rows
    sums: Array  # (worker, row, NR), and after them the panel's bias
    plain_sums: Array  # (worker, row, NR), for the fallback of pairs
    clears: int  # whether c is zeroed past the lengths


def _row_preparer(shape: Microkernel, copying: str) -> Callable[..., Vec]:
    has_pairs, converts, turns = shape.has_pairs, bool(copying), copying == "transposed"
    pack_rows, turn = row_packer(shape.lanes), mover(shape.lanes, transposed=True)

    @lang.device_func
    def prepare_rows(m: _Matmul, worker: int, group: int, sources: Pointer, count: int) -> Vec:
        """Gives the sum of the scales of pairs."""
        total = lang.splat(0.0)
        if has_pairs:
            for row in range(count):
                given = m.a.at(0, 0, 0, 0, group) + sources[row]
                total += pairs.round_row(given, m.b.depth, m.b.kc, m.blocks.at(worker, row))
        elif turns:
            first, block = m.a.at(0, 0, 0, 0, group) + sources[0], plain(m.blocks.at(worker))
            turn(first, m.a.strides[5], block, m.blocks.strides[1], m.b.depth, count)
        elif converts:
            pack_rows(m.a, sources, count, group, 0, m.blocks[worker])
        return total

    return prepare_rows


def _plain_finisher(shape: Microkernel, source: Source, epilogue: Epilogue) -> Callable[..., None]:
    """Fallback for tasks whose pairs met NaN or infinity. Their finite sums are kept as they are."""
    floats, lanes, nr = Microkernel((1,), shape.vectors, shape.lanes), shape.lanes, shape.nr
    multiply_block, element, finish = macro_kernel(floats), element_reader(source), finisher(epilogue)
    room = _PLAIN_DEPTH * nr

    @lang.device_func
    def finish_plainly(
        m: _Matmul, a: A, group: int, first: int, c: Result, count: int, plain: Pointer
    ) -> None:
        panel = lang.private_array(room)
        for k in range(0, m.b.depth, _PLAIN_DEPTH):
            segment = Segment(a=k, b=0, depth=min(_PLAIN_DEPTH, m.b.depth - k))
            for column in range(nr):
                for i in range(segment.depth):
                    panel[i * nr + column] = element(m.b, group, k + i, first + min(column, c.columns - 1))
            multiply_block(a, B(panel, lanes, nr), C(plain, nr), count, segment, 1, k == 0, False)
        for row in range(count):
            for at in range(0, min(nr, c.columns), lanes):
                total = lang.load(c.sums.start + (row * nr + at), lanes)
                bias = lang.load(c.sums.start + (c.sums.bias + at), lanes)
                again = lang.load(plain + (row * nr + at), lanes) + bias
                total = lang.where(lang.fabs(total) < math.inf, total, again)
                finish(total, moved(c.out, c.out_rows[row]), at, c.columns - at)

    return finish_plainly


@functools.lru_cache(256)
def _matmul_kernel(
    shape: Microkernel, epilogue: Epilogue, has_spare_columns: bool, copying: str, source: Source
) -> Kernel:
    """`copying` of A's blocks is "straight", "transposed" or ""."""
    converts, prepare_rows = bool(copying), _row_preparer(shape, copying)
    streams, has_pairs = source.is_streamed, shape.has_pairs
    ahead = Prefetch(rows=not converts and shape.unroll == 1, panel=streams, streams=streams)
    multiply_block = macro_kernel(shape, tile_finisher(epilogue, has_spare_columns), ahead)
    lanes, nr, room = shape.lanes, shape.nr, MOST_ROWS + 2 * shape.mr
    block_of_b, finish_plainly = block_getter(shape, source), _plain_finisher(shape, source, epilogue)

    @lang.unrolled
    def rows_of_a(m: _Matmul, worker: int, group: int, sources: Pointer) -> A:
        if converts:
            return A(start=m.blocks.at(worker), rows=m.blocks.strides[1], step=1)
        return A(start=m.a.at(0, 0, 0, 0, group), rows=sources, step=1)

    @lang.unrolled
    def segment_at(k: int, depth: int, kc: int) -> Segment:
        return Segment(pairs.start_in_a(k, kc), 0, pairs.words(depth)) if has_pairs else Segment(k, 0, depth)

    @lang.unrolled
    def with_scales(total: Vec, b: B, segment: Segment) -> Vec:
        first, *others = load_row(b.start + segment.depth * nr, shape.vectors, lanes)
        return total + lang.lane_sum(sum(others, first))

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
        a_scales = lang.splat(0.0)
        while start < stop:
            for task in range(start, stop):
                group, block, panel = lang.unravel(task, (0, blocks, panels))
                if task // panels != listed:
                    listed, count = task // panels, min(height, existing - block * height)
                    list_rows(rows, block * height, count, m.a, sources, m.c, places)
                    for spare in range(count, count + room - MOST_ROWS):  # the epilogue prefetches ahead
                        places[spare] = places[count - 1]
                    a_scales = prepare_rows(m, worker, group, sources, count)
                columns = m.c.shape[5] - panel * nr
                copy_bias(m.b.bias.at(group, panel * nr), columns, sums.start + sums.bias, shape)
                a = rows_of_a(m, worker, group, sources)
                c = Result(sums, moved(m.out, group * m.c.strides[4] + panel * nr), places, columns)
                scales = a_scales
                for k in range(0, m.b.depth, m.b.kc):
                    depth, is_last = min(m.b.kc, m.b.depth - k), k + m.b.kc >= m.b.depth
                    b, segment = block_of_b(m.b, worker, group, panel, k, depth), segment_at(k, depth, m.b.kc)
                    if has_pairs:
                        scales = with_scales(scales, b, segment)
                        is_last = is_last and pairs.all_finite(scales)
                    multiply_block(a, b, c, count, segment, 1, k == 0, is_last)
                if has_pairs and not pairs.all_finite(scales):
                    given = A(start=m.a.at(0, 0, 0, 0, group), rows=sources, step=1)
                    finish_plainly(m, given, group, panel * nr, c, count, m.plain_sums.at(worker))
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


def cut_rows(plan: Plan, rows: int, product: Product, numbers: str) -> tuple[Microkernel, int]:
    """The tile, and the height of a block. Its rows of A take up to a third of the core's cache."""
    groups, depth, columns, cores = product
    usual = choose_microkernel(plan.device, plan.lanes, columns, numbers)
    fitting = plan.device.cache_bytes // 3 // plan.real_bytes // depth
    # With fewer rows than a panel has columns, it is less to fetch A for each panel than B for each block.
    fitting = min(max(fitting, 48), MOST_ROWS) if fitting > usual.nr else MOST_ROWS
    fewest, panels = ceil_div(rows, fitting), groups * ceil_div(columns, usual.nr)
    if fewest >= cores or cores <= 2:  # whole rows stay in a core's cache from one layer to the next
        shares_b = depth * columns > rows * (depth + columns) and (panels % cores == 0 or panels >= 8 * cores)
        blocks = (
            fewest if groups >= 8 * cores else lesser(round_up(fewest, cores), ceil_div(rows, FEWEST_ROWS))
        )
        return usual, round_up(ceil_div(rows, 1 if shares_b and fewest == 1 else blocks), usual.mr)
    found = deferred(_cut_for_many_cores, plan, usual, rows, fewest, *product)
    return decided(operator.itemgetter(0), found), deferred(operator.itemgetter(1), found)


def _cut_for_many_cores(
    plan: Plan, usual: Microkernel, rows: int, fewest: int, *sizes: int
) -> tuple[Microkernel, int]:
    groups, depth, columns, cores = product = Product(*sizes)
    ways, fetching_a_row = [], depth / plan.lanes * FETCH_TIME
    for shape, handicap in product.shapes(usual, plan.device):
        panels = groups * ceil_div(columns, shape.nr)
        whole_rounds = (rounds * cores // panels for rounds in (1, 2, 3, 4, 6, 8))
        for blocks in {fewest, cores, *(max(blocks, fewest) for blocks in whole_rounds)}:
            height = round_up(ceil_div(rows, blocks), shape.heights[-1])
            time = product.time(shape, ceil_div(rows, height), height, fetching_a_row)
            ways.append((time * handicap, shape, height))
    return min(ways)[1:]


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
    scales: Tensor | None = None,
    may_round: bool = False,
) -> None:
    """`a` is (*rows, group, k), `b` (group, k, column), and `c` (*rows, group, column) with adjacent columns.

    With `lengths` the rows are (sequence, step), and `clears` zeroes c past them.
    An int8 `b` has `scales`, as in `Weights`. If it `may_round`, it multiplies pairs where that pays.
    """
    (groups, depth, columns), rows = b.shape, math.prod(a.shape[:-2])
    has_pairs = may_round and pairs.pay(plan, rows, depth, columns, bool(scales) or b.buffer in plan.frozen)
    width = pairs.row_words(depth) if has_pairs else round_up(depth, plan.lanes)
    cores = cores_for(plan, rows * b.size // plan.lanes, fewest=2)
    numbers = "scaled" if has_pairs else "reals"
    shape, height = cut_rows(plan, rows, Product(groups, width, columns, cores), numbers)
    # With AVX2, one k has too few multiply-adds to hide a loop and its prefetches. Pairs would spill.
    if plan.device.vector_bytes < 64 and not has_pairs:
        shape = shape._replace(unroll=4)
    blocks, parts = ceil_div(rows, height), max(rows * b.size // plan.lanes // _SMALLEST_PART, cores)
    repackings = _MOST_COPIES if b.strides[2] == 1 else _MOST_TURNS if b.strides[1] == 1 else 0
    packs = bool(scales) or (b.buffer not in plan.frozen and blocks <= repackings)
    weights = plan.for_any_size(plan_weights, b, scales, bias, shape, packs * cores)
    tasks = plan.tasks(groups * blocks * ceil_div(columns, shape.nr), cores, parts)
    turns = len(a.shape) == 3 and a.strides[0] == 1 != a.strides[2] and not has_pairs
    converts = a.dtype != plan.real or has_pairs or turns
    block = plan.scratch((tasks.workers, height * converts, spread_pitch(width, plan.lanes))).cut(2, 0, width)
    operands = _Matmul(
        a=as_rows(a if turns else with_adjacent_features(plan, a)),
        b=weights,
        c=as_rows(c),
        out=out or output(c),
        blocks=block.split(2, width // plan.lanes).array(),
        tasks=tasks,
        sums=plan.scratch((tasks.workers, height + 1, shape.nr)).array(),
        plain_sums=plan.scratch((tasks.workers, height * has_pairs, shape.nr)).array(),
        clears=int(clears),
    )
    source = choose_source(b, scales, shape, packs)
    copying = "transposed" if turns else "straight" if converts else ""
    multiply = _matmul_kernel(shape, epilogue, columns % shape.nr > 0, copying, source)
    plan.launch_workers(multiply, tasks, plan_rows(plan, operands.a, lengths), sizes=operands)
