"""Affine quantization, and exact products of quantized operands. A zero point broadcasts, or is None."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ops.convolution import CONV
from .builder import Graph
from .nodes import Value, real_type
from .products import matmul

_EXACT_TERMS = 2**24 // 255**2  # so many products of centred bytes add up exactly in float32


def centred(graph: Graph, x: Value, zero: Value | None, dtype: str) -> Value:
    return graph.map("sub", x, zero, dtype=dtype) if zero else graph.cast(x, dtype)


def saturate(graph: Graph, x: Value, zero: Value | None, dtype: str) -> Value:
    """Rounds half to even, adds the zero point, and limits the sum to an integer type, even a NaN."""
    y, limits = graph.map("rint", x, dtype=real_type(x.dtype)), np.iinfo(dtype)
    y = graph.map("add", y, zero) if zero else y
    return graph.cast(graph.map("fmin", graph.map("fmax", y, limits.min), limits.max), dtype)


def _exact_float(graph: Graph, terms: int) -> str | None:
    """A type in which a sum of so many products is exact."""
    return "float32" if terms <= _EXACT_TERMS else "float64" if graph.device.has_float64 else None


def integer_matmul(
    graph: Graph, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """`(a - a_zero) @ (b - b_zero)` of bytes, in int32."""
    dtype = _exact_float(graph, a.shape[-1]) or "int32"
    y = matmul(graph, centred(graph, a, a_zero, dtype), centred(graph, b, b_zero, dtype), "direct")
    return graph.cast(y, "int32")


def integer_conv(
    graph: Graph, x: Value, weight: Value, x_zero: Value | None, weight_zero: Value | None, **options: Any
) -> Value | None:
    """Likewise, so the padding stands for the zero point. None if the device has no wide enough float."""
    if not (dtype := _exact_float(graph, math.prod(weight.shape[1:]))):
        return None
    x, weight = centred(graph, x, x_zero, dtype), centred(graph, weight, weight_zero, dtype)
    return graph.cast(graph.call(CONV, x=x, weight=weight, precision="direct", **options), "int32")
