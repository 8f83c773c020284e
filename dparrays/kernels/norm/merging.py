"""The statistics of two tiles together: one work item for each group."""

from __future__ import annotations

from typing import Any, NamedTuple

from ... import language as lang
from ...language import NdItem, Pointer
from ...layout import Shape
from ...planning.plan import Plan
from ...planning.selector import Implementation
from ...problems import StatsMerge
from ..blocks.reduce.moments import Moments
from ..blocks.reduce.sums import is_finite
from .tables import Given, load_moments, store_moments


class _Tile(NamedTuple):
    given: Given
    counts: Any
    count_strides: Shape


def _plan(problem: StatsMerge, plan: Plan) -> None:
    moments = Moments.of(problem.moments, plan.real)

    @lang.unrolled
    def merge(tiles: tuple[_Tile, ...], merged: Pointer, counts: Pointer, group: int, shape: Shape) -> None:
        at = lang.div_mod(group, shape[1])
        (a, b), (in_a, in_b) = zip(
            *((load_moments(t.given, at), t.counts[lang.offset(at, t.count_strides)]) for t in tiles),
            strict=True,
        )
        pivot = lang.where(in_a >= in_b, a.mean, b.mean)  # the larger tile's is typical
        pivot = lang.where(is_finite(pivot) & (in_a + in_b > 0), pivot, 0.0)
        sums = moments.reduction.combine(
            moments.sums(a, lang.splat(in_a), pivot), moments.sums(b, lang.splat(in_b), pivot)
        )
        store_moments(merged, shape[0] * shape[1], group, moments.statistics(sums, in_a + in_b, pivot))
        counts[group] = in_a + in_b

    @lang.kernel
    def merge_statistics(
        item: NdItem, tiles: tuple[_Tile, ...], merged: Pointer, counts: Pointer, shape: Shape
    ) -> None:
        for group in range(item.get_global_id(0), shape[0] * shape[1], item.get_global_range(0)):
            merge(tiles, merged, counts, group, shape)

    shape, pairs = problem.count.shape, zip(problem.tiles, problem.counts, strict=True)
    tiles = tuple(_Tile(Given.of(plan, stats, shape), count, count.strides) for stats, count in pairs)
    plan.launch_items(
        merge_statistics, problem.count.size, tiles, problem.moments, problem.count, sizes=shape
    )


IMPLEMENTATIONS = (Implementation("reference", "reference", _plan),)
