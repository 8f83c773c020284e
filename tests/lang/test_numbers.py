"""A kernel's numbers compute as NumPy's scalars do. Each function also runs in Python, as the oracle."""

import itertools
import math

import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from tests.support import FULL, on_device


def check(formulas, pairs, types, result, **tolerance):
    """`formulas(a, b, out)` fills a row of `out`."""
    compiled = dl.device_func(formulas)

    @dl.kernel
    def evaluate(item, a, b, out):
        i = item.get_id(0)
        compiled(a[i], b[i], out[i])

    a, b = (np.array(values, dtype) for values, dtype in zip(zip(*pairs, strict=True), types, strict=True))
    expected, found = np.zeros((len(a), 48), result), on_device(np.zeros((len(a), 48), result))
    with np.errstate(all="ignore"):
        for i in range(len(a)):
            formulas(a[i], b[i], expected[i])
    dl.call_kernel(evaluate, dl.Range(len(a)), on_device(a), on_device(b), found)
    found, limits = dpa.asnumpy(found), {"atol": 0} | tolerance
    same = np.isclose(found, expected, equal_nan=True, **limits) if tolerance else found == expected
    assert not [(f"out[{k}]", a[i], b[i], found[i, k], expected[i, k]) for i, k in np.argwhere(~same)]


def edges(dtype):
    limits = np.iinfo(dtype)
    near = (limits.min, -7, -1, 0, 1, 3, 10, 64, limits.max // 2 + 6, limits.max)
    return sorted({n for n in near if n >= limits.min})


def integer_formulas(a, b, out):
    out[0], out[1], out[2], out[3], out[4] = a + b, abs(a - b), a * b, a // b, a % b
    out[5], out[6], out[7], out[8], out[9] = a << b, a >> b, a & b, a | b, a ^ b
    out[10], out[11], out[12], out[13], out[14] = -a, ~a, a**3, a < b, a == b
    out[15], out[16], out[17], out[18], out[19] = a % 10, a // 10, (a - 5) >> 1, 100 - a, a > -1
    out[20], out[21], out[22], out[23] = min(a, b), max(a, b, 2), np.add(a, b), np.remainder(a, b)
    out[24], out[25], out[26], out[27] = np.maximum(a, b), np.sign(a), np.square(a), np.fmod(a, b)
    out[28], out[29], out[30] = np.floor(a), np.power(a, b & 7), np.logical_xor(a, b)
    out[31], out[32], out[33] = int(a & 127) * int(b & 127), np.gcd(a & 127, b & 127), np.lcm(a & 15, b & 7)
    out[34], out[35] = divmod(a, b)
    out[37], out[38] = np.bitwise_count(a >> 1), math.lcm(a & 127, b & 127)
    for i in range(a & 3):
        out[36] = i * 2**40 + np.left_shift(a & 1, 3) // 8 * np.int64(1) if b else 0


NARROW = ["int8", "uint16", "int16", "uint32"] * FULL


@pytest.mark.parametrize(
    "types", [*((t, t) for t in ("uint8", "int32", "int64", "uint64", *NARROW)), ("uint8", "int16")]
)
def test_integers(types):
    result = "uint64" if "uint64" in types else "int64"
    check(integer_formulas, itertools.product(*map(edges, types)), types, result)


def test_a_negated_truth_value_keeps_its_sign_as_a_float():
    def formulas(a, b, out):
        out[0], out[1] = (-1 if a > b else 0) * 2.5, -int(a > b)

    check(formulas, [(1, 2), (2, 1)], ("int32", "int32"), "float32")


def test_pythons_integers_beside_a_uint64_and_in_a_sum():
    @dl.kernel
    def mix(large, pixels, n, out):
        total, count = 0, 0
        for i in range(2):
            total += large[i]
            count += pixels[i]
        out[0], out[1], out[2], out[3] = total, count, large[0] % n, large[0] // n
        out[4], out[5], out[6] = large[0] > -n, min(large[0], -n) == -n, math.sqrt(large[0]) > 3e9
        out[7], out[8] = dl.where(n > 0, large[0], 0) % 10, pixels[0] * 256

    large, out = 2**63 + 5, on_device(np.zeros(9, "uint64"))
    dl.call_kernel(
        mix, dl.Range(1), on_device(np.uint64([large, 2])), on_device(np.uint8([200, 100])), 10, out
    )
    assert dpa.asnumpy(out).tolist() == [large + 2, 300, 3, large // 10, 1, 1, 1, 3, 51200]


def real_formulas(a, b, out):
    out[0], out[1], out[2], out[3] = np.add(a, b), np.subtract(a, b), np.multiply(a, b), np.divide(a, b)
    out[4], out[5], out[6], out[7] = np.remainder(a, b), np.floor_divide(a, b), np.negative(a), np.less(a, b)
    out[8], out[9], out[10], out[11] = np.fmax(a, b), np.fmin(a, b), np.logaddexp(a, b), np.logaddexp2(a, b)
    out[12], out[13], out[14], out[15] = np.heaviside(a, b), np.signbit(a), np.deg2rad(a), np.reciprocal(a)
    out[16], out[17], out[18] = np.logical_and(a, b), np.logical_not(a), np.ldexp(a, -130)
    out[19], out[20] = np.frexp(a)
    out[21], out[22] = np.modf(a)
    out[23], out[24], out[25] = np.spacing(a) if a else 0, np.square(a), np.power(a, b)
    out[26], out[27] = np.copysign(1, a % b) if a % b == 0 else 0, math.log(8, 2 + np.signbit(a))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ufuncs_of_floats(dtype):
    values = [-math.inf, -4, -0.75, 0, 2, 7.5, 1e15, math.inf, math.nan]
    rtol = 1e-6 if dtype == "float32" else 1e-14
    check(real_formulas, itertools.product(values, values), [dtype] * 2, dtype, rtol=rtol, atol=2e-38)


def complex_formulas(a, b, out):
    out[0], out[1], out[2], out[3], out[4] = a / b, abs(a), a / 2, 1 / b, np.divide(a, b)
    out[5], out[6], out[7], out[8] = np.conjugate(a), np.sqrt(a), np.abs(a), np.log(a)
    if abs(a) < 9 and abs(b) < 9:
        out[9], out[10], out[11], out[12] = np.exp(a), a**2, a**b, np.square(a)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(dtype):
    values = [0, 1 + 2j, -3 + 0.5j, -2j, -4, 3e30 - 4e30j]
    rtol = 4e-6 if dtype == "complex64" else 1e-14
    check(complex_formulas, itertools.product(values, values), [dtype] * 2, dtype, rtol=rtol)


START = np.float64(1.7e9)


def test_numpys_float64_keeps_its_digits_beside_float32():
    @dl.kernel
    def since(out, now, start):
        out[0] = now - start

    @dl.kernel
    def since_start(out, now):
        out[1] = now - START

    out = on_device(np.zeros(2, "float32"))
    dl.call_kernel(since, dl.Range(1), out, START + 1, START)
    dl.call_kernel(since_start, dl.Range(1), out, 1.7e9 + 2)
    assert dpa.asnumpy(out).tolist() == [1, 2]
