"""Formulas that reduce along a row, in one pass over it for each level of reductions.

    for each row (a vector of rows at a time, if the lanes run across them), or piece of one:
        for each pass:
            for each run of the row:                      sums start afresh, so that they do not drift
                for each vector of the run:
                    evaluate what this level's reductions need, and include it
                    in the last pass, store the results that vary along the row
            combine the lanes, and on a GPU the items that share the row
        store the other results

A reduction's level is one more than the highest that it needs. So a softmax takes three passes: for the
maximum, for the sum, and to store. Only the reductions' states are kept, in registers. On a GPU, a row that
several sub-groups share also has a slot of local memory for each of them and each field of the state.

A later pass works out again what it needs. If a row stays in a cache, memory sees the operands once. A row
that is cut into pieces (`stages.py`) is read again for each level.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem, Pointer, Vec
from ....language.typed import cast, load_typed, store_typed
from ....planning.plan import Plan, Tasks, ceil_div
from ....scalars.formulas import ROW, levels_of, results_of
from ..loops import RUN, Values, iterate
from ..work import first_tasks, next_tasks, streaming_tasks
from .elements import Elements, Folds
from .nest import Arguments, Form, Fused, arguments_of, form_of, unbroadcast
from .pointwise import gpu_lanes

_ITEMS_PER_UNIT = 1024  # that keep a GPU's memory busy
_GPU_RUN, _FEWEST_RUNS = 16, 4  # vectors of each item; so few runs are over before a further launch
_FEWEST_TASKS = 256  # that keep any CPU busy. No choice depends on its cores, so neither does a result.
_PIECE, _MOST_RUNS = 1 << 14, 256  # elements that repay a task; sums of runs that may be added in a row
_STREAMS, _NEAR_BYTES = 16, 256  # rows that a CPU prefetches at once; a stride that it follows by itself
_SLOT_BYTES, _LEAST_SUB_GROUP = 8, 16  # the widest field of a state; items, as on SYCL devices


class Passes(NamedTuple):
    folds: tuple[tuple[int, ...], ...]  # the reductions of each pass. The last may have none.
    varying: tuple[int, ...]  # the results that the last pass stores
    others: tuple[int, ...]

    @classmethod
    def of(cls, form: Form) -> Passes:
        formula, levels = form.formula, levels_of(form.formula)
        results = dict(zip(results_of(formula), form.results, strict=True))
        varying = tuple(at for at, access in results.items() if ROW in access.axes)
        folds = [at for at, step in enumerate(formula) if step.name == "reduce" and step.detail.loop == ROW]
        count = max([levels[at] for at in folds] + [levels[at] + 1 for at in varying], default=0)
        each = tuple(tuple(at for at in folds if levels[at] == level + 1) for level in range(count))
        return cls(each, varying, tuple(at for at in results if at not in varying))


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[Divisor, ...]  # the pieces, and then the other axes, of which the last may count vectors
    columns: int  # the size of that last axis
    runs: tuple[Divisor, ...]  # the row's axes, of which the last counts runs
    length: int  # of that last axis
    run_length: int
    all_runs: int
    piece_runs: int
    width: Divisor  # items for a row


class _Share(NamedTuple):
    """A GPU item's part of a row."""

    rank: int
    width: Divisor
    member: int  # of the work-group
    slots: list[Pointer]  # in local memory, still unused: each field has its own, which spares a barrier


def _across_lanes(folds: Folds, state: Values) -> Values:
    while half := state[0].lanes // 2:
        halves = (tuple(lang.shuffle(v, v, range(at, at + half)) for v in state) for at in (0, half))
        state = folds.combine(*halves)
    return state


def _across_items(folds: Folds, state: Values, share: _Share) -> Values:
    """Shuffles combine a sub-group's states, and then the sub-groups'. All of a row's items get it."""
    size, rank, width = lang.sub_group_size(), lang.sub_group_rank(), share.width.value
    kinds, slots = [v.kind for v in state], [share.slots.pop() for _ in state]
    slots = [p if kind == "real" else lang.carve(p, 0, "int64") for p, kind in zip(slots, kinds, strict=True)]

    def typed(words: Sequence[Vec]) -> Values:
        return tuple(map(cast, words, kinds))

    def exchange(state: Values, distance: int) -> Values:
        words = tuple(cast(v, slot.dtype) for v, slot in zip(state, slots, strict=True))
        return folds.combine(state, typed(lang.sub_group_shuffle(words, rank ^ distance)))

    def butterfly(state: Values, width: int) -> Values:
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            grown = functools.partial(exchange, state, distance)
            if size > _LEAST_SUB_GROUP:
                state = lang.branch(distance < width, grown, functools.partial(tuple, state))
            else:  # not on NVIDIA: PoCL never ends with so many shuffles under conditions
                state = tuple(
                    lang.where(distance < width, *pair) for pair in zip(grown(), state, strict=True)
                )
        return state

    def publish() -> None:
        for slot, value in zip(slots, within, strict=True):
            store_typed(slot + share.member // size, value)

    def across_sub_groups() -> Values:
        lang.when(rank == 0, publish)
        lang.barrier()
        source = (share.member & -width) // size + (rank & (width // size - 1))
        return butterfly(typed([load_typed(slot + source, 1) for slot in slots]), width // size)

    within = butterfly(state, width)
    return lang.branch(width > size, across_sub_groups, lambda: within)


class _Row(NamedTuple):
    home: Elements  # at the row's start
    s: _Sizes
    runs: tuple[int, int]  # the start and stop of this task's
    along: bool  # whether the lanes run along the row
    depth: int  # vectors that are read before any is needed
    clamps: bool  # as a GPU does, whose vectors are all whole
    share: _Share | None

    def sweep(self, folds: Folds, stores: Sequence[int]) -> None:
        """One pass."""
        home, s, depth, share = self.home, self.s, self.depth, self.share
        lanes, needed = home.form.lanes, [*stores, *folds.operands]
        per_vector, empty = lanes if self.along else 1, folds.empty(lanes)
        home.evaluate(needed)

        def include_run(total: Values, run: int) -> Values:
            *outer, part = lang.unravel(run, s.runs)
            line = home.at((*outer, part * s.run_length), len(s.grid), loop=ROW)
            length = lang.minimum(s.length - part * s.run_length, s.run_length)
            vectors = lang.blocks_in(length, per_vector)
            if share:
                vectors = lang.div_mod(vectors - share.rank + s.width.value - 1, s.width)[0]

            def vector(k: int, count: int | None = None) -> Elements:
                skip = (share.rank + k * s.width.value if share else k) * per_vector
                axis = len(s.grid) + len(outer)
                return line.along_lanes(skip, count) if self.along else line.at((skip,), axis)

            def include(state: Values, block: Sequence[Elements], wanted: Sequence[Any]) -> Values:
                for elements in block:
                    elements.load(needed)
                entries = [folds.entry(elements) for elements in block]
                for elements in block:
                    elements.store(stores)
                entries = [
                    entry
                    if mask is True
                    else tuple(lang.where(mask, *pair) for pair in zip(entry, empty, strict=True))
                    for entry, mask in zip(entries, wanted, strict=True)
                ]
                return folds.combine(state, functools.reduce(folds.combine, entries))

            def include_whole(state: Values, block: int) -> Values:
                return include(state, [vector(block * depth + k) for k in range(depth)], [True] * depth)

            def include_clamped(state: Values, block: int) -> Values:
                """The last block is filled with repeats of the last vector, which count for nothing."""
                places = [block * depth + k for k in range(depth)]
                wanted = [True, *(k < vectors for k in places[1:])]
                return include(state, [vector(lang.minimum(k, vectors - 1)) for k in places], wanted)

            def include_ragged(state: Values, k: int) -> Values:
                count = length - k * lanes if per_vector > 1 else None
                return include(
                    state, [vector(k, count)], [count is None or lang.lanes_between(0, count, lanes)]
                )

            if self.clamps:
                state = iterate(0, lang.blocks_in(vectors, depth), empty, include_clamped)
            else:
                blocks = length // (per_vector * depth)
                state = iterate(0, blocks, empty, include_whole)
                state = (
                    iterate(blocks * depth, vectors, state, include_ragged)
                    if per_vector * depth > 1
                    else state
                )
            return folds.combine(total, state)

        state = iterate(*self.runs, empty, include_run)
        if state and self.along:
            state = _across_lanes(folds, state)
        folds.conclude(_across_items(folds, state, share) if state and share else state)


@functools.cache
def _kernel(family: str, form: Form, along: bool, depth: int, group_size: int) -> Kernel:
    passes, is_shared = Passes.of(form), family == "gpu" and along
    grid_lanes = 1 if along else form.lanes

    def run_row(
        home: Elements, s: _Sizes, piece: int, is_needed: Any = True, rank: int = 0, member: int = 0
    ) -> None:
        start = piece * s.piece_runs
        stop = lang.where(is_needed, lang.minimum(start + s.piece_runs, s.all_runs), start)
        folds, share = [Folds(home, steps) for steps in passes.folds], None
        if is_shared:
            fields, size = sum(len(f.empty(1)) for f in folds), group_size // _LEAST_SUB_GROUP * _SLOT_BYTES
            memory = lang.local_memory(fields * size)
            slots = [lang.carve(memory, field * size, memory.dtype) for field in range(fields)]
            share = _Share(rank, s.width, member, slots)
        row = _Row(home, s, (start, stop), along, depth, family == "gpu", share)
        for each in folds:
            row.sweep(each, passes.varying if each is folds[-1] else ())
        lang.when(is_needed & (rank == 0), lambda: home.store(passes.others))

    @lang.unrolled
    def run(a: Arguments, s: _Sizes, index: int, member: int = 0) -> None:
        """The items that only fill the last work-group pass its barriers, and touch nothing."""
        task, rank = lang.div_mod(index, s.width) if is_shared else (index, 0)
        *outer, last = lang.unravel(lang.minimum(task, s.tasks - 1), s.grid)
        run_row(Elements(form, a).at((*outer, last * grid_lanes)), s, outer[0], task < s.tasks, rank, member)

    @lang.unrolled
    def run_tasks(a: Arguments, s: _Sizes, first: int, stop: int) -> None:
        """Line by line of the grid, since a division would outlast a short row."""
        length = s.grid[-1].value

        def run_line(line: int) -> None:
            outer, before = lang.unravel(line, s.grid[:-1]), line * length
            start = Elements(form, a).at(outer)

            def run_one(last: int) -> None:
                count = s.columns - last * grid_lanes if grid_lanes > 1 else None
                run_row(start.at((last * grid_lanes,), len(outer), count), s, outer[0])

            lang.repeat(lang.maximum(first - before, 0), lang.minimum(stop - before, length), run_one)

        lang.repeat(first // length, lang.blocks_in(stop, length), run_line)

    def fused_rows(item: NdItem, a: Arguments, tasks: Tasks, s: _Sizes) -> None:
        first, stop = first_tasks(item, tasks)
        while first < stop:
            run_tasks(a, s, first, stop)
            first, stop = next_tasks(item, tasks, first)

    def shared_rows(item: NdItem, a: Arguments, s: _Sizes) -> None:
        run(a, s, item.get_global_id(0), item.get_local_id(0))

    def rows_in_turn(item: NdItem, a: Arguments, s: _Sizes) -> None:
        for task in range(item.get_global_id(0), s.tasks, item.get_global_range(0)):
            run(a, s, task)

    return lang.kernel(fused_rows if family == "cpu" else shared_rows if family == "gpu" else rows_in_turn)


class Tiling(NamedTuple):
    along: bool  # whether the lanes run along the row, and not across rows
    form: Form
    depth: int  # vectors that are read before any is needed
    width: int  # a GPU's items that share a row
    run_length: int  # elements
    runs: int  # in a row
    pieces: int  # of a row

    @classmethod
    def of(cls, plan: Plan, family: str, problem: Fused, along: bool) -> Tiling:
        shape, axis = problem.shape, (problem.row if along else problem.grid)[-1]
        lanes = plan.lanes if family == "cpu" else gpu_lanes(problem, axis) if family == "gpu" else 1
        length, per_vector = shape[problem.row[-1]], lanes if along else 1
        tasks = ceil_div(math.prod(shape[a] for a in problem.grid), lanes // per_vector)
        # The formula is unrolled `depth` times, so a longer one is less deep: 4 up to 8 steps, 2 up to 32.
        is_plain = family == "reference" or problem.loops.inner or problem.steps > 32
        depth, width = 1 if is_plain else 4 if problem.steps <= 8 else 2, 1
        if family == "gpu" and along:
            width = _width(plan, length // lanes, math.prod(shape[: problem.row[-1]]))
        # A strided run is a piece, for which each reduction stores a partial. More of them take longer runs.
        streams = _STREAMS * min(sum(step.name == "reduce" for step in problem.formula), 3)
        is_strided = family == "cpu" and not along and _strides_through_memory(problem)
        run_length = per_vector * (
            _GPU_RUN * width if family == "gpu" else streams if is_strided else RUN * depth
        )
        runs = math.prod(shape[a] for a in problem.row[:-1]) * ceil_div(length, run_length)
        if family == "gpu":
            wanted = plan.device.compute_units * _ITEMS_PER_UNIT // (tasks * width) * (runs > _FEWEST_RUNS)
        else:
            wanted = runs if is_strided else min(_FEWEST_TASKS // tasks, math.prod(shape) // tasks // _PIECE)
        # `wanted` pieces would keep the device busy. Just two do not repay a further launch.
        piece_runs = min(ceil_div(runs, wanted if wanted > 2 else 1), _MOST_RUNS)
        return cls(
            along, form_of(problem, axis, lanes), depth, width, run_length, runs, ceil_div(runs, piece_runs)
        )


def _width(plan: Plan, vectors: int, lines: int) -> int:
    """How many of a GPU's items share a line. The fewer, the less they have to combine.

    Each reads up to 8 vectors if the device is busy anyway, and otherwise 4, as far as a work-group allows.
    """
    is_busy = lines * vectors >= _GPU_RUN * plan.device.compute_units * _ITEMS_PER_UNIT
    return min(1 << (ceil_div(vectors, _GPU_RUN // (2 if is_busy else 4)) - 1).bit_length(), plan.group_size)


def _strides_through_memory(problem: Fused) -> bool:
    """Whether each step along a row of a large array skips many cache lines."""
    size, axis = math.prod(problem.shape), problem.row[-1]
    large = (x for x in problem.stored if 4 * unbroadcast(x).size > size > 4 * _PIECE)
    return any(abs(x.strides[axis]) * x.itemsize > _NEAR_BYTES for x in large)


def launch_rows(plan: Plan, family: str, problem: Fused, tiling: Tiling) -> None:
    """The first axis of the grid counts the pieces."""
    along, shape = tiling.along, problem.shape
    form = form_of(problem, (problem.row if along else problem.grid)[-1], tiling.form.lanes)
    (*outer, columns), (*lines, length) = ([shape[a] for a in axes] for axes in (problem.grid, problem.row))
    grid = *outer, ceil_div(columns, 1 if along else form.lanes)
    divisors = [
        tuple(map(lang.divisor, each)) for each in (grid, (*lines, ceil_div(length, tiling.run_length)))
    ]
    tasks, piece_runs = math.prod(grid), ceil_div(tiling.runs, tiling.pieces)
    row = length, tiling.run_length, tiling.runs, piece_runs
    sizes = _Sizes(tasks, divisors[0], columns, divisors[1], *row, lang.divisor(tiling.width))
    kernel = _kernel(family, form, along, tiling.depth, plan.group_size * (family == "gpu"))
    arguments: Any = arguments_of(problem)
    if family == "cpu":
        claims = streaming_tasks(plan, tasks, problem.work // tiling.pieces)
        plan.launch_workers(kernel, claims, arguments, claims, sizes=sizes)
    elif family == "gpu":
        plan.launch_groups(kernel, ceil_div(tasks * tiling.width, plan.group_size), arguments, sizes=sizes)
    else:
        plan.launch_items(kernel, tasks, arguments, sizes=sizes)
