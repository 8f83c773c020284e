"""`weights="int8"`: a model's matrices are rounded as it is loaded, so that their floats can go.

Each becomes two constants and a node that widens them, which products bypass. `Graph.weights` rounds the
weights that a model works out for itself.
"""

from __future__ import annotations

from collections import defaultdict

from ..arrays import Int8Frozen, freeze, host_bits
from ..dtypes import FLOAT_TYPES, type_name
from ..graph.int8 import FEWEST_INPUTS, widened
from ..graph.nodes import Value
from .model import Model, Node
from .table import handler
from .translation import Translation

_WIDEN = "dparrays.Widen"


@handler(_WIDEN)
def _widen(t: Translation, values: Value, scales: Value, dtype: str, axis: int) -> Value:
    return t.graph.permute(widened(t.graph, values, scales, dtype), [1 - axis, axis])


def round_weights(model: Model) -> None:
    readers = defaultdict[str, list[Node]](list)
    for node in model.body.nodes:
        for name in node.reads:
            readers[name].append(node)

    def input_axes(name: str) -> set[int | None]:
        """Along which its readers need a matrix's blocks. None stands for one that needs its floats."""
        axes: set[int | None] = {None} if name in model.body.outputs else set()
        for node in readers[name]:
            if node.op in ("MatMul", "Gemm") and [i for i, x in enumerate(node.inputs) if x == name] == [1]:
                axes.add(1 if node.attributes.get("transB") else 0)
            elif node.op == "Transpose" and node.attributes.get("perm", [1, 0]) == [1, 0]:
                axes |= {axis if axis is None else 1 - axis for axis in input_axes(node.outputs[0])}
            elif node.op != "Gather" or node.attributes.get("axis", 0) or node.inputs[0] != name:
                axes.add(None)
        return axes

    for name in model.constants.keys() - {x.name for x in model.inputs}:
        array = model.constants[name]
        if array.ndim != 2 or (dtype := type_name(array.dtype)) not in FLOAT_TYPES:
            continue
        axis = axes.pop() if len(axes := input_axes(name)) == 1 else None
        is_table = any(node.op == "Gather" for node in readers[name])  # whose rows have to be the blocks'
        if axis is None or array.shape[axis] < FEWEST_INPUTS or (is_table and not axis):
            continue
        if isinstance(frozen := freeze(array if axis else array.T, "int8"), Int8Frozen):
            parts = [f"{name} #{part}" for part in ("values", "scales")]
            model.constants.update(zip(parts, map(host_bits, frozen.parts), strict=True))
            del model.constants[name]
            options = {"dtype": dtype, "axis": axis}
            model.body.nodes.insert(0, Node(_WIDEN, 1, name, parts, [name], options, parts, b""))
