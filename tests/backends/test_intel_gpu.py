"""What Intel's GPUs need, against described devices and faked answers of the driver."""

from types import SimpleNamespace

import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from dparrays import backends
from dparrays.backends import pool
from dparrays.backends.sycl import arrays, launcher, library
from dparrays.language import barrier
from tests.backends.imagined import ARC, ImaginedPlace, run_on
from tests.lang.test_arrays import relax

X = np.ones((2, 8, 5), "float32")


def test_a_failed_kernel_is_an_error(monkeypatch, pretend):
    pretend(reads_host_memory=False)
    expected = dpa.activate(X, "relu")
    with monkeypatch.context() as patch:
        patch.setattr(library, "status", lambda event: 0)
        with pytest.raises(RuntimeError, match=r"the kernel \w+ failed on"):
            dpa.activate(X, "relu")
    np.testing.assert_array_equal(dpa.activate(X, "relu"), expected)


def test_host_arrays_stay_on_the_cpu_beside_an_integrated_gpu(monkeypatch):
    gpu, pocl, cpu = (
        SimpleNamespace(is_cpu=name != "Intel(R) Graphics", sycl_platform=SimpleNamespace(name=name))
        for name in ("Intel(R) Graphics", "Portable Computing Language", "Intel(R) OpenCL")
    )
    monkeypatch.setattr(backends, "_sycl_devices", lambda: [gpu, pocl, cpu])
    monkeypatch.setattr(arrays, "find_place", lambda device: device or gpu)  # dpctl prefers a GPU
    assert backends.default_place.__wrapped__() is cpu
    assert backends.find_place(None) is gpu
    monkeypatch.setattr(backends, "_sycl_devices", lambda: [gpu])
    assert backends.default_place.__wrapped__() is gpu


@pytest.mark.parametrize(
    ("backend", "gigabytes", "option"),
    [
        ("level_zero", 16, "-ze-opt-greater-than-4GB-buffer-required"),
        ("opencl", 16, "-cl-intel-greater-than-4GB-buffer-required"),
        ("level_zero", 4, ""),
    ],
)
def test_buffers_over_4_gib_are_announced(backend, gigabytes, option):
    device = SimpleNamespace(
        is_gpu=True, backend=SimpleNamespace(name=backend), max_mem_alloc_size=gigabytes << 30
    )
    assert launcher.build_options(device) == option


def test_scratch_must_fit_one_allocation(monkeypatch):
    place, x = run_on(ImaginedPlace(ARC), monkeypatch), np.ones((4, 500, 8), "float32")
    place.largest_array = 2 * x.nbytes
    with pytest.raises(MemoryError, match="in one piece"):
        dpa.lstm(x, *np.ones((2, 32, 8), "float32"))
    assert not place.launches


def test_rounding_keeps_a_block_within_the_largest_allocation():
    largest = (4 << 30) - 4096
    assert pool.Pool().lease("card", largest - 8, lambda size: (None, 0), largest).block.size == largest


def test_a_float_literal_brings_no_float64_into_a_float32_kernel(monkeypatch):
    """CI also builds this kernel for an Arc card."""
    place, u = run_on(ImaginedPlace(ARC), monkeypatch), np.ones((4, 40), "float32")

    @dl.kernel
    def decay(item, u, steps):
        total = 0.0
        for step in range(steps):
            total += 0.1 * u[0, step] ** 2.5 + step / 3
        u[0, 0] = max(total, 1e-3) if steps else 1

    dl.call_kernel(relax, dl.Range(2, 38), u, u.copy(), 0.2)
    dl.call_kernel(decay, dl.Range(1), u, 3)
    assert [float_widths(launcher.fetch_spirv(launch).code) for launch in place.launches] == [{32}, {32}]
    with pytest.raises(TypeError, match="float64, which Arc A770 lacks"):
        dl.call_kernel(decay, dl.Range(1), u.astype(float), 3)
    with pytest.raises(TypeError, match="float64, which Arc A770 lacks"):
        dl.call_kernel(relax, dl.Range(2, 38), u, u.copy(), np.float64(0.2))


def instructions(spirv):
    words, at = np.frombuffer(spirv, np.uint32).tolist(), 5
    while at < len(words):
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)]
        at += words[at] >> 16


def float_widths(spirv):
    type_float = 22
    return {operands[1] for code, operands in instructions(spirv) if code == type_float}


@pytest.mark.parametrize("fences_global", [False, True])
def test_a_barrier_fences_global_memory_only_if_asked(fences_global, monkeypatch):
    place = run_on(ImaginedPlace(ARC), monkeypatch)

    @dl.kernel
    def meet(item, x):
        barrier(fences_global)

    dl.call_kernel(meet, dl.NdRange([16], [16]), X.copy())
    found, constant, control_barrier = list(instructions(launcher.fetch_spirv(*place.launches).code)), 43, 224
    values = {operands[1]: operands[2] for code, operands in found if code == constant}
    (semantics,) = (values[operands[2]] for code, operands in found if code == control_barrier)
    assert semantics & 0x300 == (0x300 if fences_global else 0x100)


@pytest.mark.parametrize("hidden", [256, 2048])
def test_no_launch_of_an_lstm_is_long_or_narrow(hidden, monkeypatch):
    """The driver resets a card that one launch keeps busy for seconds."""
    place, steps = run_on(ImaginedPlace(ARC), monkeypatch), 5000
    weights = np.zeros((4 * hidden, 4), "float32"), np.zeros((4 * hidden, hidden), "float32")
    x = np.zeros((1, steps, 4), "float32")
    dpa.lstm_backward(np.zeros((1, steps, hidden), "float32"), x, *weights, wrt=("x",))
    forward, backward = (
        [launch for launch in place.launches if launch.kernel.origin.__name__ == name]
        for name in ("lstm", "backpropagate")
    )
    assert len(forward) >= steps
    assert min(launch.groups * launch.group_size for launch in forward) >= 8 * hidden
    assert steps * hidden**2 / len(backward) <= 2**28
