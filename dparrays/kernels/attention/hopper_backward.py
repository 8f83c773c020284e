"""Attention's gradients on Hopper: two launches of one kernel, whose rows are first keys and then queries.

    producer, for each task:  has the TMA copy its own rows (q and grad), and the blocks that it sees (k, v)
    consumer, for each block:
        scores = q @ k.T  and  products = grad @ v.T
        turns them into weights and slopes in its registers, while the tensor cores serve another consumer
        dq += slopes @ k

Swapped, the same gives dk += slopes @ q, and dv += weights @ grad besides. That makes seven products where
five would do, but no sum ever leaves its registers: there is no float32 copy of dq to clear, add to and
convert. With size 64, a block of 64 x 128 scores takes 768 cycles of the tensor cores, or swapped 1,024, and
512 for its exponentials.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Kernel, NdItem, Pointer, Vec
from ...language import _hopper as hopper
from ...language._hopper import WGMMA_ROWS
from ...language.typed import load_typed
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Attention, AttentionBackward
from ..blocks.gemm.gpu.hopper.ring import Ring, advanced, await_filled, await_vacant, share_roles, vacate
from ..blocks.loops import Values
from . import gradients, hopper_plan, work
from .gradients import DELTA, OFFSET, TOP, Notes, Pass
from .hopper_parts import (
    LAST,
    NOTE,
    PANEL,
    ROW_BYTES,
    Form,
    Rings,
    Schedule,
    by_row,
    flags_of,
    fragments_of,
    has_chunks,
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
from .work import Task, Tiling

UNIT = math.log2(math.e)
_DRAW = DELTA + 1  # after the notes on a stage's queries
_OVERHEAD = 48  # of a block, in keys
_SPARE_REGISTERS = 28  # that a consumer needs beside its scores, products and sums


class _Operands(NamedTuple):
    p: Pass
    first_panel: int  # of the launch's stretch of columns


class _Row(NamedTuple):
    """What a consumer keeps through a task, for an item's two rows."""

    notes: Values  # unless they are keys
    draws: tuple[int, ...]
    has_tops: int


def _post(ring: Ring, note: Pointer, words: tuple[int, ...], size: int) -> tuple[Pointer, Pointer]:
    """`await_vacant`, with a note that the arrival publishes."""
    hopper.await_phase(ring.vacant + ring.stage, ring.parity ^ 1)
    for i, word in enumerate(words):
        note[i] = word
    return await_vacant(ring, size)


def _task_note(form: Form, r: Rings) -> Pointer:
    """Its index or -1, and whether it has blocks."""
    return r.notes + (form.rings[0].count + r.queries.stage) * NOTE


def _producer(form: Form) -> Callable[[int, Ring, _Operands, Schedule], None]:
    keys = form.keys

    @lang.unrolled
    def begin(ring: Ring, p: Pass) -> Rings:
        for tensor_map in (p.w.q, p.paired, p.w.k, p.w.v):
            hopper.prefetch_map(tensor_map)
        return rings_of(form, ring)

    @lang.unrolled
    def fetch_block(r: Rings, flags: int, index: int, task: Task, block: int, p: Pass) -> Rings:
        w, key = p.w, work.first_key(task, block, keys)
        at = task.batch, gradients.heads_of(w, task)[1]
        sources = [p.notes.at(*at, note, key) for note in range(_DRAW * form.swapped)]
        sources += [w.dropout.columns.at(*at, key)] if form.swapped and w.dropout else []
        size = form.notes_start + 4 * keys * len(sources)
        stage, filled = _post(r.blocks, r.notes + r.blocks.stage * NOTE, (flags, index, key), size)
        for is_values, x in enumerate((w.k, w.v)):
            start_copy(form, stage, keys, x, (0, *at, key), bool(is_values), filled)
        for i, source in enumerate(sources):
            hopper.start_bulk_copy(stage + (form.notes_start + 4 * keys * i), source, 4 * keys, filled)
        return r._replace(blocks=advanced(r.blocks))

    @lang.unrolled
    def fetch_rows(r: Rings, index: int, has_blocks: int, task: Task, p: Pass, s: Schedule) -> Rings:
        stage, filled = _post(r.queries, _task_note(form, r), (index, has_blocks), has_blocks * s.q_bytes)
        corner = 0, task.batch, gradients.heads_of(p.w, task)[0], task.first

        def copy() -> None:
            for is_values, x in enumerate((p.w.q, p.paired)):
                start_copy(form, stage, form.group.rows, x, corner, bool(is_values), filled)

        lang.when(has_blocks != 0, copy)
        return r._replace(queries=advanced(r.queries))

    @lang.unrolled
    def end(r: Rings) -> None:
        _post(r.queries, _task_note(form, r), (-1, 0), 0)

    @lang.device_func
    def produce(index: int, ring: Ring, operands: _Operands, s: Schedule) -> None:
        p = operands.p
        rings, w = begin(ring, p), p.w
        while index < w.tasks:
            task = work.find_task(w, index)
            block, stop = work.seen_blocks(w, task, keys)
            block, is_first = next_seen(w, task, block, stop), True
            while is_first or block < stop:
                has_blocks = 1 if block < stop else 0
                if has_blocks:
                    following = next_seen(w, task, block + 1, stop)
                    flags = flags_of(w, task, block, keys) | (LAST if following >= stop else 0)
                    rings, block = fetch_block(rings, flags, index, task, block, p), following
                if is_first:  # after a block, which need not wait for the last task to end
                    rings, is_first = fetch_rows(rings, index, has_blocks, task, p, s), False
            index = s.work_groups + (lang.atomic_add(s.claimed) if s.claims else index)
        end(rings)

    return produce


def _widths(form: Form) -> list[int]:
    """Of the results."""
    return [min(width, form.stretch) for width in (form.depth, form.columns)[: 1 + form.swapped]]


def _by_column(pair: Vec) -> Vec:
    return lang.shuffle(pair, pair, (0, 1, 0, 1))


def _store_slopes(p: Pass, slopes: Values, note: Pointer, consumer: int, member: int) -> None:
    task, (rows, column) = work.find_task(p.w, note[1]), rows_of(consumer, member)
    stop = lang.minimum(task.queries, task.rows - task.first)

    def store(vectors: Values, adds: bool) -> None:
        for i, vector in enumerate(vectors):
            for lane in range(4):
                row, query = rows[lane // 2], note[2] + column + 8 * i + lane % 2
                target = gradients.slope_at(p, task, query, task.first + row)

                def put(target: Pointer = target, slope: Vec = vector[lane]) -> None:
                    target[0] = slope * p.factor + target[0] if adds else slope * p.factor

                lang.when((row < stop) & (adds or query >= 0), put)

    lang.branch(p.fold < 0, lambda: store(slopes, False), lambda: store((sum(slopes[1:], slopes[0]),), True))


def _store(form: Form, p: Pass, index: int, sums: tuple[Values, ...], consumer: int, member: int) -> None:
    w, task = p.w, work.find_task(p.w, index)
    for half, row in enumerate(rows_of(consumer, member)[0]):
        for y, vectors, factor in zip((w.y, p.dv), sums, (w.scale * p.factor, p.factor), strict=False):
            pairs = [lang.shuffle(x, x, (2 * half, 2 * half + 1)) * factor for x in vectors]
            if form.swapped:
                pairs = [lang.where(task.first + row < task.rows, pair, 0.0) for pair in pairs]
            target = y.at(task.split, task.batch, task.team, task.first + row)
            store_row(form, target, pairs, lang.where(row < task.queries, y.shape[5], 0))


def _consumer(form: Form) -> Callable[[int, int, int, Ring, _Operands, Schedule], None]:
    keys, split = form.keys, form.value_pieces > 1

    @lang.unrolled
    def begin(ring: Ring) -> Rings:
        return rings_of(form, ring)

    @lang.unrolled
    def await_task(r: Rings) -> tuple[int, bool]:
        await_filled(r.queries)
        index, has_blocks = (lang.sub_group_shuffle(_task_note(form, r)[i], 0) for i in (0, 1))
        return index, has_blocks != 0

    @lang.unrolled
    def begin_task(p: Pass, index: int, consumer: int, member: int) -> tuple[_Row, tuple[Values, ...]]:
        w, rows, zero = p.w, rows_of(consumer, member)[0], lang.splat(hopper.fresh(0), 4)
        task = work.find_task(w, index)
        places = [p.notes.at(task.batch, task.team, 0, work.find_row(w, task, row)[0]) for row in rows]
        notes = (lang.join([at[n * p.notes.strides[2]] for at in places]) for n in range(_DRAW))
        draws = tuple(work.row_draw(w, task, row) for row in rows) if w.dropout else ()
        row = _Row(() if form.swapped else tuple(notes), draws, p.has_tops[0])
        return row, tuple((zero,) * (width // 8) for width in _widths(form))

    @lang.unrolled
    def step(
        r: Rings, sums: tuple[Values, ...], row: _Row, consumer: int, member: int, operands: _Operands
    ) -> tuple[Rings, tuple[Values, ...], bool]:
        (p, first_panel), w = operands, operands.p.w
        stage, note = await_filled(r.blocks), r.notes + r.blocks.stage * NOTE
        flags, own = (
            lang.sub_group_shuffle(note[0], 0),
            r.queries.memory + r.queries.stage * form.rings[1].size,
        )
        hopper.begin_wgmmas(())
        scores, products = (
            start_scores(form, own, consumer, stage, of_values) for of_values in (False, True)
        )
        column = rows_of(consumer, member)[1]

        def of_columns(n: int, i: int, dtype: str = "float32") -> Vec:
            source = lang.carve(stage, form.notes_start + 4 * (n * keys + 8 * i), dtype) + column
            return _by_column(load_typed(source, 2))

        def noted(n: int, i: int) -> Vec:
            return of_columns(n, i) if form.swapped else by_row(row.notes[n])

        def kept_by_query(i: int) -> Any:
            columns = of_columns(_DRAW, i, "int32")
            return lang.join([w.dropout.keeps(row.draws[n // 2], columns[n]) for n in range(4)])

        def lowered() -> Values:
            """A top is taken from a score that was rounded as it was."""
            scaled = shown if form.scales_first else [lang.fma(x, w.scale, 0.0) for x in shown]
            return tuple(x - noted(TOP, i) for i, x in enumerate(scaled))

        kept = w.dropout and (kept_by_query if form.swapped else kept_by_key(w, row.draws, note[2] + column))
        shown = visible(form, w, hopper.await_wgmmas(scores, pending=1), flags, note, consumer, member)
        unit = UNIT if form.scales_first else lang.where(row.has_tops != 0, UNIT, UNIT * w.scale)
        exponents = lang.branch(row.has_tops != 0, lowered, lambda: shown)
        weights = [hopper.exp2(lang.fma(x, unit, noted(OFFSET, i))) for i, x in enumerate(exponents)]
        found = [
            gradients.slope_of(weights[i], kept(i) if kept else None, x, noted(DELTA, i))
            for i, x in enumerate(hopper.await_wgmmas(products))
        ]
        shares, slopes = zip(*found, strict=True)
        if p.slopes:
            _store_slopes(p, slopes, note, consumer, member)

        lefts = [fragments_of(form, x) for x in (slopes, shares)[: len(sums)]]
        held = iter(hopper.begin_wgmmas(() if split else sum(sums, ()), sum(lefts, ())))
        starts = sums if split else [tuple(next(held) for _ in each) for each in sums]
        lefts, block = (
            [tuple(next(held) for _ in each) for each in lefts],
            stage + first_panel * keys * ROW_BYTES,
        )
        started = [start_sums(form, lefts[n], block, bool(n), each) for n, each in enumerate(starts)]
        ended = iter(hopper.await_wgmmas(sum(started, ())))
        sums = tuple(tuple(x + next(ended) if split else next(ended) for x in each) for each in sums)
        return r._replace(blocks=vacate(r.blocks, member)), sums, (flags & LAST) == 0

    @lang.unrolled
    def end_task(r: Rings, index: int, sums: Any, consumer: int, member: int, p: Pass) -> Rings:
        r = r._replace(queries=vacate(r.queries, member))
        _store(form, p, index, sums, consumer, member)
        return r

    @lang.device_func
    def consume(
        _group: int, consumer: int, member: int, ring: Ring, operands: _Operands, _s: Schedule
    ) -> None:
        rings = begin(ring)
        index, goes_on = await_task(rings)
        while index >= 0:
            row, sums = begin_task(operands.p, index, consumer, member)
            while goes_on:
                rings, sums, goes_on = step(rings, sums, row, consumer, member, operands)
            rings = end_task(rings, index, sums, consumer, member, operands.p)
            index, goes_on = await_task(rings)

    return consume


@functools.cache
def _kernel(form: Form) -> Kernel:
    take_role = share_roles(form.group, _producer(form), _consumer(form))

    @lang.kernel
    def hopper_attention_backward(item: NdItem, operands: _Operands, s: Schedule) -> None:
        take_role(item, operands, s)

    return hopper_attention_backward


def forms_for(problem: Attention, swapped: bool) -> list[Form]:
    """For each number of consumers, the best block that their registers and local memory allow."""
    plain = hopper_plan.plain_form(problem)._replace(stretch=128 if swapped else 256, swapped=swapped)
    if swapped and (mask := problem.collapsed_mask):
        plain = plain._replace(mask_lanes=int(mask.shape[2] > 1))

    def fits(form: Form) -> bool:
        held = form.keys + form.value_pieces * sum(_widths(form)) // 2 + _SPARE_REGISTERS
        return held <= form.group.registers[1] and form.rings[0].count >= (3 if form.keys > 64 else 2)

    own, others = (problem.k, problem.q) if swapped else (problem.q, problem.k)
    lengths = sorted((128, 112, 64, 32), key=lambda n: ceil_div(others.shape[2], n) * (n + _OVERHEAD))
    candidates = ([plain._replace(consumers=n, keys=keys) for keys in lengths] for n in (1, 2, 3))
    found = [form for forms in candidates for form in list(filter(fits, forms))[:1]]
    return [form for form in found if (form.consumers - 1) * WGMMA_ROWS < own.shape[2]] or found[:1]


def choose(problem: Attention, swapped: bool, units: int, may_split: bool) -> tuple[Form, Tiling]:
    form = min(forms_for(problem, swapped), key=lambda form: abs(form.consumers - 2))
    wanted = units * form.group.resident * may_split
    return form, gradients.tiling_of_pass(problem, swapped, form.group.rows, form.keys, wanted)


def refuse(problem: AttentionBackward, device: DeviceInfo) -> str | None:
    forward = problem.forward
    if refusal := hopper_plan.refuse(forward, device):
        return refusal
    if forward.q.shape[3] > 256 or not all(forms_for(forward, swapped) for swapped in (False, True)):
        return "its heads are too large for the registers or for local memory"
    return None


def plan_passes(problem: AttentionBackward, notes: Notes, plan: Plan) -> None:
    forward, plain = problem.forward, hopper_plan.plain_form(problem.forward)
    sides = [
        [
            hopper_plan.in_pieces(plan, x, pieces, plain.dtype, lengths).pick([None, 0, 1, 2, 3])
            for x, pieces in zip(pair, (plain.key_pieces, plain.value_pieces), strict=True)
        ]
        for pair, lengths in (((forward.q, problem.grad), None), ((forward.k, forward.v), forward.lengths))
    ]
    for swapped in gradients.passes_of(problem):
        form, tiling = choose(forward, swapped, plan.device.compute_units, not notes.slopes)
        own, others = sides[::-1] if swapped else sides
        q, paired = (hopper_plan.tensor_map(x, (1, 1, 1, tiling.queries)) for x in own)
        k, v = (hopper_plan.tensor_map(x, (1, 1, 1, form.keys)) for x in others)
        with gradients.planned_pass(plan, problem, notes, tiling, swapped, pairs=True) as p:
            form = form._replace(chunks=has_chunks(form, p.w.y, p.dv))
            for first in range(0, max(form.depth, form.columns * swapped), form.stretch):
                y, dv = (x and _from_column(x, first) for x in (p.w.y, p.dv))
                w = p.w._replace(q=q, k=k, v=v, y=y)
                part = p._replace(w=w, paired=paired, dv=dv, slopes=() if first else p.slopes)
                hopper_plan.launch(plan, _kernel(form), forward, form, w, _Operands(part, first // PANEL))


def _from_column(y: lang.Array, first: int) -> Any:
    return y.data.cut(5, min(first, y.shape[5]), y.shape[5]).array()
