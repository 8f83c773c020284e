"""What a worker is asked to prepare, and how it times one round of that."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

OURS, OTHER, EAGER = "dparrays", "other checkout", "Eager"


class Job(NamedTuple):
    engine: str
    case: str
    device: str
    dtype: str
    threads: int
    folder: str  # that the engines of one case share


class Trial(NamedTuple):
    """An engine that is ready. The keys are variants, such as the memory orders "first" and "last"."""

    one_round: Callable[[], dict[str, float]]
    results: dict[str, np.ndarray]


def as_tensor(result):
    return torch.as_tensor(result.asnumpy() if hasattr(result, "sycl_queue") else result).detach()


def digest(result):
    """Enough of a result to check it by, whatever its kind of array and its strides."""
    values = as_tensor(result).flatten()
    return values[:: len(values) // 100_003 | 1].float().cpu().numpy().copy()


def relative_difference(found, expected):
    return (
        np.abs(found - expected).max() / np.abs(expected).max() if found.shape == expected.shape else np.inf
    )


def timed(calls, timer, to_result=lambda y: y):
    """On a GPU the third result is checked: by then an engine has tuned itself, and replays CUDA graphs."""
    results = {}
    for variant, call in calls.items():
        for _ in range(0 if timer is on_cpu else 2):
            call()
        results[variant] = digest(to_result(call()))
    return Trial(lambda: {variant: timer(call) for variant, call in calls.items()}, results)


def milliseconds(call, count=1):
    """The mean of calls that have no wait between them."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return 1e3 * (time.perf_counter() - start) / count


def on_cpu(call):
    """The first call warms the caches and wakes the threads. It counts only if it is too long to care."""
    if (first := milliseconds(call)) > 100:
        return first
    times = [milliseconds(call)]
    while sum(times) < 20:
        times.append(milliseconds(call))
    return statistics.median(times)


def queued(call):
    return milliseconds(call, max(3, math.ceil(60 / milliseconds(call))))


def between_events(call):
    """A GPU's own time, from a cold L2 cache."""
    evictor = torch.ones(32 << 20, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]
    for start, stop in events:
        torch.cuda._sleep(2_000_000)  # lets the host run ahead
        evictor.sum()  # only reads, so it leaves nothing to write back
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in events)
