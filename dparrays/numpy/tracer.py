"""One tracing of a function: its graph, and the arrays that the graph reads."""

from __future__ import annotations

import contextlib
import functools
import numbers
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import backends
from ..arrays import DESCRIBERS, Frozen, Int8Frozen, from_list
from ..backends.place import Place, Spec
from ..dtypes import FLOAT_TYPES, type_name
from ..graph import complexes
from ..graph.builder import Graph
from ..graph.complexes import PART_TYPES, Pair, as_reals, each
from ..graph.nodes import Value
from ..layout import Tensor
from ..planning.selector import thread_state
from . import calls, creation, operations
from .arrays import Cell, Traced
from .failures import Failures
from .literals import TYPES, Literals
from .masks import Masked, refuse
from .mirror import Mirror
from .mistakes import Again, refusal, users_line
from .objects import leaves
from .reads import Reads, described
from .scalars import Tape, TracedFloat, known
from .transport import is_reachable, moved_strides

if TYPE_CHECKING:
    from ..ops.declaration import Declaration

_NARROWER = {"float64": "float32", "complex128": "complex64"}  # for a device without float64
_PLAIN_SUBCLASSES = ("memmap", "Parameter")  # whose arithmetic is their base's


def is_array(thing: object) -> bool:
    return DESCRIBERS[type(thing)] is not None


@dataclass
class Lessons:
    """What earlier attempts at one trace have found out."""

    place: Place | None = None  # of the first array that is on a device
    needed: set[int] = field(default_factory=set)  # the ids of the arrays and floats whose data Python needs
    most_known: int = 1 << 14  # elements of a new array that NumPy works out while tracing
    traces_made: bool = True  # whether the arrays that the function makes get stand-ins
    calls_array_class: bool = False


class Tracer:
    graph: Graph

    def __init__(
        self, roots: Sequence[Any], precision: str | None, lessons: Lessons, floats: dict[int, Any]
    ) -> None:
        """`roots` are the function, its `args` and its `kwargs`. `floats` are what earlier traces have found
        outside, by position, with None for those that have changed.
        """
        self.precision, self.lessons, self.floats = precision, lessons, floats
        self.reads, self.tape = Reads(roots), Tape()
        self.mirror = Mirror(self)
        self.float_errors = np.geterr().items()  # what the caller does about each
        self.refusal: TypeError | None = None  # the first
        self.inputs: dict[Value, Cell | Frozen] = {}  # the caller's arrays, and those that the function made
        self.int8_cells: dict[Value, Cell] = {}  # the caller's int8 weights, whose parts are inputs
        self.varying: set[int] = set()  # the positions of the floats from outside that are read on each call
        self._floats: set[int] = set()  # those, and the arguments'
        self.is_abandoned = False  # it holds even if `Again` is caught
        self._arguments: dict[int, Traced] = {}  # by position
        self.literals, self.failures = Literals(self), Failures(self)
        self.differentiates = False  # whether a gradient will be taken of what is being traced
        self.has_outgrown = False  # whether known data were too large to work on
        self.probed: dict[object, Any] = {}  # what NumPy has returned for the calls that are left to it

    def run(self) -> Any:
        """The function's result."""
        args, kwargs = self.mirror.of(1, is_argument=True), self.mirror.of(2, is_argument=True)
        arrays = [*self._arguments.values()]
        places = (self._described(x.position).place for x in arrays)
        self.lessons.place = self.lessons.place or next(filter(None, places), None)
        place = self.lessons.place or backends.default_place()
        self.place, self.on_host = place, not self.lessons.place and place.reads_host_memory
        self.graph = Graph(place.info)
        for array in arrays:
            self.take_in(array)
        return self.mirror.of(0)(*args, **kwargs)

    def number(self, at: int, is_argument: bool) -> Any:
        """A float from outside is a constant until it has been seen to change."""
        real = self.reads.values[at]
        if not is_argument and self.floats.setdefault(at, real) != real:
            self.floats[at] = None
        if id(real) in self.lessons.needed or not (is_argument or self.floats[at] is None):
            return self.reads.setting(at)
        self._floats.add(at)
        if not is_argument:
            self.varying.add(at)
        return TracedFloat(self, self.tape.record(None, at, type(real)), real, frozenset([at]))

    def array(self, at: int, is_argument: bool) -> Any:
        """A stand-in, or else the data itself, on which the program then depends."""
        real = self.reads.values[at]
        is_foreign = isinstance(real, np.ndarray) and real.dtype.kind not in "fiubcV"
        if is_argument or not (is_foreign or id(real) in self.lessons.needed):
            array = Traced.outside(self, at)
            if is_argument:
                self._arguments[at] = array
            return array
        if isinstance(real, Frozen):
            self.reads.frozen.append(at)
            return real
        self._described(at)
        self.reads.arrays.append(at)
        self.reads.contents.append(at)
        return real.copy("K")

    def _described(self, at: Any) -> Spec:
        return self.plain_spec(self.reads.values[at])

    def take_in(self, array: Traced) -> None:
        """Makes an input of one of the caller's arrays."""
        at, place = array.position, self.place
        assert at is not None
        real, spec = self.reads.values[at], self._described(at)
        if spec.place and not self.lessons.place:
            self.lessons.place, self.is_abandoned = spec.place, True
            raise Again
        self.usable(spec.dtype)
        (self.reads.frozen if isinstance(real, Frozen) else self.reads.arrays).append(at)
        array.layout, array.writable = Tensor("", spec.dtype, spec.shape, spec.strides), spec.writable
        if isinstance(real, Int8Frozen):
            array.cell = Cell(self.literals.widened(real), array.layout, at)
            self.int8_cells[array.cell.value] = array.cell
            return
        strides = spec.strides if is_reachable(spec, place) else moved_strides(spec)
        stored = as_reals(Tensor("", spec.dtype, spec.shape, strides))
        value = self.graph.input(
            stored.dtype, stored.shape, stored.strides, real._name if spec.frozen else None
        )
        whole = complexes.split(self.graph, value) if spec.dtype in PART_TYPES else value
        self.inputs[value] = array.cell = Cell(whole, array.layout, at)

    def begin_writing(self, cell: Cell) -> None:
        if not is_reachable(self._described(cell.position), self.place):
            raise refusal(
                f"it writes to a host array that {self.place.label} cannot reach; "
                "move that there with dparrays.asarray"
            )
        if cell.layout.overlaps_itself():
            raise ValueError("an array that is assigned to must not be a broadcast or self-overlapping view")
        cell.written_at = users_line() or " "

    def ask_for_data(self, things: Any) -> None:
        """Starts again with their data, if that depends only on floats and on host arrays from outside."""
        values, sources, arrays = self.reads.values, set[int](), list[Any]()
        for x in leaves(things):
            if type(x) is TracedFloat:
                sources |= x.sources
            elif type(x) is Masked or (type(x) is Traced and not x.is_known):
                arrays += (x.mask,) if type(x) is Masked else complexes.parts(x.value)
        sources |= self.sources(arrays)
        on_host = all(isinstance(values[at], (np.ndarray, Frozen)) for at in sources - self._floats)
        if not on_host or sources & self._arguments.keys():
            return
        if arrays and self.has_outgrown:
            self.lessons.most_known, self.is_abandoned = sys.maxsize, True
            raise Again
        self.start_again_with(
            self._floats if arrays and not sources else sources
        )  # it made them, with floats

    def start_again_with(self, positions: set[int] | frozenset[int]) -> None:
        if new := {id(self.reads.values[at]) for at in positions} - self.lessons.needed:
            self.lessons.needed |= new
            self.is_abandoned = True
            raise Again

    def sources(self, left: list[Value]) -> set[int]:
        """The positions of the caller's arrays that these are made from."""
        met = {*left}
        while left:
            node = left.pop().node
            left += (new := {*(node.inputs if node else ())} - met)
            met |= new
        cells = (self.int8_cells.get(value) or self.inputs.get(value) for value in met)
        return {cell.position for cell in cells if isinstance(cell, Cell) and cell.position is not None}

    def traced(self, thing: Any, name: str = "an operand") -> Traced:
        if type(thing) is Traced:
            if thing.tracer is not self or thread_state.tracer is not self:
                raise refusal("this array was traced by another call, and has no data")
            return thing
        if type(thing) is Masked:
            refuse(thing)
        if type(thing) is TracedFloat:
            return Traced(self, self.value(thing, self.type_of(np.asarray(thing.example).dtype)))
        if isinstance(thing, (numbers.Number, np.generic)):
            thing = np.asarray(thing)
        if is_array(thing):
            return self.literals.snapshot(thing)
        if not isinstance(thing, (list, tuple, range)):
            raise refusal(f"{name} must be an array, a number or a list, not {thing.__class__.__name__}")
        if any(type(x) in calls.STAND_INS for x in leaves(thing)):
            return creation.array(self, thing)  # type: ignore[no-any-return]
        return self.literals.snapshot(from_list(name, thing, True))

    def number_or_traced(self, thing: Any) -> Any:
        is_number = type(thing) is not Traced and isinstance(thing, (float, int, numbers.Complex, np.bool_))
        return thing if is_number else self.traced(thing)

    def target(self, thing: Any) -> Traced:
        """Later reads of any other array would be NumPy's own, and would miss the write."""
        if type(thing) is not Traced or thing.is_scalar:
            raise refusal(
                "it writes to an array that it does not trace; pass that as an argument, "
                "or write to its numpy.array()"
            )
        return self.traced(thing)

    def operand(self, thing: Any, dtype: str) -> Any:
        """A number or a value in this type, or a pair of those."""
        thing, part = self.number_or_traced(thing), PART_TYPES.get(dtype)
        if type(thing) is Traced:
            is_real = part and not thing.is_complex
            value = complexes.cast(self.graph, thing.value, part if part and is_real else dtype)
            return Pair(value, 0.0) if is_real else value
        if part:
            return Pair(
                *thing.parts() if type(thing) is TracedFloat else (complex(thing).real, complex(thing).imag)
            )
        if type(thing) is TracedFloat and not isinstance(thing, (complex, np.complexfloating)):
            is_exact = "int" not in dtype or isinstance(thing, (bool, np.bool_))
            return thing.scalar if is_exact else self.operand(self.traced(thing), dtype)
        is_wide = dtype in ("float32", "float64", "bfloat16")
        return float(thing) if is_wide else np.dtype(dtype).type(known(thing)).item()

    def value(self, thing: Any, dtype: str) -> Any:
        """Like `operand`, with values for numbers."""
        is_list = isinstance(thing, (list, tuple))
        if is_list and dtype not in FLOAT_TYPES:  # with no detour through floats
            thing = creation.array(self, thing, dtype)
        if type(thing := self.number_or_traced(thing)) is Traced:
            return complexes.cast(self.graph, thing.value, dtype)
        operand = self.operand(thing, dtype)
        return (
            operand
            if type(operand) is Value
            else each(self.graph.full, (), operand, PART_TYPES.get(dtype, dtype))
        )

    def usable(self, name: str) -> str:
        if name not in TYPES:
            raise refusal(f"it cannot compute with {name}")
        return name if self.graph.device.has_float64 else _NARROWER.get(name, name)

    def type_of(self, dtype: Any) -> str:
        """From a `dtype` argument."""
        is_swapped = str(dtype).startswith(">")
        return self.usable(str(dtype) if is_swapped else type_name(dtype))

    def loop_types(
        self, ufunc: Any, things: Sequence[Any], dtype: Any, casting: str = "same_kind"
    ) -> list[str]:
        """Of a ufunc's operands and its result."""
        wanted = None if dtype is None else np.dtype(dtype)
        return [*map(self.usable, _resolve(ufunc, tuple(map(self._kind, things)), wanted, casting))]

    def common_type(self, things: Sequence[Any]) -> str:
        return self.usable(_resolve(None, (*dict.fromkeys(map(self._kind, things)),))[0])

    def _kind(self, thing: Any) -> Any:
        """A type's name, or for Python's numbers, which adapt to the arrays, their class."""
        if type(thing := self.number_or_traced(thing)) is Traced and not thing.is_python:
            return thing.layout.dtype
        if isinstance(thing, (bool, np.generic)):
            return type_name(np.dtype(thing.__class__))
        kind = int if isinstance(thing, int) else complex if isinstance(thing, complex) else float
        return kind if thing.__class__ is kind else type_name(kind)  # an IntEnum does not adapt

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Of one of NumPy's functions."""
        if thread_state.tracer is not self:
            raise refusal("this array was traced by another call, and has no data")
        return calls.call(self, function, args, kwargs)

    def __call__(self, declaration: Declaration[..., Any], arguments: dict[str, Any]) -> Any:
        with self._noting_line():
            return operations.call(self, declaration, arguments)

    def call_kernel(self, kernel: Any, space: Any, arguments: tuple[Any, ...]) -> None:
        with self._noting_line():
            operations.call_kernel(self, kernel, space, arguments)

    @contextlib.contextmanager
    def _noting_line(self) -> Iterator[None]:
        """For nodes that may turn out to have no gradient."""
        start = len(self.graph.nodes)
        yield
        for node in self.graph.nodes[start:] if self.differentiates else ():
            node.line = users_line()

    @staticmethod
    def plain_spec(array: Any) -> Spec:
        kind = type(array)
        is_subclass = any(base.__name__ in ("ndarray", "Tensor") for base in kind.__mro__[1:])
        if is_subclass and kind.__name__ not in _PLAIN_SUBCLASSES:
            raise refusal(
                f"a {kind.__name__} has arithmetic of its own; pass a plain array, "
                "such as numpy.asarray or a masked array's filled() gives"
            )
        return described(array)[2]


@functools.lru_cache(maxsize=1024)
def _resolve(ufunc: Any, kinds: tuple[Any, ...], wanted: Any = None, casting: str = "") -> tuple[str, ...]:
    """The types of a ufunc's loop, or without one the common type. float16 stands in for bfloat16."""
    half = "float16" if "bfloat16" not in kinds else "float32" if "float16" in kinds else "bfloat16"
    dtypes = [np.dtype(k.replace("bfloat", "float")) if isinstance(k, str) else k for k in kinds]
    dtypes = [np.dtype(int)] * len(kinds) if {*kinds} == {int} else dtypes  # or they are compared as objects
    if ufunc is None:
        found = [np.result_type(*(k() if isinstance(k, type) else k for k in dtypes))]
    else:
        found = ufunc.resolve_dtypes(
            (*dtypes, None), signature=(*[None] * ufunc.nin, wanted), casting=casting
        )
    return tuple(half if dtype == np.float16 else dtype.name for dtype in found)
