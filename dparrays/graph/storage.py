"""Where each value of a graph lies: in a buffer of its own, in a concatenation, or on top of an operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..layout import Tensor, memory_order
from .builder import Graph
from .nodes import Value
from .passes.concatenation import place_parts
from .views import same_layout


def is_whole(tensor: Tensor, size: int) -> bool:
    """Whether it covers a buffer of this many bytes, once."""
    return (
        not tensor.offset and tensor.size * tensor.itemsize == size and tensor.is_dense(memory_order(tensor))
    )


class Storage:
    def __init__(self, graph: Graph, sizes: dict[str, int]) -> None:
        self.sizes, self.homes = sizes, place_parts(graph)
        self.tensors: dict[Value, Tensor] = {}
        self.now = 0  # the position of the node that is being lowered
        self.last_use: dict[Value, float] = {
            x: at for at, node in enumerate(graph.nodes) for x in node.inputs
        }
        self.last_use |= dict.fromkeys(graph.outputs, math.inf)
        self.busy_until: dict[str, float] = {}
        self.constants: set[str] = set()
        returned = {x for i, x in enumerate(graph.outputs) if i not in graph.overwritten}
        self.targets = {
            graph.outputs[i]: x for i, x in graph.overwritten.items() if graph.outputs[i] not in returned
        }

    def __getitem__(self, value: Value) -> Tensor:
        return self.tensors[value]

    def assign(self, value: Value, tensor: Tensor) -> Tensor:
        self.tensors[value] = tensor
        self.busy_until[tensor.buffer] = max(
            self.busy_until.get(tensor.buffer, 0), self.last_use.get(value, self.now)
        )
        if value.constant:
            self.constants.add(tensor.buffer)
        return tensor

    def buffer(self, size: int) -> str:
        name = f"buffer {len(self.sizes)}"
        self.sizes[name] = size
        return name

    def fresh(self, layout: Tensor) -> Tensor:
        return replace(layout, buffer=self.buffer(layout.size * layout.itemsize), offset=0, aligned=True)

    def place(self, value: Value, reusable: Sequence[Tensor] = (), read: Sequence[Tensor] = ()) -> Tensor:
        """For a result that may lie anywhere, even on a `reusable` one of the tensors that are `read`."""
        if value in self.tensors:  # a concatenation with a part in it already
            return self[value]
        if value in self.homes:
            whole, region = self.homes[value]
            return self.assign(value, region.of(self.place(whole)))
        return self.assign(value, self._vacated(value, reusable, read) or self.fresh(value.layout))

    def _vacated(self, value: Value, reusable: Sequence[Tensor], read: Sequence[Tensor]) -> Tensor | None:
        def is_free(x: Tensor) -> bool:
            readers = (other for other in read if other.buffer == x.buffer)
            alike = all(
                (o.shape, o.offset) == (x.shape, x.offset) and same_layout(o, x.strides) for o in readers
            )
            taken = any(self.tensors[y].buffer == x.buffer for y in siblings if y in self.tensors)
            return (
                alike
                and not taken
                and self.busy_until[x.buffer] <= self.now
                and x.buffer not in self.constants
            )

        siblings = value.node.outputs if value.node else ()
        if value.constant or not reusable:
            return None
        if value in self.targets and is_free(target := self[self.targets[value]]):
            return target
        for x in reusable:
            fits = (x.dtype, x.shape) == (value.dtype, value.shape) and same_layout(x, value.strides)
            if fits and is_whole(x, self.sizes.get(x.buffer, -1)) and is_free(x):
                return x
        return None
