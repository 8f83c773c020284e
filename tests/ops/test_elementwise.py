import itertools

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.scalars.activations import DEFAULTS
from tests import oracles
from tests.support import (
    FULL,
    VIEWS,
    assert_close,
    check_into_guarded_out,
    normal,
    on_device,
    results_of,
    viewed,
)

PARAMETERS = {"clamp": (-0.5, 2), "pow": (2.5,), "linear": (3, -1), "leaky_relu": (0.1,), "elu": (0.7,)}
DOMAINS = dict.fromkeys(["sqrt", "log", "log2", "pow", "reciprocal"], (0.05, 9))
DOMAINS |= dict.fromkeys(["asin", "acos", "atanh", "tan"], (-0.95, 0.95)) | {"acosh": (1.1, 9)}


def sample(name, dtype):
    values = np.linspace(*DOMAINS.get(name, (-7, 7)), 1001).astype(dtype)
    return (name, *PARAMETERS.get(name, ())), values


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"] if FULL else ["float32"])
@pytest.mark.parametrize("name", DEFAULTS)
def test_activation_values(name, dtype):
    activation, x = sample(name, dtype)
    assert_close(dpa.activate(on_device(x), activation), oracles.activate(x, activation))


@pytest.mark.parametrize("name", DEFAULTS)
def test_activation_slopes(name):
    """The residual's gradient is the slope, when the convolution before it has zero weight."""
    activation, v = sample(name, "float32")
    v = v[np.abs(2 * v - np.round(2 * v)) > 1e-3].reshape(1, 1, -1)  # away from corners
    above, below = (oracles.activate(v.astype(float) + step, activation) for step in (1e-6, -1e-6))
    ones, zero = on_device(np.ones_like(v)), np.zeros((1, 1, 1), "float32")
    with dpa.use_kernel("reference"):  # the quickest to compile; all kernels share the formulas
        gradients = dpa.conv_backward(ones, ones, zero, residual=v, activation=activation, wrt=("residual",))
    assert_close(gradients.residual, (above - below) / 2e-6)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "mish", "softplus", "elu"])
def test_extreme_values_neither_overflow_nor_hide_nan(name):
    activation = sample(name, "float32")[0]
    for value in (-1e30, -200, -88.5, -1e-6, 1e-6, 88.5, 200, 1e30):
        x = np.array([value], "float32")
        found = dpa.asnumpy(dpa.activate(on_device(x), activation))
        np.testing.assert_allclose(found, oracles.activate(x, activation), rtol=2e-5, atol=1e-30)
    assert np.isnan(dpa.asnumpy(dpa.activate(on_device(np.array([np.nan], "float32")), activation)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", DEFAULTS)
def test_large_values_do_not_overflow_on_the_way(name):
    """Wherever float64's value or slope fits float32. The kernels are those of the two tests above."""
    activation = sample(name, "float32")[0]
    v = np.outer([-1, 1], [40, 100, 3e12, 2e19, 1e30, 1e38, 3.4e38]).astype("float32").reshape(1, 1, -1)
    ones, zero = on_device(np.ones_like(v)), np.zeros((1, 1, 1), "float32")
    with dpa.use_kernel("reference"):
        gradients = dpa.conv_backward(ones, ones, zero, residual=v, activation=activation, wrt=("residual",))
    above, below = (oracles.activate(v.astype(float) * (1 + step), activation) for step in (1e-7, -1e-7))
    checks = [(dpa.activate(on_device(v.ravel()), activation), oracles.activate(v.ravel(), activation), 2e-5)]
    if name not in ("sin", "cos", "tan", "floor", "ceil"):  # whose slopes no such quotient shows
        checks.append((gradients.residual, (above - below) / (2e-7 * v.astype(float)), 1e-3))
    for found, expected, tolerance in checks:
        fits = np.abs(expected) < 3.4e38
        floor = 1e-36 + 1e-8 / np.abs(v.reshape(expected.shape)[fits]) * (tolerance > 1e-4)  # the quotient's
        assert np.all(
            np.abs(dpa.asnumpy(found) - expected)[fits] <= tolerance * np.abs(expected[fits]) + floor
        )


def test_bare_clamp_has_its_documented_limits():
    assert_close(dpa.activate(on_device(np.array([-3, 0.5, 3], "float32")), "clamp"), [-1, 0.5, 1])


@pytest.mark.parametrize("name", ["relu6", "hardtanh", "selu", "hardsigmoid", "hardswish", "mish", "gelu"])
def test_defaults_are_pytorchs(name):
    x = sample(name, "float32")[1]
    assert_close(
        dpa.activate(on_device(x), name), getattr(torch.nn.functional, name)(torch.tensor(x).double())
    )


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("none", lambda x: x),
        (("relu_negative_slope", 0.1), lambda x: np.maximum(x, 0) + 0.1 * np.minimum(x, 0)),
        (("hard_sigmoid", 0.2, 0.4), lambda x: np.clip(0.2 * x + 0.4, 0, 1)),
        ("logistic", lambda x: 1 / (1 + np.exp(-x))),
        ("hyperbolic_tan", np.tanh),
        ("softrelu", lambda x: np.log1p(np.exp(x))),
        ("swish", lambda x: x / (1 + np.exp(-x))),
        ("negative", lambda x: -x),
        ("not", lambda x: x == 0),
    ],
)
def test_cldnn_names(activation, formula):
    x = np.arange(-56, 57) / 8
    assert_close(dpa.activate(on_device(x.astype("float32")), activation), formula(x))


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("view", "out_view"), list(itertools.product(VIEWS, VIEWS[:3] + VIEWS[5:])))
def test_any_view_into_any_view(view, out_view, activation):
    rng = np.random.default_rng([VIEWS.index(view), VIEWS.index(out_view)])
    for top in ((5, 5, 5, 5), (20, 150, 9, 30)):
        x, residual = normal(rng, (2, *rng.integers(1, top)))
        residual = residual if activation else None
        expected, options = (oracles.activate(x, activation, residual), {"residual": viewed(residual, view)})
        check_into_guarded_out(
            dpa.activate, (viewed(x, view), activation), options, expected, "float32", out_view
        )


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 2, 3, 2, 3, 2)])
def test_any_rank(shape):
    x = np.asarray(normal(np.random.default_rng(1), shape))
    for y in results_of(dpa.activate, on_device(x).transpose(), "relu"):
        assert_close(y, np.maximum(x.T, 0))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("source", "target", "axes"),
    [
        ("nchw", "nhwc", (0, 2, 3, 1)),
        ("bfyx", "yxfb", (2, 3, 1, 0)),
        ("byxf", "channels_first", (0, 3, 1, 2)),
        ("FYXB", "NCWH", (3, 0, 2, 1)),
        (None, None, (0, 1, 2, 3)),
    ],
)
def test_reorder(source, target, axes, dtype):
    x = normal(np.random.default_rng(2), (5, 37, 3, 19), dtype)
    for y in results_of(dpa.reorder, on_device(x), source, target):
        assert y.flags.c_contiguous
        np.testing.assert_array_equal(dpa.asnumpy(y), x.transpose(axes), strict=True)
