"""Nearest upsampling followed by a convolution is a transposed convolution with fewer taps for each output.

Upsampling by s repeats each input s times, which is a transposed convolution by s ones. Convolving the
weight with those ones gives k + s - 1 taps, of which each output meets one in s: 2x2 in place of 3x3.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...ops import arguments
from ...ops.convolution import CONV_TRANSPOSE
from ...ops.extents import padding_pairs
from ..builder import Graph
from ..nodes import Node, Operation, Value
from .common import changed, image_axes, is_call
from .peeking import LIMITS, peek


def _factors(resize: Operation, axes: Sequence[int]) -> list[int] | None:
    """By how much it repeats each spatial axis, if that is all that it does."""
    x, (y,) = resize.operands["x"], resize.outputs
    if resize.options["mode"] not in ("nearest", "nearest-exact") or image_axes(resize) != axes or not x.size:
        return None
    factors = [int(y.shape[axis] // x.shape[axis]) for axis in axes[2:]]
    scale = resize.options["scale"]
    exact = scale is None or arguments.one_per_axis("scale", scale, len(factors)) == factors
    whole = all(y.shape[axis] % x.shape[axis] == 0 for axis in axes[2:])
    return factors if exact and whole and max(factors) > 1 else None


def _spread_weight(graph: Graph, weight: Value, factors: Sequence[int]) -> Value:
    rank = len(weight.shape)
    for axis, factor in enumerate(factors, 2):
        flipped = graph.cut(weight, axis, slice(None, None, -1))
        shifts = ([(i, factor - 1 - i) if a == axis else (0, 0) for a in range(rank)] for i in range(factor))
        weight = functools.reduce(
            functools.partial(graph.map, "add"), [graph.pad(flipped, s) for s in shifts]
        )
    return graph.permute(weight, [1, 0, *range(2, rank)])


def fold_upsampling(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        if not (conv := is_call(node, "conv")) or not (axes := image_axes(conv)):
            return None
        x, weight, options, rank = conv.operands["x"], conv.operands["weight"], conv.options, len(axes) - 2
        resize = is_call(x.node, "resize")
        factors = _factors(resize, axes) if resize and x.uses == 1 and weight.constant else None
        steps = {
            n for name in ("stride", "dilation") for n in arguments.per_axis(name, options[name], rank, 1)
        }
        simple = steps == {1} and options["groups"] == 1 and not isinstance(options["padding"], str)
        if (
            not resize
            or not factors
            or not simple
            or options["padding_mode"] != "zeros"
            or options["precision"] == "direct"
        ):
            return None
        pairs = zip(weight.shape[2:], padding_pairs(options["padding"], rank), strict=True)
        padding = [[taps - 1 - end for end in pair] for taps, pair in pairs]
        taps = peek(graph, weight) if weight.dtype == x.dtype == resize.operands["x"].dtype else None
        if min(map(min, padding)) < 0 or taps is None:
            return None
        # The taps are summed in their own type.
        if not float(np.abs(taps).max(initial=0)) * math.prod(factors) < LIMITS[weight.dtype].largest:
            return None
        source, spread = resize.operands["x"], _spread_weight(graph, weight, factors)
        new = {
            "x": source,
            "weight": spread,
            "stride": factors,
            "padding": padding,
            "output_padding": 0,
            "output_size": None,
        }
        return changed(graph, conv, "upsampling", new, declaration=CONV_TRANSPOSE)

    graph.rewrite(rule)
