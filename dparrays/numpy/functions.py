"""NumPy's functions that a traced function may call. Each takes the tracer before NumPy's arguments."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..dtypes import FLOAT_TYPES, type_name
from ..graph.nodes import Value, dense
from ..graph.reductions import reduced
from ..graph.views import Expand, Slice, same_layout
from ..layout import Shape
from ..ops.linear import LINEAR
from ..problems import BORDERS
from .arrays import FUNCTIONS, Traced
from .mistakes import refusal
from .orders import iterated, result_order

if TYPE_CHECKING:
    from .tracer import Tracer


def _offered(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """Files it under NumPy's name, and refuses the arguments of NumPy's that it lacks."""
    signature, names = inspect.signature(function), names or (function.__name__.lstrip("_"),)

    def checked(*operands: Any, **options: Any) -> Any:
        try:
            signature.bind(*operands, **options)
        except TypeError as error:
            raise refusal(f"numpy.{names[0]} is not supported with these arguments ({error})") from None
        return function(*operands, **options)

    FUNCTIONS.update(dict.fromkeys(names, checked))
    return function


def _type(t: Tracer, dtype: Any) -> str:
    is_swapped = str(dtype).startswith(">")
    return t.usable(str(dtype) if is_swapped else type_name(dtype))


@_offered
def _astype(t: Tracer, x: Any, dtype: Any, *, copy: bool = True) -> Traced:
    array, name = t.traced(x), _type(t, dtype)
    if name == array.layout.dtype and not copy:
        return array
    value = t.graph.cast(array.value, name)
    return Traced.new(t, value, result_order(np.copy, [array.layout]), array.is_scalar)


@_offered
def _copy(t: Tracer, a: Any, order: str = "K") -> Traced:
    x = t.traced(a)
    return Traced.new(t, t.graph.map("identity", x.value), _order_like(x, order))


def _order_like(x: Traced, order: str = "K") -> Shape | None:
    return tuple(range(x.ndim))[::-1] if order == "F" else result_order(np.copy, [x.layout], order=order)


def _iterated(t: Tracer, value: Value, operands: Sequence[Any], may_be_scalar: bool = False) -> Traced:
    layouts = [x.layout for x in operands if type(x) is Traced]
    return Traced.new(t, value, result_order(iterated, layouts), may_be_scalar)


@_offered
def _ravel(t: Tracer, a: Any, order: str = "C") -> Traced:
    x = t.traced(a)
    flat = x.reshape(-1, order=order)
    return flat if same_layout(x.layout, dense(x.layout.dtype, x.shape).strides) else _copy(t, flat)


@_offered
def _where(t: Tracer, condition: Any, x: Any, y: Any) -> Traced:
    given = t.traced(condition), *map(t.number_or_traced, (x, y))
    dtype = t.common_type(given[1:])
    choices = (  # NumPy may wrap an integer that the type cannot hold
        np.where(True, each, np.zeros((), dtype))[()] if type(each) is int and "int" in dtype else each
        for each in given[1:]
    )
    operands = t.graph.cast(given[0].value, "bool"), *(t.operand(each, dtype) for each in choices)
    return _iterated(t, t.graph.map("select", *operands, dtype=dtype), given)


@_offered
def _clip(
    t: Tracer, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    x, low, high = t.traced(a), min if a_min is None else a_min, max if a_max is None else a_max
    if "int" in x.layout.dtype:  # a limit beyond the type's range is none
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    low, high = (None if limit is None else t.number_or_traced(limit) for limit in (low, high))
    y: Any = _astype(t, x, t.common_type([each for each in (x, low, high) if each is not None]), copy=False)
    y = y if low is None else np.maximum(y, low)
    y = y if high is None else np.minimum(y, high)
    return _iterated(t, y.value, (x, low, high), may_be_scalar=True)


@_offered
def _round(t: Tracer, a: Any, decimals: int = 0) -> Any:
    """In NumPy's steps, which take integers through float64."""
    x, power = t.traced(a), 10.0 ** abs(decimals)
    if "int" in x.layout.dtype and decimals >= 0:
        probe = np.zeros(1, int)  # NumPy gave the array itself until version 2.4
        return x if np.round(probe) is probe or x.is_scalar else _copy(t, x)
    if not decimals:
        return np.rint(x)
    y = np.rint(x * power) / power if decimals > 0 else np.rint(x / power) * power
    order = result_order(np.round, [x.layout], decimals=1)
    return Traced.new(t, t.graph.cast(y.value, x.layout.dtype), order, may_be_scalar=True)


def _reduce(
    t: Tracer, kind: str, a: Any, axis: Any, dtype: Any, keepdims: bool, correction: float = 0
) -> Traced:
    x = t.traced(a)
    axis = None if not x.ndim and axis in (0, -1) else axis
    axes, name = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim), x.layout.dtype
    if kind in ("max", "min") and not math.prod(x.shape[axis] for axis in axes):
        raise ValueError(f"numpy.{kind} has no answer for axes {axes} of an array of shape {x.shape}")
    if dtype is None:
        dtype = name if name in FLOAT_TYPES else getattr(np, kind)(np.ones(2, name)).dtype
    value = _astype(t, x, dtype, copy=False).value
    if kind == "mean" and value.dtype not in FLOAT_TYPES:
        count = np.int64(math.prod(x.shape[axis] for axis in axes))
        mean: Traced = _astype(t, _reduce(t, "sum", x, axes, dtype, keepdims) / count, dtype)
        return mean
    if kind == "var" and value.dtype not in FLOAT_TYPES:
        raise refusal(f"numpy.var and numpy.std are not supported in {value.dtype}; give a float type")
    value = reduced(t.graph, value, {"any": "max", "all": "min"}.get(kind, kind), axes, keepdims, correction)
    order = result_order(getattr(np, kind), [x.layout], axis=axes, keepdims=bool(keepdims))
    return Traced.new(t, value, order, may_be_scalar=True)


def _total(
    kind: str, t: Tracer, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Traced:
    return _reduce(t, kind, a, axis, dtype, keepdims)


def _extreme(kind: str, t: Tracer, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _reduce(t, kind, a, axis, bool if kind in ("any", "all") else None, keepdims)


@_offered
def _var(
    t: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    correction: int = 0,
) -> Traced:
    return _reduce(t, "var", a, axis, dtype, keepdims, ddof or correction)


@_offered
def _std(t: Tracer, *operands: Any, **options: Any) -> Any:
    return np.sqrt(FUNCTIONS["var"](t, *operands, **options))


for _kind in ("sum", "mean"):
    _offered(functools.partial(_total, _kind), _kind)
for _kind in ("max", "min"):
    _offered(functools.partial(_extreme, _kind), _kind, f"a{_kind}")
for _kind in ("any", "all"):
    _offered(functools.partial(_extreme, _kind), _kind)


def _product(name: str, t: Tracer, a: Any, b: Any) -> Traced:
    left, right = t.traced(a), t.traced(b)
    dtype = t.common_type([left, right])
    if not left.ndim or right.ndim not in (1, 2) or dtype not in FLOAT_TYPES:
        raise refusal(f"numpy.{name} is supported for floats, with a matrix or a vector on the right")
    weight = _astype(t, right.T if right.ndim == 2 else right[None], dtype, copy=False).value
    x = t.graph.cast(left.value, dtype)
    value = t.graph.call(LINEAR, x=x, weight=weight, precision=t.precision or "float32")
    value = value if right.ndim == 2 else t.graph.reshape(value, left.shape[:-1])
    return Traced.new(
        t, value, result_order(getattr(np, name), [left.layout, right.layout]), may_be_scalar=True
    )


for _kind in ("matmul", "dot"):
    _offered(functools.partial(_product, _kind), _kind)


@_offered
def _concatenate(t: Tracer, arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Traced:
    parts = [t.traced(x) if axis is not None else t.traced(x).reshape(-1) for x in arrays]
    np.concatenate([part.hollow() for part in parts], axis or 0)  # checks the shapes
    name = t.common_type(parts) if dtype is None else _type(t, dtype)
    value = t.graph.concatenate([t.graph.cast(part.value, name) for part in parts], axis or 0)
    return Traced.new(t, value, result_order(_joined, [part.layout for part in parts], axis=axis or 0))


def _joined(*parts: Any, axis: int) -> Any:
    return np.concatenate(parts, axis)


@_offered
def _stack(t: Tracer, arrays: Sequence[Any], axis: int = 0) -> Any:
    return _concatenate(t, [FUNCTIONS["expand_dims"](t, x, axis) for x in arrays], axis)


@_offered
def _pad(
    t: Tracer, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Traced:
    x = t.traced(array)
    if isinstance(pad_width, dict):
        raise refusal("numpy.pad is not supported with a dict; give a pair of widths for each axis")
    if type(constant_values) is int and "int" in x.layout.dtype:  # NumPy may wrap it
        constant_values = np.pad(np.zeros(0, x.dtype), 1, constant_values=constant_values)[0]
    widths, fill = (
        np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)),
        t.operand(constant_values, x.layout.dtype),
    )
    if mode not in ("constant", *BORDERS[1:]) or isinstance(fill, Value):
        raise refusal(
            f"numpy.pad is supported with one constant, or in the modes {', '.join(BORDERS[1:])}",
            constant_values,
        )
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must hold integers that are not negative, not {pad_width}")
    value = t.graph.pad(x.value, [tuple(pair) for pair in widths.tolist()], mode, fill)
    return Traced.new(t, value, result_order(np.pad, [x.layout], pad_width=1))


@_offered
def _repeat(t: Tracer, a: Any, repeats: int, axis: int | None = None) -> Any:
    x = t.traced(a) if axis is not None and t.traced(a).ndim else t.traced(a).reshape(-1)
    at = normalize_axis_index(axis or 0, x.ndim)
    if not isinstance(repeats, (int, np.integer)):
        raise refusal("numpy.repeat is supported with one count for all elements", repeats)
    head, size, tail, repeats = x.shape[:at], x.shape[at], x.shape[at + 1 :], int(repeats)
    spread = _broadcast_to(t, x.reshape(*head, size, 1, *tail), (*head, size, repeats, *tail))
    return _copy(t, spread.reshape(*head, size * repeats, *tail), "C")


@_offered
def _broadcast_to(t: Tracer, array: Any, shape: Any) -> Traced:
    return t.traced(array).seen(Expand(np.broadcast_to(t.traced(array).hollow(), shape).shape))


@_offered
def _flip(t: Tracer, m: Any, axis: Any = None) -> Traced:
    x = t.traced(m)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim))]


@_offered
def _full_like(t: Tracer, a: Any, fill_value: Any, dtype: Any = None) -> Traced:
    x = t.traced(a)
    name = x.layout.dtype if dtype is None else _type(t, dtype)
    y = Traced.new(t, t.graph.full(x.shape, 0, name), _order_like(x))
    y[...] = fill_value
    return y


def _reshaping(name: str, t: Tracer, a: Any, *operands: Any, **options: Any) -> Traced:
    if options.get("order", "C") != "C":
        raise refusal(f"numpy.{name} is supported in C order only")
    x, copy = t.traced(a), options.pop("copy", None)
    return x.reshape(getattr(np, name)(x.hollow(), *operands, **options).shape, copy=copy)


def _transposing(name: str, t: Tracer, a: Any, *operands: Any, **options: Any) -> Traced:
    numbered = np.empty(range(t.traced(a).ndim))  # each axis has its number for a size
    return t.traced(a).transpose(getattr(np, name)(numbered, *operands, **options).shape)


def _splitting(name: str, t: Tracer, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    x = t.traced(ary)
    parts = getattr(np, name)(np.arange(x.shape[axis]), indices_or_sections)
    return [x.seen(Slice.along(x.shape, axis, range(p[0], p[-1] + 1) if p.size else range(0))) for p in parts]


def _filling(number: float, t: Tracer, a: Any, dtype: Any = None) -> Any:
    return _full_like(t, a, number, dtype)


def _asking(name: str, t: Tracer, a: Any, *operands: Any) -> Any:
    return getattr(np, name)(t.traced(a).hollow(), *operands)


for _function, _names in (
    (_reshaping, "reshape squeeze expand_dims"),
    (_transposing, "transpose swapaxes moveaxis matrix_transpose"),
    (_splitting, "split array_split"),
    (_asking, "shape ndim size"),
):
    for _kind in _names.split():
        _offered(functools.partial(_function, _kind), _kind)
for _kind, _number in (("zeros_like", 0), ("empty_like", 0), ("ones_like", 1)):
    _offered(functools.partial(_filling, _number), _kind)
