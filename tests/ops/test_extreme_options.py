"""Below the limits on windows, strides, dilations and paddings, cost follows the arrays' sizes."""

import sys

import numpy as np
import pytest

import dparrays as dpa
from dparrays.planning.plan import DeviceInfo
from dparrays.runtime import operation
from tests.backends.imagined import ARC, HOPPER, ImaginedPlace, run_on
from tests.ops.extreme_options import cases
from tests.support import FULL, assert_close, on_device, python, results_of

CPU = DeviceInfo("CPU", "cpu", 8, 64, 1 << 20, True, 8192, 256 << 10, 16)
MOST_BYTES, MOST_CALLS, MOST_ITEMS = 16 << 20, 1 << 20, 1 << 24


class PlannedError(Exception):
    """Ends a call before anything is compiled."""


@pytest.mark.parametrize("device", [CPU, HOPPER, ARC], ids=lambda device: device.name)
def test_every_kernel_plans_little_work_and_scratch(device, monkeypatch):
    def count_call(*_):
        nonlocal calls
        calls += 1

    def check(call, *_):
        plan, context = call.plan, f"{kernel} for {case}"
        assert calls < MOST_CALLS, context
        assert sum(launch.groups * launch.group_size for launch in plan.launches) < MOST_ITEMS, context
        assert plan.scratch_bytes + len(plan.tables) < MOST_BYTES, context
        raise PlannedError

    run_on(ImaginedPlace(device), monkeypatch)
    monkeypatch.setattr(operation, "Program", check)
    for case in cases(0, 2000 if FULL else 150):
        for kernel in case.kernels():
            calls = 0
            sys.settrace(count_call)  # it sees each call of a Python function
            try:
                with dpa.use_kernel(kernel), pytest.raises(PlannedError):
                    case.function(*case.arrays, **case.options)
            finally:
                sys.settrace(None)


@pytest.mark.parametrize("seed", range(8 if FULL else 1))
def test_results_match_the_reference_under_a_cap_on_memory(seed):
    """In a process of its own, which is stopped if a kernel loops over billions of taps."""
    run = python("-m", "tests.programs.extreme_options", seed, *((10, "every") if FULL else [5]))
    assert run.stdout.endswith("all match\n")


def test_positions_that_would_wrap_around_in_32_bits():
    x, weight = np.ones((1, 2, 8), "float32"), np.ones((2, 2, 3), "float32")
    for y in results_of(dpa.conv, on_device(x), weight, stride=2**32, padding=2**32):
        assert_close(y, [[[0, 6, 0]] * 2])
