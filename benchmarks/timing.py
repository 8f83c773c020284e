"""Timing on a noisy machine: alternate between the rivals, and take medians."""

import statistics
import time

ROUND_SECONDS = 0.12
SETTLE_SECONDS = 0.05  # every library's threads spin for a while after their work


def one_round(call):
    """The seconds of each of a few calls."""
    time.sleep(SETTLE_SECONDS)
    call()
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline:
        call()
        times.append(time.perf_counter() - start)
    return times


def median_times(calls, rounds):
    """The median milliseconds of each call, over alternating rounds."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            times += one_round(call)
    return [1e3 * statistics.median(times) for times in samples]
