"""The kernel of a gathered matrix product. A work-group computes one tile of rows for one job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    barrier,
    blocks_in,
    carve,
    device_func,
    index_type,
    inside,
    kernel,
    load,
    local_memory,
    maximum,
    unravel,
    unrolled,
    when,
    where,
)
from .....lang._hardware import await_copies, commit_copies, start_copy
from .....layout import Space
from ...epilogue import Epilogue, Output, finisher
from ...work import moved
from .tiles import Tile, arithmetic

NOWHERE = 1 << 29  # a phase or coordinate that no size reaches


class Row(NamedTuple):
    """What an operation says of one row of the product."""

    source: int  # where its input starts, before a tap's shift
    target: int
    room: int  # columns of a lower phase are stored
    d: int  # coordinates, which a tap's shift must leave inside the extent
    h: int
    w: int


class Column(NamedTuple):
    source: int  # where its weights start
    target: int
    phase: int
    channel: int  # of the bias


class Tap(NamedTuple):
    d: int
    h: int
    w: int
    x: int  # what it adds to a row's source
    weight: int  # and to a column's


class Job(NamedTuple):
    """A tile's worth of columns that share their taps."""

    first_tap: int
    taps: int
    phase_d: int
    phase_h: int


class Tables(NamedTuple):
    jobs: Pointer
    columns: Pointer
    taps: Pointer
    extra: Pointer  # the operation's own


class Sizes(NamedTuple):
    grid: tuple[Divisor, Divisor, Divisor]  # groups, tiles of rows, jobs
    depth: int
    extent: Space
    x: int  # this and the next three are strides from group to group
    weight: int
    bias: int
    y: int
    rows: Any  # the operation's own


class Writing(NamedTuple):
    """`run` adjacent columns lie side by side in the result, and are stored `lanes` at a time."""

    run: int
    lanes: int
    epilogue: Epilogue
    blanks: bool = False  # whether rows at w = NOWHERE are stored as zeros


class Rows(NamedTuple):
    """How an operation lays out its rows."""

    describe: Callable[[Pointer, int, Job, Any], Row]  # extra, row, job, sizes
    has_input: Callable[[Pointer, int], bool]  # extra, row: false if neither it nor a later row has


def _entry(kind: Any, table: Pointer, index: int) -> Any:
    """From a table in global memory."""
    return kind(*(table[index * len(kind._fields) + i] for i in range(len(kind._fields))))


def _multiplier(tile: Tile) -> Callable[..., None]:
    begin, multiply, spill = arithmetic(tile)
    across = tile.depth // tile.chunk
    rows, columns = (range(0, count, tile.items // across) for count in (tile.rows, tile.columns))
    ahead, pending, depth = tile.stages - 1, tile.stages - 2, tile.depth
    stage_size, stages_size, dtype = tile.stage_size, tile.stages * tile.stage_size, tile.dtype

    @unrolled
    def find_sources(notes: Pointer, taps: Pointer, index: int, item: int, s: Sizes) -> tuple[int, ...]:
        """Where the rows and then the columns that this item copies start, for one tap; -1 for zeros."""
        tap, line, sources = _entry(Tap, taps, index), item // across, []
        for row in rows:
            noted = Row(*(notes[i * tile.rows + line + row] for i in range(6)))
            axes = zip(noted[3:], tap[:3], s.extent, strict=True)
            d, h, w = (inside(at + shift, size) for at, shift, size in axes)
            sources.append(where(d & h & w, noted.source + tap.x, -1))
        return (*sources, *(notes[6 * tile.rows + (line + c) % tile.columns] + tap.weight for c in columns))

    @unrolled
    def fetch(
        stage: Pointer, x: Pointer, weight: Pointer, sources: Sequence[int], k: int, item: int, s: Sizes
    ) -> None:
        line, chunk = unravel(item, (0, across))
        target, k = stage + tile.place(line, chunk * tile.chunk), k + chunk * tile.chunk
        wanted, k = k < s.depth, where(k < s.depth, k, 0)
        for row, source in zip(rows, sources, strict=False):
            start_copy(target + row * tile.pitch, x + (maximum(source, 0) + k), wanted & (source >= 0))
        for column, source in zip(columns, sources[len(rows) :], strict=True):
            copy = functools.partial(
                start_copy, target + (tile.rows + column) * tile.pitch, weight + (source + k), wanted
            )
            when(columns.step <= tile.columns or line < tile.columns, copy)

    @unrolled
    def no_sources() -> tuple[int, ...]:
        return (0,) * (len(rows) + len(columns))

    @device_func
    def multiply_tile(
        item: int,
        x: Pointer,
        weight: Pointer,
        taps: Pointer,
        count: int,
        notes: Pointer,
        shared: Pointer,
        s: Sizes,
    ) -> None:
        """Leaves the tile in `shared`. Copies run `ahead` stages before the arithmetic."""
        stages, totals, sources = carve(shared, 0, dtype), begin(), no_sources()
        tap, k, filling = 0, 0, 0
        for step in range(-ahead, count * blocks_in(s.depth, depth)):
            await_copies(pending)
            barrier()
            if tap < count:
                if k == 0:
                    sources = find_sources(notes, taps, tap, item, s)
                fetch(stages + filling, x, weight, sources, k, item, s)
                tap, k = (tap, k + depth) if k + depth < s.depth else (tap + 1, 0)
            commit_copies()
            filling = filling + stage_size if filling + stage_size < stages_size else 0
            if step >= 0:
                totals = multiply(totals, stages + filling, item)
        barrier()
        spill(totals, shared, item)

    return multiply_tile


def _writer(tile: Tile, writing: Writing) -> Callable[..., None]:
    finish, (run, lanes, _, blanks) = finisher(writing.epilogue), writing
    vectors, items = tile.rows * tile.columns // lanes, tile.items

    @unrolled
    def write_vector(index: int, result: Pointer, notes: Pointer, biases: Pointer, out: Output) -> None:
        outer, row, inner = unravel(index, (0, tile.rows, run // lanes))
        column = outer * run + inner * lanes
        target, phase = (notes[6 * tile.rows + i * tile.columns + column] for i in (1, 2))
        value = load(result + (row * tile.result_pitch + column), lanes) + load(biases + column, lanes)
        if blanks:
            value = where(notes[5 * tile.rows + row] == NOWHERE, 0.0, value)
        target = target + notes[tile.rows + row]
        when(phase < notes[2 * tile.rows + row], lambda: finish(value, out, target))

    @unrolled
    def write_four(first: int, result: Pointer, notes: Pointer, biases: Pointer, out: Output) -> None:
        for i in range(min(4, vectors // items)):
            write_vector(first + i * items, result, notes, biases, out)

    @device_func
    def write(item: int, result: Pointer, notes: Pointer, biases: Pointer, out: Output) -> None:
        for first in range(0, vectors, 4 * items):
            write_four(first + item, result, notes, biases, out)

    return write


@functools.cache
def product_kernel(tile: Tile, writing: Writing, rows: Rows) -> Kernel:
    multiply_tile, write, (describe, has_input) = _multiplier(tile), _writer(tile, writing), rows
    height, width, tile_bytes = tile.rows, tile.columns, tile.bytes
    notes_start = tile_bytes + width * tile.real_bytes

    @unrolled
    def claim_memory() -> tuple[Pointer, Pointer, Pointer]:
        """The tile, its columns' biases, and notes: each field of the rows, then three of the columns."""
        index = index_type()
        shared = local_memory(notes_start + (6 * height + 3 * width) * int(index[3:]) // 8)
        return shared, shared + tile_bytes // tile.real_bytes, carve(shared, notes_start, index)

    @unrolled
    def take_notes(notes: Pointer, biases: Pointer, at: Any, bias: Pointer, t: Tables, s: Sizes) -> Job:
        item, top, index = at
        job = _entry(Job, t.jobs, index)

        def note_row() -> None:
            for i, number in enumerate(describe(t.extra, top + item, job, s.rows)):
                notes[i * height + item] = number

        def note_column() -> None:
            column = _entry(Column, t.columns, index * width + item)
            biases[item] = bias[column.channel]
            for i in range(3):
                notes[6 * height + i * width + item] = column[i]

        when(item < height, note_row)
        when(item < width, note_column)
        return job  # type: ignore[no-any-return]

    @kernel
    def product(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, t: Tables, s: Sizes
    ) -> None:
        member = item.get_local_id(0)
        group, block, index = unravel(item.get_group().get_group_id(0), s.grid)
        shared, biases, notes = claim_memory()
        job = take_notes(notes, biases, (member, block * height, index), bias + group * s.bias, t, s)
        count, taps = job.taps if has_input(t.extra, block * height) else 0, t.taps + 5 * job.first_tap
        multiply_tile(member, x + group * s.x, weight + group * s.weight, taps, count, notes, shared, s)
        barrier()
        write(member, shared, notes, biases, moved(out, group * s.y))

    return product
