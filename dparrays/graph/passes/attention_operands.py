"""Gives attention the operands that it is quickest with, and the order of results that its reader wants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...dtypes import FLOAT_TYPES
from ...layout import memory_order
from ...ops.attention import GRAPH_ATTENTION, GRAPH_ATTENTION_BACKWARD
from ...scalars.formulas import copying, tables_of
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Node, Operation, Value, View, dense, real_type
from ..views import Expand, Look, Permute, Reshape, same_layout, span
from .common import is_call
from .masks import Masks
from .matching import narrowed, with_number

_NAMES = "attention", "attention_backward"
_MODEST = 2.0**10  # a scale further from 1 may be there to keep a product in range


def _unscaled(graph: Graph, x: Value) -> tuple[Value, Any]:
    """An operand, and the number that it was multiplied by."""
    looks: list[Look] = []
    source = x
    while isinstance(source.node, View):
        looks, source = [source.node.look, *looks], source.node.inputs[0]
    scaled = with_number(graph, source, "mul")
    if not scaled or scaled[0].dtype != x.dtype or not 1 / _MODEST < scaled[1] < _MODEST:
        return x, 1.0
    x = scaled[0]
    for look in looks:
        x = graph.view(x, look)
    return x, scaled[1]


def _shared(graph: Graph, x: Value) -> Value:
    """The heads that are repeated to make it."""
    batch, source, swaps = x.shape[0], x, False
    while isinstance(source.node, View):
        look, (before,), rank = source.node.look, source.node.inputs, len(source.shape)
        if isinstance(look, Permute) and look.axes == (*range(rank - 2), rank - 1, rank - 2):
            swaps = not swaps
        elif not isinstance(look, Reshape) or before.shape[-2:] != source.shape[-2:]:
            break
        source = before
        is_repeated = len(source.shape) > 3 and source.shape[-3] > 1 and not source.strides[-3]
        if is_repeated and not x.shape[1] % source.shape[-3]:
            once = graph.cut(source, -3, span(0, 1))
            once = graph.reshape(once, [batch, x.shape[1] // source.shape[-3], *source.shape[-2:]])
            return graph.permute(once, [0, 1, 3, 2]) if swaps else once
    return x if x.strides[1] else graph.cut(x, 1, span(0, 1))


def _period(x: Value, depth: int = 8) -> Any:
    """After how many samples it repeats."""
    node, count = x.node, x.shape[0]
    if count == 1 or not x.strides[0]:
        return 1
    if depth and isinstance(node, View) and isinstance(node.look, (Expand, Reshape)):
        (source,) = node.inputs
        if source.shape[0] == count and (isinstance(node.look, Reshape) or len(source.shape) == len(x.shape)):
            return _period(source, depth - 1)
        is_merged = isinstance(node.look, Reshape) and not count % source.shape[0]
        return count // source.shape[0] if is_merged and not source.strides[0] else count
    if depth and isinstance(node, Elementwise) and node.inputs and not tables_of(node.formula):
        periods = [_period(each, depth // 2) for each in node.inputs]
        return max(periods) if all(n in (1, max(periods)) for n in periods) else count
    return count


def _seen_through(masks: Masks, operands: dict[str, Value], options: dict[str, Any]) -> None:
    """Moves the band of a mask to the options, and keeps what remains as truth values if it can."""
    graph, mask, keys = masks.graph, operands.pop("mask"), operands["k"].shape[2]
    whole = graph.expand(mask, (*operands["q"].shape[:3], keys))
    terms, is_all = (masks.terms(whole) or [], True) if mask.dtype == "bool" else masks.hiding(whole)
    band = masks.band(terms, *whole.shape[2:])
    options |= {"causal": band.causal, "window": band.window}
    operands |= {name: graph.cut(operands[name], 2, span(0, band.keys)) for name in "kv"}
    if rest := masks.joined(band.rest) if is_all else narrowed(graph, whole):
        operands["mask"] = rest if rest.shape[3] == 1 else graph.cut(rest, 3, span(0, band.keys))


def _rebuilt(graph: Graph, node: Operation, operands: dict[str, Value], **fields: Any) -> list[Value]:
    return graph.add(replace(node, inputs=[*operands.values()], names=[*operands], **fields))


def _stacked(graph: Graph, node: Assembly) -> Sequence[Value] | None:
    """The gradients of q, k and v, made where their concatenation lies."""
    whole, parts, places = dense(node.inputs[0].dtype, node.shape), [], list[Any]()
    for part, region in zip(node.inputs, node.regions, strict=True):
        place: Any = region.of(whole)
        while place and part.uses == 1 and isinstance(view := part.node, View):
            part = view.inputs[0]
            place = isinstance(view.look, (Permute, Reshape)) and view.look.inverse(part.shape).of(place)
        parts.append(part)
        places.append(place if part.uses == 1 else None)
    source = is_call(parts[0].node, "attention_backward")
    if not source or source.declaration is not GRAPH_ATTENTION_BACKWARD or not all(places):
        return None
    if source.results != [f"{name} gradient" for name in "qkv"] or parts != list(source.outputs):
        return None
    first, step = places[0], places[1].offset
    stack = first.view((3, *first.shape), (step, *first.strides))
    order = memory_order(stack)
    is_even = (
        x.shape == first.shape and same_layout(x, first.strides) and x.offset == i * step
        for i, x in enumerate(places)
    )
    if not all(is_even) or not stack.is_dense(order):
        return None
    (y,) = _rebuilt(graph, source, source.operands, options=source.options | {"stacked": order})
    return [graph.reshape(graph.permute(y, order), node.shape)]


def arrange_attention(graph: Graph) -> None:
    def by_rows(mask: Value) -> Value:
        """The kernels would transpose it in every call. Here that is done once, or by its own formula."""
        if mask.shape[3] == 1 or mask.strides[3] in (0, 1):
            return mask
        formula, real = copying(mask.dtype), real_type(mask.dtype) if mask.dtype in FLOAT_TYPES else None
        mask = narrowed(graph, mask)
        return graph.add(Elementwise([mask], formula, mask.shape, [mask.dtype], real, (0, 1, 2, 3)))[0]

    def rule(node: Node) -> Sequence[Value] | None:
        if (
            isinstance(node, View)
            and isinstance(node.look, Reshape)
            and isinstance(node.inputs[0].node, View)
        ):
            is_twice = isinstance(node.inputs[0].node.look, Reshape)
            return [graph.view(node.inputs[0], node.look)] if is_twice else None
        if isinstance(node, Assembly) and len(node.inputs) == 3 and not node.overlaps:
            return _stacked(graph, node)
        if isinstance(node, View) and isinstance(node.look, Permute):
            return reordered(node.inputs[0], node.look)
        if not (attention := is_call(node, *_NAMES)) or not all(x.size for x in node.inputs):
            return None
        if attention.name != "attention":
            return backward(attention)
        operands, defaults = attention.operands, GRAPH_ATTENTION.signature.parameters
        options = {
            name: attention.options.get(name, defaults[name].default) for name in GRAPH_ATTENTION.options
        }
        for name in "qk" if options["scale"] is not None and not options["return_stats"] else ():
            operands[name], factor = _unscaled(graph, operands[name])
            options["scale"] *= factor
        k, v = (_shared(graph, operands[name]) for name in "kv")
        operands |= {"k": k, "v": v} if k.shape[1] == v.shape[1] else {}
        simplify_mask(operands, options)
        return _rebuilt(graph, attention, operands, declaration=GRAPH_ATTENTION, options=options)

    def simplify_mask(operands: dict[str, Value], options: dict[str, Any]) -> None:
        is_aligned = options["causal"] or options["window"] is not None or "lengths" in operands
        if "mask" in operands and options["skips"] and not is_aligned:
            _seen_through(masks, operands, options)
        if (mask := operands.get("mask")) and len(mask.shape) == 4:
            operands["mask"] = by_rows(graph.cut(mask, 0, span(0, _period(mask))))

    def backward(node: Operation) -> Sequence[Value] | None:
        """Its gradients have to keep their shapes."""
        if node.declaration is not GRAPH_ATTENTION_BACKWARD or "mask gradient" in node.results:
            return None
        simplify_mask(operands := node.operands, options := dict(node.options))
        is_whole = operands["k"].shape == node.operands["k"].shape
        return _rebuilt(graph, node, operands, options=options) if is_whole else None

    def reordered(x: Value, look: Permute) -> Sequence[Value] | None:
        """So that the heads, once they are moved, merge without a copy."""
        y = x.node.inputs[0] if isinstance(x.node, View) and isinstance(x.node.look, Reshape) else x
        attention, extra = is_call(y.node, "attention"), len(y.shape) - len(x.shape)
        if (
            not attention
            or len(attention.outputs) > 1
            or x.uses > 1
            or y.uses > 1
            or extra < 0
            or y.shape[extra:] != x.shape
        ):
            return None
        order = (*range(extra), *(axis + extra for axis in look.axes))
        if order[-1] != 3:
            return None
        (y,) = _rebuilt(graph, attention, attention.operands, order=order)
        return [graph.view(graph.reshape(y, x.shape), look)]

    if any(is_call(node, *_NAMES) for node in graph.nodes):
        masks = Masks(graph)
        graph.rewrite(rule)
