"""Interpolation at any coordinates, as a gather of the nearest cells and their weighted sum."""

from __future__ import annotations

import math
from typing import NamedTuple

from .builder import Graph
from .indexing import gather, take
from .nodes import Value
from .reductions import reduced


class Filter(NamedTuple):
    sharpness: float | None = None  # the `a` of Keys's cubic, or None for a linear filter
    width: float = 1  # it is stretched so many times, against aliasing

    def taps(self, graph: Graph, places: Value) -> tuple[Value, Value]:
        """The cells around each place and their weights, along a new last axis."""
        a, step, places = self.sharpness, graph.map, graph.reshape(places, (*places.shape, 1))
        reach = math.ceil(self.width * (1 if a is None else 2))
        cells = step("add", step("floor", places), step("sub", graph.positions(2 * reach), reach - 1))
        d = step("abs", step("truediv", step("sub", cells, places), self.width))
        if a is None:
            return cells, step("relu", step("sub", 1.0, d))
        near = step("add", step("mul", step("square", d), step("linear", d, a + 2, -a - 3)), 1.0)
        far = step("mul", step("linear", d, a, -a), step("square", step("relu", step("sub", 2.0, d))))
        return cells, step("select", step("le", d, 1.0, dtype="bool"), near, far, dtype=d.dtype)


def is_inside(graph: Graph, places: Value, size: int) -> Value:
    return graph.map("eq", places, graph.map("clamp", places, 0, size - 1), dtype="bool")


def nearest_index(graph: Graph, cells: Value, size: int) -> Value:
    """Of whole floats, which may lie beyond the edges or be NaN."""
    return graph.map("clamp", graph.cast(graph.map("fmin", cells, size), "int64"), 0, size - 1)


def interpolate(graph: Graph, x: Value, axis: int, places: Value, by: Filter, skips_outside: bool) -> Value:
    """At a vector of places along one axis. Cells beyond an edge repeat it, unless it `skips_outside`."""
    size, (cells, weights) = x.shape[axis], by.taps(graph, places)
    if skips_outside:
        weights = graph.map("mul", weights, is_inside(graph, cells, size))
    if skips_outside or by.width != 1:
        weights = graph.map("truediv", weights, reduced(graph, weights, "sum", (1,), keep=True))
    weights = graph.reshape(weights, (*weights.shape, *[1] * (len(x.shape) - axis - 1)))
    terms = graph.map("mul", weights, take(graph, x, axis, nearest_index(graph, cells, size), wraps=False))
    return reduced(graph, terms, "sum", (axis + 1,), keep=False)


def _reflected(graph: Graph, places: Value, size: int, margin: float) -> Value:
    """Into the cells, by mirrors that stand so far beyond the first and the last."""
    if not (length := size - 1 + 2 * margin):
        return graph.map("mul", places, 0.0)
    folded = graph.map("mod", graph.map("add", places, margin), 2 * length)
    return graph.map("sub", length - margin, graph.map("abs", graph.map("sub", folded, length)))


def sample(
    graph: Graph, x: Value, places: list[Value], by: Filter | None, border: str, margin: float
) -> Value:
    """An image at `places`, which has an array of (batch, ...) for each spatial axis. No filter is nearest.

    `border` is "zeros", "border", or "reflection" by mirrors with this `margin`.
    """
    rank, points, indices, factors = len(places), places[0].shape, [], []
    for axis, (at, size) in enumerate(zip(places, x.shape[2:], strict=True)):
        cells, weights = by.taps(graph, at) if by else (graph.map("rint", at), None)
        shape = (*points, *(cells.shape[-1] if by and a == axis else 1 for a in range(rank)))
        cells = graph.reshape(
            _reflected(graph, cells, size, margin) if border == "reflection" else cells, shape
        )
        indices.append(nearest_index(graph, cells, size))
        factors += [graph.reshape(weights, shape)] if weights else []
        factors += [is_inside(graph, cells, size)] if border == "zeros" else []
    terms = gather(graph, x, [graph.along(graph.positions(points[0]), 0, len(shape)), None, *indices], False)
    for factor in (graph.reshape(f, (*f.shape, 1)) for f in factors):
        is_mask = factor.dtype == "bool"
        terms = (
            graph.map("select", factor, terms, 0, dtype=terms.dtype)
            if is_mask
            else graph.map("mul", factor, terms)
        )
    y = reduced(graph, terms, "sum", tuple(range(len(points), len(shape))), keep=False)
    return graph.permute(y, [0, len(points), *range(1, len(points))])
