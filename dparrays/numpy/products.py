"""NumPy's products."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph import products
from ..graph.complexes import PART_TYPES, multilinear
from ..graph.nodes import Value
from ..layout import Shape
from .arrays import Traced
from .masks import Masked, contracted
from .orders import result_order
from .table import offered

if TYPE_CHECKING:
    from .tracer import Tracer


def _product(
    t: Tracer,
    product: Callable[..., Value],
    operands: Sequence[Traced],
    dtype: Any = None,
    order: Shape | None = None,
) -> Traced:
    name = t.common_type(operands) if dtype is None else t.type_of(dtype)
    values = [t.value(x, name if x.is_complex else PART_TYPES.get(name, name)) for x in operands]
    value = multilinear(t.graph, functools.partial(product, precision=t.precision or "float32"), *values)
    return Traced.new(t, t.value(Traced(t, value), name), order, may_be_scalar=True)


@offered
def _matmul(t: Tracer, a: Any, b: Any, *, dtype: Any = None) -> Any:
    if Masked in (type(a), type(b)):
        return contracted(t, a, b)
    operands = t.traced(a), t.traced(b)
    y = _product(t, functools.partial(products.matmul, t.graph), operands, dtype)
    return y if y.ndim < 3 else Traced.new(t, y.value, result_order(np.matmul, [x.layout for x in operands]))


@offered
def _tensordot(t: Tracer, a: Any, b: Any, axes: Any = 2) -> Any:
    pairs = [np.atleast_1d(np.asarray(each)).tolist() for each in axes] if np.iterable(axes) else int(axes)
    product = functools.partial(products.tensordot, t.graph, axes=pairs)
    return _product(t, product, (t.traced(a), t.traced(b)))[...]


def _over_last(axis: int, t: Tracer, a: Any, b: Any) -> Any:
    """The sum over the last axis of `a`, and this one of `b`."""
    if Masked in (type(a), type(b)):
        return contracted(t, a, b) if axis == -2 else NotImplemented
    x, y = t.traced(a), t.traced(b)
    if not x.ndim or not y.ndim:
        return x * y
    result = _tensordot(t, x, y, ([-1], [max(axis, -y.ndim)]))
    return result if result.ndim else result[()]


offered(functools.partial(_over_last, -2), "dot")
offered(functools.partial(_over_last, -1), "inner")
offered(lambda t, a, b: _matmul(t, t.traced(a).ravel().conj(), t.traced(b).ravel()), "vdot")
offered(lambda t, a, b: _matmul(t, a, t.traced(b)[..., None])[..., 0], "matvec")
offered(lambda t, a, b: _matmul(t, t.traced(a).conj()[..., None, :], b)[..., 0, :], "vecmat")


@offered
def _vecdot(t: Tracer, a: Any, b: Any, *, axis: int = -1) -> Any:
    x, y = (t.traced(np.moveaxis(each, axis, -1)) for each in (a, b))
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"vecdot needs vectors of one length, not {x.shape[-1]} and {y.shape[-1]}")
    return _einsum(t, "...i,...i", x.conj(), y)


@offered
def _cross(t: Tracer, a: Any, b: Any) -> Any:
    """NumPy's own code writes in place, which would not fuse."""
    x, y = t.traced(a), t.traced(b)
    if x.shape[-1:] != (3,) or y.shape[-1:] != (3,):
        return NotImplemented
    parts = [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return Traced.new(t, t.traced(np.stack(parts, -1)).value)


def _letters(axes: Any) -> str:
    return "".join(
        "..." if axis is ... else (string.ascii_uppercase + string.ascii_lowercase)[axis] for axis in axes
    )


@offered
def _einsum(t: Tracer, *given: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if isinstance(given[0], str):
        subscripts, arrays = given[0], given[1:]
    else:
        arrays, output = given[:-1:2], f"->{_letters(given[-1])}" if len(given) % 2 else ""
        subscripts = ",".join(map(_letters, given[1::2])) + output
    operands = [t.traced(x) for x in arrays]
    if len(operands) == 1 and dtype is None:
        probe = np.zeros((2,) * operands[0].ndim)
        if np.may_share_memory(np.einsum(subscripts, probe), probe):
            return NotImplemented  # a view, which is found as any other function's is
    return _product(t, functools.partial(products.einsum, t.graph, subscripts), operands, dtype)


@offered
def _trace(t: Tracer, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(t.traced(a), offset, axis1, axis2).sum(-1, dtype)
