"""How a GPU's items share a pass. `gpu.py` has the kernel and its loop, and `__init__.py` the `Pass`.

A line (one channel of one sample) is cut into pieces, so that even one line fills the device. A team of items
takes a piece. Of a team of T, item r reads the piece's vectors r, r + T, r + 2T and so on. A work-group holds
as many teams as fit, and they are laid out so that neighbouring items read neighbouring memory:

    channels first: a vector is adjacent pixels of a line. A team's items are neighbours.

        item          0  1  2  3 | 4  5  6  7       (two teams of four)
        first reads   v0 v1 v2 v3| v0 v1 v2 v3      of the next piece, which may be of the next line

    channels last: a vector is adjacent channels of one pixel, so a team takes that piece of several lines.
    The teams of a work-group cover a block of the channels, and their items alternate.

        item          0  1  2  3 | 4  5  6  7       (four teams of two)
        team          a  b  c  d | a  b  c  d       each with its own vector of channels
        first reads   pixel 0    | pixel 1

An item holds its line's terms (such as its mean and scale), its state, and `depth` vectors of each image in
registers. With channels last, the terms of the work-group's lines pass through local memory.

`cut_lines` chooses these numbers on the host, and `locate` finds an item's piece from them. Longer pieces
leave fewer partials, but also fewer items to keep the memory busy.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Divisor, Pointer
from ....language._hardware import last_use
from ....planning.plan import Plan, ceil_div, round_up
from ...blocks.reduce import Reduction, Values, include_if, load_values, store_values
from ...blocks.work import moved, vector_lanes
from . import Context, Images, Pass, read, write
from .lines import Lines, Partials, line_start, valid_pixels

_FEWEST_VECTORS, _MOST_VECTORS = 4, 32  # for an item: one turn of loads, and the longest plain sum
_GROUPS_PER_UNIT = 2  # work-groups that each compute unit gets, before items read more than the fewest
_LONGEST_WAVE = 64  # channels last: vectors for an item
_SMALLEST_TEAM = 16  # channels first: even a short line is read in whole cache lines
_MOST_TEAMS = 16  # channels last: more would be smaller, so their pieces shorter and their partials more
_SHORT_PASS = 16  # vectors for each item, below which partials cost so much that half as many teams do better


class Tiling(NamedTuple):
    """What a pass is compiled for."""

    channels_last: bool
    lanes: int
    group_size: int
    depth: int  # vectors of each image that an item reads at once: fewer if there are several images
    resident: int = 1  # channels last: work-groups that a compute unit runs side by side


class Grid(NamedTuple):
    lines: Lines
    work_groups: int
    teams: Divisor  # in a work-group
    team_size: Divisor
    channel_blocks: Divisor  # channels last: the work-groups that it takes to cover a pixel
    lines_per_group: Divisor  # of the norm's groups
    line_vectors: int
    piece_vectors: int
    partials: Partials


class Piece(NamedTuple):
    """What one item knows of its team's work."""

    rank: int  # the item's, in its team
    team_size: int
    line: int  # with channels last, the first of the work-group's block
    block_lines: int  # channels last: how many that block has
    team_line: int  # channels last: the first of those that is this team's
    number: int  # among the pieces of a line
    start: int  # element
    step: int  # elements from one of its vectors to the next
    vectors: int  # zero for an item without work
    valid: int  # how many of them lie within the sample's length


def lanes_for(plan: Plan, lines: Lines, images: Images) -> int:
    """A whole chunk of 16 bytes, or four halves where only those divide the adjacent elements."""
    adjacent = lines.channels if lines.channels_last else lines.step_pixels
    runs = [image.view((adjacent,), (1,)) for image in images]
    lanes = max(vector_lanes(0, *runs), 4 if all(run.has_vectors(0, 4) for run in runs) else 1)
    return min(lanes, 2) if plan.real == "float64" else lanes  # or the states would outgrow local memory


def cut_lines(plan: Plan, lines: Lines, reduction: Reduction | None, tiling: Tiling, each: int = 0) -> Grid:
    """With channels first, an item may be told to read `each` vectors."""
    lanes, group_size, count = tiling.lanes, tiling.group_size, lines.samples * lines.channels
    # The vectors that each item would read if the device had just enough of them.
    even_share = count * lines.pixels // (lanes * group_size * _GROUPS_PER_UNIT * plan.device.compute_units)
    if tiling.channels_last:
        line_vectors, pixel_vectors = lines.pixels, lines.channels // lanes
        usual = _MOST_TEAMS * (2 if lanes <= 4 else 1) // (2 if even_share < _SHORT_PASS else 1)
        most_teams = pixel_vectors if pixel_vectors < 2 * usual else usual  # a small pixel stays whole
        blocks = ceil_div(pixel_vectors, min(most_teams, group_size // lanes))  # so `find_terms` has enough
        teams = ceil_div(pixel_vectors, blocks)
        team_size = group_size // teams
        # In whole waves of work-groups, since a last one that is half empty takes as long.
        slots, columns = tiling.resident * plan.device.compute_units, lines.samples * blocks
        waves = ceil_div(columns * ceil_div(line_vectors, team_size * _LONGEST_WAVE), slots)
        each = round_up(ceil_div(line_vectors, team_size * max(waves * slots // columns, 1)), tiling.depth)
    else:
        line_vectors, blocks = lines.pixels // lanes, 1
        each = each or min(max(1 << max(even_share.bit_length() - 1, 0), _FEWEST_VECTORS), _MOST_VECTORS)
        fewest = min(ceil_div(line_vectors, _FEWEST_VECTORS), _SMALLEST_TEAM)
        team_size = min(1 << (max(ceil_div(line_vectors, each), fewest) - 1).bit_length(), group_size)
        teams = group_size // team_size
    pieces = ceil_div(line_vectors, team_size * each)
    work_groups = lines.samples * pieces * blocks if tiling.channels_last else ceil_div(count * pieces, teams)
    return Grid(
        lines,
        work_groups,
        teams=lang.divisor(teams),
        team_size=lang.divisor(team_size),
        channel_blocks=lang.divisor(blocks),
        lines_per_group=lang.divisor(lines.per_group),
        line_vectors=line_vectors,
        piece_vectors=team_size * each,
        partials=Partials.of(plan, lines, pieces, reduction),
    )


@lang.unrolled
def locate(tiling: Tiling, work_group: int, item: int, grid: Grid) -> Piece:
    lanes, lines, teams, team_size = tiling.lanes, grid.lines, grid.teams.value, grid.team_size.value
    if tiling.channels_last:
        sample, number, block = lang.unravel(work_group, (0, grid.partials.pieces, grid.channel_blocks))
        (rank, team), channel = lang.div_mod(item, grid.teams), block * teams * lanes
        block_lines, team_line = lang.minimum(teams * lanes, lines.channels - channel), team * lanes
        line, has_work = sample * lines.channels + channel, (rank < team_size) & (team_line < block_lines)
        pixel = sample * lines.pixels + number * grid.piece_vectors
        start, step = pixel * lines.channels + channel + team_line, lines.channels
        valid = valid_pixels(lines, sample)
    else:
        team, rank = lang.div_mod(item, grid.team_size)
        line, number = lang.div_mod(work_group * teams + team, grid.partials.pieces)
        has_work, block_lines, team_line = line < lines.samples * lines.channels, 1, 0
        line, step = lang.where(has_work, line, 0), lanes
        start = (
            line_start(lines, *lang.div_mod(line, grid.lines_per_group)) + number * grid.piece_vectors * lanes
        )
        valid = valid_pixels(lines, lang.div_mod(line, grid.partials.channels)[0]) // lanes
    before, start = number * grid.piece_vectors, lang.where(has_work, start, 0)
    vectors = lang.where(has_work, lang.minimum(grid.piece_vectors, grid.line_vectors - before), 0)
    valid = lang.clamp(valid - before, 0, vectors)
    return Piece(rank, team_size, line, block_lines, team_line, number, start, step, vectors, valid)


@lang.unrolled
def find_terms(
    tiling: Tiling, step: Pass, context: Context, piece: Piece, item: int, table: Pointer, grid: Grid
) -> Values:
    """With channels last, an item works out those of one line, and they meet in the local `table`."""

    def of_line(line: int) -> Values:
        known = step.of_group(context, lang.div_mod(line, grid.lines_per_group)[0])
        return step.terms(context, known, lang.div_mod(line, grid.partials.channels)[1])

    if not tiling.channels_last:
        return of_line(piece.line)
    pitch = tiling.group_size  # from one term to the next
    lang.when(item < piece.block_lines, lambda: store_values(table + item, pitch, of_line(piece.line + item)))
    lang.barrier()
    return load_values(table + piece.team_line, pitch, step.term_count, tiling.lanes)


class Cell(NamedTuple):
    """A vector that has been read from each image. One past the end repeats the last, and does not exist."""

    place: Images
    elements: Images
    exists: Any


def read_ahead(tiling: Tiling, images: Images, piece: Piece, first: int, streaming: bool) -> list[Cell]:
    """An item's next vectors. With `streaming`, they do not push what is yet to be read out of the cache."""
    cells = []
    for index in (first + i * piece.team_size for i in range(tiling.depth)):
        place = moved(
            images, piece.start + lang.maximum(lang.minimum(index, piece.valid - 1), 0) * piece.step
        )
        place = place._make(map(last_use, place)) if streaming else place
        cells.append(Cell(place, read(place, tiling.lanes), index < piece.valid))
    return cells


def apply_to(cells: list[Cell], step: Pass, terms: Values, context: Context, state: Values = ()) -> Values:
    """Includes the pass's results in the `state` if it reduces, and otherwise stores them."""

    def write_results(cell: Cell) -> None:
        write(step, step.apply(cell.elements, terms, context), cell.place)

    for cell in cells:
        if step.reduction:
            state = include_if(cell.exists, step.reduction, state, step.apply(cell.elements, terms, context))
        else:
            lang.when(cell.exists, functools.partial(write_results, cell))
    return state
