"""Layer norm, RMS norm, softmax and its logarithm: the operations along rows of an array of any shape."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from dparrays.backends.place import Place
from tests.ops.autograd import assert_values, check_against_pytorch, finished, seeds, signal
from tests.support import DRAWS, FULL, assert_close, kernels_for, normal, on_device, results_of, viewed

OPERATIONS = ("layer_norm", "rms_norm", "softmax", "log_softmax")
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def pytorchs(name, x, axes, weight=None, bias=None, residual=None, activation=None):
    if name.endswith("softmax"):
        return getattr(torch, name)(x, axes[0])
    ends, row = list(range(-len(axes), 0)), [x.shape[axis] for axis in axes]
    rest = {"bias": bias} if name == "layer_norm" else {"eps": 1e-6}
    y = getattr(functional, name)(x.movedim(axes, ends), row, weight, **rest).movedim(ends, axes)
    return finished(y, residual, activation)


def random_rows(rng, several):
    """A shape of up to six axes, and those of a row."""
    rank = rng.integers(1, 7)
    first = int(rng.integers(rank))
    axes = list(range(first, rng.integers(first, rank) + 1 if several else first + 1))
    shape = rng.integers(1, 4, rank)
    shape[rng.choice(axes)] = rng.choice([5, 32, 100, 777, 5000])
    shape[rng.integers(rank)] += rng.choice([0, 15])
    return shape, axes


@seeds("first", "last", "first", "last", "first", more=48)
def test_every_kernel_matches_pytorch(seed, view, dtype):
    name = OPERATIONS[seed // 6 % 4] if seed > 9 else ("layer_norm", *OPERATIONS)[seed]
    rng, is_norm = np.random.default_rng(seed), name.endswith("norm")
    activation = "silu" if is_norm and seed % 4 == 2 else None
    for _ in range(DRAWS):
        usual = (rng.integers(1, 4), 4 * rng.integers(2, 8), 4 * rng.integers(3, 8)), [2]
        shape, axes = random_rows(rng, is_norm) if seed > 9 else usual
        row, arrays = [shape[axis] for axis in axes], {"x": normal(rng, shape, dtype, 3) + 1}
        arrays |= {"weight": normal(rng, row, dtype)} if is_norm else {}
        arrays |= {"bias": normal(rng, row, dtype)} if name == "layer_norm" else {}
        arrays |= {"residual": normal(rng, shape, dtype)} if activation else {}
        options = (
            {"axis": tuple(axes), "activation": activation} if is_norm else {"axis": axes[0] - len(shape)}
        )
        check_against_pytorch(
            getattr(dpa, name),
            lambda axes=axes, **given: pytorchs(name, axes=axes, activation=activation, **given),
            arrays,
            options,
            view,
        )


@pytest.mark.parametrize("name", OPERATIONS if FULL else ["layer_norm", "softmax"])
@pytest.mark.parametrize("axis", [0, 1] if FULL else [1])
def test_long_ragged_rows_in_place(name, axis):
    x = normal(np.random.default_rng(0), (3, 70001)[:: 2 * axis - 1]) + 100
    op, expected = getattr(dpa, name), pytorchs(name, torch.tensor(x).double(), [axis])
    for kernel in kernels_for(op, on_device(x), axis=axis):
        array = viewed(x)
        with dpa.use_kernel(kernel):
            assert_close(op(array, axis=axis, out=array), expected, context=kernel)


def on_many_cores(cores, monkeypatch):
    """Plans for so many, which the device's own then run in turn."""
    allowed = Place.allowed_part
    monkeypatch.setattr(Place, "allowed_part", lambda place: replace(allowed(place), compute_units=cores))
    monkeypatch.setattr("dparrays.runtime.operation._programs", {})


@pytest.mark.parametrize("name", OPERATIONS if FULL else ["layer_norm"])
@pytest.mark.parametrize("axis", [0, 1] if FULL else [1])
def test_few_long_rows_are_split(name, axis, monkeypatch):
    on_many_cores(16, monkeypatch)
    x = normal(np.random.default_rng(1), (3, 70001)[:: 2 * axis - 1]) + 3
    op, oracle = getattr(dpa, name), lambda x: pytorchs(name, x, [axis])
    check_against_pytorch(op, oracle, {"x": x}, {"axis": axis}, "first")


@pytest.mark.parametrize("view", ["first", "last"])
def test_many_cores_share_the_groups_of_one_sample(view, monkeypatch):
    on_many_cores(20, monkeypatch)
    rng = np.random.default_rng(1)
    arrays = {"x": normal(rng, (1, 24, 61, 67)) + 3, "weight": normal(rng, 24), "bias": normal(rng, 24)}
    oracle = lambda x, **rest: functional.group_norm(x, 3, **rest)  # noqa: E731
    check_against_pytorch(dpa.group_norm, oracle, arrays, {"groups": 3}, view)


def test_adjacent_axes_are_one_row():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (2, 3, 4, 5)), normal(rng, (3, 4))
    expected = pytorchs("layer_norm", torch.tensor(x).double(), [1, 2], torch.tensor(weight).double())
    with dpa.use_kernel("reference"):
        for axis in (1, 2), [-2, 1], np.array([-3, -2]):
            assert_close(dpa.layer_norm(viewed(x, "last"), weight, axis=axis), expected)


def test_a_small_spread_about_a_large_mean():
    assert_values(results_of(dpa.layer_norm, signal([70000, 70001, 70005])), [-0.925819, -0.462910, 1.388729])


def test_a_worker_sees_only_minus_infinity():
    x = signal([-np.inf] * 64 + [1000, 1001])
    assert_values(results_of(dpa.softmax, x), [0] * 64 + [0.268941, 0.731059])
    assert_values(results_of(dpa.log_softmax, x), [-np.inf] * 64 + [-1.313262, -0.313262])


def test_a_log_probability_near_zero_keeps_its_digits():
    for y in results_of(dpa.log_softmax, signal([0] * 65 + [40])):
        np.testing.assert_allclose(dpa.asnumpy(y)[0, 0, -1], -65 * np.exp(-40), rtol=2e-5)


@each_operation
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_axes(name, shape):
    x = on_device(np.ones(shape, "float32"))
    weights = [np.ones(shape[1], "float32")] * name.endswith("norm")
    gradients = getattr(dpa, f"{name}_backward")(getattr(dpa, name)(x, *weights), x, *weights)
    assert gradients.x.shape == shape
    assert_values([gradients.weight] * len(weights), np.zeros(shape[1]))
