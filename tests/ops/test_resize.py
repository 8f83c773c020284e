import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from tests.ops.autograd import assert_values, check_against_pytorch, seeds, signal
from tests.support import DRAWS, FULL, assert_close, normal, on_device, results_of, viewed

MODES = ("nearest", "linear", "cubic", "nearest-exact")


def interpolate(x, size=None, scale=None, mode="nearest", align_corners=None):
    if mode == "cubic" and x.ndim == 3:
        size, scale = (value and [one, *value] for value, one in ((size, 1), (scale, 1.0)))
        return interpolate(x[:, :, None], size, scale, mode, align_corners)[:, :, 0]
    name = {"linear": ["", "bi", "tri"][x.ndim - 3] + mode, "cubic": "bicubic"}.get(mode, mode)
    return functional.interpolate(x, size, scale, name, align_corners)


def by_matrix(x, mode, **options):
    """PyTorch's forward pass as a matrix, whose transpose is the true gradient where PyTorch's own is not.

    Nearest cells are those of float32, which its backward pass takes in float64 too.
    """
    cells, dtype = x[0, 0].numel(), torch.float32 if mode.startswith("nearest") else torch.float64
    matrix = interpolate(torch.eye(cells, dtype=dtype).view(1, cells, *x.shape[2:]), mode=mode, **options)
    return torch.tensordot(x.flatten(2), matrix[0].double(), 1)


@seeds("first", "last", "stepped float16", more=60)
def test_every_kernel_matches_pytorch(seed, view, dtype):
    rng, mode = np.random.default_rng(seed), MODES[seed // 6 % 4 if seed > 9 else seed]
    rank = rng.integers(1, 3 + (mode != "cubic")) if seed > 9 else 2
    for draw in range(DRAWS):
        inputs = rng.integers(5, [200, 30, 9][rank - 1], rank)
        options = (
            {"size": rng.integers(1, 3 * inputs).tolist()}
            if draw % 2
            else {"scale": rng.uniform(0.3, 1.9, rank).tolist()}
        )
        options |= {"mode": mode} | ({"align_corners": draw % 3 == 1} if mode in MODES[1:3] else {})
        if mode == "nearest" and draw % 2 == 0:  # just above 1 and 2, PyTorch's own two passes disagree
            options["scale"] = [scale + 1.3 * (scale >= 1) for scale in options["scale"]]
        x = normal(rng, (rng.integers(1, 3), rng.choice([3, 8, 20]), *inputs), dtype)
        check_against_pytorch(dpa.resize, lambda x, o=options: by_matrix(x, **o), {"x": x}, options, view)


@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize("scale", [2, 3, 4, 8, (1, 2), 0.5] if FULL else [2])
def test_whole_factors(scale, view):
    for shape in (2, 8, 5, 8), (1, 3, 3, 11):
        x = normal(np.random.default_rng(0), shape)
        check_against_pytorch(
            dpa.resize, lambda x: interpolate(x, scale=scale), {"x": x}, {"scale": scale}, view
        )


def test_equal_rows_of_any_width():
    for width in 5, 32, 45:
        x = normal(np.random.default_rng(0), (1, 2, 3, width))
        for y in results_of(dpa.resize, on_device(x), scale=2):
            np.testing.assert_array_equal(dpa.asnumpy(y), x.repeat(2, 2).repeat(2, 3))


@pytest.mark.parametrize(
    ("mode", "scale", "view"),
    [("linear", 2, "first"), ("cubic", 2, "first"), ("cubic", 8, "first"), ("cubic", 2, "last")]
    + FULL * [("linear", 4, "first"), ("linear", 8, "first"), ("cubic", 4, "first")],
)
def test_enlarging_by_a_whole_factor_up_to_the_borders(mode, scale, view):
    """An infinity shows which inputs an output reads, even with a weight of zero."""
    for width in 4, 5, 8, 13, 28:
        x = normal(np.random.default_rng(width), (2, 3, 4, width))
        x[1, 0, 0, 0] = x[1, 1, 3, 1] = x[1, 2, 2, -1] = np.inf
        expected = interpolate(torch.tensor(x.astype(float)), scale=scale, mode=mode).numpy()
        for y in map(dpa.asnumpy, results_of(dpa.resize, viewed(x, view), scale=scale, mode=mode)):
            np.testing.assert_array_equal(np.isfinite(y), np.isfinite(expected))
            assert_close(y[np.isfinite(y)], expected[np.isfinite(y)])


@pytest.mark.parametrize("shape", [(1, 1, 37), (2, 9, 37), (2, 9, 4100)], ids=["one", "many", "wide"])
def test_rows_of_any_number_and_width(shape):
    for scale in 2, 3:
        x, options = normal(np.random.default_rng(0), shape), {"scale": scale, "mode": "linear"}
        check_against_pytorch(
            dpa.resize, lambda x, o=options: interpolate(x, **o), {"x": x}, options, "first"
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": 3}, [0, 1, 3]),
        ({"size": 3, "mode": "nearest-exact"}, [0, 2, 4]),
        ({"scale": 1.3}, [0, 0, 1, 2, 3, 3]),
        ({"size": 6}, [0, 0, 1, 2, 3, 4]),
    ],
)
def test_nearest_with_a_scale_that_is_not_whole(options, expected):
    assert_values(results_of(dpa.resize, signal(range(5)), **options), expected)


def test_nearest_breaks_ties_as_pytorchs_float32_does():
    x = torch.arange(26.0).view(1, 1, 1, -1)
    for size in range(1, 60):
        with dpa.use_kernel("reference"):
            assert_values([dpa.resize(on_device(x.numpy()), (1, size))], interpolate(x, (1, size)))


def test_nearest_picks_the_same_cells_in_float64():
    cells = torch.arange(183.0).view(1, 1, -1)
    assert_values([dpa.resize(cells.double().numpy(), 78)], interpolate(cells, 78))


def test_a_cubic_scale_that_keeps_the_size_still_has_its_gradient():
    basis, options = torch.eye(5, dtype=torch.float64)[None], {"scale": [1.1], "mode": "cubic"}
    found = results_of(dpa.resize_backward, signal([0, 0, 0, 1, 0]), signal([0] * 5), **options)
    assert_values([each.x for each in found], interpolate(basis, **options)[0, :, 3])


def test_the_cubic_coefficient():
    expected = [0, -0.035156, -0.105469, 0.261719, 0.878906, 0.878906, 0.261719, -0.105469]
    assert_values([dpa.resize(signal([0, 0, 1, 0]), 8, mode="cubic")], expected)


def test_a_long_sum_of_gradients_does_not_drift():
    grad = signal(np.full(1 << 18, 0.1))
    with dpa.use_kernel("reference"):
        assert_close(dpa.resize_backward(grad, signal([0]), 1 << 18).x, [[[0.1 * 2**18]]])
    assert_close(dpa.resize_backward(grad, signal([0]), 1 << 18).x, [[[0.1 * 2**18]]])


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int8", "uint8"] if FULL else ["uint16"])
def test_integers_stay_integers_only_when_they_are_copied(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (1, 8, 4, 8), dtype, endpoint=True)
    x.flat[:2] = limits.min, limits.max
    for y in results_of(dpa.resize, viewed(x), scale=2):
        np.testing.assert_array_equal(dpa.asnumpy(y), x.repeat(2, 2).repeat(2, 3), strict=True)
    y = dpa.resize(viewed(x), scale=2, mode="linear")
    assert y.dtype == np.float32
    assert_close(y, interpolate(torch.tensor(x.astype(float)), scale=2, mode="linear"))


def test_an_empty_batch():
    x = on_device(np.ones((0, 2, 3), "float32"))
    assert dpa.resize_backward(dpa.resize(x, 5), x, 5).x.shape == (0, 2, 3)
