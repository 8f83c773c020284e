"""Recognizes a layer, RMS or group norm that is spelled out, with its weight, bias and conversions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...dtypes import FLOAT_TYPES, itemsize
from ...ops.group_norm import GROUP_NORM
from ...ops.layer_norm import LAYER_NORM, RMS_NORM
from ..builder import Graph
from ..nodes import Node, Operation, Value, View, real_type
from ..views import Reshape
from .common import changed, is_call, is_plain
from .matching import (
    along_rows,
    converted_from,
    is_read_once,
    narrowed,
    reduces,
    step_of,
    unexpanded,
    with_number,
)

_SHORTEST = 16  # rows: shorter ones are better unrolled into a formula


def _spread(x: Value, scale: Any, divides: bool) -> Value | None:
    """What `x` is divided by the root of. If a backward pass needs that too, the steps have to stay."""
    name, operands = step_of(unexpanded(scale)) if is_read_once(scale) else ("", [])
    if not divides and (name == "reciprocal" or (name == "truediv" and operands[0] == 1)):
        return _spread(x, operands[-1], divides=True)
    is_root = name in (("sqrt", "half_power") if divides else ("rsqrt",))
    return (
        operands[0]
        if is_root and is_read_once(operands[0]) and len(operands[0].shape) == len(x.shape)
        else None
    )


def _squared(y: Value | None) -> Value | None:
    name, operands = step_of(y)
    return operands[0] if name == "square" or (name == "mul" and operands[0] is operands[1]) else None


def _uncentred(x: Value) -> Value | None:
    name, operands = step_of(x)
    is_centred = name == "sub" and along_rows(operands[1], "mean") is operands[0]
    return operands[0] if is_centred and operands[0].dtype == x.dtype else None


def _ends_an_operation(x: Any, depth: int = 3) -> bool:
    """Whether it comes from one, perhaps through a conversion, a scale and a bias."""
    if not isinstance(x, Value) or isinstance(x.viewed.node, Operation):
        return isinstance(x, Value)
    name, operands = step_of(x.viewed)
    goes_on = depth > 0 and x.uses == 1 and name in ("add", "mul", "cast")
    return goes_on and any(_ends_an_operation(y, depth - 1) for y in operands if is_read_once(y))


def _is_loose_sum(x: Value) -> bool:
    """Whether no epilogue will take it. Then it and the norm's plain steps become one kernel."""
    name, terms = step_of(converted_from(x) or x)
    return name == "add" and all(isinstance(y, Value) and not _ends_an_operation(y) for y in terms)


def _normalized(graph: Graph, x: Any, scale: Any, divides: bool, dtype: str) -> Value | None:
    spread = _spread(x, scale, divides) if isinstance(x, Value) and x.shape else None
    if not spread or not (found := with_number(graph, spread, "add")) or x.shape[-1] < _SHORTEST:
        return None
    (moment, eps), source = found, _uncentred(x)
    squared = _squared(along_rows(moment, "mean"))
    # HuggingFace's T5 takes the squares of a wider copy.
    is_squares = squared is not None and x in (squared, converted_from(squared))
    if (
        not eps > 0
        or itemsize(dtype) < itemsize(x.dtype)
        or not (is_squares or (source and along_rows(moment, "var") is source))
    ):
        return None
    if _is_loose_sum(source or x):
        return None
    return graph.call(LAYER_NORM if source else RMS_NORM, x=graph.cast(source or x, dtype), eps=eps)


def _vector(graph: Graph, operand: Any, y: Value, axis: int) -> Value | None:
    """If the operand varies along that axis alone."""
    if not isinstance(operand, Value) or operand.dtype != y.dtype:
        return None
    line = narrowed(graph, operand)
    return graph.reshape(line, [line.size]) if line.size == line.shape[axis] == operand.shape[axis] else None


def _open_norm(y: Any) -> Operation | None:
    """The norm over the last axis that made it, if that can take on more."""
    norm = is_call(y.node, "layer_norm", "rms_norm") if isinstance(y, Value) and y.uses == 1 else None
    return norm if norm and is_plain(norm) and norm.options["axis"] in (-1, (-1,)) and y.size else None


def _open_group_norm(y: Any) -> Operation | None:
    """Likewise, with its channels second."""
    norm = is_call(y.node, "group_norm") if isinstance(y, Value) and y.uses == 1 else None
    if not norm or not is_plain(norm) or len(norm.outputs) > 1 or not {*norm.names} <= {"x", "weight"}:
        return None
    return (
        norm
        if all(norm.options[name] is None for name in ("layout", "dtype", "out_scale")) and y.size
        else None
    )


def _regrouped(graph: Graph, node: View) -> Sequence[Value] | None:
    """ONNX's exporters make a channel of each group, normalize those, and undo the reshaping."""
    (grouped,), (y,) = node.inputs, node.outputs
    if not isinstance(node.look, Reshape) or not (norm := _open_group_norm(grouped)) or norm.names != ["x"]:
        return None
    if len(y.shape) < 3 or y.shape[0] != grouped.shape[0] or y.shape[1] % norm.options["groups"]:
        return None
    return changed(graph, norm, None, {"x": graph.reshape(norm.inputs[0], y.shape)})


def _with_vector(graph: Graph, x: Any, role: str, other: Any) -> Sequence[Value] | None:
    """The norm that made x, with a weight or a bias."""
    norm = _open_norm(x) or _open_group_norm(x)
    if not norm or role not in norm.declaration.operands or not {role, "bias"}.isdisjoint(norm.names):
        return None
    if vector := _vector(graph, other, x, 1 if norm.name == "group_norm" else -1):
        return changed(graph, norm, None, {role: vector})
    # An instance norm of signals, which a convolution has left with their channels last.
    is_signal = norm.name == "layer_norm" and norm.names == ["x"] and len(x.shape) == 3
    if is_signal and type(x.shape[1]) is int and (vector := _vector(graph, other, x, 1)):
        arguments = {"x": norm.inputs[0], "groups": x.shape[1], "eps": norm.options["eps"], role: vector}
        return [graph.call(GROUP_NORM, **arguments)]
    return None


def _narrow_norm(graph: Graph, y: Value) -> Sequence[Value] | None:
    """A norm between two conversions makes them itself, since it computes in float32 anyway."""
    norm = _open_norm(converted_from(y))
    x = converted_from(norm.operands["x"]) if norm else None
    if not norm or not x or x.dtype != y.dtype or norm.outputs[0].dtype != real_type(x.dtype):
        return None
    return changed(graph, norm, None, {"x": x})


def recognize_norms(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        y = node.outputs[0] if len(node.outputs) == 1 else None
        if not y or y.dtype not in FLOAT_TYPES:
            return None
        if isinstance(node, View):
            return _regrouped(graph, node)
        name, operands = step_of(y)
        for x, other in [operands, operands[::-1]][: {"mul": 2, "add": 2, "truediv": 1}.get(name, 0)]:
            if name != "add" and (normal := _normalized(graph, x, other, name == "truediv", y.dtype)):
                return [normal]
            role = {"mul": "weight", "add": "bias"}.get(name, "")
            if getattr(x, "dtype", "") == y.dtype and (values := _with_vector(graph, x, role, other)):
                return values
        return _narrow_norm(graph, y)

    if any(reduces(node, "mean", "var") or is_call(node, "group_norm") for node in graph.nodes):
        graph.rewrite(rule)
