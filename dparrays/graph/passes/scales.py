"""Folds a shift or a scale of each channel, and so a batch norm, into a product's bias and weight.

A scale is folded only if it and the weight are constant, and the scaled weight is seen to keep its digits.
An integer product takes any scales, as an operand.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dtypes import FLOAT_TYPES
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Value, View, real_type
from ..views import Expand, Reshape, Slice, span
from .common import CONVOLUTIONS, PRODUCTS, changed, image_axes, is_call, is_plain
from .matching import step_of, unexpanded
from .peeking import LIMITS, peek

_LARGEST_SCALE = 2.0**16  # a larger one could make terms overflow that would have cancelled


def normalize(
    graph: Graph, x: Value, mean: Any, var: Any, weight: Any, bias: Any, *, eps: float, remainder: Any = None
) -> Value:
    """Batch norm with given statistics, as the shifts and the scale that `fold_scales` takes."""
    step, rank = functools.partial(graph.map, dtype=real_type(x.dtype)), len(x.shape)
    scale = step("truediv", weight or 1.0, step("sqrt", step("add", var, eps)))
    for name, vector in (("sub", mean), ("sub", remainder), ("mul", scale), ("add", bias)):
        x = graph.map(name, x, graph.along(vector, 1, rank)) if vector else x
    return x


def _channel_vector(graph: Graph, product: Operation, operand: Value) -> Value | None:
    axes = (0, len(operand.shape) - 1) if product.name not in CONVOLUTIONS else image_axes(product)
    if not axes or not operand.size or operand.dtype not in FLOAT_TYPES:
        return None
    if any(
        n > 1 and stride
        for axis, (n, stride) in enumerate(zip(operand.shape, operand.strides, strict=True))
        if axis != axes[1]
    ):
        return None
    line = Slice(tuple(span(0, n if axis == axes[1] else 1) for axis, n in enumerate(operand.shape)))
    return graph.reshape(graph.view(operand, line), [operand.shape[axes[1]]])


def _keeps_its_digits(graph: Graph, name: str, weight: Value, scale: Value) -> bool:
    """Both have the axes of the groups, of the inputs and outputs in either order, and of the taps.

    No scaled weight may overflow, and no input or output may be left with subnormal ones alone.
    """
    factors = peek(graph, scale)
    if factors is None or (weights := peek(graph, weight)) is None or not weights.size:
        return False
    with np.errstate(all="ignore"):
        factors = np.abs(factors.astype(float) if name == "mul" else 1 / factors.astype(float))[..., 0]
        before = np.abs(weights).max(axis=-1)
        scaled, (least, largest) = before * factors, LIMITS[weight.dtype]
    counts = (before != 0) & (factors != 0)
    lost = ((scaled.max(axis) < least) & counts.any(axis) for axis in (1, 2))
    return bool(scaled.max() < largest and factors.max() <= _LARGEST_SCALE) and not any(map(np.any, lost))


def _scaled_weight(graph: Graph, product: Operation, name: str, scale: Value) -> Value | None:
    weight, groups = product.operands["weight"], int(product.options.get("groups", 1))
    rows, columns, *window = weight.shape
    grouped = graph.reshape(weight, [groups, rows // groups, columns, int(np.prod(window))])
    is_transposed = product.name == "conv_transpose"
    factors = graph.reshape(
        scale, [groups, 1, columns, 1] if is_transposed else [groups, rows // groups, 1, 1]
    )
    if not _keeps_its_digits(graph, name, grouped, factors):
        return None
    return graph.reshape(graph.map(name, grouped, factors), weight.shape)


def _fold(graph: Graph, product: Operation, name: str, vector: Value) -> Sequence[Value] | None:
    weight, bias, (y,) = product.operands["weight"], product.operands.get("bias"), product.outputs
    step = functools.partial(graph.map, dtype=real_type(y.dtype))
    if name == "add":
        return changed(graph, product, "shift", {"bias": step(name, bias, vector) if bias else vector})
    if not vector.is_fixed or not weight.is_fixed:
        return None
    if name == "sub":
        return changed(graph, product, "shift", {"bias": step(name, bias or 0.0, vector)})
    if weight.dtype != y.dtype or not (scaled := _scaled_weight(graph, product, name, vector)):
        return None
    return changed(
        graph, product, "scale", {"weight": scaled} | ({"bias": step(name, bias, vector)} if bias else {})
    )


def _scaled_integers(graph: Graph, floats: Value, scales: Value) -> Sequence[Value] | None:
    """`floats * scales`, if those are an integer product's sums. A factor of the scales spares a launch."""
    name, sources = step_of(floats)
    product = is_call(sources[0].node, "integer_matmul") if name == "cast" and floats.uses == 1 else None
    if not product or sources[0].dtype != "int32" or sources[0].uses > 1:
        return None
    if {floats.dtype, scales.dtype} != {"float32"} or not (vector := _channel_vector(graph, product, scales)):
        return None
    while isinstance(scales.node, View) and isinstance(scales.node.look, (Expand, Reshape)):
        scales = scales.node.inputs[0]
    (name, factors), operands = step_of(scales), {"scales": vector}
    if name == "mul" and all(x.dtype == "float32" for x in factors if isinstance(x, Value)):
        for one, others in factors, factors[::-1]:
            if isinstance(one, Value) and unexpanded(one).size == 1 and scales.size in (1, vector.size):
                whole = others if isinstance(others, Value) else graph.full([], others, "float32")
                operands["scales"] = graph.expand(graph.reshape(whole, [whole.size]), vector.shape)
                operands["factor"] = graph.reshape(unexpanded(one), [1])
    return changed(graph, product, "scale", operands)


def fold_scales(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Elementwise) or len(node.inputs) != 2:
            return None
        name, operands = node.sole_step
        for y, other in [operands, operands[::-1]][
            : {"add": 2, "mul": 2, "sub": 1, "truediv": 1}.get(name, 0)
        ]:
            if name == "mul" and node.dtypes == ["float32"] and (scaled := _scaled_integers(graph, y, other)):
                return scaled
            product = is_call(y.node, *PRODUCTS, *["integer_matmul"] * (y.dtype in FLOAT_TYPES))
            if not product or y.uses > 1 or not is_plain(product) or node.dtypes != [y.dtype]:
                continue
            if vector := _channel_vector(graph, product, other):
                return _fold(graph, product, name, vector)
        return None

    graph.rewrite(rule)
