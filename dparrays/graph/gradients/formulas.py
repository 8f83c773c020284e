"""The gradients of element-wise steps. Each is the result's gradient times a slope from the table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ...dtypes import FLOAT_TYPES
from ...scalars.formulas import Formula, Step, Steps, operations
from ..builder import Graph
from ..nodes import Elementwise, Value
from ..terms import Term
from .rules import Active, Flows, NoRuleError
from .slopes import slope_of

# What flows to an operand, from the gradient, the result and the operands, where the slope would be worse.
# If the result serves in place of the operand, that need not be stored, and the step can be an epilogue.
_SHORTCUTS: dict[tuple[str, int], Callable[..., Term]] = {
    ("mul", 0): lambda g, _y, _a, b: g * b,
    ("mul", 1): lambda g, _y, a, _b: g * a,
    ("truediv", 0): lambda g, _y, _a, b: g / b,
    ("truediv", 1): lambda g, y, _a, b: (g / b * y).neg(),
    ("select", 1): lambda g, _y, chosen, *_: chosen.select(g, 0.0),
    ("select", 2): lambda g, _y, chosen, *_: chosen.select(0.0, g),
    ("log", 0): lambda g, _y, x: g / x,
    ("exp", 0): lambda g, y, _x: g * y,
    ("sqrt", 0): lambda g, y, _x: g / (y + y),
    ("tanh", 0): lambda g, y, _x: g * (y.like(1.0) - y * y),
    ("sigmoid", 0): lambda g, y, _x: g * (y * (y.like(1.0) - y)),
    ("relu", 0): lambda g, y, _x: y.le(0.0).select(0.0, g),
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
            slope = 1.0 if name in (*_COPIES, "read") else slope_of(name, by, len(operands))
            yield from [(by, x, slope)] * (slope != 0)


def passes_gradient(node: Elementwise, active: Active) -> bool:
    return any(_slopes(node, active))


def of_step(graph: Graph, node: Elementwise, grad: Value, active: Active) -> Flows:
    (name, operands), (y,) = node.sole_step, node.outputs
    g = Term(graph, y.dtype, grad)
    for by, x, slope in _slopes(node, active):
        if slope is None:
            raise NoRuleError(f"{name}, by its operand {by + 1}" if by else name)
        if isinstance(slope, float):
            flow = g if slope == 1 else g * slope
        elif shortcut := _SHORTCUTS.get((name, by)):
            flow = shortcut(g, *map(g.like, (y, *operands)))
        else:
            keeps_sign = name == "leaky_relu" and type(operands[1]) is float and operands[1] > 0
            given = [y, operands[1]] if keeps_sign else operands
            factor = g.like(graph.map(name, *given, dtype=y.dtype, slope=by))
            flow = factor.eq(0.0).select(0.0, g * factor) if name in _CHOOSING else g * factor
            if name in _FLAT_AT_ORIGIN:
                flow = g.like(operands[0]).eq(0.0).logical_and(g.like(operands[-1]).eq(0.0)).select(0.0, flow)
        yield x, flow.value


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
            slope = slope_of(*detail, len(operands), real)
            assert isinstance(slope, tuple)  # no step is made for a constant one
            found.append(_separately(graph, slope, operands, real))
        else:
            steps, arrays = Steps(), [*dict.fromkeys(x for x in operands if isinstance(x, Value))]
            leaves = [
                steps.input(arrays.index(x), x.dtype) if x in arrays else steps.add(*x[:2], detail=x.detail)
                for x in operands
            ]
            found.append(graph.formula(arrays, steps, steps.add(name, dtype, *leaves, detail=detail), dtype))
    return found[-1]
