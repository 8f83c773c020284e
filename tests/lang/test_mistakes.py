"""Mistakes in a kernel or its launch give short errors, and write nothing."""

import inspect

import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from dparrays.backends.cuda.binaries import fetch_ptx
from tests.backends.imagined import H100, ImaginedPlace, run_on
from tests.support import on_device


def plain(v):
    return v


@dl.device_func
def faulty_helper(x):
    return x.shap[0]  # here


def misspelt(item, x):
    x[0] = totl  # here  # noqa: F821


def too_many_indices(item, x):
    x[0] = 1
    x[0, 1] = 2  # here


def float_index(item, x):
    x[0] = x[item.get_id(0) / 2]  # here


def unmarked_helper(item, x):
    x[0] = plain(1)  # here


def wrong_item(item, x):
    x[item.get_global_id(0)] = 1  # here


def wrong_dimension(item, x):
    x[item.get_id(1)] = 1  # here


def without_groups(item, x):
    x[item.get_id(0)] = dl.sub_group_sum(x[0])  # here


def in_a_helper(item, x):
    x[0] = faulty_helper(x)


def returns(item, x):  # here
    return x[0]


def allocates(item, x):
    x[0] = np.zeros(3)[0]  # here


def makes_a_list(item, x):
    values = [1, 2]  # here
    x[0] = values[0]


def raises(item, x):
    if x[0] == 0:
        raise ValueError  # here


def compile_for_nvidia(kernel, monkeypatch):
    place = run_on(ImaginedPlace(H100), monkeypatch)
    dl.call_kernel(kernel, dl.Range(4), np.zeros(4, "float32"))
    fetch_ptx(*place.launches)


@pytest.mark.parametrize("for_nvidia", [False, True])
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (misspelt, "name 'totl' is not defined"),
        (too_many_indices, "has 1 axes, but is given 2 indices"),
        (float_index, "an index must be an integer"),
        (unmarked_helper, "mark it with @device_func"),
        (wrong_item, "'Item' object has no attribute 'get_global_id'"),
        (wrong_dimension, "no dimension 1"),
        (without_groups, "launch over an NdRange"),
        (in_a_helper, "no attribute 'shap'"),
        (returns, "cannot return a value"),
        (allocates, "PrivateArray"),
        (makes_a_list, "PrivateArray"),
        (raises, "cannot raise"),
    ],
)
def test_a_mistake_is_told_briefly_with_its_line(body, reason, for_nvidia, monkeypatch):
    x, kernel = on_device(np.zeros(4, "float32")), dl.kernel(body)
    with pytest.raises(TypeError, match=reason) as caught:
        compile_for_nvidia(kernel, monkeypatch) if for_nvidia else dl.call_kernel(kernel, dl.Range(4), x)
    lines, first = inspect.getsourcelines(faulty_helper if body is in_a_helper else body)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    assert f'File "{__file__}", line {line}' in str(caught.value)
    assert str(caught.value).startswith(f"kernel {body.__name__}:")
    assert len(str(caught.value).splitlines()) == 3
    assert not dpa.asnumpy(x).any()


@dl.kernel
def fill(item, x, y, value):
    x[0] = y[0] = value


LOCKED = np.zeros(4, "float32")
LOCKED.flags.writeable = False


@pytest.mark.parametrize(
    ("space", "rest", "error", "reason"),
    [
        (lambda: dl.Range(4), (LOCKED, 1), ValueError, "writes to y, which is read-only"),
        (lambda: dl.Range(4), (dpa.freeze(LOCKED), 1), ValueError, "writes to y, which is read-only"),
        (lambda: dl.Range(4), (LOCKED,), TypeError, "missing a required argument: 'value'"),
        (lambda: dl.Range(4), (LOCKED, 1, 2), TypeError, "too many"),
        (lambda: dl.Range(4), ([0.0], 1), TypeError, "y must be an array, .* not list"),
        (lambda: dl.Range(4), (np.array(["a"]), 1), TypeError, "y must hold numbers"),
        (lambda: dl.Range(4), (np.ma.zeros(4), 1), TypeError, "mask"),
        (lambda: dl.Range(4), (LOCKED.copy(), 2**64), ValueError, "does not fit in 64 bits"),
        (lambda: dl.Range(4), (dl.LocalAccessor(4, "int32"), 1), TypeError, "launch over an NdRange"),
        (
            lambda: dl.NdRange([4], [4]),
            (dl.LocalAccessor(2**30, "int32"), 1),
            ValueError,
            "LocalAccessors have",
        ),
        (lambda: (4,), (LOCKED, 1), TypeError, "must be a Range or an NdRange"),
        (lambda: dl.Range(4, -1), (), ValueError, "dim1 .* must not be negative"),
        (lambda: dl.Range(4.0), (), TypeError, "dim0 .* must be an integer"),
        (lambda: dl.Range(2**40, 2**40), (LOCKED, 1), ValueError, "work-groups, but a launch may have"),
        (lambda: dl.NdRange([10], [4]), (), ValueError, "must divide"),
        (lambda: dl.NdRange([10], [0]), (), ValueError, "must divide"),
        (lambda: dl.NdRange([8, 8], [4]), (), ValueError, "the same dimensions"),
        (lambda: dl.NdRange([2**20], [2**20]), (LOCKED, 1), ValueError, "1048576 items, but"),
    ],
)
def test_wrong_arguments(space, rest, error, reason):
    x = on_device(np.zeros(4, "float32"))
    with pytest.raises(error, match=reason):
        dl.call_kernel(fill, space(), x, *rest)
    assert not dpa.asnumpy(x).any()


def test_only_a_kernel_is_launched_and_only_by_call_kernel():
    with pytest.raises(TypeError, match="marked with @kernel, which plain is not"):
        dl.call_kernel(plain, dl.Range(1), 1)
    with pytest.raises(TypeError, match="launch it with call_kernel"):
        fill(None, 1, 2, 3)


@dl.device_func
def touch(x, i, j, how):
    if how == 0:
        x[i, j] = 1
    elif how == 1:
        x[0, 0] = x[i][j] + 1
    elif how == 2:
        dl.AtomicRef(x, (i, j)).fetch_add(1)
    else:
        x.store((i, j), dl.splat(1, 4))


@dl.kernel
def reach(item, x, i, j, how):
    x[1, item.get_id(0)] = 5
    touch(x, i, j, how)


@pytest.mark.parametrize("how", range(4))
def test_checked_bounds(how, monkeypatch):
    monkeypatch.setenv("DPARRAYS_CHECK_BOUNDS", "1")
    memory = on_device(np.zeros((5, 6), "float32"))
    for i, j, wrong, size in [(0, 4, 4, 4), (3, 0, 3, 3), (-4, 0, -4, 3), (2**40, 0, 2**40, 3)]:
        with pytest.raises(IndexError, match=f"kernel reach: index {wrong} .* size {size}"):
            dl.call_kernel(reach, dl.Range(4), memory[1:4, 1:5], i, j, how)
        assert not dpa.asnumpy(memory).any()
    dl.call_kernel(reach, dl.Range(4), memory[1:4, 1:5], -1, 3, how)
    assert dpa.asnumpy(memory)[2].tolist() == [0, 5, 5, 5, 5, 0]
    assert np.count_nonzero(dpa.asnumpy(memory)) == 5


def test_an_atomic_integer_takes_no_float():
    def count_half(item, counts):
        dl.AtomicRef(counts, 0).fetch_add(0.5)

    with pytest.raises(TypeError, match="int32 takes integers"):
        dl.kernel_api.call_kernel(count_half, dl.Range(1), on_device(np.zeros(1, "int32")))
