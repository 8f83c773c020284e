"""Work items' places, and what they do together."""

import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from dparrays.planning import threads
from tests.support import DEVICE, on_device


@pytest.fixture(params=[None, 1], ids=["all cores", "one core"])
def cores(request):
    with threads.at_most(request.param or dpa.get_num_threads()):
        yield


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 1500)])
def test_each_item_of_a_range_runs_once(shape, cores):
    @dl.kernel
    def count(item, visits):
        visits[item.get_id(0), item.get_id(1), item.get_id(2)] += item.get_linear_id() + item.get_range(1)

    visits = on_device(np.zeros(shape, "int32"))
    dl.call_kernel(count, dl.Range(*shape), visits)
    dl.call_kernel(count, dl.Range(2, 0, 4), visits)
    np.testing.assert_array_equal(dpa.asnumpy(visits).ravel(), np.arange(visits.size) + shape[1])


def test_the_places_of_an_nd_item(cores):
    @dl.kernel
    def place(item: dl.NdItem, out):
        group, mine = item.get_group(), out[item.get_global_id(0), item.get_global_id(1)]
        for axis in range(2):
            mine[axis], mine[2 + axis] = item.get_local_id(axis), group.get_group_id(axis)
            mine[4 + axis] = group.get_group_range(axis)
        mine[6], mine[7], mine[8] = item.get_global_linear_id(), group.get_group_linear_id(), group.leader

    out = on_device(np.zeros((6, 20, 9), "int64"))
    dl.call_kernel(place, dl.NdRange((6, 20), (2, 5)), out)
    i, j = np.indices((6, 20))
    expected = (
        i % 2,
        j % 5,
        i // 2,
        j // 5,
        3 + 0 * i,
        4 + 0 * i,
        20 * i + j,
        i // 2 * 4 + j // 5,
        i % 2 + j % 5 == 0,
    )
    np.testing.assert_array_equal(dpa.asnumpy(out), np.stack(expected, -1))


@pytest.mark.parametrize("size", [3, 48, 256])
def test_local_memory_and_barriers(size, cores):
    @dl.kernel
    def scan(item, x, flags, sums):
        i, me = item.get_global_id(0), item.get_local_id(0)
        sums[0, me], flags[me], step, side = x[i], 1, 1, 0
        while step < sums.shape[1]:
            dl.group_barrier(item.get_group())
            sums[1 - side, me] = sums[side, me] + (
                sums[side, me - step] * flags[me - step] if me >= step else 0
            )
            step, side = 2 * step, 1 - side
        x[i] = sums[side, me]

    values = np.random.default_rng(size).integers(0, 99, (5, size))
    x, local = (
        on_device(values.ravel()),
        (dl.LocalAccessor(size, "int8"), dl.LocalAccessor((2, size), np.int64)),
    )
    expected = values.cumsum(1).ravel()
    dl.call_kernel(scan, dl.NdRange((5 * size,), (size,)), x, *local)
    np.testing.assert_array_equal(dpa.asnumpy(x), expected)


def test_private_arrays():
    @dl.kernel
    def most_common(item, digits, out):
        counts, row = dl.PrivateArray((2, 5), np.int32, fill_zeros=True), item.get_id(0)
        best = dl.PrivateArray(shape=1, dtype=out.dtype)
        for j in range(digits.shape[1]):
            counts[digits[row, j] // 5, digits[row, j] % 5] += 1
        best[0] = 0
        for digit in range(10):
            best[0] = max(best[0], counts[digit // 5, digit % 5])
        out[row] = best[0]

    digits, out = np.random.default_rng(0).integers(0, 10, (70, 30)), on_device(np.zeros(70, "float32"))
    dl.call_kernel(most_common, dl.Range(70), on_device(digits), out)
    assert dpa.asnumpy(out).tolist() == [np.bincount(row).max() for row in digits]


def test_sub_groups():
    @dl.kernel
    def share(item, x, out):
        i, width = item.get_global_id(0), dl.sub_group_size()
        out[0, i], out[1, i], out[2, i] = dl.sub_group_sum(x[i]), dl.sub_group_max(x[i]), dl.sub_group_min(i)
        out[3, i], out[4, i] = dl.sub_group_shuffle(x[i], (dl.sub_group_rank() + 1) % width), width

    x, out = (
        np.random.default_rng(0).integers(-9, 9, 128).astype("float32"),
        on_device(np.zeros((5, 128), "float32")),
    )
    dl.call_kernel(share, dl.NdRange((128,), (64,)), on_device(x), out)
    *found, widths = dpa.asnumpy(out)
    rows, first = (a.reshape(-1, int(widths[0])) for a in (x, np.arange(128)))
    expected = [np.repeat(a, rows.shape[1]) for a in (rows.sum(1), rows.max(1), first[:, 0])]
    np.testing.assert_array_equal(found, [*expected, np.roll(rows, -1, 1).ravel()])


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32", "float64"])
def test_atomic_arithmetic(dtype):
    @dl.kernel
    def gather(item, x, out, local):
        value, group = x[item.get_global_id(0)], item.get_group()
        if group.leader:
            local[0] = 0
        dl.group_barrier(group)
        dl.AtomicRef(local, 0, address_space=dl.AddressSpace.LOCAL).fetch_add(value)
        dl.AtomicRef(out, index=1).fetch_sub(value)
        dl.AtomicRef(out, 2, dl.MemoryOrder.SEQ_CST).fetch_min(value)
        dl.AtomicRef(out, 3).fetch_max(value)
        dl.AtomicRef(out, 5).fetch_add(dl.AtomicRef(out, 4).exchange(value))
        dl.group_barrier(group)
        if group.leader:
            dl.AtomicRef(out, 0).fetch_add(dl.AtomicRef(local, 0).load())

    x = np.random.default_rng(0).integers(5, 900, 4096).astype(dtype)
    out = on_device(np.array([0, 2**23, 999, 0, 0, 0], dtype))
    dl.call_kernel(gather, dl.NdRange((4096,), (64,)), on_device(x), out, dl.LocalAccessor(1, dtype))
    found = dpa.asnumpy(out).tolist()
    assert [*found[:4], found[4] + found[5]] == [x.sum(), 2**23 - x.sum(), x.min(), x.max(), x.sum()]


def test_atomic_bits_and_compare_exchange():
    @dl.kernel
    def contend(item, out):
        i, seen = item.get_id(0), dl.PrivateArray(1, np.int32, True)
        dl.AtomicRef(out, (0, 0)).fetch_or(1 << i % 9)
        dl.AtomicRef(out, (0, 1)).fetch_and(~(1 << i % 3))
        dl.AtomicRef(out, (1, 0)).fetch_xor(i)
        dl.atomic_fence(dl.MemoryOrder.RELEASE, dl.MemoryScope.DEVICE)
        while not dl.AtomicRef(out, (1, 1)).compare_exchange(seen, seen[0] + 2):
            pass

    out = on_device(np.array([[0, 255], [0, 0]], "int32"))
    dl.call_kernel(contend, dl.Range(1001), out)
    assert dpa.asnumpy(out).tolist() == [[511, 248], [np.bitwise_xor.reduce(np.arange(1001)), 2002]]


def test_more_items_than_sycl_starts():
    @dl.kernel
    def corners(item, out):
        if item.get_id(0) == item.get_range(0) - 1 and item.get_id(1) == item.get_range(1) - 1:
            out[0] = item.get_linear_id()

    out = on_device(np.zeros(1, "int64"))
    dl.call_kernel(corners, dl.Range(2**15 + 1, 2**16), out)
    assert dpa.asnumpy(out)[0] == 2**31 + 2**16 - 1


def test_launches_are_in_order_with_the_arrays_library():
    @dl.kernel
    def double(item, x):
        x[item.get_id(0)] *= 2

    x, events = on_device(np.zeros(1 << 20, "float32")), ()
    for _ in range(8):
        x += 1
        dl.call_kernel(double, dl.Range(x.size), x)
        x -= 1
        events = dl.call_kernel_async(double, dl.Range(x.size), events, x)
    events[0].wait()
    assert np.unique(dpa.asnumpy(x)).tolist() == [2 * (4**8 - 1) / 3]


def test_sub_groups_are_whole_and_keep_a_uint64():
    @dl.kernel
    def share(item, x, out):
        mine = x[item.get_global_id(0)]
        out[0], out[1] = dl.sub_group_max(mine) % 10, dl.sub_group_sum(mine) % 10
        out[2] = dl.sub_group_shuffle(mine, 33) % 10

    x, out = on_device(np.uint64([0, 2**63 + 5, *[0] * 14] * 2)), on_device(np.zeros(3, "int8"))
    for size in (8, 24):
        with pytest.raises(TypeError, match=f"{size} items is not in whole sub-groups"):
            dl.call_kernel(share, dl.NdRange([size], [size]), x, out)
    dl.call_kernel(share, dl.NdRange([32], [32]), x, out)
    assert dpa.asnumpy(out).tolist() == [
        3,
        (2 * 2**63 + 10) % 2**64 % 10 if "cuda" in (DEVICE or "") else 3,
        3,
    ]
