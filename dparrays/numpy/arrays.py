"""The stand-in for an array, with NumPy's operators, methods and views.

Arrays that would share memory share a cell, which holds the newest value of all of that memory. A view reads
through its steps from there, and writing to it puts a new value in the cell.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..dtypes import numpy_type
from ..graph.nodes import Value
from ..graph.views import Expand, Look, Permute, Reshape, Slice
from ..layout import Shape, Tensor
from . import ufuncs
from .mistakes import branch, refusal

if TYPE_CHECKING:
    from .tracer import Tracer

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # NumPy's, by name. Each takes the tracer first.
_METHODS = "sum mean var std max min any all clip astype ravel squeeze swapaxes round dot repeat"


@dataclass
class _Cell:
    value: Value


class Traced(NDArrayOperatorsMixin):
    def __init__(self, tracer: Tracer, value: Value, writable: bool = True) -> None:
        self.tracer, self.cell, self.writable = tracer, _Cell(value), writable
        self.looks: tuple[Look, ...] = ()
        self.layout: Tensor = value.layout  # as NumPy would have it

    @property
    def value(self) -> Value:
        return functools.reduce(self.tracer.graph.view, self.looks, self.cell.value)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(self.layout.dtype)

    @property
    def T(self) -> Traced:
        return self.transpose()

    def seen(self, look: Look) -> Traced:
        """A view, or a copy where NumPy would make one."""
        layout = look.of(self.layout)
        view = Traced(self.tracer, self.cell.value if layout else self.tracer.graph.view(self.value, look))
        if layout:
            view.cell, view.looks, view.layout = self.cell, (*self.looks, look), layout
            view.writable = self.writable and not isinstance(look, Expand)
        else:
            view.layout = self.layout.reshaped(view.shape)
        return view

    def transpose(self, *axes: Any) -> Traced:
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        order = np.lib.array_utils.normalize_axis_tuple(given or range(self.ndim)[::-1], self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"transpose needs each of the {self.ndim} axes once, not {given}")
        return self.seen(Permute(order))

    def reshape(self, *shape: Any, order: str = "C") -> Traced:
        if order != "C":
            raise refusal("reshape is supported in C order only")
        return self.seen(Reshape(self.hollow().reshape(*shape).shape))

    def copy(self, order: str = "C") -> Any:
        return FUNCTIONS["copy"](self.tracer, self, order)

    def flatten(self) -> Any:
        return np.copy(self.reshape(-1))

    def hollow(self) -> Any:
        """A NumPy array of this shape without memory, on which NumPy checks and works out shapes."""
        return np.empty(self.shape, np.dtype([]))

    def __getitem__(self, index: Any) -> Traced:
        region, shape = self._region(index)
        view = self.seen(region).seen(Reshape(shape))
        is_element = not shape and not any(
            entry is ... for entry in (index if isinstance(index, tuple) else [index])
        )
        return Traced(self.tracer, view.value) if is_element else view

    def __setitem__(self, index: Any, given: Any) -> None:
        region, shape = self._region(index)
        self.seen(region).seen(Reshape(shape))._write(given)

    def _region(self, index: Any) -> tuple[Slice, Shape]:
        entries = list(index) if isinstance(index, tuple) else [index]
        for entry in entries:
            whole = isinstance(entry, (int, np.integer)) and not isinstance(entry, bool)
            if not whole and not isinstance(entry, slice) and entry is not None and entry is not ...:
                raise refusal(f"only basic slices can index an array, not {type(entry).__name__}")
        shape = np.shape(self.hollow()[index])
        entries = [entry for entry in entries if entry is not None]
        at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        named = [entry for entry in entries if entry is not ...]
        named[at:at] = [slice(None)] * (self.ndim - len(named))
        parts = (range(n)[entry] for n, entry in zip(self.shape, named, strict=True))
        return Slice(
            tuple(part if isinstance(part, range) else range(part, part + 1) for part in parts)
        ), shape

    def _write(self, given: Any) -> None:
        if not self.writable:
            raise ValueError("the array that is assigned to is read-only, or is not on the device")
        if isinstance(given, Traced) and given.cell is self.cell and given.layout == self.layout:
            return  # as after `x[1:] += 1`
        graph, dtype = self.tracer.graph, self.layout.dtype
        part = self.tracer.operand(given, dtype)
        if not isinstance(part, Value):
            part = graph.full((), part if dtype != "bool" else bool(part), dtype)
        if math.prod(part.shape[: max(len(part.shape) - self.ndim, 0)]) == 1:
            part = graph.reshape(part, part.shape[max(len(part.shape) - self.ndim, 0) :])
        if np.broadcast_shapes(part.shape, self.shape) != self.shape:
            raise ValueError(f"could not broadcast an array of shape {part.shape} into shape {self.shape}")
        part, wholes = graph.expand(part, self.shape), [self.cell.value]
        for look in self.looks[:-1]:
            wholes.append(graph.view(wholes[-1], look))
        for look, whole in zip(reversed(self.looks), reversed(wholes), strict=False):
            if isinstance(look, Slice):
                part = graph.overlay(whole, look, part)
            else:
                assert isinstance(look, (Permute, Reshape))  # a broadcast view is not writable
                part = graph.view(part, look.inverse(whole.shape))
        self.cell.value = part

    def __array_ufunc__(
        self, ufunc: Any, method: str, *operands: Any, out: Sequence[Any] = (), **options: Any
    ) -> Any:
        tracer, name = self.tracer, ufunc.__name__
        reduction = (
            {"add": "sum", "maximum": "max", "minimum": "min"}.get(name) if method == "reduce" else None
        )
        if reduction or (name, method) == ("matmul", "__call__"):
            result = FUNCTIONS[reduction or name](
                tracer, *operands, **({"axis": 0} if reduction else {}) | options
            )
        elif method != "__call__" or options.keys() - {"dtype"} or ufunc.nout > 1:
            raise refusal(f"numpy.{name} is not supported with {', '.join(options) or method}")
        else:
            wanted = (
                {"signature": (*[None] * ufunc.nin, np.dtype(options["dtype"]))}
                if options.get("dtype")
                else {}
            )
            *loop, dtype = tracer.resolve(
                lambda kinds: ufunc.resolve_dtypes((*kinds, None), **wanted), operands
            )
            given = [  # an integer that is only compared may lie beyond the array's range
                x if type(x) is int and "int" in kind and dtype == "bool" else tracer.operand(x, kind)
                for x, kind in zip(operands, loop, strict=True)
            ]
            if not (value := ufuncs.apply(tracer.graph, name, given, loop[0], dtype)):
                raise refusal(f"numpy.{name} is not supported for {loop[0]}")
            result = Traced(tracer, value)
        for target in map(tracer.target, out):
            if "bfloat16" not in (result.layout.dtype, target.layout.dtype) and not np.can_cast(
                result.dtype, target.dtype, "same_kind"
            ):
                raise refusal(
                    f"the {result.dtype} result of numpy.{name} cannot go to an array of {target.dtype}"
                )
            target[...] = result
        return out[0] if out else result

    def __array_function__(self, function: Any, _types: Any, operands: Any, options: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return self._call(name, *operands, **options)

    def _call(self, name: str, *operands: Any, **options: Any) -> Any:
        if name not in FUNCTIONS:
            raise refusal(f"numpy.{name} is not supported")
        return FUNCTIONS[name](self.tracer, *operands, **options)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS.split():
            return functools.partial(self._call, name, self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise refusal(f"an array's `{name}` is not supported")
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __len__(self) -> int:
        return len(self.hollow())

    def __iter__(self) -> Iterator[Traced]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise branch()

    def __array__(self, *_arguments: Any, **_options: Any) -> Any:
        raise refusal("it needs the data of a traced array, which is only known at run time")

    __float__ = __int__ = __index__ = __array__

    def __repr__(self) -> str:
        return f"Traced({self.layout.dtype}{list(self.shape)})"
