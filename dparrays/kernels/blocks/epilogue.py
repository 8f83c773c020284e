"""The last step of every operation: an element-wise expression of its value, which it converts and stores.

The expression is the activation of the value plus the residual. Or it is any formula of the two, which a
graph makes from the steps that follow the operation. The residual may be broadcast, and scalars are given at
run time. `fused.py` evaluates the same formulas on their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Number, Pointer, Vec
from ...layout import Tensor
from ...planning.plan import Plan
from ...scalars.activations import IDENTITY, Activation, ActivationFunction


class Output(NamedTuple):
    """What an epilogue needs at run time."""

    y: Pointer
    residual: Pointer  # with the strides of y, unless the kernel moves the two apart
    scalars: tuple[Number, ...] = ()  # the activation's parameters


class Epilogue(NamedTuple):
    """What a kernel compiles in."""

    activation: ActivationFunction = IDENTITY.function
    has_residual: bool = False

    def apply(self, value: Vec, residual: Any, scalars: Sequence[Number]) -> Vec:
        """For unrolled functions. `residual` is a vector if it `has_residual`."""
        if any(step.name == "input" and step.detail for step in self.activation.formula):
            return self.activation.value(value, scalars, residual)
        return self.activation.value(value + residual if self.has_residual else value, scalars)


PLAIN = Epilogue()


def output(y: Tensor, residual: Tensor | None = None, scalars: tuple[float, ...] = ()) -> Output:
    """On the host. `scalars` are the parameters of the activation."""
    return Output._make((y, residual or y, scalars))


class Ending(NamedTuple):
    """A `Target` as a kernel has it. Its arrays have one shape, and strides of their own."""

    y: Array
    bias: Array
    residual: Array
    scalars: tuple[Number, ...]


class Target(NamedTuple):
    """On the host: where sums go, and what happens to them on the way. The tensors have one shape."""

    y: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = IDENTITY

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.activation.function, self.residual is not None)

    def viewed(self, look: Callable[[Tensor], Tensor]) -> Target:
        y, bias, residual, activation = self
        return Target(look(y), bias and look(bias), residual and look(residual), activation)

    def pick(self, axes: Sequence[int | None]) -> Target:
        return self.viewed(lambda tensor: tensor.pick(axes))

    def ending(self, plan: Plan) -> Ending:
        y, bias, residual = self.y, self.bias or plan.filled(self.y.shape), self.residual or self.y
        return Ending(y.array(), bias.array(), residual.array(), self.activation.parameters)


@lang.unrolled
def plain(y: Pointer) -> Output:
    """For the `PLAIN` epilogue."""
    return Output(y, y)


@lang.unrolled
def apart(out: Output, y: int, residual: int) -> Output:
    """Moved by two offsets, for a residual with strides of its own."""
    return out._replace(y=out.y + y, residual=out.residual + residual)


def finisher(epilogue: Epilogue) -> Callable[..., None]:
    @lang.unrolled
    def finish(value: Vec, out: Output, at: int = 0, count: int | None = None) -> None:
        residual = lang.load(out.residual + at, value.lanes, count) if epilogue.has_residual else None
        lang.store(out.y + at, epilogue.apply(value, residual, out.scalars), count)

    return finish
