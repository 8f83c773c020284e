"""Small groups as one, whose weights are a block-diagonal matrix. Alone, each would fill no tile.

The zeros beside the diagonal would carry one group's infinity or NaN into its neighbours. So an item
that finds a NaN among its totals works them out again, by the plain sum.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ......language import (
    Divisor,
    Records,
    Vec,
    device_func,
    div_mod,
    fma,
    inside,
    offset,
    splat,
    unrolled,
    where,
)
from ......layout import Shape
from ....epilogue import apart, finisher
from ....work import Address
from .results import QUAD, Place, Results, Storing, column_of, find_row
from .tile import Tile


class PlainTap(NamedTuple):
    shift: Shape  # along each of the box's axes
    weight: int


class PlainSum(NamedTuple):
    x: Address
    weight: Address
    taps: Records[PlainTap]
    inputs: int  # of a small group, like the next
    outputs: Divisor
    extent: Shape  # of x along each of the box's axes, like the next two
    down_stride: Shape
    x_strides: Shape
    weight_strides: Shape  # of the merged group, the small group, its column and its k


def nan_finder(tile: Tile) -> Callable[[Sequence[Vec], Place, int, int, Results], bool]:
    each = tile.columns // 8

    @unrolled
    def has_nan(totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results) -> bool:
        """Or infinities of both signs, which does no harm. Spare rows hold anything, and do not count."""
        total = splat(0.0)
        for strip in range(tile.strips):
            sums = functools.reduce(operator.add, totals[strip * each : (strip + 1) * each])
            for half in range(2):
                row = find_row(place, (consumer * tile.strips + strip) * 2 + half, member, r)
                total += where(row.stored, sums[2 * half] + sums[2 * half + 1], 0.0)
        return total != total  # type: ignore[return-value]

    return has_nan


@unrolled
def _source(at: Shape, tap: PlainTap, p: PlainSum) -> tuple[bool, int]:
    cell = [
        position * stride + shift
        for position, stride, shift in zip(at, p.down_stride, tap.shift, strict=True)
    ]
    first, second, third, fourth = map(inside, cell, p.extent)
    return first & second & third & fourth, offset(cell, p.x_strides)


def plain_finisher(tile: Tile, storing: Storing) -> Callable[[Place, int, int, Results, PlainSum], None]:
    finish = finisher(storing.epilogue)
    rows, width, run = 2 * tile.strips, tile.columns, storing.run

    @device_func
    def finish_plainly(place: Place, consumer: int, member: int, r: Results, p: PlainSum) -> None:
        for index in range(rows * width // QUAD):
            row_index, column_index = div_mod(index, width // QUAD)
            row = find_row(place, consumer * rows + row_index, member, r)
            column = place.column_tile * width + column_of(member % QUAD, column_index, run)
            if row.stored and column < r.columns:
                (group, output), total = div_mod(column, p.outputs), r.bias[place.group * r.columns + column]
                weights = p.weight + offset((place.group, group, output, 0), p.weight_strides)
                for tap in range(place.first_tap, place.stop_tap):
                    exists, source = _source(row.at, p.taps[tap], p)
                    for k in range(p.inputs if exists else 0):
                        factor = weights[p.taps[tap].weight + k * p.weight_strides[3]]
                        total = fma(p.x[source + group * p.inputs + k], factor, total)
                finish(total, apart(r.out, row.start, row.residual_start), column * r.column_stride)

    return finish_plainly
