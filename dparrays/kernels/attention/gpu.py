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
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Kernel, NdItem, Pointer, Vec
from ...layout import Shape
from ...planning.plan import DeviceInfo, Plan
from ...problems import Attention
from ..blocks.loops import Values, iterate
from . import work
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

    def attend(
        self, w: Work, task: Task, rank: int, memory: Pointer, left: int, state: Values, block: int
    ) -> Values:
        """The state is the sums, by 64 columns and then by row, and the running softmax of the rows."""
        band, place = lang.div_mod(rank, _BAND)
        key = work.first_key(task, block, _KEYS)
        zero = lang.splat(0.0, _LANES)
        rows = [band * self.band_rows + i for i in range(self.band_rows)]
        weights, staged = memory, memory + self.rows * _KEYS_PITCH
        keys, is_needed = staged + self.rows * _DEPTH_PITCH, rows[0] < work.count_rows(w, task)

        def entry(row: Pointer, x: Any, column: int, present: Any = True) -> Any:
            value = row[lang.minimum(column, x.shape[-1] - 1) * x.strides[-1]]
            return lang.where((column < x.shape[-1]) & present, value, 0.0)

        def of_key(x: Any, first: int, j: int, column: int) -> Any:
            row = x.at(task.batch, task.head, lang.maximum(key + j, 0))
            return entry(row, x, first + column, key + j >= 0)

        def product(a: Pointer, pitch: int, b: Callable[[int], Values], depth: int, totals: Values) -> Values:
            def add(totals: Values, k: int) -> Values:
                right, added = b(k * _LANES), list(totals)
                for at, row in enumerate(rows):
                    factors = lang.load(a + (row * pitch + k * _LANES), _LANES)
                    for i in range(_LANES):
                        added[at] = lang.fma(factors[i], right[i], added[at])
                return tuple(added)

            return iterate(0, lang.where(is_needed, depth // _LANES, 0), totals, add)

        def own_keys(k: int) -> Values:
            first = keys + (place * _DEPTH_PITCH + k)
            return lang.transpose(
                [lang.load(first + j * _BAND * _DEPTH_PITCH, _LANES) for j in range(_LANES)]
            )

        def own_values(k: int) -> Values:
            first = staged + (k * _COLUMNS + place * _LANES)
            return tuple(lang.load(first + i * _COLUMNS, _LANES) for i in range(_LANES))

        def add_features(scores: Values, chunk: int) -> Values:
            first = chunk * _DEPTH

            def of_query(row: int, column: int) -> Any:
                return entry(w.q.at(task.batch, task.team, *work.find_row(w, task, row)), w.q, first + column)

            lang.barrier()
            self.stage(rank, staged, _DEPTH_PITCH, (self.rows, _DEPTH), of_query)
            self.stage(rank, keys, _DEPTH_PITCH, (_KEYS, _DEPTH), functools.partial(of_key, w.k, first))
            lang.barrier()
            return product(staged, _DEPTH_PITCH, own_keys, _DEPTH, scores)

        def visible(row: int, scores: Vec) -> Vec:
            query, member = work.find_row(w, task, row)
            own = [key + place + j * _BAND for j in range(_LANES)]
            start, stop = work.seen_keys(w, task, query, query)

            def masked() -> Vec:
                source = work.mask_row(w, task, query, member)
                entries = (source + lang.maximum(j, 0) * w.mask.strides[4] for j in own)
                return work.biased(w, scores, lang.join([work.load_bias(at, 1) for at in entries]))

            shown = lang.branch(work.block_state(w, task, block) == MIXED, masked, lambda: scores)
            seen = [(j >= start) & (j < stop) for j in own]
            return lang.join([lang.where(seen[i], shown[i], -math.inf) for i in range(_LANES)])

        products = iterate(0, lang.blocks_in(w.q.shape[4], _DEPTH), (zero,) * len(rows), add_features)
        scores = [visible(row, each * w.scale) for row, each in zip(rows, products, strict=True)]
        peaks = lang.join([lang.lane_reduce(each, lang.larger) for each in scores])
        softmax, factor = RunningSoftmax(*state[-2:]).raised(lang.sub_group_reduce(peaks, lang.larger, _BAND))
        found = [lang.fast_exp(each - softmax.level[i]) for i, each in enumerate(scores)]
        for row, each in zip(rows, found, strict=True):
            for j in range(_LANES):
                weights[row * _KEYS_PITCH + place + j * _BAND] = each[j]
        sums: list[Vec] = []
        for first in range(0, self.stretch * _COLUMNS, _COLUMNS):
            of_value = functools.partial(of_key, w.v, left + first)
            lang.barrier()
            self.stage(rank, staged, _COLUMNS, (_KEYS, _COLUMNS), of_value)
            lang.barrier()
            for i, part in enumerate(product(weights, _KEYS_PITCH, own_values, _KEYS, (zero,) * len(rows))):
                sums.append(lang.fma(state[len(sums)], factor[i], part))
        return *sums, *softmax.added(lang.join([lang.lane_sum(each) for each in found]))

    def finish(self, w: Work, task: Task, rank: int, left: int, state: Values) -> None:
        (band, place), (*sums, tops, totals) = lang.div_mod(rank, _BAND), state
        totals = lang.sub_group_reduce(totals, operator.add, _BAND)

        def store_row(i: int, row: int) -> None:
            softmax, target = RunningSoftmax(tops[i], totals[i]), work.result_row(w, task, row)
            for part, vector in enumerate(sums[i :: self.band_rows]):
                for lane in range(_LANES):
                    column = left + part * _COLUMNS + place * _LANES + lane
                    value = work.result(w, softmax, vector[lane])
                    store = functools.partial(lang.store, target + column * w.y.strides[5], value)
                    lang.when(column < w.v.shape[3], store)
            lang.when(place == 0, lambda: work.store_stats(w, task, row, softmax))

        for i in range(self.band_rows):
            row = band * self.band_rows + i
            lang.when(row < work.count_rows(w, task), functools.partial(store_row, i, row))


@functools.cache
def _kernel(tile: _Tile) -> Kernel:
    @lang.unrolled
    def run_task(index: int, rank: int, w: Work) -> None:
        task = work.find_task(w, index)
        memory = lang.local_memory(tile.local_bytes)
        width = tile.stretch * _COLUMNS

        def run_stretch(stretch: int) -> None:
            def visit(state: Values, block: int) -> Values:
                attend = functools.partial(tile.attend, w, task, rank, memory, stretch * width, state, block)
                return lang.branch(work.block_state(w, task, block) != HIDDEN, attend, lambda: state)

            sums = (lang.splat(0.0, _LANES),) * (tile.stretch * tile.band_rows)
            state = iterate(
                *work.seen_blocks(w, task, _KEYS), sums + RunningSoftmax.empty(tile.band_rows), visit
            )
            tile.finish(w, task, rank, stretch * width, state)

        lang.repeat(0, lang.blocks_in(w.v.shape[3], width), run_stretch)

    @lang.kernel
    def attention_tiles(item: NdItem, w: Work) -> None:
        run_task(item.get_group().get_group_id(0), item.get_local_id(0), w)

    return attention_tiles


def refuse(problem: Attention, device: DeviceInfo) -> str | None:
    needed = _Tile(256, 1, 1, 8 if problem.q.dtype == "float64" else 4).local_bytes  # the largest group
    return f"it needs {needed:,} bytes of local memory" if needed > device.local_bytes else None


def plan_attention(problem: Attention, plan: Plan) -> None:
    tile = _Tile(plan.group_size, _LANES, 1 + (problem.v.shape[3] > _COLUMNS), plan.real_bytes)
    has_few_rows = problem.q.shape[2] * problem.sharing <= tile.rows // _LANES
    if has_few_rows or tile.local_bytes > plan.device.local_bytes:
        tile = tile._replace(band_rows=1)
    slots = _GROUPS_FOR_A_UNIT * plan.device.compute_units
    tiling = work.tiling_for(problem, tile.rows, _KEYS).split(problem, slots, fewest_blocks=2)
    with work.planned_work(plan, problem, tiling, on_gpu=True) as w:
        plan.launch_groups(_kernel(tile), w.tasks, sizes=w, resident=_GROUPS_FOR_A_UNIT)
