"""NumPy's ufuncs as steps of a formula, with its rules for types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..graph.builder import Graph, Operand
from ..graph.nodes import Value
from ..scalars.composed import COMPOSED

Step = Callable[..., Operand]  # `step(name, *operands)`, in the type of the ufunc's loop

_SAME_NAME = (
    "add sqrt square cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc "
    "rint sign reciprocal hypot copysign fmod maximum minimum fabs logical_not erf erfc"
)
_STEPS = {name: name for name in _SAME_NAME.split()}
_STEPS |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_STEPS |= {"subtract": "sub", "multiply": "mul", "divide": "truediv", "negative": "neg", "absolute": "abs"}
_STEPS |= {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_STEPS |= {
    "remainder": "modulo",
    "floor_divide": "floor_quotient",
    "positive": "identity",
    "conjugate": "identity",
    "expit": "sigmoid",
}
_OF_TRUTHS = {
    "add": "or",
    "multiply": "and",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "invert": "not",
}


def apply(graph: Graph, name: str, operands: Sequence[Operand], loop: str, result: str) -> Value | None:
    """None if it is not supported. The operands are arrays of the `loop`'s type, and numbers."""
    if loop == "bool" and name in _OF_TRUTHS:
        name = f"logical_{_OF_TRUTHS[name]}"
    if "int" in loop and name == "power" and isinstance(operands[1], int) and operands[1] < 0:
        raise ValueError("integers to negative integer powers are not allowed")

    def step(step_name: str, *given: Operand, dtype: str = loop) -> Value:
        return graph.map(step_name, *given, dtype=dtype)

    if name in _STEPS:
        y = step(_STEPS[name], *operands, dtype=result)
        divides = "int" in loop and name in ("remainder", "floor_divide", "fmod")
        return step("select", operands[1], y, 0) if divides else y
    if "int" in loop and name in ("power", "float_power") and not isinstance(operands[1], int):
        wide = "float64" if graph.place.info.has_float64 else "float32"
        return graph.cast(step("rint", step("pow", *operands, dtype=wide), dtype=wide), result)
    composed: Any = COMPOSED[name](step, *operands) if name in COMPOSED else None
    return composed and graph.cast(composed, result)
