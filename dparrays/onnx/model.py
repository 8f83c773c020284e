"""Reads and checks a model. Every value gets a name of its own, and nothing keeps the parsed file alive."""

from __future__ import annotations

import functools
import graphlib
import itertools
import math
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import AttributeProto, helper, numpy_helper

from .table import find_handler

MOST_NODES, DEEPEST = 2_000_000, 64  # once a model's own functions are expanded
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_CONSTANT_TYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}

Scope = ChainMap[str, str]  # from the file's names to ours


class Node(NamedTuple):
    op: str  # after its domain and a dot, unless that is ONNX's own
    opset: int
    name: str
    inputs: Sequence[str]  # an empty name is left out
    outputs: Sequence[str]
    attributes: dict[str, Any]
    reads: Sequence[str]  # its inputs, and what its subgraphs capture
    proto: bytes

    @property
    def captured(self) -> Sequence[str]:
        return self.reads[sum(map(bool, self.inputs)) :]

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}" if self.name else f"a {self.op} node"


class Body(NamedTuple):
    """A graph, or a subgraph."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    captured: dict[str, str]  # by the file's names
    results: list[Declared]


class Declared(NamedTuple):
    """An input or output, as ONNX Runtime's `NodeArg` describes it."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: np.dtype[Any] | None  # of a tensor
    has_rank: bool


def _type_text(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({onnx.TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})"
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "map_type":
            key = onnx.TensorProto.DataType.Name(kind.map_type.key_type).lower()
            return f"map({key},{_type_text(kind.map_type.value_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case other:
            return str(other).removesuffix("_type")


def declared(info: onnx.ValueInfoProto) -> Declared:
    tensor = info.type.tensor_type
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    return Declared(info.name, _type_text(info.type), shape, dtype, tensor.HasField("shape"))


def identity(source: str, target: str) -> Node:
    return Node("Identity", 1, "", [source], [target], {}, [source], b"")


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def _in_order(nodes: list[Node]) -> list[Node]:
    makers = {name: at for at, node in enumerate(nodes) for name in node.outputs}
    if all(makers.get(name, -1) < at for at, node in enumerate(nodes) for name in node.reads):
        return nodes
    sources = {at: [makers[name] for name in node.reads if name in makers] for at, node in enumerate(nodes)}
    try:
        return [nodes[at] for at in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        raise ValueError(f"the graph has a cycle, through {nodes[error.args[1][0]]}") from None


@functools.cache
def find_schema(op: str, opset: int) -> Any:
    domain, _, name = op.rpartition(".")
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


@functools.cache
def _required(schema: Any) -> set[str]:
    return {name for name, attribute in schema.attributes.items() if attribute.required}


def _check(node: Node, schema: Any) -> None:
    if not (schema.min_input <= len(node.inputs) <= schema.max_input and node.outputs):
        raise ValueError(f"{node} cannot have {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    if missing := _required(schema) - node.attributes.keys():
        raise ValueError(f"{node} lacks the attributes {sorted(missing)}")
    if not schema.domain and node.opset < 7 and find_schema(node.op, 7).since_version == 7:
        raise ValueError(f"{node} had another meaning in opset {node.opset}: convert the model to opset 7")


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


def _parse(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    try:
        if isinstance(source, (bytes, bytearray, memoryview)):
            return onnx.load_model_from_string(bytes(source)), None
        if isinstance(source, (str, os.PathLike)):
            return onnx.load(source, "protobuf", False), Path(source).absolute()
    except DecodeError as error:
        raise ValueError(f"this is no ONNX model, or a truncated or too deeply nested one: {error}") from None
    raise TypeError(f"the model must be a path or bytes, not {type(source).__name__}")


class Model:
    def __init__(self, source: Any) -> None:
        proto, self._path = _parse(source)
        try:
            self._read(proto)
        except (KeyError, TypeError) as error:  # a type's number is unknown, or a name is no UTF-8
            raise ValueError(f"the model has a damaged name or type: {error!r}") from error

    def _read(self, proto: onnx.ModelProto) -> None:
        graph, self.opsets = proto.graph, _opsets(proto.opset_import)
        if not graph.output or not self.opsets:
            raise ValueError("this is no ONNX model, or a truncated one: it has no outputs or names no opset")
        if self.opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
            raise ValueError(f"the model has opset {self.opsets['']}, but the onnx package ends at {newest}")
        self.constants: dict[str, NDArray[Any]] = {}
        self._serials, self._unknown = itertools.count(), set[str]()
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._sizes: dict[object, int] = {}
        if self._functions and self._count(graph.node, 0) > MOST_NODES:
            raise ValueError(f"the model's functions expand to more than {MOST_NODES:,} nodes")
        self.body = self._body(graph, ChainMap(), self.opsets, {})
        if self._unknown:
            raise ValueError(f"the model has unknown operators: {', '.join(sorted(self._unknown))}")
        self._functions = {}
        self.inputs, self.outputs = [*map(declared, graph.input)], self.body.results
        self.meta = {
            **{key: getattr(proto, key) for key in ("producer_name", "domain")},
            "graph_name": graph.name,
            "description": proto.doc_string,
            "graph_description": graph.doc_string,
            "version": proto.model_version,
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        }

    def _count(self, nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        """Of the nodes that these expand to."""
        if depth > DEEPEST:
            raise ValueError("the model's functions are recursive, or too deeply nested")
        total = 0
        for node in nodes:
            if (
                key := (node.domain, node.op_type, node.overload)
            ) in self._functions and key not in self._sizes:
                self._sizes[key] = self._count(self._functions[key].node, depth + 1)
            total += 1 + self._sizes.get(key, 0)
            total += sum(self._count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
        return total

    def _tensor(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> NDArray[Any]:
        name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
        dims = list(tensor.dims)
        if min(dims, default=0) < 0 or math.prod(dims) > _MEMORY:
            raise ValueError(f"tensor {name!r} has the shape {dims}, which no memory of this machine holds")
        try:
            if isinstance(tensor, onnx.SparseTensorProto):
                values, at = self._tensor(tensor.values), self._tensor(tensor.indices)
                array = np.zeros(dims, values.dtype)
                array[tuple(at.T) if at.ndim > 1 else np.unravel_index(at, dims)] = values
                return array
            is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
            return numpy_helper.to_array(tensor, self._locate(tensor) if is_external else "")
        except (onnx.checker.ValidationError, LookupError, OSError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read tensor {name!r} of shape {dims}: {error}") from None

    def _locate(self, tensor: onnx.TensorProto) -> str:
        """The folder of its data. A model hub's cache links both that and the model to one other folder."""
        if not self._path:
            raise ValueError("its data is external, so the model has to be given by its path")
        entry = {entry.key: entry for entry in tensor.external_data}["location"]
        folders = self._path.parent.resolve(), self._path.resolve().parent
        files = [(folder / entry.value).resolve() for folder in folders]
        file = next(filter(Path.exists, files), files[0])
        if not any(map(file.is_relative_to, folders)):
            raise ValueError(f"its data, {entry.value!r}, lies outside the model's folder")
        if not file.exists():
            raise ValueError(f"its data, {entry.value!r}, is missing from the model's folder")
        entry.value = file.name
        return str(file.parent)

    def _define(self, names: Iterable[str], scope: Scope, is_top: bool = False) -> None:
        suffix = "" if is_top else f" #{next(self._serials)}"
        for name in filter(None, names):
            if name in scope.maps[0]:
                raise ValueError(f"the graph defines {name!r} twice")
            scope[name] = name + suffix

    def _body(self, graph: onnx.GraphProto, outer: Scope, opsets: dict[str, int], given: Any) -> Body:
        scope, inputs = outer.new_child(), [info.name for info in graph.input]
        tensors: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        tensors |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        made = (name for node in graph.node for name in node.output)
        self._define([*dict.fromkeys([*inputs, *tensors]), *made], scope, is_top=len(outer.maps) == 1)
        self.constants |= {scope[name]: self._tensor(tensor) for name, tensor in tensors.items()}
        if not all(outputs := _look_up([info.name for info in graph.output], scope)):
            raise ValueError("the graph has an output with no name")
        nodes = needed(_in_order(self._nodes(graph.node, scope, opsets, given)), outputs)
        used = {*outputs, *(name for node in nodes for name in node.reads)}
        captured = {
            name: outer[name] for name in (_names_read(graph) if outer else ()) if outer.get(name) in used
        }
        return Body(_look_up(inputs, scope), outputs, nodes, captured, [*map(declared, graph.output)])

    def _nodes(
        self, protos: Iterable[onnx.NodeProto], scope: Scope, opsets: dict[str, int], given: Mapping[str, Any]
    ) -> list[Node]:
        """`given` has the attributes of the function that they are in."""
        nodes: list[Node] = []
        names = scope if len(scope.maps) > 2 else scope.maps[0]  # which is quicker, at the top
        for proto in protos:
            if given or any(a.ref_attr_name for a in proto.attribute):
                proto = _bound(proto, given)
            domain = "" if proto.domain == "ai.onnx" else proto.domain
            op, opset = f"{domain}.{proto.op_type}" if domain else proto.op_type, opsets.get(domain, 0)
            inputs, outputs = _look_up(proto.input, names), _look_up(proto.output, names)
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                nodes += self.expanded(function, proto, inputs, outputs, opsets)
                continue
            attributes = {a.name: self._attribute(a, scope, opsets, given) for a in proto.attribute}
            if op == "Constant" and len(attributes) == len(outputs) == 1:
                ((kind, value),) = attributes.items()
                self.constants[outputs[0]] = np.asarray(value, _CONSTANT_TYPES.get(kind.removesuffix("s")))
                continue
            captured = [n for a in attributes.values() if type(a) is Body for n in a.captured.values()]
            reads = [*filter(None, inputs), *captured]
            node = Node(op, opset, proto.name, inputs, outputs, attributes, reads, proto.SerializeToString())
            if schema := find_schema(op, opset):
                _check(node, schema)
            elif not find_handler(op, opset):
                self._unknown.add(f"{op} (opset {opset})")
            nodes.append(node)
        return nodes

    def _attribute(self, proto: AttributeProto, scope: Scope, opsets: dict[str, int], given: Any) -> Any:
        match proto.type:
            case AttributeProto.TENSOR:
                return self._tensor(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensor(proto.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._body(proto.g, scope, opsets, given)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in proto.strings]
        return helper.get_attribute_value(proto)

    def expanded(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: Sequence[str],
        outputs: Sequence[str],
        opsets: dict[str, int],
    ) -> list[Node]:
        """The nodes of a function's body, between these inputs and outputs."""
        scope = ChainMap(
            dict(zip(function.input, itertools.chain(inputs, itertools.repeat("")), strict=False)), {}, {}
        )
        self._define((name for node in function.node for name in node.output), scope)
        given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
        nodes = self._nodes(function.node, scope, opsets | _opsets(function.opset_import), given)
        pairs = [pair for pair in zip(function.output, outputs, strict=False) if pair[1]]
        return [*nodes, *(identity(_look_up([source], scope)[0], target) for source, target in pairs)]


def _look_up(names: Iterable[str], scope: Mapping[str, str]) -> list[str]:
    try:
        return [name and scope[name] for name in names]
    except KeyError as error:
        raise ValueError(f"the graph reads {error}, which nothing defines") from None


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (info.name for info in graph.output)
    for node in graph.node:
        yield from node.input
        yield from (name for a in node.attribute if a.HasField("g") for name in _names_read(a.g))


def _bound(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """With the caller's attributes in place of references to them."""
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound
