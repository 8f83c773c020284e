"""NumPy's functions that convert, choose, view and move elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..graph import complexes
from ..graph.complexes import PART_TYPES, each, parts
from ..graph.moving import roll
from ..graph.nodes import Value, dense
from ..graph.views import Expand, same_layout
from ..layout import Shape, memory_order
from ..problems import BORDERS
from .arrays import Traced
from .objects import leaves
from .orders import result_order
from .table import offered
from .ufuncs import iterated_result

if TYPE_CHECKING:
    from .tracer import Tracer


def order_like(x: Traced, order: str = "K") -> Shape | None:
    return tuple(range(x.ndim))[::-1] if order == "F" else result_order(np.copy, [x.layout], order=order)


def _lies_in(x: Traced, order: str) -> bool:
    return order == "K" or (order != "F" and x.flags.c_contiguous) or (order != "C" and x.flags.f_contiguous)


def _check_cast(x: Traced, dtype: Any, casting: Any) -> None:
    if (
        casting != "unsafe"
        and "bfloat16" not in (x.layout.dtype, dtype)
        and not np.can_cast(x.dtype, dtype, casting)
    ):
        raise TypeError(f"cannot cast an array from {x.dtype} to {dtype} according to the rule {casting!r}")


@offered
def astype(
    t: Tracer,
    x: Any,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Traced:
    array, name = t.traced(x), t.type_of(dtype)
    _check_cast(array, name, casting)
    if name == array.layout.dtype and not copy and _lies_in(array, order):
        return array
    return Traced.new(
        t, complexes.cast(t.graph, array.value, name), order_like(array, order), array.is_scalar
    )


@offered
def _copy(t: Tracer, a: Any, order: str = "K", subok: bool = False) -> Traced:
    x = t.traced(a)
    return Traced.new(t, each(t.graph.map, "identity", x.value), order_like(x, order))


@offered
def _ravel(t: Tracer, a: Any, order: str = "C") -> Traced:
    x = t.traced(a)
    flat = x.transpose(memory_order(x.layout)).reshape(-1) if order == "K" else x.reshape(-1, order=order)
    return flat if same_layout(flat.layout, dense(x.layout.dtype, flat.shape).strides) else _copy(t, flat)


@offered
def _where(t: Tracer, condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        return NotImplemented if choices else np.nonzero(condition)
    given = t.traced(condition), *map(t.number_or_traced, choices)
    dtype = t.common_type(given[1:])
    wrapped = (  # NumPy may wrap an integer that the type cannot hold
        np.where(True, x, np.zeros((), dtype))[()] if type(x) is int and "int" in dtype else x
        for x in given[1:]
    )
    operands = t.operand(given[0], "bool"), *(t.operand(x, dtype) for x in wrapped)
    value = each(t.graph.map, "select", *operands, dtype=PART_TYPES.get(dtype, dtype))
    return iterated_result(t, each(t.graph.expand, value, np.broadcast_shapes(*map(np.shape, given))), given)


@offered
def _clip(
    t: Tracer, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    x, low, high = t.traced(a), min if a_min is None else a_min, max if a_max is None else a_max
    if "int" in x.layout.dtype:  # a limit beyond the type's range is none
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    low, high = (None if limit is None else t.number_or_traced(limit) for limit in (low, high))
    y: Any = astype(t, x, t.common_type([limit for limit in (x, low, high) if limit is not None]))
    for limit, extreme in ((low, np.maximum), (high, np.minimum)):
        if limit is not None:  # at a limit it keeps all of its gradient, where `extreme` would share it
            y = np.where(y == limit, y, extreme(y, limit)) if t.differentiates else extreme(y, limit)
    return iterated_result(t, y.value, (x, low, high), may_be_scalar=True)


def flat_at_zero(t: Tracer, y: Any) -> Any:
    """For what a root is taken of. At zero its gradient is then zero, as that of PyTorch's `std` is."""
    return np.where(y == 0, 0, y)[()] if t.differentiates else y


def _round(t: Tracer, a: Any, decimals: int = 0) -> Any:
    """In NumPy's steps, which take integers through float64."""
    x, power = t.traced(a), 10.0 ** abs(decimals)
    if "int" in x.layout.dtype and decimals >= 0:
        probe = np.zeros(1, int)  # NumPy gave the array itself until version 2.4
        return x if np.round(probe) is probe or x.is_scalar else _copy(t, x)
    if not decimals:
        return np.rint(x)
    y = t.traced(np.rint(x * power) / power if decimals > 0 else np.rint(x / power) * power)
    order = result_order(np.round, [x.layout], decimals=1)
    return Traced.new(t, complexes.cast(t.graph, y.value, x.layout.dtype), order, may_be_scalar=True)


offered(_round, "round around")
offered(lambda t, val: t.traced(val).real, "real")
offered(lambda t, val: t.traced(val).imag, "imag")


@offered
def concatenate(
    t: Tracer, arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None, casting: str = "same_kind"
) -> Traced:
    given, axis = [t.traced(x) if axis is not None else t.traced(x).reshape(-1) for x in arrays], axis or 0
    np.concatenate([x.hollow() for x in given], axis)  # checks the shapes
    name = t.common_type(given) if dtype is None else t.type_of(dtype)
    for x in given:
        _check_cast(x, name, casting)
    value = each(lambda *values: t.graph.concatenate(values, axis), *(t.value(x, name) for x in given))
    return Traced.new(t, value, result_order(_joined, [x.layout for x in given], axis=axis))


def _joined(*arrays: Any, axis: int) -> Any:
    return np.concatenate(arrays, axis)


def _listed(join: Any, t: Tracer, key: Any) -> Any:
    """`r_` or `c_`, of arrays and numbers."""
    items = key if type(key) is tuple else (key,)
    if any(isinstance(x, (str, slice)) for x in items):
        return NotImplemented
    return join([Traced.new(t, t.value(x, t.common_type(items))) for x in items])


offered(functools.partial(_listed, lambda arrays: np.concatenate([*map(np.atleast_1d, arrays)])), "r_")
offered(
    functools.partial(
        _listed, lambda arrays: np.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in arrays], -1)
    ),
    "c_",
)


@offered
def _roll(t: Tracer, a: Any, shift: Any, axis: Any = None) -> Any:
    x = t.traced(a)
    if any(type(count) is Traced and not count.is_known for count in leaves(shift)):
        return NotImplemented
    if axis is None:
        return _roll(t, x.ravel(), shift, 0).reshape(x.shape)
    shifts = dict.fromkeys(range(x.ndim), 0)
    for count, at in np.broadcast(
        np.asarray(shift), normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    ):
        shifts[at] += int(count)
    value = x.value
    for at, count in shifts.items():
        value = each(roll, t.graph, value, count, at)
    return Traced.new(t, value, order_like(x))


@offered
def _pad(t: Tracer, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    x = t.traced(array)
    if isinstance(pad_width, dict) or mode not in ("constant", *BORDERS[1:]) or np.ndim(constant_values):
        return NotImplemented
    if type(constant_values) is int and "int" in x.layout.dtype:  # NumPy may wrap it
        constant_values = np.pad(np.zeros(0, x.dtype), 1, constant_values=constant_values)[0]
    widths, fill = (
        np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)),
        t.operand(constant_values, x.layout.dtype),
    )
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must hold integers that are not negative, not {pad_width}")
    if any(isinstance(part, Value) for part in parts(fill)):
        return NotImplemented
    value = each(t.graph.pad, x.value, [tuple(pair) for pair in widths.tolist()], mode, fill)
    return Traced.new(t, value, result_order(np.pad, [x.layout], pad_width=1))


@offered
def _repeat(t: Tracer, a: Any, repeats: Any, axis: int | None = None) -> Any:
    x = t.traced(a) if axis is not None and t.traced(a).ndim else t.traced(a).reshape(-1)
    at, counts = normalize_axis_index(axis or 0, x.ndim), np.asarray(repeats)
    if counts.size != 1:
        return np.take(x, np.repeat(np.arange(x.shape[at]), counts), at)
    head, size, tail, count = x.shape[:at], x.shape[at], x.shape[at + 1 :], int(counts.item())
    spread = _broadcast_to(t, x.reshape(*head, size, 1, *tail), (*head, size, count, *tail))
    return _copy(t, spread.reshape(*head, size * count, *tail), "C")


@offered
def _broadcast_to(t: Tracer, array: Any, shape: Any, subok: bool = False) -> Traced:
    return t.traced(array).seen(Expand(np.broadcast_to(t.traced(array).hollow(), shape).shape))


@offered
def _broadcast_arrays(t: Tracer, *args: Any, subok: bool = False) -> tuple[Traced, ...]:
    arrays = [t.traced(x) for x in args]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape and not x.is_scalar else _broadcast_to(t, x, shape) for x in arrays)


@offered
def _reshape(t: Tracer, a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Traced:
    return t.traced(a).reshape(shape, order=order, copy=copy)


@offered
def _squeeze(t: Tracer, a: Any, axis: Any = None) -> Traced:
    return t.traced(a).reshape(t.traced(a).hollow().squeeze(axis).shape)


def _transposing(name: str, t: Tracer, a: Any, *operands: Any, **options: Any) -> Traced:
    numbered = np.empty(range(t.traced(a).ndim))  # each axis has its number for a size
    return t.traced(a).transpose(getattr(np, name)(numbered, *operands, **options).shape)


for _name in ("transpose", "swapaxes"):
    offered(functools.partial(_transposing, _name), _name)


@offered
def _allclose(t: Tracer, *args: Any, **kwargs: Any) -> Any:
    return np.all(np.isclose(*args, **kwargs)).item()


@offered
def _array_equal(t: Tracer, a1: Any, a2: Any) -> Any:
    return t.traced(a1).shape == t.traced(a2).shape and np.all(t.traced(a1) == a2).item()
