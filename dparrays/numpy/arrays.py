"""The stand-in for an array, with NumPy's operators, methods and views.

Arrays that would share memory share a cell, which holds the newest value of all of that memory. A view reads
through its steps from there, and writing to it puts a new value in the cell. NumPy's scalars are traced too,
as arrays of no axes that cannot be written to or viewed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..dtypes import FLOAT_TYPES, numpy_type
from ..graph.nodes import Value, dense
from ..graph.views import Expand, Look, Permute, Reshape, Slice
from ..layout import Shape, Tensor
from ..planning.selector import thread_state
from . import ufuncs
from .mistakes import branch, refusal
from .orders import iterated, result_order

if TYPE_CHECKING:
    from .tracer import Tracer

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # NumPy's, by name. Each takes the tracer first.
_METHODS = "sum mean var std max min any all clip astype ravel squeeze swapaxes round dot repeat"
_IN_PLACE = "add sub mul matmul truediv floordiv mod pow lshift rshift and xor or"
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}
_FIELDS = {"tracer", "layout", "cell", "looks", "writable", "is_scalar", "position", "_read", "_detached"}
_LONG_CHAIN = 8  # of views, beyond which each is read from the one before


def function_name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


@dataclass(eq=False)
class Cell:
    value: Value
    layout: Tensor  # as NumPy would have it
    position: int | None = None  # among the values read, if the memory is the caller's
    written_at: str = ""  # the user's first line that writes to the caller's memory


def _followed(looks: tuple[Look, ...], look: Look) -> tuple[Look, ...]:
    """With one more step, which joins those before it where it can."""
    last = looks[-1] if looks else None
    if isinstance(last, Permute) and isinstance(look, Slice):
        earlier = Slice(tuple(look.ranges[axis] for axis in last.inverse(()).axes))
        return *_followed(looks[:-1], earlier), last
    if isinstance(last, Permute) and isinstance(look, Permute):
        look = Permute(tuple(last.axes[axis] for axis in look.axes))
    elif isinstance(last, Slice) and isinstance(look, Slice):
        look = last.then(look)
    return (*looks[:-1], look) if type(last) is type(look) else (*looks, look)


class Traced(NDArrayOperatorsMixin):
    looks: tuple[Look, ...] = ()
    writable, is_scalar = True, False
    position: int | None = None  # among the values read, of an array that the caller has
    _read: tuple[Value, Value] | None = None  # the cell's value when it was last read, and what that gave
    _detached: Traced | None = None  # a tensor's `data`

    def __init__(self, tracer: Tracer, value: Value, layout: Tensor | None = None) -> None:
        self.tracer, self.layout = tracer, layout or value.layout
        self.cell = Cell(value, self.layout)

    @classmethod
    def new(
        cls, tracer: Tracer, value: Value, order: Shape | None = None, may_be_scalar: bool = False
    ) -> Traced:
        """A result that NumPy would make in this memory order."""
        if any(how in ("raise", "call") for _, how in np.geterr().items() - tracer.float_errors):
            raise refusal("a program reports no floating-point errors; test its result with numpy.isfinite")
        result = cls(tracer, value, dense(value.dtype, value.shape, order))
        result.is_scalar = may_be_scalar and not value.shape
        return result

    @classmethod
    def outside(cls, tracer: Tracer, position: int) -> Traced:
        """It becomes an input of the graph only when it is first used."""
        array = object.__new__(cls)
        array.tracer, array.position = tracer, position
        return array

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What it passes for in `isinstance`."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def value(self) -> Value:
        whole = self.cell.value
        if not self.looks:
            return whole
        if not self._read or self._read[0] is not whole:
            self._read = whole, functools.reduce(self.tracer.graph.view, self.looks, whole)
        return self._read[1]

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
        graph, layout = self.tracer.graph, look.of(self.layout)
        if not layout:
            return Traced.new(self.tracer, graph.view(self.value, look))
        if self.is_scalar:
            return (
                Traced(self.tracer, self.value).seen(look) if layout.shape or type(look) is Expand else self
            )
        view = object.__new__(Traced)
        view.tracer, view.cell, view.layout = self.tracer, self.cell, layout
        view.writable = self.writable and not isinstance(look, Expand)
        is_idle = layout.shape == self.shape and type(look) in (Reshape, Expand)
        view.looks = self.looks if is_idle else _followed(self.looks, look)
        if len(view.looks) > _LONG_CHAIN:
            view._read = self.cell.value, graph.view(self.value, look)
        return view

    def transpose(self, *axes: Any) -> Traced:
        numbered = np.empty(range(self.ndim))  # each axis has its number for a size
        return self.seen(Permute(numbered.transpose(*axes).shape))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Traced:
        if order != "C":
            raise refusal("reshape is supported in C order only", self)
        result: Traced = (self.copy() if copy else self).seen(Reshape(self.hollow().reshape(*shape).shape))
        if copy is False and result.cell is not self.cell and not self.is_scalar:
            raise ValueError("unable to avoid creating a copy while reshaping")
        return result

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else self._call("copy", self, order)

    def __copy__(self, _memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def flatten(self, order: str = "C") -> Any:
        return np.copy(self.reshape(-1, order=order))

    def hollow(self) -> Any:
        """A NumPy array of this shape without memory, on which NumPy checks and works out shapes."""
        return np.empty(self.shape, np.dtype([]))

    def __getitem__(self, index: Any) -> Traced:
        region, shape = self._region(index)
        view = self.seen(region).seen(Reshape(shape))
        if shape:
            return view
        is_element = not any(entry is ... for entry in (index if isinstance(index, tuple) else [index]))
        if not is_element and not self.is_scalar:
            return view
        return Traced.new(self.tracer, view.value, may_be_scalar=is_element)

    def __setitem__(self, index: Any, given: Any) -> None:
        if self.is_scalar:
            raise refusal("one of NumPy's scalars cannot be assigned to")
        region, shape = self._region(index)
        self.seen(region).seen(Reshape(shape))._write(given)

    def _region(self, index: Any) -> tuple[Slice, Shape]:
        entries = list(index) if isinstance(index, tuple) else [index]
        for entry in entries:
            whole = isinstance(entry, (int, np.integer)) and not isinstance(entry, bool)
            if not whole and not isinstance(entry, slice) and entry is not None and entry is not ...:
                cause = f"only basic slices can index an array, not {entry.__class__.__name__}"
                raise refusal(cause, entry if isinstance(entry, Traced) else self)
        shape = self.hollow()[index].shape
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
            raise ValueError("the array that is assigned to is read-only")
        if isinstance(given, Traced) and given.cell is self.cell and given.layout == self.layout:
            return  # as after `x[1:] += 1`
        graph, dtype = self.tracer.graph, self.layout.dtype
        if isinstance(given, (list, tuple)) and dtype not in FLOAT_TYPES:  # with no detour through floats
            given = np.array(given, dtype)
        part = self.tracer.operand(given, dtype)
        if not isinstance(part, Value):
            part = graph.full((), part, dtype)
        if self.cell.position is not None and not self.cell.written_at:
            self.tracer.begin_writing(self.cell)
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

    def _apply(self, ufunc: Any, operands: Sequence[Any], dtype: Any) -> Traced:
        tracer = self.tracer
        operands = [tracer.number_or_traced(x) for x in operands]
        *loop, result = tracer.loop_types(ufunc, operands, dtype)
        given = [  # an integer that is only compared may lie beyond the array's range
            x if type(x) is int and "int" in kind and result == "bool" else tracer.operand(x, kind)
            for x, kind in zip(operands, loop, strict=True)
        ]
        if not (value := ufuncs.apply(tracer.graph, ufunc.__name__, given, loop[0], result)):
            raise refusal(f"numpy.{ufunc.__name__} is not supported for {loop[0]}")
        order = result_order(iterated, [x.layout for x in operands if type(x) is Traced])
        return Traced.new(tracer, value, order, may_be_scalar=True)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        try:
            return self._ufunc(ufunc, method, operands, **options)
        except TypeError:
            self.tracer.ask_for_data((operands, options))
            raise

    def _ufunc(self, ufunc: Any, method: str, operands: Any, out: Sequence[Any] = (), **options: Any) -> Any:
        tracer, name = self.tracer, ufunc.__name__
        if method == "reduce" and name in _REDUCTIONS:
            result = FUNCTIONS[_REDUCTIONS[name]](tracer, *operands, **{"axis": 0} | options)
        elif (name, method) == ("matmul", "__call__"):
            result = FUNCTIONS[name](tracer, *operands, **options)
        elif method != "__call__" or ufunc.nout > 1:
            raise refusal(f"numpy.{name}{f'.{method}'.removesuffix('.__call__')} is not supported")
        elif options.keys() - {"dtype"}:
            raise refusal(f"numpy.{name} is not supported with {', '.join(options)}")
        else:
            result = self._apply(ufunc, operands, options.get("dtype"))
        for target in map(tracer.target, out):
            if "bfloat16" not in (result.layout.dtype, target.layout.dtype) and not np.can_cast(
                result.dtype, target.dtype, "same_kind"
            ):
                raise refusal(
                    f"the {result.dtype} result of numpy.{name} cannot go to an array of {target.dtype}"
                )
            target._write(result)
        return out[0] if out else result

    def __array_function__(self, function: Any, _types: Any, operands: Any, options: Any) -> Any:
        return self._call(function_name(function), *operands, **options)

    def _call(self, name: str, *operands: Any, **options: Any) -> Any:
        try:
            if name not in FUNCTIONS:
                raise refusal(f"numpy.{name} is not supported")
            return FUNCTIONS[name](self.tracer, *operands, **options)
        except TypeError:
            self.tracer.ask_for_data((operands, options))
            raise

    def __getattr__(self, name: str) -> Any:
        if name in ("cell", "layout"):
            self.tracer.take_in(self)
            return vars(self)[name]
        if name in _METHODS.split():
            return functools.partial(self._call, name, self)
        original = None if self.position is None else self.tracer.reads.values[self.position]
        if name in ("detach", "data") and self.position and hasattr(original, "detach"):  # PyTorch's
            if self._detached is None:
                self._detached = self.tracer.mirror.detached(self.position)
            return self._detached if name == "data" else lambda: self._detached
        if not name.startswith("_") and (hasattr(self.__class__, name) or hasattr(original, name)):
            raise refusal(f"an array's `{name}` is not supported", self)
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS:
            object.__setattr__(self, name, value)
        elif name != "data" or value is not self._detached:  # as after `tensor.data -= step`
            raise refusal(f"it assigns to an array's `{name}`; write into the array with `[...] =`")

    def __mul__(self, other: Any) -> Any:
        if self.is_scalar and isinstance(other, Sequence):
            raise refusal("a traced number cannot say how often a sequence is repeated", self)
        return super().__mul__(other)

    __rmul__ = __mul__

    def __pow__(self, other: Any) -> Any:
        is_square = type(other) is int and other == 2 and not self.is_scalar and self.layout.dtype == "bool"
        return np.square(self) if is_square else super().__pow__(other)  # they differ in type

    def __len__(self) -> int:
        return len(self.hollow())

    def __iter__(self) -> Iterator[Traced]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise branch(self)

    def __array__(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise refusal("it needs the data of a traced array, which is only known at run time", self)

    __float__ = __int__ = __index__ = __complex__ = __round__ = __str__ = __format__ = __array__

    def __hash__(self) -> int:
        """A tensor may be a dict's key."""
        return self.__array__() if self.is_scalar else id(self)

    def __repr__(self) -> str:
        if thread_state.tracer is self.tracer:
            self.__array__()
        return f"Traced({self.layout.dtype}{list(self.shape)})"


def _unless_scalar(in_place: Callable[[Traced, Any], Any]) -> Callable[[Traced, Any], Any]:
    """Python then makes a new one with the plain operator."""
    return lambda self, other: NotImplemented if self.is_scalar else in_place(self, other)


for _name in _IN_PLACE.split():
    setattr(Traced, f"__i{_name}__", _unless_scalar(getattr(Traced, f"__i{_name}__")))
