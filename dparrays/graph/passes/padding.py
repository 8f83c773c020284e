"""Padding goes into the convolution that reads it, or else becomes a concatenation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...ops.extents import padding_pairs
from ..builder import Graph
from ..nodes import Node, Pad, Value, View
from ..symbols import sizes_in
from ..views import Slice, length_of, span
from .common import changed, image_axes, is_call
from .peeking import peek


def _fold_cropping(graph: Graph, crop: Slice, y: Value) -> Sequence[Value] | None:
    """That is a padding's gradient, and padding to a transposed convolution."""
    conv = is_call(y.node, "conv_transpose")
    if not conv or y.uses > 1 or "residual" in conv.names or not (axes := image_axes(conv)):
        return None
    padding, parts = conv.options["padding"], [crop.ranges[axis] for axis in axes[2:]]
    starts, sizes = [part.start for part in parts], [*map(length_of, parts)]
    if isinstance(padding, str) or sizes_in(starts) or any(part.step != 1 for part in crop.ranges):
        return None
    if not all(sizes) or any(length_of(crop.ranges[axis]) != y.shape[axis] for axis in axes[:2]):
        return None
    pairs = zip(padding_pairs(padding, len(parts)), starts, strict=True)
    padding = [(before + start, after) for (before, after), start in pairs]
    return changed(graph, conv, "cropping", {"padding": padding, "output_size": sizes})


def fold_padding(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        if isinstance(node, View) and isinstance(node.look, Slice):
            return _fold_cropping(graph, node.look, node.inputs[0])
        conv = is_call(node, "conv", "conv_backward")
        if conv and "x gradient" in conv.results:
            return None
        pad = conv.operands["x"].node if conv else None
        if not conv or not isinstance(pad, Pad) or not (axes := image_axes(conv)):
            return None
        padding, is_zeros = conv.options["padding"], pad.border == "constant"
        if isinstance(padding, str) and padding != "valid":
            return None
        pairs = np.array(padding_pairs(padding, len(axes) - 2))
        if sizes_in(pad.widths):
            return None
        if any(any(pad.widths[axis]) for axis in axes[:2]) or (is_zeros and pad.fill != 0):
            return None
        if pairs.any() and not (is_zeros and conv.options["padding_mode"] == "zeros"):
            return None
        weight = peek(graph, conv.operands["weight"]) if is_zeros else None
        if weight is not None and not np.isfinite(weight).all():  # its own padding is not multiplied
            return None
        padding = (pairs + [pad.widths[axis] for axis in axes[2:]]).tolist()
        mode = "zeros" if is_zeros else pad.border
        return changed(graph, conv, "padding", {"x": pad.inputs[0], "padding": padding, "padding_mode": mode})

    graph.rewrite(rule)


def _runs(places: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The first, the step and the count of each stretch of equal steps."""
    start = 0
    while start < len(places):
        stop = start + 1
        step = places[stop] - places[start] if stop < len(places) else 0
        while stop < len(places) and places[stop] - places[stop - 1] == step:
            stop += 1
        yield places[start], step, stop - start
        start = stop


def _margin(graph: Graph, x: Value, pad: Pad, axis: int, side: int) -> Iterator[Value]:
    size, width = x.shape[axis], pad.widths[axis][side]

    def shape(count: int) -> list[int]:
        return [count if a == axis else n for a, n in enumerate(x.shape)]

    if pad.border == "constant":
        yield from [graph.full(shape(width), pad.fill, x.dtype)] * bool(width)
        return
    near = min(int(width) + 1, size)  # a margin reads so many cells at one end, so the size may stay symbolic
    skip = size - near if side != (pad.border == "wrap") else 0
    places = np.pad(np.arange(near), int(width), pad.border).tolist()  # type: ignore[call-overload]
    for first, step, count in _runs(places[width + near :] if side else places[:width]):
        part = span(skip + first, count if step else 1, step or 1)
        yield graph.expand(graph.cut(x, axis, part), shape(count))


def as_concatenation(graph: Graph, node: Pad) -> Value:
    (x,) = node.inputs
    for axis in (axis for axis, pair in enumerate(node.widths) if any(pair)):
        x = graph.concatenate([*_margin(graph, x, node, axis, 0), x, *_margin(graph, x, node, axis, 1)], axis)
    return x


def expand_padding(graph: Graph) -> None:
    graph.rewrite(lambda node: [as_concatenation(graph, node)] if isinstance(node, Pad) else None)
