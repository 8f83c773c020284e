"""A few rows against many keys on a CPU, as in decoding. The lanes hold a head's features.

    for each task, and each block of keys that it sees:
        for each row, with the keys of the block that it sees:
            products[key] = q * keys[key], a vector that transposing then adds up
            the running softmax turns the scores into weights
            sums = sums * factor + the sum of weights[key] * values[key]

Keys and values are read where they lie, once for a team, and memory sets the speed. Each pass asks the cache
for what the next will read.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from ... import language as lang
from ...language import Kernel, Pointer, Vec
from ...language._hardware import prefetch
from ...planning.plan import DeviceInfo, Plan
from ...problems import Attention
from ..blocks.loops import Values, iterate
from ..blocks.work import Address, claiming, moved
from . import work
from .cpu import copy_rows, launch_with_scratch, mask_state, store_row
from .softmax import RunningSoftmax
from .work import HIDDEN, Task, Work

_KEYS = 64  # of a block, which then stays in the L1 cache for the other rows
_MOST_ROWS = 8
_LONGEST = 256  # of a row, whose vectors are unrolled
_LINE_BYTES = 64


class _Scratch(NamedTuple):
    """A worker's own. The first three have a part for each row."""

    queries: Address
    sums: Address
    stats: Address  # a vector of the top, and one of parts of the total
    products: Address
    scores: Address
    biases: Address


class _Rows(NamedTuple):
    """What the kernel is compiled for, with its steps."""

    lanes: int
    size: int
    columns: int

    def load(self, source: Pointer, size: int) -> list[Vec]:
        return [lang.load(source + at, self.lanes, size - at) for at in range(0, size, self.lanes)]

    def store(self, target: Pointer, vectors: Values) -> None:
        for i, vector in enumerate(vectors):
            lang.store(target + i * self.lanes, vector)

    def of_row(self, s: _Scratch, row: int) -> _Scratch:
        queries, sums, stats = moved(s[:3], row * _LONGEST)
        return s._replace(queries=queries, sums=sums, stats=stats)

    def begin(self, w: Work, task: Task, s: _Scratch, row: int) -> None:
        source = w.q.at(task.batch, task.team, *work.find_row(w, task, row))
        copy_rows(lambda _: s.queries, lambda _: source, (0, 1), w.q.strides[4], w.q.shape[4], self.lanes)
        self.store(s.sums, (lang.splat(0.0, self.lanes),) * lang.blocks_in(self.columns, self.lanes))
        self.store(s.stats, RunningSoftmax.empty(self.lanes))

    def finish(self, w: Work, task: Task, s: _Scratch, row: int) -> None:
        softmax = RunningSoftmax(s.stats[0], lang.lane_sum(lang.load(s.stats + self.lanes, self.lanes)))
        self.store(s.sums, tuple(work.result(w, softmax, sums) for sums in self.load(s.sums, self.columns)))
        store_row(work.result_row(w, task, row), w.y.strides[5], s.sums, w.v.shape[3], self.lanes)
        work.store_stats(w, task, row, softmax)

    def attend(self, w: Work, task: Task, s: _Scratch, row: int, start: int, stop: int) -> None:
        lanes, count, zero = self.lanes, stop - start, lang.splat(0.0, self.lanes)
        q, vectors = self.load(s.queries, self.size), lang.blocks_in(count, lanes)

        def fetch(x: lang.Array, key: int, size: int) -> None:
            for at in range(0, size, _LINE_BYTES // x.dtype.itemsize):
                prefetch(x.at(task.batch, task.head, key) + at)

        def multiply(i: int) -> None:
            lang.when(row == 0, lambda: fetch(w.v, start + i, self.columns))
            terms = zip(q, self.load(w.k.at(task.batch, task.head, start + i), self.size), strict=True)
            lang.store(
                s.products + i * lanes,
                functools.reduce(lambda t, pair: lang.fma(pair[0], pair[1], t), terms, zero),
            )

        def score(peak: Values, vector: int) -> Values:
            first = vector * lanes
            parts = lang.transpose(self.load(s.products + first * lanes, lanes * lanes))
            scores = functools.reduce(operator.add, parts) * w.scale
            if w.mask:
                scores = work.biased(w, scores, lang.load(s.biases + first, lanes))
            scores = lang.where(lang.lanes_between(0, count - first, lanes), scores, -math.inf)
            lang.store(s.scores + first, scores)
            return (lang.maximum(peak[0], scores),)

        def weigh(total: Values, vector: int) -> Values:
            weights = softmax.weight(lang.load(s.scores + vector * lanes, lanes))
            lang.store(s.scores + vector * lanes, weights)
            return (total[0] + weights,)

        def add_value(parts: Values, i: int) -> Values:
            lang.when(row == work.count_rows(w, task) - 1, lambda: fetch(w.k, stop + i, self.size))
            values = self.load(w.v.at(task.batch, task.head, start + i), self.columns)
            return tuple(
                lang.fma(s.scores[i], value, part) for value, part in zip(values, parts, strict=True)
            )

        if w.mask:
            source, step = work.mask_row(w, task, *work.find_row(w, task, row)), w.mask.strides[4]
            copy_rows(lambda _: s.biases, lambda _: source + start * step, (0, 1), step, count, lanes)
        lang.repeat(0, count, multiply)
        (peak,) = iterate(0, vectors, (lang.splat(-math.inf, lanes),), score)
        softmax, factor = RunningSoftmax(*self.load(s.stats, 2 * lanes)).raised(lang.lane_max(peak))
        self.store(s.stats, softmax.added(*iterate(0, vectors, (zero,), weigh)))
        parts = iterate(0, count, (zero,) * lang.blocks_in(self.columns, lanes), add_value)
        pairs = zip(self.load(s.sums, self.columns), parts, strict=True)
        self.store(s.sums, tuple(lang.fma(sums, factor, part) for sums, part in pairs))


@functools.cache
def _kernel(rows: _Rows) -> Kernel:
    @lang.unrolled
    def run_task(index: int, worker: int, w: Work, scratch: _Scratch, pitch: int) -> None:
        task, s = work.find_task(w, index), moved(scratch, worker * pitch)
        count = work.count_rows(w, task)

        def visit(origin: int, row: int) -> None:
            query = work.find_row(w, task, row)[0]
            start, stop = (
                lang.clamp(n, origin, origin + _KEYS) for n in work.seen_keys(w, task, query, query)
            )
            seen = (start < stop) & (mask_state(w, task, query, query, start, stop, rows.lanes) != HIDDEN)
            lang.when(seen, lambda: rows.attend(w, task, rows.of_row(s, row), row, start, stop))

        def visit_block(block: int) -> None:
            lang.repeat(0, count, functools.partial(visit, work.first_key(task, block, _KEYS)))

        lang.repeat(0, count, lambda row: rows.begin(w, task, rows.of_row(s, row), row))
        lang.repeat(*work.seen_blocks(w, task, _KEYS), visit_block)
        lang.repeat(0, count, lambda row: rows.finish(w, task, rows.of_row(s, row), row))

    return claiming("attention_few", run_task)


def refuse(problem: Attention, device: DeviceInfo) -> str | None:
    if problem.q.shape[2] * problem.sharing > device.vector_bytes // 8:
        return "its rows would fill over half a vector"
    if problem.seed:
        return "it has no dropout"
    if any(x.shape[3] > _LONGEST or (x.strides[3] != 1 and x.shape[3] > 1) for x in (problem.k, problem.v)):
        return f"a key or a value is not a run of at most {_LONGEST} adjacent elements"
    return None


def plan_attention(problem: Attention, plan: Plan) -> None:
    tiling, cores = work.tiling_for(problem, _MOST_ROWS, _KEYS), plan.device.compute_units
    if tiling.tiles < 4 * cores:  # so few that they should come out even among the cores
        tiling = tiling.split(problem, math.lcm(tiling.tiles, cores), fewest_blocks=16)
    sizes = _Scratch._make([_MOST_ROWS * _LONGEST] * 3 + [_KEYS * plan.lanes, _KEYS, _KEYS])
    with work.planned_work(plan, problem, tiling, on_gpu=False) as w:
        launch_with_scratch(
            plan, _kernel(_Rows(plan.lanes, problem.k.shape[3], problem.v.shape[3])), w, sizes
        )
