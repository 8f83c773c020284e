"""What all backward kernels share. With the weights p, and delta = grad . y for each query:

    slopes = p * (grad @ v.T - delta)         the gradient of the scores, and so of the mask
    dq = scale * slopes @ k      dk = scale * slopes.T @ q      dv = p.T @ grad

No weight is stored: each is `exp(score - top + offset)` again, from the top and total that the forward pass
left. Every element of a result has one owner, so there are no atomics. Where heads share their keys, or a row
is split, owners store partial results, which a further launch adds up.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer, Vec
from ...layout import Shape, Tensor
from ...planning.plan import Address, Plan, ceil_div, round_up
from ...planning.selector import Implementation, plan_part
from ...problems import Attention, AttentionBackward
from ..blocks.copy import plan_copy
from ..blocks.loops import Values, iterate
from ..blocks.reduce import store_values
from ..blocks.terms import plan_sums
from . import work
from .dropout import Dropout, plan_dropout, with_margin
from .work import Task, Tiling, Work

TOP, OFFSET, DELTA = range(3)  # the notes on a query
FOLD = 16  # a mask that is alike for all queries gets partial sums, by the query's remainder
_LARGEST_TOP = 64.0  # that becomes part of the offset. The rounding of a larger one would show.
_TEAM = 4
_log = lang.builtin("log")


class Notes(NamedTuple):
    """On the host."""

    queries: Tensor  # (batch, head, note, query), with a margin
    has_tops: Tensor  # whether any of them is not zero
    dropout: Dropout | None
    slopes: Tensor | None  # (batch, head, query or its remainder, key), at first zero

    @property
    def factor(self) -> float:
        """Kernels leave dropout's factor out until they store."""
        return self.dropout.factor if self.dropout else 1.0

    @property
    def fold(self) -> int:
        """The bits of a query's number that say where its slopes are added."""
        return FOLD - 1 if self.slopes and self.slopes.shape[2] != self.queries.shape[3] else -1


class Pass(NamedTuple):
    """Rows of q and grad meet blocks of k and v, and give dq. Swapped, they give dk and dv."""

    w: Work  # its y is dq or dk
    paired: Any  # like w.q: grad or v
    dv: Any  # like w.y; or empty
    notes: Array
    has_tops: Address
    slopes: Any  # or empty
    fold: int
    factor: float


def slope_of(weights: Vec, kept: Vec | None, products: Vec, delta: Vec) -> tuple[Vec, Vec]:
    """The weights after dropout, and the slopes, from the `products` of grad and v."""
    if kept is None:
        return weights, weights * (products - delta)
    shares = lang.where(kept, weights, 0.0)
    return shares, lang.fma(shares, products, weights * -delta)


def heads_of(w: Work, task: Task) -> tuple[int, int]:
    """Of the task's own rows, and of its blocks."""
    return (task.head, task.team) if w.row_lengths else (task.team, task.head)


class _Noting(NamedTuple):
    grad: Array
    y: Array
    stats: Array
    notes: Array  # with its margin
    has_tops: Address
    grid: Shape
    margin: int  # before the first query
    unit: float
    share_kept: float


@functools.cache
def _noting_kernel(lanes: int, team: int) -> Kernel:
    """A team of items shares a query."""

    @lang.unrolled
    def note(index: int, n: _Noting) -> None:
        number, member = lang.div_mod(index, team)
        batch, head, place = lang.unravel(number, n.grid)
        row, exists = (batch, head, place - n.margin), (number < n.notes.size // 3) & (member == 0)
        is_query = (number < n.notes.size // 3) & (place >= n.margin)

        def add(sums: Values, turn: int) -> Values:
            at = turn * team + member
            grad, y = (
                lang.load(x.at(*row) + at * (lanes if lanes > 1 else x.strides[3]), lanes) for x in n[:2]
            )
            return (lang.fma(grad, y, sums[0]),)

        def of_query() -> Values:
            top, total = n.stats.at(*row, 0)[0], n.stats.at(*row, 1)[0]
            is_large = (lang.fabs(top) > _LARGEST_TOP) & (total != 0.0)
            lang.when(is_large, lambda: n.has_tops.__setitem__(0, 1))
            offset = lang.where(total == 0.0, math.inf, _log(total) + lang.where(is_large, 0.0, top))
            return lang.where(is_large, top, 0.0), offset * -n.unit

        notes = lang.branch(is_query & exists, of_query, lambda: (lang.splat(0.0),) * 2)
        turns = lang.where(is_query, (n.y.shape[3] // lanes + (team - 1) - member) // team, 0)
        delta = lang.lane_sum(iterate(0, turns, (lang.splat(0.0, lanes),), add)[0]) * n.share_kept
        delta = lang.sub_group_reduce(delta, operator.add, team) if team > 1 else delta
        target = n.notes.at(batch, head, 0, place)
        lang.when(exists, lambda: store_values(target, n.notes.strides[2], (*notes, delta)))

    @lang.kernel
    def note_queries(item: NdItem, n: _Noting) -> None:
        note(item.get_global_id(0), n)

    return note_queries


def _plan_notes(plan: Plan, problem: AttentionBackward, unit: float) -> Notes:
    forward, grad, slopes = problem.forward, problem.grad, None
    (batch, heads, queries, _), keys = grad.shape, forward.k.shape[2]
    whole, notes = with_margin(plan, (batch, heads, 3, queries))
    assert forward.stats
    arrays, has_tops = [x.array() for x in (grad, forward.y, forward.stats, whole)], plan.counters(1)
    grid = tuple(lang.divisor(max(n, 1)) for n in (batch, heads, whole.shape[3]))
    noting = _Noting(*arrays, has_tops, grid, notes.offset - whole.offset, unit, 1 - forward.dropout)  # type: ignore[call-arg,arg-type]
    lanes = 8 if grad.has_vectors(3, 8) and forward.y.has_vectors(3, 8) else 1
    team = _TEAM if lanes > 1 and plan.for_gpu else 1
    plan.launch_groups(
        _noting_kernel(lanes, team), ceil_div(whole.size // 3 * team, plan.group_size), sizes=noting
    )
    if (mask := problem.mask_grad) and mask.shape[3] == 1:  # a softmax ignores what all its scores share
        plan_copy(plan, plan.filled(mask.shape), mask)
    elif mask:
        rows = min(FOLD, queries) if mask.shape[2] == 1 else queries
        slopes = plan.scratch((batch, heads, rows, keys))
        plan_copy(plan, plan.filled(slopes.shape), slopes)
    return Notes(notes, has_tops, plan_dropout(plan, forward), slopes)


def _plan_total(plan: Plan, family: str, parts: Tensor, total: Tensor) -> None:
    if parts.size:
        plan_sums(plan, family, parts, total)
    else:
        plan_copy(plan, plan.filled(total.shape), total)


def plan_gradients(
    forward_kernels: Sequence[Implementation],
    family: str,
    plan_passes: Callable[[AttentionBackward, Notes, Plan], None],
    unit: float,
    problem: AttentionBackward,
    plan: Plan,
) -> None:
    """`unit` is the logarithm of e, to the base of the kernel's exponential."""
    if not (forward := problem.forward).stats:
        forward = replace(
            forward, y=plan.scratch(forward.y.shape), stats=plan.scratch((*forward.y.shape[:3], 2))
        )
        with plan.passing_scratch():
            plan_part(forward_kernels, forward, plan, family)
        problem = replace(problem, forward=forward)
    notes = _plan_notes(plan, problem, unit)
    plan_passes(problem, notes, plan)
    if notes.slopes and (total := problem.mask_grad):  # it may repeat along the batch
        repeats = notes.slopes.shape[0] // max(total.shape[0], 1)
        parts = notes.slopes.split(0, repeats) if repeats else notes.slopes.pick([None, 0, 1, 2, 3])
        _plan_total(plan, family, parts, total.pick([None, 0, 1, 2, 3]))


@contextmanager
def partial_results(
    plan: Plan, family: str, wanted: Tensor | None, like: Tensor, heads: int, splits: int, pairs: bool = False
) -> Iterator[Tensor]:
    """(split, batch, head, row, size), for the launches inside the block. `pairs` is as for the forward."""
    batch, shared, rows, size = like.shape
    if wanted and splits == 1 and heads == shared and (not pairs or wanted.has_vectors(3, 2)):
        yield wanted.pick([None, 0, 1, 2, 3])
        return
    parts = plan.scratch((splits, batch, heads, rows, round_up(size, 2))).cut(4, 0, size)
    yield parts
    if wanted and wanted.size:
        _plan_total(plan, family, parts.split(2, shared), wanted.pick([None, 0, 1, None, 2, 3]))


def tiling_of_pass(problem: Attention, swapped: bool, rows: int, block: int, wanted: int = 0) -> Tiling:
    """With rows of one head. They are split if that leaves at most `wanted` tasks, of two blocks or more."""
    (batch, heads, own, _), others = problem.q.shape, problem.k.shape[2]
    own, others = (others, own) if swapped else (own, others)
    tiles = batch * heads * ceil_div(own, rows)
    splits = min(wanted // tiles, min(others, sum(problem.reach) + rows) // (2 * block))
    return Tiling(1, min(rows, own), block, tiles, max(splits, 1))


def passes_of(problem: AttentionBackward) -> list[bool]:
    """Whether each of those that a GPU needs is swapped."""
    return [True] * bool(problem.k_grad or problem.v_grad or problem.mask_grad) + [False] * bool(
        problem.q_grad
    )


@contextmanager
def planned_pass(
    plan: Plan, problem: AttentionBackward, notes: Notes, tiling: Tiling, swapped: bool, pairs: bool = False
) -> Iterator[Pass]:
    """For a GPU's launches inside the block."""
    forward = problem.forward
    sides = [(forward.q, problem.grad), (forward.k, forward.v)]
    own, others = sides[::-1] if swapped else sides
    wanted = (problem.k_grad, problem.v_grad) if swapped else (problem.q_grad,)
    with plan.passing_scratch(), ExitStack() as stack:
        y, *dv = (
            stack.enter_context(partial_results(plan, "gpu", *pair, forward.q.shape[1], tiling.splits, pairs))
            for pair in zip(wanted, own, strict=False)
        )
        w = work.work_for(plan, forward, tiling, y, notes.dropout, on_gpu=True, swapped=swapped)
        q, paired, *second = (work.by_team(x, 1).array() for x in (*own, *dv))
        w = w._replace(q=q, k=others[0].array(), v=others[1].array())
        slopes = notes.slopes.array() if notes.slopes and swapped else ()
        rest = notes.queries.array(), notes.has_tops, slopes, notes.fold, notes.factor
        yield Pass(w, paired, second[0] if second else (), *rest)


def slope_at(p: Pass, task: Task, query: int, key: int) -> Pointer:
    target: Pointer = p.slopes.at(task.batch, task.team, query & p.fold, key)
    return target
