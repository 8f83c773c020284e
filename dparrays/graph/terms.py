"""Arithmetic on a graph's values, with Python's operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..scalars.formulas import Scalar
from .builder import Graph
from .nodes import Value


class Term:
    """A real value with operators, so that formulas read as mathematics. Numbers are folded."""

    def __init__(self, graph: Graph, dtype: str, value: Any) -> None:
        self.graph, self.dtype, self.value = graph, dtype, value

    def like(self, value: Any) -> Term:
        return Term(self.graph, self.dtype, value)

    def call(self, name: str, *others: Any) -> Term:
        graph, operands = self.graph, [self.value, *(getattr(x, "value", x) for x in others)]
        if name == "select" and not isinstance(self.value, (Value, Scalar)):
            return self.like(operands[1 if self.value else 2])
        if name in _FOLDED and not any(isinstance(x, (Value, Scalar)) for x in operands):
            with np.errstate(all="ignore"):
                return self.like(_FOLDED[name](*map(np.dtype(self.dtype).type, operands)).item())
        return self.like(graph.map(name, *operands, dtype="bool" if name in _TESTS else self.dtype))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return functools.partial(self.call, name)

    def __add__(self, other: Any) -> Term:
        return self.call("add", other)

    def __sub__(self, other: Any) -> Term:
        return self.call("sub", other)

    def __mul__(self, other: Any) -> Term:
        return self.call("mul", other)

    def __truediv__(self, other: Any) -> Term:
        return self.call("truediv", other)


_FOLDED = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "abs", "eq", "ge")
}
_FOLDED |= {name: getattr(np, name) for name in ("reciprocal", "hypot", "log", "atan2", "logical_and")}
_TESTS = ("eq", "ne", "le", "ge", "isnan", "isinf", "isfinite", "logical_and", "logical_or")
