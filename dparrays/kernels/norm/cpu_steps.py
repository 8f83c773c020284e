"""What the CPU kernel asks of a memory order: steps that each do one part of one unit.

A unit is what lies together in memory and needs nothing from outside: a group if channels are
first, a sample if they are last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...lang import Pointer, Vec, device_func, lanes_between, unrolled, where
from ..blocks.work import moved
from .formulas import Images, Pass, Sizes, Tables
from .totals import Given

# The statistics of a chunk are taken about the mean of this share of it, which bounds what
# cancels to about as many times the rounding error.
SAMPLED = 8


class Schedule(NamedTuple):
    norm: Sizes
    given: Given
    steps: int  # bits: which steps this launch does
    units: int
    parts: int
    batch: int  # units
    span: int  # elements of a chunk or a piece
    width: int  # channels last: elements of a row, which holds whole pixels and whole vectors


Step = Callable[[Images, Tables, Pointer, int, int, Schedule], None]  # also workspace, unit, part


@unrolled
def portion(total: int, part: int, s: Schedule) -> tuple[int, int]:
    return total * part // s.parts, total * (part + 1) // s.parts


@unrolled
def first_lanes(pair: tuple[Vec, Vec], count: int | None) -> tuple[Vec, Vec]:
    if count is None:
        return pair
    mask = lanes_between(0, count, pair[0].lanes)
    return where(mask, pair[0], 0.0), where(mask, pair[1], 0.0)


def run_clearer(lanes: int, formula: Pass) -> Callable[[Images, int, int], None]:
    clear = formula.clear

    @device_func
    def clear_run(images: Images, start: int, stop: int) -> None:
        for at in range(start, stop, lanes):
            clear(moved(images, at), lanes, stop - at)

    return clear_run
