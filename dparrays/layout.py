"""Axis names, strides and overlap: where each element of an array lies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .dtypes import itemsize
from .language import Array

Shape = tuple[int, ...]

_CLDNN_LETTERS = str.maketrans("bfzyx", "ncdhw")
CHANNELS_FIRST, CHANNELS_LAST = (0, 1, 2, 3, 4), (0, 2, 3, 4, 1)


class Axes(NamedTuple):
    """One number for each axis of an image. Absent spatial axes have size 1."""

    n: int
    c: int
    d: int
    h: int
    w: int


class Space(NamedTuple):
    """One number for each spatial axis."""

    d: int
    h: int
    w: int


@dataclass(unsafe_hash=True)  # never changed, but a frozen one takes four times as long to make
class Tensor:
    """A strided view of a named buffer. Strides and offset count elements."""

    buffer: str
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0
    aligned: bool = True  # whether the buffer starts on a multiple of 16 bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    def array(self, axes: Callable[..., Shape] | None = None) -> Array:
        """As a kernel's argument that knows its shape and strides, by the field names of `axes` if given."""
        if axes:
            return Array(self, axes(*self.shape), axes(*self.strides), False)
        return Array(self, self.shape, self.strides, False)

    def view(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tensor:
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip, self.aligned)

    def but(self, **changes: Any) -> Tensor:
        """`dataclasses.replace` in a fifth of its time, which shows in planning."""
        return type(self)(**vars(self) | changes)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        """The same dense memory, in C order with another shape."""
        return self.view(shape, dense_strides(shape))

    def split(self, axis: int, parts: int) -> Tensor:
        """With one axis as two, of which the first has this size."""
        size, stride = self.shape[axis] // parts, self.strides[axis]
        shape = (*self.shape[:axis], parts, size, *self.shape[axis + 1 :])
        return self.view(shape, (*self.strides[:axis], size * stride, *self.strides[axis:]))

    def cut(self, axis: int, start: int, stop: int) -> Tensor:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])

    def flipped(self, axes: Sequence[int]) -> Tensor:
        skip = sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)
        return self.view(self.shape, [-s if axis in axes else s for axis, s in enumerate(self.strides)], skip)

    def pick(self, axes: Sequence[int | None]) -> Tensor:
        """The given axes in the given order, with `None` for a new axis of size 1."""
        shape, strides = [], []
        for axis in axes:
            shape.append(1 if axis is None else self.shape[axis])
            strides.append(0 if axis is None else self.strides[axis])
        return self.view(shape, strides)

    def span(self) -> tuple[int, int]:
        """The range of offsets, from the first element, that holds all the others."""
        if not self.size:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether the elements lie without gaps, with the axes of `order` from slow to fast."""
        wanted = dense_strides(self.shape, order)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def has_vectors(self, axis: int, lanes: int) -> bool:
        """Whether it is made of whole, aligned vectors along this axis."""
        others = [s for a, s in enumerate(self.strides) if a != axis % len(self.shape) and self.shape[a] > 1]
        multiples = all(number % lanes == 0 for number in (self.offset, self.shape[axis], *others))
        return self.aligned and self.strides[axis] == 1 and multiples

    def overlaps_itself(self) -> bool:
        """Whether two positions share an address, as they do in a broadcast view."""
        axes = sorted((abs(s), n) for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        extent, nested = 1, True
        for stride, size in axes:
            nested &= stride >= extent
            extent += (size - 1) * stride
        if nested or not self.size:
            return False
        if axes[0][0] == 0 or extent < self.size:
            return True
        addresses = sum(np.ix_(*(np.arange(size) * stride for stride, size in axes)))
        return np.unique(addresses).size < self.size


@dataclass(unsafe_hash=True)
class TensorMap(Tensor):
    """A launch's argument from which the TMA copies boxes. It has five axes, and the last is dense.

    A box arrives as swizzled rows of its last axis, which must take 32, 64 or 128 bytes.
    """

    box: Shape = ()
    steps: Shape = ()  # between the elements of a box
    rounds_to_tf32: bool = False


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= size if (size := shape[axis]) >= 1 else 1
    return tuple(strides)


def memory_order(tensor: Tensor, *usual: Sequence[int]) -> Shape:
    """The axes from slowest to fastest.

    Axes of size 1 and broadcast axes could stand anywhere, so the order in which the axes are
    shown is preferred, and after it each of the `usual` ones.
    """
    axes = range(len(tensor.shape))
    known = [axis for axis in axes if tensor.shape[axis] > 1 and tensor.strides[axis]]
    by_stride = sorted(known, key=lambda axis: -abs(tensor.strides[axis]))
    if by_stride == known:
        return tuple(axes)
    for order in usual:
        if [axis for axis in order if axis in known] == by_stride:
            return tuple(order)
    remaining = iter(by_stride)
    return tuple(next(remaining) if axis in known else axis for axis in axes)


def merge_axes(*tensors: Tensor) -> list[Tensor]:
    """Views of like-shaped tensors with the fewest axes, in the memory order of the first."""
    merged: list[tuple[int, list[int]]] = []
    for axis in memory_order(tensors[0]):
        size, strides = tensors[0].shape[axis], [tensor.strides[axis] for tensor in tensors]
        if size == 1:
            continue
        if merged and merged[-1][1] == [stride * size for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    shape = [size for size, _ in merged]
    return [t.view(shape, [strides[i] for _, strides in merged]) for i, t in enumerate(tensors)]


def axis_letters(layout: object, rank: int, argument: str = "layout") -> str:
    """The layout as one letter of "ncdhw" for each axis of an array of this rank."""
    if layout is not None and not isinstance(layout, str):
        raise TypeError(f"{argument} must be a string or None, not {type(layout).__name__}")
    spatial = "dhw"[5 - rank :]
    name = "channels_first" if layout is None else layout.lower()
    if name in ("channels_first", "channels_last"):
        if not 2 <= rank <= 5:
            raise ValueError(f"x must have 2 to 5 axes (batch, channels and spatial axes), not {rank}")
        return f"nc{spatial}" if name == "channels_first" else f"n{spatial}c"
    letters = name.translate(_CLDNN_LETTERS) if set(name) <= set("bfzyx") else name
    if len(set(letters)) < len(letters) or not letters or not set(letters) <= set("ncdhw"):
        raise ValueError(
            f"{argument} {layout!r} is unknown: name each axis once with any of n, c, d, h, w "
            "(or b, f, z, y, x), or give 'channels_first' or 'channels_last'"
        )
    if len(letters) != rank:
        raise ValueError(f"{argument} {layout!r} names {len(letters)} axes, but x has {rank}")
    return letters


@dataclass(frozen=True)
class Layout:
    """Which axes of a caller's array are the batch, the channels and the spatial ones."""

    axes: tuple[Any, ...]  # the positions of n and c, each None if absent, and of the spatial axes in order

    @classmethod
    def parse(cls, layout: object, rank: int, argument: str = "layout") -> Layout:
        return _layout_of(axis_letters(layout, rank, argument))

    @property
    def spatial_rank(self) -> int:
        return len(self.axes) - 2

    @functools.cached_property
    def present(self) -> Shape:
        return tuple(axis for axis in self.axes if axis is not None)

    def canonical(self, tensor: Tensor) -> Tensor:
        """The tensor as (n, c, d, h, w)."""
        return tensor.pick([*self.axes[:2], *[None] * (3 - self.spatial_rank), *self.axes[2:]])

    def shown(self, shape: Sequence[int]) -> Shape:
        """An (n, c, d, h, w) shape as the caller sees it."""
        sizes = dict(zip(self.axes, [*shape[:2], *shape[5 - self.spatial_rank :]], strict=True))
        return tuple(sizes[axis] for axis in sorted(self.present))

    def order_of(self, tensor: Tensor) -> Shape:
        return memory_order(tensor, self._channels_last, self.present)

    @functools.cached_property
    def _channels_last(self) -> Shape:
        n, c, *spatial = self.axes
        return Layout((n, *spatial, c)).present


@functools.cache
def _layout_of(letters: str) -> Layout:
    places = {letter: place for place, letter in enumerate(letters)}
    return Layout(tuple(places.get(letter) for letter in "ncdhw" if letter in "nc" or letter in places))
