"""Makes a program's constants, such as folded and packed weights, and keeps only those that its runs read."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.place import Place
from ..planning.plan import COUNTERS
from .steps import Lowered

_KEPT_BYTES = 64 << 10  # of what only leads to other constants, so that it is made once for all of them


@dataclass(eq=False)
class Constant:
    owner: Any
    address: int


# By device and name, which says how it is made and from what. So all the graphs of a model share them.
_shared: weakref.WeakValueDictionary[tuple[Hashable, str], Constant] = weakref.WeakValueDictionary()


def make_constants(
    names: Iterable[str], lowered: Lowered, place: Place, given: Mapping[str, int]
) -> dict[str, Constant]:
    """`given` has the addresses of the inputs and the tables."""

    def make(name: str) -> Constant:
        if known := _shared.get((place.device, name)):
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
        _shared.update({(place.device, other): held[other] for other in written})
        return held[name]

    small: list[Constant] = []
    return {name: make(name) for name in names}
