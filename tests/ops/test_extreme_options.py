"""Below the limits on windows, strides, dilations and paddings, cost follows the arrays' sizes."""

import gc
import time

import numpy as np
import pytest

import dparrays as dpa
from dparrays.planning.plan import DeviceInfo
from dparrays.runtime import operation
from tests.backends.imagined import ARC, HOPPER, ImaginedPlace, run_on
from tests.ops.extreme_options import cases
from tests.support import FULL, assert_close, on_device, python, results_of

CPU = DeviceInfo("CPU", "cpu", 8, 64, 1 << 20, True, 8192, 256 << 10, 16)
MOST_BYTES, MOST_SECONDS = 16 << 20, 2


class PlannedError(Exception):
    """Ends a call before anything is compiled."""


@pytest.mark.parametrize("device", [CPU, HOPPER, ARC], ids=lambda device: device.name)
def test_every_kernel_plans_quickly_and_with_little_scratch(device, monkeypatch, request):
    def check(call, *_):
        assert time.process_time() - start < MOST_SECONDS, f"{kernel} for {case}"
        assert call.plan.scratch_bytes + len(call.plan.tables) < MOST_BYTES, f"{kernel} for {case}"
        raise PlannedError

    gc.freeze()  # collecting among earlier tests' objects would count as planning
    request.addfinalizer(gc.unfreeze)
    run_on(ImaginedPlace(device), monkeypatch)
    monkeypatch.setattr(operation, "Program", check)
    for case in cases(0, 2000 if FULL else 150):
        for kernel in case.kernels():
            start = time.process_time()
            with dpa.use_kernel(kernel), pytest.raises(PlannedError):
                case.function(*case.arrays, **case.options)


@pytest.mark.parametrize("seed", range(8 if FULL else 1))
def test_results_match_the_reference_under_a_cap_on_time_and_memory(seed):
    """In a process of its own, which can be stopped."""
    run = python("-m", "tests.programs.extreme_options", seed, 10, *["every"] * FULL)
    assert run.stdout.endswith("all match\n")


def test_positions_that_would_wrap_around_in_32_bits():
    x, weight = np.ones((1, 2, 8), "float32"), np.ones((2, 2, 3), "float32")
    for y in results_of(dpa.conv, on_device(x), weight, stride=2**32, padding=2**32):
        assert_close(y, [[[0, 6, 0]] * 2])
