"""Makes a program's constants, such as folded and packed weights, and keeps only those that its runs read."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..backends.place import Place
from ..planning.plan import COUNTERS
from .steps import Lowered

_KEPT_BYTES = 64 << 10  # of what only leads to other constants, so that it is made once for all of them


@dataclass(eq=False)
class Constant:
    owner: Any
    address: int


# By name. Programs for the same frozen inputs share one, whatever the sizes of their other inputs.
Store: TypeAlias = "weakref.WeakValueDictionary[str, Constant]"


def make_constants(
    names: Iterable[str], lowered: Lowered, place: Place, given: Mapping[str, int], store: Store
) -> dict[str, Constant]:
    """`given` has the addresses of the inputs and the tables."""

    def make(name: str) -> Constant:
        if known := store.get(name):
            return known
        maker = lowered.makers[name]
        written = {other for other in (name, *maker.buffers) if lowered.makers.get(other) is maker}
        held = {read: make(read) for read in maker.buffers - written if read in lowered.makers}
        if COUNTERS in maker.buffers:
            held[COUNTERS] = Constant(*place.upload_lasting(np.zeros(lowered.counter_bytes, np.uint8)))
        for new in (maker.buffers | written) - held.keys() - given.keys():
            held[new] = Constant(*place.allocate_lasting(lowered.sizes[new]))
        addresses = {**given, **{other: constant.address for other, constant in held.items()}}
        slots = [[(0, addresses[buffer] + skip) for buffer, skip in each.spots] for each in maker.placed]
        if slots:
            place.bind([(each.launch, spots) for each, spots in zip(maker.placed, slots, strict=True)])([0])
        place.synchronize()  # before what it read is freed, and for runs on other streams
        small.extend(held[other] for other in written if lowered.sizes[other] <= _KEPT_BYTES)
        store.update({other: held[other] for other in written})
        return held[name]

    small: list[Constant] = []
    return {name: make(name) for name in names}
