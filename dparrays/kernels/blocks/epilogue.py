"""The last step of every operation: add the residual, activate, convert and store."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...activations import IDENTITY, Activation
from ...lang import Pointer, Vec, load, store, unrolled
from ...layout import Tensor

Output = tuple[Pointer, Pointer]  # the result and a residual with the same strides


class Epilogue(NamedTuple):
    activation: Activation = IDENTITY
    has_residual: bool = False
    slope: bool = False  # if set, it stores the residual times the activation's slope


PLAIN = Epilogue()


def output(y: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    return y, residual or y


def finisher(epilogue: Epilogue) -> Callable[..., None]:
    @unrolled
    def finish(value: Vec, out: Output, at: int = 0, count: int | None = None) -> None:
        y, residual = out
        if epilogue.slope:
            value = load(residual + at, value.lanes, count) * epilogue.activation.slope(value)
        elif epilogue.has_residual:
            value = epilogue.activation.value(value + load(residual + at, value.lanes, count))
        else:
            value = epilogue.activation.value(value)
        store(y + at, value, count)

    return finish
