"""Compares tuned kernels with `reference` on extreme options, and stops at a cap on memory."""

import re
import sys
from pathlib import Path

import numpy as np

import dparrays as dpa
from tests.ops.extreme_options import cases
from tests.support import assert_close, on_device

MOST_KIB = 3 << 20


def peak_kib():
    """`getrusage` would count the memory of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def results(case, kernel):
    arrays = list(map(on_device, case.arrays))
    with dpa.use_kernel(kernel):
        found = case.function(*arrays, **case.options)
    found = [found.x, found.weight] if isinstance(found, dpa.Gradients) else [found]
    found = [np.nan_to_num(dpa.asnumpy(each), nan=1e9, neginf=-9) for each in found if each is not None]
    assert peak_kib() < MOST_KIB, f"{kernel} is greedy for {case}"
    return found


seed, count = map(int, sys.argv[1:3])
for case in cases(seed, count):
    print(case, flush=True)
    expected, tuned = results(case, "reference"), case.kernels(on_device)[:-1]
    for kernel in tuned if "every" in sys.argv else tuned[:1]:
        for found, wanted in zip(results(case, kernel), expected, strict=True):
            assert_close(found, wanted, context=f"from {kernel} for {case}")
print("all match")
