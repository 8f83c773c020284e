"""Timing on a noisy machine: alternate between the rivals, and take medians."""

import statistics
import time

ROUND_SECONDS = 0.12
SETTLE_SECONDS = 0.03  # both libraries' threads spin for a while after their work


def median_times(calls, rounds):
    """The median milliseconds of each call, over alternating rounds."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                times.append(time.perf_counter() - start)
    return [1e3 * statistics.median(times) for times in samples]
