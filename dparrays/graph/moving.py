"""Functions that only move elements, as views and concatenations."""

from __future__ import annotations

from .builder import Graph
from .nodes import Value


def roll(graph: Graph, x: Value, shift: int, axis: int) -> Value:
    size = x.shape[axis]
    if not size or not shift % size:
        return x
    start = size - shift % size
    return graph.concatenate([graph.cut(x, axis, slice(start, None)), graph.cut(x, axis, slice(start))], axis)
