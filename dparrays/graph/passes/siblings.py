"""Joins products of one input with constant weights: q, k and v side by side, and a gate's two in pairs.

The joined weight is a constant, and a kernel that packs it keeps only the packed form. Thin products read
weights where they lie, so for them it would be a copy: they join only small ones, for which a launch counts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ...kernels.linear.forms import FEW
from ...ops.linear import GATED_LINEAR, INT8_GATED_LINEAR
from ...problems import has_blocks_of_inputs
from ...scalars.formulas import Steps, operations
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Value, View
from ..symbols import example
from ..views import Reshape, Slice
from .common import PRODUCTS, changed, is_call, is_plain
from .epilogues import MOST_STEPS, add_ending

_LARGEST_COPY = 2 << 20  # bytes of a weight, which a GPU reads in less time than a launch takes


def _source(x: Value, look: type) -> Value | None:
    """What it is such a view of."""
    return x.node.inputs[0] if isinstance(x.node, View) and isinstance(x.node.look, look) else None


def _is_by_outputs(product: Operation) -> bool:
    """Whether its matrices all have a row for each output, as a transposed int8 weight's scales do not."""
    weight, scales = product.operands["weight"], product.operands.get("scales")
    return not scales or has_blocks_of_inputs(weight.layout, scales.layout)


def _matrices(products: Sequence[Operation]) -> dict[str, list[Value]]:
    """Their weights, and the scales of int8 ones."""
    return {
        n: [each.operands[n] for each in products] for n in ("weight", "scales") if n in products[0].names
    }


def split_gates(graph: Graph) -> None:
    """A formula of the two halves of one product gets a product for each, and can then be an epilogue."""

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Elementwise) or len(node.inputs) != 2 or node.is_constant:
            return None
        whole, other = (_source(x, Slice) for x in node.inputs)
        if not whole or whole is not other or whole.uses > 2 or any(x.uses > 1 for x in node.inputs):
            return None
        y = _source(whole, Reshape) or whole
        product = is_call(y.node, "linear")
        if not product or not is_plain(product) or y.uses > (2 if y is whole else 1):
            return None
        outputs, operands = whole.shape[-1], product.operands
        if type(outputs) is not int or outputs != y.shape[-1] or not _is_by_outputs(product):
            return None
        halves = range(outputs // 2), range(outputs // 2, outputs)
        looks = [x.node.look for x in node.inputs if isinstance(x.node, View)]
        parts = [part for look in looks for part in halves if look == Slice.along(whole.shape, -1, part)]
        if len({*parts}) < 2:
            return None
        x = graph.reshape(operands.pop("x"), (*node.shape[:-1], operands["weight"].shape[1]))
        cuts = ({name: graph.cut(value, 0, part) for name, value in operands.items()} for part in parts)
        return graph.add(
            replace(node, inputs=[changed(graph, product, None, cut | {"x": x})[0] for cut in cuts])
        )

    graph.rewrite(rule)


def _has_few_rows(x: Value) -> bool:
    return bool(example(math.prod(x.shape[:-1])) <= FEW)


def _family(graph: Graph, node: Node | None) -> object:
    """Equal for products that can be joined. It is the node itself if it cannot."""
    product = is_call(node, "linear")
    if not product or product.outputs[0].constant or not _is_by_outputs(product):
        return node
    x, weight, bias = map(product.operands.get, ("x", "weight", "bias"))
    assert x
    assert weight
    if not weight.is_fixed or not weight.size or (bias and not bias.is_fixed):
        return node
    size = weight.layout.itemsize
    is_thin = _has_few_rows(x) and (graph.device.kind == "gpu" or size == 2)
    if weight.dtype == "int8":  # it is never packed, so only what the graph has rounded is joined for free
        if not weight.viewed.node and (graph.device.kind == "cpu" or weight.size > _LARGEST_COPY):
            return node
    elif is_thin and weight.size * size > _LARGEST_COPY:
        return node
    return x, weight.dtype, product.options.get("weight_type"), product.options["precision"]


def _biases(graph: Graph, products: Sequence[Operation]) -> list[Value]:
    """Of one type, unless none has any."""
    given = [product.operands.get("bias") for product in products]
    dtypes, sizes = {bias.dtype for bias in given if bias}, (p.operands["weight"].shape[:1] for p in products)
    dtype = min(dtypes) if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
    biases = (
        graph.cast(bias, dtype) if bias else graph.full(n, 0.0, dtype)
        for bias, n in zip(given, sizes, strict=True)
    )
    return [*biases] if dtypes else []


def _paired(graph: Graph, node: Node) -> Sequence[Value] | None:
    """On a CPU, the residual of two products stays in the cache, and a launch costs next to nothing."""
    info, product = graph.device, is_call(node, "linear")
    residual = product.operands.get("residual") if product else None
    other = is_call(residual.node, "linear") if residual and residual.uses == 1 else None
    if (
        not product
        or not other
        or "residual" in other.names
        or _family(graph, product) != _family(graph, other)
    ):
        return None
    x, is_int8 = product.operands["x"], "scales" in product.names  # which has one form for any rows
    if info.kind != "gpu" or not (info.hopper or is_int8 or _has_few_rows(x)):
        return None
    steps, outputs = Steps(), product.operands["weight"].shape[0]
    value, second = steps.input(0), steps.input(1)
    epilogue = steps.finish(add_ending(product, steps, value, add_ending(other, steps, second, -1)))
    if len(operations(epilogue)) > MOST_STEPS:
        return None
    arguments = {
        name: graph.reshape(graph.concatenate(pair, 1), (2 * outputs, pair[0].shape[1]))
        for name, pair in _matrices((product, other)).items()
    }
    if biases := [graph.reshape(bias, (outputs, 1)) for bias in _biases(graph, (product, other))]:
        arguments["bias"] = graph.reshape(graph.concatenate(biases, 1), (2 * outputs,))
    bare = replace(
        product, inputs=[x], names=["x"], declaration=INT8_GATED_LINEAR if is_int8 else GATED_LINEAR
    )
    return changed(graph, bare, "its gate", arguments, epilogue=epilogue)


def join_siblings(graph: Graph) -> None:
    """Only those with no other product between them, so that no result is kept for much longer."""
    graph.rewrite(lambda node: _paired(graph, node))
    returned = {y.viewed for y in graph.outputs}  # which would have to be copied out
    products = [product for node in graph.nodes if (product := is_call(node, *PRODUCTS, "gated_linear"))]
    runs = (
        [each for each in run if is_plain(each) and each.outputs[0] not in returned]
        for _, run in itertools.groupby(products, lambda product: _family(graph, product))
    )
    siblings: dict[Node, list[Operation]] = {run[0]: run for run in runs if len(run) > 1}
    if not siblings:
        return
    graph.nodes.sort(key=lambda node: not (node.outputs and node.outputs[0].constant))  # the weights first
    parts: dict[Node, Value] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        if run := siblings.get(node):
            weights, biases = [each.operands["weight"] for each in run], _biases(graph, run)
            joined = {name: graph.concatenate(each, 0) for name, each in _matrices(run).items()} | (
                {"bias": graph.concatenate(biases, 0)} if biases else {}
            )
            (y,) = changed(graph, run[0], f"{len(run)} products", joined)
            ends = itertools.pairwise(
                itertools.accumulate((weight.shape[0] for weight in weights), initial=0)
            )
            parts.update(zip(run, (graph.cut(y, -1, range(*pair)) for pair in ends), strict=True))
        return [parts[node]] if node in parts else None

    graph.rewrite(rule)
