"""An eager call's plan bound to a device, ready to run on any arrays with the specs that it was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arrays import host_bits
from ..backends import pool
from ..backends.place import Memory, Runner, Slot, host_view
from ..dtypes import storage_type
from ..planning.launch import Launch
from ..planning.plan import COUNTERS, SCRATCH, TABLES, Packing
from .call import Call, Dense
from .executable import ABSOLUTE, Executable, Slots, Stage, launching


class Program(Executable):
    def __init__(self, call: Call, operands: Sequence[str], kernel: str) -> None:
        plan, place, target, on_host = call.plan, call.place, call.roles.target, call.lead.place is None
        host_array = pool.host_tensor if call.lead.host_tensor else pool.host_array
        slots = Slots({name: slot for slot, name in enumerate(operands)})
        super().__init__(place, host_array if on_host else place.empty, slots)
        self.kernel = kernel
        self.places = list({spec.place for spec in call.specs.values() if spec.place})
        self.on_device = bool(self.places)
        self.tables: Memory = None, 0
        if plan.tables:
            self.tables = place.upload_lasting(np.frombuffer(plan.tables, np.uint8).copy())
        self.hazards = self._find_hazards(call, target) if target and target in call.specs else []
        self.target_slot = slots[target] if target else 0
        for name, dense in call.results.items():
            self.add_result(name, dense.tensor)
        self.returned = [(name, slots[name]) for name in call.results]
        # Kernels get other memory in place of operands that are staged, and of results that are fetched.
        fetched = dict(call.results) if on_host and not place.reads_host_memory else {}
        fetched |= {name: dense for name, dense in call.staged.items() if name == target}
        self.stand_ins = {name: f"{name} on the device" for name in (*call.staged, *fetched)}
        sizes = [
            (self.stand_ins[name], max(d.tensor.size * d.tensor.itemsize, 1)) for name, d in fetched.items()
        ]
        launches = [*plan.launches, *(each for packing in plan.packings for each in packing.launches)]
        if any(tensor.buffer == SCRATCH for launch in launches for tensor in launch.tensors):
            sizes.append((SCRATCH, plan.scratch_bytes))
        self.reserve(sizes, (COUNTERS, 4 * plan.counter_count))
        self.stages = [
            *(self._staging(call, name) for name in call.staged if name != target),
            *(self._packing(packing) for packing in plan.packings),
            launching(self._bind(plan.launches)),
            *(self._fetching(*pair) for pair in fetched.items()),
        ]

    def _bind(self, launches: Sequence[Launch]) -> Runner:
        def slot(name: str, skip: int) -> Slot:
            if name == TABLES:
                return self.slots[ABSOLUTE], self.tables[1] + skip
            return self.slots[self.stand_ins.get(name, name)], skip

        slots = ([slot(t.buffer, t.offset * t.itemsize) for t in each.tensors] for each in launches)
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

    def run(self, arrays: Sequence[Any], addresses: Sequence[int]) -> dict[str, Any]:
        """The new arrays, by name, from the operands and their addresses."""
        self.place.await_operands(self.on_device)
        held, results = self.execute(arrays, addresses), {}
        for name, slot in self.returned:
            results[name] = held[slot]
        return results

    def _staging(self, call: Call, name: str) -> Stage:
        (tensor, order), place, check = call.staged[name], self.place, call.checks.get(name)
        slot, stand_in, spec = self.slots[name], self.slots[self.stand_ins[name]], call.specs[name]
        in_reach = place.reads_host_memory and spec.place and 0 not in spec.shape

        def upload(array: Any, address: int, send: Callable[[Any], Memory]) -> Memory:
            host = host_view(address, spec) if in_reach else host_bits(array)
            if check:
                check(host)
            return send(np.require(host.transpose(order), storage_type(tensor.dtype), ["C", "A"]))

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            array, key = arrays[slot], (place.device, f"as {tensor.dtype}")
            if spec.frozen and key not in array._forms:
                array._forms.setdefault(key, upload(array, addresses[slot], place.upload_lasting))
            memory = array._forms[key] if spec.frozen else upload(array, addresses[slot], place.upload)
            arrays[stand_in], addresses[stand_in] = memory

        return stage

    def _packing(self, packing: Packing) -> Stage:
        place, launch, packed = self.place, self._bind(packing.launches), packing.packed
        source, slot, key = self.slots[packing.source], self.slots[packed.buffer], (place.device, packing.key)

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            if key not in (forms := arrays[source]._forms):
                _, addresses[slot] = memory = place.allocate_lasting(packed.size * packed.itemsize)
                launch(addresses)
                place.synchronize()
                forms.setdefault(key, memory)
            addresses[slot] = forms[key][1]

        return stage

    def _fetching(self, name: str, dense: Dense) -> Stage:
        place, slot, stand_in = self.place, self.slots[name], self.slots[self.stand_ins[name]]

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            ordered = host_bits(arrays[slot]).transpose(dense.order)
            host = np.empty(ordered.shape, storage_type(dense.tensor.dtype))
            place.download((arrays[stand_in], addresses[stand_in]), host)
            ordered[...] = host

        return stage
