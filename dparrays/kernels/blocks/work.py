"""How work items find their part of a launch."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeVar, cast

from ...language import NdItem, Pointer, Records, atomic_add, clamp, device_func, unrolled
from ...language._hardware import CHUNK_BYTES
from ...layout import Tensor

Address: TypeAlias = Any  # a field that is a `Tensor` on the host, and a `Pointer` in a kernel
Pointers = TypeVar("Pointers", bound=tuple[Any, ...])
_WAKING_ELEMENTS = 40_000  # that a core streams in the time that another takes to wake


@device_func
def my_tasks(item: NdItem, tasks: int) -> tuple[int, int]:
    """The start and stop of this worker's run of consecutive tasks."""
    worker, workers = item.get_global_id(0), item.get_global_range(0)
    return tasks * worker // workers, tasks * (worker + 1) // workers


@device_func
def claim_task(item: NdItem, claimed: Pointer, tasks: int) -> int:
    """The next of `my_tasks`, then of another worker's, and at last `tasks`: cores differ in speed.

    `claimed` is `plan.counters`, one for each worker.
    """
    worker, workers = item.get_global_id(0), item.get_global_range(0)
    for turn in range(workers):
        owner = (worker + turn) % workers
        task = tasks * owner // workers + atomic_add(claimed + owner)
        if task < tasks * (owner + 1) // workers:
            return task
    return tasks


def worth_waking(tasks: int, elements: int) -> int:
    """At most how many CPU workers should share tasks that stream so many elements."""
    return min(tasks, 1 + elements // _WAKING_ELEMENTS)


def vector_lanes(axis: int, *tensors: Tensor | None) -> int:
    """For a GPU: a chunk of the first tensor's elements if all allow that along the axis, else one."""
    given = [tensor for tensor in tensors if tensor]
    lanes = min(CHUNK_BYTES // given[0].itemsize, 8)
    return lanes if all(tensor.has_vectors(axis, lanes) for tensor in given) else 1


@unrolled
def moved(pointers: Pointers, elements: int) -> Pointers:
    """Pointers into arrays with the same strides, advanced together."""
    rebuild = getattr(type(pointers), "_make", tuple)
    return cast(
        "Pointers", rebuild(p + elements if isinstance(p, (Pointer, Records)) else p for p in pointers)
    )


@unrolled
def length_of(lengths: Pointer, sequence: int, s: Any) -> int:
    """`s` has the stride of the `lengths`, and the `steps` to which they are clamped."""
    length: int = clamp(lengths[sequence * s.lengths], 0, s.steps)
    return length
