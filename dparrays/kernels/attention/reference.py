"""Attention as its formula: one work item for each run of a result's row, in two passes over the keys."""

from __future__ import annotations

import math
from typing import NamedTuple

from ... import language as lang
from ...language import Array, NdItem, Vec
from ...language.typed import load_typed
from ...layout import Shape
from ...planning.plan import Plan, ceil_div
from ...problems import Attention
from ..blocks.gemm.reference import dot
from ..blocks.reduce.sums import add, empty_sum

_RUN = 16
_exp = lang.builtin("exp")


class _Attention(NamedTuple):
    q: Array
    k: Array
    v: Array
    y: Array
    mask: Array
    lengths: Array
    items: int
    grid: Shape
    behind: int
    ahead: int
    scale: float
    empty: float
    hidden: float
    skips: int


@lang.unrolled
def _score(product: Vec, b: int, h: int, i: int, j: int, a: _Attention) -> Vec:
    entry = load_typed(a.mask.at(b % a.mask.shape[0], h, i, j), 1)
    score: Vec = product * a.scale
    return lang.where(entry, score, a.hidden) if a.mask.data.dtype == "bool" else score + entry


@lang.device_func
def _find_score(b: int, h: int, shared: int, i: int, j: int, a: _Attention) -> Vec:
    product = dot(a.q.at(b, h, i), a.q.strides[3], a.k.at(b, shared, j), a.k.strides[3], a.q.shape[3])
    return _score(product, b, h, i, j, a)


@lang.kernel
def attention(item: NdItem, a: _Attention) -> None:
    for index in range(item.get_global_id(0), a.items, item.get_global_range(0)):
        b, h, i, run = lang.unravel(index, a.grid)
        length, shared = lang.clamp(a.lengths.at(b)[0], 0, a.k.shape[2]), h // (a.q.shape[1] // a.k.shape[1])
        place = i + length - a.q.shape[2]
        start, stop, top = max(place - a.behind, 0), min(place + a.ahead + 1, length), lang.splat(-math.inf)
        for j in range(start, stop):
            top = lang.maximum(top, _find_score(b, h, shared, i, j, a))
        total, sums = empty_sum(), (lang.splat(0.0, _RUN), lang.splat(0.0, _RUN))
        for j in range(start, stop):
            score = _find_score(b, h, shared, i, j, a)
            if score != -math.inf or not a.skips:
                weight = _exp(score if score == -math.inf else score - top)
                total = add(total, weight)
                sums = add(sums, a.v.load((b, shared, j, run * _RUN), _RUN) * weight)
        a.y.store((b, h, i, run * _RUN), lang.where(total[0] == 0, a.empty, sums[0] / total[0]))


def plan_attention(problem: Attention, plan: Plan) -> None:
    q, k, v, y = problem.q, problem.k, problem.v, problem.y
    grid = *y.shape[:3], ceil_div(y.shape[3], _RUN)
    mask = problem.collapsed_mask or plan.table([True], "bool").pick([None] * 4)
    lengths = problem.lengths or plan.full_lengths(k.shape[0], k.shape[2])
    arrays = (x.array() for x in (q, k, v, y, mask, lengths))
    scalars = *problem.reach, problem.scale, problem.empty, problem.hidden, int(problem.skips)
    sizes = _Attention._make((*arrays, math.prod(grid), grid, *scalars))
    plan.launch_items(attention, sizes.items, sizes=sizes)
