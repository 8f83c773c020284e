"""What the machine can do at best: a loop of nothing but FMAs, a copy, and an empty launch."""

import ctypes
from typing import NamedTuple

import dpctl.program
import numpy as np

import dparrays as dpa
from dparrays.backends.sycl.launcher import fetch_spirv
from dparrays.lang import fma, kernel, splat
from dparrays.language import load, store, unrolled
from dparrays.layout import Tensor
from dparrays.planning.plan import Launch
from dparrays.planning.selector import Implementation
from dparrays.runtime import Operation

CHAINS, ROUNDS = 12, 1_000_000


class _Sizes(NamedTuple):
    rounds: int


def _plan_fmas(tensors, plan):
    lanes = plan.lanes

    @unrolled
    def begin():
        return tuple(splat(float(chain), lanes) for chain in range(CHAINS))

    @unrolled
    def step(totals, factor):
        return tuple(fma(total, factor, factor) for total in totals)

    @unrolled
    def add_up(totals):
        return sum(totals)

    @kernel
    def fmas(item, x, y, s):
        totals, factor = begin(), load(x, lanes)
        for _ in range(s.rounds):
            totals = step(totals, factor)
        store(y + item.get_global_id(0) * lanes, add_up(totals))

    plan.launch_workers(fmas, plan.device.compute_units, *tensors, sizes=_Sizes(ROUNDS))


def _state_fmas(call):
    return call.required("x"), call.result("y", (call.plan.device.compute_units * call.plan.lanes,))


def fma_call():
    """The call, and its floating-point operations."""
    x = dpa.asarray(np.full(16, 0.5, "float32"), "cpu")
    operation = Operation("fmas", ("x",), _state_fmas, [Implementation("reference", "reference", _plan_fmas)])
    return lambda: operation([x]), 2 * CHAINS * ROUNDS * operation([x])["y"].size


def copy_call(size):
    """Moves `size` bytes, half of them read and half written."""
    x = dpa.asarray(np.ones(size // 8, "float32"), "cpu")
    return lambda: dpa.activate(x)


def bare_submit_call(x):
    """A kernel that does nothing, through dpctl's own waited `submit`, with one item for each core."""

    @kernel
    def nothing(item, x, s):
        pass

    queue = x.sycl_queue
    launch = Launch(nothing, 1, 1, (Tensor("x", "float32", (1,), (1,)),), _Sizes(0), "float32")
    binary = fetch_spirv(launch)
    loaded = dpctl.program.create_program_from_spirv(queue, binary.code).get_sycl_kernel(binary.entry)
    arguments = [x.get_array().usm_data, ctypes.c_int64(0)]
    return lambda: queue.submit(loaded, arguments, [queue.sycl_device.max_compute_units], [1])


def multiplications(case, arrays, result):
    """The floating-point operations of a case that is a product, or else None."""
    if case["op"] == "conv" and case["weight"][1] > 1:
        return 2 * result.size * arrays["weight"][0].size
    if case["op"] == "conv_transpose" and case["groups"] == 1:
        return 2 * arrays["x"].size * arrays["weight"][0].size
    if case["op"].startswith("lstm"):
        weights = arrays["weight_ih"].size + arrays["weight_hh"].size * (case["op"] == "lstm")
        return 2 * int(arrays["lengths"].sum()) * weights
    return None
