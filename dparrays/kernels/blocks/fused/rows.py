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

A GPU's items hold a short row in registers. Otherwise a later pass reads it again and works out what it
needs, but for one costly step, which a CPU stashes. If a row stays in a cache, memory sees the operands once.
A row that is cut into pieces (`stages.py`) is read again for each level.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem, Pointer
from ....language._hardware import prefetch
from ....language.typed import cast
from ....planning.plan import Plan, Tasks, ceil_div
from ....scalars.formulas import ROW, is_costly
from ..loops import Values, iterate
from ..reduce import across_items, across_lanes, shared_bytes_for
from ..work import first_tasks, next_tasks, streaming_tasks
from .elements import Elements, Folds
from .nest import Arguments, Form, Fused, arguments_of, form_of
from .tiling import Tiling, passes_of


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
    stash: Any  # on a CPU, room for a row of each worker's
    stash_pitch: int


class _Kind(NamedTuple):
    """What a kernel is compiled for."""

    family: str
    form: Form
    along: bool  # whether the lanes run along the row
    depth: int  # vectors that are read before any is needed
    is_short: bool
    group_size: int


class _Row:
    """One task's passes. A GPU's item has a `rank` among those that share the row."""

    def __init__(self, kind: _Kind, home: Elements, s: _Sizes, piece: int, is_needed: Any, rank: int) -> None:
        self.kind, self.home, self.s, self.is_needed, self.rank = kind, home, s, is_needed, rank
        self.passes, self.is_shared = passes_of(kind.form), kind.family == "gpu"
        self.per_vector, start = kind.form.lanes if kind.along else 1, piece * s.piece_runs
        self.runs = start, lang.where(is_needed, lang.minimum(start + s.piece_runs, s.all_runs), start)
        self.held: list[tuple[Elements, Any]] = []

    def run(self, member: int) -> None:
        """Each pass has local memory of its own, which spares a barrier."""
        (_, form, along, _, _, group_size), home, passes = self.kind, self.home, self.passes
        folds = [Folds(home, steps) for steps in passes.folds]
        sizes = [shared_bytes_for(len(each.empty(1)), group_size) for each in folds]
        memory = lang.local_memory(sum(sizes)) if self.is_shared and along and any(sizes) else None
        for at, (each, unless) in enumerate(zip(folds, passes.unless, strict=True)):
            stores = passes.varying if each is folds[-1] else ()
            home.evaluate([*stores, *each.operands])
            sweep = functools.partial(self._sweep, at, each, stores)
            if unless is not None and along and not self.is_shared:
                spared = cast(home.value(unless, (0,) * len(form.short)), "bool")
                state = lang.branch(spared, functools.partial(each.empty, 1), sweep)
            else:
                state = sweep()
            if state and self.is_shared:
                own = memory and lang.carve(memory, sum(sizes[:at]), memory.dtype)
                state = across_items(each, state, member, self.s.width.value, own)
            each.conclude(state)
        lang.when(self.is_needed & (self.rank == 0), lambda: home.store(passes.others))

    def _sweep(self, level: int, folds: Folds, stores: Sequence[int]) -> Values:
        """One pass. A GPU's item combines each vector's lanes at once, which leaves fewer to mask."""
        (family, form, along, depth, is_short, _), home, s = self.kind, self.home, self.s
        lanes, per_vector, needed = form.lanes, self.per_vector, [*stores, *folds.operands]
        empty, passes = folds.empty(1 if self.is_shared and along else lanes), self.passes
        stashed, cell = passes.stashed if family == "cpu" else None, (0,) * len(form.short)
        fetches = family == "cpu" and along and level == passes.busiest < len(passes.folds) - 1
        held = is_short and self.is_shared
        if not self.is_shared and (not empty or passes.unless[level] is not None):
            depth = 1  # a CPU reads ahead by itself, if no sum makes it wait

        def include(state: Values, block: Sequence[tuple[Elements, Any]], stash: Any = None) -> Values:
            """Of vectors that each count, or not."""
            for k, (elements, _) in enumerate(block):
                if stashed is not None and level > passes.busiest:
                    elements.known[stashed] = {cell: lang.load(stash + k * lanes, lanes)}
                if fetches:
                    _fetch(elements.at((1,), len(s.grid) - 1))
                elements.load(needed)
            entries = [folds.entry(elements) for elements, _ in block]
            for k, (elements, exists) in enumerate(block):
                if stashed is not None and level == passes.busiest:
                    lang.store(stash + k * lanes, lang.splat(elements.value(stashed, cell), lanes))
                elements.evaluate(stores)
                lang.when(not held or exists & self.is_needed, functools.partial(elements.store, stores))
            if state and self.is_shared and along:
                entries = [
                    across_lanes(folds, tuple(cast(v, v.kind, lanes) for v in each)) for each in entries
                ]
            entries = [
                entry
                if exists is True
                else tuple(lang.where(exists, *pair) for pair in zip(entry, empty, strict=True))
                for entry, (_, exists) in zip(entries, block, strict=True)
            ]
            return folds.combine(state, functools.reduce(folds.combine, entries))

        def include_run(total: Values, run: int) -> Values:
            *outer, part = (0,) if is_short else lang.unravel(run, s.runs)
            line = home.at((*outer, part * s.run_length), len(s.grid), loop=ROW)
            length = s.length if is_short else lang.minimum(s.length - part * s.run_length, s.run_length)
            vectors = lang.blocks_in(length, per_vector)
            stash = s.stash + run * s.run_length * (lanes // per_vector)
            if self.is_shared:
                vectors = lang.div_mod(vectors - self.rank + s.width.value - 1, s.width)[0]

            def vector(k: int, count: int | None = None) -> Elements:
                skip = (self.rank + k * s.width.value if self.is_shared else k) * per_vector
                return line.along_lanes(skip, count) if along else line.at((skip,), len(s.grid) + len(outer))

            def clamped(block: int) -> list[tuple[Elements, Any]]:
                """The last block is filled with repeats of the last vector, which count for nothing."""
                places = [block * depth + k for k in range(depth)]
                return [(vector(lang.minimum(k, vectors - 1)), k is places[0] or k < vectors) for k in places]

            def include_whole(count: int, state: Values, block: int) -> Values:
                first = block * count
                return include(
                    state, [(vector(first + k), True) for k in range(count)], stash + first * lanes
                )

            def include_rest(state: Values) -> Values:
                last = vector(whole, left), lang.lanes_between(0, left, lanes)
                return include(state, [last], stash + whole * lanes)

            if held:
                self.held = self.held or clamped(0)
                for elements, _ in self.held:
                    elements.known |= home.known
                return include(total, self.held)
            if self.is_shared:
                state = iterate(
                    0, lang.blocks_in(vectors, depth), empty, lambda state, i: include(state, clamped(i))
                )
            else:
                whole, left = lang.div_mod(length, per_vector)
                state = iterate(0, whole // depth, empty, functools.partial(include_whole, depth))
                if depth > 1:
                    state = iterate(whole // depth * depth, whole, state, functools.partial(include_whole, 1))
                if per_vector > 1:
                    state = lang.branch(left > 0, functools.partial(include_rest, state), lambda: state)
            return state if is_short else folds.combine(total, state)

        state = include_run(empty, 0) if is_short else iterate(*self.runs, empty, include_run)
        return across_lanes(folds, state) if state and along else state


def _fetch(elements: Elements) -> None:
    """The first operand and the results of the next row, while a CPU's core is busy with this one."""
    starts, form = elements.arguments.starts, elements.form
    streams = [i for i, x in enumerate((*form.operands, *form.results)) if x.pitch == 1]
    for i in streams:
        if isinstance(starts[i], Pointer) and (i == streams[0] or i >= len(form.operands)):
            prefetch(starts[i])


@functools.cache
def _kernel(kind: _Kind) -> Kernel:
    family, form = kind[:2]
    grid_lanes = 1 if kind.along else form.lanes

    @lang.unrolled
    def run(a: Arguments, s: _Sizes, index: int, member: int = 0) -> None:
        """The items that only fill the last work-group pass its barriers, and touch nothing."""
        task, rank = lang.div_mod(index, s.width) if family == "gpu" else (index, 0)
        *outer, last = lang.unravel(lang.minimum(task, s.tasks - 1), s.grid)
        home = Elements(form, a).at((*outer, last * grid_lanes))
        _Row(kind, home, s, outer[0], task < s.tasks, rank).run(member)

    @lang.unrolled
    def run_tasks(a: Arguments, s: _Sizes, first: int, stop: int, worker: int) -> None:
        """Line by line of the grid, since a division would outlast a short row."""
        length, s = s.grid[-1].value, s._replace(stash=s.stash + worker * s.stash_pitch)

        def run_line(line: int) -> None:
            outer, before = lang.unravel(line, s.grid[:-1]), line * length
            start = Elements(form, a).at(outer)

            def run_one(last: int) -> None:
                count = s.columns - last * grid_lanes if grid_lanes > 1 else None
                _Row(kind, start.at((last * grid_lanes,), len(outer), count), s, outer[0], True, 0).run(0)

            lang.repeat(lang.maximum(first - before, 0), lang.minimum(stop - before, length), run_one)

        lang.repeat(first // length, lang.blocks_in(stop, length), run_line)

    def fused_rows(item: NdItem, a: Arguments, tasks: Tasks, s: _Sizes) -> None:
        first, stop = first_tasks(item, tasks)
        while first < stop:
            run_tasks(a, s, first, stop, item.get_global_id(0))
            first, stop = next_tasks(item, tasks, first)

    def shared_rows(item: NdItem, a: Arguments, s: _Sizes) -> None:
        run(a, s, item.get_global_id(0), item.get_local_id(0))

    def rows_in_turn(item: NdItem, a: Arguments, s: _Sizes) -> None:
        for task in range(item.get_global_id(0), s.tasks, item.get_global_range(0)):
            run(a, s, task)

    return lang.kernel(fused_rows if family == "cpu" else shared_rows if family == "gpu" else rows_in_turn)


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
    sizes = _Sizes(tasks, divisors[0], columns, divisors[1], *row, lang.divisor(tiling.width), 0, 0)
    kernel = _kernel(
        _Kind(family, form, along, tiling.depth, tiling.is_short, plan.group_size * (family == "gpu"))
    )
    arguments: Any = arguments_of(problem)
    if family == "cpu":
        passes, work = passes_of(form), math.prod(shape) // tiling.pieces
        slow_steps = sum(is_costly(form.formula[at]) for at in passes.steps)  # each as slow as a move
        claims = streaming_tasks(plan, tasks, work * (len(problem.stored) + slow_steps))
        if passes.stashed is not None:
            pitch = tiling.runs * tiling.run_length * (1 if along else form.lanes)
            sizes = sizes._replace(stash=plan.scratch((claims.workers, pitch)), stash_pitch=pitch)
        plan.launch_workers(kernel, claims, arguments, claims, sizes=sizes)
    elif family == "gpu":
        plan.launch_groups(kernel, ceil_div(tasks * tiling.width, plan.group_size), arguments, sizes=sizes)
    else:
        plan.launch_items(kernel, tasks, arguments, sizes=sizes)
