"""A row's passes, and how `rows.py` lays them over a device."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ....planning.plan import Plan, ceil_div
from ....scalars.formulas import ROW, Step, cost_of, levels_of, results_of, upstream
from ..loops import RUN
from .elements import axes_of_steps
from .nest import Form, Fused, form_of, unbroadcast
from .pointwise import gpu_lanes

_ITEMS_PER_UNIT = 1024  # that keep a GPU's memory busy
_GPU_RUN, _FEWEST_RUNS = 16, 4  # vectors of each item; so few runs are over before a further launch
_HELD, _MOST_HELD_STEPS = 4, 64  # vectors of each array that a GPU's item keeps, or twice as many elements
_FEW_COLUMNS = 64  # vectors: so narrow an array would otherwise be cut into too many pieces
_FEWEST_TASKS = 256  # that keep any CPU busy. No choice depends on its cores, so neither does a result.
_PIECE, _MOST_RUNS = 1 << 14, 256  # elements that repay a task; sums of runs that may be added in a row
_STREAMS, _MOST_STREAMS = 16, 128  # rows that a CPU prefetches at once; and whose lines stay in its cache
_NEAR_BYTES = 256  # a stride that it follows by itself


class Passes(NamedTuple):
    folds: tuple[tuple[int, ...], ...]  # the reductions of each pass. The last may have none.
    varying: tuple[int, ...]  # the results that the last pass stores
    others: tuple[int, ...]
    unless: tuple[int | None, ...]  # for each pass, the step that makes all its terms zero for a whole row
    steps: tuple[int, ...]  # that the other passes work out for each element
    busiest: int  # the first of those passes with a costly step, or else the last
    stashed: int | None  # a costly step of that pass, which the last one needs again


@functools.lru_cache(256)
def passes_of(form: Form) -> Passes:
    formula, levels, axes = form.formula, levels_of(form.formula), axes_of_steps(form)
    results = dict(zip(results_of(formula), form.results, strict=True))
    varying = tuple(at for at, access in results.items() if ROW in access.axes)
    folds = [at for at, step in enumerate(formula) if step.name == "reduce" and step.detail.loop == ROW]
    last = max([levels[at] - 1 for at in folds] + [levels[at] for at in varying], default=0)
    each = tuple(tuple(at for at in folds if levels[at] == level + 1) for level in range(last + 1))

    def condition(fold: Step) -> int | None:
        name, _, operands, _ = formula[fold.operands[0]]
        is_zero = name == "select" and formula[operands[1]] == Step("literal", detail="0.0")
        return operands[0] if is_zero and fold.detail.kind == "add" and not axes[operands[0]] else None

    def steps_in(level: int) -> set[int]:
        wanted = {*each[level], *(formula[at].operands[0] for at in varying if level == last)}
        needed = upstream(formula, wanted, {*folds} - {*each[level]})
        return {at for at in needed if formula[at].operands and (ROW in axes[at] or at in each[level])}

    conditions = [{condition(formula[at]) for at in level} for level in each[:last]]
    unless = *(found.pop() if len(found) == 1 else None for found in conditions), None
    sure = {level: steps_in(level) for level in range(last + 1) if unless[level] is None}
    steps = sorted(set().union(*sure.values()))
    costly = {
        at for at in steps if axes[at] == {ROW} and formula[at].dtype == "real" and cost_of(formula[at]) > 1
    }
    busiest = next((level for level in sure if costly & sure[level]), last)
    stashed = max(costly & sure[busiest] & sure[last], default=None) if busiest < last else None
    others = tuple(at for at in results if at not in varying)
    return Passes(each, varying, others, unless, tuple(steps), busiest, stashed)


class Tiling(NamedTuple):
    along: bool  # whether the lanes run along the row, and not across rows
    form: Form
    depth: int  # vectors that are read before any is needed
    is_short: bool  # compiled for rows of one run. A GPU's item then keeps its `depth` vectors in registers.
    width: int  # a GPU's items that share a row
    run_length: int  # elements
    runs: int  # in a row
    pieces: int  # of a row

    @classmethod
    def of(cls, plan: Plan, family: str, problem: Fused, along: bool) -> Tiling:
        shape, axis = problem.shape, (problem.row if along else problem.grid)[-1]
        lanes = plan.lanes if family == "cpu" else gpu_lanes(problem, axis) if family == "gpu" else 1
        passes = passes_of(form := form_of(problem, axis, lanes))
        length, per_vector = shape[problem.row[-1]], lanes if along else 1
        tasks = ceil_div(math.prod(shape[a] for a in problem.grid), lanes // per_vector)
        lines, vectors = math.prod(shape[a] for a in problem.row[:-1]), ceil_div(length, per_vector)
        # The formula is unrolled `depth` times, so a longer one is less deep: 4 up to 8 steps, 2 up to 32.
        steps = len(passes.steps) * math.prod(problem.short)
        is_plain = family == "reference" or problem.loops.inner or steps > 32
        depth, width = 1 if is_plain else 4 if steps <= 8 else 2, 1
        if family == "gpu" and along and (held := _held(plan, problem, form, vectors)):
            return cls(along, form, held[0], True, held[1], length, 1, 1)
        if family == "gpu" and lanes == 1 and not is_plain and any(x.itemsize == 2 for x in problem.stored):
            depth *= 2  # single halves, of which twice as many keep the memory busy
        if family == "gpu" and (along or not problem.loops.inner):
            width = (
                _width(plan, vectors, tasks * lines) if along else _column_width(plan, vectors, tasks, lanes)
            )
        # A strided run is a piece, for which each reduction stores a partial. More of them take longer runs.
        streams = _STREAMS * min(sum(step.name == "reduce" for step in problem.formula), 3)
        streams = _MOST_STREAMS if max(map(len, passes.folds)) > 3 else streams
        is_strided = family == "cpu" and not along and _strides_through_memory(problem)
        run_length = per_vector * (
            _GPU_RUN * width if family == "gpu" else streams if is_strided else RUN * depth
        )
        runs = lines * ceil_div(length, run_length)
        if family == "gpu":
            wanted = plan.device.compute_units * _ITEMS_PER_UNIT // (tasks * width) * (runs > _FEWEST_RUNS)
        else:
            # Each level takes launches of its own. Once a row repays those, small pieces share out evenly.
            elements, levels = math.prod(shape) // tasks, len(passes.folds)
            most = elements * min(levels, 2) // _PIECE if elements >= 3 * _PIECE * levels else 1
            wanted = runs if is_strided else min(_FEWEST_TASKS // tasks, most)
        # `wanted` pieces would keep the device busy. Just two do not repay a further launch.
        piece_runs = min(ceil_div(runs, wanted if wanted > 2 else 1), _MOST_RUNS)
        is_short = family == "cpu" and runs == len(problem.row) == 1 and (len(passes.folds) > 1 or not along)
        return cls(along, form, depth, is_short, width, run_length, runs, ceil_div(runs, piece_runs))


def _power_of_two(count: int, each: int) -> int:
    return 1 << (ceil_div(count, each) - 1).bit_length()


def _held(plan: Plan, problem: Fused, form: Form, vectors: int) -> tuple[int, int] | None:
    """The vectors of each item and the items of a row, if those can hold it from one pass to the next."""
    passes, depth = passes_of(form), _HELD if form.lanes > 1 else 2 * _HELD
    is_simple = problem.loops[:2] == (1, 0) and len(passes.steps) * math.prod(form.short) <= _MOST_HELD_STEPS
    checks = any(step.name == "check" for step in form.formula)  # idle items would check rows being written
    if not is_simple or checks or len(passes.folds) < 2 or vectors > depth * plan.group_size:
        return None
    # Norms have no costly step. Their rows keep one length, which is mostly three times a power of two.
    width, is_norm = _power_of_two(vectors, depth), passes.busiest == len(passes.folds) - 1
    return 3 if is_norm and form.lanes > 1 and vectors <= 3 * width else depth, width


def _width(plan: Plan, vectors: int, lines: int) -> int:
    """How many of a GPU's items share a line. The fewer, the less they have to combine.

    Each reads up to 8 vectors if the device is busy anyway, and otherwise 4, as far as a work-group allows.
    """
    is_busy = lines * vectors >= _GPU_RUN * plan.device.compute_units * _ITEMS_PER_UNIT
    return min(_power_of_two(vectors, _GPU_RUN // (2 if is_busy else 4)), plan.group_size)


def _column_width(plan: Plan, length: int, tasks: int, lanes: int) -> int:
    """Likewise for a vector of rows, within a sub-group. Unless there is little to read, neighbours stay."""
    busy, size = plan.device.compute_units * _ITEMS_PER_UNIT, plan.device.sub_group_size
    most = (
        size
        if tasks * length <= 2 * busy
        else size // (2 if tasks < _FEW_COLUMNS else 8 if lanes > 1 else 16)
    )
    return min(_power_of_two(length, 4), _power_of_two(busy, tasks), most)


def _strides_through_memory(problem: Fused) -> bool:
    """Whether each step along a row of a large array skips many cache lines."""
    size, axis = math.prod(problem.shape), problem.row[-1]
    large = (x for x in problem.stored if 4 * unbroadcast(x).size > size > 4 * _PIECE)
    return any(abs(x.strides[axis]) * x.itemsize > _NEAR_BYTES for x in large)
