"""Runs a user's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..language.functions import Kernel
from ..language.ranges import NdRange, Range
from ..planning.selector import thread_state
from ..runtime import user_calls


def call_kernel(kernel_fn: Kernel, index_space: Range | NdRange, *kernel_args: Any) -> None:
    """Run a kernel once for each item of `index_space`, on the device that its arrays are on.

    Arguments are dpnp, NumPy, CuPy or PyTorch arrays with any strides, numbers, tuples of these, and
    `LocalAccessor`s. Numbers and sizes are run-time values: new ones compile nothing. The launch follows
    the work already queued for the arrays. It has ended on return, except on NVIDIA's GPUs, where it is
    queued on the current stream. Inside a `jit` function it is one more launch of the program.

    >>> import numpy as np, dparrays.lang as dl
    >>> @dl.kernel
    ... def scale(item, x, factor):
    ...     x[item.get_id(0)] *= factor
    >>> x = np.arange(3, dtype="float32")
    >>> dl.call_kernel(scale, dl.Range(3), x, 0.5)
    >>> x
    array([0. , 0.5, 1. ], dtype=float32)
    """
    if thread_state.tracer:
        thread_state.tracer.call_kernel(kernel_fn, index_space, kernel_args)
    else:
        user_calls.call(kernel_fn, index_space, kernel_args)


def call_kernel_async(
    kernel_fn: Kernel, index_space: Range | NdRange, dependent_events: Sequence[Any], *kernel_args: Any
) -> tuple[Any, Any]:
    """Like `call_kernel`, after `dependent_events`. It returns two events, each with a `wait` method.

    On SYCL devices they are `dpctl.SyclEvent`s, and the kernel has already ended: nothing overlaps it.
    """
    if not isinstance(dependent_events, (list, tuple)) or not all(
        hasattr(e, "wait") for e in dependent_events
    ):
        raise TypeError("dependent_events must be a list of events, which may be empty")
    if thread_state.tracer:
        raise TypeError("a jit function orders its launches itself, and has no events: use call_kernel")
    for earlier in dependent_events:
        earlier.wait()
    event = user_calls.call(kernel_fn, index_space, kernel_args).event()
    return event, event
