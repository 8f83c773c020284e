"""Walks along an axis: running sums, products and extremes, and the few elements that a sort puts first."""

from __future__ import annotations

import math

from ..dtypes import FLOAT_TYPES, GRAPH_TYPES, INTEGER_TYPES
from ..kernels import selection
from ..kernels.blocks.combining import Combiner
from ..kernels.blocks.scan import IMPLEMENTATIONS, Scan
from ..layout import memory_order
from ..ops.arguments import Array
from ..ops.declaration import Declaration, Options
from ..runtime import Call
from .builder import Graph
from .nodes import Value
from .views import Permute

ON_TRUTH_VALUES = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}
COMBINING = ("add", "mul", "maximum", "minimum", "fmax", "fmin", "logaddexp")
COMBINING += (*ON_TRUTH_VALUES, *ON_TRUTH_VALUES.values())  # type: ignore[assignment]


def accumulate(x: Array, combine: str, dtype: str, *, out: Array | None = None) -> None:
    """Along the second of three axes."""


def _state(call: Call, options: Options) -> Scan:
    x = call.required("x")
    y = call.result("out", x.shape, dtype=options.dtype)
    return Scan(x, y, Combiner.of(options.combine, y.dtype))


ACCUMULATE = Declaration(accumulate, _state, IMPLEMENTATIONS, in_place=("x",), image_types=GRAPH_TYPES)


def scan(graph: Graph, x: Value, combine: str, axis: int, dtype: str | None = None) -> Value:
    """`combine` is one of `COMBINING`, and works in `dtype`, or else in the type of x."""
    dtype = dtype or x.dtype
    if combine in ON_TRUTH_VALUES:
        return graph.cast(scan(graph, x, ON_TRUTH_VALUES[combine], axis, "bool"), dtype)
    kernels_convert = x.dtype not in FLOAT_TYPES and dtype in INTEGER_TYPES and dtype.endswith(("32", "64"))
    x = x if kernels_convert else graph.cast(x, dtype)
    return _along(graph, x, axis, ACCUMULATE, combine=combine, dtype=dtype)


def _along(graph: Graph, x: Value, axis: int, operation: Declaration[..., None], **options: object) -> Value:
    """An operation on the second of three axes, which are merged in their memory order."""
    order = memory_order(x.layout)
    x, axis = graph.permute(x, order), order.index(axis % len(order))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    y = graph.call(
        operation, x=graph.reshape(x, (math.prod(before), x.shape[axis], math.prod(after))), **options
    )
    return graph.view(graph.reshape(y, (*before, y.shape[1], *after)), Permute(order).inverse(()))


def select(x: Array, count: int, last: bool) -> None:
    """Along the second of three axes."""


def _state_selection(call: Call, options: Options) -> selection.Selection:
    x = call.required("x")
    y = call.result("out", (x.shape[0], options.count, x.shape[2]), dtype="int64")
    return selection.Selection(x, y, options.last)


SELECT = Declaration(select, _state_selection, selection.IMPLEMENTATIONS, image_types=GRAPH_TYPES)


def sorted_end(graph: Graph, x: Value, axis: int, count: int, last: bool = False) -> Value:
    """The first or the `last` positions of a stable argsort, at most `selection.MOST_SELECTED` of them."""
    if not 0 < count <= min(selection.MOST_SELECTED, x.shape[axis]):
        raise ValueError(f"{count} of {x.shape[axis]} elements cannot be selected without a sort")
    y = _along(
        graph, graph.cast(x, "uint8") if x.dtype == "bool" else x, axis, SELECT, count=count, last=last
    )
    return graph.cut(y, axis, slice(None, None, -1)) if last else y
