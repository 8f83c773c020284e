from typing import NamedTuple

import numpy as np
import pytest
import torch

import dparrays as dpa
from tests import oracles
from tests.support import (
    DRAWS,
    FULL,
    VIEWS,
    assert_close,
    check_into_guarded_out,
    normal,
    on_device,
    results_of,
    usual,
    viewed,
)


class Case(NamedTuple):
    window: tuple
    stride: tuple
    dilation: tuple
    inputs: int  # channels of a group
    outputs: int
    groups: int
    dtype: str
    view: str
    out_view: str
    activation: object = None
    residual: bool = False


CASES = [
    Case((4, 4), (2, 2), (1, 1), 19, 70, 1, "float32", "first", "first"),
    Case((3, 5), (2, 2), (1, 1), 33, 130, 1, "float32", "last", "last", "relu", True),
    Case((2, 3, 2), (2, 1, 3), (1, 2, 1), 5, 17, 2, "float16", "last", "first", "silu"),
    Case((5,), (3,), (2,), 18, 40, 3, "float16", "first", "last", None, True),
    Case((3, 2), (2, 4), (2, 2), 4, 13, 1, "float64", "padded", "yxfb", "tanh"),
    Case((4, 4), (2, 2), (1, 1), 21, 3, 1, "float32", "first", "first", ("clamp", -1, 2), True),
    Case((4, 3), (2, 2), (1, 1), 20, 3, 1, "float16", "last", "last"),
    Case((20,), (11,), (1,), 6, 1, 1, "float32", "stepped", "padded"),
    Case((3, 3), (1, 1), (1, 1), 2, 5, 4, "float32", "last", "last"),
    Case((4, 4), (2, 2), (1, 1), 1, 1, 83, "float32", "last", "last", "gelu", True),
    Case((4, 5), (2, 3), (1, 1), 1, 1, 9, "float32", "first", "first"),
    Case((2, 3, 3), (2, 2, 2), (3, 1, 2), 1, 1, 3, "float16", "last", "last", "relu"),
    Case((3,), (4,), (1,), 1, 1, 10, "float64", "reversed", "reversed", None, True),
    Case((4, 4), (2, 2), (1, 1), 1, 1, 5, "float32", "yxfb", "yxfb", "gelu", True),
    Case((2, 2), (2, 2), (1, 1), 16, 16, 1, "float32", "yxfb", "stepped"),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    window, stride, dilation = (tuple(rng.integers(1, top, rank).tolist()) for top in (6, 5, 3))
    channels = [(1, 1, rng.integers(1, 80)), (*rng.integers(1, 40, 2), rng.integers(1, 4))][rng.integers(2)]
    dtype, view, out_view = (str(rng.choice(c)) for c in (["float16", "float32", "float64"], VIEWS, VIEWS))
    activation = [None, "relu", "mish"][rng.integers(3)]
    return Case(
        window, stride, dilation, *map(int, channels), dtype, view, out_view, activation, rng.random() < 0.5
    )


@pytest.mark.parametrize(
    "case", usual(CASES, but=[3, 6, 10, 11, 12]) + [random_case(seed) for seed in range(100 * FULL)], ids=str
)
def test_every_kernel_matches_the_oracle(case):
    rng, rank = np.random.default_rng(1), len(case.window)
    before = rng.integers(0, 4, rank).tolist()
    for draw in range(DRAWS):
        inputs = rng.integers(1, [700, 40, 11][rank - 1] if draw else 4, rank)
        natural = (inputs - 1) * case.stride + (np.array(case.window) - 1) * case.dilation + 1 - before
        size = np.maximum(natural + rng.integers(-3, 4, rank), 1).tolist()
        x = normal(rng, (rng.integers(1, 4), case.inputs * case.groups, *inputs), case.dtype)
        weight = normal(rng, (x.shape[1], case.outputs, *case.window), case.dtype, case.inputs**-0.5)
        bias = normal(rng, case.outputs * case.groups, case.dtype)
        residual = normal(rng, (len(x), len(bias), *size), case.dtype) if case.residual else None
        shared = {
            "stride": case.stride,
            "dilation": case.dilation,
            "groups": case.groups,
            "activation": case.activation,
        }
        expected = oracles.conv_transpose(
            x, weight, bias, before=before, size=size, residual=residual, **shared
        )
        args = viewed(x, case.view), viewed(weight, case.view), viewed(bias, case.view)
        options = shared | {"padding": before, "output_size": size, "residual": viewed(residual, case.view)}
        check_into_guarded_out(dpa.conv_transpose, args, options, expected, case.dtype, case.out_view)


@pytest.mark.parametrize("view", ["first", "last", "yxfb"])
def test_a_result_narrower_than_the_stride(view):
    rng = np.random.default_rng(3)
    x, weight = normal(rng, (1, 2, 3, 1), "float16"), normal(rng, (2, 8, 1, 4), "float16")
    expected = np.einsum("nchw,co->nohw", x.astype("float64"), weight[:, :, 0, 0])
    options = {"stride": (1, 4), "output_size": (3, 1)}
    with dpa.use_kernel("gpu_dense"):
        y = dpa.conv_transpose(
            viewed(x, view), weight, out=viewed(np.zeros_like(expected, "float16"), view), **options
        )
    assert_close(y, expected, "float16")


@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(128, 70, 1), (40, 3, 1), (1, 1, 70)])
def test_images_that_span_many_tasks_match_pytorch(inputs, outputs, groups, view):
    rng = np.random.default_rng(2)
    x, weight = (normal(rng, (2, inputs * groups, 45, 150)), normal(rng, (inputs * groups, outputs, 4, 4)))
    options = {"stride": 2, "padding": (1, 2), "output_padding": (0, 1), "groups": groups}
    expected = torch.conv_transpose2d(torch.tensor(x).double(), torch.tensor(weight).double(), **options)
    assert_close(dpa.conv_transpose(viewed(x, view), weight, **options), expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 10, 102, 20, 203, 30, 300]),
        ({"padding": "valid"}, [1, 10, 102, 20, 203, 30, 300]),
        ({"padding": "same"}, [1, 10, 102, 20, 203, 30]),
        ({"padding": "same_upper"}, [1, 10, 102, 20, 203, 30]),
        ({"padding": "same_lower"}, [10, 102, 20, 203, 30, 300]),
        ({"padding": "same_lower", "output_size": 4}, [102, 20, 203, 30]),
        ({"padding": "same", "output_size": 9}, [1, 10, 102, 20, 203, 30, 300, 0, 0]),
        ({"padding": "same", "output_padding": 1}, [10, 102, 20, 203, 30, 300]),
        ({"padding": 1, "output_padding": 1}, [10, 102, 20, 203, 30, 300]),
        ({"padding": [(2, 0)]}, [102, 20, 203, 30, 300]),
        ({"padding": 1, "output_size": 3}, [10, 102, 20]),
        ({"dilation": 2, "padding": 2}, [12, 0, 123, 0, 230]),
    ],
    ids=str,
)
def test_padding_forms(options, expected):
    x = on_device(np.array([[[1, 2, 3]]], "float32"))
    for y in results_of(dpa.conv_transpose, x, np.array([[[1, 10, 100]]], "float32"), stride=2, **options):
        assert dpa.asnumpy(y).ravel().tolist() == expected


def test_grouped_channels_are_not_interleaved():
    x, weight = (on_device(np.array([[[1], [10]]], "float32")), np.array([[[1], [2]], [[3], [4]]], "float32"))
    for y in results_of(dpa.conv_transpose, x, weight, groups=2):
        assert dpa.asnumpy(y).ravel().tolist() == [1, 2, 30, 40]


def test_long_windows():
    x, weight = on_device(np.ones((1, 2, 100), "float32")), np.ones((2, 1, 512), "float32")
    for y in results_of(dpa.conv_transpose, x, weight, stride=128):
        assert y.shape == (1, 1, 99 * 128 + 512)
        assert (dpa.asnumpy(y)[..., 384:-384] == 8).all()


def test_half_sums_are_kept_in_float32():
    x, weight = on_device(np.ones((1, 4096, 2), "float16")), np.ones((4096, 16, 1), "float16")
    for y in results_of(dpa.conv_transpose, x, weight):
        assert (dpa.asnumpy(y) == 4096).all()  # a float16 sum stops at 2048


@pytest.mark.parametrize("outputs", [1, 16])
def test_nan_reaches_only_its_own_window(outputs):
    x = np.ones((1, 1, 40), "float32")
    x[0, 0, 20] = np.nan
    for y in results_of(dpa.conv_transpose, on_device(x), np.ones((1, outputs, 3), "float32"), stride=2):
        assert np.flatnonzero(np.isnan(dpa.asnumpy(y)).any((0, 1))).tolist() == [40, 41, 42]


def test_it_is_the_adjoint_of_convolution():
    rng = np.random.default_rng(3)
    image, weight = normal(rng, (2, 6, 12, 15)), normal(rng, (8, 3, 3, 4))
    options = {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2}
    features = torch.conv2d(torch.tensor(image).double(), torch.tensor(weight).double(), **options).numpy()
    probe = normal(rng, features.shape)
    back = dpa.asnumpy(dpa.conv_transpose(on_device(probe), weight, output_size=image.shape[2:], **options))
    assert np.vdot(back.astype(float), image) == pytest.approx(np.vdot(features, probe), rel=1e-5)
