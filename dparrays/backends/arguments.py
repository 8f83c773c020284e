"""A launch's arguments as the words that a driver reads. A repeat only fills in the addresses that changed.

A model binds hundreds of launches for each new size, so every step here counts.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..language.complaints import Report
from ..planning.launch import Form, Launch
from .place import Bound


class Format(NamedTuple):
    """How the arguments of one `Form` become bytes. The last four list positions of arguments."""

    packer: struct.Struct
    offsets: list[int]  # in bytes
    varying: list[int]  # the tensors and variables
    tensors: list[int]
    singles: list[int]
    reports: list[int]


@functools.lru_cache(maxsize=1024)
def _format(form: Form, real: str) -> Format:
    codes = [real if issubclass(kind, float) else "q" for kind in form.kinds]
    offsets = [struct.calcsize("".join(codes[:i]) + "0" + code[0]) for i, code in enumerate(codes)]
    singles = [] if real == "d" else form.find(float)
    return Format(
        struct.Struct("".join(codes)), offsets, form.varying, form.tensors, singles, form.find(Report)
    )


def lay_out(launch: Launch, packed: bool) -> tuple[Format, bytes]:
    """Whole words, with zeros for the addresses.

    If `packed`, a float32 takes four bytes, as in a C struct. Otherwise every argument takes eight.
    """
    notes, key = vars(launch), "packed words" if packed else "words"  # like a cached property
    if key not in notes:
        values = list(launch.leaves)
        form = _format(launch.form, "d" if launch.real == "float64" else "f" if packed else "f4x")
        for i in form.varying:
            values[i] = 0
        for i in form.singles:
            values[i] = ctypes.c_float(values[i]).value  # `struct` refuses to round to infinity
        notes[key] = form, form.packer.pack(*values) + bytes(8 - form.packer.size % 8)
    return notes[key]  # type: ignore[no-any-return]


class Addresses:
    """Where each of a run's addresses goes: `target[key] = address + skip`, for each user of its slot."""

    def __init__(self) -> None:
        self.users: defaultdict[int, list[tuple[Any, int, int]]] = defaultdict(list)
        self.filled: tuple[int, ...] = ()

    @functools.cached_property
    def pick(self) -> Any:
        """Gives a tuple of the addresses that have users, in their order."""
        slots = list(self.users)
        return operator.itemgetter(*slots) if len(slots) > 1 else lambda given: tuple(given[s] for s in slots)

    def fill(self, addresses: Sequence[int]) -> None:
        picked = self.pick(addresses)
        if picked == self.filled:
            return
        before, self.filled = self.filled or (None,) * len(picked), ()  # in case of an interrupt
        for users, address, old in zip(self.users.values(), picked, before):  # noqa: B905
            if address != old:
                for target, key, skip in users:
                    target[key] = address + skip
        self.filled = picked


class JoinedWords:
    """The arguments of many launches in one array. It takes no Python object for an address."""

    def __init__(self, launches: Sequence[Bound]) -> None:
        laid = [lay_out(launch, packed=False) for launch, _ in launches]
        self.words = np.frombuffer(bytearray().join([data for _, data in laid]), np.uint64)
        starts = itertools.accumulate([len(data) // 8 for _, data in laid], initial=0)
        self.parts = [*zip([form for form, _ in laid], starts, strict=False)]  # of each launch, in words
        self.places = np.array([start + i for form, start in self.parts for i in form.varying], np.intp)
        pairs = itertools.chain.from_iterable([slots for _, slots in launches])
        numbers = np.fromiter(itertools.chain.from_iterable(pairs), np.int64, 2 * len(self.places))
        self.slots, self.skips = numbers[::2].copy(), numbers[1::2].astype(np.uint64)

    def fill(self, addresses: Sequence[int]) -> None:
        self.words[self.places] = np.array(addresses, np.uint64)[self.slots] + self.skips
