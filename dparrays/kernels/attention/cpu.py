"""Attention on a CPU, transposed, so that each lane is a row and the softmax never crosses lanes.

    for each task:
        pack its rows of q, scaled and transposed, in panels of three vectors
        for each block of keys that it sees:
            copy the block's keys and values into dense reals, if any panel sees them
            for each panel, with the keys of the block that it sees:
                scores[key][row]   = keys[key][:] @ panel                 8 keys at a time; 4 with AVX2
                the running softmax turns the scores into weights
                sums[column][row]  = sums * factor + values[:][column] @ weights      likewise
        store sums / total, transposed back

A score takes 2 (size + value size) operations in the two products, and about 20 in the softmax. A task of up
to 288 rows reads its keys and values once, from the L2 cache unless it is the first of its team.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Kernel, Pointer, Vec
from ...language.typed import load_typed
from ...layout import Shape
from ...planning.plan import Plan, ceil_div, round_up
from ...problems import Attention
from ..blocks.loops import Values, iterate, over_vectors
from ..blocks.work import Address, claiming, moved
from . import work
from .softmax import RunningSoftmax
from .work import HIDDEN, MIXED, Task, Work

VECTORS = 3  # of a panel
_KEYS = 128  # of a block: a panel's scores then take 24 KiB of the L1 cache, or 12 with AVX2
_MOST_ROWS = 288  # whole panels of any width, whose queries and sums stay in the L2 cache
_WAKING_PRODUCTS = 500_000  # multiply-adds that a core does in the time that another takes to wake
_CLAIMS_FOR_A_CORE = 32  # many short tasks are claimed in runs
_TASKS_FOR_A_CORE = 4  # so that none is long idle at the end


class Scratch(NamedTuple):
    """A worker's own. The first five have a part for each panel."""

    queries: Address
    sums: Address
    tops: Address
    totals: Address
    draws: Address  # dropout's, as int32
    keys: Address
    values: Address
    scores: Address
    rows: Address  # a vector's worth of them, on their way into or out of the lanes
    limits: Address  # the start and stop of the keys that each row of a vector sees; later a panel's factors


Row = Callable[[int], Pointer]


def copy_rows(target: Row, source: Row, rows: tuple[int, int], step: int, count: int, lanes: int) -> None:
    """To reals, in whole vectors. Rows are short, so the inner loop runs down the columns."""

    def copy_column(width: int, at: int, left: int | None = None) -> None:
        skip = at if width > 1 else at * step
        lang.repeat(
            *rows, lambda r: lang.store(target(r) + at, work.load_bias(source(r) + skip, width, left))
        )

    lang.branch(
        step == 1,
        lambda: over_vectors(count, lanes, functools.partial(copy_column, lanes)),
        lambda: lang.repeat(0, count, functools.partial(copy_column, 1)),
    )


def store_row(target: Pointer, step: int, source: Pointer, count: int, lanes: int) -> None:
    def store(at: int, left: int | None) -> None:
        lang.store(target + at, lang.load(source + at, lanes), left)

    lang.branch(
        step == 1,
        lambda: over_vectors(count, lanes, store),
        lambda: lang.repeat(0, count, lambda at: lang.store(target + at * step, source[at])),
    )


def mask_state(w: Work, task: Task, first: int, last: int, start: int, stop: int, lanes: int) -> int:
    """What the mask does to these keys, for the queries from `first` to `last`."""
    if not w.mask:
        return work.CLEAR
    count = lang.where(w.mask.strides[4] == 0, lang.minimum(stop - start, 1), stop - start)
    whole, corner = count // lanes, work.mask_row(w, task, first, 0) + start * w.mask.strides[4]

    def note_row(summary: Values, row: Pointer) -> Values:
        def note(summary: Values, i: int, left: int | None = None) -> Values:
            present = left is None or lang.lanes_between(0, left, lanes)
            return work.noted(summary, work.load_bias(row + i * lanes, lanes, left), present)

        summary, left = iterate(0, whole, summary, note), count - whole * lanes
        return lang.branch(left > 0, lambda: note(summary, whole, left), lambda: summary)

    def note_member(summary: Values, member: int) -> Values:
        rows, queries = corner + member * w.mask.strides[3], lang.minimum(last + 1 - first, w.mask.shape[2])
        return iterate(0, queries, summary, lambda s, i: note_row(s, rows + i * w.mask.strides[2]))

    top, magnitude = iterate(0, w.mask.shape[3], work.nothing_noted(lanes), note_member)
    return work.state_of(w, lang.lane_max(top), lang.lane_sum(magnitude))


class Panels(NamedTuple):
    """What the kernel is compiled for, with its steps."""

    lanes: int
    height: int  # of a product's tile
    longest: int  # of a row of q or v, in multiples of 64, so that head sizes share kernels
    keys: int = _KEYS

    @classmethod
    def of(cls, problem: Attention, plan: Plan) -> Panels:
        height = 8 if plan.device.vector_bytes == 64 else 4  # for 24 of 32 registers, or 12 of 16
        longest = round_up(max(problem.q.shape[3], problem.v.shape[3]), 64)
        return cls(plan.lanes, min(height, plan.lanes), longest)

    def scratch(self, rows: int) -> Scratch:
        """Its sizes."""
        tall, staged = rows * self.longest, (self.keys + self.height) * self.pitch
        scores, turned = (self.keys + self.height) * self.width, self.lanes * self.row_pitch
        return Scratch(tall, tall, rows, rows, rows, staged, staged, scores, turned, self.width)

    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def pitch(self) -> int:
        """Of staged keys and values: an odd number of vectors, which spreads them over the cache's sets."""
        return self.longest + self.lanes

    @property
    def row_pitch(self) -> int:
        return max(self.longest, self.keys) + self.lanes

    def of_panel(self, s: Scratch, panel: int) -> Scratch:
        first = panel * self.width
        queries, sums = moved((s.queries, s.sums), first * self.longest)
        return Scratch._make((queries, sums, *moved(s[2:5], first), *s[5:]))

    def turn_in(self, s: Scratch, rows: Any, x: Array, corner: Pointer, count: int, use: Any) -> None:
        """`use(i, vector)` gets element i of a vector's worth of `rows` of q or the mask."""
        lanes, pitch, starts = self.lanes, self.row_pitch, lang.private_array(self.lanes, "int64")

        def turn(square: int) -> None:
            found = [lang.load(s.rows + (r * pitch + square * lanes), lanes) for r in range(lanes)]
            for i, vector in enumerate(lang.transpose(found)):
                use(square * lanes + i, vector)

        lang.repeat(0, lanes, lambda r: starts.__setitem__(r, lang.offset(rows(r), x.strides[2:4])))
        step = x.strides[4]
        copy_rows(lambda r: s.rows + r * pitch, lambda r: corner + starts[r], (0, lanes), step, count, lanes)
        lang.repeat(0, lang.blocks_in(count, lanes), turn)

    def turn_out(self, s: Scratch, source: Pointer, count: int, change: Callable[[Vec], Vec]) -> None:
        """So many vectors of a panel become the columns of `s.rows`."""
        lanes = self.lanes

        def turn(square: int) -> None:
            found = [lang.load(source + (square * lanes + i) * self.width, lanes) for i in range(lanes)]
            for r, row in enumerate(lang.transpose([*map(change, found)])):
                lang.store(s.rows + (r * self.row_pitch + square * lanes), row)

        lang.repeat(0, lang.blocks_in(count, lanes), turn)

    def kept(self, w: Work, s: Scratch, key: int, vector: int) -> Any:
        draws = load_typed(lang.carve(s.draws, 0, "int32") + vector * self.lanes, self.lanes)
        return w.dropout.keeps(draws, w.dropout.columns.data[key])

    def begin(self, w: Work, task: Task, s: Scratch, vector: int) -> None:
        panel, within = lang.div_mod(vector, VECTORS)
        own, lanes = self.of_panel(s, panel), self.lanes
        queries, sums, tops, totals = moved(own[:4], within * lanes)

        def put(i: int, q: Vec) -> None:
            lang.store(queries + i * self.width, q * w.scale)

        corner, first = w.q.at(task.batch, task.team), vector * lanes
        self.turn_in(s, lambda r: work.find_row(w, task, first + r), w.q, corner, w.q.shape[4], put)
        columns = lang.blocks_in(w.y.shape[5], lanes) * lanes
        lang.repeat(0, columns, lambda i: lang.store(sums + i * self.width, lang.splat(0.0, lanes)))
        for target, value in zip((tops, totals), RunningSoftmax.empty(lanes), strict=True):
            lang.store(target, value)
        if w.dropout:
            draws = lang.carve(own.draws, 0, "int32") + within * lanes
            lang.repeat(0, lanes, lambda r: draws.__setitem__(r, work.row_draw(w, task, first + r)))

    def finish(self, w: Work, task: Task, s: Scratch, vector: int) -> None:
        panel, within = lang.div_mod(vector, VECTORS)
        own, lanes, pitch, columns = self.of_panel(s, panel), self.lanes, self.row_pitch, w.v.shape[3]
        _, sums, tops, totals = moved(own[:4], within * lanes)
        softmax = RunningSoftmax(lang.load(tops, lanes), lang.load(totals, lanes))

        def store(r: int) -> None:
            target = work.result_row(w, task, vector * lanes + r)
            store_row(target, w.y.strides[5], s.rows + r * pitch, columns, lanes)
            work.store_stats(w, task, vector * lanes + r, RunningSoftmax(tops[r], totals[r]))

        self.turn_out(s, sums, columns, functools.partial(work.result, w, softmax))
        lang.repeat(0, lang.minimum(work.count_rows(w, task) - vector * lanes, lanes), store)

    def multiply(self, a: Pointer, steps: Shape, b: Pointer, depth: int, vectors: int) -> Values:
        """A tile, row after row. `steps` are those of `a` by row and by depth, and that of `b`."""

        def add(tile: Values, k: int) -> Values:
            row = [lang.load(b + (k * steps[2] + j * self.lanes), self.lanes) for j in range(vectors)]
            factors = ((a + k * steps[1])[i * steps[0]] for i in range(self.height))
            terms = ((factor, vector) for factor in factors for vector in row)
            return tuple(lang.fma(*term, total) for term, total in zip(terms, tile, strict=True))

        return iterate(0, depth, (lang.splat(0.0, self.lanes),) * (self.height * vectors), add)

    def places(self, rows: Pointer, first: int, height: int, vectors: int) -> list[Pointer]:
        start = rows + first * self.width
        return [start + (i * self.width + j * self.lanes) for i in range(height) for j in range(vectors)]

    def score(self, s: Scratch, size: int, count: int, vectors: int) -> None:
        def score_tile(tile: int) -> None:
            first, steps = tile * self.height, (self.pitch, 1, self.width)
            scores = self.multiply(s.keys + first * self.pitch, steps, s.queries, size, vectors)
            for target, value in zip(self.places(s.scores, first, self.height, vectors), scores, strict=True):
                lang.store(target, value)

        lang.repeat(0, lang.blocks_in(count, self.height), score_tile)

    def add_weighed(self, s: Scratch, columns: int, count: int, vectors: int, rescales: bool) -> None:
        def add_tile(tile: int) -> None:
            first, lanes = tile * self.height, self.lanes
            parts = self.multiply(s.values + first, (1, self.pitch, self.width), s.scores, count, vectors)
            for i, at in enumerate(self.places(s.sums, first, self.height, vectors)):
                factor = lang.load(s.limits + i % vectors * lanes, lanes) if rescales else 1.0
                lang.store(at, lang.fma(lang.load(at, lanes), factor, parts[i]))

        lang.repeat(0, lang.blocks_in(columns, self.height), add_tile)

    def absorb(self, w: Work, s: Scratch, _panel: int, start: int, count: int, vectors: int) -> None:
        lanes = self.lanes

        def raise_peaks(peaks: Values, key: int) -> Values:
            pairs = zip(peaks, self.places(s.scores, key, 1, vectors), strict=True)
            return tuple(lang.maximum(peak, lang.load(at, lanes)) for peak, at in pairs)

        def weigh(totals: Values, key: int) -> Values:
            places = self.places(s.scores, key, 1, vectors)
            weights = [each.weight(lang.load(at, lanes)) for each, at in zip(softmaxes, places, strict=True)]
            for j, (at, weight) in enumerate(zip(places, weights, strict=True)):
                lang.store(
                    at, lang.where(self.kept(w, s, start + key, j), weight, 0.0) if w.dropout else weight
                )
            return tuple(total + weight for total, weight in zip(totals, weights, strict=True))

        softmaxes, stats = [], [moved((s.tops, s.totals), j * lanes) for j in range(vectors)]
        for j, peak in enumerate(iterate(0, count, (lang.splat(-math.inf, lanes),) * vectors, raise_peaks)):
            softmax, factor = RunningSoftmax(*(lang.load(at, lanes) for at in stats[j])).raised(peak)
            softmaxes.append(softmax)
            lang.store(s.limits + j * lanes, factor)  # AVX2 has no register to spare for it
        for j, weights in enumerate(iterate(0, count, (lang.splat(0.0, lanes),) * vectors, weigh)):
            for at, value in zip(stats[j], softmaxes[j].added(weights), strict=True):
                lang.store(at, value)
        self.add_weighed(s, w.v.shape[3], count, vectors, rescales=True)

    def add_mask(self, w: Work, task: Task, s: Scratch, row: int, start: int, count: int) -> None:
        """To the vector of scores that begins with this row."""
        scores, step = s.scores + row % self.width, w.mask.strides[4]

        def add(key: int, bias: Vec) -> None:
            at = scores + key * self.width
            lang.store(at, work.biased(w, lang.load(at, self.lanes), bias))

        corner = work.mask_row(w, task, 0, 0) + start * step
        self.turn_in(s, lambda r: work.find_row(w, task, row + r), w.mask, corner, count, add)

    def hide_edges(self, w: Work, task: Task, s: Scratch, row: int, start: int, count: int) -> None:
        """Likewise."""
        scores, lanes = s.scores + row % self.width, self.lanes

        def find_limits(r: int) -> None:
            query = work.find_row(w, task, row + r)[0]
            for n, limit in enumerate(work.seen_keys(w, task, query, query)):
                s.limits[n * lanes + r] = lang.clamp(limit - start, 0, count)

        def hide(place: Values, key: int) -> Values:
            at, seen = scores + key * self.width, (place[0] >= low) & (place[0] < high)
            lang.store(at, lang.where(seen, lang.load(at, lanes), -math.inf))
            return (place[0] + 1.0,)

        lang.repeat(0, lanes, find_limits)
        low, high = lang.load(s.limits, lanes), lang.load(s.limits + lanes, lanes)
        iterate(0, count, (lang.splat(0.0, lanes),), hide)

    def attend(self, w: Work, task: Task, s: Scratch, block: int, absorb: Any, spread: Any = None) -> None:
        """`absorb` takes a panel's scores, and is compiled for each of its widths. `spread` follows it."""
        lanes, rows, origin = self.lanes, work.count_rows(w, task), work.first_key(task, block, self.keys)
        staged = lang.private_array(1, "int32")
        staged[0] = 0

        def within_block(first: int, last: int) -> tuple[int, int]:
            start, stop = work.seen_keys(w, task, first, last)
            return lang.maximum(start, origin), lang.minimum(stop, origin + self.keys)

        def stage_one(target: Pointer, x: Any) -> None:
            keys = within_block(task.first, task.first + task.queries - 1)
            source, corner = functools.partial(x.at, task.batch, task.head), target + origin * -self.pitch
            copy_rows(lambda key: corner + key * self.pitch, source, keys, x.strides[3], x.shape[3], lanes)

        def stage() -> None:
            stage_one(s.keys, w.k)
            stage_one(s.values, w.v)
            staged[0] = 1

        def visit(panel: int) -> None:
            row = panel * self.width
            first, last = (work.find_row(w, task, r)[0] for r in (row, row + self.width - 1))
            start, stop = within_block(first, last)
            vectors = lang.minimum(lang.blocks_in(rows - row, lanes), VECTORS)

            def at_its_width(step: Callable[..., None], *arguments: Any, most: int = VECTORS) -> None:
                narrower = functools.partial(at_its_width, step, *arguments, most=most - 1)
                lang.branch(
                    most == 1 or vectors == most, lambda: step(*arguments, stop - start, most), narrower
                )

            def each_vector(wanted: Any, step: Callable[..., None]) -> None:
                count = lang.where(wanted, vectors, 0)
                lang.repeat(0, count, lambda j: step(w, task, s, row + j * lanes, start, stop - start))

            def run(state: int) -> None:
                lang.when(staged[0] == 0, stage)
                keys, values = moved((s.keys, s.values), (start - origin) * self.pitch)
                own = self.of_panel(s, panel)._replace(keys=keys, values=values)
                at_its_width(self.score, own, w.q.shape[4])
                if w.mask:
                    each_vector(state == MIXED, self.add_mask)
                each_vector(work.has_edge(w, task, first, last, start, stop), self.hide_edges)
                at_its_width(absorb, w, own, panel, start)
                if spread:
                    spread(panel, start, stop - start)

            def survey() -> None:
                state = mask_state(w, task, first, last, start, stop, lanes)
                lang.when(state != HIDDEN, lambda: run(state))

            lang.when(start < stop, survey)

        lang.repeat(0, lang.blocks_in(rows, self.width), visit)


@functools.cache
def _kernel(panels: Panels) -> Kernel:
    @lang.unrolled
    def run_task(index: int, worker: int, w: Work, scratch: Scratch, pitch: int) -> None:
        task, s = work.find_task(w, index), moved(scratch, worker * pitch)
        vectors = lang.blocks_in(work.count_rows(w, task), panels.lanes)
        lang.repeat(0, vectors, lambda vector: panels.begin(w, task, s, vector))
        lang.repeat(
            *work.seen_blocks(w, task, _KEYS), lambda block: panels.attend(w, task, s, block, panels.absorb)
        )
        lang.repeat(0, vectors, lambda vector: panels.finish(w, task, s, vector))

    return claiming("attention_panels", run_task)


def launch_with_scratch(
    plan: Plan, kernel: Kernel, w: Work, *sizes: Any, count: int = 0, more: Any = ()
) -> None:
    """Each worker gets the fields of some named tuples of `sizes`, in whole cache lines."""
    products = (w.q.size + w.y.size // w.y.shape[0]) * w.keys
    workers = 1 if products < _WAKING_PRODUCTS else plan.device.compute_units
    tasks = plan.tasks(count or w.tasks, workers, _CLAIMS_FOR_A_CORE * workers)
    limits = [0, *itertools.accumulate(round_up(n, 16) for each in sizes for n in each)]
    memory = plan.scratch((tasks.workers, limits[-1]))
    parts = (memory.cut(1, *pair) for pair in itertools.pairwise(limits))
    scratch = (each._make(itertools.islice(parts, len(each))) for each in sizes)
    plan.launch_workers(kernel, tasks, tasks, sizes=(w, *scratch, limits[-1], *more))


def rows_of_a_tile(problem: Attention, panels: Panels, cores: int) -> int:
    batch, heads, queries, _ = problem.q.shape
    wanted, of_a_head = _TASKS_FOR_A_CORE * cores if cores > 1 else 1, queries * problem.sharing
    tiles = max(ceil_div(of_a_head, _MOST_ROWS), ceil_div(wanted * problem.sharing, batch * heads))
    return round_up(ceil_div(of_a_head, tiles), panels.width)


def plan_attention(problem: Attention, plan: Plan) -> None:
    panels, cores = Panels.of(problem, plan), plan.device.compute_units
    rows = rows_of_a_tile(problem, panels, cores)
    tiling = work.tiling_for(problem, rows, _KEYS).split(problem, cores, fewest_blocks=2)
    with work.planned_work(plan, problem, tiling, on_gpu=False) as w:
        launch_with_scratch(plan, _kernel(panels), w, panels.scratch(rows))
