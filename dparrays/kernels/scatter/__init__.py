"""Writes and sums at indices, which repeat bit for bit: no float is ever changed atomically."""

from __future__ import annotations

from ...dtypes import INTEGER_TYPES
from ...planning.plan import Plan
from ...planning.selector import by_family
from ..blocks.combining import SET
from ..blocks.copy import packed, plan_copy
from . import at_once, in_order, sorting, teams
from .operands import Scatter

_FEW_INDICES = 32  # that a GPU's item goes through sooner than a second launch could start
_FEW_COLUMNS = 8  # teams read one column each, which wastes most of a wider row's cache lines


def _plan_gpu(plan: Plan, problem: Scatter) -> None:
    y, index, _, by, distinct = problem
    (outer, bins, inner), count = y.shape, index.size
    has_atomics = y.dtype in INTEGER_TYPES and y.itemsize >= 4 and by.primitive in at_once.ATOMICS
    if distinct or count == 1:
        at_once.plan_each(plan, problem, at_once.update)
    elif count <= _FEW_INDICES or not by.may_regroup or max(2 * count, bins // 2) >> sorting.POSITION_BITS:
        in_order.plan_items(plan, problem, _FEW_INDICES)
    elif by.primitive == SET:
        at_once.plan_assignment(plan, problem)
    elif outer * inner <= _FEW_COLUMNS and bins <= teams.MOST_BINS:
        teams.plan_teams(plan, problem)
    elif has_atomics:
        at_once.plan_each(plan, problem, at_once.update_atomically)
    else:
        sorting.plan_sorted(plan, problem)


def _plan(family: str, problem: Scatter, plan: Plan) -> None:
    """Its y may still have any strides, and axes that have yet to merge."""
    if not problem.values.size or not problem.y.size:
        return
    y, (outer, _, inner) = packed(plan, problem.y), problem.values.shape
    planner = {"cpu": in_order.plan_cpu, "gpu": _plan_gpu, "reference": in_order.plan_items}[family]
    planner(plan, problem._replace(y=y.reshaped((outer, y.size // (outer * inner), inner))))
    if y is not problem.y:
        plan_copy(plan, y, problem.y)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_scatter", gpu="gpu_scatter")
