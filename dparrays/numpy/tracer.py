"""One tracing of a function: its graph, and the arrays that the graph reads."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import DESCRIBERS, Frozen, from_list
from ..backends.place import Place
from ..dtypes import FLOAT_TYPES, type_name
from ..graph.builder import Graph, Operand
from ..graph.nodes import Value
from ..graph.passes.scales import normalize
from ..ops import arguments as checks
from ..scalars.activations import parse_activation
from .arrays import Traced
from .mistakes import refusal
from .scalars import Tape, TracedFloat
from .transport import reachable

if TYPE_CHECKING:
    from ..ops.declaration import Declaration


def is_array(thing: object) -> bool:
    return DESCRIBERS[type(thing)] is not None


class Tracer:
    def __init__(self, place: Place, on_host: bool, precision: str | None) -> None:
        self.graph, self.precision, self.finished = Graph(place, on_host), precision, False
        self.arguments: list[Traced] = []  # one for each of the graph's inputs
        self.found: list[Any] = []  # the arrays that it met without being given them, which follow the others
        self.pinned: set[int] = set()  # the floats whose values the graph depends on
        self.tape = Tape()
        self._known: dict[int, Traced] = {}

    def argument(self, array: Any, writable: bool = True) -> Traced:
        frozen = isinstance(array, Frozen)
        spec = DESCRIBERS[type(array)](array)[1] if frozen else reachable(array, self.graph.place)[2]  # type: ignore[misc]
        if spec.dtype not in (*FLOAT_TYPES, "bool") and "int" not in spec.dtype:
            raise refusal(f"it cannot compute with {spec.dtype}")
        value = self.graph.input(spec.dtype, spec.shape, spec.strides, array._name if frozen else None)
        self.arguments.append(Traced(self, value, writable=writable and spec.writable and not frozen))
        return self.arguments[-1]

    def traced(self, thing: Any, name: str = "an operand") -> Traced:
        if isinstance(thing, Traced):
            if thing.tracer is not self or self.finished:
                raise refusal("this array was traced by another call, and has no data")
            return thing
        if isinstance(thing, TracedFloat):
            return Traced(self, self.graph.full((), thing.scalar, self.available(thing.dtype or "float64")))
        if not is_array(thing):
            host = (
                np.asarray(thing)
                if isinstance(thing, (numbers.Number, np.generic))
                else from_list(name, thing, True)
            )
            return self._literal(host)
        if id(thing) not in self._known:
            self.found.append(thing)
            self._known[id(thing)] = self.argument(thing)
        return self._known[id(thing)]

    def target(self, thing: Any) -> Traced:
        """Later reads of any other array would be NumPy's own, and would miss the write."""
        if not isinstance(thing, Traced):
            raise refusal(
                "it writes to an array that it does not trace; pass that as an argument, "
                "or make it with numpy.zeros_like"
            )
        return self.traced(thing)

    def _literal(self, host: Any) -> Traced:
        if host.dtype == object:
            raise refusal("a list of traced values is no array: use numpy.stack")
        host = host.astype(self.available(host.dtype.name))
        self.found.append(Frozen(host, host.dtype.name))
        return self.argument(self.found[-1])

    def operand(self, thing: Any, dtype: str) -> Operand:
        """A number, or an array in this type."""
        if isinstance(thing, TracedFloat):
            return thing.scalar
        if isinstance(thing, (numbers.Real, np.bool_)):
            exact = dtype in ("float32", "float64", "bfloat16", "bool")
            return float(thing) if exact else np.dtype(dtype).type(thing).item()
        return self.graph.cast(self.traced(thing).value, dtype)

    def available(self, dtype: str) -> str:
        return "float32" if dtype == "float64" and not self.graph.place.info.has_float64 else dtype

    def resolve(self, rule: Any, things: Sequence[Any]) -> list[str]:
        """The types that one of NumPy's rules gives these operands. float16 stands in for bfloat16."""
        kinds = [self._kind(thing) for thing in things]
        names = {kind for kind in kinds if isinstance(kind, str)}
        half = "float16" if "bfloat16" not in names else "float32" if "float16" in names else "bfloat16"
        found = rule([np.dtype(k.replace("bfloat", "float")) if isinstance(k, str) else k for k in kinds])
        return [self.available(half if dtype == np.float16 else dtype.name) for dtype in found]

    def common_type(self, things: Sequence[Any]) -> str:
        return self.resolve(
            lambda kinds: [np.result_type(*(k() if isinstance(k, type) else k for k in kinds))], things
        )[0]

    def _kind(self, thing: Any) -> Any:
        """A type's name, or for Python's numbers, which adapt to the arrays, `int` or `float`."""
        if isinstance(thing, TracedFloat):
            return thing.dtype or float
        if isinstance(thing, (bool, np.generic)):
            return type_name(np.asarray(thing).dtype)
        if isinstance(thing, numbers.Real):
            return int if isinstance(thing, int) else float
        return self.traced(thing).layout.dtype

    def __call__(self, declaration: Declaration[..., Any], arguments: dict[str, Any]) -> Any:
        """Records a call of one of dparrays' operations."""
        operands = dict(zip(declaration.operands, declaration.split(arguments), strict=True))
        out = operands.pop("out", None)
        given: dict[str, Any] = {name: self._image(name, x) for name, x in operands.items() if x is not None}
        given |= {name: _concrete(arguments[name]) for name in declaration.options}
        if self.precision and given.get("precision") == "float32":
            given["precision"] = self.precision
        if out is not None and "dtype" in declaration.options and given["dtype"] is None:
            given["dtype"] = self.traced(out, "out").layout.dtype
        values = self._simpler(declaration.name, given, self.graph.results(declaration, given))
        results = {name: Traced(self, value) for name, value in values.items()}
        if out is not None:
            target, result = self.target(out), results.pop("out")
            if target.shape != result.shape:
                raise ValueError(f"out must have shape {result.shape} (the result's), not {target.shape}")
            target[...] = result
        return declaration.collect(results, arguments)

    def _image(self, name: str, thing: Any) -> Value:
        listed = not isinstance(thing, Traced) and not is_array(thing)
        if listed and name == "x":
            raise TypeError(f"x must be an array, not {type(thing).__name__}")
        return (
            self._literal(from_list(name, thing, name in ("lengths", "indices")))
            if listed
            else self.traced(thing)
        ).value

    def _simpler(self, name: str, given: dict[str, Any], results: dict[str, Value]) -> dict[str, Value]:
        """What is only element-wise becomes so, and can then be fused. The call has passed its checks."""
        graph, x = self.graph, given["x"]
        if name == "batch_norm" and "stats.mean" in given and len(results) == 1 and given["layout"] is None:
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


def _concrete(option: Any) -> Any:
    if type(option) in (list, tuple):
        return type(option)(map(_concrete, option))
    if isinstance(option, Traced):
        raise refusal("an option has to be known while it traces, but this one is an array")
    return float(option) if isinstance(option, TracedFloat) else option
