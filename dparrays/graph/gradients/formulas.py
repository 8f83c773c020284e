"""The gradients of element-wise steps. Each is the result's gradient times a slope from the table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ...dtypes import FLOAT_TYPES
from ...language import Vec, where
from ...scalars.formulas import Formula, Step, Steps, operations
from ..builder import Graph
from ..nodes import Elementwise, Value
from .rules import Active, Flows, NoRuleError
from .slopes import as_node, slope, slope_of

# What flows to an operand, from the gradient, the result and the operands, where the slope would be worse.
# If the result serves in place of the operand, that need not be stored, and the step can be an epilogue.
_SHORTCUTS: dict[tuple[str, int], Callable[..., Vec]] = {
    ("mul", 0): lambda g, _y, _a, b: g * b,
    ("mul", 1): lambda g, _y, a, _b: g * a,
    ("truediv", 0): lambda g, _y, _a, b: g / b,
    ("truediv", 1): lambda g, y, _a, b: -(g / b * y),
    ("select", 1): lambda g, _y, chosen, *_: where(chosen, g, 0.0),
    ("select", 2): lambda g, _y, chosen, *_: where(chosen, 0.0, g),
    ("log", 0): lambda g, _y, x: g / x,
    ("exp", 0): lambda g, y, _x: g * y,
    ("sqrt", 0): lambda g, y, _x: g / (y + y),
    ("tanh", 0): lambda g, y, _x: g * (1.0 - y * y),
    ("sigmoid", 0): lambda g, y, _x: g * (y * (1.0 - y)),
    ("relu", 0): lambda g, y, _x: where(y <= 0.0, 0.0, g),
}
# They choose. What is not chosen gets zero, even of an infinite gradient.
_CHOOSING = ("maximum", "minimum", "fmax", "fmin", "clamp", "hardtanh", "relu6")
# They have no slope at the origin. Zero suits `abs` and `angle` of complex numbers, and `x ** 1.5`.
_FLAT_AT_ORIGIN = ("hypot", "atan2", "half_power")
_COPIES = ("", "cast")


def _slopes(node: Elementwise, active: Active) -> Iterator[tuple[int, Value, Formula | float | None]]:
    """By each active operand that its step is not flat in."""
    name, operands = node.sole_step
    for by, x in enumerate(operands or node.inputs):
        if isinstance(x, Value) and x in active:
            factor = 1.0 if name in (*_COPIES, "read") else slope_of(name, by, len(operands))
            yield from [(by, x, factor)] * (factor != 0)


def passes_gradient(node: Elementwise, active: Active) -> bool:
    return any(_slopes(node, active))


def _by_slope(name: str, by: int, g: Vec, _y: Vec, *operands: Vec) -> Any:
    factor = slope(name, by, *operands)
    if name in _FLAT_AT_ORIGIN:
        return where((operands[0] == 0.0) & (operands[-1] == 0.0), 0.0, g * factor)
    return where(factor == 0.0, 0.0, g * factor) if name in _CHOOSING else g * factor


def of_step(graph: Graph, node: Elementwise, grad: Value, active: Active) -> Flows:
    (name, operands), (y,) = node.sole_step, node.outputs
    keeps_sign = name == "leaky_relu" and type(operands[1]) is float and operands[1] > 0
    given = [y, operands[1]] if keeps_sign else operands
    for by, x, factor in _slopes(node, active):
        if factor is None:
            raise NoRuleError(f"{name}, by its operand {by + 1}" if by else name)
        if isinstance(factor, float):
            yield x, grad if factor == 1 else graph.map("mul", grad, factor)
        else:
            rule = _SHORTCUTS.get((name, by)) or functools.partial(_by_slope, name, by)
            yield x, as_node(graph, rule, [grad, y, *given], y.dtype)


def step_by_step(graph: Graph, node: Elementwise) -> list[Value] | None:
    """Its result from nodes of one primitive each, unless it is such a node."""
    formula = node.formula
    if len(operations(formula)) < 2 and not any(step.name in ("slope", "literal") for step in formula):
        return None
    y = _as_value(graph, _separately(graph, formula, node.inputs, node.real or "float32"))
    return [graph.expand(graph.cast(y, node.dtypes[0]), node.shape)]


def _as_value(graph: Graph, x: Any) -> Value:
    return x if isinstance(x, Value) else graph.full((), x.detail, x.dtype)


def _separately(graph: Graph, formula: Formula, inputs: list[Any], real: str) -> Any:
    """Its result. That and its inputs are values, or else the steps of numbers."""
    found: list[Any] = []
    for name, dtype, places, detail in formula:
        operands = [found[at] for at in places]
        dtype = real if name != "cast" and dtype in (*FLOAT_TYPES, "real") else dtype
        if name in ("input", "result"):
            found.append(operands[0] if operands else inputs[detail])
        elif name in ("number", "literal"):
            found.append(Step("number", dtype, (), float(detail) if name == "literal" else detail))
        elif name == "slope":
            spelled = slope_of(*detail, len(operands), real)
            assert isinstance(spelled, tuple)  # no step is made for a constant one
            found.append(_separately(graph, spelled, operands, real))
        else:
            steps, arrays = Steps(), [*dict.fromkeys(x for x in operands if isinstance(x, Value))]
            leaves = [
                steps.input(arrays.index(x), x.dtype) if x in arrays else steps.add(*x[:2], detail=x.detail)
                for x in operands
            ]
            found.append(graph.formula(arrays, steps, steps.add(name, dtype, *leaves, detail=detail), dtype))
    return found[-1]
