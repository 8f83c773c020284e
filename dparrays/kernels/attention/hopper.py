"""Attention on NVIDIA's Hopper GPUs: persistent work-groups, each a producer and consumers of 64 rows.

    producer, for each block of keys that each of its tasks sees:
        has the TMA copy the block's keys and the values of the block before into a stage, and a new task's q
    consumer, for each stage:
        in its turn, starts  scores = q @ keys.T  and  sums += the weights before @ their values
        turns the scores into weights in its registers, while the tensor cores serve the next consumer
        scales the sums to the new top, or stores them if their task has ended

So a task's last product runs beside the next one's first, and short sequences leave no gaps. Zeros stand in
for the values before the first stage, and for the keys of the last. Local memory holds the ring of
those stages, a ring for q, and a note for each stage that tells the consumers what it is.

With size 64, a block of 64 x 128 scores takes 512 cycles of the tensor cores, and as many for its
exponentials. The L2 cache gives a task its keys and values once. With several pieces for each float32
(`hopper_plan.py`), each product is a sum of theirs. Tensor cores truncate their sums, so those of the blocks
are then added up outside them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Kernel, NdItem, Pointer, Vec
from ...language import _hopper as hopper
from ...language._hopper import WARPGROUP
from ..blocks.gemm.gpu.hopper.ring import Ring, advanced, await_filled, await_vacant, share_roles, vacate
from ..blocks.loops import Values
from . import work
from .hopper_parts import (
    DEPTH,
    EDGE,
    END,
    FIRST,
    LAST,
    NOTE,
    QUAD,
    Form,
    Rings,
    Schedule,
    by_row,
    flags_of,
    fragments_of,
    kept_by_key,
    next_seen,
    rings_of,
    rows_of,
    start_copy,
    start_scores,
    start_sums,
    store_row,
    visible,
)
from .softmax import RunningSoftmax
from .work import Task, Work

_LARGEST_OFFSET = 128.0  # of an exponent: its rounding then moves a weight by at most 2**-18
_larger = lang.builtin("fmax")


class _State(NamedTuple):
    """Of a consumer."""

    sums: Values
    weights: Values  # of the block before, as fragments
    softmax: RunningSoftmax  # of an item's two rows
    ended: int  # the task whose last block that was, or -1
    draws: tuple[int, ...]  # dropout's, for the two rows
    rings: Rings


def _producer(form: Form) -> Callable[[int, Ring, Work, Schedule], None]:
    keys = form.keys

    @lang.unrolled
    def begin(ring: Ring, w: Work) -> tuple[Rings, tuple[int, int, int]]:
        for tensor_map in (w.q, w.k, w.v):
            hopper.prefetch_map(tensor_map)
        return rings_of(form, ring), (0, 0, -keys)

    @lang.unrolled
    def fetch_block(r: Rings, flags: int, index: int, at: Any, before: Any, w: Work) -> Rings:
        """`at` and `before` are a sample, a head and a key."""
        hopper.await_phase(r.blocks.vacant + r.blocks.stage, r.blocks.parity ^ 1)
        for i, word in enumerate((flags, index, at[2])):  # before the arrival, which publishes them
            r.notes[r.blocks.stage * NOTE + i] = word
        stage, filled = await_vacant(r.blocks, form.rings[0].size)
        start_copy(form, stage, keys, w.k, (0, *at), False, filled)
        start_copy(form, stage, keys, w.v, (0, *before), True, filled)
        return r._replace(blocks=advanced(r.blocks))

    @lang.unrolled
    def fetch_queries(r: Rings, task: Task, w: Work, s: Schedule) -> Rings:
        stage, filled = await_vacant(r.queries, s.q_bytes)
        start_copy(form, stage, form.group.rows, w.q, (task.batch, task.team, task.first, 0), False, filled)
        return r._replace(queries=advanced(r.queries))

    @lang.device_func
    def produce(index: int, ring: Ring, w: Work, s: Schedule) -> None:
        rings, before = begin(ring, w)
        while index < w.tasks:
            task = work.find_task(w, index)
            block, stop = work.seen_blocks(w, task, keys)
            block, flags = next_seen(w, task, block, stop), FIRST
            while flags != END:  # a task that sees nothing gets one block, of the zeros before key 0
                key = work.first_key(task, block, keys) if block < stop else -keys
                flags |= flags_of(w, task, block, keys) if block < stop else EDGE
                block = next_seen(w, task, block + 1, stop)
                flags |= LAST if block >= stop else 0
                at = task.batch, task.head, key
                rings, before = fetch_block(rings, flags, index, at, before, w), at
                if flags & FIRST:
                    rings = fetch_queries(rings, task, w, s)
                flags = END if block >= stop else 0
            index = s.work_groups + (lang.atomic_add(s.claimed) if s.claims else index)
        fetch_block(rings, END, 0, (0, 0, -keys), before, w)

    return produce


def _over_rows(vectors: Values, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    four = functools.reduce(combine, vectors)
    return combine(lang.shuffle(four, four, (0, 2)), lang.shuffle(four, four, (1, 3)))


def _start_products(form: Form, state: _State, stage: Pointer, consumer: int) -> tuple[Values, Values]:
    """The scores and the sums, as two batches."""
    queries, split = state.rings.queries, form.value_pieces > 1
    hopper.begin_wgmmas(())
    scores = start_scores(form, queries.memory + queries.stage * form.rings[1].size, consumer, stage, False)
    held = hopper.begin_wgmmas(() if split else state.sums, state.weights)
    sums, weights = state.sums if split else held[: len(state.sums)], held[-len(state.weights) :]
    return scores, start_sums(form, weights, stage, True, sums)


def _weigh(softmax: RunningSoftmax, scores: Values, unit: Any) -> Values:
    """One multiply-add before each power of two, unless the scores are too large for that."""
    offset = softmax.level * -unit
    is_large = _larger(lang.fabs(offset[0]), lang.fabs(offset[1])) > _LARGEST_OFFSET
    level, offset = by_row(softmax.level), by_row(lang.where(is_large, 0.0, offset))
    lowered = lang.branch(is_large, lambda: tuple(x - level for x in scores), lambda: scores)
    return tuple(hopper.exp2(lang.fma(x, unit, offset)) for x in lowered)


def _store(form: Form, w: Work, state: _State, sums: Values, consumer: int, member: int) -> None:
    task, (rows, column) = work.find_task(w, state.ended), rows_of(consumer, member)
    tops = state.softmax.top * (1.0 if form.scales_first else w.scale)
    totals = lang.sub_group_reduce(state.softmax.total, operator.add, QUAD)

    for half, row in enumerate(rows):
        softmax, exists = RunningSoftmax(tops[half], totals[half]), row < work.count_rows(w, task)
        pairs = [work.result(w, softmax, lang.shuffle(x, x, (2 * half, 2 * half + 1))) for x in sums]
        store_row(form, work.result_row(w, task, row), pairs, lang.where(exists, w.y.shape[5], 0))
        lang.when(exists & (column == 0), functools.partial(work.store_stats, w, task, row, softmax))


def _vacated_if(wanted: Any, ring: Ring, member: int) -> Ring:
    def vacated() -> tuple[int, int]:
        return vacate(ring, member)[-2:]

    stage, parity = lang.branch(wanted, vacated, lambda: ring[-2:])
    return ring._replace(stage=stage, parity=parity)


def _consumer(form: Form) -> Callable[[int, int, int, Ring, Work, Schedule], None]:
    takes_turns = form.consumers > 1  # barrier 1 + n lets consumer n start its products
    pair = 2 * WARPGROUP

    def zeros(count: int) -> Values:
        return (lang.splat(0.0, 4),) * count

    @lang.unrolled
    def begin(ring: Ring, consumer: int, w: Work) -> _State:
        lang.when(takes_turns and consumer == form.consumers - 1, lambda: hopper.arrive_at_barrier(1, pair))
        weights = zeros(form.value_pieces * form.keys // DEPTH)
        softmax, draws = RunningSoftmax.empty(2), (0, 0) if w.dropout else ()
        return _State(zeros(form.columns // 8), weights, softmax, -1, draws, rings_of(form, ring))

    @lang.unrolled
    def step(state: _State, consumer: int, member: int, w: Work) -> tuple[_State, bool]:
        (blocks, queries, notes), is_new = state.rings, state.ended >= 0
        stage, note = await_filled(blocks), notes + blocks.stage * NOTE
        flags = lang.sub_group_shuffle(note[0], 0)  # so that the compiler knows that a warp agrees
        index = note[1]
        q_filled = queries.filled + queries.stage
        lang.when((flags & FIRST) != 0, lambda: hopper.await_phase(q_filled, queries.parity))
        if takes_turns:
            hopper.await_barrier(1 + consumer, pair)
        scores, sums = _start_products(form, state, stage, consumer)
        if takes_turns:
            hopper.arrive_at_barrier(lang.where(consumer == form.consumers - 1, 1, 2 + consumer), pair)

        def new_draws() -> tuple[int, ...]:
            task = work.find_task(w, index)
            return tuple(work.row_draw(w, task, row) for row in rows_of(consumer, member)[0])

        if draws := state.draws:
            draws = lang.branch((flags & FIRST) != 0, new_draws, lambda: state.draws)
            kept = kept_by_key(w, draws, note[2] + rows_of(consumer, member)[1])
        scores, is_last = hopper.await_wgmmas(scores, pending=1), (flags & LAST) != 0
        queries = _vacated_if(is_last, queries, member)

        scores = visible(form, w, scores, flags, note, consumer, member)
        before = map(functools.partial(lang.where, is_new), RunningSoftmax.empty(2), state.softmax)
        unit = math.log2(math.e) * (1.0 if form.scales_first else w.scale)
        peak = lang.sub_group_reduce(_over_rows(scores, _larger), _larger, QUAD)
        softmax, factor = RunningSoftmax(*before).raised(peak, lambda x: hopper.exp2(x * unit))

        sums = hopper.await_wgmmas(sums)
        sums = tuple(map(operator.add, state.sums, sums)) if form.value_pieces > 1 else sums
        blocks = vacate(blocks, member)

        def conclude() -> Values:
            _store(form, w, state, sums, consumer, member)
            zero = lang.splat(hopper.fresh(0), 4)  # a constant would take registers during the stores
            return (zero,) * len(sums)

        scaled = lang.branch(is_new, conclude, lambda: tuple(x * by_row(factor) for x in sums))
        weights = _weigh(softmax, scores, unit)
        softmax = softmax.added(_over_rows(weights, operator.add))
        if draws:
            weights = tuple(lang.where(kept(i), x, 0.0) for i, x in enumerate(weights))
        ended, rings = lang.where(is_last, index, -1), Rings(blocks, queries, notes)
        return _State(scaled, fragments_of(form, weights), softmax, ended, draws, rings), flags != END

    @lang.device_func
    def consume(_work_group: int, consumer: int, member: int, ring: Ring, w: Work, _s: Schedule) -> None:
        state, goes_on = begin(ring, consumer, w), True
        while goes_on:
            state, goes_on = step(state, consumer, member, w)

    return consume


@functools.cache
def attention_kernel(form: Form) -> Kernel:
    take_role = share_roles(form.group, _producer(form), _consumer(form))

    @lang.kernel
    def hopper_attention(item: NdItem, w: Work, s: Schedule) -> None:
        take_role(item, w, s)

    return hopper_attention
