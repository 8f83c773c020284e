"""Operators that read or write at indices."""

from __future__ import annotations

from typing import Any

from ...graph import indexing
from ...graph.moving import pick
from ...graph.nodes import Assembly, Value
from ...graph.passes.positions import region_of
from ..table import Unsupported, handler
from ..translation import Translation
from .common import axis_in, chosen, scalar

_COMBINING = {"none": "set", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def _coordinates(t: Translation, indices: Value) -> list[Value]:
    """Exporters concatenate them, and their own forms tell more."""
    if not indices.shape[-1]:
        raise Unsupported("its indices have no coordinates")
    parts = indices.node.inputs if isinstance(indices.node, Assembly) and not indices.node.overlaps else []
    if parts and all(x.shape == (*indices.shape[:-1], 1) for x in parts):
        return [t.graph.reshape(x, x.shape[:-1]) for x in parts]
    return [pick(t.graph, indices, -1, at) for at in range(indices.shape[-1])]


def _positions(t: Translation, x: Value, axis: int, rank: int) -> Value:
    return t.graph.along(t.graph.positions(x.shape[axis]), axis, rank)


@handler("Gather")
def gather(t: Translation, x: Value, indices: Value, axis: int = 0) -> Value:
    axis, at = axis_in(axis, len(x.shape)), t.number(indices)
    if at is None or not -x.shape[axis] <= at < x.shape[axis]:
        return indexing.take(t.graph, x, axis, indices)
    return t.graph.reshape(
        pick(t.graph, x, axis, at), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    )


@handler("GatherElements")
def gather_elements(t: Translation, x: Value, indices: Value, axis: int = 0) -> Value:
    axis = axis_in(axis, len(x.shape))
    for other, (most, size) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis and size > most:
            raise ValueError(f"the indices have {size} elements along axis {other}, but the data has {most}")
        x = x if other == axis else t.graph.cut(x, other, slice(size))
    return indexing.take_along_axis(t.graph, x, axis, indices)


@handler("GatherND")
def gather_nd(t: Translation, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    batch = [_positions(t, x, axis, len(indices.shape) - 1) for axis in range(batch_dims)]
    return indexing.gather(t.graph, x, [*batch, *_coordinates(t, indices)])


@handler("Scatter", "ScatterElements")
def scatter(
    t: Translation, x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    places = indexing.along_axis(t.graph, indices.shape, axis_in(axis, len(x.shape)), indices)
    return indexing.scatter(t.graph, x, places, updates, chosen(_COMBINING, reduction))


@handler("ScatterND")
def scatter_nd(t: Translation, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    places = _coordinates(t, indices)
    if (
        updates.shape != (wanted := (*indices.shape[:-1], *x.shape[len(places) :]))
        or updates.dtype != x.dtype
    ):
        raise ValueError(f"the updates must be {x.dtype} of shape {wanted}")
    if reduction == "none" and (region := region_of(x.shape, places)):  # as `x[:, 0] = y` is exported
        return t.graph.overlay(x, region, t.graph.reshape(updates, region.shape))
    return indexing.scatter(t.graph, x, places, updates, chosen(_COMBINING, reduction))


@handler("TensorScatter")
def write_cache(
    t: Translation,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    graph, rank, axis = t.graph, axis_in(axis, len(cache.shape)) + 1, axis_in(axis, len(cache.shape))
    *others, places = (_positions(t, update, a, rank) for a in range(rank))
    places = graph.map("add", places, graph.along(starts, 0, rank)) if starts else places
    if chosen({"linear": False, "circular": True}, mode):
        places = graph.map("mod", places, cache.shape[axis])
    return indexing.scatter(graph, cache, [*others, places], update, wraps=False)


@handler("ReverseSequence")
def reverse_sequence(
    t: Translation, x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    graph, steps = t.graph, _positions(t, x, time_axis, len(x.shape))
    mirrored = graph.map("sub", graph.along(graph.map("sub", lengths, 1), batch_axis, len(x.shape)), steps)
    places = graph.map("select", graph.map("ge", mirrored, 0, dtype="bool"), mirrored, steps, dtype="int64")
    return indexing.take_along_axis(graph, x, time_axis, places)


@handler("OneHot", host=["depth"])
def one_hot(t: Translation, indices: Value, depth: Any, values: Value, axis: int = -1) -> Value:
    graph, depth, axis = t.graph, int(scalar(depth)), axis_in(axis, len(indices.shape) + 1)
    indices = graph.reshape(graph.cast(indices, "int64"), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    gaps = graph.map("sub", graph.along(graph.positions(depth), axis, len(indices.shape)), indices)
    is_hot = graph.map("bitwise_or", *(graph.map("eq", gaps, gap, dtype="bool") for gap in (0, depth)))
    off, on = _coordinates(t, values)
    return graph.map("select", is_hot, on, off, dtype=values.dtype)
