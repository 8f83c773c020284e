"""An element-wise expression as plain data, and its meaning in a kernel.

A formula is a tuple of steps, each of which is one of:

    ("input", index)      an element of an operand; without an index, of the first
    ("constant", text)    a number that is compiled in
    ("constant", index)   a parameter, which is given at run time
    ("bits", index)       a real whose bits are in an integer parameter, which may change with each run
    (name, *positions)    an operation on earlier steps

An operation is "result", "select", an operator, "as TYPE", an activation, "slope of ACTIVATION", or a
function of C's maths library. Truth values are zero and one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..dtypes import FLOAT_TYPES
from ..language import (
    Array,
    Number,
    Pointer,
    Vec,
    builtin,
    carve,
    larger,
    load,
    private_array,
    smaller,
    splat,
    store,
    where,
)

Step = tuple[Any, ...]
Formula = tuple[Step, ...]

ARITHMETIC = ("add", "sub", "mul", "truediv")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LEAVES = ("input", "constant", "bits")


def _modulo(a: Vec, b: Vec) -> Any:
    """With the divisor's sign, as in Python."""
    rest = builtin("fmod")(a, b)
    return where((rest != 0.0) & ((rest < 0.0) ^ (b < 0.0)), rest + b, rest)


def _floor_quotient(a: Vec, b: Vec) -> Any:
    rest = builtin("fmod")(a, b)
    below = where((rest != 0.0) & ((rest < 0.0) ^ (b < 0.0)), 1.0, 0.0)
    return where(b == 0.0, a / b, builtin("rint")((a - rest) / b) - below)


def _truth(compare: Callable[[Vec, Vec], Vec]) -> Callable[[Vec, Vec], Any]:
    return lambda a, b: where(compare(a, b), 1.0, 0.0)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "result": lambda v: v,
    "copy": lambda v: v,
    "select": lambda condition, yes, no: where(condition != 0.0, yes, no),
    "maximum": larger,
    "minimum": smaller,
    "modulo": _modulo,
    "floor_quotient": _floor_quotient,
    **{name: getattr(operator, name) for name in ARITHMETIC},
    **{name: _truth(getattr(operator, name)) for name in COMPARISONS},
}


def element(pointer: Pointer) -> Array:
    """One element of any type, to be read and written at `[()]` with C's conversions."""
    return Array(pointer, (), (), adjacent=False)


def _rounded(value: Vec, dtype: str) -> Any:
    """What would be left of the value in an array of this type. Only floats may have several lanes."""
    cell = private_array(16, dtype)
    if dtype in FLOAT_TYPES:
        store(cell, splat(value, value.lanes))
        return load(cell, value.lanes)
    whole = private_array(1, "int64")  # from which narrower integers wrap around
    element(whole)[()] = value
    element(cell)[()] = element(whole)[()]
    return element(cell)[()]


def _from_bits(bits: Number) -> Any:
    real = private_array(2)
    carve(real, 0, "int64")[0] = bits
    return real[0]


def evaluate(
    formula: Formula, inputs: Sequence[Vec], parameters: Sequence[Any], activations: Mapping[str, Any]
) -> list[Vec]:
    """For unrolled functions: the value of each "result" step."""
    values: list[Vec] = []
    for name, *operands in formula:
        if name == "input":
            value = inputs[operands[0] if operands else 0]
        elif name == "constant":
            value = splat(float(operands[0])) if isinstance(operands[0], str) else parameters[operands[0]]
        elif name == "bits":
            value = _from_bits(parameters[operands[0]])
        else:
            value = _operate(name, [values[position] for position in operands], activations)
        values.append(value)
    return [value for value, step in zip(values, formula, strict=True) if step[0] == "result"]


def _operate(name: str, operands: list[Vec], activations: Mapping[str, Any]) -> Any:
    if name in _OPERATIONS:
        return _OPERATIONS[name](*operands)
    kind, _, last = name.rpartition(" ")
    if kind == "as":
        return _rounded(operands[0], last)
    lanes = max(operand.lanes for operand in operands)
    reals = [splat(operand, lanes) for operand in operands]
    if last not in activations:
        return builtin(name)(*reals)
    return splat((activations[last].slope if kind else activations[last].value)(*reals), lanes)
