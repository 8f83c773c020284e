"""A traced function's program, with what has to be done around each run."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

from ..arrays import Frozen, host_bits, note_write
from ..backends import pool
from ..backends.place import Memory, Place, Spec
from ..dtypes import numpy_type, storage_type, torch_type
from ..graph.complexes import interleaved
from ..graph.schedule import Schedule
from ..layout import Shape, Tensor
from .arrays import Cell
from .mistakes import OverlapError
from .program import JitProgram
from .reads import described
from .results import Run, builder_of
from .sorting import shorten_sorts
from .tracer import Tracer
from .transport import is_reachable, moved, share_elements


class Compiled:
    """It keeps none of the caller's arrays. A run is given those that the guard has just read."""

    def __init__(self, tracer: Tracer, result: Any) -> None:
        graph, values = tracer.graph, tracer.reads.values
        self.place, self.tape, self.lock = tracer.place, tracer.tape, threading.Lock()
        self.build, complex_outputs = builder_of(tracer, result)
        self.positions = [*dict.fromkeys(tracer.reads.arrays)]
        specs = [described(values[at])[2] for at in self.positions]
        index = {at: i for i, at in enumerate(self.positions)}
        self.fixed: list[Memory] = []  # of the frozen arrays, which follow the others
        self.inputs: list[int] = []  # for each of the graph's, which of all those it is
        self.written: dict[int, str] = {}  # with the user's line
        for value, source in tracer.inputs.items():
            array = values[source.position or 0] if isinstance(source, Cell) else source
            if isinstance(array, Frozen):
                self.inputs.append(len(specs) + len(self.fixed))
                self.fixed.append(self._memory(array, is_own=array is source))
                continue
            assert isinstance(source, Cell)
            self.inputs.append(index[source.position or 0])
            if (newest := interleaved(graph, source.value)) is not value:
                graph.overwritten[graph.output(newest)] = value
                self.written[self.inputs[-1]] = source.written_at
        self.extents = [
            _Extent(spec, values[at].dtype.itemsize) for spec, at in zip(specs, self.positions, strict=True)
        ]
        self.apart: list[int] = []  # the latest addresses at which no written array overlapped another
        self.tensors_written = [i for i in self.written if hasattr(values[self.positions[i]], "detach")]
        self.on_device = bool(tracer.lessons.place)
        self.as_tensors = not self.on_device and any(spec.host_tensor for spec in specs)
        self.fetches = not self.on_device and not tracer.on_host
        self.moved = [i for i in self.inputs if i < len(specs) and not is_reachable(specs[i], self.place)]
        aligned = [
            *(s.aligned and i not in self.moved for i, s in enumerate(specs)),
            *(not a & 15 for _, a in self.fixed),
        ]
        on_host = pool.host_tensor if self.as_tensors else pool.host_array
        unaligned = [at for at, i in enumerate(self.inputs) if not aligned[i]]
        on_place = functools.partial(_empty_bits, self.place) if self.fetches else self.place.empty
        new_array = on_host if tracer.on_host else on_place
        is_plain = not (self.as_tensors and tracer.on_host)
        tracer.failures.keep_unused_checks()
        shorten_sorts(graph, tracer.place.reads_host_memory)
        self.program = JitProgram(
            Schedule(graph, tracer.place, tracer.on_host, unaligned), new_array, complex_outputs, is_plain
        )
        self.read = [self.inputs[at] for at in self.program.read]
        self.watchers: list[Any] = []  # weak references, which drop it when one of its frozen arrays goes

    def _memory(self, frozen: Frozen, is_own: bool) -> Memory:
        """A caller's frozen array is alive during each run, since the guard has just read it."""
        _, address, spec = described(frozen)
        if not is_reachable(spec, self.place):
            return moved(frozen, spec, self.place)
        return frozen if is_own else None, address

    def __call__(self, values: list[Any], arrays: list[tuple[Any, int, Spec]], numbers: list[Any]) -> Any:
        """`values` and `arrays` are from the guard, and `numbers` from the tape."""
        memories: list[Any] = [*arrays, *self.fixed]
        if self.written and (addresses := [x[1] for x in arrays]) != self.apart:
            self._check_apart(arrays)
            self.apart = addresses
        for i in self.moved:
            memories[i] = moved(arrays[i][0], arrays[i][2], self.place)
        if not self.program.is_loaded:
            with self.lock:
                if not self.program.is_loaded:
                    self.program.load([memories[i][1] for i in self.inputs])
        self.place.await_operands(self.on_device)
        read = [memories[i] for i in self.read]
        outputs = self.program.run([x[0] for x in read], [x[1] for x in read], numbers)
        for i in self.tensors_written:
            note_write(arrays[i][0])
        if self.fetches:
            pairs = zip(outputs, self.program.lowered.outputs, strict=True)
            outputs = [self._fetched(y, layout.dtype) if layout else y for y, layout in pairs]
        return self.build(Run(values, outputs, numbers, {}))

    def _fetched(self, result: Any, dtype: str) -> Any:
        host, is_bits = host_bits(result), dtype == "bfloat16"
        if not self.as_tensors:
            return host.view(numpy_type(dtype)) if is_bits else host
        tensor = sys.modules["torch"].from_numpy(host)
        return tensor.view(torch_type(dtype)) if is_bits else tensor

    def _check_apart(self, arrays: Sequence[tuple[Any, int, Spec]]) -> None:
        """One sweep over their bounds finds the pairs that need a closer look."""
        extents, written = self.extents, self.written
        spans = [
            (x[1] + e.start, x[1] + e.stop, i) for i, (x, e) in enumerate(zip(arrays, extents, strict=True))
        ]
        spans.sort()
        reach = 0
        for at, (start, stop, i) in enumerate(spans):
            for j in [j for _, end, j in spans[:at] if start < end] if start < reach else ():
                line = written.get(i) or written.get(j)
                if line and share_elements(extents[i].layout, extents[j].layout, arrays[j][1] - arrays[i][1]):
                    raise OverlapError(
                        "dparrays.jit cannot run this: an array that it writes to shares memory with "
                        f"another; pass a copy of the other, or take both views inside the function{line}"
                    )
            reach = max(reach, stop)


def _empty_bits(place: Place, shape: Shape, strides: Shape, dtype: str) -> Memory:
    """For a result on its way to the host: dpnp has no bfloat16."""
    return place.empty(shape, strides, storage_type(dtype).name)


class _Extent:
    """Where an array's bytes lie, from its address."""

    def __init__(self, spec: Spec, itemsize: int) -> None:
        self.layout = Tensor("", f"V{itemsize}", spec.shape, spec.strides)
        self.start, self.stop = (itemsize * end for end in self.layout.span())
