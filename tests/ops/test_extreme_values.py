"""Norms, pooling and depthwise layers at the ends of float32, and over very many values."""

import numpy as np
import pytest

import dparrays as dpa
from dparrays.kernels.blocks.reduce.moments import samples_among
from dparrays.planning.plan import DeviceInfo
from tests import oracles
from tests.backends.imagined import ARC, H100, ImaginedPlace, run_on
from tests.support import (
    DRAWS,
    FULL,
    PLANNED_AS_GPU,
    assert_close,
    kernels_for,
    normal,
    on_device,
    results_of,
    viewed,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the oracles', about NaN
ORDERS = ("first", "last")
TWO_CORES = DeviceInfo("CPU", "cpu", 2, 64, 1 << 20, True, 8192, 32 << 10, 16)


def norm_gradients(grad, x, groups, weight, stats=None):
    grad, x, weight = oracles.wide(grad), oracles.wide(x), oracles.wide(weight)[:, None]
    mean, var = (oracles.wide(a)[..., None] for a in stats or oracles.group_stats(x, groups))
    scale = (var + 1e-5) ** -0.5
    z, dz = (x.reshape(len(x), groups, -1) - mean) * scale, (grad * weight).reshape(len(x), groups, -1)
    if not stats:
        dz = dz - dz.mean(2, keepdims=True) - z * (dz * z).mean(2, keepdims=True)
    return {
        "x": (dz * scale).reshape(x.shape),
        "weight": (grad * z.reshape(x.shape)).sum((0, 2)),
        "bias": grad.sum((0, 2)),
    }


def alternating(size, count=2**16):
    return np.tile([-size, size], count // 2)


LARGE = {
    "squares add up to too much": alternating(1e18),
    "one square is too much": alternating(1e30, 64),
    "differences are too much": np.r_[np.full(1000, 3e38), alternating(3.4e38, 24)],
    "a small spread": 1e30 + alternating(1e24, 1024),
    "one large value": np.r_[np.ones(2**17 - 1), 1e35],
}


@pytest.mark.parametrize("view", ORDERS)
@pytest.mark.parametrize("kind", LARGE)
def test_group_norm_of_large_values(kind, view):
    x = LARGE[kind].astype("float32").reshape(1, 2, -1)
    array, ones, grad = (
        viewed(x, view),
        np.ones(2, "float32"),
        normal(np.random.default_rng(0), x.shape, scale=1e20),
    )
    for y in results_of(dpa.group_norm, array, 1):
        assert_close(y, oracles.group_norm(x, 1))
    for gradients in results_of(dpa.group_norm_backward, viewed(grad, view), array, 1, ones, ones):
        for name, expected in norm_gradients(grad, x, 1, ones).items():
            assert_close(getattr(gradients, name), expected, context=name)


@pytest.mark.parametrize("size", [1e18, 1e30, 3e38])
def test_statistics_of_large_values_are_merged_and_saved(size):
    x = (size * np.random.default_rng(1).uniform(-1, 1, (1, 2, 4000))).astype("float32")
    x[..., :1000] = size
    left, right = (dpa.group_stats(on_device(tile.copy()), 1) for tile in np.split(x, [1500], 2))
    stats, ones, grad = left.merge(right), np.ones(2, "float32"), x[..., ::-1] / 1e10
    assert_close(stats.mean, oracles.group_stats(x, 1)[0])
    assert dpa.asnumpy(stats.var) == pytest.approx(oracles.group_stats(x, 1)[1].astype("float32"), rel=2e-5)
    assert_close(dpa.group_norm(on_device(x), 1, stats=stats), oracles.group_norm(x, 1))
    gradients = dpa.group_norm_backward(on_device(grad), on_device(x), 1, ones, ones, saved=stats)
    for name, expected in norm_gradients(grad, x, 1, ones).items():
        assert_close(getattr(gradients, name), expected, context=name)


def standardized_rows(x, grad, eps, centred=True):
    """The result and the gradient of x."""
    x, grad = oracles.wide(x), oracles.wide(grad)
    x = x - x.mean(-1, keepdims=True) * centred
    scale = ((x * x).mean(-1, keepdims=True) + eps) ** -0.5
    z = x * scale
    return z, scale * (grad - grad.mean(-1, keepdims=True) * centred - z * (grad * z).mean(-1, keepdims=True))


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", *FULL * ["rms_norm", "batch_norm"]])
def test_a_variance_below_the_range_of_float32(name):
    rng, op, backward = np.random.default_rng(7), getattr(dpa, name), getattr(dpa, f"{name}_backward")
    for mean, spread, eps in (0, 1e-21, 0), (1e-26, 1e-30, 0), (0, 1e-42, 0), (0, 1e-25, 1e-50), (0, 1e30, 0):
        x, grad = (mean + spread * rng.standard_normal((1, 3, 40))).astype("float32"), normal(rng, (1, 3, 40))
        grad, groups = grad * np.float32(spread**0.5), [3] * (name == "group_norm")
        y, dx = standardized_rows(x, grad, eps, centred=name != "rms_norm")
        for found in results_of(op, viewed(x), *groups, eps=eps):
            assert_close(found, y, context=f"for a spread of {spread}")
        for found in results_of(backward, viewed(grad), viewed(x), *groups, eps=eps):
            assert_close(found.x, dx, context=f"for a spread of {spread}")


@pytest.mark.parametrize(("mean", "spread", "eps"), [(1e-26, 1e-30, 0), (1e30, 1e25, 1e-5)])
def test_returned_statistics_hold_a_variance_that_float32_cannot(mean, spread, eps):
    rng = np.random.default_rng(8)
    x, grad = (mean + spread * rng.standard_normal((1, 3, 40))).astype("float32"), normal(rng, (1, 3, 40))
    (y, dx), x = standardized_rows(x, grad, eps), on_device(x)
    stats = dpa.group_norm(x, 3, eps=eps, return_stats=True)[1]
    assert stats.var.dtype == "float32"
    assert_close(dpa.group_norm(x, 3, eps=eps, stats=stats), y)
    assert_close(dpa.group_norm_backward(on_device(grad), x, 3, eps=eps, saved=stats).x, dx)
    stats.mean[...], stats.var[...] = 0, 4  # what they remember must not outlive an edit
    assert_close(dpa.group_norm(x, 3, eps=eps, stats=stats), dpa.asnumpy(x) / np.sqrt(4.0 + eps))


def test_a_device_without_float64_refuses_an_eps_that_could_lose_digits(monkeypatch):
    run_on(ImaginedPlace(ARC), monkeypatch)
    x = np.ones((2, 4), "float32")
    with pytest.raises(ValueError, match="eps must be at least 1e-36 on a device without float64"):
        dpa.layer_norm(x, eps=0)
    dpa.layer_norm(x.astype("float16"), eps=0), dpa.batch_norm(x, eps=0, stats=(x[0], x[0]))


@pytest.mark.parametrize("view", ORDERS)
def test_a_mean_near_zero_keeps_its_digits_when_most_values_lie_to_one_side(view):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((1, 2, 9000)) < 0.6, 1.0, -1.5) + rng.uniform(-0.3, 0.3, (1, 2, 9000))
    x[0, samples_among(2), samples_among(9000)] = [1, 1.3, 0.7, 1, 1.3, 0.7, 1, -1.5, 0.7]
    x = (x - x.mean() + 1e-3).astype("float32")
    for stats in results_of(dpa.group_stats, viewed(x, view), 1):
        assert_close(stats.mean, oracles.group_stats(x, 1)[0])


@pytest.mark.parametrize("view", ORDERS)
def test_large_gradients_that_cancel(view):
    x, ones = normal(np.random.default_rng(2), (1, 2, 4096)), np.ones(2, "float32")
    grad = np.repeat([2.0**120, -(2.0**120)], 2048).astype("float32") * np.ones_like(x)
    for gradients in results_of(dpa.group_norm_backward, viewed(grad, view), viewed(x, view), 1, ones, ones):
        for name, expected in norm_gradients(grad, x, 1, ones).items():
            assert_close(getattr(gradients, name), expected, context=name)


def test_the_mean_of_a_large_centred_group():
    x = normal(np.random.default_rng(3), (1, 8, 2**17))
    for stats in results_of(dpa.group_stats, on_device(x), 4):
        assert_close(stats.mean, oracles.group_stats(x, 4)[0])


@pytest.mark.parametrize(
    ("shape", "window", "view"),
    [
        ((224, 224), (224, 224), "first"),
        ((224, 224), (224, 224), "last"),
        ((2000, 66), (1999, 60), "first"),
        ((61, 5001), (60, 5000), "last"),
    ],
)
@pytest.mark.parametrize("value", [0.1, 3e38])
def test_the_mean_of_a_large_window(shape, window, view, value):
    x = np.full((1, 8, *shape), value, "float32")
    for y in results_of(dpa.avg_pool, viewed(x, view), window, stride=1):
        assert_close(y, np.full(y.shape, value))


def test_many_overlapping_windows_add_up():
    x = on_device(np.full((1, 1, 9000), 0.1, "float32"))
    expected = np.convolve(np.full(9000, 0.1), np.ones(8000))[None, None] / 8000
    for y in results_of(dpa.avg_unpool, x, 8000, stride=1):
        assert_close(y, expected)


@pytest.mark.parametrize("view", ORDERS)
def test_one_window_over_the_whole_image(view):
    rng, options = np.random.default_rng(4), {"padding": 1, "count_include_pad": False}
    for size in rng.integers(1, 200, (DRAWS, 2)).tolist():
        x, window = normal(rng, (3, 20, *size)) + 1, [n + 2 for n in size]
        assert any("global" in name for name in kernels_for(dpa.avg_pool, on_device(x), size))
        means = x.mean((2, 3), keepdims=True, dtype=float)
        with dpa.use_kernel("reference"):
            assert_close(dpa.avg_pool(viewed(x, view), window, **options), means)
        for family in (
            ("gpu",) if dpa.explain(dpa.avg_pool, on_device(x), 1).chosen[:3] == "gpu" else ("cpu", "gpu")
        ):
            with dpa.use_kernel(family):
                assert_close(dpa.avg_pool(viewed(x, view), window, **options), means)
                assert_close(
                    dpa.avg_pool(viewed(x, view), window, padding=1), means * x[0, 0].size / np.prod(window)
                )
                back = dpa.avg_unpool(on_device(x[..., :1, :1]), size, out=viewed(x, view))
                assert_close(back, np.broadcast_to(x[..., :1, :1] / x[0, 0].size, x.shape))


HUGE = 2**31 + 1


def test_huge_windows_strides_and_dilations():
    def results(op, *args, **options):  # a GPU may have only the reference kernel for these
        return [op(*args, **options)] if PLANNED_AS_GPU else results_of(op, *args, **options)

    x = on_device(np.arange(1, 25, dtype="float32").reshape(1, 8, 3))
    values, taps = dpa.asnumpy(x), np.array([[[1, 10]]] * 8, "float32")
    options = {"stride": HUGE - 2, "padding": HUGE - 1, "count_include_pad": False}
    for y in results(dpa.avg_pool, x, HUGE, **options):
        assert_close(y, np.stack([values[..., 0], values.mean(2)], 2))
    for y in results(dpa.avg_unpool, x[..., :1], 2, stride=HUGE):
        assert_close(y, np.repeat(values[..., :1] / 2, 2, 2))
    for y in results(dpa.conv, x, taps, groups=8, dilation=HUGE, padding=[(0, HUGE)]):
        assert_close(y, values)


def assert_same_specials(found, expected, context):
    found, finite = dpa.asnumpy(found), np.isfinite(expected)
    np.testing.assert_array_equal(
        np.where(np.isfinite(found), 0, found), np.where(finite, 0, expected), context
    )
    assert_close(np.where(finite, found, 0), np.where(finite, expected, 0), "float32", context)


def spoiled(rng, shape):
    x = normal(rng, shape)
    x.flat[rng.integers(0, x.size, 3)] = rng.choice([np.inf, np.inf, -np.inf, np.nan], 3)
    return x


@pytest.mark.parametrize("view", ORDERS)
def test_nan_and_infinity_land_where_float64_puts_them_in_group_norm(view):
    rng = np.random.default_rng(5)
    for draw in range(4 * DRAWS):
        shape = (2, 12, int(rng.choice([1, 3, 8, 100, 9000])))
        (x, grad), (weight, bias) = (
            (spoiled(rng, shape), normal(rng, shape))[:: draw % 2 or -1],
            normal(rng, (2, 12)),
        )
        array, given = viewed(x, view), (normal(rng, (2, 3)), 1 + normal(rng, (2, 3)) ** 2)
        for y in results_of(dpa.group_norm, array, 3, weight, bias):
            assert_same_specials(y, oracles.group_norm(x, 3, weight, bias), "y")
        halves = [dpa.group_stats(viewed(tile, view), 3) for tile in np.split(x, [shape[2] // 2], 2)]
        for stats in (*results_of(dpa.group_stats, array, 3), halves[0].merge(halves[1])):
            for found, expected in zip((stats.mean, stats.var), oracles.group_stats(x, 3), strict=True):
                assert_same_specials(found, expected, "statistics")
        for stats in (None, given):
            options = {"stats": stats and dpa.GroupStats(*stats)}
            for gradients in results_of(
                dpa.group_norm_backward, viewed(grad, view), array, 3, weight, bias, **options
            ):
                for name, expected in norm_gradients(grad, x, 3, weight, stats).items():
                    assert_same_specials(getattr(gradients, name), expected, name)


@pytest.mark.parametrize("view", ORDERS)
def test_nan_and_infinity_land_where_float64_puts_them_in_stencils(view):
    rng = np.random.default_rng(6)
    for size in rng.integers(61, 90, DRAWS).tolist():
        x, taps = spoiled(rng, (1, 8, size, 66)), normal(rng, (8, 1, 2, 2))
        array, windows = viewed(x, view), np.lib.stride_tricks.sliding_window_view
        for y in results_of(dpa.avg_pool, array, 60, stride=1):  # long enough to be compensated
            assert_same_specials(y, windows(x, (60, 60), (2, 3)).mean((4, 5), dtype=float), "pooled")
        assert_same_specials(dpa.avg_pool(array, x.shape[2:]), x.mean((2, 3), float, keepdims=True), "global")
        geometry = {"stride": (2, 2), "size": (2 * size, 132)}
        for y in results_of(dpa.avg_unpool, array, 2):
            assert_same_specials(
                y, oracles.avg_unpool(x, (2, 2), padding=[(0, 0)] * 2, **geometry), "unpooled"
            )
        expected = oracles.conv_transpose(x, taps, None, before=(0, 0), dilation=(1, 1), groups=8, **geometry)
        assert_same_specials(dpa.conv_transpose(array, taps, stride=2, groups=8), expected, "depthwise")


@pytest.mark.parametrize("view", ORDERS)
def test_a_depthwise_gradient_neither_drifts_nor_spreads_infinity(view):
    x, taps = np.full((6, 8, 300, 299), 0.1, "float32"), np.ones((8, 1, 2, 2), "float32")
    x[0, 0, -1, 5] = x[1, 1, 7, -1] = x[2, 2, -1, -1] = np.inf  # cells that only some taps reach
    grad = np.ones((6, 8, 299, 298), "float32")
    expected = np.lib.stride_tricks.sliding_window_view(x, (299, 298), (2, 3)).sum((0, 4, 5), dtype=float)
    arrays = viewed(grad, view), viewed(x, view), taps
    for gradients in results_of(dpa.conv_backward, *arrays, groups=8, wrt=("weight",)):
        assert_same_specials(gradients.weight, expected[:, None], "weight")


@pytest.mark.parametrize("device", [H100, TWO_CORES], ids=lambda device: device.kind)
def test_scalars_and_the_size_of_a_global_window_compile_nothing(device, monkeypatch):
    place, counts = run_on(ImaginedPlace(device), monkeypatch), []
    for step in range(1, 30):
        x = np.ones((2, 8, 4 * step + 4, 12 if device.kind == "gpu" else 3 * step), "float32")
        dpa.avg_pool(x, x.shape[2:]), dpa.max_pool(x, x.shape[2:])
        x = np.ones((2, 8, 4 * step + 4, 12), "float32")
        dpa.avg_unpool(x[..., :1, :1], x.shape[2:], activation=("leaky_relu", 1 / step))
        dpa.avg_unpool(x, 2, activation=lambda v, gain=step / 7: v * gain)
        dpa.group_norm(x, 2, eps=1 / step, activation=("elu", step))
        dpa.group_norm(x, 2, eps=1 / step, dtype="int8", out_scale=step + 1)
        dpa.group_norm_backward(x, x, 2, eps=1 / step)
        for norm in ("batch_norm", "layer_norm", "rms_norm"):
            getattr(dpa, norm)(x, eps=1 / step, activation=("leaky_relu", step))
            getattr(dpa, f"{norm}_backward")(x, x, eps=1 / step, activation=("elu", step))
        dpa.resize(x, (7, 20 + 4 * step), mode="linear")
        counts.append(len({launch.signature for launch in place.launches}))
    assert len(set(counts)) == 1
