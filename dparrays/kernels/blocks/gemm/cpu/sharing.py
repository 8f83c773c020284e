"""How many cores share a product, and how long the busiest takes.

A task is a block of rows by one panel, and a core takes a run of tasks that go along the panels. Small blocks
fill more cores, but each fetches the panel again. Narrow panels do too, but each prepares the block again.
"""

from __future__ import annotations

from typing import NamedTuple

from .....planning.plan import DeviceInfo, Plan, ceil_div, round_up
from .kernel import Microkernel, time_of_a_multiply_add

# In vector multiply-adds, as all times here are.
_WAKING, _LEAST_SHARE = 150_000, 10_000  # that pay for waking other cores, and then for each one of them
FETCH_TIME = 6  # of a vector from the shared cache, beyond what the multiply-adds hide
_NARROWING_GAIN = 1.1  # for which another tile is worth compiling, and the weights worth packing again


def cores_for(plan: Plan, multiply_adds: int, fewest: int = 1) -> int:
    """A tiny product stays on one core, so that a program of such work runs in the calling thread."""
    if multiply_adds > _WAKING:
        return plan.workers(multiply_adds // _LEAST_SHARE)
    return plan.workers(fewest if multiply_adds >= fewest * _LEAST_SHARE else 1)


class Product(NamedTuple):
    groups: int
    depth: int  # rows of a panel
    columns: int  # of a group
    cores: int

    def time(self, shape: Microkernel, blocks: int, height: int, preparing: float) -> float:
        """For so many blocks of at most `height` rows, each of which takes `preparing` for every row."""
        panels, vectors = ceil_div(self.columns, shape.nr), self.depth * shape.vectors
        tasks = ceil_div(self.groups * blocks * panels, self.cores)  # of the busiest core
        multiplying = round_up(height, shape.heights[-1]) * time_of_a_multiply_add(shape.vectors)
        fetching = min(tasks, panels) * FETCH_TIME
        return vectors * (tasks * multiplying + fetching) + ceil_div(tasks, panels) * height * preparing

    def shapes(self, usual: Microkernel, device: DeviceInfo) -> list[tuple[Microkernel, float]]:
        """With the factor by which each must be quicker. A panel's row fills a cache line at the least."""
        is_coarse = device.vector_bytes == 64 and self.cores > 2 * self.groups * ceil_div(
            self.columns, usual.nr
        )
        narrower = [vectors for vectors in (2, 1) if is_coarse and vectors < usual.vectors]
        return [(usual, 1), *((usual._replace(heights=(8, 4), vectors=v), _NARROWING_GAIN) for v in narrower)]
