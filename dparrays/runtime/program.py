"""A plan bound to a device, ready to run on any arrays with the specs that it was made for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arrays import Frozen, host_bits
from ..backends import pool
from ..backends.place import Memory, Runner, host_view
from ..dtypes import storage_type
from ..planning.plan import ALIGNMENT, COUNTERS, SCRATCH, TABLES, Launch, Packing, round_up
from .call import Call, Dense

_BLOCK_BYTES = 256 << 10
# For scratch and counters on the CPU, since asking the pool takes a fifth as long as a small call.
_idle_blocks: deque[Memory] = deque(maxlen=16)


class Program:
    """A run's addresses are those of the operands, in order, and then those of its own buffers."""

    def __init__(self, call: Call, operands: Sequence[str], kernel: str) -> None:
        plan, self.place, self.kernel = call.plan, call.place, kernel
        own = [SCRATCH, TABLES, COUNTERS, *call.results, *(p.packed.buffer for p in plan.packings)]
        self.slots = {name: slot for slot, name in enumerate(dict.fromkeys([*operands, *own]))}
        self.on_host = call.lead.place is None
        self.on_device = any(spec.place for spec in call.specs.values())
        self.checks, self.counter_bytes, target = call.checks, 4 * plan.counter_count, call.roles.target
        self.tables: Memory = None, 0
        if plan.tables:
            self.tables = self.place.upload_lasting(np.frombuffer(plan.tables, np.uint8).copy())
        self.places = list({spec.place for spec in call.specs.values() if spec.place})
        self.spare = [self.tables[1] if name == TABLES else 0 for name in self.slots][len(operands) :]
        self.staged = [(self.slots[n], dense) for n, dense in call.staged.items() if n != target]
        on_cpu = call.specs.items() if self.place.reads_host_memory else ()
        self.in_reach = {name: spec for name, spec in on_cpu if spec.place and 0 not in spec.shape}
        self.results = [
            (name, self.slots[name], d.tensor.shape, d.tensor.strides, d.tensor.dtype)
            for name, d in call.results.items()
        ]
        # Host arrays that the device cannot write are filled from memory of its own.
        self.fetched = dict(call.results) if self.on_host and not self.place.reads_host_memory else {}
        self.fetched |= {name: dense for name, dense in call.staged.items() if name == target}
        sizes = {name: d.tensor.size * d.tensor.itemsize for name, d in self.fetched.items()}
        launches = [*plan.launches, *(each for packing in plan.packings for each in packing.launches)]
        if any(tensor.buffer == SCRATCH for launch in launches for tensor in launch.tensors):
            sizes[SCRATCH] = plan.scratch_bytes
        if plan.counter_count:
            sizes[COUNTERS] = self.counter_bytes
        self.counters_start = round_up(plan.scratch_bytes, ALIGNMENT)
        fits = self.counters_start + self.counter_bytes <= _BLOCK_BYTES
        self.takes_block = bool(sizes) and fits and self.place.reads_host_memory and not self.fetched
        self.allocations = [(self.slots[name], size) for name, size in sizes.items() if not self.takes_block]
        self.needs_memory = bool(self.staged or self.allocations or plan.packings)
        on_host = pool.host_tensor if call.lead.host_tensor else pool.host_array
        self.new_array: Callable[..., Memory] = on_host if self.on_host else self.place.empty
        self.target_slot = self.slots[target] if target else 0
        self.hazards = self._find_hazards(call, target) if target and target in call.specs else []
        self.packings = [(packing, self._bind(packing.launches)) for packing in plan.packings]
        self.launch = self._bind(plan.launches)

    def _bind(self, launches: Sequence[Launch]) -> Runner:
        slots = ([(self.slots[t.buffer], t.offset * t.itemsize) for t in each.tensors] for each in launches)
        return self.place.bind(list(zip(launches, slots, strict=True)), self.tables, self.places)

    def _find_hazards(self, call: Call, target: str) -> list[tuple[int, int, int, bool]]:
        """For each input, the distances from it at which the target overlaps, and whether zero is safe."""
        if call.detour or target in call.staged:
            return []
        out, in_place, hazards = call.given(target), call.roles.in_place, []
        out_start, out_stop = (end * out.itemsize for end in out.span())
        for name in call.specs.keys() - {target} - call.plan.frozen:
            given = call.given(name)
            start, stop = (end * given.itemsize for end in given.span())
            alike = (given.dtype, given.shape, given.strides) == (out.dtype, out.shape, out.strides)
            hazards.append((self.slots[name], start - out_stop, stop - out_start, alike and name in in_place))
        return hazards

    def needs_detour(self, addresses: Sequence[int]) -> bool:
        out = addresses[self.target_slot]
        for slot, lowest, highest, in_place in self.hazards:
            distance = out - addresses[slot]
            if lowest < distance < highest and not (in_place and distance == 0):
                return True
        return False

    def run(self, arrays: Sequence[Any], operands: Sequence[int]) -> dict[str, Any]:
        """The new arrays, by name, from the operands and their addresses."""
        self.place.await_operands(self.on_device)
        addresses, results = [*operands, *self.spare], {}
        for name, slot, shape, strides, dtype in self.results:
            results[name], addresses[slot] = self.new_array(shape, strides, dtype)
        block = self._take_block(addresses) if self.takes_block else None
        if self.needs_memory:
            self._launch_with_memory(arrays, addresses, results)
        else:
            self.launch(addresses)
        if block:
            _idle_blocks.append(block)
        return results

    def _take_block(self, addresses: list[int]) -> Memory:
        try:
            block = _idle_blocks.pop()
        except IndexError:
            block = pool.host_memory(_BLOCK_BYTES)
        addresses[self.slots[SCRATCH]] = block[1]
        if self.counter_bytes:
            addresses[self.slots[COUNTERS]] = counters = block[1] + self.counters_start
            self.place.clear((block[0], counters), self.counter_bytes)
        return block

    def _launch_with_memory(
        self, arrays: Sequence[Any], addresses: list[int], results: dict[str, Any]
    ) -> None:
        held = {}  # it has to outlive the launches
        for slot, dense in self.staged:
            held[slot], addresses[slot] = self._stage(arrays[slot], addresses[slot], dense)
        for slot, size in self.allocations:
            held[slot], addresses[slot] = self.place.allocate(size)
        if self.counter_bytes and not self.takes_block:
            slot = self.slots[COUNTERS]
            self.place.clear((held[slot], addresses[slot]), self.counter_bytes)
        for packing, launch in self.packings:
            self._pack(arrays[self.slots[packing.source]], packing, launch, addresses)
        self.launch(addresses)
        for name, dense in self.fetched.items():
            slot = self.slots[name]
            self._download(
                (held[slot], addresses[slot]), dense, results[name] if name in results else arrays[slot]
            )

    def _stage(self, array: Any, address: int, dense: Dense) -> Memory:
        key = self.place.device, f"as {dense.tensor.dtype}"
        if isinstance(array, Frozen) and key in array._forms:
            return array._forms[key]
        spec = self.in_reach.get(dense.tensor.buffer)
        host = host_view(address, spec) if spec else host_bits(array)
        if check := self.checks.get(dense.tensor.buffer):
            check(host)
        host = np.require(host.transpose(dense.order), storage_type(dense.tensor.dtype), ["C", "A"])
        if isinstance(array, Frozen):
            return array._forms.setdefault(key, self.place.upload_lasting(host))
        return self.place.upload(host)

    def _pack(self, weight: Frozen, packing: Packing, launch: Runner, addresses: list[int]) -> None:
        key, slot = (self.place.device, packing.key), self.slots[packing.packed.buffer]
        if key not in weight._forms:
            memory = self.place.allocate_lasting(packing.packed.size * packing.packed.itemsize)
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
