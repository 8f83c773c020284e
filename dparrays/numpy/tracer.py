"""One tracing of a function: its graph, and the arrays that the graph reads."""

from __future__ import annotations

import functools
import hashlib
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import backends
from ..arrays import DESCRIBERS, Frozen, from_list, host_bits
from ..backends.place import Place, Spec
from ..dtypes import FLOAT_TYPES, INTEGER_TYPES, type_name
from ..graph.builder import Graph, Operand
from ..graph.nodes import Value
from ..graph.passes.scales import normalize
from ..layout import Tensor
from ..ops import arguments as checks
from ..planning.selector import thread_state
from ..scalars.activations import parse_activation
from .arrays import Cell, Traced
from .mirror import Mirror
from .mistakes import Again, refusal, users_line
from .reads import Reads, described
from .scalars import Tape, TracedFloat, known
from .transport import is_reachable, moved_strides

if TYPE_CHECKING:
    from ..ops.declaration import Declaration

_TYPES = {*FLOAT_TYPES, *INTEGER_TYPES, "bool"}
_PLAIN_SUBCLASSES = ("memmap", "Parameter")  # whose arithmetic is their base's


def is_array(thing: object) -> bool:
    return DESCRIBERS[type(thing)] is not None


@dataclass
class Lessons:
    """What earlier attempts at one trace have found out."""

    place: Place | None = None  # of the first array that is on a device
    needed: set[int] = field(default_factory=set)  # the ids of the arrays and floats whose data Python needs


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
        self.varying: set[int] = set()  # the positions of the floats from outside that are read on each call
        self._floats: set[int] = set()  # those, and the arguments'
        self.is_abandoned = False  # it holds even if `Again` is caught
        self._arguments: dict[int, Traced] = {}  # by position
        self._literals: dict[object, Value] = {}

    def run(self) -> Any:
        """The function's result."""
        args, kwargs = self.mirror.of(1, is_argument=True), self.mirror.of(2, is_argument=True)
        arrays = [*self._arguments.values()]
        places = (self._described(x.position).place for x in arrays)
        self.lessons.place = self.lessons.place or next(filter(None, places), None)
        place = self.lessons.place or backends.default_place()
        self.graph = Graph(place, not self.lessons.place and place.reads_host_memory)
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
        is_foreign = isinstance(real, np.ndarray) and real.dtype.kind not in "fiubV"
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
        return _plain_spec(self.reads.values[at])

    def take_in(self, array: Traced) -> None:
        """Makes an input of one of the caller's arrays."""
        at, place = array.position, self.graph.place
        assert at is not None
        real, spec = self.reads.values[at], self._described(at)
        if spec.place and not self.lessons.place:
            self.lessons.place, self.is_abandoned = spec.place, True
            raise Again
        self.usable(spec.dtype)
        (self.reads.frozen if spec.frozen else self.reads.arrays).append(at)
        strides = spec.strides if is_reachable(spec, place) else moved_strides(spec)
        value = self.graph.input(spec.dtype, spec.shape, strides, real._name if spec.frozen else None)
        array.layout, array.writable = Tensor("", spec.dtype, spec.shape, spec.strides), spec.writable
        self.inputs[value] = array.cell = Cell(value, array.layout, at)

    def begin_writing(self, cell: Cell) -> None:
        if not is_reachable(self._described(cell.position), self.graph.place):
            raise refusal(
                f"it writes to a host array that {self.graph.place.label} cannot reach; "
                "move that there with dparrays.asarray"
            )
        if cell.layout.overlaps_itself():
            raise ValueError("an array that is assigned to must not be a broadcast or self-overlapping view")
        cell.written_at = users_line() or " "

    def ask_for_data(self, things: Any) -> None:
        """Starts again with their data, if that depends only on floats and on host arrays from outside."""
        values, stand_ins, sources = self.reads.values, [*_stand_ins(things)], set[int]()
        for x in stand_ins:
            sources |= x.sources if type(x) is TracedFloat else self._sources(x)
        if stand_ins and not sources:  # an array that it made, with floats in it
            sources = self._floats
        on_host = all(isinstance(values[at], (np.ndarray, Frozen)) for at in sources - self._floats)
        if on_host and not sources & self._arguments.keys():
            self.start_again_with(sources)

    def start_again_with(self, positions: set[int] | frozenset[int]) -> None:
        if new := {id(self.reads.values[at]) for at in positions} - self.lessons.needed:
            self.lessons.needed |= new
            self.is_abandoned = True
            raise Again

    def _sources(self, array: Traced) -> set[int]:
        """The positions of the caller's arrays that it is made from."""
        left = [array.value]
        met = {*left}
        while left:
            node = left.pop().node
            left += (new := {*(node.inputs if node else ())} - met)
            met |= new
        cells = (self.inputs.get(value) for value in met)
        return {cell.position for cell in cells if isinstance(cell, Cell) and cell.position is not None}

    def traced(self, thing: Any, name: str = "an operand") -> Traced:
        if type(thing) is Traced:
            if thing.tracer is not self or thread_state.tracer is not self:
                raise refusal("this array was traced by another call, and has no data")
            return thing
        if type(thing) is TracedFloat:
            dtype = self.available(type_name(np.asarray(thing.example).dtype))
            return Traced(self, self.graph.full((), thing.scalar, dtype))
        if isinstance(thing, (numbers.Number, np.generic)):
            thing = np.asarray(thing)
        if not is_array(thing) and not isinstance(thing, (list, tuple, range)):
            raise refusal(f"{name} must be an array, a number or a list, not {thing.__class__.__name__}")
        return self._literal(thing if is_array(thing) else from_list(name, thing, True))

    def number_or_traced(self, thing: Any) -> Any:
        is_number = type(thing) is not Traced and isinstance(thing, (float, int, numbers.Real, np.bool_))
        return thing if is_number else self.traced(thing)

    def target(self, thing: Any) -> Traced:
        """Later reads of any other array would be NumPy's own, and would miss the write."""
        if type(thing) is not Traced or thing.is_scalar:
            raise refusal(
                "it writes to an array that it does not trace; pass that as an argument, "
                "or make it with numpy.zeros_like"
            )
        return self.traced(thing)

    def _literal(self, array: Any) -> Traced:
        """An array that the function made, as it is now: the function may change it later."""
        spec = _plain_spec(array)
        dtype = self.usable(spec.dtype)
        frozen = array if spec.frozen and dtype == spec.dtype else Frozen(host_bits(array), dtype)
        key = frozen if frozen is array else (dtype, spec.shape, hashlib.sha256(frozen._bits.data).digest())
        if key not in self._literals:
            value = self.graph.input(dtype, spec.shape, described(frozen)[2].strides, frozen._name)
            self._literals[key], self.inputs[value] = value, frozen
        return Traced(self, self._literals[key], Tensor("", dtype, spec.shape, spec.strides))

    def operand(self, thing: Any, dtype: str) -> Operand:
        """A number, or an array in this type."""
        if type(thing) is TracedFloat and ("int" not in dtype or isinstance(thing, (bool, np.bool_))):
            return thing.scalar
        if type(thing := self.number_or_traced(thing)) is Traced:
            return self.graph.cast(thing.value, dtype)
        is_wide = dtype in ("float32", "float64", "bfloat16")
        return float(thing) if is_wide else np.dtype(dtype).type(known(thing)).item()

    def available(self, dtype: str) -> str:
        return "float32" if dtype == "float64" and not self.graph.place.info.has_float64 else dtype

    def usable(self, name: str) -> str:
        if name not in _TYPES:
            raise refusal(f"it cannot compute with {name}")
        return self.available(name)

    def loop_types(self, ufunc: Any, things: Sequence[Any], dtype: Any) -> list[str]:
        """Of a ufunc's operands and its result."""
        wanted = None if dtype is None else np.dtype(dtype)
        return [*map(self.available, _resolve(ufunc, tuple(map(self._kind, things)), wanted))]

    def common_type(self, things: Sequence[Any]) -> str:
        return self.available(_resolve(None, tuple(map(self._kind, things)), None)[0])

    def _kind(self, thing: Any) -> Any:
        """A type's name, or for Python's numbers, which adapt to the arrays, `int` or `float`."""
        if type(thing := self.number_or_traced(thing)) is Traced:
            return thing.layout.dtype
        if isinstance(thing, (bool, np.generic)):
            return type_name(np.dtype(thing.__class__))
        kind = int if isinstance(thing, int) else float
        return (
            kind if thing.__class__ is kind else type_name(kind)
        )  # a subclass, such as an IntEnum, does not

    def __call__(self, declaration: Declaration[..., Any], arguments: dict[str, Any]) -> Any:
        """Records a call of one of dparrays' operations."""
        operands = dict(zip(declaration.operands, declaration.split(arguments), strict=True))
        out = operands.pop("out", None)
        arrays = {name: self._image(name, x) for name, x in operands.items() if x is not None}
        options = {name: _concrete(arguments[name]) for name in declaration.options}
        if self.precision and options.get("precision") == "float32":
            options["precision"] = self.precision
        if out is not None and "dtype" in options and options["dtype"] is None:
            options["dtype"] = self.traced(out, "out").layout.dtype
        given = {name: x.value for name, x in arrays.items()} | options
        values = self.graph.results(declaration, given)
        layouts = {name: value.layout for name, value in values.items()}
        if any(x.layout.strides != x.value.strides for x in arrays.values()):
            specs = {name: x.value.spec._replace(strides=x.layout.strides) for name, x in arrays.items()}
            layouts = declaration.shapes(specs, options)
        values = self._simpler(declaration.name, given, values)
        results = {
            name: Traced(self, y, Tensor("", y.dtype, y.shape, layouts[name].strides))
            for name, y in values.items()
        }
        if out is not None:
            target, result = self.target(out), results.pop("out")
            if target.shape != result.shape:
                raise ValueError(f"out must have shape {result.shape} (the result's), not {target.shape}")
            target[...] = result
        return declaration.collect(results, arguments)

    def _image(self, name: str, thing: Any) -> Traced:
        if type(thing) is Traced or is_array(thing):
            return self.traced(thing)
        if name == "x":
            raise TypeError(f"x must be an array, not {thing.__class__.__name__}")
        return self._literal(from_list(name, thing, name in ("lengths", "indices")))

    def _simpler(self, name: str, given: dict[str, Any], results: dict[str, Value]) -> dict[str, Value]:
        """What is only element-wise becomes so, and can then be fused. The call has passed its checks."""
        graph, x = self.graph, given["x"]
        has_plain_stats = "stats.mean" in given and "stats.deviation" not in given
        if name == "batch_norm" and has_plain_stats and len(results) == 1 and given["layout"] is None:
            vectors = (given.get(n) for n in ("stats.mean", "stats.var", "weight", "bias"))
            x = normalize(
                graph,
                x,
                *vectors,
                eps=checks.real("eps", given["eps"]),
                remainder=given.get("stats.remainder"),
            )
        elif name != "activate":
            return results
        if "residual" in given or not parse_activation(given["activation"]).is_identity or name == "activate":
            x = graph.activate(x, given["activation"], given.get("residual"))
        return {"out": x}


def _plain_spec(array: Any) -> Spec:
    kind = type(array)
    is_subclass = any(base.__name__ in ("ndarray", "Tensor") for base in kind.__mro__[1:])
    if is_subclass and kind.__name__ not in _PLAIN_SUBCLASSES:
        raise refusal(
            f"a {kind.__name__} has arithmetic of its own; pass a plain array, "
            "such as numpy.asarray or a masked array's filled() gives"
        )
    return described(array)[2]


@functools.lru_cache(maxsize=1024)
def _resolve(ufunc: Any, kinds: tuple[Any, ...], wanted: Any) -> tuple[str, ...]:
    """The types of a ufunc's loop, or without one the common type. float16 stands in for bfloat16."""
    half = "float16" if "bfloat16" not in kinds else "float32" if "float16" in kinds else "bfloat16"
    dtypes = [np.dtype(k.replace("bfloat", "float")) if isinstance(k, str) else k for k in kinds]
    if ufunc is None:
        found = [np.result_type(*(k() if isinstance(k, type) else k for k in dtypes))]
    else:
        found = ufunc.resolve_dtypes((*dtypes, None), signature=(*[None] * ufunc.nin, wanted))
    return tuple(half if dtype == np.float16 else dtype.name for dtype in found)


def _stand_ins(thing: Any) -> Iterator[Any]:
    if type(thing) in (Traced, TracedFloat):
        yield thing
    elif isinstance(thing, (tuple, list, dict)):
        for member in thing.values() if isinstance(thing, dict) else thing:
            yield from _stand_ins(member)


def _concrete(option: Any) -> Any:
    if type(option) is Traced:
        raise refusal("an option has to be known while it traces, but this one is an array", option)
    if type(option) in (list, tuple):
        return type(option)(map(_concrete, option))
    return known(option)
