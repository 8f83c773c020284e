import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from tests.ops.autograd import assert_values, check_against_pytorch, seeds, signal
from tests.support import DRAWS, FULL, normal, on_device, results_of, viewed


def pool(x, window, **options):
    return getattr(functional, f"max_pool{x.ndim - 2}d")(x, window, return_indices=True, **options)


def check_indices(x, options, view):
    values, places = pool(torch.tensor(x.astype(float)), **options)
    for y, indices in results_of(dpa.max_pool, viewed(x, view), **options, return_indices=True):
        np.testing.assert_array_equal(dpa.asnumpy(y), values.numpy().astype(x.dtype), strict=True)
        np.testing.assert_array_equal(dpa.asnumpy(indices), places.numpy(), strict=True)


def random_options(rng):
    window = rng.integers(1, 5, rng.integers(1, 4))
    stride, dilation = rng.integers(1, 4, (2, len(window))).tolist()
    padding = rng.integers(0, window // 2 + 1).tolist()
    return {"window": window.tolist(), "stride": stride, "dilation": dilation, "padding": padding}


RESNET = {"window": [3, 3], "stride": 2, "dilation": 1, "padding": 1}


@seeds("first", "last")
def test_every_kernel_matches_pytorch(seed, view, dtype):
    """Values are few, so that most windows hold a tie."""
    rng = np.random.default_rng(seed)
    options = random_options(rng) if seed > 9 else RESNET
    reach = (np.array(options["window"]) - 1) * options["dilation"] + 1
    for draw in range(DRAWS):
        size = reach + rng.integers(1, [150, 40, 6][len(reach) - 1], len(reach))
        x = normal(rng, (rng.integers(1, 3), rng.choice([3, 20, 36]), *size), dtype).round()
        given = options | {"ceil_mode": draw % 2 == 1}
        check_against_pytorch(dpa.max_pool, lambda x, o=given: pool(x, **o)[0], {"x": x}, given, view)
        check_indices(x, given, view)


@pytest.mark.parametrize("view", ["first", "last"] if FULL else ["first"])
def test_one_window_over_the_whole_image(view):
    x = normal(np.random.default_rng(0), (2, 8, 12, 20)).round()
    options = {"window": x.shape[2:]}
    check_against_pytorch(dpa.max_pool, lambda x: pool(x, **options)[0], {"x": x}, options, view)
    check_indices(x, options, view)


def test_indices_in_neither_of_the_kernels_orders():
    check_indices(normal(np.random.default_rng(0), (2, 3, 9, 8)).round(), RESNET, "yxfb")


def test_it_does_not_start_from_a_finite_number():
    x = signal([-np.inf, -np.inf, 5, 5, np.nan, 2])
    values, indices = zip(*results_of(dpa.max_pool, x, 2, return_indices=True), strict=True)
    assert_values(values, [-np.inf, 5, np.nan])
    assert_values(indices, [0, 2, 4])
    gradients = results_of(dpa.max_pool_backward, signal([1, 2, 3]), x, 2)
    assert_values([each.x for each in gradients], [1, 0, 2, 0, 3, 0])


def test_the_gradient_through_pooling_and_unpooling_with_a_repeated_index():
    x = signal([1, 8, 2, 3])
    with dpa.use_kernel("reference"):
        y, indices = dpa.max_pool(x, 2, stride=1, return_indices=True)
        assert_values([dpa.max_unpool(y, indices, 2, stride=1)], [0, 8, 0, 3])
        grad = dpa.max_unpool_backward(signal([1, 10, 100, 1000]), y, indices, 2, stride=1).x
        assert_values([dpa.max_pool_backward(grad, x, 2, stride=1).x], [0, 10, 0, 1000])


def test_a_window_whose_taps_all_miss_the_image():
    x, options = signal([5]), {"dilation": 2, "padding": 1}
    values, indices = zip(*results_of(dpa.max_pool, x, 2, **options, return_indices=True), strict=True)
    assert_values(values, [-np.inf])
    assert_values(indices, [-1])
    assert_values([dpa.max_pool_backward(signal([1]), x, 2, **options).x], [0])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int16"] if FULL else ["int8"])
def test_integers_keep_their_type(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (1, 8, 9, 20), dtype, endpoint=True)
    x[..., :3, :3], x[..., -1, -1] = limits.min, limits.max
    check_indices(x, RESNET, "last")


def test_an_empty_batch():
    x = on_device(np.ones((0, 2, 5), "float32"))
    y, indices = dpa.max_pool(x, 2, return_indices=True)
    assert y.shape == indices.shape == (0, 2, 2)
    assert dpa.max_pool_backward(y, x, 2).x.shape == x.shape
