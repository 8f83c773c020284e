"""Recognizes attention that is spelled out: a product, scales and masks, a softmax, and a second product.

What is spelled out keeps its NaNs: that of a row with no key, and those that a hidden key or value spreads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...dtypes import FLOAT_TYPES, HALF_TYPES
from ..attention import attend, lacks_tensor_cores
from ..builder import Graph
from ..nodes import Node, Operation, Value, View, real_type
from ..reductions import reduced
from ..views import Reshape, span
from .common import is_call, is_plain
from .masks import Band, Masks, Term
from .matching import (
    along_rows,
    converted_from,
    is_read_once,
    narrowed,
    number_in,
    reduces,
    step_of,
    unexpanded,
    with_number,
)
from .peeking import peek

_LARGEST_HEAD = 256  # larger ones do enough arithmetic for each score that plain products are quicker
_SCORES_AT = {"add": (0, 1), "mul": (0, 1), "sub": (0,), "truediv": (0,), "select": (1, 2)}  # which operands


@dataclass
class _Scores:
    """`select(all of seen, q @ k * scale * factor + bias, hidden)`"""

    product: Operation
    scale: Any = 1.0
    factor: Value | None = None  # which is not known yet, and is the same for all keys
    bias: Value | None = None
    seen: list[Term] = field(default_factory=list)
    hidden: float = -math.inf


def _product(node: Node | None) -> Operation | None:
    """One of matrices, with nothing after it."""
    product = is_call(node, "matmul", "linear")
    return (
        product
        if product and [len(x.shape) > 1 for x in product.inputs] == [True, True] and is_plain(product)
        else None
    )


def _factors(graph: Graph, product: Operation) -> tuple[Value, Value]:
    a, b = product.inputs
    return a, graph.permute(b, [1, 0]) if product.name == "linear" else b


def _regrouped(x: Value) -> Value | None:
    """The same matrices, before their batch axes were merged or split."""
    is_reshape = isinstance(x.node, View) and isinstance(x.node.look, Reshape)
    source = x.node.inputs[0] if x.node and is_reshape else None
    return source if source and source.shape[:-3:-1] == x.shape[:-3:-1] else None  # the last axis first


def _unwrapped(x: Value) -> Value:
    """Before the conversions and regroupings that nothing else reads."""
    while x.uses == 1 and (source := converted_from(x) or _regrouped(x)):
        x = source
    return x


def _before_clearing(graph: Graph, y: Value) -> Value | None:
    """The x of `where(isnan(x), 0, x)`, as ONNX's exporters guard a softmax."""
    name, operands = step_of(y)
    if name != "select" or y.uses != 1 or number_in(graph, operands[1]) != 0 or not is_read_once(operands[0]):
        return None
    return operands[2] if step_of(operands[0]) == ("isnan", [operands[2]]) else None


def _softmax_of(graph: Graph, y: Value, uses: int = 1) -> tuple[Value, int, float] | None:
    """Its scores, how often it reads them, and what it gives for a row of -inf."""
    name, operands = step_of(y)
    if y.uses != uses:
        return None
    if (softmax := is_call(y.node, "softmax")) and softmax.options["axis"] in (-1, len(y.shape) - 1):
        return softmax.inputs[0], 1, math.nan
    if name == "truediv" and along_rows(operands[1], "sum") is operands[0] and is_read_once(operands[1]):
        reads, (name, operands) = operands[0].uses, step_of(operands[0])
        if name != "exp" or reads != 2 or operands[0].uses != 1:
            return None
        name, operands = step_of(operands[0])
        is_shifted = name == "sub" and along_rows(operands[1], "max") is operands[0]
        return (operands[0], 2, math.nan) if is_shifted and is_read_once(operands[1]) else None
    if name == "select" and number_in(graph, operands[1]) == 0 and isinstance(operands[2], Value):
        (name, sides), inner = step_of(unexpanded(operands[0])), _softmax_of(graph, operands[2])
        if inner and name == "eq" and sides[1] == -math.inf and along_rows(sides[0], "max") is inner[0]:
            return inner[0], inner[1] + 1, 0.0
    return None


def _with_factor(graph: Graph, scores: _Scores, name: str, factor: Any, x: Value) -> _Scores | None:
    """It will scale the queries, which 16 bits could not bear."""
    is_array = isinstance(factor, Value)
    if scores.factor or scores.bias or scores.seen or scores.product.outputs[0].dtype in HALF_TYPES:
        return None
    if is_array and narrowed(graph, factor).shape[-1] != 1:
        return None
    factor = graph.map(name, 1.0, narrowed(graph, factor) if is_array else factor, dtype=x.dtype)
    return replace(scores, factor=factor)


def _scores_of(masks: Masks, x: Any, uses: int = 1, depth: int = 8) -> _Scores | None:
    graph = masks.graph
    if not isinstance(x, Value) or x.uses != uses or x.dtype not in FLOAT_TYPES or not depth:
        return None
    if product := _product(x.node):
        return _Scores(product)
    if source := converted_from(x):
        return _scores_of(masks, source, 1, depth - 1)
    if (source := _regrouped(x)) and (found := _scores_of(masks, source, 1, depth - 1)):
        found.factor, found.bias = (
            y and graph.reshape(graph.expand(y, source.shape), x.shape) for y in (found.factor, found.bias)
        )
        found.seen = [masks.viewed(term, Reshape(x.shape)) for term in found.seen]
        return found
    if (scaled := with_number(graph, x, "mul")) and (found := _scores_of(masks, scaled[0], 1, depth - 1)):
        if not 0 < scaled[1] < math.inf:
            return None
        bias = found.bias and graph.map("mul", found.bias, scaled[1], dtype=real_type(x.dtype))
        return replace(found, scale=found.scale * scaled[1], bias=bias, hidden=found.hidden * scaled[1])
    name, operands = step_of(x)
    for at in _SCORES_AT.get(name, ()):
        if not (found := _scores_of(masks, operands[at], 1, depth - 1)):
            continue
        if name in ("mul", "truediv"):
            return _with_factor(graph, found, name, operands[1 - at], x)
        if name == "select":
            hidden, seen = number_in(graph, operands[3 - at]), masks.terms(operands[0], at == 1)
            fits = (
                isinstance(hidden, (int, float))
                and hidden < math.inf
                and (not found.seen or hidden == found.hidden)
            )
            return (
                replace(found, seen=found.seen + seen, hidden=hidden) if fits and seen is not None else None
            )
        if found.seen or not isinstance(term := operands[1 - at], Value):
            return None
        terms = (found.bias and narrowed(graph, found.bias)) or 0.0, narrowed(graph, term)
        if (known := peek(graph, terms[1])) is not None and not known.any():
            return found
        is_alone = name == "add" and not found.bias and term.dtype in FLOAT_TYPES
        return replace(
            found, bias=terms[1] if is_alone else graph.map(name, *terms, dtype=real_type(x.dtype))
        )
    return None


def _batched(graph: Graph, x: Value, own: tuple[int, ...], wanted: tuple[int, ...]) -> Value:
    """The operand of a product whose batch axes were its `own`."""
    return graph.reshape(graph.expand(x, (*own, *x.shape[-2:])), (*wanted, *x.shape[-2:]))


def _unweighted(graph: Graph, v: Value) -> Value:
    """The result for weights of zero: NaN where a value is not finite."""
    return reduced(graph, graph.map("mul", narrowed(graph, v), 0.0), "sum", (len(v.shape) - 2,), keep=True)


def _with_spread_nans(graph: Graph, y: Value, v: Value, band: Band) -> Value:
    """Zero times a hidden value is NaN unless that is finite, and a band's hidden values are not read."""
    dtype, far = ("int32", 2**30) if v.shape[-2] + y.shape[-2] < 2**28 else ("int64", 2**62)
    keys, rows = (graph.cast(graph.along(graph.positions(x.shape[-2]), 0, 2), dtype) for x in (v, y))
    is_finite, shift = graph.map("isfinite", narrowed(graph, v), dtype="bool"), band.keys - y.shape[-2]
    ends = [("max", "ge", -far, band.window if band.window and not band.causal else 1)]
    for extreme, test, none, reach in ends + ([("min", "le", far, -band.window)] if band.window else []):
        faults = graph.map("select", is_finite, none, keys, dtype=dtype)
        fault = reduced(graph, faults, extreme, (len(v.shape) - 2,), keep=True)
        is_hidden = graph.map(test, graph.map("sub", fault, shift + reach, dtype=dtype), rows, dtype="bool")
        y = graph.map("select", is_hidden, math.nan, y, dtype=y.dtype)
    return y


def _cut_to(graph: Graph, x: Value, axis: int, length: int) -> Value:
    return x if x.shape[axis] == 1 else graph.cut(x, axis, span(0, length))


def _masked(masks: Masks, q: Value, k: Value, v: Value, scores: _Scores, **options: Any) -> Value | None:
    graph, keys, mask, real = masks.graph, k.shape[-2], scores.bias, real_type(q.dtype)
    band = Band(keys, False, None, scores.seen)
    if scores.hidden == -math.inf:
        band = masks.band(scores.seen, q.shape[-2], keys)
    if (kept := masks.joined(band.rest)) and mask:
        # As one mask that is added, they would let a hidden key's NaN through. So such a key becomes zero.
        if kept.shape[-2] != 1:
            return None
        k = graph.map(
            "select", graph.reshape(kept, (*kept.shape[:-2], kept.shape[-1], 1)), k, 0.0, dtype=k.dtype
        )
        mask = graph.map("select", kept, mask, scores.hidden, dtype=real)
    mask = graph.cast(mask, q.dtype if mask.dtype == q.dtype else real) if mask else kept
    y = attend(
        graph,
        q,
        _cut_to(graph, k, -2, band.keys),
        _cut_to(graph, v, -2, band.keys),
        mask and _cut_to(graph, mask, -1, band.keys),
        causal=band.causal,
        window=band.window,
        hidden=scores.hidden,
        skips=False,
        **options,
    )
    return _with_spread_nans(graph, y, v, band) if band.causal or band.window else y


def _fused(masks: Masks, last: Operation) -> Value | None:
    graph, (y,) = masks.graph, last.outputs
    cleared = _before_clearing(graph, weights := _unwrapped(last.inputs[0]))
    softmax = _softmax_of(graph, cleared or weights, 2 if cleared else 1)
    if not softmax or not (scores := _scores_of(masks, *softmax[:2])):
        return None
    batch, first, v = softmax[0].shape[:-2], scores.product, _factors(graph, last)[1]
    q, k = _factors(graph, first)
    size, types = max(k.shape[-2], v.shape[-1]), {q.dtype, k.dtype, v.dtype}
    dtype = "float64" if "float64" in (*types, softmax[0].dtype) else "float32" if len(types) > 1 else q.dtype
    if not (y.size and k.size) or math.prod(y.shape[:-2]) != math.prod(batch):
        return None
    if size > _LARGEST_HEAD or lacks_tensor_cores(graph.device, dtype, size):
        return None
    q, k, v = (graph.cast(x, dtype) for x in (q, k, v))
    q, k = (_batched(graph, x, first.outputs[0].shape[:-2], batch) for x in (q, k))
    k, v = graph.permute(k, [*range(len(batch)), -1, -2]), _batched(graph, v, y.shape[:-2], batch)
    if scores.factor:
        q = graph.map("mul", q, narrowed(graph, scores.factor), dtype=q.dtype)
    precision = first.options["precision"]
    result = _masked(masks, q, k, v, scores, scale=scores.scale, precision=precision, empty=softmax[2])
    if result and cleared:  # a row of weights is all NaN, or has none
        is_nan = graph.map("isnan", result, dtype="bool")
        result = graph.map("select", is_nan, _unweighted(graph, v), result, dtype=result.dtype)
    return result and graph.reshape(graph.cast(result, y.dtype), y.shape)


def recognize_attention(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        product = _product(node)
        return [y] if product and (y := _fused(masks, product)) else None

    if any(is_call(node, "softmax") or reduces(node, "max") for node in graph.nodes):
        masks = Masks(graph)
        graph.rewrite(rule)
