"""New arrays. Python may have their data, and the graph gets a formula for a large one."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import numpy_type, type_name
from ..graph.nodes import Value, dense
from ..layout import Shape
from .arrays import Traced
from .functions import astype, concatenate, order_like
from .literals import TYPES
from .objects import leaves, mapped
from .scalars import TracedFloat, known
from .table import offered

if TYPE_CHECKING:
    from .tracer import Tracer

_FILLS = {"zeros": 0, "empty": 0, "ones": 1}
NAMES = (
    *(f"{name}{like}" for name in (*_FILLS, "full") for like in ("", "_like")),
    "arange",
    "linspace",
    "eye",
    "identity",
    "tri",
)
_PLACES = {"device", "like", "subok", "sycl_queue", "usm_type"}  # all arrays are on the program's device


def _creator(function: Any, names: str = "") -> Any:
    return offered(function, names, ignored=_PLACES)


def _is_known(thing: Any) -> bool:
    return all(x.is_known if type(x) is Traced else type(x) is not TracedFloat for x in leaves(thing))


def _data(thing: Any) -> Any:
    return mapped(lambda x: x.known if type(x) is Traced else known(x), thing)


def _is_traced(dtype: Any) -> bool:
    return np.dtype(dtype).isnative and type_name(np.dtype(dtype)) in TYPES


def _filled(t: Tracer, shape: Shape, fill: Any, dtype: str, order: Shape | None) -> Any:
    array = Traced(t, None, dense(dtype, shape, order))
    if not _is_known(fill) or dtype == "bfloat16":
        array.write(fill)
        return array
    source, axes = np.empty(np.shape(fill), numpy_type(dtype)), order or range(len(shape))
    np.copyto(source, _data(fill), "unsafe")
    array.write(t.literals.made(source))

    def data() -> Any:
        whole = np.zeros([shape[axis] for axis in axes], source.dtype).transpose(np.argsort(axes))
        if any(source.tobytes()):  # or else its pages are never touched
            whole[...] = source
        return whole

    array.cell.data = functools.cache(data)
    return array


@_creator
def _full(t: Tracer, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    if dtype is None:
        dtype = np.asarray(_data(fill_value)).dtype if _is_known(fill_value) else t.traced(fill_value).dtype
    if not _is_traced(dtype):
        return NotImplemented
    sizes = np.empty(_data(shape), np.dtype([]), order).shape  # type: ignore[call-overload]
    return _filled(
        t, sizes, fill_value, t.type_of(dtype), tuple(range(len(sizes)))[:: -1 if order == "F" else 1]
    )


@_creator
def _full_like(
    t: Tracer, a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Any:
    if (type(a) is np.ndarray and not _is_traced(a.dtype)) or (dtype is not None and not _is_traced(dtype)):
        return NotImplemented
    x = t.traced(a)
    sizes = x.shape if shape is None else np.empty(_data(shape), np.dtype([])).shape
    name = x.layout.dtype if dtype is None else t.type_of(dtype)
    return _filled(t, sizes, fill_value, name, order_like(x, order) if len(sizes) == x.ndim else None)


def _of_number(number: int, t: Tracer, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return _full(t, shape, number, float if dtype is None else dtype, order)


def _like(number: int, t: Tracer, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
    return _full_like(t, a, number, dtype, order, shape=shape)


for _name, _number in _FILLS.items():
    _creator(functools.partial(_of_number, _number), _name)
    _creator(functools.partial(_like, _number), f"{_name}_like")


def _spaced(t: Tracer, count: int, start: Any, step: Any, dtype: str) -> Any:
    """`start + i * step`. The product is rounded before the sum, as in NumPy, since ties may depend on it."""
    graph = t.graph
    offsets = graph.map("mul", graph.cast(graph.positions(count), dtype), step)
    is_fenced = "float" in dtype and not (t.differentiates and isinstance(step, Value))  # it is flat at zero
    return graph.map("add", graph.map("copysign", offsets, step) if is_fenced else offsets, start)


@_creator
def _arange(t: Tracer, *args: Any, **kwargs: Any) -> Any:
    data = np.arange(*_data(args), **_data(kwargs))
    if not _is_traced(data.dtype):
        return data
    if data.size <= t.lessons.most_known or data.dtype not in (np.int32, np.float32, np.float64):
        return t.literals.made(data)  # which finds the formula for a range of int64
    first, step = data[0].item(), (data[1] - data[0]).item()
    return t.literals.made(data, _spaced(t, data.size, first, step, t.type_of(data.dtype)))


@_creator
def _linspace(
    t: Tracer,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
) -> Any:
    ends, count = (start, stop), operator.index(num)
    if count < 2 or np.ndim(start) or np.ndim(stop) or (_is_known(ends) and count <= t.lessons.most_known):
        return NotImplemented
    name = t.common_type([*ends, 0.0])
    if name not in ("float32", "float64") or (dtype is not None and np.dtype(dtype).kind != "f"):
        return NotImplemented
    graph, step = t.graph, np.divide(np.subtract(stop, start, dtype=name), count - bool(endpoint))
    value = _spaced(t, count, t.operand(start, name), t.operand(step, name), name)
    if endpoint:
        is_last = graph.map("eq", graph.positions(count), count - 1, dtype="bool")
        value = graph.map("select", is_last, t.operand(stop, name), value, dtype=name)
    array = Traced.new(t, graph.cast(value, name if dtype is None else t.type_of(dtype)))
    if _is_known(ends):
        array.cell.data = functools.cache(
            functools.partial(np.linspace, *_data(ends), count, endpoint, dtype=dtype)
        )
    return (array, step) if retstep else array


def _band(t: Tracer, test: str, rows: int, columns: int, k: int) -> Any:
    """Compares each element's column with its row plus `k`."""
    graph = t.graph
    row = graph.map("add", graph.along(graph.positions(rows), 0, 2), k)
    return graph.map(test, graph.positions(columns), row, dtype="bool")


def _banded(real: Any, test: str, t: Tracer, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows, columns, offset = map(operator.index, (N, N if M is None else M, k))
    if min(rows, columns) <= 0 or rows * columns <= t.lessons.most_known or not _is_traced(dtype):
        return NotImplemented
    array = astype(t, Traced(t, _band(t, test, rows, columns, offset)), dtype, copy=False)
    array.cell.data = functools.cache(functools.partial(real, rows, columns, offset, dtype))
    return array


_creator(functools.partial(_banded, np.eye, "eq"), "eye")
_creator(functools.partial(_banded, np.tri, "le"), "tri")
_creator(lambda t, n, dtype=float: _banded(np.eye, "eq", t, n, dtype=dtype), "identity")


@offered
def _diag(t: Tracer, v: Any, k: int = 0) -> Any:
    if (x := t.traced(v)).ndim != 1 or k:
        return NotImplemented
    return np.where(Traced(t, _band(t, "eq", x.size, x.size, 0)), x, x.dtype.type())


@offered
def _fill_diagonal(t: Tracer, a: Any, val: Any) -> Any:
    """As a step that fuses, unless that would write all of the caller's array."""
    if (x := t.target(a)).ndim != 2 or np.ndim(val) or x.cell.position is not None:
        return NotImplemented
    return x.write(val, _band(t, "eq", x.shape[0], x.shape[1], 0))


def _stacked(t: Tracer, thing: Any, dtype: Any) -> Any:
    if _is_known(thing) and type(thing) is not Traced:
        return t.literals.made(np.array(_data(thing), dtype))
    if not isinstance(thing, (list, tuple)):
        return astype(t, thing, dtype, copy=False)
    parts = [_stacked(t, member, dtype) for member in thing]
    if len({part.shape for part in parts}) > 1:
        raise ValueError("the members of a list that becomes an array must have one shape")
    return Traced.new(t, concatenate(t, [part[None] for part in parts]).value)


@_creator
def array(
    t: Tracer, object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0
) -> Any:
    if isinstance(object, (list, tuple)):
        if dtype is None:
            dtype = numpy_type(t.common_type([*map(t.traced, leaves(object))]))
        object, copy = _stacked(t, object, dtype), None
    x = t.traced(object)
    x = x[...] if x.is_scalar else x
    y = astype(t, x, x.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    if copy is False and y is not object:
        raise ValueError("unable to avoid a copy while creating an array as requested")
    return y[(None,) * (ndmin - y.ndim)] if ndmin > y.ndim else y


def _asarray(t: Tracer, a: Any, dtype: Any = None, order: str = "K", *, copy: bool | None = None) -> Any:
    return array(t, a, dtype, copy=copy, order=order)


_creator(_asarray, "asarray asanyarray")
_creator(lambda t, a, dtype=None: array(t, a, dtype, copy=None, order="C", ndmin=1), "ascontiguousarray")
_creator(lambda t, a, dtype=None: array(t, a, dtype, copy=None, order="F", ndmin=1), "asfortranarray")
