"""Activations: a primitive with its parameters, or a formula, that finishes an operation's result."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import language as lang
from ..language import Number, Vec
from .formulas import Formula, Steps, apply, evaluate, is_costly, operations
from .primitives import PRIMITIVES
from .python_activations import trace_formula

DEFAULTS = {name: each.defaults for name, each in PRIMITIVES.items() if each.defaults is not None}
ALIASES = {
    "none": "identity",
    "relu_negative_slope": "leaky_relu",
    "hard_sigmoid": "hardsigmoid",
    "logistic": "sigmoid",
    "hyperbolic_tan": "tanh",
    "softrelu": "softplus",
    "swish": "silu",
    "negative": "neg",
    "not": "logical_not",
}

_MOST_CHEAP_STEPS = 3


class ActivationFunction(NamedTuple):
    """What a kernel compiles in. The parameters reach it at run time, so new ones compile nothing."""

    name: str = "identity"
    formula: Formula = ()  # of a Python function, or of steps that a graph has fused

    @property
    def is_identity(self) -> bool:
        return self.name == "identity"

    @property
    def is_cheap(self) -> bool:
        """So few instructions that unrolled code may repeat them."""
        if not self.formula:
            return PRIMITIVES[self.name].cheap
        return len(operations(self.formula)) <= _MOST_CHEAP_STEPS and not any(map(is_costly, self.formula))

    def value(self, v: Vec, parameters: Sequence[Number], *others: Vec) -> Vec:
        """For unrolled functions. `others` are the further inputs of a formula."""
        if self.formula:
            return lang.splat(evaluate(self.formula, [v, *others], parameters)[0], v.lanes)
        return apply(self.name, "real", [v, *parameters])

    def slope(self, v: Vec, parameters: Sequence[Number]) -> Vec:
        return apply(self.name, "real", [v, *parameters], slope=0)


class Activation(NamedTuple):
    name: str = "identity"
    parameters: tuple[float, ...] = ()
    formula: Formula = ()

    @property
    def function(self) -> ActivationFunction:
        return ActivationFunction(self.name, self.formula)

    @property
    def is_identity(self) -> bool:
        return self.name == "identity"

    def add_to(self, steps: Steps, position: int, dtype: str = "real", slope: int | None = None) -> int:
        """As steps of a formula that holds its numbers itself."""
        if self.is_identity and slope is None:
            return position
        if self.formula:
            inline = (
                step._replace(name="number", detail=self.parameters[step.detail])
                if step.name == "parameter"
                else step
                for step in self.formula
            )
            return steps.splice(tuple(inline), [position])[0]
        operands = position, *(steps.add("number", dtype, detail=number) for number in self.parameters)
        return steps.apply(self.name, dtype, *operands, slope=slope)


IDENTITY = Activation()


def traced(activation: Any) -> Any:
    """A caller's `activation` as plain data, by which a plan can be found again."""
    if not callable(activation):
        return activation
    formula, constants = trace_formula(activation)
    return Activation("function", constants, formula)


def parse_activation(activation: object) -> Activation:
    """Check a name, or a `traced` function. Backward passes trace none."""
    if callable(activation):
        name = getattr(activation, "__qualname__", type(activation).__name__)
        raise TypeError(
            f"activation must be a name in a backward pass: the function {name} has no known derivative"
        )
    if isinstance(activation, Activation):
        return activation
    if activation is None:
        return IDENTITY
    parts = activation if isinstance(activation, (tuple, list)) else (activation,)
    if not parts or not isinstance(parts[0], str):
        raise TypeError(
            "activation must be a function, a name such as 'silu', or a name with parameters such as "
            f"('leaky_relu', 0.1), not {activation!r}"
        )
    name, given = ALIASES.get(parts[0].lower(), parts[0].lower()), parts[1:]
    if name not in DEFAULTS:
        raise ValueError(f"activation {parts[0]!r} is unknown; the names are {', '.join(sorted(DEFAULTS))}")
    if not all(isinstance(parameter, numbers.Real) for parameter in given):
        raise TypeError(f"the parameters of activation {name!r} must be numbers, not {given!r}")
    defaults = DEFAULTS[name]
    try:
        parameters = tuple(float(p) for p in (*given, *defaults[len(given) :]) if p is not None)
    except OverflowError:
        raise ValueError(f"the parameters of activation {name!r} must fit a float") from None
    if len(parameters) != len(defaults):
        raise ValueError(f"activation {name!r} takes {len(defaults)} parameters, not {len(given)}")
    if any(map(math.isnan, parameters)):
        raise ValueError(f"the parameters of activation {name!r} must not be NaN")
    if name in ("clamp", "hardtanh") and parameters[0] > parameters[1]:
        raise ValueError(f"activation {name!r} needs its lower limit first, not {parameters}")
    return Activation(name, parameters)
