"""Group norm's passes over the images on a GPU.

A team of items takes a piece of a line. With channels first, a line is one channel of one sample,
and its team reads adjacent vectors. With channels last, it is one vector of channels, and the
teams of a work-group sit side by side, so that together they read adjacent vectors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...lang import (
    Divisor,
    Kernel,
    NdItem,
    Vec,
    clamp,
    device_func,
    fma,
    join,
    kernel,
    lane_sum,
    load,
    local_memory,
    maximum,
    minimum,
    splat,
    unravel,
    unrolled,
    when,
    where,
)
from ...lang._hardware import last_use
from ..blocks.reduce.teams import Seat, add_up, team_reducer
from ..blocks.work import moved
from .formulas import DEVIATIONS, Images, Pass, Sizes, Tables, Terms, read, valid_pixels
from .totals import join_partials, store_partial


class Shape(NamedTuple):
    """What a pass is compiled for."""

    last: bool
    lanes: int
    depth: int  # vectors that an item reads at once
    group_size: int
    real_bytes: int


class Grid(NamedTuple):
    norm: Sizes
    work_groups: int
    teams: Divisor  # in a work-group
    team: Divisor  # items in a team
    sides: Divisor  # channels last: work-groups across the channels
    pieces: Divisor
    channels: Divisor
    per_group: Divisor
    length: int  # of a line, in vectors
    span: int  # of a piece, in vectors


class Work(NamedTuple):
    seat: Seat
    row: int  # sample * channels + first channel
    piece: int
    start: int  # element where the piece starts
    step: int  # elements from one of its vectors to the next
    length: int  # valid vectors
    extent: int  # all vectors; zero for a team without work


def locator(shape: Shape) -> Callable[[int, int, Tables, Grid], Work]:
    @unrolled
    def locate(work_group: int, item: int, t: Tables, s: Grid) -> Work:
        channels, pixels = s.norm.channels, s.norm.pixels
        if shape.last:
            sample, piece, side = unravel(work_group, (0, s.pieces, s.sides))
            rank, team = unravel(item, (0, s.teams))
            channel = (side * s.teams.value + team) * shape.lanes
            busy = (rank < s.team.value) & (channel < channels)
            seat = Seat(item, rank, s.team.value, s.teams.value)
            row = sample * channels + channel
            start = (sample * pixels + piece * s.span) * channels + channel
            step = channels
        else:
            team, rank = unravel(item, (0, s.team))
            row, piece = unravel(work_group * s.teams.value + team, (0, s.pieces))
            busy, seat = row < s.norm.samples * channels, Seat(item, rank, s.team.value, 1)
            start, step = row * pixels + piece * s.span * shape.lanes, shape.lanes
        row, extent = where(busy, row, 0), where(busy, minimum(s.span, s.length - piece * s.span), 0)
        valid = valid_pixels(t, unravel(row, (0, s.channels))[0], s.norm) // (
            1 if shape.last else shape.lanes
        )
        return Work(
            seat, row, piece, where(busy, start, 0), step, clamp(valid - piece * s.span, 0, extent), extent
        )

    return locate


def term_finder(shape: Shape, formula: Pass) -> Callable[[Tables, int, Grid], Terms]:
    terms = formula.terms

    @unrolled
    def find_terms(t: Tables, row: int, s: Grid) -> Terms:
        channel, lanes = unravel(row, (0, s.channels))[1], range(shape.lanes if shape.last else 1)
        each = [terms(t, unravel(row + lane, (0, s.per_group))[0], channel + lane, s.norm) for lane in lanes]
        return tuple(map(join, zip(*each, strict=True)))

    return find_terms


def reader(shape: Shape, streaming: bool = False) -> Callable[[Images, Work, int], list[Any]]:
    def read_ahead(images: Images, work: Work, first: int) -> list[Any]:
        """An item's next vectors, with where they lie and whether they exist. All loads come first."""
        indices = [first + i * work.seat.size for i in range(shape.depth)]
        places = [moved(images, work.start + minimum(i, work.length - 1) * work.step) for i in indices]
        if streaming:
            places = [Images(*map(last_use, place)) for place in places]
        return [
            (read(place, shape.lanes), place, i < work.length)
            for i, place in zip(indices, places, strict=True)
        ]

    return read_ahead


def _adder(shape: Shape, formula: Pass) -> Callable[[Images, Work, Terms], tuple[Vec, Vec]]:
    read_ahead, use, lanes, depth = reader(shape), formula.use, shape.lanes, shape.depth

    @unrolled
    def include(
        sums: tuple[Vec, Vec], images: Images, work: Work, first: int, terms: Terms
    ) -> tuple[Vec, Vec]:
        for values, place, exists in read_ahead(images, work, first):
            a, b = use(values, place, None, terms)
            a = where(exists, a, 0.0)
            sums = sums[0] + a, fma(a, b, sums[1])
        return sums

    @device_func
    def add_share(images: Images, work: Work, terms: Terms) -> tuple[Vec, Vec]:
        sums, first = (splat(0.0, lanes), splat(0.0, lanes)), work.seat.rank
        while first < work.length:
            sums = include(sums, images, work, first, terms)
            first += depth * work.seat.size
        return sums

    return add_share


def mean_of(values: list[Vec]) -> Vec:
    """Exact if they are all the same."""
    return values[0] + sum(value - values[0] for value in values) * (1 / len(values))


@functools.cache
def measuring_kernel(shape: Shape) -> Kernel:
    return _column_measuring_kernel(shape) if shape.last else _run_measuring_kernel(shape)


def _run_measuring_kernel(shape: Shape) -> Kernel:
    """Each item measures its share about a centre of its own, and the team joins the partials."""
    locate, add_share, read_ahead = locator(shape), _adder(shape, DEVIATIONS), reader(shape)
    reduce = team_reducer(shape.group_size, join_partials)
    shared_bytes = 4 * shape.group_size * shape.real_bytes
    lanes = shape.lanes

    @unrolled
    def find_centre(images: Images, work: Work) -> Vec:
        sample = mean_of([values.x for values, _, _ in read_ahead(images, work, work.seat.rank)])
        return mean_of([sample[lane] for lane in range(lanes)])

    @kernel
    def measure(item: NdItem, images: Images, t: Tables, s: Grid) -> None:
        work = locate(item.get_group().get_group_id(0), item.get_local_id(0), t, s)
        centre = find_centre(images, work) if work.length else splat(0.0)
        total, squares = add_share(images, work, (centre,))
        count = unravel(work.length - work.seat.rank + work.seat.size - 1, (0, s.team))[0] * lanes
        partial = splat(count), centre, lane_sum(total), lane_sum(squares)
        partial = reduce(partial, local_memory(shared_bytes), work.seat)
        if work.extent and work.seat.rank == 0:
            store_partial(t, 0, work.row * s.norm.pieces + work.piece, partial, s.norm)

    return measure


def _column_measuring_kernel(shape: Shape) -> Kernel:
    """A team's items share a centre, so their sums simply add: a median of three, which no outlier moves."""
    locate, add_share, lanes = locator(shape), _adder(shape, DEVIATIONS), shape.lanes
    reduce = team_reducer(shape.group_size, add_up)
    shared_bytes = 2 * shape.group_size * lanes * shape.real_bytes

    @unrolled
    def find_centre(images: Images, work: Work) -> Vec:
        a, b, c = (load(images.x + (work.start + work.length * i // 6 * work.step), lanes) for i in (1, 3, 5))
        return clamp(c, minimum(a, b), maximum(a, b))

    @unrolled
    def store_lanes(t: Tables, work: Work, centre: Vec, sums: tuple[Vec, Vec], s: Grid) -> None:
        for lane in range(lanes):
            partial = splat(work.length), centre[lane], sums[0][lane], sums[1][lane]
            store_partial(t, 0, (work.row + lane) * s.norm.pieces + work.piece, partial, s.norm)

    @kernel
    def measure(item: NdItem, images: Images, t: Tables, s: Grid) -> None:
        work = locate(item.get_group().get_group_id(0), item.get_local_id(0), t, s)
        centre = find_centre(images, work) if work.length else splat(0.0, lanes)
        sums = reduce(add_share(images, work, (centre,)), local_memory(shared_bytes), work.seat)
        if work.extent and work.seat.rank == 0:
            store_lanes(t, work, centre, sums, s)

    return measure


def summing_kernel(shape: Shape, formula: Pass) -> Kernel:
    locate, find_terms, add_share = locator(shape), term_finder(shape, formula), _adder(shape, formula)
    reduce = team_reducer(shape.group_size, add_up)
    shared_bytes = 2 * shape.group_size * shape.lanes * shape.real_bytes

    @unrolled
    def by_channel(sums: tuple[Vec, Vec]) -> tuple[Vec, ...]:
        return sums if shape.last else tuple(map(lane_sum, sums))

    @unrolled
    def store_lanes(t: Tables, work: Work, sums: tuple[Vec, Vec], s: Grid) -> None:
        for lane in range(sums[0].lanes):
            target = t.sums + 2 * ((work.row + lane) * s.norm.pieces + work.piece)
            target[0], target[1] = sums[0][lane], sums[1][lane]

    @kernel
    def add_channels(item: NdItem, images: Images, t: Tables, s: Grid) -> None:
        work = locate(item.get_group().get_group_id(0), item.get_local_id(0), t, s)
        sums = by_channel(add_share(images, work, find_terms(t, work.row, s)))
        sums = reduce(sums, local_memory(shared_bytes), work.seat)
        if work.extent and work.seat.rank == 0:
            store_lanes(t, work, sums, s)

    return add_channels


def writing_kernel(shape: Shape, formula: Pass, streaming: bool) -> Kernel:
    """With `streaming`, what it has finished with does not push the rest of x out of the cache."""
    locate, find_terms, read_ahead = locator(shape), term_finder(shape, formula), reader(shape, streaming)
    use, clear, lanes, depth = formula.use, formula.clear, shape.lanes, shape.depth

    @unrolled
    def write_some(images: Images, work: Work, first: int, terms: Terms) -> None:
        for values, place, exists in read_ahead(images, work, first):
            when(exists, functools.partial(use, values, place, None, terms))

    @kernel
    def write(item: NdItem, images: Images, t: Tables, s: Grid) -> None:
        # Backwards, since what the pass before read last is still in cache.
        work = locate(s.work_groups - 1 - item.get_group().get_group_id(0), item.get_local_id(0), t, s)
        terms, first = find_terms(t, work.row, s), work.seat.rank
        while first < work.length:
            write_some(images, work, first, terms)
            first += depth * work.seat.size
        first = work.length + work.seat.rank
        while first < work.extent:
            clear(moved(images, work.start + first * work.step), lanes, None)
            first += work.seat.size

    return write
