from typing import NamedTuple

import numpy as np
import pytest
import torch

import dparrays as dpa
from tests import oracles
from tests.support import (
    DRAWS,
    FULL,
    VIEWS,
    assert_close,
    check_into_guarded_out,
    normal,
    on_device,
    results_of,
    usual,
    viewed,
)


class Case(NamedTuple):
    window: tuple
    stride: tuple
    padding: tuple
    channels: int
    dtype: str
    view: str
    out_view: str
    count_include_pad: bool = True
    divide: bool = True
    activation: object = None


CASES = [
    Case((2, 2), (2, 2), ((0, 0), (0, 0)), 5, "float32", "first", "first"),
    Case((3, 3), (2, 2), ((1, 1), (2, 0)), 83, "float32", "last", "last", count_include_pad=False),
    Case((2, 3, 2), (3, 1, 2), ((0, 1), (1, 1), (0, 0)), 3, "float16", "last", "last", activation="sigmoid"),
    Case((5,), (3,), ((4, 2),), 20, "float16", "padded", "yxfb", divide=False),
    Case((2, 12), (2, 11), ((0, 0), (3, 0)), 2, "float64", "reversed", "stepped"),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    window, stride = rng.integers(1, 6, (2, rng.integers(1, 4))).tolist()
    padding = tuple(tuple(rng.integers(0, width, 2).tolist()) for width in window)
    names = (str(rng.choice(c)) for c in (["float16", "float32", "float64"], VIEWS, VIEWS))
    flags = (rng.random(2) < 0.7).tolist()
    return Case(
        tuple(window),
        tuple(stride),
        padding,
        int(rng.integers(1, 90)),
        *names,
        *flags,
        [None, "exp"][seed % 2],
    )


@pytest.mark.parametrize(
    "case", usual(CASES, but=[2, 4]) + [random_case(seed) for seed in range(50 * FULL)], ids=str
)
def test_every_kernel_matches_the_oracle(case):
    rng, rank = np.random.default_rng(1), len(case.window)
    for _ in range(DRAWS):
        inputs = rng.integers(1, [9000, 50, 12][rank - 1], rank)
        last_start = (inputs - 1) * case.stride - np.array(case.padding)[:, 0]
        size = np.maximum(last_start + rng.integers(1, np.array(case.window) + 3), 1).tolist()
        x = normal(rng, (rng.integers(1, 4), case.channels, *inputs), case.dtype)
        shared = {
            name: getattr(case, name)
            for name in ("stride", "padding", "count_include_pad", "divide", "activation")
        }
        expected = oracles.avg_unpool(x, case.window, size=size, **shared)
        args, options = (viewed(x, case.view), case.window), shared | {"output_size": size}
        check_into_guarded_out(dpa.avg_unpool, args, options, expected, case.dtype, case.out_view)


@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize("ceil_mode", [True, False])
def test_it_is_the_gradient_of_pytorchs_pooling(ceil_mode, count_include_pad):
    options = {"stride": 2, "padding": 1, "count_include_pad": count_include_pad}
    image = torch.zeros(2, 3, 10, 37, dtype=torch.float64, requires_grad=True)
    pooled = torch.nn.functional.avg_pool2d(image, 3, ceil_mode=ceil_mode, **options)
    grad = normal(np.random.default_rng(2), pooled.shape)
    pooled.backward(torch.tensor(grad).double())
    assert_close(dpa.avg_unpool(on_device(grad), 3, output_size=(10, 37), **options), image.grad)


@pytest.mark.parametrize(
    ("x", "window", "options", "expected"),
    [
        ([3, 4], 3, {"stride": 2, "output_size": 4}, [1, 1, 3, 2]),
        ([2, 6], 2, {}, [1, 1, 3, 3]),
        ([2, 6], 2, {"divide": False}, [2, 2, 6, 6]),
        ([3, 6], 3, {"stride": 2, "padding": "same"}, [1, 1, 3, 2]),
        ([2, 6], 3, {"stride": 2, "padding": "same_lower", "count_include_pad": False}, [1, 3, 2, 2]),
        ([2, 6], 2, {"stride": 3, "activation": ("linear", 1, 10)}, [11, 11, 0, 13, 13]),
    ],
    ids=str,
)
def test_known_values(x, window, options, expected):
    for y in results_of(dpa.avg_unpool, on_device(np.array([[x]], "float32")), window, **options):
        assert_close(y, [[expected]])
