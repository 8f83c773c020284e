"""Arrays inside a kernel: an address with a shape and strides."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import HALF_TYPES, itemsize
from .control import blocks_in, clamp, inside, maximum, minimum, offset, repeat, when, where
from .lanes import checked_lanes, lanes_between
from .memory import load, private_array, store
from .values import EMITTER, Number, Pointer, Struct, Vec


class ElementType(NamedTuple):
    """An array's `dtype`."""

    name: str

    @property
    def type(self) -> Any:
        """Converts a number to what reading an element gives: halves are read as float32."""
        return np.float32 if self.name in HALF_TYPES else np.dtype(self.name).type

    @property
    def itemsize(self) -> int:
        return itemsize(self.name)


class Array(Struct):
    """What a kernel sees of an array argument, a `LocalAccessor` or a `PrivateArray`.

    `a[i, j]` reads or writes an element, and negative indices count from the end. Fewer indices, or
    slices, give a view. `shape` and `strides` count elements.
    """

    parts, facts = ("data", "shape", "strides"), ("adjacent", "writable")

    def __init__(self, data: Any, shape: Any, strides: Any, adjacent: bool, writable: bool = True) -> None:
        """`adjacent` promises that the last stride is 1."""
        self.data, self.shape, self.strides = data, shape, strides
        self.adjacent, self.writable = adjacent, writable

    @classmethod
    def common_facts(cls, first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(operator.and_, first, second))

    @property
    def dtype(self) -> ElementType:
        return ElementType(self.data.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, *position: int) -> Pointer:
        """The address of an element, whose further indices are zero. It is neither wrapped nor checked."""
        moved = self.data + offset(position, self._steps[: len(position)])
        return Pointer(moved.code, moved.dtype, moved.space, writable=self.writable)

    def __getitem__(self, index: Any) -> Any:
        position = self._position(index)
        if len(position) < self.ndim or any(isinstance(at, slice) for at in position):
            return self._view(position)
        return EMITTER.get().elements.load(*self.locate(position))

    def __setitem__(self, index: Any, value: Number) -> None:
        EMITTER.get().elements.store(value, *self.locate(index))

    def load(self, index: Any, lanes: int, fill: Number = 0.0) -> Vec:
        """`lanes` elements along the last axis, from `index` on. Lanes past its end get `fill`."""
        first, count = self._run(index, checked_lanes(lanes))
        source = first if self.adjacent else private_array(lanes)
        if not self.adjacent:
            repeat(0, count, lambda i: store(source + i, first[i * self.strides[-1]]))
        return where(lanes_between(0, count, lanes), load(source, lanes, count), fill)  # type: ignore[no-any-return]

    def store(self, index: Any, value: Vec) -> None:
        """Write a vector along the last axis, from `index` on. Lanes past its end are dropped."""
        first, count = self._run(index, value.lanes)
        if self.adjacent:
            store(first, value, count)
            return
        copy = private_array(value.lanes)
        store(copy, value)
        repeat(0, count, lambda i: store(first + i * self.strides[-1], copy[i]))

    def locate(self, index: Any) -> tuple[Pointer, Vec | None]:
        """An element's address and, if bounds are checked, whether it lies within them."""
        position = self._position(index)
        if len(position) < self.ndim or any(isinstance(at, slice) for at in position):
            raise TypeError(f"this needs one integer for each of the array's {self.ndim} axes")
        checks = [self._check(at, size) for at, size in zip(position, self.shape, strict=True)]
        allowed = functools.reduce(operator.and_, checks) if checks and checks[0] is not None else None
        return self.at(*map(_wrapped, position, self.shape)), allowed

    @property
    def _steps(self) -> Sequence[int]:
        return (*self.strides[:-1], 1) if self.adjacent else tuple(self.strides)

    def _position(self, index: Any) -> tuple[Any, ...]:
        position = tuple(index) if isinstance(index, tuple) else (index,)
        if len(position) > self.ndim:
            raise TypeError(f"the array has {self.ndim} axes, but is given {len(position)} indices")
        for at in position:
            if not isinstance(at, (int, slice)) and not (
                isinstance(at, Vec) and at.kind == "index" and at.lanes == 1
            ):
                raise TypeError("an index must be an integer or a slice")
        return position

    def _check(self, at: Any, size: int) -> Any:
        """Reports an index that is out of range, if bounds are checked."""
        emitter = EMITTER.get()
        if not emitter.target.checks_bounds:
            return None
        allowed: Any = emitter.convert(inside(_wrapped(at, size), size), "mask", 1)
        when(allowed ^ True, lambda: emitter.elements.report_index(at, size))
        return allowed

    def _view(self, position: tuple[Any, ...]) -> Array:
        corner, shape, strides, allowed = [], [], [], True
        position = (*position, *[slice(None)] * (self.ndim - len(position)))
        for at, size, stride in zip(position, self.shape, self._steps, strict=True):
            if isinstance(at, slice):
                start, count, step = _cut(at, size)
                corner.append(start)
                shape.append(count)
                strides.append(stride * step)
                continue
            corner.append(_wrapped(at, size))
            if (check := self._check(at, size)) is not None:
                allowed = check & allowed
        shape[0] = where(allowed, shape[0], 0)  # so that a faulty view reaches nothing
        data = self.data + offset(corner, self._steps)
        adjacent = isinstance(strides[-1], int) and strides[-1] == 1
        return Array(data, tuple(shape), tuple(strides), adjacent, self.writable)

    def _run(self, index: Any, lanes: int) -> tuple[Pointer, int]:
        """Where a vector starts, and how many of its lanes the last axis has room for."""
        if "float" not in self.data.dtype:
            raise TypeError(f"vectors hold floats, but this array is of {self.data.dtype}")
        first, allowed = self.locate(index)
        room = self.shape[-1] - _wrapped(self._position(index)[-1], self.shape[-1])
        return first, clamp(room if allowed is None else where(allowed, room, 0), 0, lanes)


def _wrapped(at: Any, size: int) -> Any:
    return where(at < 0, at + size, at)


def _cut(part: slice, size: int) -> tuple[int, int, int]:
    """The start, count and step of a slice, by Python's rules."""
    step = 1 if part.step is None else part.step
    forwards = step > 0
    first, beyond = where(forwards, 0, size - 1), where(forwards, size, -1)
    start, stop = (
        default
        if limit is None
        else clamp(_wrapped(limit, size), minimum(first, beyond), maximum(first, beyond))
        for limit, default in ((part.start, first), (part.stop, beyond))
    )
    reach = maximum(where(forwards, stop - start, start - stop), 0)
    return start, blocks_in(reach, maximum(where(forwards, step, -step), 1)), step
