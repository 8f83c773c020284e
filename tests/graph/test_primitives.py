"""The table of primitives against NumPy and PyTorch. Many share a launch, so few kernels are compiled."""

import itertools

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.scalars.primitives import PRIMITIVES, named_by
from tests.graph.sketches import run_sketch
from tests.support import DEVICE, FULL, on_device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = {ours: getattr(np, theirs) for theirs, ours in named_by("numpy").items() if hasattr(np, theirs)}
UFUNCS = {name: f for name, f in UFUNCS.items() if isinstance(f, np.ufunc)} | {"pow": np.power, "abs": np.abs}
SIGNED, UNSIGNED = ["int8", "int16", "int32", "int64"], ["uint8", "uint16", "uint32", "uint64"]


def pairs_of(values, dtype):
    """Their count is odd, so the last vector is a partial one."""
    values = np.array(values[: len(values) - 1 + len(values) % 2], dtype)
    return [np.ascontiguousarray(grid.ravel()) for grid in np.meshgrid(values, values)]


def awkward_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, high, high - 1, high // 3, 0, 1, 2, 3, 7, 8, 63, 64, -1, -2, -7, 12345]
    return [n for n in [*values, 10**9, 2**53 + 1, 1700000000999999999] if low <= n <= high]


def all_ufuncs(names):
    """In chains, whose steps join into few kernels."""

    def function(a, b):
        results = []
        for name in names:
            operands = (a, b & 127 if name == "pow" and a.dtype.kind != "f" else b)[: UFUNCS[name].nin]
            results.append(UFUNCS[name](*operands))
        return results

    return function


def assert_same(found, expected, context="", rtol=0):
    found = dpa.asnumpy(found)
    assert found.dtype == expected.dtype, context
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, context)
        return
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-37, err_msg=context)


def folded(results):
    """One array that changes if any of them does, so that they are all one kernel."""
    total = results[0].astype("uint64")
    for result in results[1:]:
        total = total * np.uint64(0x9E3779B97F4A7C15) + result.astype("uint64")
    return total


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED] if FULL else ["int16", "int64", "uint64"])
@pytest.mark.parametrize("kernel", ["cpu", "gpu", "reference"] if FULL else [None])
def test_integers_are_exact(dtype, kernel):
    a, b = pairs_of(awkward_integers(dtype), dtype)
    names = [n for n, f in UFUNCS.items() if PRIMITIVES[n].integers and n not in ("rint", "signbit")]
    function = all_ufuncs(names)
    if kernel == "cpu" and "cuda" in str(getattr(on_device(a), "device", "")).lower():
        kernel = None
    with dpa.use_kernel(kernel) if kernel else np.errstate():
        found = dpa.jit(lambda a, b: folded(function(a, b)))(on_device(a), on_device(b))
    if not np.array_equal(dpa.asnumpy(found), folded(function(a, b))):  # find out which
        results = dpa.jit(function)(on_device(a), on_device(b))
        for name, result, expected in zip(names, results, function(a, b), strict=True):
            assert_same(result, expected, name)
    assert_same(found, folded(function(a, b)))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_least_integer_stays_negative_when_its_sign_changes(dtype):
    def function(a):
        changed = [-a, abs(a), 0 - a, a * -1, a // -1, -abs(a), ~a + 1]
        return folded([*changed, *(each < 0 for each in changed), *(each >> 1 for each in changed)])

    a = np.array(awkward_integers(dtype), dtype)
    assert_same(dpa.jit(function)(on_device(a)), function(a))


def test_truth_values_follow_numpy():
    a, b = pairs_of([False, True, True, False, True], bool)
    names = "add mul maximum minimum abs lt ge eq ne bitwise_and bitwise_or bitwise_xor invert logical_not"
    function = all_ufuncs(names.split())
    assert_same(
        dpa.jit(lambda a, b: folded(function(a, b)))(on_device(a), on_device(b)), folded(function(a, b))
    )


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda a: a // 10**9, np.int64([1700000000999999999]), [1700000000]),
        (np.square, np.int16([12345]), [27825]),
        (lambda a: (a < 300) & (a > -1) & (a != 2**70), np.uint8([0, 255]), [True, True]),
        (lambda a: a.astype("uint64") > a, np.int64([-1, 1, 2**62 + 1]), [True, False, False]),
        (lambda a: 1 / (a % 2), np.float32([-4]), [np.inf]),
        (lambda a: 1 / (a % -2), np.float32([4]), [-np.inf]),
    ],
)
def test_known_values(function, x, expected):
    assert dpa.asnumpy(dpa.jit(function)(on_device(x))).tolist() == expected


@pytest.mark.parametrize("source", ["float32", "int64", *(["float64", "uint64", "int8", "bool"] * FULL)])
def test_conversions_follow_numpy(source):
    is_float = source.startswith("float")
    floats = [0.0, -0.0, 0.9, -0.9, 1.5, -1.5, 127.9, 200.5, 2.0**31 - 128, -(2.0**31), 1e9]
    x = np.array(floats if is_float else [0, 1] if source == "bool" else awkward_integers(source), source)
    targets = ["bool", "int8", "uint16", "int32", "int64", "float32"] + ["uint32", "uint64"] * (not is_float)

    def function(x):
        return folded(
            [
                x.astype(name).astype("int64") if "float" not in name else x.astype(name) > 2e9
                for name in targets
            ]
        )

    assert_same(dpa.jit(function)(on_device(x)), function(x))


FLOATS = [0.0, -0.0, 0.3, -0.7, 1.0, -1.0, 2.0, -4.0, 2.5, 7.0, 1e-20, -1e20, np.inf, -np.inf, np.nan]
BINARY = [name for name, f in UFUNCS.items() if PRIMITIVES[name].floats and f.nin == 2]
UNARY = [name for name, f in UFUNCS.items() if PRIMITIVES[name].floats and f.nin == 1]


@pytest.mark.parametrize("names", [BINARY, UNARY], ids=["binary", "unary"])
def test_floats_follow_numpy_at_zeros_and_infinities(names):
    a, b = pairs_of(FLOATS, "float32")

    def sketch(g, a, b, which):
        result = g.full((), 0.0, "float32")
        for index, name in enumerate(names):
            value = g.map(name, *(a, b)[: UFUNCS[name].nin])
            result = g.map(
                "select", g.map("eq", which, float(index), dtype="bool"), value, result, dtype="float32"
            )
        return result

    which = np.arange(len(names), dtype="float32")[:, None] + np.zeros_like(a)
    (found,) = run_sketch(sketch, *(np.ascontiguousarray(x) for x in np.broadcast_arrays(a, b, which)))
    for name, row in zip(names, found, strict=True):
        expected = UFUNCS[name](*(x.astype(float) for x in (a, b)[: UFUNCS[name].nin])).astype("float32")
        np.testing.assert_allclose(row, expected, rtol=2e-5, atol=1e-37, err_msg=name)
        if name not in (
            "maximum",
            "minimum",
            "fmax",
            "fmin",
            "heaviside",
        ):  # NumPy's loops differ on these zeros
            assert np.array_equal(np.signbit(row)[expected == 0], np.signbit(expected)[expected == 0]), name


IN_PYTORCH = {ours: theirs for theirs, ours in named_by("torch").items() if hasattr(torch, theirs)}
IN_PYTORCH |= {"truediv": "div", "mod": "remainder", "degrees": "rad2deg", "radians": "deg2rad"}


def test_slopes_are_pytorchs():
    """Those of the named activations, by their first operand, are among the operations' tests."""
    arity = {name: len(PRIMITIVES[name].slopes) for name in IN_PYTORCH}
    skipped = ("select", "floordiv", "clamp", "relu")
    cases = [
        (name, at)
        for name in IN_PYTORCH
        for at in range(PRIMITIVES[name].defaults is not None, arity[name])
        if not PRIMITIVES[name].compares and name not in skipped
    ]
    operands = np.array(list(itertools.product([0.3, 0.75, 2.0], [-1.7, 0.45, 2.0])), "float32").T

    def sketch(g, a, b, which):
        result = g.full((), 0.0, "float32")
        for index, (name, at) in enumerate(cases):
            value = g.map(name, *(a, b)[: arity[name]], slope=at)
            result = g.map(
                "select", g.map("eq", which, float(index), dtype="bool"), value, result, dtype="float32"
            )
        return result

    which = np.arange(len(cases), dtype="float32")[:, None]
    (found,) = run_sketch(sketch, *(np.ascontiguousarray(x) for x in np.broadcast_arrays(*operands, which)))
    assert len(cases) > 40
    for (name, at), row in zip(cases, found, strict=True):
        given = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in operands[: arity[name]]]
        (expected,) = torch.autograd.grad(getattr(torch, IN_PYTORCH[name])(*given).sum(), given[at])
        np.testing.assert_allclose(row, expected, rtol=2e-5, atol=1e-7, err_msg=f"{name} by operand {at}")


def test_a_formula_knows_its_coordinates():
    def sketch(g, x):
        rows, columns = g.along(g.positions(5), 0, 2), g.cut(g.positions(42), 0, slice(None, None, -2))
        return g.map(
            "select", g.map("le", columns, g.map("mul", rows, 9), dtype="bool"), x, columns, dtype="float32"
        )

    x, columns = np.full((5, 21), -1, "float32"), np.arange(42)[::-2]
    assert np.array_equal(*run_sketch(sketch, x), np.where(columns <= 9 * np.arange(5)[:, None], x, columns))


@pytest.mark.skipif("cuda" in (DEVICE or ""), reason="it would be an assertion on the card")
def test_a_negative_power_of_an_integer_is_numpys_error():
    power, base = dpa.jit(lambda a, b: a ** (b - 1)), on_device(np.arange(5))
    assert dpa.asnumpy(power(base, on_device(np.full(5, 3)))).tolist() == [0, 1, 4, 9, 16]
    with pytest.raises(ValueError, match="must not be negative, but one is -1"):
        power(base, base)
