"""A graph bound to a device. Between its launches it checks nothing and allocates nothing."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends import pool
from ..backends.place import Memory, Runner, Slot
from ..dtypes import FLOAT_TYPES
from ..layout import Shape
from ..planning.plan import COUNTERS, TABLES
from .arena import plan_arena
from .builder import Graph
from .constants import Constant, make_constants
from .explanation import ProgramExplanation
from .lowering import lower
from .passes import optimize
from .progress import load_kernels
from .steps import Call, Launches, Spot

NewArray = Callable[[Shape, Shape, str], Memory]
Stage = Callable[[list[int], list[Any]], None]  # takes a run's addresses, and the arrays that lie at them
ABSOLUTE, ARENA, SAVED, COUNTS = range(4)  # the slots of a run's addresses; the first holds zero


def _bits(number: Any, dtype: str, real: str) -> int:
    """Of a kernel's argument that holds a number of this type."""
    if dtype not in (*FLOAT_TYPES, "real"):
        return int(bool(number) if dtype == "bool" else number) % 2**64
    if dtype == "float16":
        with np.errstate(over="ignore"):
            number = np.float16(number)
    return int.from_bytes(bytes((ctypes.c_double if real == "float64" else ctypes.c_float)(number)), "little")


class Program:
    """Planning it needs only the graph. It is loaded when it first runs."""

    def __init__(self, graph: Graph, new_array: NewArray, unaligned: Collection[int] = ()) -> None:
        optimize(graph)
        self.place, self.new_array = graph.place, new_array
        self.lowered = lowered = lower(graph, unaligned)
        used = [step.buffers for step in lowered.steps]
        own = lowered.sizes.keys() - lowered.saved - lowered.makers.keys()
        returned = {y.buffer: y for y in lowered.outputs if y and y.buffer in own}
        passing, self.arena_bytes = plan_arena(used, {n: lowered.sizes[n] for n in own - returned.keys()})
        saved, self.saved_bytes = plan_arena([lowered.saved], lowered.sizes)
        self.offsets = {
            n: (slot, at) for slot, each in ((ARENA, passing), (SAVED, saved)) for n, at in each.items()
        }
        self.constant_names = sorted(set().union(*used) & lowered.makers.keys())
        foreign = (y.buffer for step in lowered.steps if isinstance(step, Call) for y in step.results)
        needed = set().union(*used, (y.buffer for y in lowered.outputs if y))
        self.read = [i for i, x in enumerate(lowered.inputs) if x.buffer in needed]  # the inputs of a run
        names = [
            *(lowered.inputs[i].buffer for i in self.read),
            *returned,
            *foreign,
            *(v.name for v in lowered.variables),
        ]
        self.slots = {name: slot for slot, name in enumerate([COUNTERS, *names], COUNTS)}
        self.results = [(self.slots[name], y.shape, y.strides, y.dtype) for name, y in returned.items()]
        self.scalars = [
            (self.slots[v.name], scalar.index, *types) for v, (scalar, *types) in lowered.variables.items()
        ]
        self.outputs = [self.slots.get(y.buffer, SAVED) if y else ABSOLUTE for y in lowered.outputs]
        self.spare = [0] * (len(names) - len(self.read))
        self.constants: dict[str, Constant] = {}
        self.stages: list[tuple[Stage, list[int]]] | None = None  # and the slots that each reads last

    def explain(self) -> ProgramExplanation:
        constant_bytes = sum(self.lowered.sizes[name] for name in self.constant_names)
        return ProgramExplanation.of(self.lowered, self.place.label, self.arena_bytes, constant_bytes)

    def load(self, addresses: Sequence[int]) -> None:
        """Compiles the kernels and makes the constants, from the inputs at these addresses."""
        lowered, place = self.lowered, self.place
        steps = [*lowered.makers.values(), *(step for step in lowered.steps if isinstance(step, Launches))]
        load_kernels(place, (each for step in steps for each in step.placed))
        tables = Constant(*place.upload_lasting(np.frombuffer(lowered.tables or bytes(1), np.uint8).copy()))
        given = {x.buffer: address for x, address in zip(lowered.inputs, addresses, strict=True)}
        place.await_operands(True)
        constants = make_constants(self.constant_names, lowered, place, given | {TABLES: tables.address})
        self.constants = constants | {TABLES: tables}
        place.synchronize()  # later runs may be on other streams
        if constants:
            pool.release_idle()  # what only led to the constants
        self.stages = list(self._bind_stages())

    def _bind_stages(self) -> Iterator[tuple[Stage, list[int]]]:
        last_user = {name: step for step in self.lowered.steps for name in step.buffers}
        passing = {
            slot: last_user[name]
            for name, slot in self.slots.items()
            if name.startswith("foreign") and slot not in self.outputs
        }
        for _, group in itertools.groupby(self.lowered.steps, lambda step: isinstance(step, Call) and step):
            steps: list[Any] = list(group)
            stage = self.bind_call(steps[0]) if isinstance(steps[0], Call) else self.bind_launches(steps)
            yield stage, [slot for slot, step in passing.items() if step in steps]

    def slot(self, spot: Spot) -> Slot:
        name, skip = spot
        if name in self.constants:
            return ABSOLUTE, self.constants[name].address + skip
        slot, start = self.offsets.get(name) or (self.slots[name], 0)
        return slot, start + skip

    def bind_launches(self, steps: Sequence[Launches]) -> Stage:
        bound = [(each.launch, list(map(self.slot, each.spots))) for step in steps for each in step.placed]
        run: Runner = self.place.bind_repeated(bound, self.constants)
        return lambda addresses, _arrays: run(addresses)

    def bind_call(self, step: Call) -> Stage:
        """For a front end that makes foreign nodes."""
        raise NotImplementedError

    def allocate(self, size: int) -> Memory:
        return self.place.allocate(size)

    def run(self, arrays: Sequence[Any], addresses: Sequence[int], floats: Sequence[float] = ()) -> list[Any]:
        """From the inputs that it `read`s: the outputs, with None for those that went to inputs.

        Each saved one is the block of memory that they share.
        """
        assert self.stages is not None
        arrays, addresses = (
            [None, None, None, None, *arrays, *self.spare],
            [0, 0, 0, 0, *addresses, *self.spare],
        )
        for slot, size in ((ARENA, self.arena_bytes), (SAVED, self.saved_bytes)):
            if size:
                arrays[slot], addresses[slot] = self.allocate(size)
        if size := self.lowered.counter_bytes:
            arrays[COUNTS], addresses[COUNTS] = counters = self.place.allocate(size)
            self.place.clear(counters, size)
        for slot, shape, strides, dtype in self.results:
            arrays[slot], addresses[slot] = self.new_array(shape, strides, dtype)
        for slot, index, dtype, real in self.scalars:
            addresses[slot] = _bits(floats[index], dtype, real)
        for stage, finished in self.stages:
            stage(addresses, arrays)
            for slot in finished:
                arrays[slot] = None
        return [arrays[slot] for slot in self.outputs]
