"""Reading and writing through arrays of integers and through masks."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..graph import indexing
from ..graph.complexes import each
from ..graph.nodes import Value
from ..graph.scans import COMBINING
from ..layout import Shape, memory_order
from .arrays import Traced
from .functions import astype
from .looks import Pick
from .masks import Masked, aligned
from .mistakes import refusal
from .scalars import TracedFloat
from .stand_ins import is_basic
from .table import offered
from .ufuncs import NAMED

if TYPE_CHECKING:
    from .tracer import Tracer

_WITHIN = "an index must lie within its axis"


class _Index(NamedTuple):
    """An index after its slices: arrays for adjacent axes of a view, in whose place the result has theirs."""

    view: Traced
    axis: int  # the first of those
    arrays: list[Any]

    @property
    def mask(self) -> Traced | None:
        return self.arrays[0] if self.arrays[0].dtype == bool else None


def _entry(t: Tracer, entry: Any) -> Any:
    if is_basic(entry):
        return entry
    if not isinstance(entry, (np.ndarray, np.generic, Sequence, bool, float)) and hasattr(entry, "__index__"):
        return operator.index(entry)
    array = entry if type(entry) is Masked else None if isinstance(entry, str) else t.traced(entry)
    if array is None or array.dtype.kind not in "iub":
        raise IndexError(
            "only integers, slices, `...`, None and arrays of integers or booleans are valid indices"
        )
    if array.dtype == bool and (type(array) is Masked or not array.ndim):
        raise refusal("it indexes with one truth value, or with a selection of them; use numpy.where", array)
    return array


def _width(entry: Any) -> int:
    """How many axes it indexes."""
    if is_basic(entry):
        return entry is not None and entry is not ...
    return int(entry.ndim) if entry.dtype == bool else 1


def _name_a_mask(arrays: list[Any], sizes: list[int]) -> bool:
    """Whether they are `nonzero(mask)` of a mask of these sizes, which as an index needs no scatter."""
    return bool(arrays) and all(
        type(a) is Masked
        and a.coordinate == axis
        and not a.full.cell.version
        and a.mask is arrays[0].mask
        and a.mask.shape == tuple(sizes)
        for axis, a in enumerate(arrays)
    )


def _parse(t: Tracer, x: Traced, index: Any) -> _Index:
    entries = [_entry(t, entry) for entry in (index if isinstance(index, tuple) else [index])]
    basic = [part for e in entries for part in ([e] if is_basic(e) else [slice(None)] * _width(e))]
    view, axes, arrays, axis = x.sliced(basic), list[int](), list[Any](), 0
    for entry in entries:
        if not is_basic(entry):
            axes += range(axis, axis + _width(entry))
            sizes = view.shape[axis : axis + _width(entry)]
            if entry.dtype == bool and entry.shape != sizes:
                raise IndexError(
                    f"a boolean index of shape {entry.shape} does not match axes of sizes {sizes}"
                )
            arrays.append(entry)
        if entry is ...:
            axis += x.ndim - sum(map(_width, entries))
        elif entry is None or type(entry) is slice or not is_basic(entry):
            axis += entry is None or _width(entry)
    if len(arrays) > 1 or (arrays and type(arrays[0]) is Traced and arrays[0].is_known):
        arrays = [part for a in arrays for part in (np.nonzero(a) if a.dtype == bool else [a])]
        arrays = [a if type(a) is Masked else t.traced(a) for a in arrays]
    if _name_a_mask(arrays, [view.shape[axis] for axis in axes]):
        arrays = [Traced(t, arrays[0].mask)]
    advanced = [i for i, e in enumerate(entries) if e is not None and e is not ... and type(e) is not slice]
    if not axes or advanced[-1] - advanced[0] < len(advanced):
        return _Index(view, axes[0] if axes else 0, arrays)
    return _Index(view.transpose(axes + [a for a in range(view.ndim) if a not in axes]), 0, arrays)


def _checked(t: Tracer, index: Traced, size: int) -> Value:
    """A known index is checked now, and any other by the run."""
    if not index.is_known:
        t.failures.expect(index.value, range(-size, size), _WITHIN, IndexError)
    elif index.size and not -size <= int((data := index.known).min()) <= int(data.max()) < size:
        wrong = data.max() if data.max() >= size else data.min()
        raise IndexError(f"index {wrong} is out of bounds for an axis of size {size}")
    return index.value  # type: ignore[no-any-return]


def _indices(t: Tracer, index: _Index) -> tuple[list[Value | None], Shape, Masked | None]:
    """As the graph takes them, with the shape that they broadcast to and the selection among them, if any."""
    model = next((a for a in index.arrays if type(a) is Masked), None)
    arrays = index.arrays
    if model is not None:
        arrays = [
            t.traced(aligned(t, model, a.like(a.filled(0)) if type(a) is Masked else a)) for a in arrays
        ]
    try:
        shape = np.broadcast_shapes(*(a.shape for a in arrays))
    except ValueError:
        raise IndexError(f"arrays of shapes {[a.shape for a in arrays]} cannot index together") from None
    sizes = index.view.shape[index.axis :][: len(arrays)]
    if model is not None and 0 in sizes:  # the mask must select nothing
        t.failures.expect(model.mask, range(1), _WITHIN, IndexError)
        return [*[None] * index.axis, *(a.value for a in arrays)], shape, model
    if not math.prod(shape):  # then NumPy checks none of them
        arrays = [t.traced(np.broadcast_to(a, shape)) for a in arrays]
    values = [_checked(t, a, n) for a, n in zip(arrays, sizes, strict=False)]
    return [*[None] * index.axis, *values], shape, model


def _selection(t: Tracer, index: _Index, mask: Traced) -> Masked:
    return Masked(Traced.new(t, index.view.value), mask.value, index.axis)


def _readable(t: Tracer, x: Traced, axes: Sequence[int]) -> Traced:
    """What a mask leaves out is read at index 0, which an empty axis lacks."""
    shape = [max(n, 1) if axis in axes else n for axis, n in enumerate(x.shape)]
    return x if x.size else t.traced(np.zeros(shape, x.dtype))


def _picks_from_each_row(x: Traced, arrays: list[Traced]) -> bool:
    """As `x[arange(n), labels]` does. As a read along one axis, its gradient needs no scatter."""
    if not 1 < len(arrays) == x.ndim or arrays[-1].shape != x.shape[:-1] or not x.size:
        return False
    pairs = zip(arrays, np.indices(x.shape[:-1], sparse=True), strict=False)
    return all(
        a.is_known and np.array_equal(a.known[(None,) * (rows.ndim - a.ndim)], rows) for a, rows in pairs
    )


def _getitem(t: Tracer, a: Any, given: Any) -> Any:
    view, axis, arrays = index = _parse(t, t.traced(a), given)
    if not arrays:
        return view if view.ndim else view[()]
    if index.mask is not None:
        return _selection(t, index, index.mask)
    model = next((a for a in arrays if type(a) is Masked), None)
    if model is not None and 0 in view.shape[axis : axis + len(arrays)]:
        y = _readable(t, view, range(axis, axis + len(arrays)))[(*[slice(None)] * axis, *arrays)]
        return y.like(t.failures.checked(y.full, ~Traced(t, model.mask).any(), _WITHIN, IndexError))
    indices, shape, model = _indices(t, index)
    rest = [at for at in memory_order(view.layout) if not axis <= at < axis + len(arrays)]
    if rest and all(type(x) is Traced and x.is_scalar for x in arrays):
        row = view.seen(Pick(tuple(indices)))
        _ = row.value  # which checks the indices, even if nothing reads it
        return row
    if t.differentiates and model is None and _picks_from_each_row(view, arrays) and (columns := indices[-1]):
        columns = t.graph.reshape(columns, (*columns.shape, 1))
        y = Traced(t, each(indexing.take_along_axis, t.graph, view.value, -1, columns))
        return Traced.new(t, y[..., 0].value)
    order = *range(axis, axis + len(shape)), *(at + (len(shape) - len(arrays)) * (at > axis) for at in rest)
    y = Traced.new(t, each(indexing.gather, t.graph, view.value, indices), order, may_be_scalar=True)
    return y if model is None else model.like(y, model.after + view.ndim - axis - len(arrays))


def _one_by_one(t: Tracer, model: Masked, given: Traced) -> Masked:
    """An array with one element for each that the mask selects, as a selection."""
    mask, at = Traced(t, model.mask), given.ndim - model.after - 1
    place = np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1, 0)
    rule = "the numbers of values and of the elements that a mask selects must be the same"
    values = np.take(_readable(t, given, [at]), place, at, mode="clip")
    return model.like(t.failures.checked(values, mask.sum() == given.shape[at], rule))


def _setitem(t: Tracer, a: Any, given: Any, values: Any) -> None:
    view, _, arrays = index = _parse(t, t.target(a), given)
    if not arrays:
        view.write(values)
    elif index.mask is None:
        _scatter(t, index, values, "set")
    else:
        model = _selection(t, index, index.mask)
        values = t.traced(values) if isinstance(values, (list, tuple)) else values
        if (
            type(values) is not Masked
            and np.ndim(values) > model.after
            and np.shape(values)[-model.after - 1] != 1
        ):
            values = _one_by_one(t, model, t.traced(values))
        view.write(aligned(t, model, values), model.spread_mask.value)


def _scatter(t: Tracer, index: _Index, values: Any, combine: str) -> None:
    view, axis, arrays = index
    indices, shape, model = _indices(t, index)
    shape, where = (*view.shape[:axis], *shape, *view.shape[axis + len(arrays) :]), None
    if model is not None:
        gathered = Traced(t, t.graph.full(shape, 0, "bool"))
        values = aligned(t, model.like(gathered, model.after + view.ndim - axis - len(arrays)), values)
        where = model.spread_mask.value
    operands = t.graph, view.value, indices, view.assignable(values, shape), combine
    view.become(each(indexing.scatter, *operands, where=view.unless_failed(where)))


def _at(t: Tracer, ufunc: Any, a: Any, indices: Any, b: Any = None) -> None:
    x, combine = t.target(a), "add" if ufunc is np.subtract else NAMED.get(ufunc.__name__, "")
    index, operands = _parse(t, x, indices), [] if b is None else [b]
    if not index.arrays or index.mask is not None:  # no element comes twice
        return _setitem(t, x, indices, ufunc(x[indices], *operands))
    kinds = t.loop_types(ufunc, [x, *(y.full if type(y) is Masked else y for y in operands)], None)
    is_rounded = x.dtype.kind in "iub" and np.dtype(kinds[-1]).kind not in ("b" if x.dtype == bool else "iu")
    if combine not in COMBINING or (x.is_complex and combine != "add") or is_rounded:
        raise refusal(f"numpy.{ufunc.__name__}.at is not supported for {x.dtype} and {kinds[-1]}")
    if ufunc is np.subtract:
        b = -(b.astype(x.dtype) if type(b) is Masked else astype(t, b, x.dtype))
    return _scatter(t, index, b, combine)


offered(_getitem, "_operator.getitem")
offered(_setitem, "_operator.setitem")
offered(_at, "ufunc.at")


def _moded(t: Tracer, indices: Any, size: int, mode: str) -> Any:
    index = indices if type(indices) is Masked else t.traced(indices)
    index = index.astype(np.intp, casting="same_kind", copy=False)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return index if mode == "raise" else index % size if mode == "wrap" else index.clip(0, size - 1)


@offered
def _take(t: Tracer, a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    if type(a) is Masked:
        return NotImplemented
    x = t.traced(a) if axis is not None else t.traced(a).reshape(-1)
    at = normalize_axis_index(axis or 0, x.ndim)
    y = x[(*[slice(None)] * at, _moded(t, indices, x.shape[at], mode))]
    return Traced.new(t, y.value, may_be_scalar=True) if type(y) is Traced else y


@offered
def _put(t: Tracer, a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x, index = t.target(a), t.traced(ind).reshape(-1)
    x.flat[_moded(t, index, x.size, mode)] = v if not np.ndim(v) else np.resize(t.traced(v), index.shape)


@offered
def _take_along_axis(t: Tracer, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    x, index = t.traced(arr) if axis is not None else t.traced(arr).reshape(-1), t.traced(indices)
    if index.dtype.kind not in "iu" or index.ndim != x.ndim:
        return NotImplemented  # NumPy's own error
    at = normalize_axis_index(axis or 0, x.ndim)
    return Traced.new(
        t, each(indexing.take_along_axis, t.graph, x.value, at, _checked(t, index, x.shape[at]))
    )


def mask_for(t: Tracer, where: Any, shape: Shape) -> Any:
    return t.traced(np.broadcast_to(astype(t, where, bool, casting="safe", copy=False), shape)).value


@offered
def _copyto(t: Tracer, dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    x, source = t.target(dst), t.number_or_traced(src)
    if type(source) is Traced:
        source = astype(t, source, x.layout.dtype, casting=casting, copy=False)
    else:
        np.copyto(np.empty((), x.dtype), source.example if type(source) is TracedFloat else source, casting)  # type: ignore[arg-type]
    x.write(source, None if where is True else mask_for(t, where, x.shape))


@offered
def _putmask(t: Tracer, a: Any, mask: Any, values: Any) -> None:
    x = t.target(a)
    values = np.resize(t.traced(values), x.shape) if np.ndim(values) else values
    x.write(values, t.value(t.traced(mask).reshape(x.shape), "bool"))


@offered
def _nonzero(t: Tracer, a: Any) -> Any:
    if (x := t.traced(a)).is_known or not x.ndim:
        return NotImplemented
    graph, mask = t.graph, t.value(x, "bool")
    places = (
        graph.expand(graph.along(graph.positions(n), a, x.ndim), x.shape) for a, n in enumerate(x.shape)
    )
    return tuple(Masked(Traced(t, place), mask, 0, coordinate=axis) for axis, place in enumerate(places))


offered(lambda t, a: np.nonzero(t.traced(a).reshape(-1))[0], "flatnonzero")
offered(
    lambda t, condition, arr: t.traced(arr).reshape(-1)[astype(t, condition, bool).reshape(-1)], "extract"
)


@offered
def _searchsorted(t: Tracer, a: Any, v: Any, side: str = "left") -> Any:
    ordered, x = t.traced(a), t.traced(v)
    if ordered.ndim != 1 or ordered.is_complex or x.is_complex or side not in ("left", "right"):
        return NotImplemented
    dtype = t.common_type([ordered, x])
    value = indexing.searchsorted(t.graph, t.value(ordered, dtype), t.value(x, dtype), side)
    return Traced.new(t, value, may_be_scalar=True)
