"""The handlers, by family of operator."""

from __future__ import annotations

from ...graph.nodes import Value
from ..table import handler
from ..translation import Translation


@handler("Add", "Mul", since=7)
def arithmetic(t: Translation, a: Value, b: Value) -> Value:
    return t.graph.map(t.node.op.lower(), a, b)


@handler("Expand", host=["shape"])
def expand(t: Translation, x: Value, shape: list[int]) -> Value:
    from ...graph.views import broadcast_shapes

    return t.graph.expand(x, broadcast_shapes([x.shape, tuple(shape)]))
