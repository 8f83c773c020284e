"""Sums, means, variances and extremes over any axes."""

from __future__ import annotations

from typing import Any

from .. import language as lang
from ..language import Vec
from ..layout import memory_order
from ..planning.plan import Plan
from ..planning.selector import by_family
from ..problems import Reduce
from .blocks.reduce import Values
from .blocks.reduce.axes import plan_extremes, plan_reduction, plan_sums
from .blocks.reduce.moments import Moments
from .blocks.reduce.row import Elements
from .blocks.reduce.sums import is_finite


def _plan_variance(family: str, problem: Reduce, plan: Plan, count: float) -> None:
    x, y, moments = problem.x, problem.y, Moments.of(problem.x, plan.real)

    def deviations(e: Elements, _scalars: Any) -> Values:
        return moments.deviations(e.x, lang.where(is_finite(e.mean), e.mean, 0.0))

    def conclude(sums: Values, scalars: Values) -> dict[str, Vec]:
        count, divisor = scalars
        return {"y": moments.statistics(sums, count, lang.splat(0.0)).var * (count / divisor)}

    mean, divisor = plan.scratch(y.shape, order=memory_order(x)), max(count - problem.correction, 0.0)
    plan_sums(plan, family, x, mean, count)
    steps = moments.reduction, deviations, conclude
    plan_reduction(plan, family, *steps, {"x": x, "mean": mean}, {"y": y}, (count, divisor))


def _plan(family: str, problem: Reduce, plan: Plan) -> None:
    x, y, kind = problem.x, problem.y, problem.kind
    count = float(x.size // max(y.size, 1))
    if kind in ("max", "min"):
        plan_extremes(plan, family, x, y, kind)
    elif kind == "var":
        _plan_variance(family, problem, plan, count)
    else:
        plan_sums(plan, family, x, y, count if kind == "mean" else 1.0)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_rows", gpu="gpu_rows")
