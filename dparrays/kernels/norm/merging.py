"""The statistics of two tiles together: one work item for each group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...lang import NdItem, Pointer, kernel, offset, splat, unravel, unrolled, where
from ...layout import Shape
from ...plan import Plan
from ...problems import StatsMerge
from ...selector import Implementation
from .totals import Partial, join_partials, moments_of, trusted_remainder


class _Sizes(NamedTuple):
    total: int
    groups: int
    first: tuple[Shape, ...]  # strides
    second: tuple[Shape, ...]


@unrolled
def _read(tile: Sequence[Pointer], at: Shape, strides: Sequence[Shape]) -> tuple[Partial, int]:
    mean, remainder, var, count = (array[offset(at, s)] for array, s in zip(tile, strides, strict=True))
    remainder = trusted_remainder(mean, remainder)
    partial = splat(count), mean, remainder * count, (var + remainder * remainder) * count
    n, centre, total, squares = (where(count > 0, value, 0.0) for value in partial)
    return (n, centre, total, squares), count


@kernel
def merge_statistics(
    item: NdItem,
    first: Sequence[Pointer],
    second: Sequence[Pointer],
    moments: Pointer,
    count: Pointer,
    s: _Sizes,
) -> None:
    for group in range(item.get_global_id(0), s.total, item.get_global_range(0)):
        at = unravel(group, (0, s.groups))
        (a, in_a), (b, in_b) = _read(first, at, s.first), _read(second, at, s.second)
        moments[group], moments[s.total + group], moments[2 * s.total + group] = moments_of(
            join_partials(a, b)
        )
        count[group] = in_a + in_b


def _plan(problem: StatsMerge, plan: Plan) -> None:
    first, second = (
        (mean, remainder or plan.filled(mean.shape), var, count)
        for (mean, remainder, var), count in zip(problem.tiles, problem.counts, strict=True)
    )
    strides = (tuple(tensor.strides for tensor in tile) for tile in (first, second))
    sizes = _Sizes(problem.count.size, problem.count.shape[1], *strides)
    plan.launch_items(
        merge_statistics, sizes.total, first, second, problem.moments, problem.count, sizes=sizes
    )


IMPLEMENTATIONS = (Implementation("reference", _plan),)
