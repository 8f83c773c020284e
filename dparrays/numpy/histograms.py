"""Counts by value and by bin."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph import indexing
from .arrays import Traced
from .functions import astype
from .masks import Masked, aligned, refuse
from .mistakes import refusal, users_line
from .scalars import known
from .table import offered

if TYPE_CHECKING:
    from .tracer import Tracer


def _weighted(t: Tracer, a: Any, weights: Any) -> tuple[Traced, Traced | None]:
    """Both without a mask: what that leaves out weighs nothing."""
    if type(a) is not Masked:
        x, w = t.traced(a), None if weights is None else t.traced(weights)
    elif weights is not None and type(weights) is not Masked:
        refuse(a)
    else:
        ones = np.broadcast_to(a.spread_mask, a.full.shape).astype(np.int64)
        x, w = a.filled(0), t.traced(ones) if weights is None else a.like(aligned(t, a, weights)).filled(0)
    if w is not None and w.shape != x.shape:
        raise ValueError(f"weights must have the shape {x.shape} of the array, not {w.shape}")
    return x, w


@offered
def _bincount(t: Tracer, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    cure = "give a `minlength` above every value"
    if (length := operator.index(minlength)) < 0 or np.ndim(x) != 1:
        raise ValueError("numpy.bincount takes a vector, and a `minlength` that is not negative")
    if type(x) is not Masked and (x := t.traced(x)).is_known:
        length = max(length, int(x.known.max(initial=-1)) + 1)
    elif not length:
        raise refusal(f"the length of numpy.bincount's result depends on the data; {cure}", x)
    index, w = _weighted(t, x, weights)
    value = astype(t, index, np.intp, casting="same_kind").reshape(-1).value
    w = w if weights is None else astype(t, w, float, casting="safe")
    rule = f"dparrays.jit cannot run this: the length of numpy.bincount's result depends on the data; {cure}"
    rule = f"{rule}{users_line()}\nValues must be below `minlength`"
    flat = None if w is None else w.reshape(-1).value
    counts = indexing.bincount(t.graph, value, flat, length, too_large=(rule, TypeError))
    t.failures.expect(value, range(length), rule, TypeError)  # its own check comes first, and tells which end
    return Traced.new(t, counts)


def _extremes(a: Any) -> tuple[Any, Any]:
    """Those of nothing are 0 and 1."""
    if type(a) is not Masked:
        return a.min(), a.max()
    least, most = (-np.inf, np.inf) if a.dtype.kind == "f" else (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)
    ends, is_any = (a.min(initial=most), a.max(initial=least)), a.size > 0
    return np.where(is_any, ends[0], 0)[()], np.where(is_any, ends[1], 1)[()]


def _edges(t: Tracer, a: Any, bins: Any, limits: Any) -> Any:
    """Of a histogram's bins."""
    ends = None if limits is None else known(tuple(limits))
    if type(bins) is Traced and not bins.is_known and bins.ndim == 1:
        return t.failures.checked(
            bins, np.all(bins[:-1] <= bins[1:]), "the steps between `bins` must not be negative"
        )
    if np.ndim(bins) or (ends and Traced not in map(type, ends)) or (type(a) is Traced and not a.size):
        return t.literals.made(
            np.histogram_bin_edges(np.empty(0, a.dtype), np.asarray(bins)[()], ends).copy()
        )
    if (count := operator.index(bins)) < 1:
        raise ValueError("`bins` must be positive")
    low, high = ends or _extremes(a)
    dtype = np.result_type(low, high, a.dtype)
    rule, gap = "a histogram's range must be finite and in order", np.where(low == high, 0.5, 0)
    low, high = (end.astype(np.result_type(end, 0.5)) for end in (t.traced(low), t.traced(high)))
    edges: Any = np.linspace(low - gap.astype(low.dtype), high + gap.astype(high.dtype), count + 1)
    edges = astype(t, edges, dtype if dtype.kind == "f" else float)
    return t.failures.checked(edges, np.isfinite(low) & np.isfinite(high) & (low <= high), rule)


@offered
def _histogram(
    t: Tracer, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a = a if type(a) is Masked else t.traced(a)
    x, w = _weighted(t, a, weights)
    if isinstance(bins, str) or x.dtype.kind not in "fiu" or (w is not None and w.dtype.kind not in "fi"):
        return NotImplemented
    edges = _edges(t, a, bins, range)
    values, stops = (t.value(each, t.common_type([x, edges])) for each in (x.reshape(-1), edges))
    flat = None if w is None else w.reshape(-1).value
    counts = Traced.new(t, indexing.histogram(t.graph, values, stops, flat, uniform=not np.ndim(bins)))
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges
