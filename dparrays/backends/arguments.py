"""A launch's arguments as the words that a driver reads."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from ..layout import Tensor
from ..planning.plan import Launch, Variable
from .place import Slot


class Arguments:
    """Laid out once, so that a repeat only fills in the addresses."""

    def __init__(self, launch: Launch, slots: Sequence[Slot], packed: bool) -> None:
        """If `packed`, a float32 takes four bytes, as in a C struct. Otherwise every argument takes eight."""
        real = "d" if launch.real == "float64" else "f" if packed else "f4x"
        data, varying = bytearray(), []
        self.offsets = []
        for leaf in launch.leaves:
            form = real if isinstance(leaf, float) else "q"
            data += bytes(-len(data) % struct.calcsize(form))
            self.offsets.append(len(data))
            if isinstance(leaf, (Tensor, Variable)):
                varying.append(len(data) // 8)
                leaf = 0
            data += struct.pack(form, ctypes.c_float(leaf).value if form[0] == "f" else leaf)
        self.size = len(data)
        self._memory = (ctypes.c_uint64 * (self.size // 8 + 1)).from_buffer_copy(data + bytes(8))
        self.address, self.words = (
            ctypes.addressof(self._memory),
            memoryview(self._memory).cast("B").cast("Q"),
        )
        self.places = [(word, *slot) for word, slot in zip(varying, slots, strict=True)]

    def fill(self, addresses: Sequence[int]) -> None:
        words = self.words
        for word, slot, skip in self.places:
            words[word] = addresses[slot] + skip
