"""Element-wise problems: any formula, or an activation or its slope with a residual."""

from __future__ import annotations

from ....dtypes import IMAGE_TYPES
from ....planning.plan import Plan
from ....planning.selector import by_family
from ....problems import Elementwise
from ....scalars.formulas import Steps, copying, parametrized
from ..fused import Fused, plan_fused
from . import packed, plan_copy


def _as_formula(problem: Elementwise | Fused) -> Fused:
    if isinstance(problem, Fused):
        return problem
    steps, activation = Steps(), problem.activation
    operands = [x for x in (problem.x, problem.residual) if x]
    value, *others = map(steps.input, range(len(operands)))
    if problem.slope:
        result = steps.add("mul", "real", activation.add_to(steps, value, slope=0), *others)
    else:
        result = activation.add_to(steps, steps.add("add", "real", value, *others) if others else value)
    return Fused(*parametrized(steps.finish(result)), operands, [problem.y])


def _plan(family: str, given: Elementwise | Fused, plan: Plan) -> None:
    problem = _as_formula(given)
    if family == "reference":
        plan_fused(plan, family, problem)
    elif problem.formula == copying("real") and problem.operands[0].dtype in IMAGE_TYPES:
        plan_copy(plan, problem.operands[0], problem.results[0])
    else:
        plan_fused(plan, "gpu" if plan.for_gpu else "cpu", problem, packed)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_vectors", gpu="gpu_vectors")
