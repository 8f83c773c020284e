"""ATen's operators that read at an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...graph.nodes import Value
from ...graph.views import Slice, span
from .sizes import Unsupported
from .translation import Translation, aten, rule


def _take(t: Translation, x: Value, axis: int, index: Value, wraps: bool = False) -> Value:
    """The index's axes stand in place of one of x's."""
    if not x.shape or not x.size or "int" not in index.dtype or index.dtype == "uint8":
        raise Unsupported("it has no axis or no elements, or a mask for an index")
    graph, axis = t.graph, axis % len(x.shape)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = graph.permute(x, [*range(axis), *range(axis + 1, len(x.shape)), axis])
    table = graph.reshape(table, [*before, *[1] * len(index.shape), *after, x.shape[axis]])
    return graph.read(table, graph.reshape(index, [*index.shape, *[1] * len(after)]), wraps)


@rule(aten.embedding)
def _embedding(t: Translation, weight: Value, index: Value, *_for_the_gradient: Any) -> Value:
    return _take(t, weight, 0, index)


@rule(aten.index_select.default)
def _index_select(t: Translation, x: Value, dim: int, index: Value) -> Value:
    return _take(t, x, dim, t.graph.reshape(index, [index.size]))


@rule(aten.index.Tensor)
def _index(t: Translation, x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) > 1:
        raise Unsupported("it has several arrays of indices")
    return _take(t, x, *given[0], wraps=True)


@rule(aten.gather.default)
def _gather(t: Translation, x: Value, dim: int, index: Value, **_options: Any) -> Value:
    if not x.shape or len(index.shape) != len(x.shape):
        raise Unsupported("it has no axis")
    graph, axis, rank = t.graph, dim % len(x.shape), len(x.shape)
    x = graph.view(
        x, Slice(tuple(span(0, x.shape[a] if a == axis else n) for a, n in enumerate(index.shape)))
    )
    table = graph.permute(
        graph.reshape(x, [*x.shape, 1]), [rank if a == axis else a for a in range(rank)] + [axis]
    )
    return graph.read(table, index, error=RuntimeError)
