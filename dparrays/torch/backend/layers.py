"""ATen's layers and their gradients, and our own custom ops, as dparrays' operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dtypes import HALF_TYPES
from ...graph.nodes import Value, real_type
from ...graph.passes.scales import normalize
from ...graph.products import matmul
from ...graph.reductions import reduced
from ...ops.batch_norm import BATCH_NORM_BACKWARD
from ...ops.convolution import CONV, CONV_BACKWARD, CONV_TRANSPOSE, CONV_TRANSPOSE_BACKWARD
from ...ops.declaration import Declaration, Named
from ...ops.group_norm import GROUP_NORM
from ...ops.layer_norm import LAYER_NORM, RMS_NORM
from ...ops.linear import LINEAR
from ...ops.max_pool import MAX_POOL, MAX_POOL_BACKWARD
from ...ops.pooling import AVG_POOL, AVG_POOL_BACKWARD
from ...ops.softmax import LOG_SOFTMAX, SOFTMAX
from ..custom import CUSTOM_OPS
from .sizes import Unsupported
from .translation import Translation, aten, float_rule, rule

Sizes = Sequence[int]


def _per_axis(numbers: int | Sizes, x: Value) -> list[int]:
    """PyTorch lets one number stand for all."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * (len(x.shape) - 2) if len(listed) == 1 else listed


def _precision(t: Translation, kind: str, x: Value) -> str:
    if x.dtype == "bfloat16" and t.device.type == "cpu":
        raise Unsupported("PyTorch multiplies bfloat16 with instructions of its own")
    return t.precisions[kind]


def _geometry(t: Translation, x: Value, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Named:
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return {name: _per_axis(n, x) for name, n in options.items()} | {
        "groups": groups,
        "precision": _precision(t, "conv", x),
    }


@float_rule(aten.convolution)
def _convolution(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Value:
    options = _geometry(t, x, stride, padding, dilation, groups)
    return t.graph.call(
        CONV_TRANSPOSE if transposed else CONV,
        x=x,
        weight=weight,
        bias=bias,
        output_padding=_per_axis(extra, x),
        **options,
    )


@float_rule(aten.convolution_backward)
def _convolution_backward(
    t: Translation, grad: Value, x: Value, weight: Value, _bias: Any, *options: Any
) -> list[Value | None]:
    """The input's gradient is the opposite convolution, which can then have an epilogue."""
    stride, padding, dilation, transposed, extra, groups, wanted = options
    geometry, x_grad = _geometry(t, x, stride, padding, dilation, groups), None
    if wanted[0]:
        x_grad = t.graph.call(
            CONV if transposed else CONV_TRANSPOSE, x=grad, weight=weight, output_size=x.shape[2:], **geometry
        )
    wrt = [name for name, flag in zip(("weight", "bias"), wanted[1:], strict=True) if flag]
    if not wrt:
        return [x_grad, None, None]
    bias = t.graph.full(grad.shape[1:2], 0.0, weight.dtype) if wanted[2] else None
    operands = {
        "grad": grad,
        "x": x,
        "weight": weight,
        "bias": bias,
        "wrt": wrt,
        "output_padding": _per_axis(extra, x),
    }
    found = t.graph.results(CONV_TRANSPOSE_BACKWARD if transposed else CONV_BACKWARD, operands | geometry)
    return [x_grad, *_gradients(found)[1:]]


def _gradients(results: dict[str, Value]) -> list[Value | None]:
    return [results.get(f"{name} gradient") for name in ("x", "weight", "bias")]


@float_rule(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _product(t: Translation, a: Value, b: Value) -> Value:
    return matmul(t.graph, a, b, _precision(t, "linear", a))


@float_rule(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _added_product(
    t: Translation, x: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1
) -> Value:
    graph = t.graph
    if (beta, alpha) == (1, 1) and len(b.shape) == 2 and x.shape == b.shape[1:]:
        weight = graph.permute(b, [1, 0])
        return graph.call(LINEAR, x=a, weight=weight, bias=x, precision=_precision(t, "linear", a))
    if not alpha or (a.dtype in HALF_TYPES and alpha != 1):  # the product alone may be NaN, or overflow
        raise Unsupported("it scales its product by zero, or before rounding it")
    y = graph.map("mul", _product(t, a, b), alpha)
    return graph.map("add", y, graph.map("mul", x, beta)) if beta else y


@float_rule(aten._native_batch_norm_legit_no_training)
def _batch_norm_given(
    t: Translation, x: Value, weight: Any, bias: Any, mean: Value, var: Value, momentum: float, eps: float
) -> list[Value]:
    y = normalize(t.graph, x, mean, var, weight, bias, eps=eps)
    if t.device.type == "cpu":  # there PyTorch saves nothing
        return [y, *[t.graph.full([0], 0.0, x.dtype)] * 2]
    return [y, mean, t.graph.map("reciprocal", t.graph.map("sqrt", t.graph.map("add", var, eps)))]


@float_rule(aten._native_batch_norm_legit_functional)
def _batch_norm_running(
    t: Translation, x: Value, weight: Any, bias: Any, mean: Value, var: Value, training: bool, *numbers: float
) -> Any:
    _without_statistics(training)
    return [*_batch_norm_given(t, x, weight, bias, mean, var, *numbers), mean, var]


@float_rule(aten.native_batch_norm_backward)
def _batch_norm_backward(
    t: Translation, grad: Value, x: Value, weight: Any, *rest: Any
) -> list[Value | None]:
    """A bias's value does not matter, and the gradients that are not wanted are dropped."""
    mean, var, _, _, training, eps, wanted = rest
    _without_statistics(training)
    bias = (weight or t.graph.full(x.shape[1:2], 0.0, x.dtype)) if wanted[2] else None
    operands = {"grad": grad, "x": x, "weight": weight, "bias": bias, "stats.mean": mean, "stats.var": var}
    return _gradients(t.graph.results(BATCH_NORM_BACKWARD, operands | {"eps": eps}))


def _without_statistics(are_needed: bool) -> None:
    """Where a norm's are, `substitutes` has put our own op in its place, unless the call was unusual."""
    if are_needed:
        raise Unsupported("dparrays keeps a norm's statistics in another form")


@float_rule(aten.native_group_norm)
def _group_norm(t: Translation, x: Value, weight: Any, bias: Any, *rest: Any) -> list[Value]:
    _without_statistics(t.is_used(1, 2))
    return [t.graph.call(GROUP_NORM, x=x, groups=rest[-2], weight=weight, bias=bias, eps=rest[-1])] * 3


@float_rule(aten.native_layer_norm)
def _layer_norm(t: Translation, x: Value, shape: Sizes, weight: Any, bias: Any, eps: float) -> list[Value]:
    _without_statistics(t.is_used(1, 2))
    axes = tuple(range(-len(shape), 0))
    return [t.graph.call(LAYER_NORM, x=x, weight=weight, bias=bias, axis=axes, eps=eps)] * 3


@float_rule(aten._fused_rms_norm)
def _rms_norm(t: Translation, x: Value, shape: Sizes, weight: Any, eps: float | None) -> list[Value]:
    _without_statistics(t.is_used(1))
    eps = float(np.finfo(real_type(x.dtype)).eps) if eps is None else eps
    return [t.graph.call(RMS_NORM, x=x, weight=weight, axis=tuple(range(-len(shape), 0)), eps=eps)] * 2


def _softmax(
    declaration: Declaration[..., Any], t: Translation, x: Value, dim: int, _half_to_float: bool
) -> Value:
    return t.graph.call(declaration, x=t.graph.cast(x, t.result.dtype), axis=dim)


def _softmax_backward(
    declaration: Declaration[..., Any], t: Translation, grad: Value, y: Value, dim: int, _: Any
) -> Value:
    assert declaration.gradient
    return t.graph.call(declaration.gradient.backward, grad=grad, x=y, y=y, axis=dim)


float_rule(aten._softmax_backward_data)(functools.partial(_softmax_backward, SOFTMAX))
float_rule(aten._log_softmax_backward_data)(functools.partial(_softmax_backward, LOG_SOFTMAX))
float_rule(aten._softmax)(functools.partial(_softmax, SOFTMAX))
float_rule(aten._log_softmax)(functools.partial(_softmax, LOG_SOFTMAX))


@float_rule(aten._safe_softmax)
def _safe_softmax(t: Translation, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row of -inf gives zeros."""
    graph, x = t.graph, t.graph.cast(x, t.result.dtype)
    if not x.size or not x.shape:
        raise Unsupported("there is nothing to reduce")
    largest = reduced(graph, x, "max", (dim % len(x.shape),), keep=True)
    is_empty = graph.map("eq", largest, -math.inf, dtype="bool")
    return graph.map("select", is_empty, 0.0, graph.call(SOFTMAX, x=x, axis=dim), dtype=x.dtype)


def _window(
    t: Translation, x: Value, window: Sizes, stride: Sizes, padding: int | Sizes, ceil_mode: bool
) -> Named:
    if f"{len(x.shape) - 2}d" not in str(t.node.target):
        raise Unsupported("it has no batch axis")
    sizes = {"window": window, "stride": stride or window, "padding": padding}
    return {name: _per_axis(numbers, x) for name, numbers in sizes.items()} | {"x": x, "ceil_mode": ceil_mode}


@rule(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def _max_pool(
    t: Translation,
    x: Value,
    window: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    dilation: int | Sizes = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    options = {"dilation": _per_axis(dilation, x), "return_indices": t.is_used(1)}
    found = t.graph.results(MAX_POOL, _window(t, x, window, stride, padding, ceil_mode) | options)
    return [found["out"], found.get("indices")]


@rule(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def _max_pool_backward(t: Translation, grad: Value, x: Value, *rest: Any) -> Value:
    window, stride, padding, dilation, ceil_mode, _indices = rest
    options = _window(t, x, window, stride, padding, ceil_mode)
    return t.graph.call(MAX_POOL_BACKWARD, grad=grad, dilation=_per_axis(dilation, x), **options)


def _averaging(
    t: Translation,
    x: Value,
    window: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Named:
    if divisor is not None:
        raise Unsupported("it has a divisor of its own")
    return _window(t, x, window, stride, padding, ceil_mode) | {"count_include_pad": count_include_pad}


@float_rule(aten.avg_pool2d, aten.avg_pool3d)
def _avg_pool(t: Translation, *arguments: Any) -> Value:
    return t.graph.call(AVG_POOL, **_averaging(t, *arguments))


@float_rule(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
def _avg_pool_backward(t: Translation, grad: Value, *arguments: Any) -> Value:
    return t.graph.call(AVG_POOL_BACKWARD, grad=grad, **_averaging(t, *arguments))


@float_rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_avg_pool(t: Translation, x: Value, size: Sizes) -> Any:
    pairs = list(zip(x.shape[-len(size) :], size, strict=True))
    if any(not outputs or inputs % outputs for inputs, outputs in pairs):
        raise Unsupported("its windows differ in size")
    return _avg_pool(t, x, [inputs // outputs for inputs, outputs in pairs])


@rule("dparrays")
def _custom(t: Translation, *arguments: Any) -> Any:
    """Any op of `dparrays.torch`, by its declaration."""

    def evaluate(declaration: Declaration[..., Any], operands: Named, options: Named) -> Named:
        if operands.get("indices") or (operands.get("lengths") and "q" not in operands):
            raise Unsupported("its lengths or indices have to be checked")
        kept = declaration.kept.results if declaration.kept else ()
        empty = {name: t.graph.full([0], 0.0, operands["x"].dtype) for name in kept}
        return empty | t.graph.results(declaration, operands | options)

    return CUSTOM_OPS[t.node.target](evaluate, *arguments)
