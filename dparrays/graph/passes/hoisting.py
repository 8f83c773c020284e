"""Moves an element-wise step in front of the transposes and reshapes that part it from its producer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...dtypes import HALF_TYPES
from ...scalars.formulas import tables_of
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Value, View
from ..views import Permute, Reshape, is_broadcast
from .matching import converted_from

Path = list[tuple[Permute | Reshape, Permute | Reshape]]  # each view and its inverse, the last view first


def _path_to_producer(value: Value) -> tuple[Path, Value]:
    path: Path = []
    while (
        value.uses == 1 and isinstance(value.node, View) and isinstance(value.node.look, (Permute, Reshape))
    ):
        look, value = value.node.look, value.node.inputs[0]
        path.append((look, look.inverse(value.shape)))
    fusible = value.uses == 1 and isinstance(value.node, (Operation, Elementwise))
    return path if fusible else [], value


def _can_follow(value: Value, path: Path) -> bool:
    """Whether it takes the way back at no further cost.

    What the graph makes has its order chosen later. If that differs, the step would have to copy it too.
    """
    layout = value.layout
    if value.node and not is_broadcast(layout) and not value.constant:
        return True
    for _, inverse in path:
        if not (back := inverse.of(layout)):
            return False
        layout = back
    return True


def _is_wider_sum(node: Elementwise, source: Value) -> bool:
    """No epilogue can take it, and where it stands it may join the norm that follows."""
    narrow = (converted_from(source) or source).dtype in HALF_TYPES
    return narrow and len(node.inputs) > 1 and node.dtypes == ["float32"]


def hoist_over_views(graph: Graph) -> None:
    def back(value: Value, path: Path) -> Value:
        node = value.node
        if value.uses == 1 and isinstance(node, Elementwise) and len(node.inputs) == len(node.outputs) == 1:
            (x,) = (
                node.inputs
            )  # one step of it, such as a slope, goes along and can then join an epilogue too
            if x.shape == value.shape and not value.constant and x.layout.is_dense():
                x = back(x, path)
                return graph.add(replace(node, inputs=[x], shape=x.shape, order=None))[0]
        for _, inverse in path:
            value = graph.view(value, inverse)
        return value

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Elementwise) or len(node.outputs) > 1 or tables_of(node.formula):
            return None
        for value in node.inputs:
            path, source = _path_to_producer(value)
            if (
                path
                and not _is_wider_sum(node, source)
                and source.constant == node.is_constant
                and all(_can_follow(x, path) for x in node.inputs if x is not value)
            ):
                inputs = [source if x is value else back(x, path) for x in node.inputs]
                (result,) = graph.add(replace(node, inputs=inputs, shape=source.shape, order=None))
                for look, _ in reversed(path):
                    result = graph.view(result, look)
                return [result]
        return None

    graph.rewrite(rule)
