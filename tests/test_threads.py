"""The limit on CPU cores, and calls beside another thread's compile."""

import threading

import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from dparrays.backends import cache, loaded
from dparrays.backends.sycl import opencl
from dparrays.planning import threads
from dparrays.runtime import operation
from tests import oracles
from tests.support import assert_close, kernels_for, normal


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores, in a cgroup whose parent has a quota."""
    monkeypatch.setattr(threads._Limits, "shared", 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "MY_CGROUPS", tmp_path / "mine")
    (tmp_path / "mine").write_text("0::/jobs/one\n")
    (tmp_path / "jobs/one").mkdir(parents=True)
    (tmp_path / "jobs/one/cpu.max").write_text("max 100000\n")
    for name in ("DPARRAYS_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "jobs/cpu.max"


@pytest.mark.parametrize(
    ("quota", "variables", "expected"),
    [
        ("max", {}, 8),
        ("250000", {}, 3),
        ("max", {"OMP_NUM_THREADS": "2,1"}, 2),
        ("max", {"OMP_NUM_THREADS": "2", "DPARRAYS_NUM_THREADS": "5"}, 5),
        ("400000", {"DPARRAYS_NUM_THREADS": "64"}, 4),
    ],
)
def test_the_default(quota, variables, expected, machine, monkeypatch):
    machine.write_text(f"{quota} 100000\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert dpa.get_num_threads() == expected


def test_bad_limits(machine, monkeypatch):
    for n, error in [(0, ValueError), (1.0, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="n must be"):
            dpa.set_num_threads(n)
    monkeypatch.setenv("DPARRAYS_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="DPARRAYS_NUM_THREADS must be a positive integer"):
        dpa.get_num_threads()


def test_no_kernel_starts_more_work_groups_than_cores_are_allowed(machine, monkeypatch):
    started, execute = [], opencl.execute

    def count_and_execute(*arguments):
        started.append(arguments[4]._obj.value // arguments[5]._obj.value)
        return execute(*arguments)

    @dl.kernel
    def clear(item, x):
        x[item.get_id(0)] = 0

    monkeypatch.setattr(opencl, "execute", count_and_execute)
    monkeypatch.delattr(opencl, "enqueue")  # which would wake the driver's threads
    monkeypatch.setattr(operation, "_programs", {})
    x, names = (
        normal(np.random.default_rng(0), (4, 8, 3000)),
        kernels_for(dpa.group_norm, np.ones((4, 8, 3000), "f"), 2),
    )
    dpa.set_num_threads(1)
    for name in names:
        with dpa.use_kernel(name):
            assert_close(dpa.group_norm(x, 2), oracles.group_norm(x, 2))
    dl.call_kernel(clear, dl.Range(x.size), x.reshape(-1))
    assert not x.any()
    assert set(started) == {1}


def test_a_compile_does_not_hold_up_a_loaded_kernel():
    dpa.activate(np.ones(1000, "float32"), "relu")
    results = []
    other = threading.Thread(target=lambda: results.append(dpa.activate(np.ones(1234, "float32"), "relu")))
    with cache.compile_lock:
        other.start()
        other.join(60)
        assert len(results) == 1


def test_loaded_kernels_are_bounded(monkeypatch):
    monkeypatch.setattr(loaded, "LIMIT", 2)
    monkeypatch.setattr(loaded, "kernels", {})
    monkeypatch.setattr(operation, "_programs", {})
    x = np.float32([-2, 3])
    for _ in range(2):
        found = [dpa.activate(x, name).tolist() for name in ("relu", "abs", None)]
        assert found == [[0, 3], [2, 3], [-2, 3]]
        assert len(loaded.kernels) == 2
