"""Reading a graph's single steps, for passes that recognize a computation. They run before fusion."""

from __future__ import annotations

from typing import Any

from ...dtypes import FLOAT_TYPES
from ...planning.deferral import is_symbolic
from ...scalars.formulas import operations
from ..builder import Graph
from ..nodes import Elementwise, Node, Reduction, Value, View
from ..views import Expand, Slice, span
from .peeking import peek


def step_of(x: Any) -> tuple[str, list[Any]]:
    """The name of the one operation that made it, or else "", and the values and numbers that it took."""
    return x.node.sole_step if isinstance(x, Value) and isinstance(x.node, Elementwise) else ("", [])


def number_in(graph: Graph, x: Any) -> Any:
    """The number that an operand is, or that fills it in every run, or None. It may be symbolic."""
    if not isinstance(x, Value):
        return x if isinstance(x, (int, float)) or is_symbolic(x) else None
    source = x.viewed
    while (converted := converted_from(source)) and converted.dtype == "float64":
        source = converted.viewed
    if (
        isinstance(source.node, Elementwise)
        and not source.node.inputs
        and not operations(source.node.formula)
    ):
        return number_in(graph, source.node.formula[0].detail)
    known = peek(graph, source) if source.is_fixed and source.size == 1 else None
    return None if known is None else known.item()


def with_number(graph: Graph, x: Any, name: str) -> tuple[Value, Any] | None:
    """The array and the number whose sum or product it is. A "mul" may also be a division."""
    found, operands = step_of(x)
    divides = (name, found) == ("mul", "truediv")
    for array, other in [operands] if divides else [operands, operands[::-1]] if found == name else []:
        if isinstance(array, Value) and (number := number_in(graph, other)) is not None and number:
            return array, 1 / number if divides else number
    return None


def converted_from(x: Any) -> Value | None:
    """The floats of another width that it holds."""
    node = x.node if isinstance(x, Value) else None
    if not isinstance(node, Elementwise) or len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    is_float = x.dtype in FLOAT_TYPES and node.inputs[0].dtype in FLOAT_TYPES
    return (
        node.inputs[0] if is_float and [s.name for s in operations(node.formula)] in ([], ["cast"]) else None
    )


def unexpanded(x: Any) -> Any:
    is_broadcast = isinstance(x, Value) and isinstance(x.node, View) and isinstance(x.node.look, Expand)
    return x.node.inputs[0] if is_broadcast else x


def is_read_once(x: Any) -> bool:
    return isinstance(x, Value) and x.uses == 1 == unexpanded(x).uses


def narrowed(graph: Graph, x: Value) -> Value:
    """With one element along each axis that only repeats it."""
    pairs = zip(x.shape, x.strides, strict=True)
    return graph.view(x, Slice(tuple(span(0, n if stride else min(n, 1)) for n, stride in pairs)))


def reduces(node: Node | None, *kinds: str) -> bool:
    return isinstance(node, Reduction) and node.kind in kinds


def along_rows(x: Any, kind: str) -> Any:
    """The array whose last axis it reduces in this way, or None. It may have been broadcast again since."""
    node: Any = getattr(unexpanded(x), "node", None)
    if not reduces(node, kind) or node.correction:
        return None
    (source,) = node.inputs
    is_aligned = len(x.shape) == len(source.shape) and node.axes == (len(source.shape) - 1,)
    return source if is_aligned else None
