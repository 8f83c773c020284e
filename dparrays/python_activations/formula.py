"""A traced function as plain data, and its meaning in a kernel."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ..lang import Number, Vec, builtin, splat, where

# A step is one of:
#   ("input",)
#   ("constant", index)   one of the caller's numbers, which is given at run time
#   ("constant", text)    a number that is compiled in
#   (name, *positions)    "select", "result", an operator or a C maths function, of earlier steps
# Truth values are zero and one.
Step = tuple[Any, ...]
Formula = tuple[Step, ...]

ARITHMETIC = ("add", "sub", "mul", "truediv")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def evaluate(formula: Formula, v: Vec, constants: Sequence[Number]) -> Vec:
    """For unrolled functions."""
    values: list[Vec] = []
    for name, *operands in formula:
        if name == "input":
            value = v
        elif name == "constant":
            (which,) = operands
            value = splat(float(which) if isinstance(which, str) else constants[which])
        else:
            value = _operate(name, *(values[position] for position in operands))
        values.append(value)
    return values[-1]


def _operate(name: str, first: Vec, *rest: Vec) -> Any:
    if name == "select":
        return where(first != 0.0, *rest)
    if name in COMPARISONS:
        return where(getattr(operator, name)(first, *rest), 1.0, 0.0)
    if name in ARITHMETIC:
        return getattr(operator, name)(first, *rest)
    return first if name == "result" else builtin(name)(first, *rest)
