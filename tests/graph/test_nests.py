"""Reductions, and the steps that fuse with them, from every family of kernels."""

import numpy as np
import pytest

import dparrays as dpa
from dparrays.graph.reductions import reduced
from tests.graph.agreement import assert_agrees
from tests.graph.sketches import run_sketch
from tests.support import FULL, PLANNED_AS_GPU, assert_close, normal, on_device, usual, viewed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about empty and infinite values
KERNELS = ["gpu_vectors", "reference"] + ["cpu_vectors"] * (not PLANNED_AS_GPU)


def assert_alike(y, expected, context=""):
    y, expected = dpa.asnumpy(y), np.asarray(expected)
    exact = ~np.isfinite(expected) | (expected.dtype.kind != "f")
    np.testing.assert_array_equal(y[exact], expected[exact], context)
    if not exact.all():
        assert_close(y[~exact], expected[~exact], context=context)


def check(function, *arrays, view="first", kernels=KERNELS):
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in arrays]
    expected = function(*wide)
    for kernel in kernels:
        with dpa.use_kernel(kernel):
            found = dpa.jit(function)(*(viewed(x, view) for x in arrays))
        for y, z in zip(found, expected, strict=True):
            assert_alike(y, z, f"from {kernel} for {[x.shape for x in arrays]}")


def launches(function, *arrays):
    return dpa.explain(dpa.jit(function), *map(on_device, arrays)).launches


@pytest.mark.parametrize("view", ["first", "last", "stepped", "reversed"] if FULL else ["first"])
@pytest.mark.parametrize("axes", usual([(2, 3), (0, 2, 3), (1,), (0, 1, 2, 3), ()], but=[3]))
def test_means_over_any_axes(axes, view):
    rng = np.random.default_rng(0)
    for shape in ((9, 21, 9, 11), (9, 600, 9, 9), (9, 9, 131, 101)):
        check(lambda x: [x.mean(axes)], normal(rng, shape) + 1, view=view)


def test_each_kind_with_nan_and_infinity():
    x = 1000 + normal(np.random.default_rng(1), (6, 77))
    x[0, 5], x[1, 76], x[2, 0], x[3, :2] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    check(lambda x: [x.sum(1), x.var(1), x.max(1), x.min(1)], x)


@pytest.mark.parametrize("value", [0.1, 3e38])
def test_long_means_neither_drift_nor_overflow(value):
    check(lambda x: [x.mean(0)], np.full((2**19 + 1, 3), value, "float32"))
    check(lambda x: [x.mean(1)], np.full((3, 2**19 + 1), value, "float32"))


def test_an_empty_sum_is_zero():
    check(lambda x: [x.sum(1), x.sum(0), x.sum(), x.prod(1), x.mean(1)], np.ones((2, 0), "float32"))


@pytest.mark.parametrize(("shape", "axes"), [((40, 5), (1,)), ((9, 300), (1,)), ((70, 999), (0, 1))])
def test_the_first_extreme_is_found_and_nan_beats_all(shape, axes):
    x = np.random.default_rng(2).integers(-3, 3, shape).astype("float32")
    x[1], x[2], x[3, [2, 4]] = -np.inf, np.inf, np.nan
    for kernel in KERNELS:
        with dpa.use_kernel(kernel):
            found = run_sketch(lambda g, x: [reduced(g, x, k, axes, False) for k in ("argmax", "argmin")], x)
        axis = axes[0] if len(axes) == 1 else None
        np.testing.assert_array_equal(found, [x.argmax(axis), x.argmin(axis)], kernel)


def test_integers_and_truth_values_are_exact():
    x = np.random.default_rng(3).integers(-(2**63), 2**63, (3, 20_001))
    check(lambda x: [x.sum(1), x.astype("int8").max(1), (x > 2**63 - 2**49).any(1)], x)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return [e / e.sum(-1, keepdims=True)]


def residual_norm(x, residual, gain):
    total = x + residual
    return total, total / abs(total).mean(-1, keepdims=True) * gain


def forces(position, mass):
    offset = position[None] - position[:, None]
    weight = mass / ((offset**2).sum(-1) + 0.01)
    return [(offset * weight[:, :, None]).sum(1)]


def nearest(a, b):
    return [((a[:, None] - b) ** 2).sum(-1).min(1)]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (softmax, [(37, 1000)]),
        (softmax, [(500, 3)]),
        (residual_norm, [(3, 5, 64), (3, 5, 64), (64,)]),
        (forces, [(50, 3), (50,)]),
        (nearest, [(70, 3), (41, 3)]),
        (nearest, [(20, 40), (18, 40)]),
    ],
)
def test_reductions_and_their_steps_are_one_kernel(function, shapes):
    rng = np.random.default_rng(4)
    arrays = [normal(rng, shape) for shape in shapes]
    assert len(launches(function, *arrays)) == 1
    check(function, *arrays)


def test_a_row_that_is_too_long_takes_stages():
    check(softmax, normal(np.random.default_rng(5), (1, 300_001)))


def test_coordinates_are_unrolled_and_written_in_place():
    def normalize(x):
        x /= np.sqrt((x * x).sum(-1, keepdims=True))
        return [x]

    check(normalize, normal(np.random.default_rng(6), (6001, 3)))


def test_two_long_axes_that_are_reduced_in_both_orders():
    def function(a, b):
        gap = abs(a[:, None] - b)
        return (gap.sum(1).max(1) + gap.max(2).sum(1),)

    rng = np.random.default_rng(8)
    check(function, normal(rng, (20, 40)), normal(rng, (18, 40)), kernels=KERNELS[-1:])


def test_a_sum_that_meets_itself_transposed():
    def function(x):
        total = x.sum(1, keepdims=True)
        return [x + total + total.T]

    check(function, normal(np.random.default_rng(7), (20, 20)))


def test_values_that_were_just_converted_to_floats():
    def function(k):
        return [(k > 0).mean(), k.std(), k.astype("float32").argmax(), k.astype("float16").min()]

    for size in (50, 100_000):
        assert_agrees(function, [np.random.default_rng(9).integers(-99, 99, size)])


def test_a_variance_that_overflows_is_infinite():
    check(lambda x: [x.var(1)], 1e200 * np.random.default_rng(10).normal(size=(6, 77)), kernels=KERNELS[-1:])


def test_a_single_result_that_no_data_decides_is_an_array():
    assert_agrees(lambda x: [x.argmax(1), x[:0].sum(), x[:0].mean()], [np.ones((1, 1))])
