"""Element-wise problems: any formula, or an activation or its slope with a residual."""

from __future__ import annotations

from dataclasses import replace

from ....dtypes import IMAGE_TYPES
from ....layout import Tensor, memory_order
from ....planning.plan import Plan
from ....planning.selector import Implementation
from ....problems import Elementwise
from ....scalars.formulas import Steps, copying, parametrized
from ..fused import Fused, plan_elements, plan_vectors
from . import packed, plan_copy

_LEAST_TRANSPOSED = 1 << 14  # elements: fewer are read where they lie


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


def _plan_vectors(given: Elementwise | Fused, plan: Plan) -> None:
    """An operand whose adjacent elements lie along another axis is read from a transposed copy."""
    problem = _as_formula(given)
    y = problem.results[0]
    if problem.formula == copying("real") and problem.operands[0].dtype in IMAGE_TYPES:
        plan_copy(plan, problem.operands[0], y)
        return
    order = [axis for axis in memory_order(y) if y.shape[axis] > 1]

    def alike(x: Tensor) -> Tensor:
        if x.shape != y.shape:  # a table
            return x
        strides = [x.strides[axis] for axis in order]
        turns = 0 not in strides and 1 in strides[:-1] and x.size > _LEAST_TRANSPOSED
        return packed(plan, x, memory_order(y)) if turns and x.dtype in IMAGE_TYPES else x

    plan_vectors(plan, replace(problem, operands=[alike(x) for x in problem.operands]))


IMPLEMENTATIONS = (
    Implementation("cpu_vectors", "cpu", _plan_vectors),
    Implementation("gpu_vectors", "gpu", _plan_vectors),
    Implementation("reference", "reference", lambda problem, plan: plan_elements(plan, _as_formula(problem))),
)
