"""The CPU's quick ways to convolve: Winograd's transforms, merged groups and plain matrix products."""

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.kernels.convolution.winograd.transforms import POINTS, Transform, weight_matrix
from dparrays.runtime import operation
from tests import oracles
from tests.ops.autograd import check_against_pytorch
from tests.ops.test_filters import padded
from tests.support import DEVICE, FULL, Guarded, assert_close, normal, on_device, results_of, viewed

on_cpu = pytest.mark.skipif(bool(DEVICE) and "cpu" not in DEVICE, reason="these are the CPU's kernels")

# x, weight, options, view. The first few share their kernels with the tests below.
LAYERS = [
    ((2, 32, 23, 31), (32, 32, 3, 3), {"padding": 1}, "last"),
    ((1, 45, 39, 40), (27, 45, 3, 3), {"padding": (0, 3), "dilation": 2}, "last"),
    ((3, 48, 24, 28), (48, 8, 3, 3), {"padding": 1, "groups": 6}, "last"),
    ((1, 32, 3000), (32, 32, 11), {"padding": 15, "dilation": 3}, "first"),
]
LAYERS += FULL * [
    ((1, 64, 9, 12, 15), (70, 64, 3, 3, 3), {"padding": 1}, "first"),
    ((2, 40, 30, 33), (96, 40, 5, 5), {"padding": 2}, "last"),
    ((4, 128, 30, 29), (256, 128, 3, 3), {"padding": 1, "stride": 2}, "first"),
    ((4, 3, 120, 110), (64, 3, 7, 7), {"padding": 3, "stride": 2}, "padded"),
    ((2, 1280, 8, 8), (130, 1280, 3, 3), {"padding": 1}, "stepped"),
    ((1, 64, 33, 33), (64, 64, 3, 3), {"padding": 9, "dilation": 9}, "first"),
]


def plain_sums(x, weight, grad=None, **options):
    """The result in float64, or with `grad` the gradients of x and the weight."""
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight)]
    y = getattr(torch, f"conv{x.ndim - 2}d")(*leaves, **options)
    if grad is None:
        return y.detach().numpy()
    return [each.numpy() for each in torch.autograd.grad(y, leaves, torch.tensor(grad).double())]


def assert_alike(result, expected):
    """NaN and both infinities lie in the same places, and the rest is close."""
    result, is_finite = dpa.asnumpy(result), np.isfinite(expected)
    assert 0 < is_finite.sum() < is_finite.size
    np.testing.assert_array_equal(np.where(np.isfinite(result), 0, result), np.where(is_finite, 0, expected))
    assert_close(result[is_finite], expected[is_finite])


def spoil(rng, array):
    for value in (np.inf, -np.inf, np.nan):
        array.flat[rng.integers(array.size)] = value
    return array


@pytest.fixture
def plan_of(monkeypatch):
    """`plan_of(op, ...)` plans a call, and neither compiles nor runs it."""

    class PlannedError(Exception):
        pass

    def stop(call, *_):
        raise PlannedError(call.plan)

    def plan(op, *args, **options):
        with monkeypatch.context() as patch:
            patch.setattr(operation, "Program", stop)
            patch.setattr(operation, "_programs", {})
            with pytest.raises(PlannedError) as planned:
                op(*args, **options)
        return planned.value.args[0]

    return plan


@pytest.fixture
def merging(options, pretend):
    """Groups of eight share a vector only with AVX-512. Otherwise they take the narrow kernel."""
    if "groups" in options:
        pretend(vector_bytes=64)


def kernel_names(plan):
    return [launch.kernel.origin.__name__ for launch in plan.launches]


@pytest.mark.parametrize("points", list(POINTS)[1:])
def test_the_points_give_a_correlation(points):
    """With Lagrange's basis taken from the inverse of Vandermonde's matrix, and not from its roots."""
    rng, finite = np.random.default_rng(points), np.array(POINTS[points], float)
    for taps in range(2, points):
        x, w, outputs = rng.standard_normal(points), rng.standard_normal(taps), points + 1 - taps
        a, whole = (np.vstack([np.vander(finite, n, True), np.eye(n)[-1]]) for n in (outputs, points))
        numerators = np.linalg.inv(whole).T
        numerators /= [[row[np.abs(row) > 1e-9][-1]] for row in numerators]
        y = a.T @ (weight_matrix(Transform(outputs, taps)) @ w * (numerators @ x))
        np.testing.assert_allclose(y, np.correlate(x, w), atol=1e-9)


@on_cpu
@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize(("shape", "filters", "options", "view"), LAYERS, ids=str)
@pytest.mark.usefixtures("merging")
def test_winograd_and_its_gradients_match_pytorch_and_repeat(shape, filters, options, view, mean, plan_of):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, shape) + np.float32(mean), normal(rng, filters)
    arguments, expected = (viewed(x, view), dpa.freeze(weight)), plain_sums(x, weight, **options)
    assert dpa.explain(dpa.conv, *arguments, **options).chosen == "cpu_winograd"
    grad = normal(rng, expected.shape)

    def run():
        gradients = dpa.conv_backward(viewed(grad, view), *arguments, **options)
        return dpa.conv(*arguments, **options), gradients.x, gradients.weight

    for first, again, right in zip(
        run(), run(), [expected, *plain_sums(x, weight, grad, **options)], strict=True
    ):
        assert_close(first, right)
        np.testing.assert_array_equal(dpa.asnumpy(first), dpa.asnumpy(again))
    for precision, count in (("float32", 1), ("direct", 0)) if shape == LAYERS[0][0] else ():
        plan = plan_of(dpa.conv_backward, viewed(grad, view), *arguments, precision=precision, **options)
        assert kernel_names(plan).count("winograd_weight_gradient") == count


@on_cpu
@pytest.mark.parametrize("spoiled", ["x", "weight"])
@pytest.mark.parametrize(("shape", "filters", "options", "view"), LAYERS, ids=str)
@pytest.mark.usefixtures("merging")
def test_nan_and_infinity_land_where_the_plain_sum_puts_them(shape, filters, options, view, spoiled):
    rng = np.random.default_rng(1)
    arrays = {"x": normal(rng, shape), "weight": normal(rng, filters)}
    spoil(rng, arrays[spoiled])
    x, weight = viewed(arrays["x"], view), dpa.freeze(arrays["weight"])
    with dpa.use_kernel("reference"):  # PyTorch multiplies an infinite weight by the padding
        expected = dpa.asnumpy(dpa.conv(x, weight, **options))
    if spoiled == "x":
        assert_alike(expected, plain_sums(*arrays.values(), **options))
    assert_alike(dpa.conv(x, weight, **options), expected)
    grad = normal(rng, expected.shape)
    gradients = dpa.conv_backward(viewed(grad, view), x, weight, **options)
    found = gradients.weight if spoiled == "x" else gradients.x
    assert_alike(found, plain_sums(*arrays.values(), grad, **options)[spoiled == "x"])


@on_cpu
def test_an_activation_sees_the_mended_sums_of_float16_and_the_residual_may_be_out():
    rng, (shape, filters, options, view) = np.random.default_rng(2), LAYERS[0]
    x, residual = (normal(rng, shape, "float16") for _ in range(2))
    x, weight = spoil(rng, x), normal(rng, filters, "float16", 0.1)
    out = viewed(residual, view)
    with dpa.use_kernel("cpu_winograd"):
        dpa.conv(viewed(x, view), weight, residual=out, out=out, activation="relu", **options)
    assert_alike(out, np.maximum(plain_sums(x, weight, **options) + residual, 0))


@pytest.mark.parametrize("length", [8, 4000])
def test_infinity_stays_infinite(length):
    x = np.ones((1, 32, length), "float32")
    x[0, 0, 1] = np.inf
    for y in results_of(dpa.conv, on_device(x), dpa.freeze(np.ones((32, 32, 3), "float32"))):
        assert (dpa.asnumpy(y) == [np.inf] * 2 + [pytest.approx(96, rel=2e-5)] * (length - 4)).all()


@pytest.mark.parametrize("length", [6, 4000])
def test_nan_keeps_to_its_windows(length):
    x, weight = np.ones((1, 32, length), "float32"), np.tile(np.float32([1, 2, 1]) / 128, (32, 32, 1))
    x[..., 4] = np.nan
    expected = np.broadcast_to(
        [1, 1, np.nan, np.nan, np.nan, *[1] * length][: length - 2], (1, 32, length - 2)
    )
    for y in results_of(dpa.conv, on_device(x), dpa.freeze(weight)):
        assert_alike(y, expected)


@pytest.mark.parametrize("length", [8, 4000])
def test_direct_sums_leak_nothing_through_zero_taps(length):
    x, weight = np.ones((1, 32, length), "float32"), np.zeros((32, 32, 3), "float32")
    x[0, 0, 5], weight[0, 0, 0] = 1e8, 1
    for y in results_of(dpa.conv, on_device(x), weight, precision="direct"):
        np.testing.assert_array_equal(dpa.asnumpy(y)[0, 0], x[0, 0, :-2])


@on_cpu
def test_winograd_in_the_phases_of_a_transposed_convolution():
    rng = np.random.default_rng(3)
    x, weight = spoil(rng, normal(rng, (2, 64, 20, 25))), normal(rng, (64, 32, 4, 4))
    expected = torch.conv_transpose2d(*(torch.tensor(a).double() for a in (x, weight)), stride=2, padding=1)
    with dpa.use_kernel("cpu_winograd"):
        assert_alike(dpa.conv_transpose(viewed(x), dpa.freeze(weight), stride=2, padding=1), expected.numpy())


@on_cpu
@pytest.mark.parametrize("transposed", [False, True])
def test_small_images_take_other_transforms_through_the_same_kernels(transposed, plan_of, pretend):
    pretend(cache_bytes=1 << 20)  # a smaller cache rules out the large transforms
    rng, (shape, filters, options, view) = np.random.default_rng(7), LAYERS[1]
    if transposed:
        shape, filters, options, view = (2, 64), (64, 32, 4, 4), {"stride": 2, "padding": 1}, "first"
    ours, backward = (getattr(dpa, "conv" + "_transpose" * transposed + end) for end in ("", "_backward"))
    weight, signatures, points = normal(rng, filters), set(), set()
    for size in (5, 6, 9, 14, 40) + (1, 2) * transposed:
        x = normal(rng, (*shape[:2], size, size + 1))
        leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight)]
        y = (torch.conv_transpose2d if transposed else torch.conv2d)(*leaves, **options)
        arguments, grad = (viewed(x, view), dpa.freeze(weight)), normal(rng, y.shape)
        assert_close(ours(*arguments, **options), y.detach().numpy())
        found = backward(viewed(grad, view), *arguments, **options)
        expected = torch.autograd.grad(y, leaves, torch.tensor(grad).double())
        for mine, right in zip((found.x, found.weight), expected, strict=True):
            assert_close(mine, right.numpy())
        (launch,) = plan_of(ours, *arguments, **options).launches
        signatures.add(launch.signature), points.add(launch.sizes.m.shape[1])
    assert len(signatures) == 1
    assert min(points) <= 16 < 25 <= max(points)


@on_cpu
@pytest.mark.parametrize(("size", "stride", "dtype"), [((6, 6), 2, "float16"), ((5, 1), 1, "float32")])
def test_a_pointwise_layer_on_integers_whose_floats_lie_otherwise(size, stride, dtype):
    rng = np.random.default_rng(0)
    x = np.broadcast_to(rng.integers(0, 9, (2, *size, 18), "uint8")[:, :5], (2, 5, 6, 18))
    weight = rng.integers(-3, 4, (20, 18))
    expected = x[:, ::stride, ::stride] @ weight.T
    out = np.zeros(expected.shape, dtype)
    with dpa.use_kernel("cpu_pointwise"):
        dpa.conv(x, weight.astype("float32")[..., None, None], stride=stride, layout="nhwc", out=out)
    assert (out == expected).all()


@on_cpu
def test_a_stride_and_a_dilation_that_leave_gaps_within_a_tile():
    rng, options = np.random.default_rng(9), {"stride": 2, "dilation": 2}
    x, weight = normal(rng, (9, 32, 11, 40)), normal(rng, (32, 32, 5, 3))
    with dpa.use_kernel("cpu_winograd"):
        y = dpa.conv(viewed(x, "last"), dpa.freeze(weight), **options)
    assert_close(y, plain_sums(x, weight, **options))


@on_cpu
@pytest.mark.parametrize(("shape", "filters", "options", "view"), LAYERS if FULL else LAYERS[:1], ids=str)
def test_the_tiles_for_avx2(shape, filters, options, view, pretend):
    pretend(vector_bytes=32, compute_units=3, cache_bytes=512 << 10)
    rng = np.random.default_rng(4)
    x, weight = normal(rng, shape), normal(rng, filters)
    assert_close(dpa.conv(viewed(x, view), weight, **options), plain_sums(x, weight, **options))


@on_cpu
@pytest.mark.parametrize(
    ("shape", "stride", "groups"),
    [((3, 700, 9, 31), 1, 1), ((2, 38, 10, 13), 2, 2), ((3, 38, 9, 13), 2, 2), ((1, 5, 1, 2), 1, 1)],
)
def test_one_tap_is_a_matrix_product(shape, stride, groups):
    rng, options = np.random.default_rng(5), {"stride": stride, "groups": groups}
    x, weight = normal(rng, shape), normal(rng, (75 * groups, shape[1] // groups, 1, 1))
    expected, bias = plain_sums(x, weight, **options), normal(rng, 75 * groups)
    residual = normal(rng, expected.shape)
    arguments, expected = (viewed(x, "last"), weight, bias), expected + bias[:, None, None] + residual
    options |= {"residual": viewed(residual, "last"), "activation": "relu"}
    out = Guarded(np.zeros(expected.shape, "float32"), "last")
    with dpa.use_kernel("cpu_pointwise"):
        assert_close(dpa.conv(*arguments, **options, out=out.array), np.maximum(expected, 0))
    out.assert_guards_intact()


@on_cpu
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((80, 256, 14, 14), (256, 256, 3, 3), {"padding": 1}),
        ((10, 128, 128, 128), (128, 128, 3, 3), {"padding": 1}),
        ((10, 64, 20, 28, 24), (64, 64, 3, 3, 3), {"padding": 1}),
        ((10, 256, 33, 33), (256, 256, 3, 3), {"padding": 9, "dilation": 9}),
        ((40, 256, 28, 28), (256, 8, 3, 3), {"padding": 1, "groups": 32}),
        ((200, 96, 28, 28), (96, 3, 3, 3), {"padding": 1, "groups": 32}),
        ((10, 128, 256, 256), (3, 128, 3, 3), {"padding": 1}),
        ((640, 768, 7, 7), (768, 1, 7, 7), {"padding": 3, "groups": 768, "padding_mode": "reflect"}),
        ((640, 256, 14, 14), (256, 256, 3, 3), {"padding": 1, "padding_mode": "wrap"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("cores", [2, 64])
def test_scratch_does_not_follow_the_batch(shape, filters, options, layout, cores, plan_of, pretend):
    pretend(compute_units=cores)
    x, weight = np.empty(shape, "float32"), dpa.freeze(np.zeros(filters, "float32"))
    x = x if layout == "first" else np.moveaxis(x.reshape(shape[0], *shape[2:], -1), -1, 1)
    plan = plan_of(dpa.conv, x, weight, **options)
    assert plan.scratch_bytes < 64 << 20


@on_cpu
@pytest.mark.parametrize(("dtype", "padding"), [("float32", 40), ("uint8", 1)])
def test_batches_that_share_their_copies_scratch(dtype, padding, monkeypatch, plan_of):
    monkeypatch.setattr("dparrays.kernels.convolution.pieces._COPY_BYTES", 50_000)
    rng, filters = np.random.default_rng(8), LAYERS[0][1]
    x, weight = rng.integers(0, 256, (5, 32, 9, 13)).astype(dtype), normal(rng, filters)
    arguments = viewed(x, "last"), dpa.freeze(weight)
    options = {"padding": (1, padding), "padding_mode": "reflect"}
    launches = kernel_names(plan_of(dpa.conv, *arguments, **options)).count("convolve_tiles")
    assert launches > (5 if padding > 1 else 1)  # a wide margin takes strips
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (padding, padding)], "reflect")
    assert_close(dpa.conv(*arguments, **options), plain_sums(padded, weight))


@on_cpu
def test_narrow_groups_are_transposed_a_few_samples_at_a_time(monkeypatch, plan_of):
    monkeypatch.setattr("dparrays.kernels.convolution.pieces._COPY_BYTES", 20_000)
    rng, options = np.random.default_rng(8), {"padding": 1, "groups": 2}
    x, weight, residual = (normal(rng, shape) for shape in [(5, 6, 9, 13), (6, 3, 3, 3), (5, 6, 9, 13)])
    arguments, expected = (viewed(x, "last"), weight), plain_sums(x, weight, **options) + residual
    options |= {"residual": viewed(residual, "last")}
    with dpa.use_kernel("cpu_narrow"):
        assert kernel_names(plan_of(dpa.conv, *arguments, **options)).count("convolve_narrow") == 3
        assert_close(dpa.conv(*arguments, **options), expected)


@on_cpu
@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize("border", ["reflect", "symmetric", "edge", "wrap"])
def test_products_of_channels_read_a_border_in_place(border, view, plan_of):
    rng, options = np.random.default_rng(9), {"padding": [(2, 1), (1, 3)], "padding_mode": border}
    x, weight = normal(rng, (2, 32, 45, 38)), normal(rng, LAYERS[0][1])
    assert kernel_names(plan_of(dpa.conv, viewed(x, view), dpa.freeze(weight), **options)) == [
        "convolve_tiles"
    ]

    def oracle(x, weight):
        return torch.conv2d(padded(x, options["padding"], border), weight)

    check_against_pytorch(dpa.conv, oracle, {"x": x, "weight": weight}, options, view)
    x[0, 3, 1, -2], x[1, 5, -1, 0] = np.inf, np.nan  # which the plain sums take up
    expected = plain_sums(np.pad(x, [(0, 0), (0, 0), *options["padding"]], border), weight)
    for kernel in "cpu_dense", "cpu_winograd":
        with dpa.use_kernel(kernel):
            assert_alike(dpa.conv(viewed(x, view), weight, **options), expected)


def test_a_stride_with_two_billion_phases():
    x, weight = on_device(np.float32([[[2]]])), np.float32([[[1, 10]]])
    assert dpa.asnumpy(dpa.conv_transpose(x, weight, stride=2**31)).ravel().tolist() == [2, 20]


@on_cpu
def test_only_what_a_tap_reads_is_staged(plan_of):
    rng, options = np.random.default_rng(6), {"stride": 2, "dilation": 3001, "padding": "same"}
    x, weight = normal(rng, (1, 32, 20, 20)), normal(rng, (32, 32, 3, 3))
    assert plan_of(dpa.conv_transpose, x, weight, **options).scratch_bytes < 8 << 20
    geometry = {"stride": [2, 2], "dilation": [3001] * 2, "before": [3000] * 2, "size": [40, 40], "groups": 1}
    assert_close(
        dpa.conv_transpose(x, weight, **options), oracles.conv_transpose(x, weight, None, **geometry)
    )
