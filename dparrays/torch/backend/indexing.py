"""ATen's operators that read or write at an index, and its scans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...graph import indexing
from ...graph.nodes import Value
from ...graph.scans import scan
from ...graph.views import Slice
from .sizes import Unsupported
from .translation import Translation, aten, rule

Indices = Sequence[Value | None]
_COMBINING = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def _check(x: Value, *indices: Value | None) -> None:
    if not x.shape or not x.size or any(index.dtype not in ("int32", "int64") for index in indices if index):
        raise Unsupported("it has no axis or no elements, or a mask for an index")


def _along(t: Translation, x: Value, dim: int, index: Value) -> Indices:
    _check(x, index)
    return [*[None] * (dim % len(x.shape)), t.graph.reshape(index, [index.size])]


def _filled(t: Translation, x: Value, value: Any) -> Value:
    return value if isinstance(value, Value) else t.graph.full((), value, x.dtype)


@rule(aten.embedding)
def _embedding(t: Translation, weight: Value, index: Value, *_for_the_gradient: Any) -> Value:
    _check(weight, index)
    return indexing.take(t.graph, weight, 0, index, wraps=False)


@rule(aten.embedding_dense_backward)
def _embedding_backward(
    t: Translation, grad: Value, index: Value, rows: int, padding: int, by_count: bool
) -> Value:
    graph, zeros = t.graph, t.graph.full(t.result.shape, 0.0, grad.dtype)
    _check(zeros, index)
    if by_count:
        counts = indexing.take(graph, indexing.bincount(graph, index, None, rows), 0, index)
        grad = graph.map("truediv", grad, graph.reshape(counts, (*index.shape, 1)))
    counted = graph.map("ne", index, padding, dtype="bool") if padding >= 0 else None
    return indexing.scatter(graph, zeros, [index], grad, "add", wraps=False, where=counted)


@rule(aten.index_select.default)
def _index_select(t: Translation, x: Value, dim: int, index: Value) -> Value:
    return indexing.gather(t.graph, x, _along(t, x, dim, index), wraps=False)


@rule(aten.index.Tensor, aten._unsafe_index)
def _index(t: Translation, x: Value, indices: Indices) -> Value:
    _check(x, *indices)
    return indexing.gather(t.graph, x, indices)


@rule(aten.gather.default)
def _gather(t: Translation, x: Value, dim: int, index: Value, **_options: Any) -> Value:
    _check(x, index)
    if len(index.shape) != len(x.shape):
        raise Unsupported("it has no axis")
    sizes = [x.shape[axis] if axis == dim % len(x.shape) else n for axis, n in enumerate(index.shape)]
    x = t.graph.view(x, Slice.whole(tuple(sizes)))
    return indexing.take_along_axis(t.graph, x, dim, index, wraps=False, error=RuntimeError)


@rule(aten.index_put, aten._unsafe_index_put)
def _index_put(t: Translation, x: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    graph, mask = t.graph, indices[0]
    if len(indices) == 1 and mask and mask.dtype == "bool" and values.size == 1 and not accumulate:
        mask = graph.reshape(mask, [*mask.shape, *[1] * (len(x.shape) - len(mask.shape))])
        return graph.map("select", mask, graph.reshape(values, ()), x, dtype=x.dtype)
    _check(x, *indices)
    return indexing.scatter(graph, x, indices, values, "add" if accumulate else "set")


@rule(aten.index_copy.default)
def _index_copy(t: Translation, x: Value, dim: int, index: Value, source: Value) -> Value:
    return indexing.scatter(t.graph, x, _along(t, x, dim, index), source, wraps=False)


@rule(aten.index_add.default)
def _index_add(t: Translation, x: Value, dim: int, index: Value, source: Value, *, alpha: float = 1) -> Value:
    terms = t.graph.map("mul", source, alpha)
    return indexing.scatter(t.graph, x, _along(t, x, dim, index), terms, "add", wraps=False)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(t: Translation, x: Value, dim: int, index: Value, value: Any) -> Value:
    return indexing.scatter(t.graph, x, _along(t, x, dim, index), _filled(t, x, value))


@rule(aten.scatter.src, aten.scatter.value)
def _scatter(t: Translation, x: Value, dim: int, index: Value, source: Any, combine: str = "set") -> Value:
    _check(x, index)
    graph, source = t.graph, _filled(t, x, source)
    if len(index.shape) != len(x.shape) or not index.size:
        raise Unsupported("its index has no axis or no elements")
    source = graph.view(source, Slice.whole(index.shape)) if source.shape else source
    indices = indexing.along_axis(graph, index.shape, dim, index)
    return indexing.scatter(graph, x, indices, source, combine, wraps=False, error=RuntimeError)


rule(aten.scatter_add.default)(functools.partial(_scatter, combine="add"))


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    t: Translation, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in _COMBINING or not include_self:
        raise Unsupported("it counts its terms")
    return _scatter(t, x, dim, index, source, _COMBINING[reduce])


def _running(combine: str, t: Translation, x: Value, dim: int, **_type: Any) -> Value:
    _check(x)
    return scan(t.graph, t.graph.cast(x, t.result.dtype), combine, dim % len(x.shape))


rule(aten.cumsum.default)(functools.partial(_running, "add"))
rule(aten.cumprod.default)(functools.partial(_running, "mul"))
