"""A `Product` on any GPU, as an implicit GEMM: tables say where rows and columns lie, so x is never unfolded.

    for each group, tile of rows and job, a work-group:
        lists its rows (positions) and the job's columns (an output channel in a phase along w) in tables
        runs `pipeline` over the job's taps, and within each over k; a row that a tap moves outside x is zeros
        sums a column again, without those zeros, if its weights may not be finite
        adds the bias, and hands the tile to the epilogue in vectors of adjacent results

It takes 2 operations for each result, tap and k. x is read once for each job and tap, and the weights once
for each tile of rows, mostly from the L2 cache. An x without channels last is copied into that order first.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..... import language as lang
from .....dtypes import itemsize
from .....language import Divisor, Kernel, NdItem, Pointer, Records
from .....language._hardware import CHUNK_BYTES, start_copy
from .....language.records import outline_of
from .....layout import Shape, Space, Tensor
from .....planning.launch import flatten
from .....planning.plan import Plan, ceil_div
from ...copy import parameter
from ...epilogue import Epilogue, Output, finisher
from ...reduce.sums import add, empty_sum
from ...work import moved
from ..reference import dot
from .pipeline import Fetch, pipeline
from .product import (
    NO_PADDING,
    POINTWISE,
    Phase,
    Product,
    in_chunks,
    operand_type,
    with_alike_strides,
    with_margins,
)
from .ragged import list_rows, plan_clearing
from .tiles import Tile, choose_tile


class Row(NamedTuple):
    source: int = 0  # in x, before a tap's shift
    target: int = 0  # in y
    stored_phases: int = 0  # along w
    cell: Space = NO_PADDING  # of x, before a tap's shift


class Column(NamedTuple):
    source: int = 0  # of its first tap's weights
    target: int = 0
    phase: int = 0  # along w
    channel: int = 0


class Step(NamedTuple):
    """A tap, and what it adds to the sources of rows and of columns."""

    shift: Space = NO_PADDING
    row: int = 0
    column: int = 0


class Job(NamedTuple):
    """A tile's worth of columns that share their taps."""

    first_tap: int
    taps: int
    phase: Space  # of the first column


class _Operands(NamedTuple):
    x: Pointer
    weight: Pointer
    bias: Pointer
    out: Output
    jobs: Records[Job]
    columns: Records[Column]
    taps: Records[Step]
    listed: Pointer  # see `ragged.Listing`, like the next
    present: Pointer


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # groups, tiles of rows, jobs
    rows: int
    positions: tuple[Divisor, ...]  # (n, d, h, w)
    depth: int
    channels: int
    x: Space
    y: Space
    up_stride: Space
    down_stride: Space
    weight_stride: int  # of groups
    x_strides: Shape  # (group, n, d, h, w), like the next
    y_strides: Shape


class _Lists(NamedTuple):
    """In local memory."""

    rows: Records[Row]
    columns: Records[Column]
    biases: Pointer


class _Source(NamedTuple):
    x: Pointer
    weight: Pointer
    taps: Records[Step]
    lists: _Lists
    depth: int
    extent: Space


@lang.unrolled
def _input_of(row: Row, step: Step, extent: Space) -> int:
    """Its offset in x, or -1 for the padding."""
    d, h, w = (
        lang.inside(at + shift, size) for at, shift, size in zip(row.cell, step.shift, extent, strict=True)
    )
    found: int = lang.where(d & h & w, row.source + step.row, -1)
    return found


@lang.device_func
def _mend_column(totals: Pointer, pitch: int, rows: int, column: Column, taps: int, source: _Source) -> None:
    """Plain sums in place of those that are NaN, perhaps only from an infinite weight times the padding."""
    for line in range(rows):
        if totals[line * pitch] != totals[line * pitch]:
            total = empty_sum()
            for tap in range(taps):
                start = _input_of(source.lists.rows[line], source.taps[tap], source.extent)
                if start >= 0 and total[0] == total[0]:  # NaN is final
                    weights = source.weight + (column.source + source.taps[tap].column)
                    total = add(total, dot(source.x + start, 1, weights, 1, source.depth))
            totals[line * pitch] = total[0]


def _loader(tile: Tile) -> tuple[Callable[[], tuple[int, int, Shape]], Fetch]:
    """An item copies one chunk of every few lines. Its cursor is a tap, a k, and those lines' sources."""
    chunks, depth = tile.depth // tile.chunk, tile.depth
    rows, columns = (range(0, count, tile.items // chunks) for count in (tile.rows, tile.columns))

    @lang.unrolled
    def first_cursor() -> tuple[int, int, Shape]:
        return 0, 0, (0,) * (len(rows) + len(columns))

    @lang.unrolled
    def find_sources(source: _Source, tap: int, member: int) -> Shape:
        step, line = source.taps[tap], member // chunks
        found = [_input_of(source.lists.rows[line + i], step, source.extent) for i in rows]
        return *found, *(
            source.lists.columns[(line + i) % tile.columns].source + step.column for i in columns
        )

    @lang.unrolled
    def start_copies(stage: Pointer, source: _Source, starts: Shape, k: int, member: int) -> None:
        line, chunk = lang.div_mod(member, chunks)
        target, k = stage + tile.place(line, chunk * tile.chunk), k + chunk * tile.chunk
        wanted, k = k < source.depth, lang.where(k < source.depth, k, 0)
        for row, start in zip(rows, starts, strict=False):
            start_copy(
                target + row * tile.pitch, source.x + (lang.maximum(start, 0) + k), wanted & (start >= 0)
            )
        for column, start in zip(columns, starts[len(rows) :], strict=True):
            ends = target + (tile.rows + column) * tile.pitch, source.weight + (start + k)
            lang.when(
                columns.step <= tile.columns or line < tile.columns,
                functools.partial(start_copy, *ends, wanted),
            )

    @lang.device_func
    def fetch(
        stage: Pointer, cursor: tuple[int, int, Shape], member: int, source: _Source
    ) -> tuple[int, int, Shape]:
        tap, k, starts = cursor
        if k == 0:
            starts = find_sources(source, tap, member)
        start_copies(stage, source, starts, k, member)
        return (tap, k + depth, starts) if k + depth < source.depth else (tap + 1, 0, starts)

    return first_cursor, fetch


def _writer(tile: Tile, epilogue: Epilogue, run: int, lanes: int) -> Callable[..., None]:
    """`run` adjacent columns lie side by side in y, and are stored `lanes` at a time."""
    finish, vectors, items = finisher(epilogue), tile.rows * tile.columns // lanes, tile.items

    @lang.unrolled
    def write_four(first: int, result: Pointer, lists: _Lists, out: Output) -> None:
        for i in range(min(4, vectors // items)):
            outer, line, inner = lang.unravel(first + i * items, (0, tile.rows, run // lanes))
            across = outer * run + inner * lanes
            row, column = lists.rows[line], lists.columns[across]
            value = lang.load(result + (line * tile.result_pitch + across), lanes) + lang.load(
                lists.biases + across, lanes
            )
            lang.when(
                column.phase < row.stored_phases,
                functools.partial(finish, value, out, row.target + column.target),
            )

    @lang.device_func
    def write(member: int, result: Pointer, lists: _Lists, out: Output) -> None:
        for first in range(0, vectors, 4 * items):
            write_four(first + member, result, lists, out)

    return write


@functools.cache
def _kernel(
    tile: Tile, epilogue: Epilogue, run: int, lanes: int, ragged: bool, long: bool, padded: bool
) -> Kernel:
    (first_cursor, fetch), write = _loader(tile), _writer(tile, epilogue, run, lanes)
    multiply_tile, height, width, depth = pipeline(tile, fetch, long), tile.rows, tile.columns, tile.depth
    pitch = tile.result_pitch

    @lang.unrolled
    def claim_memory() -> tuple[Pointer, _Lists]:
        index, row_words = lang.index_type(), height * len(flatten(Row()))
        lists_start = tile.bytes + width * tile.real_bytes
        memory = lang.local_memory(lists_start + (row_words + width * len(Column())) * itemsize(index))
        words, biases = lang.carve(memory, lists_start, index), memory + tile.bytes // tile.real_bytes
        return memory, _Lists(
            Records(words, outline_of(Row())), Records(words + row_words, outline_of(Column())), biases
        )

    @lang.unrolled
    def describe_row(index: int, rows: int, job: Job, listed: Pointer, s: _Sizes) -> Row:
        n, d, h, w = lang.unravel(
            listed[lang.minimum(index, rows - 1)] if ragged else lang.minimum(index, rows - 1), s.positions
        )
        cell = Space(d * s.down_stride.d, h * s.down_stride.h, w * s.down_stride.w)
        at = Space(d * s.up_stride.d + job.phase.d, h * s.up_stride.h + job.phase.h, w * s.up_stride.w)
        stored = (index < rows) & (at.d < s.y.d) & (at.h < s.y.h)
        source, target = lang.offset((n, *cell), s.x_strides[1:]), lang.offset((n, *at), s.y_strides[1:])
        return Row(source, target, lang.where(stored, lang.minimum(s.y.w - at.w, s.up_stride.w), 0), cell)

    @lang.kernel
    def product(item: NdItem, o: _Operands, s: _Sizes) -> None:
        member, (memory, lists) = item.get_local_id(0), claim_memory()
        group, row_tile, job_index = lang.unravel(item.get_group().get_group_id(0), s.grid)
        job, top, rows = o.jobs[job_index], row_tile * height, o.present[0] if ragged else s.rows
        if top >= rows:
            return
        if member < height:
            lists.rows[member] = describe_row(top + member, rows, job, o.listed, s)
        if member < width:
            column = o.columns[job_index * width + member]
            lists.columns[member], lists.biases[member] = column, o.bias[group * s.channels + column.channel]
        x, weight = o.x + group * s.x_strides[0], o.weight + group * s.weight_stride
        source = _Source(x, weight, o.taps + job.first_tap, lists, s.depth, s.x)
        multiply_tile(member, memory, job.taps * lang.blocks_in(s.depth, depth), first_cursor(), source)
        if padded:  # a weight that is not finite shows in every row of its column
            if member < width and memory[member] * 0.0 != 0.0:
                _mend_column(memory + member, pitch, height, lists.columns[member], job.taps, source)
            lang.barrier()
        write(member, memory, lists, moved(o.out, group * s.y_strides[0]))

    return product


def _alike_phases(phases: list[Phase]) -> list[list[Phase]]:
    """Neighbours along w that read the same inputs. Sharing jobs fills a tile when channels are few."""
    runs = itertools.groupby(phases, lambda phase: (phase.first[:2], [tap.shift for tap in phase.taps]))
    return [list(run) for _, run in runs]


def _tables(
    runs: list[list[Phase]], x: Tensor, weight: Tensor, y: Tensor, width: int, up_stride: int
) -> tuple[list[Job], list[Column], list[Step]]:
    """Columns go in the order of their results in memory, whatever the stride of a w that phases outrun."""
    channels_inner = y.strides[5] == 1 or (y.strides[4] != 1 and abs(y.strides[5]) < abs(y.strides[4]))
    jobs, columns, steps = list[Job](), list[Column](), list[Step]()
    for run in runs:
        firsts = [lang.offset(phase.taps[0].cell, weight.strides[1:4]) if phase.taps else 0 for phase in run]
        found = [
            Column(
                first + o * weight.strides[4],
                o * y.strides[5] + phase.first.w * y.strides[4],
                phase.first.w,
                o,
            )
            for phase, first in zip(run, firsts, strict=True)
            for o in range(y.shape[5])
        ]
        if not channels_inner:
            found.sort(key=lambda column: column.channel)
        columns += found + [found[0]._replace(phase=up_stride)] * (-len(found) % width)  # never stored
        jobs += [Job(len(steps), len(run[0].taps), run[0].first)] * ceil_div(len(found), width)
        for cell, shift in run[0].taps:
            steps.append(
                Step(
                    shift,
                    lang.offset(shift, x.strides[2:5]),
                    lang.offset(cell, weight.strides[1:4]) - firsts[0],
                )
            )
    return jobs, columns, steps


def _plan(plan: Plan, product: Product) -> None:
    dtype, y, channels = operand_type(plan, product, product.weight), product.y, product.y.shape[5]
    reversed_taps = [axis for axis in (1, 2, 3) if product.weight.strides[axis] < 0]  # copied as they lie
    weight = in_chunks(plan, product.weight.flipped(reversed_taps), dtype).flipped(reversed_taps)
    x, runs, up_stride = in_chunks(plan, product.x, dtype), _alike_phases(product.phases()), product.up_stride
    tile = choose_tile(plan, dtype, channels * max(map(len, runs)), x.shape[5], k_adjacent=True)
    jobs, columns, steps = _tables(runs, x, weight, y, tile.columns, up_stride.w)
    # The longest runs of results that are adjacent in memory, and the vectors that they allow.
    axis, adjacent = (
        (5, channels) if y.strides[5] == 1 and channels > 1 else (4, math.gcd(up_stride.w, *map(len, runs)))
    )
    lanes = math.gcd(CHUNK_BYTES // y.itemsize, adjacent, 8)
    lanes = lanes if all(t.has_vectors(axis, lanes) for t in (y, product.residual or y)) else 1
    run = tile.columns if axis == 5 else math.gcd(adjacent, tile.columns)
    positions = (y.shape[1], *product.positions)
    long = max(job.taps for job in jobs) * x.shape[5] > tile.longest_sum
    grid = y.shape[0], ceil_div(math.prod(positions), tile.rows), len(jobs)
    sizes = _Sizes(
        grid=tuple(map(lang.divisor, grid)),
        rows=math.prod(positions),
        positions=tuple(map(lang.divisor, positions)),
        depth=x.shape[5],
        channels=channels,
        x=Space(*x.shape[2:5]),
        y=Space(*y.shape[2:5]),
        up_stride=up_stride,
        down_stride=product.down_stride,
        weight_stride=weight.strides[0],
        x_strides=x.strides[:5],
        y_strides=y.strides[:5],
    )
    listed = (
        list_rows(plan, replace(product, x=x), copies=False)[:2] if product.lengths else [plan.table([])] * 2
    )
    x = with_margins(x, product.windows, product.padding, product.positions)
    bias = parameter(plan, product.bias, y.shape[0] * channels)
    operands = _Operands._make(
        (
            x,
            weight,
            bias,
            product.output,
            plan.records(jobs),
            plan.records(columns),
            plan.records(steps, Step()),
            *listed,
        )
    )
    padded = (product.windows, product.padding) != (POINTWISE, NO_PADDING) or sizes.x != sizes.y
    multiply = _kernel(tile, product.epilogue, run, lanes, product.lengths is not None, long, padded)
    plan.launch_groups(
        multiply, math.prod(grid), operands, sizes=sizes, size=tile.items, resident=tile.resident
    )


def plan_gathered(plan: Plan, product: Product) -> None:
    with with_alike_strides(plan, product) as alike:
        _plan(plan, alike)
    if product.lengths and product.zero_fill:
        plan_clearing(plan, product)
