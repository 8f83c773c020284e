"""Running sums, products and extremes along an axis."""

from __future__ import annotations

import math

from ..dtypes import FLOAT_TYPES, GRAPH_TYPES, INTEGER_TYPES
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
    dtype, axis = dtype or x.dtype, axis % len(x.shape)
    if combine in ON_TRUTH_VALUES:
        return graph.cast(scan(graph, x, ON_TRUTH_VALUES[combine], axis, "bool"), dtype)
    kernels_convert = x.dtype not in FLOAT_TYPES and dtype in INTEGER_TYPES and dtype.endswith(("32", "64"))
    x = x if kernels_convert else graph.cast(x, dtype)
    order = memory_order(x.layout)
    x, axis = graph.permute(x, order), order.index(axis)
    lines = graph.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))
    y = graph.call(ACCUMULATE, x=lines, combine=combine, dtype=dtype)
    return graph.view(graph.reshape(y, x.shape), Permute(order).inverse(()))
