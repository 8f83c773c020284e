"""A primitive's slope as a formula of primitives, which can be differentiated in turn.

The table has slopes as kernel code. Here that code runs with an emitter that notes steps in place of code.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

from ...language import Vec
from ...language.values import EMITTER
from ...scalars.formulas import Formula, Steps
from ...scalars.primitives import PRIMITIVES

_NAMES = {"div": "truediv", "and_": "logical_and", "or_": "logical_or", "xor": "logical_xor"}
_NAMES |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_NAMES |= {"fabs": "abs", "tgamma": "gamma"}
_LARGEST_EXPONENTS = {"float32": 80.0, "float64": 700.0}


class _Recorder:
    def __init__(self, real: str) -> None:
        self.steps, self.real, self.target = Steps(), real, SimpleNamespace(real=real)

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


@functools.cache
def slope_of(name: str, by: int, count: int, real: str = "float32") -> Formula | float | None:
    """By one of `count` operands: a formula of them all, a constant, or None if the table has none."""
    slopes, recorder = PRIMITIVES[name].slopes, _Recorder(real)
    if by >= len(slopes):
        return None
    token = EMITTER.set(recorder)  # type: ignore[arg-type]
    try:
        slope = slopes[by](*(Vec(recorder.steps.input(i, real), "real", 1) for i in range(count)))
    finally:
        EMITTER.reset(token)
    return recorder.steps.finish(slope.code) if isinstance(slope, Vec) else float(slope)
