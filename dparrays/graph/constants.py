"""Makes a program's constants, such as folded and packed weights, and keeps only those that its runs read."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backends.place import Place
from ..planning.plan import COUNTERS, SCRATCH, TABLES
from .tasks import Placed, Planned, Spot, upload_tables


@dataclass(eq=False)
class Constant:
    owner: Any
    address: int


class Maker(NamedTuple):
    sizes: dict[str, int]  # of the constants that it makes
    parts: Sequence[tuple[Planned, list[Placed], Mapping[str, Spot]]]  # launches, and where their arrays lie

    @property
    def reads(self) -> set[str]:
        used = (
            starts.get(name)
            for _, launches, starts in self.parts
            for _, spots in launches
            for name, _ in spots
        )
        return {spot[0] for spot in used if spot} - self.sizes.keys()


# By device and name, which says how it is made and from what. So all the graphs of a model share them.
_shared: weakref.WeakValueDictionary[tuple[Hashable, str], Constant] = weakref.WeakValueDictionary()


class Constants:
    """Some that are wanted, and the makers that still have to run for them, in order."""

    def __init__(self, place: Place, names: Iterable[str], maker_of: Callable[[str], Maker | None]) -> None:
        """`maker_of` gives None for an input."""
        self.place, self.wanted, self.held = place, set(names), dict[str, Constant]()
        self.makers: list[Maker] = []
        seen, pending = set[str](), list[str | Maker](sorted(self.wanted))
        while pending:
            if isinstance(name := pending.pop(), Maker):
                self.makers.append(name)
            elif known := _shared.get((place.device, name)):
                self.held[name] = known
            elif name not in seen and (maker := maker_of(name)):
                seen.update(maker.sizes)
                pending += maker, *sorted(maker.reads)

    def make(self, inputs: Mapping[str, int]) -> None:
        """From the inputs at these addresses. Then all that are `wanted` are `held`."""
        place, held = self.place, self.held
        upload_tables(place, [planned for maker in self.makers for planned, _, _ in maker.parts])
        readers = Counter(name for maker in self.makers for name in maker.reads)
        for maker in self.makers:
            made = {name: Constant(*place.allocate_lasting(size)) for name, size in maker.sizes.items()}
            addresses = {name: held[name].address if name in held else inputs[name] for name in maker.reads}
            for part in maker.parts:
                self._launch(*part, addresses | {name: constant.address for name, constant in made.items()})
            for name, constant in made.items():
                held[name] = _shared.setdefault((place.device, name), constant)
            readers.subtract(maker.reads)
            for name in (name for name in maker.reads if not readers[name] and name not in self.wanted):
                held.pop(name, None)

    def _launch(
        self,
        planned: Planned,
        launches: list[Placed],
        starts: Mapping[str, Spot],
        addresses: Mapping[str, int],
    ) -> None:
        place, used = self.place, {name for _, spots in launches for name, _ in spots}
        scratch = place.allocate_lasting(planned.scratch_bytes) if SCRATCH in used else (None, 0)
        counters = (
            place.upload_lasting(np.zeros(planned.counter_bytes, np.uint8))
            if planned.counter_bytes
            else (None, 0)
        )
        at = {name: addresses[starts[name][0]] + starts[name][1] for name in used & starts.keys()}
        at |= {SCRATCH: scratch[1], COUNTERS: counters[1], TABLES: planned.uploaded[1]}
        if launches:
            place.bind(
                [(launch, [(0, at[name] + skip) for name, skip in spots]) for launch, spots in launches]
            )([0])
        place.synchronize()  # before what it read is freed, and for runs on other streams
