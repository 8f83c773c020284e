"""NaN and infinity land where float64 puts them, and large finite values do not overflow on the way."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from tests.ops.test_extreme_values import LARGE, assert_same_specials, spoiled
from tests.ops.test_max_pool import RESNET, pool
from tests.support import DRAWS, FULL, assert_close, normal, on_device, results_of, viewed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the oracles', about NaN
each_order = pytest.mark.parametrize("view", ["first", "last"] if FULL else ["first"])


def norm_formulas(name, x, grad, weight, eps):
    """The result and the gradients, written out, since PyTorch's own rearrange their infinities."""
    axes, others = ((0, 2), (0, 2)) if name == "batch_norm" else (2, (0, 1))
    weight, centred = weight[:, None] if name == "batch_norm" else weight, name != "rms_norm"

    def mean(a):
        return a.mean(axes, keepdims=True)

    deviation = x - mean(x) if centred else x
    scale = (mean(deviation**2) + eps) ** -0.5
    z, dz = deviation * scale, grad * weight
    dx = ((dz - mean(dz) if centred else dz) - z * mean(dz * z)) * scale
    return z * weight, {"x": dx, "weight": (grad * z).sum(others)}


def softmax_formulas(name, x, grad):
    shifted = x - x.max(2, keepdims=True)
    total = np.exp(shifted).sum(2, keepdims=True)
    p = np.exp(shifted) / total
    if name == "softmax":
        return p, {"x": p * (grad - (grad * p).sum(2, keepdims=True))}
    return shifted - np.log(total), {"x": grad - p * grad.sum(2, keepdims=True)}


def check(name, arrays, grad, options, view, expected, gradients):
    given, grad = [viewed(a, view) for a in arrays], viewed(grad, view)
    for y in results_of(getattr(dpa, name), *given, **options):
        assert_same_specials(y, expected, f"{name} of {arrays[0].shape}")
    for found in results_of(getattr(dpa, f"{name}_backward"), grad, *given, **options):
        for argument, wanted in gradients.items():
            assert_same_specials(
                getattr(found, argument), wanted, f"{name}'s {argument} of {arrays[0].shape}"
            )


def check_statistics(name, x, grad, view):
    wide = x.astype(float), grad.astype(float)
    if name.endswith("softmax"):
        return check(name, [x], grad, {}, view, *softmax_formulas(name, *wide))
    weight = 1 + normal(np.random.default_rng(0), x.shape[1 if name == "batch_norm" else 2], scale=0.2)
    bias = [np.zeros_like(weight)] * (name != "rms_norm")
    # Over one or two values all of the gradient cancels but eps's part, which float32 must be able to see.
    eps = 0.1 if x.shape[2] == 1 else 1e-5
    return check(name, [x, weight, *bias], grad, {"eps": eps}, view, *norm_formulas(name, *wide, weight, eps))


@each_order
@pytest.mark.parametrize("name", ["batch_norm", "layer_norm", "rms_norm", "softmax", "log_softmax"])
def test_nan_and_infinity_in_norms_and_softmax(name, view):
    rng = np.random.default_rng(0)
    for draw in range(4 * DRAWS):
        shape = (2, 12, int(rng.choice([1, 3, 8, 100, 9000] if FULL else [12, 20, 28])))
        check_statistics(name, *(spoiled(rng, shape), normal(rng, shape))[:: draw % 2 or -1], view)


@each_order
@pytest.mark.parametrize("kind", LARGE)
@pytest.mark.parametrize("name", ["batch_norm", "layer_norm", "rms_norm"] if FULL else ["layer_norm"])
def test_norms_of_large_values(name, kind, view):
    x = np.tile(LARGE[kind].astype("float32"), (1, 2, 1))
    check_statistics(name, x, normal(np.random.default_rng(0), x.shape, scale=1e20), view)


def test_softmax_of_the_largest_values():
    x = np.tile(np.float32([3e38, -3e38, 3e38, 0]), (1, 2, 3))
    check_statistics("softmax", x, np.tile(np.float32([3e38, 1, -3e38, 0]), (1, 2, 3)), "first")


def by_autograd(oracle, arrays, grad):
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    y = oracle(*leaves)
    y.backward(torch.tensor(grad, dtype=torch.float64))
    return y.detach().numpy(), {
        n: leaf.grad.numpy() for n, leaf in zip(("x", "weight"), leaves, strict=False)
    }


# The function, the shapes of its arrays and its result, its options, and PyTorch's.
LAYERS = {
    "max_pool": ("max_pool", [(2, 20, 9, 40), (2, 20, 5, 20)], RESNET, lambda x: pool(x, **RESNET)[0]),
    "nearest": (
        "resize",
        [(2, 8, 5, 8), (2, 8, 10, 16)],
        {"scale": 2},
        lambda x: functional.interpolate(x, scale_factor=2),
    ),
    "cubic": (
        "resize",
        [(2, 8, 6, 8), (2, 8, 12, 16)],
        {"scale": 2, "mode": "cubic"},
        lambda x: functional.interpolate(x, scale_factor=2, mode="bicubic"),
    ),
    "linear": ("linear", [(30, 40), (24, 40), (30, 24)], {}, functional.linear),
    "conv": ("conv", [(2, 64, 26, 26), (64, 64, 3, 3), (2, 64, 24, 24)], {}, torch.conv2d),
    "depthwise": (
        "conv",
        [(2, 16, 9, 20), (16, 1, 3, 3), (2, 16, 7, 18)],
        {"groups": 16},
        lambda x, weight: torch.conv2d(x, weight, groups=16),
    ),
    "conv_transpose": (
        "conv_transpose",
        [(2, 32, 20), (32, 32, 4), (2, 32, 42)],
        {"stride": 2},
        lambda x, weight: torch.conv_transpose1d(x, weight, stride=2),
    ),
}


@each_order
@pytest.mark.parametrize("layer", LAYERS if FULL else ["max_pool", "nearest", "linear", "depthwise"])
def test_nan_and_infinity_in_other_layers(layer, view):
    rng, (name, shapes, options, oracle) = np.random.default_rng(0), LAYERS[layer]
    for draw in range(2 * DRAWS):
        suspect = draw % len(shapes)
        *arrays, grad = ((spoiled if i == suspect else normal)(rng, s) for i, s in enumerate(shapes))
        check(name, arrays, grad, options, view, *by_autograd(oracle, arrays, grad))


def test_nan_and_infinity_in_an_lstm():
    """An infinite input only saturates the gates, and NaN stays in its own sequence."""
    torch.manual_seed(0)
    rng, layer = np.random.default_rng(0), torch.nn.LSTM(8, 8, bias=False, batch_first=True).double()
    weights = [weight.detach().float().numpy() for weight in layer.requires_grad_(False).parameters()]
    for _ in range(2 * DRAWS):
        x = spoiled(rng, (5, 6, 8))
        for y, _state in results_of(dpa.lstm, on_device(x), *weights):
            assert_same_specials(y, layer(torch.tensor(x).double())[0].numpy(), "y")


def test_a_long_product_does_not_drift():
    x, ones = on_device(np.full((2, 200_000), 0.1, "float32")), on_device(np.ones((2, 200_000), "float32"))
    for y in results_of(dpa.linear, x, ones):
        assert_close(y, np.full((2, 2), 20_000))
    weight = np.eye(2, dtype="float32")
    for gradients in results_of(dpa.linear_backward, x.T, ones.T, weight, weight[0]):
        assert_close(gradients.weight, np.full((2, 2), 20_000))
        assert_close(gradients.bias, np.full(2, 20_000))


def test_a_cell_that_wins_many_windows_adds_them_up():
    x, grad = np.zeros((1, 1, 9999), "float32"), on_device(np.full((1, 1, 5000), 0.1, "float32"))
    x[..., 4999] = 1
    for gradients in results_of(dpa.max_pool_backward, grad, on_device(x), 5000, stride=1):
        assert_close(gradients.x, 500 * x)
