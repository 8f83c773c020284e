"""The shape of a work-group, what a compute unit has to give it, and how long its steps take."""

from __future__ import annotations

from typing import NamedTuple

from ......dtypes import itemsize
from ......language._hopper import WARPGROUP, WGMMA_ROWS

MOST_STAGES = 8
_LOCAL_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10  # of a compute unit, and of that for each work-group
_REGISTERS = 1 << 16  # of a compute unit
_FEWEST_FOR_PRODUCER, _MOST_FOR_PRODUCER = 32, 40  # registers of an item: its loop fits the first
_MOST_FOR_CONSUMER = 232  # two consumers and a producer then have 504 of the 512 that there are for three


def _whole_units(registers: int) -> int:
    """The hardware hands them out in eights."""
    return registers // 8 * 8


class Tile(NamedTuple):
    """What the kernel is compiled for."""

    consumers: int  # warpgroups
    strips: int  # of 64 rows, for each consumer
    columns: int
    resident: int  # work-groups on a compute unit, so that one multiplies while another stores
    row_bytes: int = 128  # of one block of k
    dtype: str = "float16"
    split: bool = False  # whether float32 keeps its precision

    @property
    def rows(self) -> int:
        return self.consumers * self.strips * WGMMA_ROWS

    @property
    def depth(self) -> int:
        return self.row_bytes // itemsize(self.dtype)

    @property
    def items(self) -> int:
        return (1 + self.consumers) * WARPGROUP

    @property
    def lags(self) -> bool:
        """Whether a stage is awaited once the next has begun. Otherwise consumers fill each other's gaps."""
        return self.consumers == 1 and not self.split

    @property
    def panel_bytes(self) -> int:
        """Of the weights for one tap and one block of k."""
        return self.columns * self.row_bytes * (1 + self.split)

    @property
    def local_bytes(self) -> int:
        return _LOCAL_BYTES // self.resident - _RESERVED_BYTES

    @property
    def ring_bytes(self) -> int:
        """For the stages. Two mbarriers for each follow."""
        return self.local_bytes - 2 * 8 * MOST_STAGES

    @property
    def registers(self) -> tuple[int, int]:
        """For each item of the producer, and of a consumer.

        A launch gives all items an equal share of the compute unit's registers. The producer needs few, and
        releases the rest for the consumers to claim, whose totals fill them.
        """
        at_launch = _whole_units(_REGISTERS // (self.items * self.resident))
        pool = at_launch * (1 + self.consumers)  # of one item from each warpgroup
        consumer = min(_whole_units((pool - _FEWEST_FOR_PRODUCER) // self.consumers), _MOST_FOR_CONSUMER)
        return min(pool - self.consumers * consumer, _MOST_FOR_PRODUCER), consumer

    @property
    def wgmma_cycles(self) -> float:
        """Of one from local memory, which narrow tiles wait for."""
        return max(self.columns / 2, 16 + self.columns / 4)


def copy_cycles(rows: float, row_bytes: int) -> float:
    """From the L2 cache, while all compute units copy. Short rows take nearly as long as long ones."""
    return rows * max(row_bytes, 90) / 46


def overlapped(*cycles: float, power: float = 4) -> float:
    """Of things that happen at once, but not perfectly. The higher the power, the better."""
    return float(sum([each**power for each in cycles]) ** (1 / power))
