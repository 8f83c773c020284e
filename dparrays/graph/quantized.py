"""Affine quantization, and exact products of quantized operands. A zero point broadcasts, or is None."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ops.convolution import CONV
from ..ops.matmul import INTEGER_MATMUL, product_shape
from .builder import Graph
from .nodes import Value, real_type
from .products import matmul
from .views import span

_EXACT_TERMS = 2**24 // 255**2  # so many products of centred bytes add up exactly in float32
_MOST_TAPS = 27  # of a convolution whose windows are copied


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


def _int16_matmul(graph: Graph, a: Value, b: Value) -> Value:
    shape = product_shape(a.shape, b.shape)
    if len(b.shape) == 2:
        a, b = graph.reshape(a, (1, math.prod(shape[:-1]), a.shape[-1])), graph.reshape(b, (1, *b.shape))
    else:
        whole = (graph.expand(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))
        a, b = (graph.reshape(x, (math.prod(shape[:-2]), *x.shape[-2:])) for x in whole)
    return graph.reshape(graph.call(INTEGER_MATMUL, x=a, weight=b), shape)


def _int16_conv(graph: Graph, x: Value, weight: Value, options: dict[str, Any]) -> Value:
    """As a matrix product, whose rows are copies of the windows."""
    (outputs, _, *window), rank = weight.shape, len(x.shape) - 2
    strides, dilations = (np.broadcast_to(options[name], rank).tolist() for name in ("stride", "dilation"))
    channels_last = 0, *range(2, rank + 2), 1
    x = graph.pad(graph.permute(x, channels_last), [(0, 0), *(options["padding"] or [(0, 0)] * rank), (0, 0)])
    taps = [x]
    for axis, size, stride, dilation in zip(range(1, rank + 1), window, strides, dilations, strict=True):
        count = (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1
        taps = [graph.cut(t, axis, span(k * dilation, count, stride)) for t in taps for k in range(size)]
    matrix = graph.reshape(graph.permute(weight, channels_last), (outputs, math.prod(weight.shape[1:])))
    y = _int16_matmul(graph, graph.concatenate(taps, rank + 1), graph.permute(matrix, (1, 0)))
    return graph.permute(y, (0, rank + 1, *range(1, rank + 1)))


def integer_matmul(
    graph: Graph, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """`(a - a_zero) @ (b - b_zero)` of bytes, in int32."""
    if graph.device.kind == "cpu" and min(len(a.shape), len(b.shape)) > 1:
        return _int16_matmul(graph, centred(graph, a, a_zero, "int16"), centred(graph, b, b_zero, "int16"))
    dtype = _exact_float(graph, a.shape[-1]) or "int32"
    y = matmul(graph, centred(graph, a, a_zero, dtype), centred(graph, b, b_zero, dtype), "direct")
    return graph.cast(y, "int32")


def integer_conv(
    graph: Graph, x: Value, weight: Value, x_zero: Value | None, weight_zero: Value | None, **options: Any
) -> Value | None:
    """Likewise, so the padding stands for the zero point. None if the device has no wide enough float."""
    terms, taps = math.prod(weight.shape[1:]), math.prod(weight.shape[2:])
    is_plain = options["groups"] == 1 and not isinstance(options["padding"], str) and taps <= _MOST_TAPS
    if graph.device.kind == "cpu" and is_plain and (taps == 1 or terms > _EXACT_TERMS):
        centred_pair = centred(graph, x, x_zero, "int16"), centred(graph, weight, weight_zero, "int16")
        return _int16_conv(graph, *centred_pair, options)
    if not (dtype := _exact_float(graph, terms)):
        return None
    x, weight = centred(graph, x, x_zero, dtype), centred(graph, weight, weight_zero, dtype)
    return graph.cast(graph.call(CONV, x=x, weight=weight, precision="direct", **options), "int32")
