"""What runs on the host between programs: loops, random numbers, and the operators that we lack."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ..arrays import asnumpy
from ..dtypes import numpy_type
from ..layout import Shape
from .hosted import IN_NUMPY
from .model import Body, Declared, Model, Node

# From a node's inputs and what it captures, and where to note what `explain` lists, to its outputs.
Step = Callable[[Sequence[Any], Any], Sequence[Any]]


def to_host(x: Any) -> Any:
    return [*map(to_host, x)] if isinstance(x, list) else asnumpy(x) if hasattr(x, "dtype") else x


def draw(node: Node, dtype: str, shape: Shape, generators: dict[str, np.random.Generator]) -> NDArray[Any]:
    """Each node has a stream of its own, which its `seed` starts."""
    options, real = node.attributes, "float64" if dtype == "float64" else "float32"
    if not (generator := generators.get(node.outputs[0])):
        seed = int(np.float32(options["seed"]).view(np.uint32)) if "seed" in options else None
        generator = generators.setdefault(node.outputs[0], np.random.default_rng(seed))
    if is_normal := node.op.startswith("RandomNormal"):
        start, scale = options.get("mean", 0), options.get("scale", 1)
    else:
        start, scale = options.get("low", 0), options.get("high", 1) - options.get("low", 0)
    method: Any = generator.standard_normal if is_normal else generator.random
    numbers = method(shape, real)
    return np.asarray(numbers if (start, scale) == (0, 1) else numbers * scale + start, numpy_type(dtype))


def _stacked(parts: Sequence[Any], result: Declared, trial: Callable[[], Any]) -> NDArray[Any]:
    """With no parts, the shape is the declared one, or else that of a trial step."""
    if parts:
        return np.stack([*map(asnumpy, parts)])
    sizes = [n for n in result.shape if isinstance(n, int)]
    if result.has_rank and result.dtype and sizes == result.shape:
        return np.empty((0, *sizes), result.dtype)
    like = asnumpy(trial())
    return np.empty((0, *like.shape), like.dtype)


def _loop(node: Node, run: Step) -> Step:
    body, count = node.attributes["body"], len(node.inputs) - 2

    def loop(inputs: Sequence[Any], explained: Any) -> Sequence[Any]:
        (trips, condition, *state), captured = inputs[: count + 2], inputs[count + 2 :]
        goes, emitted = np.array(True) if condition is None else condition, []

        def step(i: int) -> Sequence[Any]:
            return run([np.array(i, np.int64), goes, *state, *captured], explained)

        for i in itertools.count() if trips is None else range(asnumpy(trips).item()):
            if not asnumpy(goes).item():
                break
            goes, *results = step(i)
            state = results[:count]
            emitted.append(results[count:])
        stacks = [
            _stacked([each[k] for each in emitted], result, lambda k=k: step(0)[1 + count + k])  # type: ignore[misc]
            for k, result in enumerate(body.results[1 + count :])
        ]
        return [*state, *stacks]

    return loop


def _scan(node: Node, run: Step) -> Step:
    body, options, scanned = node.attributes["body"], node.attributes, node.attributes["num_scan_inputs"]
    count = len(body.inputs) - scanned

    def option(name: str, k: int) -> int:
        return int(options[name][k]) if name in options else 0

    def scan(inputs: Sequence[Any], explained: Any) -> Sequence[Any]:
        state, captured, emitted = inputs[:count], inputs[count + scanned :], []
        series = [
            np.moveaxis(asnumpy(x), option("scan_input_axes", k), 0)[
                :: -1 if option("scan_input_directions", k) else 1
            ]
            for k, x in enumerate(inputs[count : count + scanned])
        ]
        if len({len(x) for x in series}) > 1:
            raise ValueError(f"{node} scans inputs of different lengths: {[len(x) for x in series]}")
        for items in zip(*series, strict=True):
            results = run([*state, *items, *captured], explained)
            state = results[:count]
            emitted.append(results[count:])

        def trial() -> Sequence[Any]:
            return run([*state, *(np.zeros(x.shape[1:], x.dtype) for x in series), *captured], explained)

        stacks = []
        for k, result in enumerate(body.results[count:]):
            parts = [each[k] for each in emitted][:: -1 if option("scan_output_directions", k) else 1]
            stack = _stacked(parts, result, lambda k=k: trial()[count + k])  # type: ignore[misc]
            stacks.append(np.moveaxis(stack, 0, option("scan_output_axes", k)))
        return [*state, *stacks]

    return scan


def _amendments(node: Node) -> dict[str, Any]:
    """Attributes without which the reference would go wrong."""
    options = node.attributes
    if node.op == "RoiAlign" and node.opset < 16:  # it knows only the later default
        return {"coordinate_transformation_mode": "output_half_pixel"}
    if node.op == "ai.onnx.ml.SVMClassifier":
        if len(options.get("prob_a", ())) > 1:
            raise ValueError(f"cannot run {node}: dparrays lacks its probabilities for over two classes")
        if labels := options.get("classlabels_strings"):
            return {"classlabels_ints": range(len(labels))}
    return {}


def _with_objects(y: Any) -> Any:
    """Strings are Python's, as in ONNX Runtime."""
    if isinstance(y, list):
        return [*map(_with_objects, y)]
    return y.astype(object) if isinstance(y, np.ndarray) and y.dtype.kind == "U" else y


def _reference(node: Node, model: Model) -> Callable[[Sequence[Any]], Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator  # which takes a while to import

    proto, lock = onnx.NodeProto.FromString(node.proto), threading.Lock()
    proto.attribute.extend(itertools.starmap(onnx.helper.make_attribute, _amendments(node).items()))
    captured = [name for body in node.attributes.values() if type(body) is Body for name in body.captured]
    names, outputs = [*proto.input, *captured], [*filter(None, proto.output)]
    given, wanted = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(each) if name] for each in (names, outputs)
    )
    graph = onnx.helper.make_graph([proto], "node", given, wanted)
    opsets = model.opsets | {proto.domain: node.opset}

    def reference(inputs: Sequence[Any]) -> Sequence[Any]:
        feeds = {name: to_host(x) for name, x in zip(names, inputs, strict=True) if name}
        with lock:
            results = map(_with_objects, ReferenceEvaluator(graph, opsets).run(None, feeds))
        return [next(results) if name else None for name in proto.output]

    return reference


def lone_step(node: Node, model: Model) -> Step:
    ours = IN_NUMPY.get(node.op)
    run = (lambda inputs: [ours(*inputs, **node.attributes)]) if ours else _reference(node, model)

    def step(inputs: Sequence[Any], _explained: Any) -> Sequence[Any]:
        try:
            with np.errstate(all="ignore"):
                return run(inputs)
        except MemoryError:
            raise
        except Exception as error:
            kinds = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs if hasattr(x, "dtype"))
            cause = str(error.__cause__ or error).partition(" in\n")[0]  # without a list of all operators
            raise ValueError(f"cannot run {node} on {kinds or 'its inputs'}: {cause}") from error

    return step


def step_for(node: Node, model: Model, runner: Callable[[Body], Step]) -> Step:
    if node.op == "Scan" and node.opset < 9:
        raise ValueError(f"cannot run {node}: convert the model to opset 9 or later")
    if node.op in ("Loop", "Scan"):
        return (_loop if node.op == "Loop" else _scan)(node, runner(node.attributes["body"]))
    return lone_step(node, model)
