"""Arrays that the function makes. The graph gets a formula for one, or else a constant with its data."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Frozen, Int8Frozen, host_bits
from ..dtypes import GRAPH_TYPES, numpy_type, type_name
from ..graph.complexes import PART_TYPES, Pair
from ..graph.int8 import widened
from ..graph.nodes import Value
from ..layout import Tensor, memory_order
from .arrays import Traced
from .reads import described

if TYPE_CHECKING:
    from .tracer import Tracer

TYPES = {*GRAPH_TYPES, *PART_TYPES}


def is_traceable(thing: Any) -> bool:
    """Whether it is a plain NumPy array that may have a cell of its own."""
    if type(thing) is not np.ndarray or not thing.dtype.isnative or type_name(thing.dtype) not in TYPES:
        return False
    layout = _layout(thing, "")
    return bool(thing.flags.writeable) and (not thing.size or layout.is_dense(memory_order(layout)))


def _layout(data: Any, dtype: str) -> Tensor:
    return Tensor("", dtype, data.shape, tuple(stride // data.itemsize for stride in data.strides))


def _once(data: Any) -> Any:
    """With size 1 along the axes over which its bits do not change."""
    for axis in range(data.ndim if data.size else 0):
        bits = np.moveaxis(data.view(f"u{data.itemsize}"), axis, 0)
        if len(bits) > 1 and (
            not bits.strides[0] or ((bits[0] == bits[-1]).all() and (bits == bits[0]).all())
        ):
            data = np.moveaxis(np.moveaxis(data, axis, 0)[:1], 0, axis)
    return data


class Literals:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._values: dict[object, Value] = {}

    def made(self, data: Any, value: Any = None) -> Traced:
        """A stand-in that owns this dense array, for which `value` may be a formula."""
        array = Traced(self.tracer, value, _layout(data, self.tracer.usable(type_name(data.dtype))))
        array.cell.data = lambda: data
        return array

    def snapshot(self, array: Any) -> Traced:
        """Of any array that has no stand-in, as it is now: the function may change it later."""
        spec = self.tracer.plain_spec(array)
        if isinstance(array, Int8Frozen):
            return Traced(self.tracer, self.widened(array))
        if self.tracer.usable(spec.dtype) == spec.dtype and spec.frozen:
            return Traced(self.tracer, self._constant(array, array))
        if spec.dtype == "bfloat16":  # which NumPy may lack
            return Traced(self.tracer, self._constant(frozen := Frozen(host_bits(array), spec.dtype), frozen))
        return self.made(np.array(host_bits(array), numpy_type(spec.dtype), order="K"))

    def widened(self, weight: Int8Frozen) -> Value:
        values, scales = (self.snapshot(part).value for part in weight.parts)
        return widened(self.tracer.graph, values, scales, self.tracer.usable(described(weight)[2].dtype))

    def value(self, data: Any) -> Any:
        """Of known data."""
        if data.dtype.kind == "c":
            return Pair(self.value(data.real), self.value(data.imag))
        return self.simpler(data) or self._stored(data)

    def simpler(self, data: Any) -> Any:
        """Its value, if that is a range of integers or repeats along an axis."""
        graph, dtype = self.tracer.graph, self.tracer.usable(type_name(data.dtype))
        if data.dtype.kind == "c":
            return None
        if (once := _once(data)).size == 1:
            return graph.full(data.shape, once.item(), dtype)
        if dtype == "int64" and once.size == max(once.shape) > 1 and 0 <= once.min() < once.max() < 2**31:
            first, second, last = (int(once.flat[i]) for i in (0, 1, -1))
            steps = range(first, last + (1 if last > first else -1), second - first or 1)
            if len(steps) == once.size and (np.diff(once.reshape(-1)) == steps.step).all():
                value = graph.cut(graph.positions(max(first, last) + 1), 0, steps)
                return graph.expand(graph.reshape(value, once.shape), data.shape)
        return graph.expand(self._stored(once), data.shape) if once.size < data.size else None

    def _stored(self, data: Any) -> Value:
        dtype = self.tracer.usable(type_name(data.dtype))
        frozen = Frozen(host_bits(data), dtype)
        return self._constant((dtype, data.shape, hashlib.sha256(frozen._bits.data).digest()), frozen)

    def _constant(self, key: object, frozen: Frozen) -> Value:
        if key not in self._values:
            spec = described(frozen)[2]
            value = self._values[key] = self.tracer.graph.input(
                spec.dtype, spec.shape, spec.strides, frozen._name
            )
            self.tracer.inputs[value] = frozen
        return self._values[key]
