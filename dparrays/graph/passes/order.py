"""Puts the images of a network of convolutions in one memory order: channels last, the fastest for them.

Other nodes follow their operands, so only a graph's own inputs and outputs are ever transposed.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...layout import Shape, memory_order
from ...scalars.formulas import copying
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Value, real_type
from ..views import is_broadcast, same_layout
from .common import CONVOLUTIONS, image_axes, is_call

_FEWEST_CHANNELS = 8  # below this, pixels fill the lanes better
_FEWEST_LAYERS = 2  # one alone would not win back the transposing
_LAYERS = (*CONVOLUTIONS, *(f"{name}_backward" for name in CONVOLUTIONS))


def _channels_last(node: Node) -> Shape | None:
    """The order for a convolution that is wide enough."""
    if not (conv := is_call(node, *_LAYERS)) or not (axes := image_axes(conv)):
        return None
    n, c, *spatial = axes
    images = conv.operands["x"], conv.operands.get("grad") or conv.outputs[0]
    return (n, *spatial, c) if max(image.shape[c] for image in images) >= _FEWEST_CHANNELS else None


def _stages_few_channels(graph: Graph, conv: Operation, order: Shape) -> bool:
    """Then a CPU's kernel transposes them on its way, which spares a launch."""
    is_narrow = conv.operands["x"].shape[order[-1]] < _FEWEST_CHANNELS and conv.options["groups"] == 1
    return is_narrow and conv.name in CONVOLUTIONS and graph.device.kind == "cpu"


def _order_if_usual(node: Elementwise, strides: Shape) -> Shape | None:
    """That of a result's wanted strides, if at least half of the operands have it."""
    order = memory_order(node.outputs[0].layout.but(strides=strides))
    whole = [x.layout for x in node.inputs if len(x.shape) == len(node.shape) and not is_broadcast(x.layout)]
    return order if 2 * sum(memory_order(x) == order for x in whole) >= len(whole) else None


def choose_order(graph: Graph) -> None:
    pays = sum(_channels_last(node) is not None for node in graph.nodes) >= _FEWEST_LAYERS
    wanted = {y: strides for y, strides in zip(graph.outputs, graph.output_strides, strict=True) if strides}
    is_as_wanted = all(same_layout(y.layout, strides) for y, strides in wanted.items())
    if is_as_wanted and not any(isinstance(node, Operation) for node in graph.nodes):
        return
    copies: dict[tuple[Value, Shape], Value] = {}

    def ordered(x: Value, order: Shape) -> Value:
        axes = [axis for axis in order if x.shape[axis] > 1]
        if not axes or x.strides[axes[-1]] == 1 or is_broadcast(x.layout):
            return x
        if (x, order) not in copies:
            real = real_type(x.dtype)
            (copies[x, order],) = graph.add(
                Elementwise([x], copying(x.dtype), x.shape, [x.dtype], real, order)
            )
        return copies[x, order]

    def rule(node: Node) -> Sequence[Value] | None:
        if pays and isinstance(node, Operation) and (order := _channels_last(node)):
            images = ["residual", "grad"] + ["x"] * (not _stages_few_channels(graph, node, order))
            node.inputs = [ordered(x, order) if name in images else x for name, x in node.operands.items()]
            node.order = order if node.name in CONVOLUTIONS else None
        if isinstance(node, Elementwise) and (strides := wanted.get(node.outputs[-1])):
            node.order = node.order or _order_if_usual(node, strides)
        for value, layout in zip(node.outputs, node.layouts(), strict=True):
            value.expect(layout.strides)
        return None

    graph.rewrite(rule)
    graph.prune()
