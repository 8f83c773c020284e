"""The reductions that graphs use. On their own, the array libraries have them."""

from __future__ import annotations

from ..kernels.reductions import IMPLEMENTATIONS
from ..layout import Shape, memory_order
from ..ops.arguments import Array
from ..ops.declaration import Declaration, Options
from ..problems import Reduce
from ..runtime import Call
from .builder import Graph
from .nodes import Value


def reduce(x: Array, kind: str, axes: Shape, correction: float = 0) -> None:
    """`kind` is "sum", "mean", "var", "max" or "min". The reduced axes stay, with size 1."""


def _state(call: Call, options: Options) -> Reduce:
    x = call.required("x")
    shape = [1 if axis in options.axes else n for axis, n in enumerate(x.shape)]
    return Reduce(x, call.result("out", shape, memory_order(x)), options.kind, options.correction)


REDUCE = Declaration(reduce, _state, IMPLEMENTATIONS)


def reduced(graph: Graph, x: Value, kind: str, axes: Shape, keep: bool, correction: float = 0) -> Value:
    y = graph.call(REDUCE, x=x, kind=kind, axes=axes, correction=correction)
    return y if keep else graph.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])
