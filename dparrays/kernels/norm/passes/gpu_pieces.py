"""How a GPU's items share a pass. A few items of a work-group take a piece, so one line can fill the device.

With channels first, they read adjacent vectors of its pixels. With channels last, a vector holds adjacent
channels, and a work-group has several such vectors' pieces side by side, so that it too reads adjacent ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ....language import (
    Divisor,
    Pointer,
    barrier,
    clamp,
    div_mod,
    divisor,
    minimum,
    unravel,
    unrolled,
    when,
    where,
)
from ....language._hardware import last_use
from ....planning.plan import Plan, ceil_div
from ...blocks.reduce import Reduction, Values, load_values, store_values
from ...blocks.work import moved, vector_lanes
from . import Context, Images, Pass, read, write
from .lines import Lines, Partials, line_start, valid_pixels

_FEWEST_VECTORS, _MOST_VECTORS = 4, 32  # for each item
_FEWEST_ITEMS = 16
_MOST_ABREAST = 16  # channels last: fewer pieces side by side are wider, and leave fewer partials
_SHORT_PASS = 16  # vectors for each item, below which the partials count for more than long reads
_GROUPS_PER_UNIT = 2  # work-groups for each compute unit, before pieces grow


class Tiling(NamedTuple):
    """What a pass is compiled for."""

    last: bool
    lanes: int
    group_size: int
    depth: int  # vectors that an item reads at once


class Grid(NamedTuple):
    lines: Lines
    work_groups: int
    abreast: Divisor  # pieces in a work-group
    width: Divisor  # items for a piece
    sides: Divisor  # channels last: work-groups across the channels
    per_group: Divisor
    length: int  # of a line, in vectors
    span: int  # of a piece, in vectors
    partials: Partials


class Piece(NamedTuple):
    rank: int  # the item's, among those of the piece
    width: int  # how many those are
    line: int  # with channels last, the work-group's first
    lines: int  # channels last: how many the work-group has
    column: int  # channels last: which of those the item's vector starts at
    number: int
    start: int  # element
    step: int  # elements from one of its vectors to the next
    length: int  # valid vectors
    extent: int  # all vectors; zero for an item without work


def tiling_for(plan: Plan, lines: Lines, images: Images, step: Pass) -> Tiling:
    last = bool(lines.channels_last)
    run = lines.channels if last else lines.step_pixels
    runs = [image.view((run,), (1,)) for image in images]
    lanes = max(
        vector_lanes(0, *runs),
        4 if all(each.has_vectors(0, 4) for each in runs) and plan.real_bytes == 4 else 1,
    )
    return Tiling(last, lanes, plan.group_size, depth=4 if step.inputs == 1 else 2)


def cut_lines(
    plan: Plan, lines: Lines, reduction: Reduction | None, tiling: Tiling, vectors: int = 0
) -> Grid:
    """Each item gets so many `vectors`, or as many as keep the device busy."""
    lanes, group_size, count = tiling.lanes, tiling.group_size, lines.samples * lines.channels
    wanted = count * lines.pixels // (lanes * group_size * _GROUPS_PER_UNIT * plan.device.compute_units)
    vectors = vectors or min(max(1 << max(wanted.bit_length() - 1, 0), _FEWEST_VECTORS), _MOST_VECTORS)
    if tiling.last:
        length, pixel = lines.pixels, lines.channels // lanes
        limit = _MOST_ABREAST // 2 if wanted < _SHORT_PASS else _MOST_ABREAST
        most = pixel if pixel < 2 * limit else limit
        sides = ceil_div(pixel, min(most, group_size // lanes))
        abreast = ceil_div(pixel, sides)
        width = group_size // abreast
    else:
        length, sides = lines.pixels // lanes, 1
        # Short lines still get enough items to read whole cache lines.
        needed = max(ceil_div(length, vectors), min(ceil_div(length, _FEWEST_VECTORS), _FEWEST_ITEMS))
        width = min(1 << (needed - 1).bit_length(), group_size)
        abreast = group_size // width
    pieces = ceil_div(length, width * vectors)
    return Grid(
        lines,
        work_groups=lines.samples * pieces * sides if tiling.last else ceil_div(count * pieces, abreast),
        abreast=divisor(abreast),
        width=divisor(width),
        sides=divisor(sides),
        per_group=divisor(lines.per_group),
        length=length,
        span=width * vectors,
        partials=Partials.of(plan, lines, pieces, reduction),
    )


@unrolled
def locate(tiling: Tiling, work_group: int, item: int, grid: Grid) -> Piece:
    lanes, channels, pixels = tiling.lanes, grid.lines.channels, grid.lines.pixels
    if tiling.last:
        sample, number, side = unravel(work_group, (0, grid.partials.pieces, grid.sides))
        (rank, vector), first = div_mod(item, grid.abreast), side * grid.abreast.value * lanes
        lines, column = minimum(grid.abreast.value * lanes, channels - first), vector * lanes
        line, busy = sample * channels + first, (rank < grid.width.value) & (column < lines)
        begin, step = (sample * pixels + number * grid.span) * channels + first + column, channels
        valid = valid_pixels(grid.lines, sample)
    else:
        beside, rank = div_mod(item, grid.width)
        line, number = div_mod(work_group * grid.abreast.value + beside, grid.partials.pieces)
        busy, lines, column = line < grid.lines.samples * channels, 1, 0
        line = where(busy, line, 0)
        begin, step = (
            line_start(grid.lines, *div_mod(line, grid.per_group)) + number * grid.span * lanes,
            lanes,
        )
        valid = valid_pixels(grid.lines, div_mod(line, grid.partials.channels)[0]) // lanes
    extent = where(busy, minimum(grid.span, grid.length - number * grid.span), 0)
    length = clamp(valid - number * grid.span, 0, extent)
    return Piece(
        rank, grid.width.value, line, lines, column, number, where(busy, begin, 0), step, length, extent
    )


@unrolled
def find_terms(
    tiling: Tiling, step: Pass, context: Context, piece: Piece, item: int, table: Pointer, grid: Grid
) -> Values:
    """With channels last, `table` has `group_size` reals for each term."""

    def of_line(line: int) -> Values:
        known = step.of_group(context, div_mod(line, grid.per_group)[0])
        return step.terms(context, known, div_mod(line, grid.partials.channels)[1])

    if not tiling.last:
        return of_line(piece.line)
    when(
        item < piece.lines, lambda: store_values(table + item, tiling.group_size, of_line(piece.line + item))
    )
    barrier()
    return load_values(table + piece.column, tiling.group_size, step.term_count, tiling.lanes)


class Cell(NamedTuple):
    place: Images
    elements: Images
    exists: Any


def read_ahead(tiling: Tiling, images: Images, piece: Piece, first: int, streaming: bool) -> list[Cell]:
    """An item's next vectors. With `streaming`, they do not push what is yet to be read out of the cache."""
    cells = []
    for index in (first + i * piece.width for i in range(tiling.depth)):
        place = moved(images, piece.start + minimum(index, piece.length - 1) * piece.step)
        place = place._make(map(last_use, place)) if streaming else place
        cells.append(Cell(place, read(place, tiling.lanes), index < piece.length))
    return cells


def write_cell(step: Pass, cell: Cell, terms: Values, context: Context) -> None:
    def write_results() -> None:
        write(step, step.apply(cell.elements, terms, context), cell.place)

    when(cell.exists, write_results)
