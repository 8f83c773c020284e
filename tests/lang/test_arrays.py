"""What a user's kernel sees of its arguments."""

import collections
import ctypes
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import dparrays as dpa
import dparrays.lang as dl
from dparrays.backends import cache
from tests.support import DEVICE, VIEWS, Guarded, assert_close, normal, on_device, viewed


@dl.kernel
def relax(item: dl.Item, u, new, rate):
    i, j = item.get_id(0) + 1, item.get_id(1) + 1
    new[i, j] = u[i, j] + rate * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j])


def relaxed(u, rate):
    u, new = u.astype(float), np.zeros(u.shape)
    new[1:-1, 1:-1] = (1 - 4 * rate) * u[1:-1, 1:-1] + rate * (
        u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    )
    return new


@dl.kernel
def copy(item, x, y):
    y[item.get_id(0)] = x[item.get_id(0)]


@pytest.mark.parametrize("shape", [(9, 1100), (300, 7), (2, 5)])
@pytest.mark.parametrize("view", VIEWS[2:])
def test_a_stencil_on_any_strides(view, shape):
    u = normal(np.random.default_rng(0), shape)
    new = Guarded(np.zeros_like(u), view)
    dl.call_kernel(relax, dl.Range(shape[0] - 2, shape[1] - 2), viewed(u, view), new.array, 0.2)
    assert_close(new.array, relaxed(u, 0.2))
    new.assert_guards_intact()


@pytest.mark.parametrize("wrap", [np.asarray, on_device, lambda a: torch.tensor(a, device=DEVICE or "cpu")])
def test_every_kind_of_array(wrap):
    u = normal(np.random.default_rng(1), (40, 50))
    new = wrap(np.zeros_like(u))
    dl.call_kernel(relax, dl.Range(38, 48), wrap(u), new, 0.1)
    assert_close(new, relaxed(u, 0.1), "float32")


def test_new_numbers_and_sizes_compile_nothing():
    u = on_device(np.ones((70, 2000), "float32"))
    dl.call_kernel(relax, dl.Range(1, 40), u, u.copy(), 0.1)
    before = cache.activity.compiled
    for rows, columns, rate in [(5, 33, 0.3), (68, 1998, -1e30), (1, 257, 2.0)]:
        dl.call_kernel(relax, dl.Range(rows, columns), u[: rows + 2], u.copy(), rate)
    assert cache.activity.compiled == before


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("uint8", "float16"),
        ("float16", "int64"),
        ("int16", "bool"),
        ("bool", "complex64"),
        ("float64", ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, "uint32"),
    ],
)
def test_elements_convert_as_in_numpy(source, target):
    x = np.array([0, 1, 2.5, 200.7, 129]).astype(source)
    y = np.ones(5, target)
    dl.call_kernel(copy, dl.Range(5), x, y)
    np.testing.assert_array_equal(y, x.astype(float).astype(target))


def test_numbers_keep_their_values():
    Pair = collections.namedtuple("Pair", "first second")

    @dl.kernel
    def note(whole, wide, large, small, flag, pair, z):
        whole[0], whole[1], whole[2], whole[3] = large, small, flag, pair.second[1]
        wide[0], wide[1] = pair.first, z

    whole, wide = on_device(np.zeros(4, "int64")), on_device(np.zeros(2, "complex128"))
    dl.call_kernel(
        note, dl.Range(1), whole, wide, -(2**62) - 1, np.int8(-3), True, Pair(0.1, (0, 7)), 0.1 - 0.3j
    )
    assert dpa.asnumpy(whole).tolist() == [-(2**62) - 1, -3, 1, 7]
    assert dpa.asnumpy(wide).tolist() == [0.1, 0.1 - 0.3j]


def test_shapes_views_and_indices_from_the_end():
    @dl.device_func
    def total(row):
        result = 0.0
        for i in range(len(row)):
            result += row[i]
        return result

    @dl.kernel
    def describe(x, one, out):
        out[0], out[1], out[2] = x.ndim, x.size, x.shape[1]
        out[3], out[4], out[5] = x[-1, -2], total(x[1]), total(x[::-2, 3])
        out[6], out[7], out[8] = total(x[0][1:-1]), total(x[2, 9:]), one[()]

    x, out = np.arange(20, dtype="float32").reshape(5, 4), on_device(np.zeros(9, "float32"))
    dl.call_kernel(describe, dl.Range(1), on_device(x), on_device(np.array(8, "float32")), out)
    assert dpa.asnumpy(out).tolist() == [
        2,
        20,
        4,
        x[-1, -2],
        x[1].sum(),
        x[::-2, 3].sum(),
        x[0, 1:-1].sum(),
        0,
        8,
    ]


def test_host_arrays_that_a_device_cannot_use_in_place():
    x = np.arange(12, dtype=">f4")
    dl.call_kernel(copy, dl.Range(3), x[::-1][:6], x[:8])
    assert x.tolist() == [11, 10, 9, *range(3, 12)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_maths_is_pythons(dtype):
    def formulas(v, n):
        return (
            math.sqrt(v), math.exp(v), math.log(v), math.log2(v), math.log10(v), math.log1p(v), math.expm1(v),
            math.sin(v), math.cos(v), math.tan(v), math.tanh(v), math.sinh(v), math.atan(v), math.asin(v / 9),
            math.erf(v), math.erfc(v), math.atan2(v, -2.0), math.hypot(v, 3.0), math.gamma(v), math.lgamma(v),
            math.pow(v, 1.5), v**2, v**-0.5, 2**v, v % 0.75, -v // 0.75, math.fmod(-v, 0.75), v * math.pi,
            float(math.floor(-v)), float(math.ceil(v)), float(round(v)), float(int(-v)), abs(-v), min(v, 1.0),
            max(v, n - 4), n / 3, float(-n // 3), float(-n % 3), float(n**2), 1.0 * math.isnan(v),
            1.0 * math.isfinite(v), math.copysign(v, -1.0), np.sqrt(v), np.abs(-v), np.maximum(v, 2.0),
            np.minimum(v, 2.0), np.arctan(v), np.floor(v), math.sqrt(n),
        )  # fmt: skip

    compiled = dl.device_func(formulas)

    @dl.kernel
    def evaluate(item, x, y):
        i = item.get_id(0)
        for k, value in enumerate(compiled(x[i], i + 5)):
            y[i, k] = value

    x = np.array([0.3, 1.7, 2.5, 4.25], dtype)
    expected = np.array([formulas(float(v), i + 5) for i, v in enumerate(x)])
    y = on_device(np.zeros(expected.shape, dtype))
    dl.call_kernel(evaluate, dl.Range(4), on_device(x), y)
    np.testing.assert_allclose(dpa.asnumpy(y), expected, rtol=2e-6 if dtype == "float32" else 1e-13)


@pytest.mark.parametrize(
    ("view", "dtype"), [("padded", "float32"), ("stepped", "float32"), ("padded", "float16")]
)
def test_vectors_stop_at_the_end_of_a_row(view, dtype):
    @dl.kernel
    def soften(item, x, y, extremes):
        row, largest, total = item.get_id(0), dl.splat(-math.inf, 8), dl.splat(0.0, 8)
        for j in range(0, x.shape[1], 8):
            v = x.load((row, j), 8, fill=-math.inf)
            largest, total = dl.where(v > largest, v, largest), total + math.exp(v)
            y.store((row, j), dl.fma(v, 2, 1) / 3 - abs(v))
        extremes[row, 0], extremes[row, 1] = dl.lane_max(largest), dl.lane_sum(total)

    x = normal(np.random.default_rng(2), (3, 21), dtype)
    y, extremes, exact = (
        Guarded(np.zeros_like(x), view),
        on_device(np.zeros((3, 2), "float32")),
        x.astype(float),
    )
    dl.call_kernel(soften, dl.Range(3), viewed(x, view), y.array, extremes)
    assert_close(y.array, (2 * exact + 1) / 3 - abs(exact))
    assert_close(extremes, np.stack([exact.max(1), np.exp(exact).sum(1)], 1))
    y.assert_guards_intact()


def test_print(capfd):
    @dl.kernel
    def show(item, x):
        print("100% of", item.get_id(0) - 3, "is", x[0])

    x = on_device(np.float32([2.5]))
    dl.call_kernel(show, dl.Range(1), x)
    dpa.asnumpy(x)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "100% of -3 is 2.500000\n"


@dl.device_func
def last_row(x):
    return x[-1]


@dl.kernel
def mingle(item, read, stored, pair, counted, chosen, other, place):
    i = item.get_id(0)
    last_row(stored).store(int(read[i]), dl.splat(read[i], 2))
    pair[1][place[i]] = pair[0][i] + dl.AtomicRef(read, 0).load()
    dl.AtomicRef(counted, place[i]).fetch_add(read[i])
    (chosen if read[i] > 0 else other)[i] = 1


def test_autograd_hears_of_the_tensors_that_a_kernel_writes_and_of_no_others():
    read, stored, *rest = (torch.zeros(shape, device=DEVICE or "cpu") for shape in [2, (2, 2), *[2] * 5])
    place = read.long()
    dl.call_kernel(mingle, dl.Range(1), read, stored, tuple(rest[:2]), *rest[2:], place)
    assert [tensor._version for tensor in (read, stored, *rest, place)] == [0, 1, 0, 1, 1, 1, 1, 0]
    weight = torch.ones_like(read, requires_grad=True)
    kept, spoiled = (weight * read).sum(), (weight * rest[0]).sum()
    dl.call_kernel(copy, dl.Range(2), read, rest[0])
    kept.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()
    with torch.inference_mode():
        dl.call_kernel(copy, dl.Range(2), read, torch.ones_like(read))
