"""Seeded programs of reductions, broadcasts, views and writes, in integers or floats that stay exact."""

import random

import numpy as np
import pytest

import dparrays as dpa
from tests.graph.test_nests import KERNELS
from tests.support import FULL, viewed

SIZES = (1, 2, 3, 3, 4, 7, 9, 16, 33, 33, 130, 700)
LARGEST = 300_000


def some_axes(rng, x):
    return tuple(axis for axis in range(x.ndim) if rng.random() < 0.5) or (x.ndim - 1,)


def combine(rng, x, pool):
    y = rng.choice(pool)
    for a, b in ((x, y), (x, y.T), (x, y[..., None]), (x[:, None], y), (x, x.T), (x, x[::-1])):
        pairs = list(zip(a.shape[::-1], b.shape[::-1], strict=False))
        if all(1 in pair or pair[0] == pair[1] for pair in pairs) and a.size * b.size:
            shape = np.broadcast_shapes(a.shape, b.shape)
            if np.prod(shape) <= LARGEST and len(shape) <= 4:
                return rng.choice([np.add, np.subtract, np.maximum, lambda a, b: np.where(a > b, a, -b)])(
                    a, b
                )
    raise AssertionError


def fold(rng, x, pool):
    kind, axes = rng.choice(["sum", "max", "min"]), some_axes(rng, x)
    total = np.clip(x, -5, 5) if kind == "sum" else x
    total = getattr(total, kind)(axes, keepdims=len(axes) == x.ndim or rng.random() < 0.7)
    return x - total if total.ndim == x.ndim and rng.random() < 0.5 else total


def differ(rng, x, pool):
    x = np.swapaxes(x, 0, axis := rng.randrange(x.ndim))
    return np.swapaxes(x[1:] - x[:-1] if len(x) > 1 else x + 1, 0, axis)


def roll(rng, x, pool):
    axis = rng.randrange(x.ndim)
    first, second = np.split(x, [rng.randrange(x.shape[axis] + 1)], axis)
    return np.concatenate([rng.choice([second, -second]), first], axis) + x


def stack(rng, x, pool):
    if x.ndim > 3 or x.size > LARGEST // 3:
        return x[..., 0]
    return np.stack([x + 1, -x, x][: rng.choice([2, 3])], rng.choice([0, -1]))


def update(rng, x, pool):
    if rng.random() < 0.5 or len(x) < 3:
        x -= x.max(some_axes(rng, x), keepdims=True)
    else:
        x[1:-1] = np.minimum(x[2:], x[:-2]) + 1
    return x


def program(seed):
    def run(*arrays):
        rng, pool = random.Random(seed), list(arrays)
        for _ in range(rng.randint(2, 7)):
            step = rng.choice([combine, combine, combine, fold, fold, fold, differ, roll, stack, update])
            y = step(rng, pool[-1] if rng.random() < 0.7 else rng.choice(pool), pool)
            pool.append(y if y.ndim else y[None])
        return [pool[-1], *rng.sample(pool, rng.randint(0, 2)), *arrays]

    return run


@pytest.mark.parametrize("seed", range(400 if FULL else 8))
def test_a_random_program_gives_numpys_values(seed):
    rng, shape = random.Random(seed), [LARGEST + 1]
    while np.prod(shape) > LARGEST:
        shape = rng.choices(SIZES, k=rng.randint(1, 3))
    dtype, view = (
        rng.choice(["float32", "float64", "int64"]),
        rng.choice(["first"] * 3 + ["last", "stepped", "padded"]),
    )
    numbers = np.random.default_rng(seed)
    arrays = [numbers.integers(-9, 10, each).astype(dtype) for each in (shape, shape[-1:], shape)]
    with dpa.use_kernel(KERNELS[-(seed % 2)]):
        found = dpa.jit(program(seed))(*(viewed(x, view) for x in arrays))
    for y, expected in zip(found, program(seed)(*arrays), strict=True):
        np.testing.assert_array_equal(dpa.asnumpy(y), expected, strict=True)
