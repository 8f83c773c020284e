"""A copy through the epilogue: an activation or its slope, with a residual."""

from __future__ import annotations

from ....layout import memory_order
from ....planning.plan import Plan
from ....planning.selector import Implementation
from ....problems import Elementwise
from ..epilogue import PLAIN, Epilogue
from . import cpu, gpu, packed, packed_result, plan_copy, reference


def _epilogue(problem: Elementwise) -> Epilogue:
    return Epilogue(problem.activation.function, problem.residual is not None, problem.slope)


def _plan_reference(problem: Elementwise, plan: Plan) -> None:
    reference.plan_elements(
        plan, problem.x, problem.y, problem.residual, _epilogue(problem), problem.activation.parameters
    )


def _plan_vectors(problem: Elementwise, plan: Plan) -> None:
    epilogue, order = _epilogue(problem), memory_order(problem.y)
    if epilogue == PLAIN:
        plan_copy(plan, problem.x, problem.y)
        return
    x, residual = packed(plan, problem.x, order), problem.residual and packed(plan, problem.residual, order)
    with packed_result(plan, problem.y, order) as y:
        (gpu if plan.for_gpu else cpu).plan_rows(
            plan, x, y, residual, epilogue, problem.activation.parameters
        )


IMPLEMENTATIONS = (
    Implementation("cpu_vectors", "cpu", _plan_vectors),
    Implementation("gpu_vectors", "gpu", _plan_vectors),
    Implementation("reference", "reference", _plan_reference),
)
