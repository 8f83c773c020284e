"""Sums, means, variances and extremes over any axes."""

from __future__ import annotations

import math
from typing import Any

from ..language import Vec, larger, smaller, splat, where
from ..layout import memory_order
from ..planning.plan import Plan
from ..planning.selector import by_family
from ..problems import Reduce
from .blocks.reduce import Values, each
from .blocks.reduce.axes import plan_reduction, plan_sums
from .blocks.reduce.moments import Moments
from .blocks.reduce.row import Elements
from .blocks.reduce.sums import is_finite

_EXTREMES = {"max": each(larger, -math.inf), "min": each(smaller, math.inf)}


def _plan_variance(family: str, problem: Reduce, plan: Plan, count: float) -> None:
    x, y, moments = problem.x, problem.y, Moments.of(problem.x, plan.real)

    def deviations(e: Elements, _scalars: Any) -> Values:
        return moments.deviations(e.x, where(is_finite(e.mean), e.mean, 0.0))

    def conclude(sums: Values, scalars: Values) -> dict[str, Vec]:
        count, divisor = scalars
        return {"y": moments.statistics(sums, count, splat(0.0)).var * (count / divisor)}

    mean, scalars = (
        plan.scratch(y.shape, order=memory_order(x)),
        (count, max(count - problem.correction, 0.0)),
    )
    plan_sums(plan, family, x, mean, count)
    plan_reduction(
        plan, family, moments.reduction, deviations, conclude, {"x": x, "mean": mean}, {"y": y}, scalars
    )


def _plan(family: str, problem: Reduce, plan: Plan) -> None:
    x, y, kind = problem.x, problem.y, problem.kind
    count = float(x.size // max(y.size, 1))
    if kind in _EXTREMES:
        plan_reduction(
            plan,
            family,
            _EXTREMES[kind],
            lambda e, _: (e.x,),
            lambda state, _: {"y": state[0]},
            {"x": x},
            {"y": y},
        )
    elif kind == "var":
        _plan_variance(family, problem, plan, count)
    else:
        plan_sums(plan, family, x, y, count if kind == "mean" else 1.0)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_rows", gpu="gpu_rows")
