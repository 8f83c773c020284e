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
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Kernel, NdItem, Pointer, Vec
from ...language import _hopper as hopper
from ...language._hopper import WARPGROUP, WGMMA_BYTES, WGMMA_ROWS, Matrix
from ...planning.plan import ceil_div, round_up
from ..blocks.gemm.gpu.hopper.ring import (
    Ring,
    Stages,
    advanced,
    await_filled,
    await_vacant,
    share_roles,
    vacate,
)
from ..blocks.gemm.gpu.hopper.tile import MOST_STAGES, Tile
from ..blocks.loops import Values
from ..blocks.work import Address
from . import work
from .softmax import RunningSoftmax
from .work import HIDDEN, MIXED, Task, Work

ROW_BYTES, PANEL, DEPTH = 128, 64, 16  # of a swizzled row; the halves in it, and in one `wgmma`'s depth
_QUAD = 4  # items that share a row
_NOTE = 4  # words that tell consumers of a stage: its flags, task and first key
_FIRST, _LAST, _EDGE, _MASKED, _END = 1, 2, 4, 8, 16  # of its task; what hides scores; of all stages
_LARGEST_OFFSET = 128.0  # of an exponent: its rounding then moves a weight by at most 2**-18
_larger = lang.builtin("fmax")


class Form(NamedTuple):
    """What the kernel is compiled for."""

    consumers: int
    keys: int
    depth: int  # the size of q and k, in whole `wgmma`s
    columns: int  # that of v, in eights
    dtype: str
    key_pieces: int = 1  # of q too
    value_pieces: int = 1  # of the weights too
    mask_lanes: int = 1
    scales_first: bool = False  # for a mask of numbers; otherwise the exponent's own factor has the scale

    @property
    def group(self) -> Tile:
        """A lone consumer shares its compute unit with another work-group."""
        return Tile(self.consumers, 1, self.keys, resident=2 if self.consumers == 1 else 1)

    @property
    def key_panels(self) -> int:
        return ceil_div(self.depth, PANEL)

    @property
    def value_panels(self) -> int:
        return ceil_div(self.columns, PANEL)

    @property
    def values_start(self) -> int:
        return self.key_pieces * self.key_panels * self.keys * ROW_BYTES

    @property
    def rings(self) -> tuple[Stages, Stages]:
        """Of keys and values, and of q, which has a second stage if that leaves three for the others."""
        size = self.values_start + self.value_pieces * self.value_panels * self.keys * ROW_BYTES
        q_size = self.key_pieces * self.key_panels * self.group.rows * ROW_BYTES
        room = self.group.ring_bytes - 4 * _NOTE * MOST_STAGES
        q_count = 2 if room >= 2 * q_size + 3 * size else 1
        count = min((room - q_count * q_size) // size, MOST_STAGES - 2)  # two pairs of mbarriers are q's
        return Stages(count, size), Stages(q_count, q_size)


class Schedule(NamedTuple):
    stages: Stages  # for `share_roles`, which readies this many pairs of mbarriers
    work_groups: int
    claims: int  # if set, tasks differ in length, and work-groups count them off
    claimed: Address
    q_bytes: int


class _Rings(NamedTuple):
    blocks: Ring
    queries: Ring
    notes: Pointer


class _State(NamedTuple):
    """Of a consumer."""

    sums: Values
    weights: Values  # of the block before, as fragments
    softmax: RunningSoftmax  # of an item's two rows
    ended: int  # the task whose last block that was, or -1
    rings: _Rings


def _rings(form: Form, ring: Ring) -> _Rings:
    blocks, queries = form.rings
    memory = ring.memory + blocks.count * blocks.size
    second = Ring(memory, ring.filled + blocks.count, ring.vacant + blocks.count, queries, 0, 0)
    notes = lang.carve(memory, queries.count * queries.size, "int32")
    return _Rings(ring._replace(stages=blocks), second, notes)


def _terms(pieces: int) -> list[tuple[int, int]]:
    """The pairs of pieces whose products count. The smallest come first, or truncation would lose them."""
    return [(a, order - a) for order in reversed(range(pieces)) for a in range(order + 1)]


def _skip_hidden(w: Work, task: Task, block: int, stop: int) -> int:
    while block < stop and work.block_state(w, task, block) == HIDDEN:
        block += 1
    return block


_next_seen: Callable[..., int] = lang.device_func(_skip_hidden)


def _producer(form: Form) -> Callable[[int, Ring, Work, Schedule], None]:
    keys, pitches = form.keys, (form.depth, round_up(form.columns, DEPTH))

    def copy(target: Pointer, rows: int, x: Pointer, corner: Any, is_values: bool, filled: Pointer) -> None:
        pieces = form.value_pieces if is_values else form.key_pieces
        panels = form.value_panels if is_values else form.key_panels
        for piece in range(pieces):
            for panel in range(panels):
                at = (piece * panels + panel) * rows * ROW_BYTES
                column = piece * pitches[is_values] + panel * PANEL
                hopper.start_box_copy(target + at, x, (*corner, column), filled)

    @lang.unrolled
    def begin(ring: Ring, w: Work) -> tuple[_Rings, tuple[int, int, int]]:
        for tensor_map in (w.q, w.k, w.v):
            hopper.prefetch_map(tensor_map)
        return _rings(form, ring), (0, 0, -keys)

    @lang.unrolled
    def fetch_block(r: _Rings, flags: int, index: int, at: Any, before: Any, w: Work) -> _Rings:
        """`at` and `before` are a sample, a head and a key."""
        hopper.await_phase(r.blocks.vacant + r.blocks.stage, r.blocks.parity ^ 1)
        for i, word in enumerate((flags, index, at[2])):  # before the arrival, which publishes them
            r.notes[r.blocks.stage * _NOTE + i] = word
        stage, filled = await_vacant(r.blocks, form.rings[0].size)
        copy(stage, keys, w.k, (0, *at), False, filled)
        copy(stage + form.values_start, keys, w.v, (0, *before), True, filled)
        return r._replace(blocks=advanced(r.blocks))

    @lang.unrolled
    def fetch_queries(r: _Rings, task: Task, w: Work, s: Schedule) -> _Rings:
        stage, filled = await_vacant(r.queries, s.q_bytes)
        copy(stage, form.group.rows, w.q, (task.batch, task.team, task.first, 0), False, filled)
        return r._replace(queries=advanced(r.queries))

    @lang.unrolled
    def edge_flag(w: Work, task: Task, key: int) -> Any:
        last = task.first + task.queries - 1
        return lang.where(work.has_edge(w, task, task.first, last, key, key + keys), _EDGE, 0)

    @lang.device_func
    def produce(index: int, ring: Ring, w: Work, s: Schedule) -> None:
        rings, before = begin(ring, w)
        while index < w.tasks:
            task = work.find_task(w, index)
            block, stop = work.seen_blocks(w, task, keys)
            block, flags = _next_seen(w, task, block, stop), _FIRST
            while flags != _END:  # a task that sees nothing gets one block, of the zeros before key 0
                key = work.first_key(task, block, keys) if block < stop else -keys
                if block < stop and work.block_state(w, task, block) == MIXED:
                    flags |= _MASKED
                block = _next_seen(w, task, block + 1, stop)
                flags |= edge_flag(w, task, key) | (_LAST if block >= stop else 0)
                at = task.batch, task.head, key
                rings, before = fetch_block(rings, flags, index, at, before, w), at
                if flags & _FIRST:
                    rings = fetch_queries(rings, task, w, s)
                flags = _END if block >= stop else 0
            index = s.work_groups + (lang.atomic_add(s.claimed) if s.claims else index)
        fetch_block(rings, _END, 0, (0, 0, -keys), before, w)

    return produce


def _by_row(pair: Vec) -> Vec:
    """A number for each of an item's two rows, in the lanes of its totals."""
    return lang.shuffle(pair, pair, (0, 0, 1, 1))


def _over_rows(vectors: Values, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    four = functools.reduce(combine, vectors)
    return combine(lang.shuffle(four, four, (0, 2)), lang.shuffle(four, four, (1, 3)))


def _rows(consumer: int, member: int) -> tuple[list[int], int]:
    """An item's two rows of the tile, and its first column."""
    warp, line, place = lang.unravel(hopper.fresh(member), (0, 8, _QUAD))
    return [consumer * WGMMA_ROWS + warp * 16 + line + below for below in (0, 8)], 2 * place


def _fragments(form: Form, weights: Values) -> Values:
    """For each piece, the left operands of the second product."""
    pieces = [weights]
    if form.value_pieces > 1:  # adding 2**16 times a number, and taking that away, leaves it a bfloat16
        high = tuple(lang.fma(x, -(2.0**16), lang.fma(x, 2.0**16, x)) for x in weights)
        pieces = [high, tuple(map(operator.sub, weights, high))]
    words = [hopper.half_pair(form.dtype, x[i], x[i + 1]) for piece in pieces for x in piece for i in (0, 2)]
    return tuple(lang.join(words[i : i + 4]) for i in range(0, len(words), 4))


def _start_products(form: Form, state: _State, stage: Pointer, consumer: int) -> tuple[Values, Values]:
    """The scores and the sums, as two batches."""
    queries, rows, keys, split = state.rings.queries, form.group.rows, form.keys, form.value_pieces > 1
    q = queries.memory + (queries.stage * form.rings[1].size + consumer * WGMMA_ROWS * ROW_BYTES)

    hopper.begin_wgmmas(())
    scores: Values = (lang.splat(0.0, 4),) * (keys // 8)
    for i, ((a, b), step) in enumerate(
        itertools.product(_terms(form.key_pieces), range(form.depth // DEPTH))
    ):
        panel, within = divmod(step * WGMMA_BYTES, ROW_BYTES)
        left = Matrix(q, (a * form.key_panels + panel) * rows * ROW_BYTES + within, ROW_BYTES)
        right = Matrix(stage, (b * form.key_panels + panel) * keys * ROW_BYTES + within, ROW_BYTES)
        scores = hopper.wgmma(form.dtype, left, right, scores, adds=i > 0)
    hopper.commit_wgmmas()
    steps, held = keys // DEPTH, hopper.begin_wgmmas(() if split else state.sums, state.weights)
    sums, weights = state.sums if split else held[: len(state.sums)], held[-len(state.weights) :]
    for i, ((a, b), step) in enumerate(itertools.product(_terms(form.value_pieces), range(steps))):
        at = form.values_start + (b * form.value_panels * keys + step * DEPTH) * ROW_BYTES
        values = Matrix(stage, at, ROW_BYTES, transposed_pitch=keys * ROW_BYTES)
        sums = hopper.wgmma(form.dtype, weights[a * steps + step], values, sums, adds=not split or i > 0)
    hopper.commit_wgmmas()
    return scores, sums


def _visible(
    form: Form, w: Work, scores: Values, flags: int, note: Pointer, consumer: int, member: int
) -> Values:
    def locate() -> tuple[Task, list[tuple[int, int]], int]:
        task, (rows, column) = work.find_task(w, note[1]), _rows(consumer, member)
        return task, [work.find_row(w, task, row) for row in rows], note[2] + column

    def masked(clamps: bool) -> Values:
        (task, rows, key), lanes = locate(), form.mask_lanes
        sources, found = [work.mask_row(w, task, *row) for row in rows], []
        for i, vector in enumerate(scaled):
            places = [key + 8 * i + lane for lane in range(0, 2, lanes)]
            places = [lang.clamp(at, 0, w.mask.shape[4] - lanes) if clamps else at for at in places]
            parts = [work.load_bias(source + place, lanes) for source in sources for place in places]
            bias = lang.join([part[lane] for part in parts for lane in range(lanes)])
            found.append(work.biased(w, vector, bias))
        return tuple(found)

    def apply_mask() -> Values:
        is_within = (note[2] >= 0) & (w.mask.shape[4] > 1)
        return lang.branch(is_within, lambda: masked(clamps=False), lambda: masked(clamps=True))

    def within_edges() -> Values:
        task, rows, key = locate()
        limits = [[n - key for n in work.seen_keys(w, task, query, query)] for query, _ in rows]

        def shown_at(i: int, lane: int) -> Any:
            (start, stop), column = limits[lane // 2], 8 * i + lane % 2
            return lang.where((start <= column) & (stop > column), shown[i][lane], -math.inf)

        return tuple(lang.join([shown_at(i, lane) for lane in range(4)]) for i in range(len(shown)))

    scaled = tuple(x * w.scale for x in scores) if form.scales_first else scores
    shown = lang.branch((flags & _MASKED) != 0, apply_mask, lambda: scaled) if w.mask else scaled
    return lang.branch((flags & _EDGE) != 0, within_edges, lambda: shown)


def _weigh(softmax: RunningSoftmax, scores: Values, unit: Any) -> Values:
    """One multiply-add before each power of two, unless the scores are too large for that."""
    offset = softmax.level * -unit
    is_large = _larger(lang.fabs(offset[0]), lang.fabs(offset[1])) > _LARGEST_OFFSET
    level, offset = _by_row(softmax.level), _by_row(lang.where(is_large, 0.0, offset))
    lowered = lang.branch(is_large, lambda: tuple(x - level for x in scores), lambda: scores)
    return tuple(hopper.exp2(lang.fma(x, unit, offset)) for x in lowered)


def _store(form: Form, w: Work, state: _State, sums: Values, consumer: int, member: int) -> None:
    task, (rows, column) = work.find_task(w, state.ended), _rows(consumer, member)
    tops = state.softmax.top * (1.0 if form.scales_first else w.scale)
    totals = lang.sub_group_reduce(state.softmax.total, operator.add, _QUAD)

    def store_row(half: int) -> None:
        softmax = RunningSoftmax(tops[half], totals[half])
        target = work.result_row(w, task, rows[half]) + column
        for i, x in enumerate(sums):
            pair = work.result(w, softmax, lang.shuffle(x, x, (2 * half, 2 * half + 1)))
            exists = i < len(sums) - 1 or 8 * i + column < w.y.shape[5]
            lang.when(exists, functools.partial(lang.store, target + 8 * i, pair))
        lang.when(column == 0, lambda: work.store_stats(w, task, rows[half], softmax))

    for half in (0, 1):
        lang.when(rows[half] < work.count_rows(w, task), functools.partial(store_row, half))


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
    def begin(ring: Ring, consumer: int) -> _State:
        lang.when(takes_turns and consumer == form.consumers - 1, lambda: hopper.arrive_at_barrier(1, pair))
        weights = zeros(form.value_pieces * form.keys // DEPTH)
        return _State(zeros(form.columns // 8), weights, RunningSoftmax.empty(2), -1, _rings(form, ring))

    @lang.unrolled
    def step(state: _State, consumer: int, member: int, w: Work) -> tuple[_State, bool]:
        (blocks, queries, notes), is_new = state.rings, state.ended >= 0
        stage, note = await_filled(blocks), notes + blocks.stage * _NOTE
        flags = lang.sub_group_shuffle(note[0], 0)  # so that the compiler knows that a warp agrees
        index = note[1]
        q_filled = queries.filled + queries.stage
        lang.when((flags & _FIRST) != 0, lambda: hopper.await_phase(q_filled, queries.parity))
        if takes_turns:
            hopper.await_barrier(1 + consumer, pair)
        scores, sums = _start_products(form, state, stage, consumer)
        if takes_turns:
            hopper.arrive_at_barrier(lang.where(consumer == form.consumers - 1, 1, 2 + consumer), pair)
        scores, is_last = hopper.await_wgmmas(scores, pending=1), (flags & _LAST) != 0
        queries = _vacated_if(is_last, queries, member)

        scores = _visible(form, w, scores, flags, note, consumer, member)
        before = map(functools.partial(lang.where, is_new), RunningSoftmax.empty(2), state.softmax)
        unit = math.log2(math.e) * (1.0 if form.scales_first else w.scale)
        peak = lang.sub_group_reduce(_over_rows(scores, _larger), _larger, _QUAD)
        softmax, factor = RunningSoftmax(*before).raised(peak, lambda x: hopper.exp2(x * unit))

        sums = hopper.await_wgmmas(sums)
        sums = tuple(map(operator.add, state.sums, sums)) if form.value_pieces > 1 else sums
        blocks = vacate(blocks, member)

        def conclude() -> Values:
            _store(form, w, state, sums, consumer, member)
            zero = lang.splat(hopper.fresh(0), 4)  # a constant would take registers during the stores
            return (zero,) * len(sums)

        scaled = lang.branch(is_new, conclude, lambda: tuple(x * _by_row(factor) for x in sums))
        weights = _weigh(softmax, scores, unit)
        softmax, fragments = softmax.added(_over_rows(weights, operator.add)), _fragments(form, weights)
        ended, rings = lang.where(is_last, index, -1), _Rings(blocks, queries, notes)
        return _State(scaled, fragments, softmax, ended, rings), flags != _END

    @lang.device_func
    def consume(_work_group: int, consumer: int, member: int, ring: Ring, w: Work, _s: Schedule) -> None:
        state, goes_on = begin(ring, consumer), True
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
