"""What fuses through views: stencils, rolls, stacks and generated arrays. And division by constants."""

import numpy as np
import pytest

import dparrays as dpa
from tests.graph.test_nests import KERNELS, check, launches
from tests.support import FULL, assert_close, normal, on_device


def gradient_of_a_gradient(u):
    slope = u[1:] - u[:-1]
    return [slope[1:] - slope[:-1]]


def rolled(u):
    return [np.concatenate([u[-1:], u[:-1]]) - np.concatenate([u[:, 2:], u[:, :2]], 1)]


def mirrored(u):
    return [2 * np.concatenate([u[:, 2::-1], u, u[:, :-3:-1]], 1)]


def rotary(q, cos, sin):
    half = q.shape[-1] // 2
    return [q * cos + np.concatenate([-q[..., half:], q[..., :half]], -1) * sin]


def interleaved(z):
    x, y = z[..., 0], z[..., 1]
    return [np.stack([x * x - y * y, 2 * x * y], -1)]


def filled(x):
    return [np.ones_like(x)[1:] * x[1:]]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gradient_of_a_gradient, [(30, 37)]),
        (rolled, [(30, 37)]),
        (mirrored, [(30, 37)]),
        (rotary, [(3, 7, 40), (7, 40), (7, 40)]),
        (interleaved, [(9, 1001, 2)]),
        (filled, [(30, 37)]),
    ],
)
def test_it_is_one_kernel_with_nothing_stored(function, shapes):
    arrays = [normal(np.random.default_rng(i), shape) for i, shape in enumerate(shapes)]
    explanation = dpa.explain(dpa.jit(function), *map(on_device, arrays))
    assert (len(explanation.launches), explanation.constant_bytes) == (1, 0)
    check(function, *arrays, kernels=KERNELS if FULL else KERNELS[::2])


def test_a_step_that_moves_before_a_reshape_forgets_its_order():
    check(lambda x: [np.cumsum(x.T, 0) % 19 - 9], np.arange(35).reshape(5, 7), kernels=KERNELS[-1:])


def test_sweeps_take_turns_between_two_arrays():
    def sweeps(u):
        for _ in range(3):
            u[1:-1, 1:-2] = u[:-2, 1:-2] - u[2:, 2:-1]
            u[:, 0] = u[:, 1]

    expected = normal(np.random.default_rng(0), (200, 201))
    dpa.jit(sweeps)(u := on_device(expected.copy()))
    sweeps(expected)
    assert_close(u, expected)
    assert sum(launch.operation.startswith("write float32[198") for launch in launches(sweeps, expected)) < 2


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"] + ["int32", "uint32", "uint8"] * FULL)
def test_division_by_a_constant_is_exact(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 300, dtype)
    x[:5] = limits.min, limits.max, 0, limits.max - 1, limits.min + 1
    for divisor in (3, 7, 100, 127, limits.max // 2, limits.max // 2 + 2, limits.max):
        found = dpa.jit(lambda x, n: (x // n, x % n, x // 16, x % 16))(on_device(x), divisor)
        np.testing.assert_array_equal(
            [*map(dpa.asnumpy, found)], [x // divisor, x % divisor, x // 16, x % 16]
        )


def test_half_powers_keep_their_special_values():
    x = np.float32([-np.inf, -2, -0.0, 0, 1e-20, 3, 1e20, np.inf, np.nan])
    for y, power in zip(dpa.jit(lambda x: (x**1.5, x**-2.5))(on_device(x)), (1.5, -2.5), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(dpa.asnumpy(y), x**power, 1e-6, 1e-37)
