"""A traced function's program, with what has to be done around each run."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

from ..arrays import DESCRIBERS, Frozen, asnumpy, note_write
from ..backends import pool
from ..graph.nodes import dense
from ..graph.program import Program
from ..layout import Tensor, memory_order
from . import trees
from .arrays import Traced
from .scalars import TracedFloat
from .tracer import Tracer, is_array
from .transport import reachable


class Compiled:
    def __init__(self, tracer: Tracer, result: Any, arrays: Sequence[Any], is_placed: bool) -> None:
        """`arrays` are those of the traced call. It `is_placed` if one of them is on a device."""
        graph, leaves = tracer.graph, list[Any]()
        self.place, self.found, self.lock = graph.place, tracer.found, threading.Lock()
        self.outline = trees.flatten(result, leaves)
        # An array that NumPy made while tracing would be shared by the results of all calls.
        leaves = [
            tracer.traced(x).copy("K") if is_array(x) and not isinstance(x, Frozen) else x for x in leaves
        ]
        sources = {id(x): ("argument", i) for i, x in enumerate(tracer.arguments)}
        for leaf in leaves:
            if isinstance(leaf, Traced) and id(leaf) not in sources:
                layout = tracer.traced(leaf).layout
                strides = dense(layout.dtype, layout.shape, memory_order(layout)).strides
                sources[id(leaf)] = "output", graph.output(leaf.value, strides)
        self.leaves: list[tuple[str, Any]] = [
            ("float", x.scalar.index) if isinstance(x, TracedFloat) else sources.get(id(x), ("constant", x))
            for x in leaves
        ]
        self.written = self._write_back(tracer)
        self.on_device = is_placed
        every = [*arrays, *self.found]
        specs = [DESCRIBERS[type(x)](x)[1] for x in every]  # type: ignore[misc]
        self.as_tensors = not is_placed and any(spec.host_tensor for spec in specs)
        self.fetches = not is_placed and not graph.on_host
        reached = [reachable(x, self.place) for x in every]
        self.moved = [i for i, x in enumerate(every) if reached[i][0] is not x and not isinstance(x, Frozen)]
        self.fixed = {i: reached[i][:2] for i, x in enumerate(every) if isinstance(x, Frozen)}
        self.found_addresses = [address for _, address, _ in reached[len(arrays) :]]
        self.layouts = [x.layout for x in graph.inputs]
        on_host = pool.host_tensor if self.as_tensors else pool.host_array
        unaligned = [i for i, (_, _, spec) in enumerate(reached) if not spec.aligned or i in self.moved]
        self.program = Program(graph, on_host if graph.on_host else self.place.empty, unaligned)
        self.tape = tracer.tape

    @staticmethod
    def _write_back(tracer: Tracer) -> list[int]:
        """Makes outputs of the arguments that were assigned to, and lists those."""
        graph, written = tracer.graph, []
        for i, (argument, old) in enumerate(zip(tracer.arguments, graph.inputs, strict=True)):
            if (new := argument.cell.value) is not old:
                if old.layout.overlaps_itself():
                    raise ValueError(
                        "an array that is assigned to must not be a broadcast or self-overlapping view"
                    )
                # Arguments are overwritten one by one, so none may be the source of another.
                graph.overwritten[graph.output(graph.map("copy", new))] = old
                written.append(i)
        return written

    def __call__(self, arrays: list[Any], addresses: list[int], floats: Sequence[float]) -> Any:
        given = [*arrays, *self.found]
        held, addresses = given.copy(), [*addresses, *self.found_addresses]
        for i in self.moved:
            held[i], addresses[i], _ = reachable(given[i], self.place)
        for i, memory in self.fixed.items():
            held[i], addresses[i] = memory
        if self.written:
            _check_apart(self.written, addresses, self.layouts)
        if self.program.stages is None:
            with self.lock:
                if self.program.stages is None:
                    self.program.load(addresses)
        self.place.await_operands(self.on_device)
        read, floats = self.program.read, self.tape.replay(floats)
        outputs = self.program.run([held[i] for i in read], [addresses[i] for i in read], floats)
        for i in self.written:
            note_write(given[i])
        if self.fetches:
            outputs = [y if y is None else self._fetched(y) for y in outputs]
        sources = {"output": outputs.__getitem__, "argument": given.__getitem__, "float": floats.__getitem__}
        return trees.rebuild(
            self.outline, (sources[kind](x) if kind in sources else x for kind, x in self.leaves)
        )

    def _fetched(self, result: Any) -> Any:
        return sys.modules["torch"].from_numpy(asnumpy(result)) if self.as_tensors else asnumpy(result)


def _check_apart(written: Sequence[int], addresses: Sequence[int], layouts: Sequence[Tensor]) -> None:
    """By their bounds, in one sweep."""
    spans = sorted(
        (address + start * x.itemsize, address + stop * x.itemsize, i in written)
        for i, (address, x) in enumerate(zip(addresses, layouts, strict=True))
        for start, stop in [x.span()]
        if x.size
    )
    reach = written_reach = 0
    for start, stop, is_written in spans:
        if start < (reach if is_written else written_reach):
            raise ValueError("an array that the function assigns to shares memory with another of its arrays")
        reach, written_reach = max(reach, stop), max(written_reach, stop * is_written)
