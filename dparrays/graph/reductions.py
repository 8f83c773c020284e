"""Reductions over any axes, and what the composite ones are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..dtypes import FLOAT_TYPES
from ..layout import Shape
from .builder import Graph
from .nodes import Node, Reduction, Value, real_type

_OF_NOTHING = {"sum": 0, "prod": 1, "mean": math.nan, "var": math.nan}
_COARSE_UNIT = 2.0**48  # more than any count


def reduced(graph: Graph, x: Value, kind: str, axes: Shape, keep: bool, correction: float = 0) -> Value:
    """`kind` is "sum", "prod", "mean", "var", "max", "min", "argmax" or "argmin".

    The last two give a flat position among the `axes`. Integers and truth values keep their own type.
    """
    if x.dtype not in FLOAT_TYPES and kind in ("mean", "var"):
        raise TypeError(f"the {kind} of {x.dtype} needs a float type")
    if kind not in _OF_NOTHING and not all(x.shape[axis] for axis in axes):
        raise ValueError(f"an empty axis has no {kind}")
    (y,) = graph.add(Reduction([x], kind, tuple(sorted(axes)), correction))
    return y if keep else graph.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])


def expand_reductions(graph: Graph) -> None:
    """Leaves only those that a kernel makes: sums, products, extremes, and the positions of those."""

    def total(x: Value, axes: Shape) -> Value:
        return graph.add(Reduction([x], "sum", axes))[0]

    def quotient(plain: Value, coarse: Value, unit: float, axes: Shape, count: float) -> Value:
        """A sum of finite values may overflow although their mean is finite. Then the coarse one counts."""
        exact, rough = (graph.map("truediv", total(x, axes), count) for x in (plain, coarse))
        rough = graph.map("mul", rough, unit)
        return graph.map(
            "select", graph.map("isfinite", exact, dtype="bool"), exact, rough, dtype=exact.dtype
        )

    def variance(x: Value, mean: Value, node: Reduction, count: int) -> Value:
        """The deviations' own mean is what rounding took from `mean`."""
        deviation = graph.map("sub", x, mean)
        pair = deviation, graph.map("mul", deviation, _COARSE_UNIT**-0.5)
        plain, coarse = (graph.map("mul", each, each) for each in pair)
        rest = graph.map("truediv", total(deviation, node.axes), count)
        moment = quotient(plain, coarse, _COARSE_UNIT, node.axes, count)
        spread = graph.map("sub", moment, graph.map("square", rest))
        spread = graph.map("select", graph.map("isinf", moment, dtype="bool"), moment, spread, dtype=x.dtype)
        divisor = graph.map("relu", graph.full((), count - node.correction, x.dtype))
        return graph.map("mul", graph.map("relu", spread), graph.map("truediv", count, divisor))

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Reduction) or node.kind == "exp_sum":
            return None
        (x,), (y,), kind, axes = node.inputs, node.outputs, node.kind, node.axes
        count = math.prod(x.shape[axis] for axis in axes)
        if not x.size or (count == 1 and kind.startswith("arg")):
            return [graph.full(y.shape, _OF_NOTHING.get(kind, 0), y.dtype)]
        if kind in ("mean", "var"):
            x = graph.cast(x, real_type(x.dtype))
            mean = quotient(x, graph.map("mul", x, 1 / _COARSE_UNIT), _COARSE_UNIT, axes, count)
            return [graph.cast(mean if kind == "mean" else variance(x, mean, node, count), y.dtype)]
        if not kind.startswith("arg"):
            return None
        places = graph.reshape(graph.positions(count), [n if a in axes else 1 for a, n in enumerate(x.shape)])
        return graph.add(Reduction([x, graph.expand(places, x.shape)], kind, axes))

    graph.rewrite(rule)
