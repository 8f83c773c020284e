"""What all gradient rules have in common.

A rule takes the graph, a node, its result's gradient and the `active` values, which depend on the sources.
It yields each active operand with what flows to it, in that operand's shape.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import TypeAlias

from ...layout import Shape
from ..builder import Graph
from ..nodes import Value
from ..reductions import reduced

Active: TypeAlias = Container[Value]
Flows: TypeAlias = Iterator[tuple[Value, Value]]


class NoRuleError(Exception):
    """A gradient flows into something that has no rule. The argument names that."""

    line = ""  # of its node


def summed_to(graph: Graph, grad: Value, shape: Shape) -> Value:
    """Undoes the broadcasting of an array of this shape."""
    padded = (1,) * (len(grad.shape) - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != grad.shape[axis])
    return graph.reshape(reduced(graph, grad, "sum", axes, keep=True) if axes else grad, shape)
