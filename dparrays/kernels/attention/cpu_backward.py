"""Attention's gradients on a CPU, in one pass over the forward kernel's panels.

    for each team, and each of its tiles:
        pack q and grad, both transposed and as they are
        for each block of keys that it sees, and each panel:
            scores[key][row] = keys @ q           products[key][row] = values @ grad
            turn those into weights and slopes
            dq[column][row] += keys.T @ slopes
            dk[key][column] += slopes @ q         dv[key][column] += weights @ grad
        store dq, transposed back
    store dk and dv

A score takes 2 (3 size + 2 value size) operations in the five products. If there are too few teams for the
cores, their tiles are dealt out to several tasks, whose dk and dv are partial.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Kernel, Pointer
from ...planning.plan import Plan, ceil_div
from ...problems import AttentionBackward
from ..blocks.loops import over_vectors, store_zeros
from ..blocks.work import Address, claiming, moved
from . import gradients, work
from .cpu import VECTORS, Panels, Scratch, copy_rows, launch_with_scratch, rows_of_a_tile, store_row
from .gradients import DELTA, OFFSET, TOP, Notes
from .work import Task, Work

_KEYS = 64  # of a block: a panel's scores and products then take 24 KiB of the L1 cache
_PAIR = 2  # vectors across a tile of dk or dv
_TASKS_FOR_A_CORE = 3


class _More(NamedTuple):
    """A worker's further scratch. In the forward kernel's, the sums are dq and the totals are the offsets."""

    grads: Address  # like the queries
    deltas: Address
    products: Address  # like the scores
    plain_queries: Address  # row after row, like the next three
    plain_grads: Address
    dk: Address
    dv: Address


class _Operands(NamedTuple):
    grad: Array  # like q
    dk: Array  # (part, batch, team, key, size), like the next
    dv: Array
    notes: Array
    slopes: Any  # or empty
    fold: int
    factor: float


class _Steps(NamedTuple):
    panels: Panels
    w: Work
    task: Task
    s: Scratch
    more: _More
    g: _Operands

    def head_and_query(self, row: int) -> tuple[int, int]:
        query, member = work.find_row(self.w, self.task, row)
        return self.task.team * self.w.members.value + member, query

    def begin(self, vector: int) -> None:
        panels, w, task, s, more, g = self
        (panel, within), lanes, first = lang.div_mod(vector, VECTORS), panels.lanes, vector * panels.lanes
        grads = more.grads + (panel * panels.width * panels.longest + within * lanes)

        def keep_rows(target: Pointer, size: int) -> None:
            """Those that have just been turned."""
            rows = target + first * panels.pitch
            copy_rows(
                lambda r: rows + r * panels.pitch,
                lambda r: s.rows + r * panels.row_pitch,
                (0, lanes),
                1,
                size,
                lanes,
            )

        def note(row: int) -> None:
            head, query = self.head_and_query(row)
            for target, kind in ((s.tops, TOP), (s.totals, OFFSET), (more.deltas, DELTA)):
                target[row] = g.notes.at(task.batch, head, kind, query)[0]

        def put(i: int, column: lang.Vec) -> None:
            lang.store(grads + i * panels.width, column)

        panels.begin(w, task, s, vector)
        keep_rows(more.plain_queries, w.q.shape[4])
        corner, size = g.grad.at(task.batch, task.team), g.grad.shape[4]
        panels.turn_in(s, lambda r: work.find_row(w, task, first + r), g.grad, corner, size, put)
        keep_rows(more.plain_grads, size)
        lang.repeat(first, first + lanes, note)

    def add_by_key(self, sums: Pointer, weights: Pointer, rows: Pointer, sizes: tuple[int, int, int]) -> None:
        """The sizes are the keys, the rows and the columns."""
        panels, lanes, pitch = self.panels, self.panels.lanes, self.panels.pitch

        def add_tile(left: int, tile: int) -> None:
            first, steps = tile * panels.height, (panels.width, 1, pitch)
            parts = panels.multiply(weights + first * panels.width, steps, rows + left, sizes[1], _PAIR)
            for (i, j), part in zip(
                itertools.product(range(panels.height), range(_PAIR)), parts, strict=True
            ):
                at = sums + ((first + i) * pitch + left + j * lanes)
                lang.store(at, lang.load(at, lanes) + part)

        def add_columns(strip: int) -> None:
            tiles = lang.blocks_in(sizes[0], panels.height)
            lang.repeat(0, tiles, functools.partial(add_tile, strip * _PAIR * lanes))

        lang.repeat(0, lang.blocks_in(sizes[2], _PAIR * lanes), add_columns)

    def add_slopes(self, first: int, start: int, count: int, vector: int) -> None:
        panels, w, task, s, more, g = self
        lanes, first = panels.lanes, first + vector * panels.lanes

        def add_row(r: int) -> None:
            head, query = self.head_and_query(first + r)
            target, source = (
                g.slopes.at(task.batch, head, query & g.fold, start),
                s.rows + r * panels.row_pitch,
            )

            def add(at: int, left: int | None) -> None:
                lang.store(
                    target + at, lang.load(target + at, lanes, left) + lang.load(source + at, lanes), left
                )

            over_vectors(count, lanes, add)

        panels.turn_out(s, more.products + vector * lanes, count, lambda slopes: slopes * g.factor)
        lang.repeat(0, lang.minimum(work.count_rows(w, task) - first, lanes), add_row)

    def absorb(self, w: Work, s: Scratch, panel: int, start: int, count: int, vectors: int) -> None:
        panels, more, lanes, first = self.panels, self.more, self.panels.lanes, panel * self.panels.width

        def differentiate(vector: int) -> None:
            notes = s.tops, s.totals, more.deltas + first
            top, offset, delta = (lang.load(at + vector * lanes, lanes) for at in notes)

            def of_key(key: int) -> None:
                places = moved((s.scores, more.products), key * panels.width + vector * lanes)
                score, product = (lang.load(at, lanes) for at in places)
                kept = panels.kept(w, s, start + key, vector) if w.dropout else None
                found = gradients.slope_of(lang.fast_exp(score - top + offset), kept, product, delta)
                for at, value in zip(places, found, strict=True):
                    lang.store(at, value)

            lang.repeat(0, count, of_key)

        second = s._replace(keys=s.values, values=s.keys, scores=more.products)
        panels.score(
            second._replace(queries=more.grads + first * panels.longest), w.v.shape[3], count, vectors
        )
        lang.repeat(0, vectors, differentiate)
        panels.add_weighed(second, w.q.shape[4], count, vectors, rescales=False)

    def spread(self, panel: int, start: int, count: int) -> None:
        panels, w, task, s, more, g = self
        first = panel * panels.width
        rows = lang.minimum(work.count_rows(w, task) - first, panels.width)
        for sums, weights, plain, x in (
            (more.dk, more.products, more.plain_queries, w.k),
            (more.dv, s.scores, more.plain_grads, w.v),
        ):
            store_zeros(weights + count * panels.width, panels.height * panels.width, panels.lanes)
            self.add_by_key(
                sums + start * panels.pitch, weights, plain + first * panels.pitch, (count, rows, x.shape[3])
            )
        if g.slopes:
            lang.repeat(
                0, lang.blocks_in(rows, panels.lanes), functools.partial(self.add_slopes, first, start, count)
            )

    def finish(self, vector: int) -> None:
        panels, w, task, s, _, g = self
        (panel, within), lanes, size = lang.div_mod(vector, VECTORS), panels.lanes, w.q.shape[4]

        def store(r: int) -> None:
            target = work.result_row(w, task, vector * lanes + r)
            store_row(target, w.y.strides[5], s.rows + r * panels.row_pitch, size, lanes)

        sums = panels.of_panel(s, panel).sums + within * lanes
        panels.turn_out(s, sums, size, lambda dq: dq * (w.scale * g.factor))
        lang.repeat(0, lang.minimum(work.count_rows(w, task) - vector * lanes, lanes), store)


@functools.cache
def _kernel(panels: Panels) -> Kernel:
    lanes, pitch = panels.lanes, panels.pitch

    @lang.unrolled
    def run_task(
        index: int, worker: int, w: Work, scratch: Scratch, further: _More, step: int, g: _Operands
    ) -> None:
        s, more = moved(scratch, worker * step), moved(further, worker * step)
        tiles, parts = w.grid[1].value, g.dk.shape[0]
        team, part = lang.div_mod(index, parts)
        first = work.find_task(w, team * tiles)

        def run_tile(turn: int) -> None:
            task = work.find_task(w, team * tiles + part + turn * parts)
            steps, vectors = (
                _Steps(panels, w, task, s, more, g),
                lang.blocks_in(work.count_rows(w, task), lanes),
            )
            lang.repeat(0, vectors, steps.begin)
            attend = functools.partial(panels.attend, w, task, s, absorb=steps.absorb, spread=steps.spread)
            lang.repeat(*work.seen_blocks(w, task, _KEYS), attend)
            lang.repeat(0, vectors, steps.finish)

        def store(sums: Pointer, y: Array, factor: float, key: int) -> None:
            def scale(vector: int) -> None:
                value = lang.load(sums + (key * pitch + vector * lanes), lanes) * factor
                lang.store(s.rows + vector * lanes, lang.where(key < first.length, value, 0.0))

            lang.repeat(0, lang.blocks_in(y.shape[4], lanes), scale)
            store_row(y.at(part, first.batch, first.team, key), y.strides[4], s.rows, y.shape[4], lanes)

        for sums in (more.dk, more.dv):
            store_zeros(sums, (w.keys + panels.height) * pitch, lanes)
        lang.repeat(0, lang.blocks_in(tiles - part, parts), run_tile)
        for result in ((more.dk, g.dk, w.scale * g.factor), (more.dv, g.dv, g.factor)):
            lang.repeat(0, w.keys, functools.partial(store, *result))

    return claiming("attention_panels_backward", run_task)


def plan_passes(problem: AttentionBackward, notes: Notes, plan: Plan) -> None:
    forward, cores = problem.forward, plan.device.compute_units
    (batch, heads, queries, _), panels = forward.q.shape, Panels.of(forward, plan)._replace(keys=_KEYS)
    rows = rows_of_a_tile(forward, panels, cores)
    tiling = work.tiling_for(forward, rows, _KEYS)
    teams, tiles = heads // tiling.members, ceil_div(queries, tiling.queries)
    wanted = 1 if notes.fold > 0 or batch * teams % cores == 0 else _TASKS_FOR_A_CORE * cores
    parts = min(ceil_div(wanted, batch * teams), tiles, cores)
    sizes, summed = panels.scratch(rows), (forward.k.shape[2] + panels.height) * panels.pitch
    more = _More(sizes.queries, rows, sizes.scores, rows * panels.pitch, rows * panels.pitch, summed, summed)
    results = functools.partial(gradients.partial_results, plan, "cpu")
    with (
        results(problem.q_grad, forward.q, heads, 1) as dq,
        results(problem.k_grad, forward.k, teams, parts) as dk,
        results(problem.v_grad, forward.v, teams, parts) as dv,
    ):
        w = work.work_for(plan, forward, tiling, dq, notes.dropout, on_gpu=False)
        arrays = (x.array() for x in (work.by_team(problem.grad, tiling.members), dk, dv, notes.queries))
        operands = _Operands._make(
            (*arrays, notes.slopes.array() if notes.slopes else (), notes.fold, notes.factor)
        )
        launch_with_scratch(
            plan, _kernel(panels), w, sizes, more, count=batch * teams * parts, more=[operands]
        )
