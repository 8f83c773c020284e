import dpctl.memory
import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends.pool import Pool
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


def test_a_dead_results_memory_is_used_again():
    x = on_device(np.ones(MEGABYTE, "float32"))
    addresses = [dpa.activate(x, "relu").get_array()._pointer for _ in range(4)]
    assert len(set(addresses)) == 1
