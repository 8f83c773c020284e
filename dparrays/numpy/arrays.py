"""The stand-in for an array, with NumPy's operators, methods and views.

Arrays that would share memory share a cell, which holds the newest value of all of that memory. A view reads
through its steps from there, and writing to it puts a new value in the cell. NumPy's scalars are traced too,
as arrays of no axes that cannot be written to or viewed.

An array that the function makes is "known" until a traced value is written into it: its cell has its data.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import numpy_type
from ..graph.complexes import PART_TYPES, each
from ..graph.nodes import dense
from ..graph.views import Expand, Permute, Reshape, Slice
from ..layout import Shape, Tensor
from ..planning.selector import thread_state
from .looks import Look, Part, followed, read, viewed, written
from .mistakes import branch, refusal
from .stand_ins import BINARY, METHODS, Flat, StandIn, is_basic

if TYPE_CHECKING:
    from .tracer import Tracer

_LONG_CHAIN = 8  # of views, beyond which each is read from the one before


@dataclass(eq=False)
class Cell:
    value: Any  # a Value or a Pair, or None while only `data` has it
    layout: Tensor  # as NumPy would have it
    position: int | None = None  # among the values read, if the memory is the caller's
    data: Callable[[], Any] | None = None  # gives the NumPy array, if it is known
    written_at: str = ""  # the user's first line that writes to the caller's memory
    version: int = 0  # counts the writes


class Traced(StandIn):
    looks: tuple[Look, ...] = ()
    writable, is_scalar = True, False
    position: int | None = None  # among the values read, of an array that the caller has
    _read: tuple[int, Any] | None = None  # the cell's version when it was last read, and what that gave
    _detached: Traced | None = None  # a tensor's `data`

    def __init__(self, tracer: Tracer, value: Any, layout: Tensor | None = None) -> None:
        self.tracer, self.layout = tracer, layout or dense(value.dtype, value.shape)
        self.cell = Cell(value, self.layout)

    @classmethod
    def new(
        cls, tracer: Tracer, value: Any, order: Shape | None = None, may_be_scalar: bool = False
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
        return (
            np.ndarray
            if not self.is_scalar
            else type(self.dtype.type().item())
            if self.is_python
            else self.dtype.type
        )

    @property
    def is_known(self) -> bool:
        return self.position is None and self.cell.data is not None

    @property
    def known(self) -> Any:
        """Its data, or a refusal."""
        if self.position is not None or not self.cell.data:
            raise refusal(
                "it needs the data of a traced array, which is only known at run time; use array operations "
                "(`astype` converts), or do that outside the function",
                self,
            )
        return viewed(self.cell.data(), self.looks) if self.looks else self.cell.data()

    @property
    def whole(self) -> Any:
        """The value of all of its cell."""
        cell = self.cell
        if cell.value is None and cell.data:
            cell.value = self.tracer.literals.value(cell.data())
        return cell.value

    @property
    def value(self) -> Any:
        if not self.looks:
            return self.whole
        if not self._read or self._read[0] != self.cell.version:
            value = self.cell.value is None and self.tracer.literals.simpler(self.known)
            value = value or functools.reduce(
                functools.partial(read, self.tracer.graph), self.looks, self.whole
            )
            self._read = self.cell.version, value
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
    def is_complex(self) -> bool:
        return self.layout.dtype in PART_TYPES

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return np.matrix_transpose(self)

    @property
    def real(self) -> Traced:
        return self._part("real") if self.is_complex else self

    @property
    def imag(self) -> Any:
        if self.is_complex:
            return self._part("imag")
        return self.dtype.type() if self.is_scalar else np.broadcast_to(np.zeros_like(self), self.shape)

    def _part(self, name: str) -> Traced:
        if self.is_scalar:
            return Traced.new(self.tracer, getattr(self.value, name), may_be_scalar=True)
        return self.seen(Part(name))

    @property
    def flat(self) -> Flat:
        return Flat(self)

    def seen(self, look: Look) -> Traced:
        """A view, or a copy where NumPy would make one."""
        graph, layout = self.tracer.graph, look.of(self.layout)
        if not layout and self.is_known:
            return self.tracer.literals.made(viewed(self.known, (look,)).copy())
        if not layout:
            return Traced.new(self.tracer, read(graph, self.value, look))
        if self.is_scalar:
            return (
                Traced(self.tracer, self.value).seen(look) if layout.shape or type(look) is Expand else self
            )
        view = object.__new__(Traced)
        view.tracer, view.cell, view.layout = self.tracer, self.cell, layout
        view.writable = self.writable and not isinstance(look, Expand)
        is_idle = layout.shape == self.shape and type(look) in (Reshape, Expand)
        view.looks = self.looks if is_idle else followed(self.looks, look)
        if len(view.looks) > _LONG_CHAIN:
            view._read = self.cell.version, read(graph, self.value, look)
        return view

    def transpose(self, *axes: Any) -> Traced:
        numbered = np.empty(range(self.ndim))  # each axis has its number for a size
        return self.seen(Permute(numbered.transpose(*axes).shape))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Traced:
        wanted = self.hollow().reshape(*shape, order=order).shape
        if order == "F" or (order == "A" and self.flags.fnc):
            return self.T.reshape(wanted[::-1], copy=copy).T
        result: Traced = (self.copy() if copy else self).seen(Reshape(wanted))
        if copy is False and result.cell is not self.cell and not self.is_scalar:
            raise ValueError("unable to avoid creating a copy while reshaping")
        return result

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else np.copy(self, order)  # type: ignore[call-overload]

    def __copy__(self, _memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def flatten(self, order: str = "C") -> Any:
        return np.copy(self.ravel(order))

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def item(self, *index: Any) -> Any:
        if self.is_known or index or self.size != 1:
            return self.known.item(*index)
        kind = self.dtype if self.layout.dtype == "uint64" else np.result_type(self.dtype.type().item())
        number: Traced = self.reshape(())[...].astype(kind)[()]
        number.is_python = True
        return number

    def __array_namespace__(self, **_options: Any) -> Any:
        return self.tracer.mirror.of(self.tracer.reads.root(np))

    def hollow(self) -> Any:
        """A NumPy array of this shape without memory, on which NumPy checks and works out shapes."""
        return np.empty(self.shape, np.dtype([]))

    def __getitem__(self, index: Any) -> Any:
        entries = index if isinstance(index, tuple) else (index,)
        if not all(map(is_basic, entries)):
            return self.tracer.call(operator.getitem, (self, index), {})
        is_element = len(entries) == self.ndim and not any(
            x is ... or x is None or type(x) is slice for x in entries
        )
        if is_element and self.is_known:
            return self.known[index]
        view = self.sliced(entries)
        if not is_element and (view.shape or not self.is_scalar):
            return view
        return Traced.new(self.tracer, view.value, may_be_scalar=is_element)

    def __setitem__(self, index: Any, given: Any) -> None:
        if self.is_scalar:
            raise refusal("one of NumPy's scalars cannot be assigned to")
        self.tracer.call(operator.setitem, (self, index, given), {})

    def sliced(self, entries: Sequence[Any]) -> Traced:
        """The view that a basic index gives."""
        shape = self.hollow()[(*entries, *[...] * (... not in entries))].shape
        entries = [entry for entry in entries if entry is not None]
        at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        named = [entry for entry in entries if entry is not ...]
        named[at:at] = [slice(None)] * (self.ndim - len(named))
        parts = (range(n)[entry] for n, entry in zip(self.shape, named, strict=True))
        region = Slice(tuple(part if isinstance(part, range) else range(part, part + 1) for part in parts))
        return self.seen(region).seen(Reshape(shape))

    def assignable(self, given: Any, shape: Shape) -> Any:
        """As a value of its type, which broadcasts to this shape."""
        graph, part = self.tracer.graph, self.tracer.value(given, self.layout.dtype)
        if (extra := len(part.shape) - len(shape)) > 0 and math.prod(part.shape[:extra]) == 1:
            part = each(graph.reshape, part, part.shape[extra:])
        if np.broadcast_shapes(part.shape, shape) != shape:
            raise ValueError(f"could not broadcast an array of shape {part.shape} into shape {shape}")
        return part

    def write(self, given: Any, where: Any = None) -> None:
        """`where` is a value of truth values. After a bad index, nothing more reaches the caller's arrays."""
        is_same = type(given) is Traced and given.cell is self.cell and given.layout == self.layout
        if is_same and given.looks == self.looks and self.writable:
            return  # as after `x[1:] += 1`
        graph, part = self.tracer.graph, self.assignable(given, self.shape)
        if where := self.unless_failed(where):
            part = each(
                graph.map, "select", where, part, self.value, dtype=PART_TYPES.get(part.dtype, part.dtype)
            )
        self.become(each(graph.expand, part, self.shape))

    def unless_failed(self, where: Any) -> Any:
        sound = self.cell.position is not None and self.tracer.failures.are_none()
        return (
            self.tracer.graph.map("logical_and", where, sound) if where and sound else where or sound or None
        )

    def become(self, part: Any) -> None:
        """Takes a value of its own shape and type."""
        if not self.writable:
            raise ValueError("the array that is assigned to is read-only")
        graph, cell = self.tracer.graph, self.cell
        if cell.position is not None and not cell.written_at:
            self.tracer.begin_writing(cell)
        wholes = [self.whole] if self.looks else []
        for look in self.looks[:-1]:
            wholes.append(read(graph, wholes[-1], look))
        for look, whole in zip(reversed(self.looks), reversed(wholes), strict=True):
            part = written(graph, whole, look, part)
        cell.value, cell.data = part, None
        cell.version += 1

    def __getattr__(self, name: str) -> Any:
        if name in ("cell", "layout"):
            self.tracer.take_in(self)
            return vars(self)[name]
        if name in METHODS.split():
            return self._method(name)
        if name in ("flags", "strides", "itemsize", "nbytes", "device"):
            strides = [stride * self.dtype.itemsize for stride in self.layout.strides]
            unreadable = np.empty(1, self.dtype)
            return getattr(
                np.lib.stride_tricks.as_strided(unreadable, self.shape, strides, writeable=self.writable),
                name,
            )
        original = None if self.position is None else self.tracer.reads.values[self.position]
        if name in ("detach", "data") and self.position and hasattr(original, "detach"):  # PyTorch's
            if self._detached is None:
                self._detached = self.tracer.mirror.detached(self.position)
            return self._detached if name == "data" else lambda: self._detached
        if name in ("tolist", "tobytes", "compress") and self.is_known:
            return self._method(name)
        if not name.startswith("_") and (hasattr(self.__class__, name) or hasattr(original, name)):
            raise refusal(f"an array's `{name}` is not supported", self)
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS:
            object.__setattr__(self, name, value)
        elif name in ("real", "imag", "flat"):
            getattr(self, name)[...] = value
        elif name == "shape" and self.position is None and not self.is_scalar:
            vars(self).update(vars(self.reshape(value, copy=False)), _read=None)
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

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, element: Any) -> bool:
        return bool(np.any(self == element))

    def __bool__(self) -> bool:
        if not self.is_known:
            raise branch(self)
        return bool(self.known)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """For a library that it does not see into, so a write would be missed."""
        data = self.known.view()
        data.flags.writeable = False
        return np.array(data, dtype, copy=copy)

    def __hash__(self) -> int:
        """A tensor may be a dict's key."""
        return hash(self.known) if self.is_scalar else id(self)

    def __repr__(self) -> str:
        if thread_state.tracer is self.tracer:
            return repr(self.known)
        return f"Traced({self.layout.dtype}{list(self.shape)})"


_FIELDS = {
    "tracer",
    "layout",
    "cell",
    "looks",
    "writable",
    "is_scalar",
    "is_python",
    "position",
    "_read",
    "_detached",
}


def _unless_scalar(in_place: Callable[[Traced, Any], Any]) -> Callable[[Traced, Any], Any]:
    """Python then makes a new one with the plain operator."""
    return lambda self, other: NotImplemented if self.is_scalar else in_place(self, other)


def _of_data(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.known, *others)


for _name in (*BINARY.split(), "matmul"):
    setattr(Traced, f"__i{_name}__", _unless_scalar(getattr(Traced, f"__i{_name}__")))
for _function in (float, int, complex, round, str, format, operator.index):
    setattr(Traced, f"__{_function.__name__}__", _of_data(_function))
