"""A kernel's refusal of a bad value, and the code that NVIDIA's cards get for it and for writes."""

import numpy as np
import pytest

import dparrays.lang as dl
from dparrays import backends
from dparrays.backends.cuda.binaries import fetch_cubin, fetch_ptx
from dparrays.backends.lowering.writes import written_arguments
from dparrays.language import inside, kernel
from dparrays.language.complaints import Complaint
from dparrays.layout import Tensor
from dparrays.planning.plan import Plan
from tests.backends.imagined import H100, ImaginedPlace, run_on
from tests.lang.test_arrays import mingle


@kernel
def check_digits(item, values, sizes):
    count, complaint = sizes
    for i in range(item.get_global_id(0), count, item.get_global_range(0)):
        complaint.unless(inside(values[i], 10), values[i])


def checking(device):
    plan, values = Plan(device, "float32"), Tensor("values", "int64", (300,), (1,))
    plan.launch_items(check_digits, 300, values, sizes=(300, Complaint("values must be digits")))
    return plan.launches[0]


@pytest.mark.parametrize("reads_host_memory", [True, False])
def test_a_sycl_device_raises_and_stays_usable(reads_host_memory, pretend):
    pretend(reads_host_memory=reads_host_memory)
    place = backends.default_place()
    run = place.bind([(checking(place.info), [(0, 0)])])
    good, bad = (place.upload(np.array([3] * 299 + [last])) for last in (9, 2**40))
    with pytest.raises(ValueError, match=f"values must be digits, but one is {2**40}"):
        run([bad[1]])
    run([good[1]])


def test_nvidia_gets_an_assertion():
    cubin = fetch_cubin(checking(H100), "sm_90a").code
    assert b"__assertfail" in cubin
    assert b"values must be digits" in cubin


def test_ptx_shows_which_arrays_are_written(monkeypatch):
    place, row = run_on(ImaginedPlace(H100), monkeypatch), np.zeros(2, "float32")
    dl.call_kernel(mingle, dl.Range(1), row, np.stack([row] * 2), (row, row), row, row, row, row.astype(int))
    (launch,) = place.launches
    found = [
        fetch_ptx(launch).written >> i & 1 for i, leaf in enumerate(launch.leaves) if isinstance(leaf, Tensor)
    ]
    assert found == [False, True, False, True, True, True, True, False]


def test_a_write_through_the_first_argument_marks_no_other():
    code = "define void @k(ptr %a, ptr %b) {\n  store i32 0, ptr %a\n}"
    assert written_arguments(code, {"%a": 0, "%b": 1}) == 1
