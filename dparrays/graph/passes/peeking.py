"""Works out a constant on the host, for a pass that is only right for some values."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import host_reals, unchanging
from ...scalars.formulas import operations
from ...scalars.primitives import named_by
from ..builder import Graph
from ..nodes import Elementwise, Value, View
from ..symbols import example
from ..views import Expand, Permute, Reshape, Slice, length_of

_UFUNCS = {
    ours: getattr(np, theirs)
    for theirs, ours in named_by("numpy").items()
    if isinstance(getattr(np, theirs, None), np.ufunc)
}
_MOST_NODES = 64  # that one look may visit


class Limits(NamedTuple):
    least: float  # of the normal numbers
    largest: float


LIMITS = {
    name: Limits(float(np.finfo(name).tiny), float(np.finfo(name).max))
    for name in ("float16", "float32", "float64")
}
LIMITS["bfloat16"] = Limits(LIMITS["float32"].least, LIMITS["float32"].largest / 2)


def peek(graph: Graph, value: Value) -> NDArray[Any] | None:
    """Its values to within rounding, or None if more than views and simple steps lead to it.

    A fixed value may be cut from a broadcast to symbolic sizes, which then make no difference.
    """
    visits = iter(range(_MOST_NODES))

    def look_at(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        if not x.constant or next(visits, None) is None:
            raise LookupError
        node = x.node
        if node is None and (array := unchanging.get(graph.contents[x])) is not None:
            return host_reals(array, x.dtype)
        match node:
            case View(inputs=[source], look=Permute(axes)):
                return look_at(source).transpose(axes)
            case View(inputs=[source], look=Reshape(shape)):
                return look_at(source).reshape([*map(example, shape)])
            case View(inputs=[source], look=Expand(shape)):
                return np.broadcast_to(look_at(source), [*map(example, shape)])
            case View(inputs=[source], look=Slice(ranges)):
                places = (
                    example(p.start) + example(p.step) * np.arange(example(length_of(p))) for p in ranges
                )
                return look_at(source)[np.ix_(*places)]
        if not isinstance(node, Elementwise) or x.dtype not in LIMITS:
            raise LookupError
        name, operands = node.sole_step
        if name == "cast" or not operations(node.formula):
            return np.asarray(look_at(node.inputs[0] if node.inputs else node.formula[0].detail))
        return np.asarray(_UFUNCS[name](*map(look_at, operands)))

    try:
        with np.errstate(all="ignore"):
            return np.asarray(look_at(value)) if value.is_fixed else None
    except LookupError:
        return None


def _largest(values: NDArray[Any] | None) -> float:
    return math.nan if values is None else float(np.maximum(values.max(), -values.min()))


@functools.lru_cache(4096)
def _largest_in(contents: str, dtype: str) -> float:
    array = unchanging.get(contents)
    return _largest(None if array is None else host_reals(array, dtype))


def largest_magnitude(graph: Graph, value: Value) -> float:
    """Of all that a constant is a view of; NaN if that is unknown. A model's graphs share one look."""
    whole = value.viewed
    return _largest(peek(graph, whole)) if whole.node else _largest_in(graph.contents[whole], whole.dtype)
