import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from tests.ops.autograd import assert_values, check_against_pytorch, finished, seeds, signal
from tests.support import DRAWS, FULL, assert_close, normal, on_device, results_of, viewed


@seeds("first", "last", "last", more=30)
def test_every_kernel_matches_pytorch(seed, view, dtype):
    training = seed % 7 not in (2, 4, 6)
    rng, activation = np.random.default_rng(seed), "silu" if seed > 9 and seed % 4 < 2 else None

    def oracle(x, weight, bias, residual=None):
        running = [None if training else torch.tensor(a).double() for a in stats]
        return finished(
            functional.batch_norm(x, *running, weight, bias, training, eps=0.01), residual, activation
        )

    for draw in range(DRAWS + 1):
        rank, channels = draw % 4, rng.choice([1, 3, 20, 70] if seed > 9 else [3, 21, 70])
        shape = (
            rng.integers(3, 40 if rank == 0 else 6),
            channels,
            *rng.integers(1, [2, 900, 40, 9][rank], rank),
        )
        mean, deviation, weight, bias = normal(rng, (4, channels), dtype)
        stats = mean, deviation**2 + 1
        arrays = {"x": normal(rng, shape, dtype) + 2, "weight": weight, "bias": bias}
        arrays |= {"residual": normal(rng, shape, dtype)} if activation else {}
        options = {"eps": 0.01, "activation": activation, "stats": None if training else stats}
        check_against_pytorch(dpa.batch_norm, oracle, arrays, options, view)


@pytest.mark.parametrize("shape", [(37, 140, 7, 7), (3, 140, 4, 4)] if FULL else [(37, 140, 7, 7)], ids=str)
def test_many_channels_of_small_maps(shape):
    """A CPU joins their lines, and a GPU gives each channel a work-group."""
    rng = np.random.default_rng(0)
    weight, bias = normal(rng, (2, shape[1]))
    arrays = {"x": normal(rng, shape) + 10 * normal(rng, (shape[1], 1, 1)), "weight": weight, "bias": bias}

    def oracle(x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    check_against_pytorch(dpa.batch_norm, oracle, arrays, {}, "first")


def test_the_variance_is_biased_and_the_count_gives_the_other():
    for y, stats in results_of(dpa.batch_norm, signal([1, 2, 6]), return_stats=True):
        assert_values([y], [-0.925819, -0.462910, 1.388729])
        mean, var, count = map(dpa.asnumpy, (stats.mean, stats.var, stats.count))
        assert mean.shape == var.shape == count.shape == (1,)
        assert_values([np.r_[0.1 * mean, 0.9 + 0.1 * var * count / (count - 1)]], [0.3, 1.6])


@pytest.mark.parametrize("view", ["first", "last"])
def test_statistics_of_parts_of_a_batch_merge_and_keep_a_small_spread(view):
    rng = np.random.default_rng(0)
    x, grad = normal(rng, (5, 12, 100), scale=0.1) + 10000, viewed(normal(rng, (5, 12, 100)), view)
    wide, array = x.astype(float), viewed(x, view)
    first, second = (dpa.batch_norm(viewed(part, view), return_stats=True)[1] for part in (x[:2], x[2:]))
    stats = first.merge(second)
    assert_close(stats.var, wide.var((0, 2)))
    assert_values([stats.count], [500] * 12)
    expected = functional.batch_norm(torch.tensor(wide), None, None, training=True)
    for y in results_of(dpa.batch_norm, array, stats=stats):
        assert_close(y, expected)
    own, saved = (dpa.batch_norm_backward(grad, array, saved=each).x for each in (None, stats))
    assert_close(saved, dpa.asnumpy(own))


def test_given_statistics_come_back():
    y, stats = dpa.batch_norm(signal([1, 5]), stats=[[3], [4]], eps=0, return_stats=True)
    assert_values([y], [-1, 1])
    assert_values([np.r_[dpa.asnumpy(stats.mean), dpa.asnumpy(stats.var)]], [3, 4])


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0), (0, 3)])
def test_no_values_have_zero_statistics_and_gradients(shape):
    x = on_device(np.ones(shape, "float32"))
    y, stats = dpa.batch_norm(x, return_stats=True)
    gradients = dpa.batch_norm_backward(y, x, [1, 2, 3], [4, 5, 6])
    assert y.shape == gradients.x.shape == shape
    assert_values([stats.mean, stats.var, stats.count, gradients.weight, gradients.bias], [0] * 3)
