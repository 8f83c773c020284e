"""Fallback for totals that a multiplication by zero may have made NaN.

The kernel multiplies two kinds of zeros that the formula does not have: the padding, which spoils the sums of
an infinite weight, and those between small groups that were merged to fill a tile, which carry one group's
infinity into its neighbours. An item that finds NaN among its totals works them out again by plain sums.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...... import language as lang
from ......language import Records, Vec
from ......layout import Shape, Tensor
from ......planning.plan import Plan
from ......problems import Convolution
from ....padding import PlainSum, plain_writer, plan_plain_sum
from ....reduce.sums import is_finite
from .results import QUAD, Place, Results, Storing, column_of, find_row
from .tile import Tile


class _Axis(NamedTuple):
    number: int  # among (n, c, d, h, w)
    pitch: int  # the size of its stride
    first: int  # the cell that lies lowest in memory
    step: int  # to the one after that: 1 or -1


class Fallback(NamedTuple):
    """The kernel knows a result by its offset in y, whichever form the product has taken."""

    plain: PlainSum
    lowest: int  # offset in y
    axes: Records[_Axis]  # of y, from slow to fast


def _axes(y: Tensor) -> list[_Axis]:
    beyond = y.span()[1] - y.span()[0]
    axes = [
        _Axis(axis, abs(stride) if size > 1 else beyond, (size - 1) * (stride < 0), -1 if stride < 0 else 1)
        for axis, (size, stride) in enumerate(zip(y.shape, y.strides, strict=True))
    ]
    return sorted(axes, key=lambda axis: -axis.pitch)


def has_nested_axes(y: Tensor) -> bool:
    """Whether dividing an offset by the strides gives its cell. Only handmade strides interleave."""
    reaches = sorted(
        (abs(stride), size - 1) for size, stride in zip(y.shape, y.strides, strict=True) if size > 1
    )
    return all(stride > sum(s * n for s, n in reaches[:i]) for i, (stride, _) in enumerate(reaches))


def plan_fallback(plan: Plan, conv: Convolution, bias: Tensor) -> Fallback:
    return Fallback(plan_plain_sum(plan, conv, bias), conv.y.span()[0], plan.records(_axes(conv.y)))


@lang.unrolled
def cell_at(target: int, f: Fallback) -> Shape:
    cell, rest = [0] * 5, target - f.lowest
    for axis in (f.axes[i] for i in range(5)):
        index, rest = lang.div_mod(rest, axis.pitch)
        cell = [lang.where(axis.number == i, axis.first + index * axis.step, cell[i]) for i in range(5)]
    return tuple(cell)


def fallback_functions(tile: Tile, storing: Storing) -> tuple[Callable[..., bool], Callable[..., None]]:
    each, rows, width, run = tile.columns // 8, 2 * tile.strips, tile.columns, storing.run
    write_plainly, has_groups = plain_writer(storing.epilogue), storing.zeros == "groups"

    @lang.unrolled
    def looks_finite(totals: Sequence[Vec]) -> bool:
        """A weight that is not finite shows in every row of its column, so one row is enough to look at."""
        first_row = (total[0] + total[1] for total in totals[:each])
        return not has_groups and is_finite(functools.reduce(operator.add, first_row))

    @lang.unrolled
    def has_nan(totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results) -> bool:
        """Or infinities of both signs, which does no harm. Spare rows hold anything, and do not count."""
        total = lang.splat(0.0)
        for strip in range(tile.strips):
            sums = functools.reduce(operator.add, totals[strip * each : (strip + 1) * each])
            for half in range(2):
                row = find_row(place, consumer * rows + strip * 2 + half, member, r)
                total += lang.where(row.stored, sums[2 * half] + sums[2 * half + 1], 0.0)
        return total != total  # type: ignore[return-value]

    @lang.unrolled
    def locate(index: int, place: Place, consumer: int, member: int, r: Results) -> tuple[bool, int]:
        """Whether one of an item's results is stored, and where."""
        row_index, column_index = lang.div_mod(index, width // QUAD)
        row = find_row(place, consumer * rows + row_index, member, r)
        number = place.column_tile * width + column_of(member % QUAD, column_index, run)
        stored = row.stored & (number < r.columns)
        if not r.folded:
            return stored, row.start + number * r.column_stride
        column = r.folded.columns[lang.where(stored, number, 0)]
        return stored & ((row.phases & column.phase) != 0), row.start + column.target

    @lang.device_func
    def is_spoiled(totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results) -> bool:
        return not looks_finite(totals) and has_nan(totals, place, consumer, member, r)

    @lang.device_func
    def finish_plainly(place: Place, consumer: int, member: int, r: Results, f: Fallback) -> None:
        for index in range(rows * width // QUAD):
            stored, target = locate(index, place, consumer, member, r)
            if stored:
                write_plainly(f.plain, r.out, cell_at(target, f), (1, 1, 1, 1, 1), 0, 1)

    return is_spoiled, finish_plainly
