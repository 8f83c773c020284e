"""A thin product on a CPU. A task is a piece of k by a block of columns, whose sums stay in the L1 cache.

    dots:   for each few columns, and each few rows:     # a tile of vectors, in registers
                for each vector of k:  tile += few[rows, k] * matrix[columns, k]
                sums[rows, columns] = the sums of the tile's lanes
    axpys:  for each few k, and each few rows:           # few[rows, k] in registers
                for each vector of columns:  sums[rows, columns] += few[rows, k] @ matrix[columns, k]
    y = epilogue(sums + bias)

Both take 2 * rows * columns * k operations. Either way the matrix arrives as four or eight streams, and rows
after the first few find it in the cache. A vector of int8 takes three more instructions: it is extended,
converted and scaled. Its streams are too short for the hardware's prefetcher, so dots fetch ahead.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from ..... import language as lang
from .....language import Array, Kernel, Pointer, Vec
from .....language._hardware import prefetch
from .....layout import Tensor, memory_order
from .....planning.plan import Plan, ceil_div, round_up
from .....problems import INT8_BLOCK, has_blocks_of_inputs
from ...copy import packed, packed_result
from ...epilogue import Ending, Epilogue, Target
from ...loops import Values, iterate
from ...work import claiming, streaming_tasks
from ..cpu.kernel import spread_pitch
from ..cpu.schedule import KC

_SUMS_BYTES = 16 << 10  # of a task: half of the smallest L1 cache
_SHORTEST_RUN = 1 << 10  # bytes of a stream, for the hardware's prefetcher to be of use
_SMALLEST_PIECE = 1 << 17  # elements of the matrix, to pay for the launch that adds the pieces
_AHEAD = 2 << 10  # bytes of int8 that are on their way: memory's latency times a core's bandwidth


class _Tile(NamedTuple):
    rows: int
    streams: int  # columns of the dots, or k of the axpys
    lanes: int


class _Lines(NamedTuple):
    """A task's part of an operand."""

    start: Pointer
    lines: int  # rows or columns
    pitch: int  # from one to the next
    step: int  # from one k to the next
    scales: Any = ()  # of int8, as `_Lines` of blocks


@lang.unrolled
def _starts(x: _Lines, first: int, count: int) -> tuple[Pointer, ...]:
    """Lines past the last repeat it."""
    return tuple(x.start + lang.minimum(first + i, x.lines - 1) * x.pitch for i in range(count))


def _load(source: Pointer, lanes: int, count: int | None) -> Vec:
    return lang.load(source, lanes) if count is None else lang.load_between(source, lanes, 0, count)


def _scaled(vector: Vec, scales: Pointer | None, at: int) -> Vec:
    return vector if scales is None else vector * scales[at // INT8_BLOCK]


def _lane_sums(vectors: Sequence[Vec]) -> Vec:
    """A lane for each vector. Every round adds neighbouring lanes, of two vectors at once."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        stop = vectors[0].lanes * min(len(vectors), 2)
        vectors = [lang.shuffle(*p, range(0, stop, 2)) + lang.shuffle(*p, range(1, stop, 2)) for p in pairs]
    return vectors[0]


def _dots(tile: _Tile) -> Callable[[Array, _Lines, _Lines, int], None]:
    rows, columns, lanes = tile

    @lang.unrolled
    def take_tile(sums: Array, few: _Lines, matrix: _Lines, depth: int, row: int, column: int) -> None:
        lefts, rights, whole = _starts(few, row, rows), _starts(matrix, column, columns), depth // lanes
        scales = _starts(matrix.scales, column, columns) if matrix.scales else [None] * columns

        def step(totals: Values, vector: int, count: int | None = None) -> Values:
            k = vector * lanes
            weights = [_scaled(_load(p + k, lanes, count), s, k) for p, s in zip(rights, scales, strict=True)]
            pairs = itertools.product([_load(p + k, lanes, count) for p in lefts], weights)
            return tuple(lang.fma(a, b, total) for (a, b), total in zip(pairs, totals, strict=True))

        def take_block(totals: Values, block: int) -> Values:
            """It fetches as many bytes as it reads, in the order of memory."""
            for i in range(columns):
                prefetch(rights[0] + (columns * matrix.pitch + _AHEAD + (block * columns + i) * INT8_BLOCK))
            return functools.reduce(step, [block * together + i for i in range(together)], totals)

        most, first, together = (lang.splat(0.0, lanes),) * (rows * columns), 0, INT8_BLOCK // lanes
        if matrix.scales:
            most, first = iterate(0, whole // together, most, take_block), whole // together * together
        most = iterate(first, whole, most, step)
        totals = lang.branch(depth % lanes > 0, lambda: step(most, whole, depth % lanes), lambda: most)
        for i in range(rows):
            lang.store(sums.at(row + i) + column, _lane_sums(totals[i * columns : (i + 1) * columns]))

    @lang.device_func
    def dots(sums: Array, few: _Lines, matrix: _Lines, depth: int) -> None:
        for column in range(0, matrix.lines, columns):
            for row in range(0, few.lines, rows):
                take_tile(sums, few, matrix, depth, row, column)

    return dots


def _axpys(tile: _Tile) -> Callable[[Array, _Lines, _Lines, int], None]:
    rows, streams, lanes = tile

    @lang.unrolled
    def add_lines(sums: Array, few: _Lines, matrix: _Lines, row: int, first: int, count: int) -> None:
        ks, whole = [first + i for i in range(count)], matrix.lines // lanes
        factors = [[lang.splat(start[k * few.step], lanes) for k in ks] for start in _starts(few, row, rows)]

        scales = [matrix.scales.start + k * matrix.scales.step if matrix.scales else None for k in ks]

        def step(vector: int, left: int | None = None) -> None:
            lines = [_load(matrix.start + (k * matrix.step + vector * lanes), lanes, left) for k in ks]
            lines = [_scaled(*pair, vector * lanes) for pair in zip(lines, scales, strict=True)]
            for i, own in enumerate(factors):
                total, target = own[0] * lines[0], sums.at(row + i) + vector * lanes
                for factor, line in zip(own[1:], lines[1:], strict=True):
                    total = lang.fma(factor, line, total)
                lang.store(target, lang.load(target, lanes) + total)

        lang.repeat(0, whole, step)
        lang.when(matrix.lines % lanes > 0, lambda: step(whole, matrix.lines % lanes))

    @lang.device_func
    def axpys(sums: Array, few: _Lines, matrix: _Lines, depth: int) -> None:
        for row in range(sums.shape[0]):
            for column in range(0, matrix.lines, lanes):
                lang.store(sums.at(row) + column, lang.splat(0.0, lanes))
        for k in range(0, depth - streams + 1, streams):
            for row in range(0, few.lines, rows):
                add_lines(sums, few, matrix, row, k, streams)
        for k in range(depth - depth % streams, depth):
            for row in range(0, few.lines, rows):
                add_lines(sums, few, matrix, row, k, 1)

    return axpys


@functools.lru_cache(256)
def _kernel(tile: _Tile, along_k: bool, epilogue: Epilogue) -> Kernel:
    multiply, lanes = (_dots if along_k else _axpys)(tile), tile.lanes

    @lang.unrolled
    def finish(sums: Pointer, e: Ending, at: tuple[int, ...], count: int) -> None:
        def read(x: Array) -> Vec:
            repeated = lambda: lang.splat(x.at(*at)[0], lanes)  # noqa: E731
            return lang.branch(x.strides[3] == 0, repeated, lambda: lang.load(x.at(*at), lanes, count))

        value = lang.load(sums, lanes, count) + read(e.bias)
        residual = read(e.residual) if epilogue.has_residual else None
        lang.store(e.y.at(*at), epilogue.apply(value, residual, e.scalars), count)

    @lang.unrolled
    def part_of(x: Array, scales: Any, batch: int, left: int, k: int, lines: int) -> _Lines:
        if isinstance(scales, Array):
            corner = (left, k // INT8_BLOCK) if along_k else (left // INT8_BLOCK, k)
            scales = _Lines(scales.at(batch, *corner), lines, *scales.strides[1:])
        return _Lines(x.at(batch, left, k), lines, x.strides[1], x.strides[2], scales)

    @lang.device_func
    def run_task(
        task: int, worker: int, few: Array, matrix: Array, scales: Any, e: Ending, span: int, all_sums: Array
    ) -> None:
        (pieces, batches, rows, columns), sums, width = e.y.shape, all_sums[worker], all_sums.shape[2]
        piece, batch, block = lang.unravel(task, (pieces, batches, lang.blocks_in(columns, width)))
        k, left = piece * span, block * width
        a = part_of(few, (), batch, 0, k, rows)
        b = part_of(matrix, scales, batch, left, k, min(width, columns - left))
        multiply(sums, a, b, min(span, few.shape[2] - k))
        for row in range(rows):
            for at in range(0, b.lines, lanes):
                finish(sums.at(row) + at, e, (piece, batch, row, left + at), b.lines - at)

    return claiming("thin_product", run_task)


def plan_pieces(
    plan: Plan, few: Tensor, matrix: Tensor, target: Target, scales: Tensor | None
) -> Tensor | None:
    """The partial sums, unless there is one piece, which goes to the target."""
    (batch, rows, depth), columns, lanes = few.shape, matrix.shape[1], plan.lanes
    if columns > 1 and matrix.strides[1] != 1 and matrix.strides[2] != 1:
        matrix = packed(plan, matrix, (0, *(1 + axis for axis in memory_order(matrix.pick([1, 2])))))
    along_k = matrix.strides[2] == 1 and (depth > 1 or matrix.strides[1] != 1)
    along_k = has_blocks_of_inputs(matrix, scales) if scales else along_k
    few = packed(plan, few) if along_k and few.strides[2] != 1 else few
    tall = 4 if plan.device.vector_bytes == 64 else 2  # with four streams, that takes half of the registers
    tile = _Tile(1, min(8, lanes) if along_k else 8, lanes) if rows == 1 else _Tile(tall, 4, lanes)
    if scales and rows == 2:  # int8 leaves no time for idle rows
        tile = tile._replace(rows=2)
    elif scales and rows > 2 and along_k:  # nor for widening a vector twice
        tile = _Tile(4, tall, lanes)

    cores, height = plan.workers(ceil_div(matrix.size * rows, _SMALLEST_PIECE)), round_up(rows, tile.rows)
    blocks = ceil_div(columns * height * plan.real_bytes, _SUMS_BYTES)
    if along_k:
        blocks = max(blocks, ceil_div(8 * plan.device.compute_units, batch))
    else:
        runs = ceil_div(columns * matrix.itemsize, _SHORTEST_RUN)
        blocks = min(round_up(blocks, ceil_div(plan.device.compute_units, batch)), runs)
    width = round_up(ceil_div(columns, blocks), INT8_BLOCK if scales and not along_k else lanes)
    whole = batch * ceil_div(columns, width)
    span = min(ceil_div(depth, ceil_div(cores, whole)), KC * (lanes if along_k else tile.streams))
    span = round_up(ceil_div(depth, ceil_div(depth, span)), INT8_BLOCK if scales else lanes)

    partials = plan.scratch((ceil_div(depth, span), *target.y.shape)) if span < depth else None
    y, bias, residual, _ = target = Target(partials) if partials else target.pick([None, 0, 1, 2])
    bias, residual = (t and (t if t.strides[3] in (0, 1) else packed(plan, t)) for t in (bias, residual))
    tasks = streaming_tasks(plan, y.shape[0] * whole, matrix.size * ceil_div(rows, tile.rows) + y.size)
    sums = plan.scratch((tasks.workers, height, spread_pitch(width, lanes))).cut(2, 0, width)
    with nullcontext(y) if y.strides[3] == 1 else packed_result(plan, y) as adjacent:
        ending = target._replace(y=adjacent, bias=bias, residual=residual).ending(plan)
        operands = few.array(), matrix.array(), scales.array() if scales else (), ending, span, sums.array()
        plan.launch_workers(_kernel(tile, along_k, target.epilogue), tasks, tasks, sizes=operands)
    return partials
