"""`precision="half"`: its error, its range, and what its results may depend on."""

import functools

import numpy as np
import pytest
import torch

import dparrays as dpa

from ..support import DRAWS, FULL, PLANNED_AS_GPU, VIEWS, Guarded, normal, on_device, viewed

on_cpu = pytest.mark.skipif(PLANNED_AS_GPU, reason="16-bit integers are the CPU's form")
subnormal = functools.partial(pytest.param, marks=on_cpu)  # TF32 cuts off the bits where these have digits
ROWS, DEPTH, COLUMNS = 29, 901, 100  # three K blocks, of which the last is odd; a short last panel


def half(x, weight, *args, **options):
    frozen = dpa.freeze(on_device(weight))
    return dpa.asnumpy(dpa.linear(on_device(x), frozen, *args, precision="half", **options))


def plain_sum(x, weight):
    with np.errstate(invalid="ignore"):
        return (x.astype(float)[:, None] * weight.astype(float)).sum(-1)


def assert_rows_close(result, expected, tolerance=3e-3):
    """Each row is held to its own largest value, and what is not finite must be the same."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.where(finite, 0, result), np.where(finite, 0, expected))
    result, expected = np.where(finite, result, 0), np.where(finite, expected, 0)
    assert (np.abs(result - expected) <= tolerance * np.abs(expected).max(-1, keepdims=True)).all()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def operands(rng):
    return normal(rng, (ROWS, DEPTH)), normal(rng, (COLUMNS, DEPTH))


@on_cpu
def test_operands_are_rounded_only_on_request(operands, pretend):
    pretend(has_quick_pairs=True)
    x, weight = operands
    expected = plain_sum(x, weight)
    exact, rounded = dpa.linear(x, dpa.freeze(weight)), half(x, weight)
    errors = [np.linalg.norm(y - expected) / np.linalg.norm(expected) for y in (exact, rounded)]
    assert errors[0] < 1e-6
    assert 5e-5 < errors[1] < 3e-4
    wide = half(x.astype(float), weight.astype(float))
    np.testing.assert_allclose(wide, expected, atol=1e-11)


@pytest.mark.parametrize("view", ["first", "yxfb"])
@pytest.mark.parametrize("frozen", [True, False])
def test_any_sizes_with_an_epilogue(rng, frozen, view):
    for _ in range(DRAWS):
        rows, depth, columns = rng.integers(130, 400), rng.integers(64, 900), 64 * rng.integers(2, 4) - 3
        x, weight, bias, residual = (
            normal(rng, shape) for shape in ((rows, depth), (columns, depth), columns, (rows, columns))
        )
        given, out = viewed(weight, view), Guarded(np.full((rows, columns), np.nan, "float32"), "padded")
        dpa.linear(
            viewed(x, "padded"),
            dpa.freeze(given) if frozen else given,
            bias,
            residual=residual,
            activation="relu",
            precision="half",
            out=out.array,
        )
        assert_rows_close(dpa.asnumpy(out.array), np.maximum(x.astype(float) @ weight.T + bias + residual, 0))
        out.assert_guards_intact()


@pytest.mark.parametrize(
    "magnitudes", [(1, 1), (1e-30, 1e30), subnormal((1e-41, 1e30)), subnormal((1e30, 1e-41))]
)
def test_no_sum_overflows(rng, magnitudes):
    """Each row meets itself and its negative, which gives the largest sums that there are."""
    x = np.zeros((COLUMNS // 2, DEPTH), "float32")
    for i, row in enumerate(x[:-3]):  # one-hot rows, and runs of equal values
        row[i : i + [1, 2, 3, 4, 5, 64, 383, DEPTH][i % 8]] = rng.uniform(0.5, 2)
    x[-3:-1] = np.sign(normal(rng, (2, DEPTH)))
    x, weight = x * np.float32(magnitudes[0]), np.concatenate([x, -x]) * np.float32(magnitudes[1])
    assert_rows_close(half(x, weight), plain_sum(x, weight))


@pytest.mark.parametrize(
    ("lowest", "highest", "weights"),
    [
        *[(-30, 30, 0), (-30, 3, 30), (-3, 37, -30), (-30, -3, 37), (-15, 15, -15), (9, 37, -37)],
        *[subnormal(-45, 3, 30), subnormal(-45, -3, 37), subnormal(12, 37, -43)],
    ],
)
def test_rows_of_any_magnitude(operands, lowest, highest, weights):
    x = operands[0] * np.logspace(lowest, highest, ROWS, dtype="float32")[:, None]
    weight = operands[1] * np.float32(10.0**weights)
    assert_rows_close(half(x, weight), plain_sum(x, weight))


def test_columns_of_any_magnitude(operands):
    x, weight = operands[0], operands[1] * np.logspace(-30, 30, COLUMNS, dtype="float32")[:, None]
    assert_rows_close(half(x, weight).T, plain_sum(x, weight).T)


@pytest.mark.parametrize("in_weight", [False, True])
def test_nan_and_infinity_land_where_the_plain_sum_puts_them(operands, in_weight):
    special, other = operands[::-1] if in_weight else operands
    special[1, 5], special[2, 400], special[3, -1], special[4, 7:9] = np.nan, np.inf, -np.inf, np.inf
    other[:3, 400] = 0, 1e-20, -1e-20  # the signs count, though they round to zero
    assert_rows_close(half(*operands), plain_sum(*operands))


@on_cpu
def test_a_row_depends_on_no_other(operands):
    x, weight = operands
    whole = half(x, weight)
    np.testing.assert_array_equal(half(x[5:6], weight), whole[5:6])
    np.testing.assert_array_equal(half(np.tile(x, (20, 1)), weight)[-ROWS:], whole)
    x[0], x[1, 3], x[2, 9] = 1e30, np.nan, np.inf
    np.testing.assert_array_equal(half(x, weight)[3:], whole[3:])


@on_cpu
@pytest.mark.parametrize("vector_bytes", [16, 32])
def test_all_vector_widths_give_the_same_bits(operands, pretend, vector_bytes):
    pretend(vector_bytes=64, has_quick_pairs=True)
    wide = half(*operands)
    pretend(vector_bytes=vector_bytes, compute_units=5, cache_bytes=256 << 10)
    np.testing.assert_array_equal(half(*operands), wide)


def test_batches_of_matrices(rng):
    a, b = normal(rng, (2, 150, 200)), normal(rng, (2, 200, 125))
    result = dpa.matmul(on_device(a), on_device(b), precision="half")
    assert_rows_close(dpa.asnumpy(result), a.astype(float) @ b)


def convolved(x, weight, **options):
    frozen = dpa.freeze(on_device(weight))
    return dpa.asnumpy(dpa.conv(viewed(x, "last"), frozen, precision="half", **options))


def plain_convolution(x, weight, stride, padding=0):
    """By pixel, with the channels last."""
    padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (2, 3))
    rows = windows[:, :, ::stride, ::stride].transpose(0, 2, 3, 1, 4, 5)
    return plain_sum(rows.reshape(-1, weight[0].size), weight.reshape(len(weight), -1))


def by_pixel(y):
    return np.moveaxis(y, 1, -1).reshape(-1, y.shape[1])


@pytest.mark.parametrize(("size", "inputs"), [(1, 70), (2, 65), (3, 401)])
def test_each_pixel_of_a_convolution_has_its_own_scale(rng, size, inputs):
    x, weight = normal(rng, (2, inputs, 9, 12)), normal(rng, (COLUMNS, inputs, size, size))
    x *= np.logspace(-30, 30, 12, dtype="float32")
    options = {"stride": 2, "padding": size - 1}
    clean = convolved(x, weight, **options)
    assert_rows_close(by_pixel(clean), plain_convolution(x, weight, **options))
    x[0, 3, 2, 2], x[0, 5, 6, 8] = np.inf, np.nan
    result, expected = convolved(x, weight, **options), plain_convolution(x, weight, **options)
    assert_rows_close(by_pixel(result), expected)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(by_pixel(result)[finite], by_pixel(clean)[finite])


def test_a_transposed_convolution_whose_phases_lack_taps(rng):
    x, weight = normal(rng, (1, 80, 7)), normal(rng, (80, COLUMNS, 2))
    result = dpa.conv_transpose(viewed(x, "last"), dpa.freeze(on_device(weight)), stride=3, precision="half")
    expected = np.zeros((1, COLUMNS, 7, 3))
    expected[..., :2] = np.einsum("nip,iot->nopt", x, weight.astype(float))
    assert_rows_close(by_pixel(dpa.asnumpy(result)), by_pixel(expected.reshape(1, COLUMNS, -1)[..., :-1]))


@on_cpu
@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_int8_weights_go_straight_to_pairs(rng, pretend, vector_bytes):
    pretend(vector_bytes=vector_bytes, has_quick_pairs=True)
    x, weight = normal(rng, (ROWS, 460)), normal(rng, (COLUMNS, 460))
    x[0], weight[50], weight[51] = 1, 1, 0  # the largest sum, and the smallest scale
    x[1, 300], x[2, 7] = np.inf, np.nan
    frozen = dpa.freeze(weight * np.logspace(-30, 35, COLUMNS, dtype="float32")[:, None], "int8")
    assert_rows_close(dpa.linear(x, frozen).T, plain_sum(x, np.asarray(frozen)).T)
    matrix = normal(rng, (459, 125)) * np.where(np.arange(125) < 64, 1e30, 1e-30).astype("float32")
    matrix[:, 0] = 1e31
    frozen = dpa.freeze(matrix, "int8")  # whose blocks lie along the outputs
    assert_rows_close(dpa.matmul(x[:, :459], frozen).T, plain_sum(x[:, :459], np.asarray(frozen).T).T)


@on_cpu
def test_a_symmetric_product_stays_symmetric(rng):
    x = normal(rng, (125, 100))
    gram = dpa.jit(lambda x: x @ x.T, precision="half")(x)
    assert_rows_close(gram, plain_sum(x, x))
    np.testing.assert_array_equal(gram, gram.T)


@pytest.mark.skipif(not FULL, reason="compiles for long: run `make test-full`")
@pytest.mark.parametrize("seed", range(6))
def test_convolutions_of_any_kind_and_their_gradients(seed):
    rng, rank, groups = np.random.default_rng(seed), 1 + seed % 3, 1 + seed // 3
    inputs, outputs = rng.integers(128, 140, 2)
    x = normal(rng, (2, groups * inputs, *rng.integers(5, 9, rank)))
    weight = normal(rng, (groups * outputs, inputs, *[2] * rank))
    options = {"stride": 2 + seed % 2, "padding": 1, "dilation": 1 + seed % 2, "groups": groups}
    leaf = torch.tensor(x.astype(float), requires_grad=True)
    y = getattr(torch, f"conv{rank}d")(leaf, torch.tensor(weight.astype(float)), **options)
    y.backward(torch.tensor(grad := normal(rng, y.shape)))
    given = viewed(x, VIEWS[seed]), on_device(weight)
    result = dpa.conv(*given, precision="half", **options)
    x_grad = dpa.conv_backward(on_device(grad), *given, wrt=["x"], precision="half", **options).x
    for found, expected in (result, y.detach()), (x_grad, leaf.grad):
        assert_rows_close(by_pixel(dpa.asnumpy(found)), by_pixel(expected.numpy()))
