"""Attention on any GPU: a work-group for each task, with its operands staged in local memory.

    for each stretch of up to 128 columns of v:
        for each block of 64 keys that the task sees:
            for each 32 features:  stage them of q and k;  scores += q @ k.T
            the running softmax turns the scores into weights, which go to local memory
            for each 64 columns:   stage them of v;  sums = sums * factor + weights @ v
        store sums / total

A band of 16 items shares four rows, or one if there are few. Each item has four scores and four sums of each
row, so 8 loads of local memory feed 64 multiply-adds. A score takes 2 (size + value size) operations.
A task reads its queries again for each block, and its keys for each stretch.

The backward pass is two launches of the same steps, as `gradients.Pass` says.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer, Vec
from ...layout import Shape
from ...planning.plan import DeviceInfo, Plan
from ...problems import Attention, AttentionBackward
from ..blocks.loops import Values, iterate
from . import gradients, work
from .gradients import DELTA, OFFSET, TOP, Notes, Pass
from .softmax import RunningSoftmax
from .work import HIDDEN, MIXED, Task, Work

_BAND, _LANES = 16, 4
_KEYS = _COLUMNS = _BAND * _LANES
_DEPTH = 32
_DEPTH_PITCH, _KEYS_PITCH = _DEPTH + _LANES, _KEYS + _LANES  # so that adjacent rows lie in different banks
_GROUPS_FOR_A_UNIT = 2


class _Tile(NamedTuple):
    """What the kernel is compiled for, with its steps."""

    items: int
    band_rows: int
    stretch: int  # in units of 64 columns
    real_bytes: int

    @property
    def rows(self) -> int:
        return self.items // _BAND * self.band_rows

    @property
    def local_bytes(self) -> int:
        """The weights, and then either q and k, or v."""
        staged = max((self.rows + _KEYS) * _DEPTH_PITCH, _KEYS * _COLUMNS)
        return (self.rows * _KEYS_PITCH + staged) * self.real_bytes

    def rows_of(self, rank: int) -> list[int]:
        return [rank // _BAND * self.band_rows + i for i in range(self.band_rows)]

    def stage(
        self, rank: int, target: Pointer, pitch: int, shape: Shape, element: Callable[..., Vec]
    ) -> None:
        (top, column), step = lang.div_mod(rank, shape[1]), self.items // shape[1]

        def copy(turn: int) -> None:
            rows = [top + (turn * each + i) * step for i in range(each)]
            for row, value in zip(rows, [element(row, column) for row in rows], strict=True):
                target[row * pitch + column] = value

        each = min(shape[0] // step, 8)  # loads that are under way together
        lang.repeat(0, shape[0] // step // each, copy)


class _Block(NamedTuple):
    """One item's part in a block. Its lanes are keys, 16 apart."""

    tile: _Tile
    w: Work
    task: Task
    rank: int
    memory: Pointer
    number: int
    heads: tuple[int, int]  # of the task's rows, and of the block's

    @property
    def key(self) -> int:
        return work.first_key(self.task, self.number, _KEYS)

    @property
    def keys(self) -> list[int]:
        return [self.key + self.rank % _BAND + j * _BAND for j in range(_LANES)]

    @property
    def rows(self) -> list[int]:
        return self.tile.rows_of(self.rank)

    @property
    def staged(self) -> Pointer:
        return self.memory + self.tile.rows * _KEYS_PITCH

    def of_key(self, x: Array, first: int, j: int, column: int) -> Any:
        row = x.at(self.task.batch, self.heads[1], lang.maximum(self.key + j, 0))
        return _entry(row, x, first + column, self.key + j >= 0)

    def product(
        self, a: Pointer, pitch: int, b: Callable[[int], Values], depth: int, totals: Values
    ) -> Values:
        def add(totals: Values, k: int) -> Values:
            right, added = b(k * _LANES), list(totals)
            for at, row in enumerate(self.rows):
                factors = lang.load(a + (row * pitch + k * _LANES), _LANES)
                for i in range(_LANES):
                    added[at] = lang.fma(factors[i], right[i], added[at])
            return tuple(added)

        is_needed = self.rows[0] < work.count_rows(self.w, self.task)
        return iterate(0, lang.where(is_needed, depth // _LANES, 0), totals, add)

    def dots(self, own: Array, other: Array) -> Values:
        """Of the task's rows with the block's."""
        tile, task, rank, staged = self.tile, self.task, self.rank, self.staged
        keys = staged + tile.rows * _DEPTH_PITCH

        def own_keys(k: int) -> Values:
            first = keys + (rank % _BAND * _DEPTH_PITCH + k)
            return lang.transpose(
                [lang.load(first + j * _BAND * _DEPTH_PITCH, _LANES) for j in range(_LANES)]
            )

        def add_features(dots: Values, chunk: int) -> Values:
            first = chunk * _DEPTH

            def of_query(row: int, column: int) -> Any:
                source = own.at(task.batch, self.heads[0], *work.find_row(self.w, task, row))
                return _entry(source, own, first + column)

            lang.barrier()
            tile.stage(rank, staged, _DEPTH_PITCH, (tile.rows, _DEPTH), of_query)
            tile.stage(
                rank, keys, _DEPTH_PITCH, (_KEYS, _DEPTH), functools.partial(self.of_key, other, first)
            )
            lang.barrier()
            return self.product(staged, _DEPTH_PITCH, own_keys, _DEPTH, dots)

        return iterate(0, lang.blocks_in(own.shape[4], _DEPTH), _zeros(tile.band_rows), add_features)

    def scores(self) -> Values:
        w, task, keys = self.w, self.task, self.keys

        def visible(row: int, dots: Vec) -> Vec:
            (query, member), scores = work.find_row(w, task, row), dots * w.scale
            start, stop = work.seen_keys(w, task, query, query)

            def masked() -> Vec:
                source = work.mask_row(w, task, query, member)
                entries = (source + lang.maximum(j, 0) * w.mask.strides[4] for j in keys)
                return work.biased(w, scores, lang.join([work.load_bias(at, 1) for at in entries]))

            shown = lang.branch(work.block_state(w, task, self.number) == MIXED, masked, lambda: scores)
            seen = [(j >= start) & (j < stop) for j in keys]
            return lang.join([lang.where(seen[i], shown[i], -math.inf) for i in range(_LANES)])

        return tuple(map(visible, self.rows, self.dots(w.q, w.k)))

    def kept(self, row: int) -> Vec:
        dropout, draw = self.w.dropout, work.row_draw(self.w, self.task, row)
        columns = dropout.columns.at(self.task.batch, self.task.team)
        return lang.join([dropout.keeps(draw, columns[key]) for key in self.keys])

    def weighed(self, weights: Sequence[Vec], x: Array, left: int) -> Values:
        """The weights times a stretch of the block's rows: by 64 columns, and then by row."""
        place, sums = self.rank % _BAND, _zeros(0)

        def own_values(k: int) -> Values:
            first = self.staged + (k * _COLUMNS + place * _LANES)
            return tuple(lang.load(first + i * _COLUMNS, _LANES) for i in range(_LANES))

        for first in range(0, self.tile.stretch * _COLUMNS, _COLUMNS):
            lang.barrier()
            for (row, each), j in itertools.product(
                zip(self.rows, weights, strict=True), range(_LANES * (not first))
            ):
                self.memory[row * _KEYS_PITCH + place + j * _BAND] = each[j]
            of_value = functools.partial(self.of_key, x, left + first)
            self.tile.stage(self.rank, self.staged, _COLUMNS, (_KEYS, _COLUMNS), of_value)
            lang.barrier()
            sums += self.product(self.memory, _KEYS_PITCH, own_values, _KEYS, _zeros(len(weights)))
        return sums


def _zeros(count: int) -> Values:
    return (lang.splat(0.0, _LANES),) * count


def _entry(row: Pointer, x: Array, column: int, present: Any = True) -> Any:
    value = row[lang.minimum(column, x.shape[-1] - 1) * x.strides[-1]]
    return lang.where((column < x.shape[-1]) & present, value, 0.0)


def _store_row(w: Work, task: Task, y: Array, row: int, left: int, vectors: Iterable[Vec]) -> None:
    """`left` is the item's first column."""
    target = y.at(task.split, task.batch, task.team, *work.find_row(w, task, row))
    for (part, vector), lane in itertools.product(enumerate(vectors), range(_LANES)):
        column = left + part * _COLUMNS + lane
        lang.when(
            column < y.shape[5], functools.partial(lang.store, target + column * y.strides[5], vector[lane])
        )


def _attend(b: _Block, left: int, state: Values) -> Values:
    """The state is the sums, and the running softmax of the rows."""
    scores = b.scores()
    peaks = lang.join([lang.lane_reduce(each, lang.larger) for each in scores])
    softmax, factor = RunningSoftmax(*state[-2:]).raised(lang.sub_group_reduce(peaks, lang.larger, _BAND))
    weights = [lang.fast_exp(each - softmax.level[i]) for i, each in enumerate(scores)]
    softmax = softmax.added(lang.join([lang.lane_sum(each) for each in weights]))
    if b.w.dropout:
        weights = [lang.where(b.kept(row), each, 0.0) for row, each in zip(b.rows, weights, strict=True)]
    parts = b.weighed(weights, b.w.v, left)
    return *(lang.fma(state[i], factor[i % len(scores)], part) for i, part in enumerate(parts)), *softmax


def _differentiate(p: Pass, b: _Block, left: int, sums: Values) -> Values:
    w, task, keys, found = b.w, b.task, b.keys, []
    for row, scores, products in zip(b.rows, b.scores(), b.dots(p.paired, w.v), strict=True):
        query = work.find_row(w, task, row)[0]
        top, offset, delta = (
            lang.join([p.notes.at(task.batch, task.team, note, at)[0] for at in (keys if p.dv else [query])])
            for note in (TOP, OFFSET, DELTA)
        )
        weights = lang.fast_exp(scores - top + offset)
        found.append(gradients.slope_of(weights, b.kept(row) if w.dropout else None, products, delta))
        for j, key in enumerate(keys if p.slopes else ()):
            exists = (left == 0) & (row < task.queries) & (query < task.rows) & (key >= 0)
            target = gradients.slope_at(p, task, key, query)
            lang.when(exists, functools.partial(_add_to, target, found[-1][1][j] * p.factor))
    shares, slopes = zip(*found, strict=True)
    parts = b.weighed(slopes, w.k, left) + (b.weighed(shares, w.v, left) if p.dv else ())
    return tuple(map(operator.add, sums, parts))


def _add_to(target: Pointer, value: Vec) -> None:
    target[0] += value


def _over_blocks(
    tile: _Tile, w: Work, task: Task, rank: int, memory: Pointer, left: int, state: Values, step: Any
) -> Values:
    def visit(state: Values, number: int) -> Values:
        block = _Block(tile, w, task, rank, memory, number, gradients.heads_of(w, task))
        is_seen = work.block_state(w, task, number) != HIDDEN
        return lang.branch(is_seen, lambda: step(block, left, state), lambda: state)

    return iterate(*work.seen_blocks(w, task, _KEYS), state, visit)


@functools.cache
def _kernel(tile: _Tile) -> Kernel:
    @lang.unrolled
    def run_task(index: int, rank: int, w: Work) -> None:
        task, memory = work.find_task(w, index), lang.local_memory(tile.local_bytes)
        width, count, place = tile.stretch * _COLUMNS, tile.band_rows, rank % _BAND

        def run_stretch(stretch: int) -> None:
            state, left = _zeros(tile.stretch * count) + RunningSoftmax.empty(count), stretch * width
            *sums, tops, totals = _over_blocks(tile, w, task, rank, memory, left, state, _attend)
            lang.barrier()  # or PoCL's first shuffle is wrong in a task that sees no block
            totals = lang.sub_group_reduce(totals, operator.add, _BAND)

            def store(i: int, row: int) -> None:
                softmax = RunningSoftmax(tops[i], totals[i])
                results = (work.result(w, softmax, x) for x in sums[i::count])
                _store_row(w, task, w.y, row, left + place * _LANES, results)
                lang.when(place == 0, lambda: work.store_stats(w, task, row, softmax))

            for i, row in enumerate(tile.rows_of(rank)):
                lang.when(row < work.count_rows(w, task), functools.partial(store, i, row))

        lang.repeat(0, lang.blocks_in(w.v.shape[3], width), run_stretch)

    @lang.kernel
    def attention_tiles(item: NdItem, w: Work) -> None:
        run_task(item.get_group().get_group_id(0), item.get_local_id(0), w)

    return attention_tiles


@functools.cache
def _backward_kernel(tile: _Tile) -> Kernel:
    @lang.unrolled
    def run_task(index: int, rank: int, p: Pass) -> None:
        w, count, width = p.w, tile.band_rows, tile.stretch * _COLUMNS
        task, memory = work.find_task(w, index), lang.local_memory(tile.local_bytes)
        results = [(w.y, w.scale * p.factor), (p.dv, p.factor)][: 2 if p.dv else 1]

        def run_stretch(stretch: int) -> None:
            left, each, step = stretch * width, tile.stretch * count, functools.partial(_differentiate, p)
            sums = _over_blocks(tile, w, task, rank, memory, left, _zeros(each * len(results)), step)

            def store(i: int, row: int) -> None:
                for n, (y, factor) in enumerate(results):
                    own = sums[n * each + i : (n + 1) * each : count]
                    vectors = (lang.where(task.first + row < task.rows, x * factor, 0.0) for x in own)
                    _store_row(w, task, y, row, left + rank % _BAND * _LANES, vectors)

            for i, row in enumerate(tile.rows_of(rank)):
                lang.when(row < task.queries, functools.partial(store, i, row))

        lang.repeat(
            0, lang.blocks_in(lang.maximum(w.y.shape[5], results[-1][0].shape[5]), width), run_stretch
        )

    @lang.kernel
    def attention_tiles_backward(item: NdItem, p: Pass) -> None:
        run_task(item.get_group().get_group_id(0), item.get_local_id(0), p)

    return attention_tiles_backward


def refuse(problem: Attention, device: DeviceInfo) -> str | None:
    needed = _Tile(256, 1, 1, 8 if problem.q.dtype == "float64" else 4).local_bytes  # the largest group
    return f"it needs {needed:,} bytes of local memory" if needed > device.local_bytes else None


def _tile_for(plan: Plan, rows: int, columns: int) -> _Tile:
    tile = _Tile(plan.group_size, _LANES, 1 + (columns > _COLUMNS), plan.real_bytes)
    is_full = rows > tile.rows // _LANES and tile.local_bytes <= plan.device.local_bytes
    return tile if is_full else tile._replace(band_rows=1)


def plan_attention(problem: Attention, plan: Plan) -> None:
    tile = _tile_for(plan, problem.q.shape[2] * problem.sharing, problem.v.shape[3])
    slots = _GROUPS_FOR_A_UNIT * plan.device.compute_units
    tiling = work.tiling_for(problem, tile.rows, _KEYS).split(problem, slots, fewest_blocks=2)
    with work.planned_work(plan, problem, tiling, on_gpu=True) as w:
        plan.launch_groups(_kernel(tile), w.tasks, sizes=w, resident=_GROUPS_FOR_A_UNIT)


def plan_passes(problem: AttentionBackward, notes: Notes, plan: Plan) -> None:
    forward, slots = problem.forward, 0 if notes.slopes else _GROUPS_FOR_A_UNIT * plan.device.compute_units
    for swapped in gradients.passes_of(problem):
        own = (forward.k, forward.v) if swapped else (forward.q,)
        tile = _tile_for(plan, own[0].shape[2], max(x.shape[3] for x in own))
        tiling = gradients.tiling_of_pass(forward, swapped, tile.rows, _KEYS, slots)
        with gradients.planned_pass(plan, problem, notes, tiling, swapped) as p:
            plan.launch_groups(_backward_kernel(tile), p.w.tasks, sizes=p)
