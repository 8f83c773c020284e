"""Ways to look at an array that move no data, whatever its strides turn out to be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ..layout import Shape, Tensor, dense_strides


class Permute(NamedTuple):
    axes: Shape

    def of(self, x: Tensor) -> Tensor:
        return x.pick(self.axes)

    def inverse(self, _shape: Shape) -> Permute:
        return Permute(tuple(self.axes.index(axis) for axis in range(len(self.axes))))


class Reshape(NamedTuple):
    shape: Shape

    def of(self, x: Tensor) -> Tensor | None:
        """None if axes that have to merge do not follow each other in memory."""
        if not x.size:
            return x.view(self.shape, dense_strides(self.shape))
        left = [(n, stride) for n, stride in zip(x.shape, x.strides, strict=True) if n > 1]
        strides, size, stride = [], 1, 1  # a run of merged axes, from which the new ones are cut
        for wanted in reversed(self.shape):
            while size % wanted:
                n, step = left.pop()
                if size > 1 and step != size * stride:
                    return None
                size, stride = size * n, stride if size > 1 else step
            strides.append(stride)
            size, stride = size // wanted, stride * wanted
        return x.view(self.shape, strides[::-1])

    def inverse(self, shape: Shape) -> Reshape:
        return Reshape(shape)


class Slice(NamedTuple):
    ranges: tuple[range, ...]  # one for each axis

    @classmethod
    def along(cls, shape: Shape, axis: int, part: range | slice) -> Slice:
        part = range(shape[axis])[part] if isinstance(part, slice) else part
        return cls(tuple(part if a == axis % len(shape) else range(n) for a, n in enumerate(shape)))

    def of(self, x: Tensor) -> Tensor:
        axes = list(zip(self.ranges, x.strides, strict=True))
        skip = sum(part.start * stride for part, stride in axes if part)
        return x.view(
            [len(part) for part in self.ranges], [part.step * stride for part, stride in axes], skip
        )


class Expand(NamedTuple):
    """NumPy's broadcasting."""

    shape: Shape

    def of(self, x: Tensor) -> Tensor:
        strides = [0 if n == 1 else stride for n, stride in zip(x.shape, x.strides, strict=True)]
        return x.view(self.shape, [*[0] * (len(self.shape) - len(strides)), *strides])


class Strided(NamedTuple):
    """Of a vector, in whose elements the strides and the start count."""

    shape: Shape
    strides: Shape
    start: int

    def of(self, x: Tensor) -> Tensor:
        (step,) = x.strides
        return x.view(self.shape, [step * stride for stride in self.strides], step * self.start)


Look: TypeAlias = "Permute | Reshape | Slice | Expand | Strided"


def seen(look: Look, x: Tensor) -> Tensor:
    """The view, or else that of a C-ordered copy."""
    return look.of(x) or x.reshaped(look.shape)  # type: ignore[union-attr]


def same_layout(x: Tensor, strides: Sequence[int]) -> bool:
    """Axes of size 1 may have any stride."""
    pairs = zip(x.shape, x.strides, strides, strict=True)
    return not math.prod(x.shape) or all(n == 1 or a == b for n, a, b in pairs)


def is_broadcast(x: Tensor) -> bool:
    return any(n > 1 and not stride for n, stride in zip(x.shape, x.strides, strict=True))
