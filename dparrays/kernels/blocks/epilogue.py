"""The last step of every operation: add the residual, activate, convert and store."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...activations import IDENTITY, ActivationFunction
from ...lang import Number, Pointer, Vec, load, store, unrolled
from ...layout import Tensor


class Output(NamedTuple):
    """What an epilogue needs at run time."""

    y: Pointer
    residual: Pointer  # with the strides of y, unless the kernel moves the two apart
    scalars: tuple[Number, ...] = ()  # the activation's parameters


class Epilogue(NamedTuple):
    """What a kernel compiles in."""

    activation: ActivationFunction = IDENTITY.function
    has_residual: bool = False
    slope: bool = False  # if set, it stores the residual times the activation's slope


PLAIN = Epilogue()


def output(y: Tensor, residual: Tensor | None = None, scalars: tuple[float, ...] = ()) -> Output:
    """On the host. `scalars` are the parameters of the activation."""
    return Output._make((y, residual or y, scalars))


@unrolled
def plain(y: Pointer) -> Output:
    """For the `PLAIN` epilogue."""
    return Output(y, y)


@unrolled
def apart(out: Output, y: int, residual: int) -> Output:
    """Moved by two offsets, for a residual with strides of its own."""
    return out._replace(y=out.y + y, residual=out.residual + residual)


def finisher(epilogue: Epilogue) -> Callable[..., None]:
    @unrolled
    def finish(value: Vec, out: Output, at: int = 0, count: int | None = None) -> None:
        if epilogue.slope:
            value = load(out.residual + at, value.lanes, count) * epilogue.activation.slope(
                value, out.scalars
            )
        else:
            value = value + load(out.residual + at, value.lanes, count) if epilogue.has_residual else value
            value = epilogue.activation.value(value, out.scalars)
        store(out.y + at, value, count)

    return finish
