"""The operators of quantized models."""

from __future__ import annotations

from typing import Any

from ...graph import quantized
from ...graph.moving import repeat
from ...graph.nodes import Value, real_type
from ...graph.reductions import reduced
from ..table import Unsupported, graph_type, handler
from ..translation import Translation
from .common import axis_in, unless_all
from .windows import geometry


def _spread(t: Translation, numbers: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Scales or zero points, so that they broadcast against x. Vectors lie along the axis."""
    if numbers.size == 1:
        return t.graph.reshape(numbers, ())
    axis = axis_in(axis, len(x.shape))
    if block_size:
        return t.graph.cut(repeat(t.graph, numbers, block_size, axis), axis, slice(x.shape[axis]))
    return t.graph.along(numbers, axis, len(x.shape)) if len(numbers.shape) == 1 else numbers


def _zero(t: Translation, zero: Value | None, x: Value, axis: int, block_size: int = 0) -> Value | None:
    return _spread(t, zero, x, axis, block_size) if zero and unless_all(t, zero, 0) else None


@handler("QuantizeLinear")
def quantize(
    t: Translation,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    graph, dtype = t.graph, zero.dtype if zero else graph_type(output_dtype) if output_dtype else "uint8"
    real = (
        graph_type(precision) if precision else scale.dtype if "float" in scale.dtype else graph.widest_float
    )
    terms = graph.cast(x, real), graph.cast(_spread(t, scale, x, axis, block_size), real)
    steps = graph.cast(graph.map("truediv", *terms, dtype=real_type(real)), real)
    return quantized.saturate(graph, steps, _zero(t, zero, x, axis, block_size), dtype)


@handler("DequantizeLinear")
def dequantize(
    t: Translation,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    steps = quantized.centred(t.graph, x, _zero(t, zero, x, axis, block_size), "float32")
    dtype = graph_type(output_dtype) if output_dtype else scale.dtype
    return t.graph.map("mul", steps, _spread(t, scale, x, axis, block_size), dtype=dtype)


@handler("DynamicQuantizeLinear")
def quantize_dynamically(t: Translation, x: Value) -> list[Value]:
    graph, step, axes = t.graph, t.graph.map, tuple(range(len(x.shape)))
    seen = x if x.size else graph.full([1] * len(axes), 0, x.dtype)
    low, high = (step(f"{kind}imum", reduced(graph, seen, kind, axes, False), 0) for kind in ("min", "max"))
    scale = step("truediv", step("sub", high, low), 255)
    scale = step("select", step("eq", high, low, dtype="bool"), 1, scale, dtype=x.dtype)
    zero = quantized.saturate(graph, step("neg", step("truediv", low, scale)), None, "uint8")
    return [quantized.saturate(graph, step("truediv", x, scale), zero, "uint8"), scale, zero]


@handler("MatMulInteger")
def integer_matmul(
    t: Translation, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return quantized.integer_matmul(t.graph, a, b, _zero(t, a_zero, a, -2), _zero(t, b_zero, b, -1))


@handler("ConvInteger")
def integer_conv(
    t: Translation,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    group: int = 1,
    **window: Any,
) -> Value:
    zeros = _zero(t, x_zero, x, 1), _zero(t, w_zero, w, 0)
    if not (y := quantized.integer_conv(t.graph, x, w, *zeros, groups=group, **geometry(x, **window))):
        raise Unsupported("its sums need float64, which the device lacks")
    return y


def _requantized(
    t: Translation, sums: Value, first: Value, second: Value, scale: Value, zero: Value
) -> Value:
    graph = t.graph
    factor = graph.map(
        "truediv", graph.map("mul", first, second, dtype="float32"), _spread(t, scale, sums, -1)
    )
    return quantized.saturate(graph, graph.map("mul", factor, sums), _zero(t, zero, sums, -1), zero.dtype)


@handler("QLinearMatMul")
def quantized_matmul(t: Translation, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = integer_matmul(t, a, b, a_zero, b_zero)
    return _requantized(t, sums, _spread(t, a_scale, a, -2), _spread(t, b_scale, b, -1), scale, zero)


@handler("QLinearConv")
def quantized_conv(t: Translation, *inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = inputs
    sums = integer_conv(t, x, w, x_zero, w_zero, **attributes)
    sums = t.graph.map("add", sums, _spread(t, biases[0], sums, 1)) if biases else sums
    return _requantized(t, sums, _spread(t, x_scale, x, 1), _spread(t, w_scale, sums, 1), scale, zero)
