"""Recognizes a GELU that is spelled out, with `erf` or with `tanh`, however its terms are arranged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from ..builder import Graph
from ..nodes import Node, Value
from .matching import number_in, step_of

_ROOT = math.sqrt(2 / math.pi)
# gelu(x) = x / 2 * (1 + f(p(x))). For each f: the primitive, and the coefficients of p.
_FORMS = {"erf": ("gelu", [0, math.sqrt(0.5)]), "tanh": ("gelu_tanh", [0, _ROOT, 0, 0.044715 * _ROOT])}
_ARITHMETIC: dict[str, Any] = {
    "add": polynomial.polyadd,
    "sub": polynomial.polysub,
    "mul": polynomial.polymul,
}
_ROUNDING = {"float64": 1e-15, "float32": 2e-7, "float16": 1e-3, "bfloat16": 8e-3}  # of a written constant
_DEEPEST = 6  # steps that are followed


def _polynomial(graph: Graph, y: Any, x: Value, depth: int = _DEEPEST) -> Any:
    """The coefficients of `y` in `x`, or None."""
    if y is x:
        return [0.0, 1.0]
    if isinstance(number := number_in(graph, y), (int, float)):
        return [float(number)]
    name, operands = step_of(y)
    if name == "square":
        name, operands = "mul", operands * 2
    if not depth or name not in (*_ARITHMETIC, "truediv") or y.dtype != x.dtype:
        return None
    a, b = (_polynomial(graph, operand, x, depth - 1) for operand in operands)
    if a is None or b is None or (name == "truediv" and (len(b) > 1 or not b[0])):
        return None
    return np.divide(a, b[0]) if name == "truediv" else _ARITHMETIC[name](a, b)


def _factors(graph: Graph, y: Value, depth: int = 2) -> tuple[float, list[Value]]:
    """A number and the arrays whose product it is."""
    name, operands = step_of(y)
    constant, arrays = 1.0, list[Value]()
    for at, operand in enumerate(operands):
        if isinstance(number := number_in(graph, operand), (int, float)) and number:
            constant *= 1 / number if at and name == "truediv" else number
        elif not isinstance(operand, Value) or (at and name == "truediv"):
            return 1.0, [y]
        elif depth and operand.uses == 1 and step_of(operand)[0] in ("mul", "truediv"):
            inner, more = _factors(graph, operand, depth - 1)
            constant, arrays = constant * inner, arrays + more
        else:
            arrays.append(operand)
    return constant, arrays


def _curve_in(gate: Value) -> Value | None:
    """The `erf` or `tanh` in a sum."""
    name, operands = step_of(gate)
    nearby = [*operands, *(inner for operand in operands for inner in step_of(operand)[1])]
    return next((x for x in nearby if step_of(x)[0] in _FORMS), None) if name == "add" else None


def recognize_gelu(graph: Graph) -> None:
    def agree(found: Any, wanted: Sequence[float], dtype: str) -> bool:
        return (
            found is not None
            and len(found) == len(wanted)
            and np.allclose(found, wanted, _ROUNDING[dtype], 0)
        )

    def rule(node: Node) -> Sequence[Value] | None:
        y = node.outputs[0] if len(node.outputs) == 1 else None
        if not y or step_of(y)[0] not in ("mul", "truediv") or y.dtype not in _ROUNDING:
            return None
        constant, arrays = _factors(graph, y)
        for x, gate in itertools.permutations(arrays) if len(arrays) == 2 else ():
            if x.dtype == y.dtype and constant and (curve := _curve_in(gate)) and curve.uses == 1:
                name, (argument,) = step_of(curve)
                primitive, inner = _FORMS[name]
                is_gate = agree(_polynomial(graph, gate, curve), [0.5 / constant] * 2, y.dtype)
                if is_gate and agree(_polynomial(graph, argument, x), inner, y.dtype):
                    return [graph.map(primitive, x)]
        return None

    if any(step_of(y)[0] in _FORMS for node in graph.nodes for y in node.outputs):
        graph.rewrite(rule)
