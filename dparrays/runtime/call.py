"""What an operation sees of a call's arrays while it checks them and states its problem."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .. import backends
from ..backends.place import Place, Spec
from ..dtypes import FLOAT_TYPES, INDEX_TYPES, PIXEL_TYPES
from ..kernels.blocks.copy import packed, plan_copy
from ..layout import Shape, Tensor, dense_strides, memory_order
from ..planning.plan import Plan


class Dense(NamedTuple):
    """An array that is made for each run: a result, or the copy of an operand that kernels read."""

    tensor: Tensor
    order: Shape

    @classmethod
    def of(cls, name: str, dtype: str, shape: Sequence[int], order: Sequence[int]) -> Dense:
        return cls(Tensor(name, dtype, tuple(shape), dense_strides(shape, order)), tuple(order))


class Roles(NamedTuple):
    """What sets some of an operation's operands apart."""

    lead: str  # the results take its kind of array, and by default its type
    target: str | None = None  # the caller's own array for the result
    in_place: Sequence[str] = ()  # may be the very same view as `target`: kernels read before they write
    integers: Sequence[str] = ()  # a list given for one of these holds integers
    image_types: Sequence[str] = FLOAT_TYPES  # of `lead` and `target`


class Call:
    def __init__(self, specs: Mapping[str, Spec], detour: bool, roles: Roles) -> None:
        """With `detour`, the target overlaps an input, and is written from scratch memory at the end."""
        self.specs, self.detour, self.roles, self.lead = specs, detour, roles, specs[roles.lead]
        self.place = common_place(specs)
        self.dtype = self._element_type(roles.lead)
        frozen = frozenset(name for name, spec in specs.items() if spec.frozen)
        self.plan = Plan(
            self.place.allowed_part(), "float64" if self.dtype == "float64" else "float32", frozen
        )
        if self.dtype == "float64" and not self.place.info.has_float64:
            raise TypeError(f"{roles.lead} is float64, which {self.place.label} lacks: use float32")
        self.staged: dict[str, Dense] = {}
        self.results: dict[str, Dense] = {}
        self.checks: dict[str, Callable[[NDArray[Any]], None]] = {}  # of staged operands, on every run
        self._last_copy: tuple[Tensor, Tensor] | None = None

    def given(self, name: str) -> Tensor:
        """The array as the caller has it."""
        spec = self.specs[name]
        return Tensor(name, spec.dtype, spec.shape, spec.strides, aligned=spec.aligned)

    def required(self, name: str) -> Tensor:
        if name not in self.specs:
            raise TypeError(f"{name} must be an array, not None")
        dtype, spec = self._element_type(name), self.specs[name]
        if spec.place:
            return self.given(name)
        if dtype == "float64" and not self.place.info.has_float64:
            return self._stage(name, "float32")
        in_reach = spec.regular and self.place.reads_host_memory
        return self.given(name) if in_reach else self._stage(name, dtype)

    def shaped(self, name: str, shape: Sequence[int], meaning: str) -> Tensor:
        tensor = self.required(name)
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} must have shape {tuple(shape)} ({meaning}), not {tensor.shape}")
        return tensor

    def optional(self, name: str, shape: Sequence[int], meaning: str) -> Tensor | None:
        return self.shaped(name, shape, meaning) if name in self.specs else None

    def integers(self, name: str, check: Callable[[NDArray[Any]], None] | None = None) -> Tensor:
        """As a type that kernels index with. Where a `check` would stall a stream, kernels have to cope."""
        spec = self.specs[name]
        if spec.place and spec.dtype in INDEX_TYPES and (self.place.asynchronous or not check):
            return self.given(name)
        if check:
            self.checks[name] = check
        return self._stage(name, "int64")

    def whole_numbers(self, name: str) -> Tensor:
        """An operand of any integer type, as reals."""
        spec, given = self.specs[name], self.given(name)
        if not spec.place or spec.dtype not in (*PIXEL_TYPES, *INDEX_TYPES):
            return self._stage(name, self.plan.real)
        reals = self.plan.scratch(given.shape)
        plan_copy(self.plan, given, reals)
        return reals

    def rows(self, tensor: Tensor, written: bool = False) -> Tensor:
        """With all axes but the last as one, by way of scratch memory if the strides do not allow that."""
        *leading, columns = tensor.shape
        axes = [(size, stride) for size, stride in zip(leading, tensor.strides, strict=False) if size > 1]
        if tensor.size and any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
            if written:
                self._last_copy = self.plan.scratch(tensor.shape, tensor.dtype), tensor
                return self.rows(self._last_copy[0])
            return self.rows(packed(self.plan, tensor))
        pitch = axes[-1][1] if axes else columns
        return tensor.view((math.prod(leading), columns), (pitch, tensor.strides[-1]))

    def can_hold(self, dtype: str) -> bool:
        """Whether a result may have this type."""
        if dtype == "bfloat16":
            return self.place.has_bfloat16 or not self.lead.place
        return dtype != "float64" or self.place.info.has_float64

    def result(
        self, name: str, shape: Sequence[int], order: Sequence[int] | None = None, dtype: str | None = None
    ) -> Tensor:
        """A new array, or the caller's own if `name` is the target and one was given.

        Its type is `dtype`, or the lead's, or float32 for integers. A target may also have any float type.
        """
        order = range(len(shape)) if order is None else order
        if name not in self.specs:
            dtype = dtype or (self.dtype if self.dtype in FLOAT_TYPES else "float32")
            dtype = dtype if self.can_hold(dtype) else "float32"
            self.results[name] = Dense.of(name, dtype, shape, order)
            return self.results[name].tensor
        self._check_out(name, tuple(dict.fromkeys([*FLOAT_TYPES, dtype or "float32"])))
        out = self.shaped(name, shape, "the result's")
        if not self.detour:
            return out
        self._last_copy = self.plan.scratch(shape, out.dtype, order), out
        return self._last_copy[0]

    def check_room(self) -> None:
        """Refuses what can never fit, before any time goes into planning or compiling."""
        place, sizes = self.place, [d.tensor.size * d.tensor.itemsize for d in self.results.values()]
        largest, needed = max(sizes, default=0), sum(sizes) + self.plan.scratch_bytes
        if self.lead.place and largest > place.largest_array:
            raise MemoryError(
                f"{place.label} has no room for a result of {largest:,} bytes: "
                f"its arrays may have {place.largest_array:,}"
            )
        piece = max(largest, self.plan.scratch_bytes)
        if not place.reads_host_memory and piece > place.largest_array:
            raise MemoryError(
                f"{place.label} has no room for {piece:,} bytes in one piece: "
                f"its arrays may have {place.largest_array:,}"
            )
        if needed > place.capacity:
            raise MemoryError(
                f"{place.label} has no room for {needed:,} bytes: it has {place.capacity:,} in all"
            )

    def finish(self) -> None:
        """After the chosen kernel has added its launches."""
        if self._last_copy:
            plan_copy(self.plan, *self._last_copy)

    def _element_type(self, name: str) -> str:
        dtype, roles = self.specs[name].dtype, self.roles
        allowed = roles.image_types if name in (roles.lead, roles.target) else FLOAT_TYPES
        allowed = ("bool", *allowed) if name == "mask" else allowed
        allowed = ("int8",) if name == "weight" and "scales" in self.specs else allowed
        if dtype not in allowed:
            raise TypeError(f"{name} must be one of {', '.join(allowed)}, not {dtype}")
        return dtype

    def _stage(self, name: str, dtype: str) -> Tensor:
        given = self.given(name)
        self.staged[name] = Dense.of(name, dtype, given.shape, memory_order(given))
        return self.staged[name].tensor

    def _check_out(self, name: str, types: Sequence[str]) -> None:
        spec, given = self.specs[name], self.given(name)
        if spec.dtype not in types:
            raise TypeError(f"{name} must be one of {', '.join(types)}, not {spec.dtype}")
        if (spec.place is None) != (self.lead.place is None):
            wanted = "a device array" if spec.place is None else "a host array"
            raise TypeError(f"{name} must be {wanted}, as {self.roles.lead} is")
        if given.overlaps_itself():
            raise ValueError(
                f"{name} must not be a broadcast or self-overlapping view, but has shape "
                f"{given.shape} and element strides {given.strides}"
            )
        if not spec.writable:
            raise ValueError(f"{name} must be writable, but is read-only")


def common_place(specs: Mapping[str, Spec]) -> Place:
    placed = [(name, spec.place) for name, spec in specs.items() if spec.place]
    if not placed:
        return backends.default_place()
    first_name, first = placed[0]
    for name, place in placed:
        if place.device != first.device:
            there = "another queue of it" if place.label == first.label else place.label
            raise ValueError(
                f"operands must share one device and queue, but {first_name} is on {first.label} "
                f"and {name} is on {there}; move one with dparrays.asarray"
            )
    return first
