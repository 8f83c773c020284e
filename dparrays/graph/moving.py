"""Functions that only move elements, as views and concatenations."""

from __future__ import annotations

from collections.abc import Sequence

from ..layout import Shape
from .builder import Graph
from .indexing import take
from .nodes import Value


def resized(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """The shape with these sizes in place of one axis."""
    return *shape[:axis], *sizes, *shape[axis:][1:]


def roll(graph: Graph, x: Value, shift: int, axis: int) -> Value:
    size = x.shape[axis]
    if not size or not shift % size:
        return x
    start = size - shift % size
    return graph.concatenate([graph.cut(x, axis, slice(start, None)), graph.cut(x, axis, slice(start))], axis)


def flip(graph: Graph, x: Value, axis: int) -> Value:
    return graph.cut(x, axis, slice(None, None, -1))


def pick(graph: Graph, x: Value, axis: int, index: int) -> Value:
    """One position, without its axis."""
    return graph.reshape(graph.cut(x, axis, slice(index, index + 1 or None)), resized(x.shape, axis))


def stack(graph: Graph, parts: Sequence[Value], axis: int) -> Value:
    axis %= len(parts[0].shape) + 1
    return graph.concatenate([graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def tile(graph: Graph, x: Value, repeats: Sequence[int]) -> Value:
    pairs = list(zip(repeats, [*[1] * (len(repeats) - len(x.shape)), *x.shape], strict=True))
    spaced = graph.reshape(x, [n for _, size in pairs for n in (1, size)])
    spread = graph.expand(spaced, [n for pair in pairs for n in pair])
    return graph.reshape(spread, [count * size for count, size in pairs])


def repeat(graph: Graph, x: Value, count: int, axis: int) -> Value:
    """Each element so many times in a row."""
    size = x.shape[axis]
    spread = graph.expand(
        graph.reshape(x, resized(x.shape, axis, size, 1)), resized(x.shape, axis, size, count)
    )
    return graph.reshape(spread, resized(x.shape, axis, size * count))


def pad_along(graph: Graph, x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    rank = len(x.shape)
    return graph.pad(x, [(before, after) if a == axis % rank else (0, 0) for a in range(rank)], fill=fill)


def windows(
    graph: Graph, x: Value, axis: int, count: int, size: int, stride: int, dilation: int = 1
) -> Value:
    """An axis becomes two: so many windows, and their cells. `fold_positions` makes a view of it."""
    starts = graph.map("mul", graph.along(graph.positions(count), 0, 2), stride)
    return take(
        graph, x, axis, graph.map("add", starts, graph.map("mul", graph.positions(size), dilation)), False
    )
