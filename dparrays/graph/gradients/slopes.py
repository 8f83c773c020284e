"""Kernel code as a formula of primitives: it runs with an emitter that notes steps in place of instructions.

The table of primitives has its slopes as such code. As formulas, they can be differentiated in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from ...language import Vec
from ...language.values import EMITTER
from ...scalars.formulas import Formula, Steps, restricted
from ...scalars.primitives import PRIMITIVES
from ..builder import Graph
from ..nodes import Value

_NAMES = {"div": "truediv", "and_": "logical_and", "or_": "logical_or", "xor": "logical_xor"}
_NAMES |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_NAMES |= {"fabs": "abs", "tgamma": "gamma"}
_LARGEST_EXPONENTS = {"float32": 80.0, "float64": 700.0}


class _Recorder:
    def __init__(self, real: str) -> None:
        self.steps, self.real, self.target = Steps(), real, SimpleNamespace(real=real)

    def run(self, code: Callable[..., Any], places: Iterable[int]) -> Any:
        token = EMITTER.set(self)  # type: ignore[arg-type]
        try:
            return code(*(Vec(at, "real", 1) for at in places))
        finally:
            EMITTER.reset(token)

    def place(self, x: Any) -> int:
        return x.code if isinstance(x, Vec) else self.steps.add("number", self.real, detail=float(x))

    def builtin(self, name: str, *operands: Any) -> Vec:
        if name == "fma":
            return self.builtin("add", self.builtin("mul", *operands[:2]), operands[2])
        name = _NAMES.get(name, name)
        dtype = "bool" if PRIMITIVES[name].compares else self.real
        return Vec(self.steps.add(name, dtype, *map(self.place, operands)), "real", 1)

    binary = builtin

    def select(self, *operands: Any) -> Vec:
        return self.builtin("select", *operands)

    def fast_divide(self, a: Any, b: Any) -> Vec:
        return self.builtin("truediv", a, b)

    def fast_erfc(self, x: Vec) -> Vec:
        return self.builtin("erfc", x)

    def fast_exp(self, x: Vec) -> Vec:
        """Slopes only divide by a large one. If it overflowed, its own gradient would be NaN."""
        return self.builtin("exp", self.builtin("minimum", x, _LARGEST_EXPONENTS[self.real]))


def slope(name: str, by: int, *operands: Vec) -> Vec:
    """For recorded code: the table's, as one step."""
    recorder: Any = EMITTER.get()
    return Vec(recorder.steps.apply(name, recorder.real, *map(recorder.place, operands), slope=by), "real", 1)


def as_node(graph: Graph, code: Callable[..., Vec], operands: Sequence[Any], dtype: str) -> Value:
    """Of values and numbers. As one node, it can become an epilogue whole."""
    recorder, arrays = _Recorder(dtype), [*dict.fromkeys(x for x in operands if isinstance(x, Value))]
    noted, steps = recorder.steps, Steps()
    places = [
        noted.input(arrays.index(x), x.dtype)
        if isinstance(x, Value)
        else noted.add("number", dtype, detail=x)
        for x in operands
    ]
    result = recorder.run(code, places).code
    formula, used = restricted(tuple(noted.steps), [result])
    (result,) = steps.splice(formula, [steps.input(i, arrays[at].dtype) for i, at in enumerate(used)])
    return graph.formula([arrays[at] for at in used], steps, result, dtype)


@functools.cache
def slope_of(name: str, by: int, count: int, real: str = "float32") -> Formula | float | None:
    """By one of `count` operands: a formula of them all, a constant, or None if the table has none."""
    slopes, recorder = PRIMITIVES[name].slopes, _Recorder(real)
    if by >= len(slopes):
        return None
    found = recorder.run(slopes[by], (recorder.steps.input(i, real) for i in range(count)))
    return recorder.steps.finish(found.code) if isinstance(found, Vec) else float(found)
