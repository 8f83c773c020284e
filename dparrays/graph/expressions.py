"""Taking apart the formulas of a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..scalars.activations import DEFAULTS, Activation
from ..scalars.formulas import Formula, Scalar, Step, Steps, operations, parametrized


def of_the_sum(epilogue: Formula) -> Formula | None:
    """An epilogue as a function of its value plus its residual, if it is one."""
    inputs = {at for at, step in enumerate(epilogue) if step.name == "input"}
    if len(inputs) == 1:
        return epilogue
    readers = [at for at, step in enumerate(epilogue) if not inputs.isdisjoint(step.operands)]
    total = epilogue[readers[0]]
    if len(readers) > 1 or total.name != "add" or set(total.operands) != inputs:
        return None
    steps = Steps()
    as_input = (*epilogue[: readers[0]], Step("input", detail=0), *epilogue[readers[0] + 1 :])
    return steps.finish(*steps.splice(as_input, [steps.input(0)] * 2))


def as_activation(epilogue: Formula, variable: Callable[[Scalar, str], Any]) -> Activation:
    """By its name if it has one, so that it shares its kernels with plain calls."""
    formula, parameters = parametrized(of_the_sum(epilogue) or epilogue, variable)
    name = next((step.name for step in operations(formula)), "identity")
    if name in DEFAULTS and len(parameters) == len(DEFAULTS[name]):
        steps, named = Steps(), Activation(name, parameters)
        if parametrized(steps.finish(named.add_to(steps, steps.input(0))))[0] == formula:
            return named
    return Activation("function", parameters, formula)
