"""A graph's schedule at one set of sizes, bound to a device. Between its launches it checks nothing."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends import pool
from ..backends.place import Bound, Slot
from ..dtypes import FLOAT_TYPES
from ..planning.plan import COUNTERS, SCRATCH, TABLES
from ..runtime.executable import ABSOLUTE, Executable, NewArray, Stage, launching
from .constants import Constant, Constants, Maker
from .explanation import Launched, Left, ProgramExplanation
from .progress import load_kernels
from .schedule import LONG_RUN, Placing, Schedule
from .steps import Call, Work
from .symbols import resolved, value_of
from .tasks import upload_tables


def _bits(number: Any, dtype: str, real: str) -> int:
    """Of a kernel's argument that holds a number of this type."""
    if dtype not in (*FLOAT_TYPES, "real"):
        return int(bool(number) if dtype == "bool" else number) % 2**64
    if dtype == "float16":
        with np.errstate(over="ignore"):
            number = np.float16(number)
    return int.from_bytes(bytes((ctypes.c_double if real == "float64" else ctypes.c_float)(number)), "little")


class Program(Executable):
    """Planning it needs only the schedule. It has to be loaded before it runs."""

    waits_for_complaints = False  # even on NVIDIA, where a bad index would otherwise fail an assertion

    def __init__(self, schedule: Schedule, new_array: NewArray, values: Sequence[Any] = ()) -> None:
        """`values` are those of the graph's symbols."""
        super().__init__(schedule.place, new_array, schedule.slots)
        self.schedule, self.lowered, self.values = schedule, schedule.lowered, values
        self.plans = schedule.plan_steps(values)
        self.layout = schedule.layout_for(self.plans, values)
        self.read = list(schedule.read)  # the inputs of a run
        self.constants: dict[str, Constant] = {}
        self.is_loaded = False
        self.wirings = {work: schedule.wiring(work, self.plans[work.task]) for work in schedule.works}

    def explain(self) -> ProgramExplanation:
        steps: list[Launched | Left] = []
        for step in self.lowered.steps:
            if isinstance(step, Call):
                steps.append(Left(step.node.name, step.node.reason))
                continue
            planned, y = self.plans[step.task], resolved(step.result, self.values)
            for at, (launch, _) in enumerate(planned.launches, 1):
                fused = step.fused if at == len(planned.launches) else ()
                title = f"{step.title} {y.dtype}{list(y.shape)}"
                steps.append(Launched(title, planned.kernel, launch.kernel.origin.__name__, fused))
        sizes = (
            maker.sizes[name]
            for name in self._constant_names(self.schedule.works)
            if (maker := self._maker_of(name))
        )
        return ProgramExplanation(self.place.label, tuple(steps), self.layout.arena_bytes, sum(sizes))

    def _constant_names(self, works: Iterable[Work]) -> set[str]:
        return set().union(*[self.wirings[work].constants for work in works])

    @functools.cached_property
    def _packed(self) -> dict[str, tuple[Work, str]]:
        return {name: user for wiring in self.wirings.values() for name, user in wiring.packed.items()}

    def _maker_of(self, name: str) -> Maker | None:
        lowered = self.lowered
        if name in self._packed:
            work, local = self._packed[name]
            planned, starts = self.plans[work.task], self.wirings[work].starts
            packed, launches = planned.packings[local].packed, planned.packing_launches(local)
            return Maker({name: packed.size * packed.itemsize}, [(planned, launches, starts)])
        if name not in lowered.makers:
            return None
        works = lowered.makers[name]
        made = {
            name,
            *(other for work in works for other in work.buffers if lowered.makers.get(other) is works),
        }
        plans = [self.schedule.plan(work.task, ()) for work in works]
        parts = [(planned, planned.launches, work.starts) for planned, work in zip(plans, works, strict=True)]
        return Maker({other: lowered.sizes[other] for other in made}, parts)

    def load(self, addresses: Sequence[int]) -> None:
        """Compiles the kernels and makes the constants, from all the inputs, which are at these addresses."""
        schedule, layout, place, slots = self.schedule, self.layout, self.place, self.slots
        unbound = [work for work in schedule.works if work in schedule.varying or work not in layout.placings]
        self.constants = dict(schedule.constants)
        constants = Constants(place, self._constant_names(unbound) - self.constants.keys(), self._maker_of)
        early = (
            launch for maker in constants.makers for _, launches, _ in maker.parts for launch, _ in launches
        )
        load_kernels(
            place, (*early, *(launch for planned in self.plans.values() for launch, _ in planned.launches))
        )
        if constants.makers:
            place.await_operands(True)
            constants.make({name: addresses[i] for name, i in self.lowered.inputs.items()})
            pool.release_idle()  # what only led to the constants
        self.constants |= {name: constants.held[name] for name in constants.wanted}
        upload_tables(place, self.plans.values())
        fixed = self._constant_names([work for work in unbound if work not in schedule.varying])
        schedule.constants |= {name: self.constants[name] for name in fixed}
        for y in schedule.resolve_returned(self.values):
            self.add_result(y.buffer, y)
        is_lent = len(schedule.works) < len(self.lowered.steps) or bool(self.lowered.saved)
        self.reserve(layout.blocks, (COUNTERS, layout.counter_bytes), is_lent)
        self.outputs = [self.slot(y.buffer)[0] if y else slots[ABSOLUTE] for y in self.lowered.outputs]
        self.stages, self.is_loaded = list(self._bind_stages()), True

    def _bind_stages(self) -> Iterator[Stage]:
        schedule, known = self.schedule, self.layout.stages
        for at, steps in enumerate(schedule.stages):
            stage = known.get(at)
            if not stage:
                stage = self.bind_call(steps[0]) if isinstance(steps[0], Call) else self.bind_works(steps)
                known |= {at: stage} if schedule.varying.isdisjoint(steps) else {}
            yield stage
            if finished := schedule.finished.get(at):
                yield finished

    def slot(self, buffer: str) -> Slot:
        if constant := self.constants.get(buffer):
            return self.slots[ABSOLUTE], constant.address
        return self.layout.homes.get(buffer) or (self.slots[buffer], 0)

    def _slots(self, work: Work) -> list[list[Slot]]:
        """Those of each of its launches."""
        layout, planned, starts = self.layout, self.plans[work.task], self.wirings[work].starts
        homes = {SCRATCH: layout.homes[work], COUNTERS: layout.counters[work]}
        homes[TABLES] = self.slots[ABSOLUTE], planned.uploaded[1]
        for name in planned.names & starts.keys():
            buffer, at = starts[name]
            slot, start = self.slot(buffer)
            homes[name] = slot, start + value_of(at, self.values)
        return [
            [(homes[name][0], homes[name][1] + skip) if skip else homes[name] for name, skip in spots]
            for _, spots in planned.launches
        ]

    def _launches(self, works: Sequence[Work]) -> list[Bound]:
        placings, moving, bound = self.layout.placings, self.schedule.moving, list[Bound]()
        plans = {task: self.plans[task] for task in {work.task for work in works}}
        keys = {t: (p.needs, p.uploaded[1], [spots for _, spots in p.launches]) for t, p in plans.items()}
        launches = {task: [launch for launch, _ in planned.launches] for task, planned in plans.items()}
        for work in works:
            placing, key = placings.get(work), keys[work.task]
            if not placing or placing.key != key or work in moving:
                constants = [self.constants[name] for name in self.wirings[work].constants]
                placing = placings[work] = Placing(key, self._slots(work), constants)
            bound += zip(launches[work.task], placing.slots)  # noqa: B905
        return bound

    def bind_works(self, works: Sequence[Work]) -> Stage:
        place, varying, runners = self.place, self.schedule.varying, self.layout.runners
        fixed = [work for work in works if work not in varying]
        if place.weaves and LONG_RUN <= len(works) > len(fixed):
            runner = runners.get(works[0]) or place.bind(self._launches(fixed))
            runners |= {works[0]: runner} if fixed else {}  # programs that share one take turns
            is_new = [work in varying for work in works for _ in self.plans[work.task].launches]
            return launching(
                place.bind_between(runner, self._launches([w for w in works if w in varying]), is_new)
            )
        constants = self.schedule.constants if len(fixed) == len(works) else self.constants
        held, bound = (constants, [self.plans[work.task] for work in works]), self._launches(works)
        bind = place.bind_checked if self.waits_for_complaints else place.bind_repeated
        return launching(bind(bound, held)) if bound else lambda _addresses, _arrays: None

    def bind_call(self, step: Call) -> Stage:
        """For a front end that makes foreign nodes."""
        raise NotImplementedError

    def run(self, arrays: Sequence[Any], addresses: Sequence[int], numbers: Sequence[Any] = ()) -> list[Any]:
        """From the inputs that it `read`s: the outputs. A saved one is the block that it lies in."""
        if variables := self.lowered.variables:
            words = [_bits(numbers[scalar.index], dtype, real) for scalar, dtype, real in variables.values()]
            arrays, addresses = [*words, *arrays], [*words, *addresses]
        held = self.execute(arrays, addresses)
        return [held[slot] for slot in self.outputs]
