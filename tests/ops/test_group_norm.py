import itertools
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
    kernels_for,
    normal,
    on_device,
    results_of,
    usual,
    viewed,
)


class Case(NamedTuple):
    rank: int
    dtype: str
    view: str
    other_view: str
    activation: object = None
    residual: bool = False


CASES = [
    Case(2, "float32", "first", "first"),
    Case(2, "float32", "last", "last"),
    Case(1, "float32", "padded", "last", "silu", True),
    Case(3, "float16", "last", "yxfb", "tanh", True),
    Case(1, "float16", "first", "stepped"),
    Case(0, "float32", "first", "reversed"),
    Case(2, "float64", "yxfb", "first", "gelu"),
]
if FULL:
    CASES += [
        Case(2, dtype, view, VIEWS[i % 6], [None, "mish"][i % 2], i % 3 == 0)
        for i, (dtype, view) in enumerate(itertools.product(["float16", "float32", "float64"], VIEWS))
    ]


def draw(rng, case):
    groups, per_group = int(rng.choice([1, 2, 3, 8])), int(rng.choice([3, 5, 16, 21]))
    spatial = (
        rng.integers(1, [0, 30000, 150, 24][case.rank] // rng.choice([1, 8]), case.rank) if case.rank else ()
    )
    x = normal(rng, (rng.integers(1, 4), groups * per_group, *spatial), case.dtype) + np.array(3, case.dtype)
    weight, bias = normal(rng, (2, x.shape[1]), case.dtype)
    return x, groups, weight, bias, normal(rng, x.shape, case.dtype) if case.residual else None


def autograd(grad, x, groups, weight, bias, residual=None, activation=None, stats=None):
    leaves = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    leaves = {
        name: torch.tensor(a, dtype=torch.float64, requires_grad=True)
        for name, a in leaves.items()
        if a is not None
    }
    grouped = leaves["x"].reshape(len(x), groups, -1)
    mean, var = (
        (torch.tensor(a).double() for a in stats)
        if stats
        else (grouped.mean(2), grouped.var(2, correction=0))
    )
    y = ((grouped - mean[..., None]) / (var[..., None] + 1e-5).sqrt()).reshape(x.shape).movedim(1, -1)
    y = (y * leaves["weight"] + leaves["bias"]).movedim(-1, 1) + leaves.get("residual", 0)
    (getattr(torch.nn.functional, activation)(y) if activation else y).backward(torch.tensor(grad).double())
    return {name: leaf.grad.numpy() for name, leaf in leaves.items()}


@pytest.mark.parametrize("case", usual(CASES, but=[4]), ids=str)
def test_every_kernel_matches_the_oracle(case):
    rng = np.random.default_rng(1)
    for _ in range(2 * DRAWS):
        x, groups, weight, bias, residual = draw(rng, case)
        expected = oracles.group_norm(x, groups, weight, bias, residual=residual, activation=case.activation)
        args = viewed(x, case.view), groups, viewed(weight, case.view), bias
        options = {"residual": viewed(residual, case.other_view), "activation": case.activation}
        check_into_guarded_out(dpa.group_norm, args, options, expected, case.dtype, case.other_view)


@pytest.mark.parametrize("case", usual(CASES, but=[4, 6]), ids=str)
def test_every_backward_kernel_matches_autograd(case):
    rng = np.random.default_rng(2)
    for _ in range(DRAWS):
        x, groups, weight, bias, residual = draw(rng, case)
        grad = normal(rng, x.shape, case.dtype)
        expected = autograd(grad, x, groups, weight, bias, residual, case.activation)
        args = viewed(grad, case.other_view), viewed(x, case.view), groups, weight, viewed(bias)
        options = {"residual": viewed(residual, case.view), "activation": case.activation}
        for gradients in results_of(dpa.group_norm_backward, *args, **options):
            assert (gradients.residual is None) == (residual is None)
            for name, values in expected.items():
                assert getattr(gradients, name).dtype == case.dtype
                assert_close(getattr(gradients, name), values, context=f"in {name} of {x.shape}")


@pytest.mark.parametrize("view", ["first", "last"])
def test_statistics_are_returned_given_and_saved(view):
    rng = np.random.default_rng(3)
    x, grad, (weight, bias) = (normal(rng, (3, 12, 9, 7)), normal(rng, (3, 12, 9, 7)), normal(rng, (2, 12)))
    args, given = ((viewed(x, view), 4, weight, bias), (normal(rng, (3, 4)), 1 + normal(rng, (3, 4)) ** 2))
    for name in kernels_for(dpa.group_norm, *args, return_stats=True):
        with dpa.use_kernel(name):
            y, saved = dpa.group_norm(*args, return_stats=True)
            assert_close(
                y,
                torch.group_norm(
                    *(torch.tensor(a).double() if i != 1 else a for i, a in enumerate((x, 4, weight, bias)))
                ),
            )
            for stats in (saved, dpa.group_stats(args[0], 4)):
                assert_close(stats.mean, oracles.group_stats(x, 4)[0])
                assert_close(stats.var, oracles.group_stats(x, 4)[1])
                assert dpa.asnumpy(stats.count).tolist() == [[3 * 9 * 7] * 4] * 3
    for name in kernels_for(dpa.group_norm, *args, stats=dpa.GroupStats(*given)):
        with dpa.use_kernel(name):
            y = dpa.group_norm(*args, stats=dpa.GroupStats(*given))
            assert_close(y, oracles.group_norm(x, 4, weight, bias, stats=given))
            for options, constants in (({"saved": saved}, None), ({"stats": dpa.GroupStats(*given)}, given)):
                gradients = dpa.group_norm_backward(viewed(grad, view), *args, **options)
                for argument, expected in autograd(grad, x, 4, weight, bias, stats=constants).items():
                    assert_close(getattr(gradients, argument), expected)


@pytest.mark.parametrize("view", ["first", "last", "padded"])
def test_in_place(view):
    x = normal(np.random.default_rng(4), (1, 6, 131, 101))
    for name in kernels_for(dpa.group_norm, viewed(x, view), 3):
        array = viewed(x, view)
        with dpa.use_kernel(name):
            dpa.group_norm(array, 3, out=array)
        assert_close(array, oracles.group_norm(x, 3))


HARD_INPUTS = {
    "variance cancels": np.array([10000, 10001, 10002, 10003], "float32"),
    "long sums drift": np.tile(np.array([1000.1, 1000.3], "float32"), 2**19),
    "squares overflow half": np.array([-400, 400], "float16"),
    "count overflows half": np.tile(np.array([-1, 1], "float16"), 2**15),
    "the first value is an outlier": np.r_[1e4, np.sin(np.arange(2**18 - 1))].astype("float32"),
    "the mean moves": np.linspace(-1e4, 1e6, 2**18, dtype="float32"),
}


@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_ill_conditioned_statistics(kind, view):
    x = HARD_INPUTS[kind].reshape(1, 2, -1)
    array, expected = viewed(x, view), oracles.group_norm(x, 1)
    for y in results_of(dpa.group_norm, array, 1):
        assert_close(y, expected)
    assert_close(dpa.group_norm(array, 1, stats=dpa.group_stats(array, 1)), expected)


@pytest.mark.parametrize("shape", [(1, 2, 1), (1, 2, 1000), (2, 6, 33)])
@pytest.mark.parametrize("view", ["first", "last"])
def test_a_constant_group_gives_exactly_the_bias(shape, view):
    x, bias = np.full(shape, 1234.567, "float32"), np.full(shape[1], 0.25, "float32")
    for y in results_of(dpa.group_norm, viewed(x, view), 2, None, bias):
        assert (dpa.asnumpy(y) == 0.25).all()


def test_odd_channels_per_group():
    x = on_device(np.array([0, 1, 2, 100, 101, 102], "float32").reshape(1, 6, 1))
    for y in results_of(dpa.group_norm, x, 2):
        assert_close(y.ravel(), [-1.224736, 0, 1.224736] * 2)


def test_gradient_with_other_strides_and_axes_of_size_one():
    x = on_device(np.arange(4, dtype="float32").reshape(1, 4, 1, 1))
    grad = on_device(np.array([1, 9, 0, 9, 0, 9, 0, 9], "float32").reshape(1, 8, 1, 1))[:, ::2]
    for gradients in results_of(dpa.group_norm_backward, grad, x, 1):
        assert_close(gradients.x.ravel(), [0.268330, -0.357768, -0.089443, 0.178882])
        assert gradients.weight is gradients.bias is None


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_input_has_zero_statistics_and_gradients(shape):
    x, ones = on_device(np.zeros(shape, "float32")), np.ones(4, "float32")
    y, stats = dpa.group_norm(x, 2, return_stats=True)
    gradients = dpa.group_norm_backward(x, x, 2, ones, ones)
    assert y.shape == gradients.x.shape == shape
    for array in (stats.mean, stats.var, stats.count):
        assert dpa.asnumpy(array).tolist() == [[0, 0]] * shape[0]
    assert dpa.asnumpy(gradients.weight).tolist() == dpa.asnumpy(gradients.bias).tolist() == [0] * 4
