"""How work items find their part of a launch.

A CPU kernel claims its tasks, so that a quick core takes over from a slow or busy one:

    start, stop = first_tasks(item, tasks)      # `tasks` is `plan.tasks` or `streaming_tasks`
    while start < stop:
        ...                                     # the tasks from `start` up to `stop`
        start, stop = next_tasks(item, tasks, start)

The tasks are cut into parts, and each worker owns a run of consecutive parts. It counts them off in a cache
line of its own, which nobody else touches before running out of work. Then it helps the workers 1, 2, 4, ...
places on, so that ending a launch takes log2(workers) reads. With one part each, nothing is counted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from ... import language as lang
from ...language import Kernel, NdItem, Pointer, Records
from ...language._hardware import CHUNK_BYTES
from ...layout import Tensor
from ...planning.deferral import greater, lesser
from ...planning.plan import COUNTERS_IN_A_LINE, Plan, Tasks
from ...planning.plan import Address as Address

Pointers = TypeVar("Pointers", bound=tuple[Any, ...])
_WAKING_ELEMENTS = 40_000  # that a core streams in the time that another takes to wake
_FEWEST_ELEMENTS = 2048  # for each worker: they all wake at once, so a further one costs little
_MOST_PARTS = 16  # for each worker of a streaming kernel: the last ones then end within a sixteenth


@lang.unrolled
def _share(index: int, shares: int, count: int) -> tuple[int, int]:
    """The start and stop of one of so many even shares of `range(count)`."""
    return count * index // shares, count * (index + 1) // shares


@lang.unrolled
def _share_holding(member: int, shares: int, count: int) -> int:
    return ((member + 1) * shares - 1) // count


@lang.device_func
def my_tasks(item: NdItem, tasks: int) -> tuple[int, int]:
    """The start and stop of this worker's even share, for kernels that cannot claim their tasks."""
    return _share(item.get_global_id(0), item.get_global_range(0), tasks)


@lang.device_func
def first_tasks(item: NdItem, tasks: Tasks) -> tuple[int, int]:
    """The start and stop of this worker's first part, which no other worker takes."""
    part, stop = _share(item.get_global_id(0), tasks.workers, tasks.parts)
    return _share(part, tasks.parts, tasks.count) if part < stop else (0, 0)


@lang.device_func
def next_tasks(item: NdItem, tasks: Tasks, last_start: int) -> tuple[int, int]:
    """The start and stop of another part, or an empty range at the end."""
    worker, workers = item.get_global_id(0), tasks.workers
    if tasks.parts <= workers:
        return 0, 0
    last_part = _share_holding(last_start, tasks.parts, tasks.count)
    distance = (_share_holding(last_part, workers, tasks.parts) + workers - worker) % workers
    while distance < workers:
        owner = (worker + distance) % workers
        (first, stop), claimed = (
            _share(owner, workers, tasks.parts),
            tasks.claimed + owner * COUNTERS_IN_A_LINE,
        )
        if first + 1 + lang.atomic_load(claimed) < stop:  # to look leaves the line in its owner's cache
            part = first + 1 + lang.atomic_add(claimed)
            if part < stop:
                return _share(part, tasks.parts, tasks.count)
        distance = max(2 * distance, 1)
    return 0, 0


def claiming(name: str, run_task: Callable[..., None]) -> Kernel:
    """A kernel of `(tasks, operands)` that calls `run_task(task, worker, *operands)` for those it claims."""

    def claim_tasks(item: NdItem, tasks: Tasks, operands: tuple[Any, ...]) -> None:
        start, stop = first_tasks(item, tasks)
        while start < stop:
            for task in range(start, stop):
                run_task(task, item.get_global_id(0), *operands)
            start, stop = next_tasks(item, tasks, start)

    claim_tasks.__name__ = name
    return lang.kernel(claim_tasks)


def streaming_tasks(plan: Plan, count: int, elements: int) -> Tasks:
    """For tasks of any size that stream so many elements in all. A small launch needs no counters."""
    wakings = elements // _WAKING_ELEMENTS
    pays = lesser(wakings // 2, 1)  # for waking another core, and then waiting for it
    wanted = pays * (elements // _FEWEST_ELEMENTS)
    workers = lesser(greater(wanted, 1), plan.device.compute_units)
    return plan.tasks(count, workers, parts=workers * greater(lesser(wakings // workers, _MOST_PARTS), 1))


def vector_lanes(axis: int, *tensors: Tensor | None) -> int:
    """For a GPU: a chunk of the first tensor's elements if all allow that along the axis, else one."""
    given = [tensor for tensor in tensors if tensor]
    lanes = min(CHUNK_BYTES // given[0].itemsize, 8)
    return lanes if all(tensor.has_vectors(axis, lanes) for tensor in given) else 1


@lang.unrolled
def moved(pointers: Pointers, elements: int) -> Pointers:
    """Pointers into arrays with the same strides, advanced together."""
    rebuild = getattr(type(pointers), "_make", tuple)
    return cast(
        "Pointers", rebuild(p + elements if isinstance(p, (Pointer, Records)) else p for p in pointers)
    )


@lang.unrolled
def length_of(lengths: Pointer, sequence: int, s: Any) -> int:
    """`s` has the stride of the `lengths`, and the `steps` to which they are clamped."""
    length: int = lang.clamp(lengths[sequence * s.lengths], 0, s.steps)
    return length
