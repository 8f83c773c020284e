"""A graph after its passes and its lowering: all that the programs for its different sizes share."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from ..backends.cache import no_collections
from ..backends.place import Place, Runner, Slot
from ..planning import selector
from ..planning.plan import ALIGNMENT, COUNTERS, SCRATCH, round_up
from ..runtime.executable import Slots, Stage
from .arena import find_lodgers, plan_arena, plan_tight_arena
from .builder import Graph
from .constants import Constant
from .lowering import lower
from .passes import optimize
from .steps import Call, Work
from .symbols import any_symbolic, resolver, sizes_in
from .tasks import Planned, Spot, Task

ARENA, SAVED = "arena", "saved"  # with a number, the names of a run's blocks of memory
LONG_RUN = 8  # tasks that no size changes, which are worth binding apart from the others
_SAVED_BLOCKS, _LEAST_BLOCK = 16, 4 << 20
_HEADROOM = 1.25  # of what grows with the sizes, so that slightly larger ones fit the same layout


class Placing(NamedTuple):
    """Where a work's launches find their arrays. That seldom changes with the sizes."""

    key: object  # all that it depends on, but for the layout
    slots: list[list[Slot]]
    constants: list[Constant]  # so that they stay at those addresses


class Layout:
    """Where each buffer lies in a run's blocks of memory, with what has been bound to those places."""

    def __init__(self, schedule: Schedule, capacities: dict[Hashable, int]) -> None:
        lowered, place, slots = schedule.lowered, schedule.place, schedule.slots
        self.capacities, self.counter_bytes = capacities, 0
        sizes: dict[Hashable, int] = {name: capacities.get(n, n) for name, n in schedule.temporaries.items()}
        self.counters: dict[Work, Slot] = {}
        for work in schedule.works:
            sizes[work] = capacities[work.task, SCRATCH]
            self.counters[work] = slots[COUNTERS], self.counter_bytes
            self.counter_bytes += capacities[work.task, COUNTERS]
        largest = sys.maxsize if place.reads_host_memory else place.largest_array
        saved: dict[Hashable, int] = {name: sizes.pop(name) for name in [*sizes] if name in lowered.saved}
        lodgers = find_lodgers(schedule.uses, sizes, saved) if saved else {}
        sizes = {name: size for name, size in sizes.items() if name not in lodgers}
        arenas = {ARENA: (plan_tight_arena if saved else plan_arena)(schedule.uses, sizes, largest)}
        # In several blocks, by their age, so that a backward pass can free some as it goes. Where a buffer
        # ends decides, so that a small one joins the large one before it, and does not keep the next alive.
        block = max(sum(saved.values()) // _SAVED_BLOCKS, _LEAST_BLOCK, 1)
        ends = dict(zip(saved, itertools.accumulate(saved.values()), strict=True))
        for age, names in itertools.groupby(saved, lambda name: ends[name] // block):
            arenas[f"{SAVED} {age}"] = plan_arena([[*names]], saved, largest)
        self.blocks = [((kind, i), size) for kind, arena in arenas.items() for i, size in arena.sizes.items()]
        self.homes = {
            name: (slots[kind, i], at)
            for kind, arena in arenas.items()
            for name, (i, at) in arena.homes.items()
        }
        self.homes |= {name: self.homes[host] for name, host in lodgers.items()}
        self.arena_bytes = sum(arenas[ARENA].sizes.values())
        if (needed := sum(size for _, size in self.blocks)) > place.capacity:
            raise MemoryError(
                f"{place.label} has no room for {needed:,} bytes: it has {place.capacity:,} in all"
            )
        if (
            schedule.growing and place.reads_host_memory
        ):  # so that the pool keeps few; untouched pages are free
            self.blocks = [
                (name, 1 << (size - 1).bit_length() if size and name[0] == ARENA else size)
                for name, size in self.blocks
            ]
        self.placings: dict[Work, Placing] = {}  # the latest of each work
        self.stages: dict[int, Stage] = {}  # those that no size changes
        self.runners: dict[Work, Runner] = {}  # of such works between others, by their stage's first

    def suits(self, needs: dict[Hashable, int]) -> bool:
        capacities = self.capacities
        fits = all(size <= capacities[name] for name, size in needs.items())
        return fits and 2 * sum(needs.values()) + (1 << 20) >= sum(map(capacities.__getitem__, needs))


class Wiring(NamedTuple):
    """What one work's launches read and write, for all the plans that have the same `needs`."""

    starts: dict[str, Spot]  # by the task's own names, with its packed weights
    constants: set[str]
    packed: dict[str, tuple[Work, str]]  # each packed weight's user, and its name there


class Schedule:
    def __init__(
        self, graph: Graph, place: Place, on_host: bool = False, unaligned: Collection[int] = ()
    ) -> None:
        """`on_host` says that its arrays are host arrays, which the place can read.

        `unaligned` lists the inputs that do not start on a multiple of 16 bytes.
        """
        with no_collections():
            optimize(graph)
            self.lowered = lowered = lower(graph, unaligned)
        self.place, self.on_host = place, on_host
        self.context = (
            place,
            place.allowed_part(),
            place.reads_host_memory,
            on_host,
            selector.thread_state.forced,
        )
        own = {name: size for name, size in lowered.sizes.items() if name not in lowered.makers}
        self.returned = {
            y.buffer: y for y in lowered.outputs if y and y.buffer in own and y.buffer not in lowered.saved
        }
        self.resolve_returned = resolver([*self.returned.values()])
        self.temporaries = {name: size for name, size in own.items() if name not in self.returned}
        self.growing = set(sizes_in([*self.temporaries.values()]))
        self.works = [step for step in lowered.steps if isinstance(step, Work)]
        self.users: dict[Task, list[Work]] = {}
        for work in self.works:
            self.users.setdefault(work.task, []).append(work)
        self.uses = [[*step.buffers, step] for step in lowered.steps]
        self.varying = {step for step in lowered.steps if _varies(step)}
        self.moving = {w for w in self.works if any_symbolic(at for _, at in w.starts.values())}
        self.stages = self._stages()
        self.slots = Slots({name: slot for slot, name in enumerate(lowered.variables)})
        self.read: list[int] = []  # the input in each of the slots that follow
        self.finished = self._releases()
        self.constants: dict[str, Constant] = {}  # that every size needs
        self._fixed: dict[Task, Planned] = {}
        self._names: dict[Task, set[str]] = {task: set() for task in self.users}
        self._wirings: dict[tuple[Work, object], Wiring] = {}
        self._layout: Layout | None = None
        for step in lowered.steps:
            self._will_read(step.buffers if isinstance(step, Call) else ())

    def _stages(self) -> list[list[Any]]:
        """A foreign call stands alone. So does a long run that no size changes, unless the place `weaves`."""
        stages: list[list[Any]] = []
        may_grow = False
        for kind, group in itertools.groupby(
            self.lowered.steps, lambda s: s if isinstance(s, Call) else s in self.varying
        ):
            steps = list(group)
            stands_alone = isinstance(kind, Call) or not (kind or len(steps) < LONG_RUN or self.place.weaves)
            if may_grow and not stands_alone:
                stages[-1] += steps
            else:
                stages.append(steps)
            may_grow = not stands_alone
        return stages

    def _releases(self) -> dict[int, Stage]:
        """What follows a stage, to drop the foreign results that nothing reads any more."""
        last = {name: at for at, steps in enumerate(self.stages) for step in steps for name in step.buffers}
        kept, finished = {y.buffer for y in self.lowered.outputs if y}, defaultdict[int, list[int]](list)
        for name in (y.buffer for step in self.lowered.steps if isinstance(step, Call) for y in step.results):
            finished[last[name]] += [self.slots[name]] * (name not in kept)
        return {at: functools.partial(_release, slots) for at, slots in finished.items()}

    def _will_read(self, buffers: Sequence[str]) -> None:
        for name in buffers:
            if name in self.lowered.inputs and name not in self.slots:
                self.slots[name] = len(self.lowered.variables) + len(self.read)
                self.read.append(self.lowered.inputs[name])

    def plan(self, task: Task, values: Sequence[Any]) -> Planned:
        return task.plan(values, self.place, self.on_host, self.context)

    def plan_steps(self, values: Sequence[Any]) -> dict[Task, Planned]:
        """Only tasks with symbolic sizes are looked at again. A run gets only inputs that it reads."""
        plans = {task: self._fixed.get(task) or self.plan(task, values) for task in self.users}
        for task, planned in plans.items():
            if not task.places:
                self._fixed[task] = planned
            if new := planned.names - self._names[task]:
                self._names[task] |= new
                self._will_read(
                    [work.starts[n][0] for work in self.users[task] for n in sorted(new & work.starts.keys())]
                )
        return plans

    def wiring(self, work: Work, planned: Planned) -> Wiring:
        """A packed weight's name says what it is made from, and how."""
        if known := self._wirings.get((work, planned.needs)):
            return known
        starts, packed, lowered = dict(work.starts), {}, self.lowered
        for local, packing in planned.packings.items():
            buffer, at = starts[packing.source]
            strides = next(x.strides for x in work.task.numbers[0] if x.name == packing.source)
            name = f"packed {packing.key} {lowered.contents.get(buffer, buffer)} {at} {strides}"
            starts[local], packed[name] = (name, 0), (work, local)
        constants = {starts[local][0] for local in planned.names & starts.keys()}
        constants = {name for name in constants if name in packed or name in lowered.makers}
        return self._wirings.setdefault((work, planned.needs), Wiring(starts, constants, packed))

    def layout_for(self, plans: dict[Task, Planned], values: Sequence[Any]) -> Layout:
        needs: dict[Hashable, int] = {size: values[size.place] for size in self.growing}
        fixed: dict[Hashable, int] = {}
        for task, planned in plans.items():
            sizes = needs if task.places else fixed
            sizes[task, SCRATCH], sizes[task, COUNTERS] = planned.scratch_bytes, planned.counter_bytes
        if not (self._layout and self._layout.suits(needs)):
            roomy = {name: round_up(int(size * _HEADROOM), ALIGNMENT) for name, size in needs.items()}
            if self._layout and any(size > self._layout.capacities[name] for name, size in needs.items()):
                roomy = {name: max(size, self._layout.capacities[name]) for name, size in roomy.items()}
            try:
                self._layout = Layout(self, fixed | roomy)
            except MemoryError:
                self._layout = Layout(self, fixed | needs)
        return self._layout


def _release(slots: list[int], _addresses: list[int], arrays: list[Any]) -> None:
    for slot in slots:
        arrays[slot] = None


def _varies(step: Work | Call) -> bool:
    if isinstance(step, Call):
        return bool(sizes_in([step.operands, step.results, step.node.target]))
    return bool(step.task.places) or any_symbolic(at for _, at in step.starts.values())
