"""dpnp's kinds of array and its asynchronous work, and devices unlike the one at hand."""

import gc
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import dpctl
import dpnp
import numpy as np
import pytest
import torch

import dparrays as dpa
import dparrays.lang as dl
from dparrays import backends
from dparrays.backends import cache, workers
from dparrays.backends.lowering import bridge
from dparrays.backends.sycl import arrays, launcher
from dparrays.kernels.blocks.copy import plan_copy
from dparrays.planning.plan import Plan
from tests import oracles
from tests.lang.test_arrays import relax
from tests.ops import test_avg_unpool, test_conv_transpose, test_group_norm, test_lstm
from tests.ops.test_conventions import EXPECTED, IMAGE_CALLS, WEIGHT, X
from tests.support import assert_close, python


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
@pytest.mark.parametrize("repeats", [1, 100])
def test_the_result_lives_where_x_does(usm_type, repeats):
    queue = dpctl.SyclQueue(property="in_order")
    x = dpnp.asarray(np.tile(X, (repeats, 1, 1, 1)), usm_type=usm_type, sycl_queue=queue)
    y = dpa.group_norm(x, 4)
    assert (type(y), y.usm_type, y.sycl_queue) == (dpnp.ndarray, usm_type, queue)
    assert_close(y[-2:], EXPECTED["group_norm"])
    assert type(dpa.group_norm(x.get_array(), 4)) is dpnp.tensor.usm_ndarray


def test_operands_on_two_queues():
    with pytest.raises(ValueError, match=r"x is on .* weight is on another queue"):
        dpa.conv_transpose(dpa.asarray(X), dpa.asarray(WEIGHT, dpctl.SyclQueue()))


def test_asarray_meets_dpnps_own_arrays():
    x = dpnp.asarray(X)
    assert dpa.asarray(x) is x
    for device in (None, x.sycl_device.filter_string, x.sycl_device, x.device, x.sycl_queue):
        assert dpa.asarray(X, device).sycl_queue == x.sycl_queue
    assert x.sycl_device in dpa.devices()


@pytest.mark.parametrize("length", [-1, 4])
def test_lengths_on_the_device_are_checked(length):
    x, lengths = dpa.asarray(np.ones((2, 3, 1), "float32")), dpnp.asarray([1, 2], dtype="int32")
    weight = np.ones((4, 1), "float32")
    dpa.lstm(x, weight, weight, lengths=lengths)
    lengths[1] = length
    with pytest.raises(ValueError, match=rf"lengths\[1\] is {length}"):
        dpa.lstm(x, weight, weight, lengths=lengths)


def test_work_is_in_order_with_dpnps_and_queued_work_keeps_its_memory():
    x, totals = dpnp.zeros(1 << 21, dtype="float32"), []
    for _ in range(20):
        x += 1
        totals.append(dpa.activate(x, "relu") * 2)  # its memory is dropped while dpnp may still read it
    assert [np.unique(dpa.asnumpy(total)).tolist() for total in totals] == [[2 * i] for i in range(1, 21)]


@pytest.mark.parametrize("move", [np.asarray, dpa.asarray])
def test_threads_share_one_program(move):
    """Each result dies at once, so that all threads compete for the dead ones."""
    inputs, results = [X * np.float32(i) + X[::-1] for i in range(6)], {}
    arrays = list(map(move, inputs))

    def work(i):
        results[i] = [dpa.asnumpy(dpa.group_norm(arrays[i], 4)).copy() for _ in range(100)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, x in enumerate(inputs):
        assert_close(np.stack(results[i]), [oracles.group_norm(x, 4)] * 100)


@pytest.mark.parametrize("op", IMAGE_CALLS)
def test_a_device_that_cannot_read_host_memory(op, pretend):
    pretend(reads_host_memory=False)
    assert_close(IMAGE_CALLS[op](np.asfortranarray(X)), EXPECTED[op])
    out = np.zeros(EXPECTED[op].shape, "float32")[..., ::-1]
    assert_close(IMAGE_CALLS[op](X, out=out), EXPECTED[op])


def test_a_device_without_float64(pretend):
    pretend(has_float64=False)
    with pytest.raises(TypeError, match=r"x is float64, which .* lacks"):
        dpa.group_norm(X.astype(float), 4)
    assert_close(dpa.group_norm(X, 4, [2.0] * 16), 2 * EXPECTED["group_norm"])


@pytest.mark.parametrize(
    ("check", "case"),
    [
        *(
            (test_conv_transpose.test_every_kernel_matches_the_oracle, test_conv_transpose.CASES[i])
            for i in (0, 5, 9)
        ),
        (test_avg_unpool.test_every_kernel_matches_the_oracle, test_avg_unpool.CASES[0]),
        *(
            (test_group_norm.test_every_backward_kernel_matches_autograd, test_group_norm.CASES[i])
            for i in (0, 1)
        ),
        (test_lstm.test_every_kernel_matches_the_oracle, test_lstm.CASES[0]),
    ],
)
def test_a_cpu_with_other_vectors_and_more_cores(check, case, pretend, monkeypatch):
    monkeypatch.setattr("tests.support.FAMILY", "cpu")
    narrower = dpctl.SyclDevice().native_vector_width_float == 16
    pretend(vector_bytes=32 if narrower else 64, compute_units=7, cache_bytes=256 << 10)
    check(case)


def test_the_cache_is_the_systems_where_the_driver_reports_less():
    known = int(subprocess.check_output(["getconf", "LEVEL2_CACHE_SIZE"]))
    assert arrays._cache_bytes(SimpleNamespace(is_cpu=True, global_mem_cache_size=1)) >= min(known, 2 << 20)
    assert arrays._cache_bytes(SimpleNamespace(is_cpu=False, global_mem_cache_size=1)) == 256 << 10


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_host_arrays_are_used_where_they_lie(wrap, monkeypatch):
    memory, seen = np.zeros((2, *X.shape[:3], 2 * X.shape[3]), "float32"), []
    memory[0, ..., ::2] = X
    x, out = (wrap(image[..., ::2]) for image in memory)
    if wrap is np.asarray:
        x.flags.writeable = False
    launch = launcher.BaseLauncher.__call__
    monkeypatch.setattr(
        launcher.BaseLauncher, "__call__", lambda self, given: (seen.extend(given), launch(self, given))
    )
    assert dpa.group_norm(x, 4, out=out) is out
    assert {image.ctypes.data for image in memory} <= set(seen)
    assert_close(memory[1, ..., ::2], EXPECTED["group_norm"])
    assert type(dpa.group_norm(x, 4)) is type(x)


def test_an_array_is_described_anew_once_it_is_reshaped_or_locked():
    x = dpa.asarray(X)
    dpa.activate(x, out=x)
    x.shape = (2, 16, 6, 5)
    assert dpa.activate(x).shape == x.shape
    x.flags.writable = False
    with pytest.raises(ValueError, match="read-only"):
        dpa.activate(x, out=x)


def test_a_launch_that_the_cpu_driver_refuses_is_an_error(monkeypatch):
    for name in ("enqueue", "execute"):
        monkeypatch.setattr(f"dparrays.backends.sycl.opencl.{name}", lambda *_: -5)
    monkeypatch.setattr("dparrays.runtime.operation._programs", {})
    with pytest.raises(RuntimeError, match=r"refused the kernel \w+ \(error -5\)"):
        dpa.activate(X)


def test_a_users_kernel_takes_arrays_of_one_queue():
    x, elsewhere = dpa.asarray(X[0, 0]), dpa.asarray(np.zeros_like(X[0, 0]), dpctl.SyclQueue("cpu"))
    with pytest.raises(ValueError, match=r"kernel relax: .* u is on .* new is on another queue"):
        dl.call_kernel(relax, dl.Range(1, 1), x, elsewhere, 0.2)
    assert not dpa.asnumpy(elsewhere).any()


@pytest.mark.parametrize("warmed", [False, True])
def test_a_pre_fork_server_makes_its_first_call_in_each_worker(warmed):
    script = f"""
import os, torch, dparrays.torch
model, x = torch.compile(torch.nn.ReLU(), backend="dparrays"), torch.tensor([-1.0, 2])
if {warmed}:
    model(x), model(x)
if not os.fork():
    try:
        print(model(x).tolist(), flush=True)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert ("fork before the first call" if warmed else "[0.0, 2.0]") in python("-c", script).stdout


def test_a_cpu_without_fma_calls_no_library_for_it(tmp_path):
    script = """
import numpy as np, dparrays as dpa
print(dpa.linear(np.ones((39, 40), "float32"), np.ones((20, 40), "float32")).min())
"""
    done = python("-c", script, DPARRAYS_CACHE_DIR=str(tmp_path), CL_CONFIG_CPU_TARGET_ARCH="corei7-avx")
    assert done.stdout == "40.0\n"
    entries = [cache.read(path) for path in tmp_path.iterdir()]
    (product,) = (e.binary.code for e in entries if "matmul" in e.signature and " from " in e.toolchain)
    assert not re.search(rb"fma(?!dd|sub)", product)


def test_compiled_helpers_are_let_go(monkeypatch, tmp_path):
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(bridge, "_REMEMBERED_KERNELS", 2)

    def libraries_after(values):
        for value in values:
            dl.call_kernel(filler(value), dl.Range(1), np.zeros(1, "float32"))
        while gc.collect():  # Numba's finalizers free more
            pass
        return sum(type(each).__name__ == "SPIRVCodeLibrary" for each in gc.get_objects())

    def filler(value):
        return dl.kernel(lambda x: x.store(0, dl.splat(value, 1)))

    assert libraries_after(range(4)) >= libraries_after(range(4, 12)) > 0


def test_a_loaded_launch_is_bound_with_few_calls():
    """A whole model binds hundreds for each new size."""
    place, calls = backends.default_place(), []
    plan = Plan(place.info, "float32")
    plan_copy(plan, *(plan.scratch((8, 100)) for _ in range(2)))
    bound = [(launch, [(0, 0)] * len(launch.tensors)) for launch in plan.launches]
    place.bind(bound)
    sys.setprofile(lambda _frame, event, _: calls.append(event == "call"))
    try:
        waits = list(workers.load_all(place, plan.launches))
        place.bind(bound * 100)
    finally:
        sys.setprofile(None)
    assert not waits
    assert sum(calls) < 8 * 100 * len(bound)


def test_an_array_that_was_locked_since_its_last_use_is_not_written():
    x, y = dpa.asarray(np.float32([-2, 3])), dpa.asarray(np.float32([5, -7]))
    dpa.activate(x, "relu", out=y)
    y.flags["W"] = False
    assert dpa.asnumpy(dpa.activate(y, "relu")).tolist() == [0, 3]
    with pytest.raises(ValueError, match="out must be writable"):
        dpa.activate(x, "relu", out=y)
