"""NumPy's reductions and scans, with `where`, their `nan` forms, and a ufunc's methods."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..dtypes import FLOAT_TYPES, HALF_TYPES
from ..graph.complexes import PART_TYPES, each
from ..graph.reductions import reduced
from ..graph.scans import COMBINING, scan
from ..layout import Shape
from .arrays import Traced
from .functions import astype, flat_at_zero
from .masks import Masked
from .mistakes import refusal
from .orders import result_order
from .table import FUNCTIONS, offered
from .ufuncs import NAMED

if TYPE_CHECKING:
    from .tracer import Tracer

_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_OF_UFUNCS = {ufunc.__name__: kind for kind, ufunc in _COMBINERS.items()}
_OF_UFUNCS |= {"logical_or": "any", "logical_and": "all", "fmax": "nanmax", "fmin": "nanmin"}


def _axes(axis: Any, rank: int) -> Shape:
    axis = None if not rank and axis in (0, -1) else axis
    return tuple(sorted(normalize_axis_tuple(range(rank) if axis is None else axis, rank)))


def _result_type(t: Tracer, kind: str, x: Traced, dtype: Any) -> str:
    if dtype is None and x.layout.dtype in (*FLOAT_TYPES, *PART_TYPES) and kind not in ("any", "all"):
        return x.layout.dtype
    return t.type_of(getattr(np, kind)(np.ones(2, x.dtype)).dtype if dtype is None else dtype)


def _plain(t: Tracer, kind: str, x: Traced, axes: Shape, keepdims: bool, correction: float = 0) -> Traced:
    """In the type of `x`."""
    ours = {"any": "max", "all": "min"}.get(kind, kind)
    if ours in ("max", "min") and not x.size:
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes]
        return Traced.new(t, t.graph.full(shape, _neutral(ours, x), x.layout.dtype), may_be_scalar=True)
    value = each(reduced, t.graph, x.value, ours, axes, bool(keepdims), correction)
    order = (
        None
        if "arg" in kind
        else result_order(getattr(np, kind), [x.layout], axis=axes, keepdims=bool(keepdims))
    )
    return Traced.new(t, value, order, may_be_scalar=True)


def _neutral(kind: str, x: Traced) -> Any:
    if kind not in ("max", "min") or x.layout.dtype == "bool":
        return kind in ("prod", "all", "min")
    if x.layout.dtype in FLOAT_TYPES:
        return math.inf if kind == "min" else -math.inf
    return np.iinfo(x.dtype).max if kind == "min" else np.iinfo(x.dtype).min


def _count(t: Tracer, where: Traced | None, shape: Shape, axes: Shape, keepdims: bool) -> Any:
    """Of the elements that each result comes from. It broadcasts against the results."""
    if where is None:
        return np.int64(math.prod(shape[axis] for axis in axes))
    sizes = (1,) * (len(shape) - where.ndim) + where.shape
    spread = np.broadcast_to(where, [shape[axis] if axis in axes else n for axis, n in enumerate(sizes)])
    return _plain(t, "sum", astype(t, spread, "int64"), axes, keepdims)


def _fold(
    t: Tracer, kind: str, x: Traced, axes: Shape, keepdims: bool, where: Traced | None, ddof: float = 0
) -> Any:
    """In the type of `x`, over the elements for which `where` holds."""
    name = x.layout.dtype
    if where is None and (
        kind not in ("mean", "var") or name in FLOAT_TYPES or (kind == "mean" and x.is_complex)
    ):
        return _plain(t, kind, x, axes, keepdims, ddof)
    if kind not in ("mean", "var"):
        return _plain(t, kind, t.traced(np.where(where, x, _neutral(kind, x))), axes, keepdims)  # type: ignore[arg-type]
    if name in HALF_TYPES:  # whose sums would overflow
        return astype(t, _fold(t, kind, astype(t, x, "float32"), axes, keepdims, where, ddof), name)
    if kind == "var":
        gap: Any = x - _fold(t, "mean", x, axes, True, where)
        gap = (
            np.where(where, gap, 0) if t.differentiates and where is not None else gap
        )  # its NaN would spread
        x = gap.real * gap.real + gap.imag * gap.imag if x.is_complex else gap * gap
    count = _count(t, where, x.shape, axes, keepdims)
    count = np.maximum(count - ddof, 0) if ddof else count
    is_whole = x.dtype.kind in "iub"
    quotient = _fold(t, "sum", x, axes, keepdims, where) / (count if is_whole else count.astype(x.real.dtype))
    return astype(t, quotient, name) if is_whole else quotient


def _reduce(
    function: str,
    t: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
    initial: Any = None,
    ddof: float = 0,
    correction: float = 0,
) -> Any:
    skips_nan, is_root, ddof = function.startswith("nan"), function.endswith("std"), float(ddof or correction)
    kind = function.removeprefix("nan").replace("std", "var")
    needs_elements = kind in ("max", "min") and initial is None
    if where is not True and (needs_elements or type(a) is Masked):
        return NotImplemented  # NumPy's own error, or a mask of a mask
    x = a.operand if type(a) is Masked else t.traced(a)
    axes, name = _axes(axis, a.ndim if type(a) is Masked else x.ndim), _result_type(t, kind, x, dtype)
    if type(a) is Masked:
        where, axes = a.spread_mask if a.axis in axes else True, a.axes_of_full(axes)
    if name in PART_TYPES and kind not in ("sum", "mean", "var"):
        return NotImplemented
    if kind == "var" and name not in (*FLOAT_TYPES, *PART_TYPES):
        raise refusal(f"numpy.var and numpy.std are not supported in {name}; give a float type")
    if needs_elements and not math.prod(x.shape[axis] for axis in axes):
        raise ValueError(f"numpy.{kind} has no answer for axes {axes} of an array of shape {x.shape}")
    selected = counted = None if where is True else astype(t, where, bool, casting="safe", copy=False)
    if selected is not None and np.broadcast_shapes(selected.shape, x.shape) != x.shape:
        raise ValueError(f"where must broadcast to the array's shape {x.shape}, but has {selected.shape}")
    if skips_nan := skips_nan and x.dtype.kind not in "iub":
        counted = t.traced(x == x if selected is None else (x == x) & selected)
    x = Traced(t, t.value(x, name), x.layout.but(dtype=name))  # its strides decide the result's order
    y = _fold(t, kind, x, axes, keepdims, counted, ddof)
    if skips_nan and (needs_elements or (kind == "var" and ddof)):
        y = np.where(_count(t, counted, x.shape, axes, keepdims) > ddof, y, math.nan)[()]
    if initial is not None:
        y = _COMBINERS[kind](y, Traced(t, t.value(initial, name)))
    if needs_elements and selected is not None:
        y = t.failures.checked(
            y, selected.sum(), f"numpy.{kind} needs counts of selected elements above zero"
        )
    y = np.sqrt(flat_at_zero(t, y)) if is_root else y
    return a.reduced_to(y, axes, keepdims, selected is not None) if type(a) is Masked else y


def _position(kind: str, t: Tracer, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = a.full if type(a) is Masked else t.traced(a)
    axes = _axes(None if axis is None else int(axis), a.ndim if type(a) is Masked else x.ndim)
    if x.is_complex or (type(a) is Masked and a.axis in axes):
        return NotImplemented
    axes = a.axes_of_full(axes) if type(a) is Masked else axes
    if not math.prod(x.shape[axis] for axis in axes):
        raise ValueError(f"numpy.{kind} has no answer for an empty axis")
    if kind.startswith("nan") and x.layout.dtype in FLOAT_TYPES:
        y = _plain(t, kind[3:], t.traced(np.where(x == x, x, _neutral(kind[-3:], x))), axes, keepdims)
        count = _count(t, x == x, x.shape, axes, keepdims)
        y = t.failures.checked(y, count, f"numpy.{kind} needs counts of elements that are not NaN above zero")
    else:
        y = _plain(t, kind.removeprefix("nan"), x, axes, keepdims)
    return a.reduced_to(y, axes, keepdims, False) if type(a) is Masked else y


def _cumulative(kind: str, t: Tracer, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    x, plain = t.traced(a), kind.removeprefix("nan").removeprefix("cum")
    x = x.reshape(-1) if axis is None or not x.ndim else x
    if kind.startswith("nan") and x.dtype.kind not in "iub":
        x = t.traced(np.where(x == x, x, _neutral(plain, x)))
    return _accumulate(t, _COMBINERS[plain], x, axis or 0, dtype)


for _function, _kinds in (
    (_reduce, "sum prod mean var std max min"),
    (_position, "argmax argmin"),
    (_cumulative, "cumsum cumprod"),
):
    for _kind in (f"{prefix}{kind}" for kind in _kinds.split() for prefix in ("", "nan")):
        offered(functools.partial(_function, _kind), _kind)
for _name, _kind in (("amax", "max"), ("amin", "min"), ("any", "any"), ("all", "all")):
    offered(functools.partial(_reduce, _kind), _name)


@offered
def _count_nonzero(t: Tracer, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = (a if type(a) is Masked else t.traced(a)).astype(bool, copy=False).sum(axis, keepdims=keepdims)
    is_int = axis is None and not keepdims and not isinstance(np.count_nonzero([1]), np.generic)
    return count.item() if is_int else count  # as until NumPy 2.3


@offered
def _average(
    t: Tracer,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x: Any = a if type(a) is Masked else t.traced(a)
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        return (mean, np.full_like(mean, x.size / mean.size)[()]) if returned else mean
    w: Any = weights if type(weights) is Masked else t.traced(weights)
    if type(w) is Traced and w.ndim != x.ndim and type(axis) is int and w.shape == (x.shape[axis],):
        w = w.reshape([-1 if at == axis % x.ndim else 1 for at in range(x.ndim)])
    elif w.ndim != x.ndim or (type(w) is Traced and w.shape != x.shape):
        return NotImplemented
    dtype = np.result_type(x.dtype, w.dtype, *["f8"] * (x.dtype.kind in "iub"))
    total = w.sum(axis, dtype, keepdims=keepdims)
    mean = np.multiply(x, w, dtype=dtype).sum(axis, keepdims=keepdims) / total
    mean = t.failures.checked(mean, total != 0, "sums of weights must not be zero", ZeroDivisionError)
    return (mean, np.full_like(mean, total)[()]) if returned else mean


def _ufunc_reduce(t: Tracer, ufunc: Any, array: Any, axis: Any = 0, **options: Any) -> Any:
    kind = _OF_UFUNCS.get(ufunc.__name__)
    options = {name: x for name, x in options.items() if x is not None}
    return FUNCTIONS[kind](t, array, axis, **options) if kind else NotImplemented


def _accumulate(t: Tracer, ufunc: Any, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    x, combine = t.traced(array), NAMED.get(ufunc.__name__)
    if combine not in COMBINING or not x.ndim:
        return NotImplemented
    is_kept = dtype is None and x.layout.dtype == "bfloat16"
    name = "bfloat16" if is_kept else t.type_of(ufunc.accumulate(np.ones(1, x.dtype), dtype=dtype).dtype)
    if name in PART_TYPES and combine != "add":
        return NotImplemented
    axis = normalize_axis_index(axis, x.ndim)
    value = each(scan, t.graph, t.value(x, name), combine, axis)
    return Traced.new(t, value, result_order(np.cumsum, [x.layout], axis=axis))


offered(_ufunc_reduce, "ufunc.reduce")
offered(_accumulate, "ufunc.accumulate")
