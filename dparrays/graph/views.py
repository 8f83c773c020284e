"""Ways to look at an array that move no data, whatever its strides turn out to be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ..layout import Shape, Tensor, dense_strides
from .symbols import any_symbolic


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
        old = [(n, stride) for n, stride in zip(x.shape, x.strides, strict=True) if n > 1]
        strides, made, merged, stride = [], 1, 1, 1  # `made` of the `merged` elements have their new axes
        for wanted in reversed(self.shape):
            while merged < made * wanted:
                n, step = old.pop()
                if merged == made:
                    made, merged, stride = 1, 1, step
                elif step != merged * stride:
                    return None
                merged *= n
            strides.append(made * stride)
            made *= wanted
        return x.view(self.shape, strides[::-1])

    def inverse(self, shape: Shape) -> Reshape:
        return Reshape(shape)


class Span(NamedTuple):
    """A `range` whose numbers may be symbolic."""

    start: int
    length: int
    step: int = 1


def span(start: int, length: int, step: int = 1) -> range | Span:
    is_symbolic = any_symbolic((start, length, step))
    return Span(start, length, step) if is_symbolic else range(start, start + length * step, step)


def length_of(part: range | Span) -> int:
    return len(part) if isinstance(part, range) else part.length


def _sliced(size: int, part: slice) -> range | Span:
    if not any_symbolic((size, part.start, part.stop, part.step)):
        return range(size)[part]
    step = part.step or 1
    low, high = (0, size) if step > 0 else (-1, size - 1)
    ends = zip((part.start, part.stop), (low, high)[:: 1 if step > 0 else -1], strict=True)
    start, stop = (end if n is None else max(n + size, low) if n < 0 else min(high, n) for n, end in ends)
    return span(start, max((stop - start + (step - 1 if step > 0 else step + 1)) // step, 0), step)


class Slice(NamedTuple):
    ranges: tuple[Any, ...]  # a `range` or a `Span` for each axis

    @classmethod
    def whole(cls, shape: Shape) -> Slice:
        return cls(tuple([span(0, n) for n in shape]))

    @classmethod
    def along(cls, shape: Shape, axis: int, part: range | Span | slice) -> Slice:
        part = _sliced(shape[axis], part) if isinstance(part, slice) else part
        return cls(tuple(part if a == axis % len(shape) else span(0, n) for a, n in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(length_of, self.ranges))

    def covers(self, shape: Shape) -> bool:
        """Whether it is all of such an array, in order."""
        return all(
            length_of(p) == n and (p.step > 0 or n < 2) for p, n in zip(self.ranges, shape, strict=True)
        )

    def then(self, inner: Slice) -> Slice:
        """A slice of this slice, as one of the whole."""
        pairs = zip(self.ranges, inner.ranges, strict=True)
        return Slice(tuple(span(a.start + a.step * b.start, length_of(b), a.step * b.step) for a, b in pairs))

    def of(self, x: Tensor) -> Tensor:
        axes = list(zip(self.ranges, x.strides, strict=True))
        skip = sum(part.start * stride for part, stride in axes if length_of(part))
        return x.view(self.shape, [part.step * stride for part, stride in axes], skip)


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


class Picked(NamedTuple):
    """One element of the last axis for each position of the others, at an index that is affine in them."""

    start: int
    steps: Shape

    def of(self, x: Tensor) -> Tensor:
        *strides, last = x.strides
        pairs = zip(strides, self.steps, strict=True)
        return x.view(x.shape[:-1], [stride + step * last for stride, step in pairs], self.start * last)


Look: TypeAlias = "Permute | Reshape | Slice | Expand | Strided | Picked"


def seen(look: Look, x: Tensor) -> Tensor:
    """The view, or else that of a C-ordered copy."""
    return look.of(x) or x.reshaped(look.shape)  # type: ignore[union-attr]


def same_layout(x: Tensor, strides: Sequence[int]) -> bool:
    """Axes of size 1 may have any stride."""
    pairs = zip(x.shape, x.strides, strides, strict=True)
    return x.strides == strides or not x.size or all(n == 1 or a == b for n, a, b in pairs)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """NumPy's function would pin symbolic sizes."""
    common = [*max([(), *shapes], key=len)]
    for shape in shapes:
        for axis, n in enumerate(shape, len(common) - len(shape)):
            if n != 1 and common[axis] == 1:
                common[axis] = n
            elif n != 1 and common[axis] != n:
                raise ValueError(
                    f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}"
                )
    return tuple(common)


def is_broadcast(x: Tensor) -> bool:
    return any(n > 1 and not stride for n, stride in zip(x.shape, x.strides, strict=True))
