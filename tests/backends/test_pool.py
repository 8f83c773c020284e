import weakref

import dpctl.memory
import dpnp
import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends.pool import Pool, release_idle
from dparrays.backends.sycl import leases, recycling
from tests.support import on_device

MEGABYTE = 1 << 20


def allocate(size):
    owner = np.empty(size, np.uint8)
    return owner, owner.ctypes.data


def test_a_block_is_reused_only_once_its_lease_is_gone():
    pool = Pool()
    first = pool.lease("host", MEGABYTE, allocate)
    block = first.block
    second = pool.lease("host", MEGABYTE, allocate)
    assert second.block is not block
    del first
    assert pool.lease("another kind", MEGABYTE, allocate).block is not block
    assert pool.lease("host", MEGABYTE - 100, allocate).block is block


def test_idle_memory_is_bounded():
    pool = Pool(limit=4 * MEGABYTE)
    leases = [pool.lease("host", size * MEGABYTE, allocate) for size in (1, 2, 9, 1, 2, 1)]
    leases.clear()
    assert 0 < pool.idle_bytes <= 4 * MEGABYTE


def test_a_view_keeps_a_results_memory():
    for move in (np.asarray, on_device):
        x = move(np.ones(MEGABYTE, "float32"))
        view = dpa.activate(x, "relu")[5:9]
        for _ in range(3):
            dpa.activate(x, "neg")
        assert dpa.asnumpy(view).tolist() == [1] * 4


@pytest.mark.parametrize(
    "keep", [dpctl.memory.MemoryUSMDevice, dpctl.memory.as_usm_memory, lambda memory: memory]
)
def test_a_memory_object_keeps_a_results_memory(keep):
    x = on_device(np.ones(MEGABYTE, "float32"))
    memory = keep(dpa.activate(x, "relu").get_array().usm_data)
    for _ in range(3):
        dpa.activate(x, "neg")
    assert (memory.copy_to_host().view("float32")[:MEGABYTE] == 1).all()


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_a_result_tells_its_address_as_dpnps_own_arrays_do(usm_type):
    y = dpa.activate(dpnp.asarray(on_device(np.ones(4, "float32")), usm_type=usm_type), "relu")
    assert (y[1:].data.ptr, y.data.get_usm_type()) == (y.get_array()._pointer + 4, usm_type)


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda y: y, dpa.asnumpy),
        (lambda y: y.get_array(), dpa.asnumpy),
        (lambda y: y.T, dpa.asnumpy),
        (dpnp.from_dlpack, dpa.asnumpy),
        (lambda y: y.data, lambda memory: memory.copy_to_host().view("float32")[:12]),
        (lambda y: y.get_array().usm_data, lambda memory: memory.copy_to_host().view("float32")[:12]),
        (
            lambda y: dpctl.memory.MemoryUSMDevice(y.get_array().usm_data),
            lambda memory: memory.copy_to_host().view("float32")[:12],
        ),
    ],
)
def test_a_small_result_is_not_handed_out_again_while_anything_has_it(keep, read):
    x = on_device(np.ones((3, 4), "float32"))
    kept = [keep(dpa.activate(x, "relu")) for _ in range(6)]
    for _ in range(6):
        dpa.activate(x, "neg")
    assert all((read(each) == 1).all() for each in kept)


@pytest.mark.parametrize(
    "change", [lambda y: setattr(y, "shape", (7, 5)), lambda y: setattr(y.flags, "writable", False)]
)
def test_what_was_done_to_a_dead_result_does_not_show_in_the_next(change):
    x = on_device(np.ones((5, 7), "float32"))
    for _ in range(6):
        y = dpa.activate(x)
        assert (y.shape, y.flags.writable) == ((5, 7), True)
        change(y)


def test_dead_results_are_kept_within_a_limit():
    x = on_device(np.ones(recycling.LARGEST_BYTES // 4, "float32"))
    results = [weakref.ref(dpa.activate(x[cut:]).get_array()) for cut in range(20)]
    assert 0 < sum(result().nbytes for result in results if result() is not None) <= recycling.LIMIT_BYTES


def test_dead_results_make_room_when_memory_runs_out(monkeypatch):
    x = on_device(np.ones(12345, "float32"))
    dead, usual = weakref.ref(dpa.activate(x).get_array()), leases.MEMORY_TYPES["device"]

    def allocate_if_room(*args, **kwargs):
        if dead() is not None:
            raise dpctl.memory.USMAllocationError
        return usual(*args, **kwargs)

    assert dead() is not None
    release_idle()
    monkeypatch.setitem(leases.MEMORY_TYPES, "device", allocate_if_room)
    assert dpa.resize(x.reshape(1, 1, -1), scale=8).size == 8 * x.size
    assert dead() is None


@pytest.mark.parametrize("size", [100, 2 * MEGABYTE])
def test_a_dead_results_memory_is_used_again(size):
    x = on_device(np.ones(size, "float32"))
    addresses = [dpa.activate(x, "relu").get_array()._pointer for _ in range(4)]
    assert len(set(addresses)) == 1
