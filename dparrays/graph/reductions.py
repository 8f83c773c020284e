"""The reductions that graphs use. On their own, the array libraries have them."""

from __future__ import annotations

from ..dtypes import FLOAT_TYPES, INTEGER_TYPES
from ..kernels import folds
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
    if x.dtype not in FLOAT_TYPES and options.kind not in folds.PRIMITIVES:
        raise TypeError(f"the {options.kind} of {x.dtype} needs a float type")
    shape = [1 if axis in options.axes else n for axis, n in enumerate(x.shape)]
    return Reduce(x, call.result("out", shape, memory_order(x), x.dtype), options.kind, options.correction)


REDUCE = Declaration(reduce, _state, IMPLEMENTATIONS)
FOLD = Declaration(reduce, _state, folds.IMPLEMENTATIONS, image_types=("bool", *INTEGER_TYPES))


def reduced(graph: Graph, x: Value, kind: str, axes: Shape, keep: bool, correction: float = 0) -> Value:
    """Integers and truth values have sums and extremes, which are exact and of their own type."""
    y = graph.call(
        REDUCE if x.dtype in FLOAT_TYPES else FOLD, x=x, kind=kind, axes=axes, correction=correction
    )
    return y if keep else graph.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])
