"""A pass changes a result only by rounding: each is switched off in turn, on values that strain it."""

import numpy as np
import pytest

import dparrays as dpa
from dparrays.graph import passes
from tests.support import FULL, TOLERANCES, on_device, usual

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def scaled(x, w, s):
    return [np.tanh((x @ w) / s), (x @ w) * s]


def normalized(x, w, s):
    return [((x @ w) - s) * s + s]


def residual(x, w, s):
    y = (x @ w) * s
    return [dpa.activate(y, ("leaky_relu", 0.1)) @ w + y]


def reshaped(x, w, s):
    return [np.maximum((x @ w).T, 0).T * 1.0 + s]


def draw(seed, dtype):
    """Operands at a scale of their own, so that only some of the products leave the type's range."""
    rng, small, large = np.random.default_rng(seed), *((1e-6, 1e4) if dtype == "float16" else (1e-30, 1e30))
    weight_scale, strange = [(1, 1), (1, 0), (1, np.inf), (0.02, small), (small, small), (large, large)][
        seed % 6
    ]
    x = rng.uniform(0.5, 1, (32, 16)) / (weight_scale if weight_scale != 0.02 else 1e-3)
    w = rng.uniform(0.5, 1, (16, 16)) * weight_scale * rng.choice([1, -1], 16) / 16
    w[3] = 0
    s = rng.uniform(0.5, 2, 16) * np.where(np.arange(16) % 2 if seed >= 6 else True, strange, 1)
    return [
        np.clip(a, -6e4, 6e4).astype(dtype) if a is x and dtype == "float16" else a.astype(dtype)
        for a in (x, w, s)
    ]


def assert_alike(found, expected, dtype, context):
    """Channel by channel, since their scales differ."""
    found, expected = dpa.asnumpy(found).astype(float), expected.astype(dtype).astype(float)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite], context)
    largest = np.abs(np.where(finite, expected, 0)).max(0)
    allowed = TOLERANCES[dtype] * largest + 4 * float(np.finfo(dtype).smallest_subnormal)
    assert np.all(np.abs(np.where(finite, found - expected, 0)) <= allowed), context


def plainly(function, *arrays):
    def leaky(y, activation):
        return np.where(y > 0, y, y * activation[1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dpa, "activate", leaky)
        return function(*(a.astype(float) for a in arrays))


@pytest.mark.parametrize("dtype", usual(["float32", "float16"], but=[1]))
@pytest.mark.parametrize(
    "function", [scaled, normalized, residual, reshaped] if FULL else [scaled, normalized]
)
def test_frozen_or_not_the_values_are_the_plain_formulas(function, dtype):
    for seed in range(12):
        x, w, s = draw(seed, dtype)
        if function is not scaled and seed % 6 in (2, 5):  # which overflow on the way, and then cancel
            continue
        for freeze in (dpa.freeze, on_device):
            found = dpa.jit(function)(on_device(x), freeze(w), freeze(s))
            for y, expected in zip(found, plainly(function, x, w, s), strict=True):
                assert_alike(y, expected, dtype, f"seed {seed}, {freeze.__name__}")


@pytest.mark.parametrize("dtype", ["float32", "float16"] if FULL else ["float32"])
@pytest.mark.parametrize("left_out", range(len(passes.PASSES)))
def test_each_pass_may_be_left_out(left_out, dtype, monkeypatch):
    if passes.PASSES[left_out] is passes.expand_padding:  # which only it can lower
        left_out = len(passes.PASSES)
    monkeypatch.setattr(passes, "PASSES", passes.PASSES[:left_out] + passes.PASSES[left_out + 1 :])
    for seed in (0, 1, 3, 4, 7):
        x, w, s = draw(seed, dtype)
        for function in (scaled, residual, reshaped) if FULL else (scaled,):
            found = dpa.jit(function)(on_device(x), dpa.freeze(w), dpa.freeze(s))
            for y, expected in zip(found, plainly(function, x, w, s), strict=True):
                assert_alike(y, expected, dtype, f"{function.__name__}, seed {seed}")


def test_an_ordinary_scale_is_still_folded():
    x, w, s = draw(0, "float16")
    (launch,) = dpa.explain(
        dpa.jit(lambda x, w, s: (x @ w) * s), on_device(x), dpa.freeze(w), dpa.freeze(s)
    ).launches
    assert launch.fused == ("scale",)


def test_a_value_is_not_rebuilt_from_its_leaky_relu_for_a_jump():
    def function(x, w):
        y = x @ w
        z = dpa.activate(y, ("leaky_relu", 0.1))
        return z, np.floor(y), np.floor(z @ (w * 0) + y)

    x = -np.arange(32 * 16, dtype="float32").reshape(32, 16)
    _, *floors = dpa.jit(function)(on_device(x), on_device(np.eye(16, dtype="float32")))
    assert all(np.array_equal(dpa.asnumpy(y), x) for y in floors)


def test_a_huge_scale_does_not_overflow_terms_that_cancel():
    x, w = np.full((32, 16), 2.0**66, "float32"), np.resize(np.float32([1, -1]), (16, 16)).T
    scale = dpa.freeze(np.full(16, 2.0**70, "float32"))
    assert not dpa.asnumpy(dpa.jit(scaled)(on_device(x), dpa.freeze(w), scale)[1]).any()


@pytest.mark.parametrize(("image", "taps"), [("uint8", "float32"), ("float32", "float16")])
def test_taps_are_summed_for_upsampling_only_in_the_images_own_type(image, taps):
    weight = dpa.freeze(np.ones((4, 4, 3, 3), taps))
    function = dpa.jit(lambda x: dpa.conv(dpa.resize(x, scale=2, mode="nearest"), weight, padding=1))
    launches = dpa.explain(function, on_device(np.ones((1, 4, 6, 6), image))).launches
    assert {launch.operation.split()[0] for launch in launches} == {"resize", "conv"}


def test_zeros_that_an_infinite_weight_meets_stay_outside_the_convolution():
    x, weight = on_device(np.ones((1, 1, 4), "float32")), dpa.freeze(np.float32([[[np.inf, 1, 1]]]))
    y = dpa.jit(lambda x: dpa.conv(np.pad(x, [(0, 0), (0, 0), (1, 1)]), weight))(x)
    np.testing.assert_array_equal(dpa.asnumpy(y).ravel(), [np.nan, np.inf, np.inf, np.inf])
