"""As much of a graph as can be translated before some of its results have to be seen.

A value is a graph's `Value`, an array on the host, or `Stored`: one that is there before the program runs.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from ..arrays import serial_numbers, unchanging
from ..dtypes import GRAPH_TYPES, numpy_type, type_name
from ..graph.builder import Graph
from ..graph.nodes import Value
from ..graph.symbols import Size, resolved, sizes_in
from ..layout import Shape, dense_strides
from . import shapes
from .model import Model, Node, find_schema, identity
from .shapes import Symbolic
from .steps import lone_step
from .table import Handler, Unsupported, find_handler, graph_type

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_UNFOLDED = (*_RANDOM, "Bernoulli", "Multinomial", "Dropout", "Loop", "Scan")  # even on constants
_UNEXPANDED = ("SequenceMap", "Bernoulli")  # the body of the second has its comparison the wrong way round
_REASONS = {"NonZero": "its size depends on the data"}


class Stored(NamedTuple):
    name: str  # among the arrays of a run
    dtype: str  # empty for a sequence or a missing optional
    shape: Shape
    strides: Shape


class Noise(NamedTuple):
    """Random numbers, which are drawn before each run."""

    node: int  # in the translation's `noisy`
    dtype: str
    shape: Shape


class Weights:
    """Names the contents of a model's constants, so that all its programs share their packed forms."""

    def __init__(self, model: Model) -> None:
        self.model, self._names = model, {id(x): "" for x in model.constants.values()}

    def name(self, array: NDArray[Any]) -> tuple[str, NDArray[Any]]:
        """With the same contents, dense and aligned."""
        name = self._names.get(id(array))
        if name == "":
            name = self._names[id(array)] = f"onnx {next(serial_numbers)}"
        elif name is None:
            name = f"onnx {array.dtype} {array.shape} {hashlib.blake2b(array.tobytes()).hexdigest()}"
        return name, unchanging.setdefault(name, aligned(array))


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.flags.c_contiguous and not array.ctypes.data & 15 else array.copy()


class _Later(Exception):
    """A node needs to see a value that the program has yet to make."""


class Translation:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        precision: str,
        values: dict[str, Any],
        read: Callable[[Stored, bool], Any],
    ) -> None:
        """`read` gives the contents of a stored array: pinned if asked, and otherwise symbolic."""
        self.graph, self.weights, self.precision = graph, weights, precision
        self.values, self._read = values, read
        self.sources: list[Stored | Noise | tuple[str, NDArray[Any]]] = []  # of the graph's inputs
        self.steps: list[tuple[Node, str]] = []  # that run on the host after the program, and why
        self.later: list[Node] = []
        self.noisy: list[Node] = []
        self.seen: set[str] = set()  # what later nodes need the contents of
        self.free: list[Node] = []  # views, and what follows from constants and sizes alone
        self._dataless: set[str] = set()
        self._made: dict[object, Value] = {}
        self._hosts: dict[Value, Any] = {}
        self._searched: dict[int, str] = {}

    def translate(self, nodes: Sequence[Node]) -> None:
        self._pending, values, constants = deque(nodes), self.values, self.weights.model.constants
        while self._pending:
            self.node = node = self._pending.popleft()
            if not all(name in values or name in constants for name in node.reads):
                self.later.append(node)
                continue
            inputs = [self[name] if name else None for name in node.inputs]
            try:
                results = self._results(node, inputs)
            except _Later:
                self.later.append(node)
                continue
            except (IndexError, ValueError) as error:
                raise ValueError(_complaint(node, inputs, error)) from None
            except RuntimeError as error:
                raise RuntimeError(f"cannot run {node}: {error}") from error
            values.update(zip(node.outputs, results, strict=False))
            if (made := [y for y in results if type(y) is Value]) and node.op not in _RANDOM:
                sources = [self._made.get(_key(x), x) for x in inputs]
                if all(map(self._is_dataless, node.reads)):
                    self._dataless.update(node.outputs)
                    self.free.append(node)
                elif {y.viewed for y in made} <= {x.viewed for x in sources if type(x) is Value}:
                    self.free.append(node)

    def __getitem__(self, name: str) -> Any:
        return self.values[name] if name in self.values else self.weights.model.constants[name]

    def _is_dataless(self, name: str) -> bool:
        return name in self._dataless or type(self[name]) not in (Value, Stored)

    def is_used(self, index: int) -> bool:
        """Whether the present node has this output."""
        return index < len(self.node.outputs) and bool(self.node.outputs[index])

    def known(self, x: Value | None) -> NDArray[Any] | None:
        """Its contents, if it is an initializer or was worked out from some on the host."""
        host = x and self._hosts.get(x)
        return host if isinstance(host, np.ndarray) else None

    def number(self, x: Value | None) -> Any:
        """Its one element, which may be symbolic, if that is known on the host. Otherwise None."""
        host: Any = x and self._hosts.get(x)
        if host is None or math.prod(host.shape) != 1:
            return None
        return host.numbers[0] if type(host) is Symbolic else host.item()

    def constant(self, array: NDArray[Any]) -> Value:
        return self.value(np.asarray(array))

    def value(self, x: Any) -> Value:
        if type(x) is Value:
            return x
        key, graph = _key(x), self.graph
        if key in self._made:
            return self._made[key]
        if (dtype := _type_of(x)) not in GRAPH_TYPES:
            raise Unsupported(f"dparrays lacks the type {dtype}" if dtype else "it takes more than tensors")
        if type(x) is Stored:
            self.sources.append(x)
            return self._made.setdefault(key, graph.input(dtype, x.shape, x.strides))
        if type(x) is Symbolic:
            parts = [graph.full([1], n, dtype) for n in x.numbers]
            value = graph.reshape(graph.concatenate(parts, 0), x.shape)
        elif x.size == 1:
            value = graph.full(x.shape, x.item(), dtype)
        else:
            self.sources.append(named := self.weights.name(x))
            value = graph.input(dtype, x.shape, dense_strides(x.shape), named[0])
        self._made[key], self._hosts[value] = value, x
        return value

    def _contents(self, name: str, is_fixed: bool) -> Any:
        x = self[name]
        x = self._hosts.get(x, x) if type(x) is Value else x
        if type(x) is Value:
            self.seen.add(name)
            raise _Later
        if type(x) is Stored:
            x = self._read(x, is_fixed)
        if type(x) is not Symbolic:
            return x if is_fixed else x.tolist()
        if not is_fixed:
            return shapes.as_objects(x).tolist()
        numbers = [n.symbols.guard(_same, n) if type(n) is Size else n for n in x.numbers]
        return shapes.on_host(numbers, x.shape, x.dtype)

    def _results(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        """None of them, if other nodes or a step on the host take its place."""
        if node.op == "Identity":
            return inputs
        if node.op in ("Shape", "Size") and _type_of(inputs[0]):
            shape = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
            if node.op == "Size":
                return [shapes.on_host([math.prod(shape)], (), np.int64)]
            return [shapes.on_host(shape, (len(shape),), np.int64)]
        if node.op == "NonZero":  # exporters repeat it for each use of a mask
            first = self._searched.setdefault(id(inputs[0]), node.outputs[0])
            if first != node.outputs[0]:
                return self._inline([identity(first, node.outputs[0])])
        if node.op == "If":
            is_true = self._contents(node.inputs[0], True).item()
            branch = node.attributes["then_branch" if is_true else "else_branch"]
            return self._inline([*branch.nodes, *map(identity, branch.outputs, node.outputs)])
        _check_types(node, inputs)
        if (host := shapes.evaluate(node, inputs)) is not None:
            return [host]
        try:
            if node.op in _RANDOM:
                return [self._noise(node, *inputs)]
            if not (found := find_handler(node.op, node.opset)):
                raise Unsupported(_REASONS.get(node.op, "dparrays lacks it"))
            return self._by_handler(found, node, inputs)
        except (Unsupported, NotImplementedError, TypeError) as error:
            reason = str(error)
        if body := _function_body(self.weights.model, node, inputs):
            return self._inline(body)
        if node.op not in _UNFOLDED and all(type(self[name]) is np.ndarray for name in node.reads):
            given = [*inputs, *map(self.__getitem__, node.captured)]
            results = lone_step(node, self.weights.model)(given, None)
            if all(hasattr(y, "dtype") for y in itertools.compress(results, node.outputs)):
                return [*map(np.asarray, results)]
        self.steps.append((node, reason))
        return ()

    def _inline(self, nodes: Sequence[Node]) -> Sequence[Any]:
        self._pending.extendleft(reversed(nodes))
        return ()

    def _by_handler(self, found: Handler, node: Node, inputs: list[Any]) -> Sequence[Any]:
        seen, arguments = found.host | found.fixed, list(inputs)
        self.seen.update(name for i, name in enumerate(node.inputs) if i in seen and type(inputs[i]) is Value)
        for i, x in enumerate(inputs):
            if x is not None:
                arguments[i] = (
                    self._contents(node.inputs[i], i in found.fixed) if i in seen else self.value(x)
                )
        while arguments and arguments[-1] is None:
            arguments.pop()
        result = found.function(self, *arguments, **node.attributes)
        results = [*result] if isinstance(result, (list, tuple)) else [result]
        if any(name and (i >= len(results) or results[i] is None) for i, name in enumerate(node.outputs)):
            raise Unsupported("dparrays lacks one of its outputs")
        return results

    def _noise(self, node: Node, like: Any = None) -> Value:
        code = node.attributes.get("dtype")
        shape = tuple(node.attributes["shape"] if like is None else like.shape)
        dtype = graph_type(code) if code else "float32" if like is None else _type_of(like)
        self.sources.append(Noise(len(self.noisy), dtype, shape))
        self.noisy.append(node)
        return self.graph.input(dtype, shape, dense_strides(shape))


@functools.cache
def _type_variables(op: str, opset: int) -> list[str]:
    """Of its inputs, the last of which stands for all further ones. Empty where any type will do."""
    schema = find_schema(op, opset)
    return [x.type_str if x.is_homogeneous else "" for x in schema.inputs] if schema else []


def _check_types(node: Node, inputs: list[Any]) -> None:
    """A handler would convert to the first type, and lose digits."""
    variables, bound = _type_variables(node.op, node.opset), dict[str, str]()
    for variable, x in zip(variables + variables[-1:] * len(inputs), inputs, strict=False):
        if variable and (dtype := _type_of(x)) in GRAPH_TYPES and bound.setdefault(variable, dtype) != dtype:
            raise ValueError(f"it mixes {bound[variable]} and {dtype}, where the standard wants one type")


def _function_body(model: Model, node: Node, inputs: list[Any]) -> list[Node] | None:
    """That which the standard defines the operator by, if kernels could run it."""
    schema, types = find_schema(node.op, node.opset), {_type_of(x) for x in inputs if x is not None}
    if not schema or not types.issubset(GRAPH_TYPES) or node.op in _UNEXPANDED:
        return None
    if plain := [v for v in schema.function_opset_versions if v <= node.opset]:
        text = schema.get_function_with_opset_version(max(plain))
    elif typed := [v for v in schema.context_dependent_function_opset_versions if v <= node.opset]:
        described = [_type_proto(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(max(typed), node.proto, described)
    else:
        return None
    function, call = onnx.FunctionProto.FromString(text), onnx.NodeProto.FromString(node.proto)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return model.expanded(function, call, node.inputs, node.outputs, model.opsets) if function.node else None


def _key(x: Any) -> object:
    return x.name if type(x) is Stored else id(x)


def _same(number: Any) -> Any:
    return number


def _complaint(node: Node, inputs: Sequence[Any], error: Exception) -> str:
    """With the present value of each symbolic size."""
    arrays = [x for x in inputs if _type_of(x)]
    given = ", ".join(f"{_type_of(x)}{list(x.shape)}" for x in arrays)
    text = f"cannot run {node} on {given or 'its inputs'}: {error}"
    tape = next((size.symbols.examples for x in arrays for size in sizes_in(x.shape)), None)
    return re.sub(r"(?<=[(\[ ])size(\d+)\b", lambda found: str(tape[int(found[1])]), text) if tape else text


def _type_of(x: Any) -> str:
    dtype = getattr(x, "dtype", "")
    return dtype if isinstance(dtype, str) else type_name(dtype)


def _type_proto(x: Any) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(numpy_type(_type_of(x)))
    return onnx.helper.make_tensor_type_proto(code, [None if type(n) is Size else n for n in x.shape])


def at_sizes(values: Mapping[str, Any], numbers: Sequence[Any]) -> dict[str, Any]:
    """With the symbols replaced by these."""
    return {name: resolved(x, numbers) if isinstance(x, tuple) else x for name, x in values.items()}
