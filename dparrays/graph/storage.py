"""The one account of who owns each buffer, and so of where each value of a graph lies.

A buffer is an input's, a foreign call's, a constant's, or the program's own. A value gets a new one, or lies
in its concatenation, or takes over one that may be written to once its other tenants are dead.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..layout import Tensor, memory_order
from .builder import Graph
from .nodes import Assembly, Node, Value, View
from .passes.concatenation import place_parts
from .symbols import example
from .views import Permute, Reshape, same_layout


def is_whole(tensor: Tensor, size: int) -> bool:
    """Whether it covers a buffer of this many bytes, once."""
    return (
        not tensor.offset and tensor.size * tensor.itemsize == size and tensor.is_dense(memory_order(tensor))
    )


def coincide(a: Tensor, b: Tensor) -> bool:
    return (a.buffer, a.shape, a.offset) == (b.buffer, b.shape, b.offset) and same_layout(a, b.strides)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """It tells apart ranges of a buffer, and rows, columns or faces of one array."""
    if a.buffer != b.buffer:
        return False
    (a_start, a_stop), (b_start, b_stop) = a.span(), b.span()
    if a.offset + a_start >= b.offset + b_stop or b.offset + b_start >= a.offset + a_stop:
        return False
    periods = [abs(stride) for n, stride in zip(a.shape, a.strides, strict=True) if n > 1 and stride]
    return not any(_take_turns(a, b, period) for period in periods)


def _take_turns(a: Tensor, b: Tensor, period: int) -> bool:
    """Whether each keeps to its own part of every stretch of so many elements."""
    (a_start, a_stop), (b_start, b_stop) = (
        x.pick([axis for axis, stride in enumerate(x.strides) if stride % period]).span() for x in (a, b)
    )
    gap = (b.offset + b_start - a.offset - a_start) % period
    return a_stop - a_start <= gap and gap + b_stop - b_start <= period


def _written_at_once(nodes: Sequence[Node]) -> dict[Value, Assembly]:
    """The values that are only made to replace a region of another, with no launch in between."""
    found, latest, viewed = {}, None, set[Value]()
    for node in nodes:
        if isinstance(node, View):
            viewed.update(node.inputs)
            continue
        if isinstance(node, Assembly) and node.overlaps and node.inputs[0] not in viewed:
            part = node.inputs[1]
            while (
                part.uses == 1
                and isinstance(part.node, View)
                and isinstance(part.node.look, (Permute, Reshape))
            ):
                part = part.node.inputs[0]
            if part.uses == 1 and part.node is latest and not part.constant:
                found[part] = node
        latest, viewed = node, set()
    return found


class Storage:
    def __init__(self, graph: Graph, sizes: dict[str, int]) -> None:
        self.sizes, self.homes, self.writes = sizes, place_parts(graph), _written_at_once(graph.nodes)
        self.tensors: dict[Value, Tensor] = {}
        self.now = 0  # the position of the node that is being lowered
        self.last_use: dict[Value, float] = {
            x: at for at, node in enumerate(graph.nodes) for x in node.inputs
        }
        self.last_use |= dict.fromkeys(graph.outputs, math.inf)
        self.writable: set[str] = (
            set()
        )  # its own buffers, and those of the inputs that are overwritten anyway
        self._tenants = defaultdict[str, list[Value]](list)
        returned = {x for i, x in enumerate(graph.outputs) if i not in graph.overwritten}
        self.targets = {
            graph.outputs[i]: x for i, x in graph.overwritten.items() if graph.outputs[i] not in returned
        }

    def __getitem__(self, value: Value) -> Tensor:
        return self.tensors[value]

    def assign(self, value: Value, tensor: Tensor) -> Tensor:
        self.tensors[value] = tensor
        self._tenants[tensor.buffer].append(value)
        if value.constant:
            self.writable.discard(tensor.buffer)
        return tensor

    def tenants(self, buffer: str) -> list[Value]:
        """The values in it that a later node needs."""
        self._tenants[buffer] = [
            x
            for x in self._tenants[buffer]
            if self.last_use.get(x, -1) > self.now and self.tensors[x].buffer == buffer
        ]
        return list(self._tenants[buffer])

    def buffer(self, size: int) -> str:
        name = f"buffer {len(self.sizes)}"
        self.sizes[name] = size
        self.writable.add(name)
        return name

    def fresh(self, layout: Tensor) -> Tensor:
        return layout.but(buffer=self.buffer(layout.size * layout.itemsize), offset=0, aligned=True)

    def can_write(self, x: Tensor) -> bool:
        return x.buffer in self.writable and not x.overlaps_itself()

    def evictions(self, base: Value) -> list[Value] | None:
        """What has to move before a write to `base` in place, or None if copying it would be less work."""
        tenants = self.tenants(self[base].buffer)
        is_less = 2 * sum(example(x.size) for x in tenants) <= example(base.size) and base not in tenants
        return tenants if is_less and self.can_write(self[base]) else None

    def place(self, value: Value, reusable: Sequence[Tensor] = (), read: Sequence[Tensor] = ()) -> Tensor:
        """For a result that may lie anywhere, even on a `reusable` one of the tensors that are `read`."""
        parts, whole = [], value  # each lies in the next
        while whole in self.homes and whole not in self.tensors:
            parts.append(whole)
            whole = self.homes[whole][0]
        if whole not in self.tensors:  # as a concatenation with a part in it already is
            self.assign(
                whole, (not parts and self._vacated(whole, reusable, read)) or self.fresh(whole.layout)
            )
        for part in reversed(parts):
            whole, region = self.homes[part]
            self.assign(part, region.of(self[whole]))
        return self[value]

    def _region_for(self, value: Value, write: Assembly) -> Tensor | None:
        base, part = write.inputs
        if base not in self.tensors or not self.can_write(self[base]):
            return None
        if self.tenants(self[base].buffer) != [base] or self.last_use[base] > self.last_use[part]:
            return None
        region: Tensor | None = write.regions[1].of(self[base])
        while region and part is not value:
            view: Any = part.node
            (part,) = view.inputs
            region = view.look.inverse(part.shape).of(region)
        return region if region and value.layout.is_dense(memory_order(region)) else None

    def _vacated(self, value: Value, reusable: Sequence[Tensor], read: Sequence[Tensor]) -> Tensor | None:
        def is_safe(x: Tensor) -> bool:
            siblings = (self.tensors.get(y) for y in (value.node.outputs if value.node else ()))
            if any(other and other.buffer == x.buffer for other in siblings):
                return False
            return all(not may_overlap(x, o) or (o in reusable and coincide(o, x)) for o in read)

        if value.constant or not read:
            return None
        if (
            value in self.writes
            and (region := self._region_for(value, self.writes[value]))
            and is_safe(region)
        ):
            return region
        candidates = [self[self.targets[value]]] if value in self.targets else []
        candidates += [
            x
            for x in reusable
            if x.buffer in self.writable
            and x.buffer in self.sizes
            and (x.dtype, x.shape) == (value.dtype, value.shape)
            and same_layout(x, value.strides)
            and is_whole(x, self.sizes[x.buffer])
        ]
        return next((x for x in candidates if not self.tenants(x.buffer) and is_safe(x)), None)
