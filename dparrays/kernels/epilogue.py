"""The last step of every operation: add the residual, activate, convert and store."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..activations import IDENTITY, Activation
from ..lang import Pointer, Vec, load, store, unrolled
from ..layout import Tensor

Output = tuple[Pointer, Pointer]  # the result and a residual with the same strides


class Epilogue(NamedTuple):
    activation: Activation = IDENTITY
    has_residual: bool = False


PLAIN = Epilogue()


def output(y: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    return y, residual or y


def finisher(epilogue: Epilogue) -> Callable[..., None]:
    @unrolled
    def finish(value: Vec, out: Output, at: int = 0, count: int | None = None) -> None:
        y, residual = out
        if epilogue.has_residual:
            value = value + load(residual + at, value.lanes, count)
        store(y + at, epilogue.activation.value(value), count)

    return finish
