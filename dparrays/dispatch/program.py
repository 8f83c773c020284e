"""A plan bound to a device, ready to run on any arrays with the specs that it was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Frozen, host_bits
from ..backends import pool
from ..backends.place import Memory, Runner
from ..dtypes import storage_type
from ..plan import COUNTERS, SCRATCH, TABLES, Launch, Packing
from .call import Call, Dense

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Program:
    """A run's addresses are those of the operands, in order, and then those of its own buffers."""

    def __init__(self, call: Call, operands: Sequence[str], in_place: Sequence[str], kernel: str) -> None:
        plan, self.place, self.kernel = call.plan, call.place, kernel
        own = [SCRATCH, TABLES, COUNTERS, *call.results, *(p.packed.buffer for p in plan.packings)]
        self.slots = {name: slot for slot, name in enumerate(dict.fromkeys([*operands, *own]))}
        self.on_host = call.specs["x"].place is None
        self.length_limit, self.counter_count = call.length_limit, plan.counter_count
        self.tables: Memory = None, 0
        if plan.tables:
            self.tables = self.place.upload(np.frombuffer(plan.tables, np.uint8).copy())
            self.place.synchronize()  # later runs may be on other streams
        self.spare = [self.tables[1] if name == TABLES else 0 for name in self.slots][len(operands) :]
        self.staged = [(self.slots[n], dense) for n, dense in call.staged.items() if n != "out"]
        self.results = [
            (name, self.slots[name], d.tensor.shape, d.tensor.strides, d.tensor.dtype)
            for name, d in call.results.items()
        ]
        # Host arrays that the device cannot write are filled from memory of its own.
        self.fetched = dict(call.results) if self.on_host and not self.place.reads_host_memory else {}
        self.fetched |= {name: dense for name, dense in call.staged.items() if name == "out"}
        sizes = {name: d.tensor.size * d.tensor.itemsize for name, d in self.fetched.items()}
        launches = [*plan.launches, *(each for packing in plan.packings for each in packing.launches)]
        if any(tensor.buffer == SCRATCH for launch in launches for tensor in launch.tensors):
            sizes[SCRATCH] = plan.scratch_bytes
        self.allocations = [(self.slots[name], size) for name, size in sizes.items()]
        on_host = pool.host_tensor if call.specs["x"].host_tensor else pool.host_array
        self.new_array: Callable[..., Memory] = on_host if self.on_host else self.place.empty
        self.hazards = self._find_hazards(call, in_place)
        self.packings = [(packing, self._bind(packing.launches)) for packing in plan.packings]
        self.launch = self._bind(plan.launches)

    def _bind(self, launches: Sequence[Launch]) -> Runner:
        slots = ([(self.slots[t.buffer], t.offset * t.itemsize) for t in each.tensors] for each in launches)
        return self.place.bind(list(zip(launches, slots, strict=True)))

    def _find_hazards(self, call: Call, in_place: Sequence[str]) -> list[tuple[int, int, int, bool]]:
        """For each input, the distances from it at which `out` overlaps, and whether zero is safe."""
        if "out" not in call.specs or call.detour or "out" in call.staged:
            return []
        out, hazards = call.given("out"), []
        out_start, out_stop = (end * out.itemsize for end in out.span())
        for name in call.specs.keys() - {"out"}:
            given = call.given(name)
            start, stop = (end * given.itemsize for end in given.span())
            alike = (given.dtype, given.shape, given.strides) == (out.dtype, out.shape, out.strides)
            hazards.append((self.slots[name], start - out_stop, stop - out_start, alike and name in in_place))
        return hazards

    def needs_detour(self, addresses: Sequence[int]) -> bool:
        for slot, lowest, highest, in_place in self.hazards:
            distance = addresses[self.slots["out"]] - addresses[slot]
            if lowest < distance < highest and not (in_place and distance == 0):
                return True
        return False

    def run(self, arrays: Sequence[Any], addresses: list[int]) -> dict[str, Any]:
        """The new arrays, by name."""
        self.place.await_operands()
        addresses += self.spare
        results, held = {}, {}  # `held` has to outlive the launches
        for slot, dense in self.staged:
            held[slot], addresses[slot] = self._stage(arrays[slot], dense)
        for name, slot, shape, strides, dtype in self.results:
            results[name], addresses[slot] = self.new_array(shape, strides, dtype)
        for slot, size in self.allocations:
            held[slot], addresses[slot] = self.place.allocate(size)
        if self.counter_count:
            slot = self.slots[COUNTERS]
            held[slot], addresses[slot] = self.place.upload(np.zeros(self.counter_count, np.int32))
        for packing, launch in self.packings:
            self._pack(arrays[self.slots[packing.source]], packing, launch, addresses)
        self.launch(addresses)
        for name, dense in self.fetched.items():
            slot = self.slots[name]
            self._download(
                (held[slot], addresses[slot]), dense, results[name] if name in results else arrays[slot]
            )
        return results

    def _stage(self, array: Any, dense: Dense) -> Memory:
        key = self.place.device, f"as {dense.tensor.dtype}"
        if isinstance(array, Frozen) and key in array._forms:
            return array._forms[key]
        host = host_bits(array)
        if dense.tensor.buffer == "lengths":
            _check_lengths(host, self.length_limit)
        memory = self.place.upload(
            np.require(host.transpose(dense.order), storage_type(dense.tensor.dtype), ["C", "A"])
        )
        if not isinstance(array, Frozen):
            return memory
        self.place.synchronize()
        return array._forms.setdefault(key, memory)

    def _pack(self, weight: Frozen, packing: Packing, launch: Runner, addresses: list[int]) -> None:
        key, slot = (self.place.device, packing.key), self.slots[packing.packed.buffer]
        if key not in weight._forms:
            memory = self.place.allocate(packing.packed.size * packing.packed.itemsize)
            addresses[slot] = memory[1]
            launch(addresses)
            self.place.synchronize()
            weight._forms.setdefault(key, memory)
        addresses[slot] = weight._forms[key][1]

    def _download(self, memory: Memory, dense: Dense, target: Any) -> None:
        ordered = host_bits(target).transpose(dense.order)
        host = np.empty(ordered.shape, storage_type(dense.tensor.dtype))
        self.place.download(memory, host)
        ordered[...] = host


def _check_lengths(lengths: NDArray[Any], steps: int | None) -> None:
    wrong = np.flatnonzero((lengths < 0) | (lengths > steps))
    if wrong.size:
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of x, "
            f"but lengths[{wrong[0]}] is {lengths[wrong[0]]}"
        )
