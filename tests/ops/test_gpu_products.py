"""The `gpu` kernels that multiply, at their edges. They run on any device, the CPU included."""

import numpy as np
import pytest
import torch

import dparrays as dpa
from tests.support import DEVICE, FULL, PLANNED_AS_GPU, assert_close, kernels_for, normal, viewed


def gpu_results(op, *arrays, view="last", **options):
    """From each `gpu` kernel that takes the call."""
    arrays = [viewed(array, view) for array in arrays]
    names = [name for name in kernels_for(op, *arrays, **options) if name.startswith("gpu")]
    assert names
    for name in names:
        with dpa.use_kernel(name):
            yield name, op(*arrays, **options)


def convolve(x, weight, transposed=False, **options):
    """By PyTorch in float64, whose plain sums keep groups apart."""
    function = getattr(torch, f"conv{'_transpose' * transposed}{x.ndim - 2}d")
    return function(*(torch.as_tensor(a).double() for a in (x, weight)), **options)


def weight_gradient(grad, x, weight, **options):
    leaf = torch.tensor(weight).double().requires_grad_()
    convolve(x, leaf, **options).backward(torch.tensor(grad).double())
    return leaf.grad


def assert_same_places(found, expected, context):
    found, expected = dpa.asnumpy(found), np.asarray(expected)
    finite = np.isfinite(expected)
    assert finite.any()
    assert np.isinf(expected).any()
    np.testing.assert_array_equal(
        np.where(np.isfinite(found), 0, found), np.where(finite, 0, expected), context
    )
    assert_close(np.where(finite, found, 0), np.where(finite, expected, 0), context=context)


def spoiled(rng, array):
    array = array.copy()
    for value in np.inf, -np.inf, np.nan, np.inf:
        array[tuple(rng.integers(array.shape))] = value
    return array


SHAPES = {
    "dense": ((3, 40, 9, 11), (24, 40, 3, 3), {}),
    "whole boxes": ((19, 40, 9, 11), (24, 40, 3, 3), {}),
    "two channels": ((3, 2, 19, 22), (24, 2, 3, 5), {"dilation": (1, 2)}),
    "three channels": ((3, 3, 19, 22), (24, 3, 3, 5), {"stride": 2}),
    "small groups": ((3, 48, 9, 11), (72, 4, 3, 3), {"groups": 12}),
    "depthwise": ((3, 22, 9, 21), (22, 1, 2, 9), {"groups": 22}),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"][: 1 + bool(DEVICE)])
@pytest.mark.parametrize("name", SHAPES)
def test_nan_and_infinity_land_where_the_plain_sum_puts_them(name, dtype):
    rng, (x_shape, weight_shape, options) = np.random.default_rng(0), SHAPES[name]
    # Whole numbers have no low part when they are split, and large ones overflow beside the largest float.
    scale = 5000 if dtype == "float32" else 1
    for x, weight in [
        (normal(rng, x_shape, dtype, scale), normal(rng, weight_shape, dtype, scale)),
        (normal(rng, x_shape, dtype).round(), normal(rng, weight_shape, dtype).round()),
    ]:
        x[-1, :, :, -1] = np.where(rng.random(x.shape[1:3]) < 0.02, np.inf, x[-1, :, :, -1])  # on an edge
        bad_x, bad_weight = spoiled(rng, x), spoiled(rng, weight)
        for operands in (bad_x, weight), (x, bad_weight):
            for kernel, y in gpu_results(dpa.conv, *operands, **options):
                assert_same_places(y, convolve(*operands, **options), kernel)
        grad = normal(rng, y.shape, dtype)
        for operands in (grad, bad_x, weight), (spoiled(rng, grad), x, weight):
            for kernel, found in gpu_results(dpa.conv_backward, *operands, wrt=("weight",), **options):
                assert_same_places(found.weight, weight_gradient(*operands, **options), kernel)


@pytest.mark.parametrize("channels", [30_000, 200_000])
def test_a_long_sum_over_channels_does_not_drift(channels):
    x, weight = np.full((1, channels, 3), 0.1, "float32"), np.ones((2, channels, 1), "float32")
    for kernel, y in gpu_results(dpa.conv, x, weight):
        assert_close(y, np.full((1, 2, 3), 0.1 * channels), context=kernel)
    x[0, 5, 1] = np.inf
    for kernel, y in gpu_results(dpa.conv, x, weight):
        assert dpa.asnumpy(y)[0, :, 1].tolist() == [np.inf] * 2, kernel


@pytest.mark.parametrize(
    ("channels", "groups", "taps", "pixels"), [(4, 1, 1, 400_000), (4, 4, 1, 400_000), (8, 1, 2000, 30_000)]
)
def test_a_long_sum_over_pixels_does_not_drift(channels, groups, taps, pixels):
    x = np.full((1, channels, pixels + taps - 1), 0.1, "float32")
    grad = np.ones((1, channels, pixels), "float32")
    weight = np.ones((channels, channels // groups, taps), "float32")
    for kernel, found in gpu_results(dpa.conv_backward, grad, x, weight, groups=groups, wrt=("weight",)):
        assert_close(found.weight, weight * 0.1 * pixels, context=kernel)


@pytest.mark.parametrize("far", [2**16, 2**32])
def test_taps_far_outside_the_image_read_zeros(far):
    """With 32-bit indices, they would wrap around into it."""
    rng, options = np.random.default_rng(1), {"dilation": (1, far // 2), "padding": (0, far // 2)}
    for groups, outputs in (1, 20), (1, 2), (20, 20):
        x, weight = normal(rng, (2, 20, 3, 8)), normal(rng, (outputs, 20 // groups, 1, 3))
        expected = convolve(x, weight[..., 1:2], groups=groups)
        if groups == 1:
            for kernel, y in gpu_results(dpa.conv, x, weight, **options):
                assert_close(y, expected, context=kernel)
        grad, wanted = expected.float().numpy(), np.zeros(weight.shape)
        wanted[..., 1:2] = weight_gradient(grad, x, weight[..., 1:2], groups=groups)
        for kernel, found in gpu_results(
            dpa.conv_backward, grad, x, weight, groups=groups, wrt=("weight",), **options
        ):
            assert_close(found.weight, wanted, context=kernel)
    x, weight = normal(rng, (2, 20, 3, 8)), normal(rng, (20, 20, 1, 3))
    for kernel, y in gpu_results(dpa.conv, x, weight, stride=(1, far), padding=(0, far)):
        expected = np.zeros(y.shape)
        expected[..., 1:2] = convolve(x[..., :3], weight)
        assert_close(y, expected, context=kernel)


DEPTHWISE = [  # channels, window, stride, dilation, transposed
    (24, (3, 3), (1, 1), (1, 1), False),
    (6, (3, 5), (2, 2), (1, 2), False),
    (5, (7,), (3,), (1,), False),
    (8, (3, 4), (2, 2), (1, 1), True),
    (33, (7, 7), (1, 1), (1, 1), False),
    (12, (2, 2), (3, 3), (2, 1), True),
    (4, (1, 3), (4, 1), (1, 3), False),
    (8, (4,), (2,), (1,), True),
    (12, (25,), (1,), (1,), False),
]
# Only NVIDIA's GPUs have the registers for it. Others run these cases with the kernel that they would take.
SLIDING = "gpu" if PLANNED_AS_GPU and "cuda" not in DEVICE else "gpu_depthwise_channels"


@pytest.mark.parametrize("case", DEPTHWISE[: None if DEVICE or FULL else 4], ids=str)
def test_the_sliding_depthwise_window(case):
    rng, (channels, window, stride, dilation, transposed) = np.random.default_rng(2), case
    op, backward = (
        (dpa.conv_transpose, dpa.conv_transpose_backward) if transposed else (dpa.conv, dpa.conv_backward)
    )
    for size in (41, 30), (7, 30):
        x, weight = normal(rng, (3, channels, *size[-len(window) :])), normal(rng, (channels, 1, *window))
        options = {
            "stride": stride,
            "dilation": dilation,
            "padding": (1, 2)[: len(window)],
            "groups": channels,
        }
        expected, bias = convolve(x, weight, transposed, **options), normal(rng, channels)
        other = normal(rng, expected.shape)
        with dpa.use_kernel(SLIDING):
            y = op(
                viewed(x, "last"), weight, bias, residual=viewed(other, "last"), activation="relu", **options
            )
        assert_close(y, (expected + torch.tensor(other + bias.reshape(-1, *[1] * len(window)))).relu())
        with dpa.use_kernel("gpu"):
            found = backward(viewed(other, "last"), viewed(x, "last"), weight, wrt=("weight",), **options)
        assert_close(found.weight, weight_gradient(other, x, weight, transposed=transposed, **options))
