"""Folds a shift or a scale of each channel, and so a batch norm, into a product's bias and weight."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...dtypes import FLOAT_TYPES
from ...scalars.formulas import Formula
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Value, real_type
from ..views import Slice
from .common import PRODUCTS, changed, image_axes, is_call, is_plain

_BINARY: dict[Formula, str] = {
    (("input", 0), ("input", 1), (name, 0, 1), ("result", 2)): name
    for name in ("add", "sub", "mul", "truediv")
}
# Scaling a weight on every run pays only if it is this many times smaller than the result, and than this.
_LEAST_RATIO, _LEAST_RESULT = 4, 1 << 17


def normalize(
    graph: Graph, x: Value, mean: Any, var: Any, weight: Any, bias: Any, *, eps: float, remainder: Any = None
) -> Value:
    """Batch norm with given statistics, as the shifts and the scale that `fold_scales` takes.

    After a product, which rounds more than that, the mean goes into the one shift.
    """
    real, rank = real_type(x.dtype), len(x.shape)
    step = functools.partial(graph.map, dtype=real)
    scale = step("truediv", weight or 1.0, step("sqrt", step("add", var, eps)))
    lost = (
        remainder if not is_call(x.node, *PRODUCTS) else step("add", mean, remainder) if remainder else mean
    )
    shift = step("sub", bias or 0.0, step("mul", lost, scale)) if lost else bias
    if not is_call(x.node, *PRODUCTS):
        x = graph.map("sub", x, graph.along(mean, 1, rank))
    x = graph.map("mul", x, graph.along(scale, 1, rank))
    return graph.map("add", x, graph.along(shift, 1, rank)) if shift else x


def _channel_vector(graph: Graph, product: Operation, operand: Value) -> Value | None:
    axes = (0, len(operand.shape) - 1) if product.name == "linear" else image_axes(product)
    if not axes or not operand.size or operand.dtype not in FLOAT_TYPES:
        return None
    if any(
        n > 1 and stride
        for axis, (n, stride) in enumerate(zip(operand.shape, operand.strides, strict=True))
        if axis != axes[1]
    ):
        return None
    line = Slice(tuple(range(n if axis == axes[1] else 1) for axis, n in enumerate(operand.shape)))
    return graph.reshape(graph.view(operand, line), [operand.shape[axes[1]]])


def _scaled_weight(graph: Graph, product: Operation, name: str, scale: Value) -> Value:
    weight = product.operands["weight"]
    if product.name != "conv_transpose":
        return graph.map(name, weight, graph.along(scale, 0, len(weight.shape)))
    groups, (inputs, outputs, *window) = int(product.options["groups"]), weight.shape
    grouped = graph.reshape(weight, [groups, inputs // groups, outputs, *window])
    scale = graph.reshape(scale, [groups, 1, outputs, *[1] * len(window)])
    return graph.reshape(graph.map(name, grouped, scale), weight.shape)


def _fold(graph: Graph, product: Operation, name: str, vector: Value) -> Sequence[Value] | None:
    weight, bias, (y,) = product.operands["weight"], product.operands.get("bias"), product.outputs
    real = real_type(y.dtype)
    if name in ("add", "sub"):
        shift = (
            graph.map(name, bias, vector, dtype=real)
            if bias
            else vector
            if name == "add"
            else graph.map("neg", vector)
        )
        return changed(graph, product, "shift", {"bias": shift})
    pays = y.size >= max(_LEAST_RATIO * weight.size, _LEAST_RESULT)
    if weight.dtype != y.dtype or not (pays or (weight.constant and vector.constant)):
        return None
    scaled = {"bias": graph.map(name, bias, vector, dtype=real)} if bias else {}
    return changed(
        graph, product, "scale", {"weight": _scaled_weight(graph, product, name, vector), **scaled}
    )


def fold_scales(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Elementwise) or not (name := _BINARY.get(node.formula)):
            return None
        for y, other in [node.inputs, node.inputs[::-1]][: 2 if name in ("add", "mul") else 1]:
            product = is_call(y.node, *PRODUCTS)
            if not product or y.uses > 1 or not is_plain(product) or node.dtypes != [y.dtype]:
                continue
            if vector := _channel_vector(graph, product, other):
                return _fold(graph, product, name, vector)
        return None

    graph.rewrite(rule)
