"""The shapes of an LSTM call."""

from __future__ import annotations

from collections.abc import Sequence

from ..layout import Shape, Tensor
from ..runtime import Call
from . import arguments


class SequenceShapes:
    """Adds and drops the direction axis, and swaps batch and time, between caller and kernels."""

    def __init__(self, call: Call, weight: str, time_major: object) -> None:
        self.call, self.time_major = call, arguments.flag("time_major", time_major)
        shape = call.required(weight).shape
        if len(shape) not in (2, 3) or shape[-2] % 4:
            raise ValueError(f"{weight} must be (4H, features) or (D, 4H, features), not {shape}")
        self.direction_axis, self.hidden = shape[:-2], shape[-2] // 4
        self.directions = shape[0] if self.direction_axis else 1
        if self.directions not in (1, 2):
            raise ValueError(f"{weight} must have 1 or 2 directions on its first axis, not shape {shape}")
        self.x = self._input()
        self.batch, self.steps = self.x.shape[:2]

    def _input(self) -> Tensor:
        x = self.call.required("x")
        separate = len(x.shape) == 4 and x.shape[2:3] == self.direction_axis
        if len(x.shape) != 3 and not separate:
            axes = "T, B" if self.time_major else "B, T"
            other = f" or ({axes}, {self.directions}, I)" if self.direction_axis else ""
            raise ValueError(f"x must be ({axes}, I){other} for these weights, not {x.shape}")
        x = self.sequence(x)
        return x.view((*x.shape[:2], self.directions, x.shape[3]), x.strides)

    def sequence(self, tensor: Tensor) -> Tensor:
        leading = (1, 0) if self.time_major else (0, 1)
        return tensor.pick([*leading, 2, 3] if len(tensor.shape) == 4 else [*leading, None, 2])

    def directed(self, tensor: Tensor) -> Tensor:
        return tensor if self.direction_axis else tensor.pick([None, *range(len(tensor.shape))])

    def required(self, name: str, shape: Sequence[int], meaning: str) -> Tensor:
        meaning = f"D, {meaning}" if self.direction_axis else meaning
        return self.directed(self.call.shaped(name, (*self.direction_axis, *shape), meaning))

    def optional(self, name: str, shape: Sequence[int], meaning: str) -> Tensor | None:
        return self.required(name, shape, meaning) if name in self.call.specs else None

    def input_weight(self, name: str) -> Tensor:
        return self.required(name, (4 * self.hidden, self.x.shape[3]), "4H, the features of x")

    def sequence_shape(self, features: int) -> Shape:
        return (*self.call.given("x").shape[:2], *self.direction_axis, features)

    def sequence_result(self, name: str, features: int) -> Tensor:
        return self.sequence(self.call.result(name, self.sequence_shape(features)))

    def state_result(self, name: str) -> Tensor:
        return self.directed(self.call.result(name, (*self.direction_axis, self.batch, self.hidden)))
