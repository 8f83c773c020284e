"""Attention as its formula: one work item for each run of a result's row, in two passes over the keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, NdItem, Vec
from ...language.typed import load_typed
from ...layout import Shape, Tensor
from ...planning.plan import Plan, ceil_div
from ...problems import Attention, AttentionBackward
from ..blocks.gemm.reference import dot
from ..blocks.reduce.sums import add, empty_sum
from . import gradients
from .dropout import Dropout, plan_dropout
from .gradients import DELTA, OFFSET, TOP, Notes

_RUN = 16
_exp = lang.builtin("exp")


class _Attention(NamedTuple):
    q: Array
    k: Array
    v: Array
    y: Array
    mask: Array
    lengths: Array
    stats: Array
    dropout: Any  # or empty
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


def _work_out_score(b: int, h: int, shared: int, i: int, j: int, a: _Attention) -> Vec:
    product = dot(a.q.at(b, h, i), a.q.strides[3], a.k.at(b, shared, j), a.k.strides[3], a.q.shape[3])
    return _score(product, b, h, i, j, a)


_find_score: Callable[..., Vec] = lang.device_func(_work_out_score)


@lang.unrolled
def _share(weight: Vec, b: int, h: int, i: int, j: int, a: _Attention) -> Any:
    """What dropout leaves of it."""
    if not (dropout := a.dropout):
        return weight
    kept = dropout.keeps(dropout.rows.at(b, h, i)[0], dropout.columns.at(b, h, j)[0])
    return lang.where(kept, weight * dropout.factor, 0.0)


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
                sums = add(sums, a.v.load((b, shared, j, run * _RUN), _RUN) * _share(weight, b, h, i, j, a))
        a.y.store((b, h, i, run * _RUN), lang.where(total[0] == 0, a.empty, sums[0] / total[0]))
        if run == 0:
            a.stats[b, h, i, 0], a.stats[b, h, i, 1] = top, total[0]


class _Gradient(NamedTuple):
    """The sums that make one gradient, which is the y of the `_Attention`."""

    grad: Array
    terms: Array  # k, q or grad
    slopes: Array
    of_keys: int  # whether its rows are keys
    of_values: int
    adds_slopes: int
    fold: int
    factor: float


@lang.kernel
def attention_gradient(item: NdItem, a: _Attention, g: _Gradient) -> None:
    """Its stats are the notes on the queries."""
    for index in range(item.get_global_id(0), a.items, item.get_global_range(0)):
        b, h, row, run = lang.unravel(index, a.grid)
        length, shared = lang.clamp(a.lengths.at(b)[0], 0, a.k.shape[2]), h // (a.q.shape[1] // a.k.shape[1])
        sums = lang.splat(0.0, _RUN), lang.splat(0.0, _RUN)
        for other in range(g.terms.shape[2]):
            i, j = (other, row) if g.of_keys else (row, other)
            if j >= length or not -a.behind <= j - (i + length - a.q.shape[2]) <= a.ahead:
                continue
            score = _find_score(b, h, shared, i, j, a)
            if score != -math.inf:
                weight = _exp(score - a.stats[b, h, TOP, i] + a.stats[b, h, OFFSET, i])
                share, grad = _share(weight, b, h, i, j, a), g.grad.at(b, h, i)
                product = dot(grad, g.grad.strides[3], a.v.at(b, shared, j), a.v.strides[3], a.v.shape[3])
                slope = share * product - weight * a.stats[b, h, DELTA, i] * g.factor
                term = g.terms.load((b, h if g.of_keys else shared, other, run * _RUN), _RUN)
                sums = add(sums, term * (share if g.of_values else slope * a.scale))
                if g.adds_slopes and run == 0:
                    g.slopes[b, h, i & g.fold, j] += slope
        a.y.store((b, h, row, run * _RUN), sums[0])


def _describe(
    plan: Plan, problem: Attention, y: Tensor, stats: Tensor, dropout: Dropout | None
) -> _Attention:
    q, k, v = problem.q, problem.k, problem.v
    grid = *y.shape[:3], max(ceil_div(y.shape[3], _RUN), 1)
    mask = problem.collapsed_mask or plan.table([True], "bool").pick([None] * 4)
    lengths = problem.lengths or plan.full_lengths(k.shape[0], k.shape[2])
    arrays = (x.array() for x in (q, k, v, y, mask, lengths, stats))
    draws = dropout._replace(rows=dropout.rows.array(), columns=dropout.columns.array()) if dropout else ()
    scalars = *problem.reach, problem.scale, problem.empty, problem.hidden, int(problem.skips)
    return _Attention._make((*arrays, draws, math.prod(grid), grid, *scalars))


def plan_attention(problem: Attention, plan: Plan) -> None:
    stats = problem.stats or plan.scratch((*problem.y.shape[:3], 2))
    sizes = _describe(plan, problem, problem.y, stats, plan_dropout(plan, problem))
    plan.launch_items(attention, sizes.items, sizes=sizes)


def plan_passes(problem: AttentionBackward, notes: Notes, plan: Plan) -> None:
    forward, grad, slopes = problem.forward, problem.grad, notes.slopes or plan.filled((1,) * 4)
    for name, terms in (("q", forward.k), ("k", forward.q), ("v", grad)):
        wanted, adds_slopes = getattr(problem, f"{name}_grad"), bool(notes.slopes and name == "k")
        if not (wanted or adds_slopes):
            continue
        with gradients.partial_results(
            plan, "reference", wanted, getattr(forward, name), grad.shape[1], 1
        ) as y:
            a = _describe(plan, forward, y.pick([1, 2, 3, 4]), notes.queries, notes.dropout)
            flags = map(int, (name != "q", name == "v", adds_slopes))
            sums = _Gradient._make(
                (grad.array(), terms.array(), slopes.array(), *flags, notes.fold, notes.factor)
            )
            plan.launch_items(attention_gradient, a.items, a, sizes=sums)
