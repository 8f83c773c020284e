"""Int8 weights in `jit`."""

import gc
import weakref

import numpy as np
import pytest

import dparrays as dpa
from tests.ops.test_int8 import rounded, uneven
from tests.support import assert_close, normal, on_device

RNG = np.random.default_rng(0)
WEIGHT, OTHER, X = uneven(RNG, (70, 200)), uneven(RNG, (70, 200)), normal(RNG, (1, 200))


def titles(function, *args):
    return [step.operation.split()[0] for step in dpa.explain(function, *args).steps]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: dpa.linear(x, w),
        lambda x, w: x @ w.T,
        lambda x, w: w @ x[0],
        lambda x, w: x[:, :70] @ w,
        lambda x, w: x @ w[3:60].T,
        lambda x, w: np.einsum("ok,bk->bo", w, x),
    ],
)
def test_products_read_it_as_it_is(function):
    jitted, arguments = dpa.jit(function), (on_device(X), dpa.freeze(WEIGHT, "int8"))
    assert_close(jitted(*arguments), function(X.astype(float), rounded(WEIGHT)))
    assert titles(jitted, *arguments) == ["linear"]
    assert not dpa.explain(jitted, *arguments).constant_bytes


def test_a_tied_table_has_only_its_chosen_rows_widened():
    table, ids = dpa.freeze(WEIGHT, "int8"), on_device(np.array([-3]))
    function = dpa.jit(lambda ids: dpa.linear(table[ids], table))
    assert_close(function(ids), rounded(WEIGHT)[[-3]] @ rounded(WEIGHT).T)
    explanation = dpa.explain(function, ids)
    assert not explanation.constant_bytes
    assert explanation.arena_bytes < WEIGHT.nbytes / 10
    with pytest.raises(IndexError):
        function(on_device(np.array([70])))


def test_other_steps_see_its_floats_and_keep_none():
    frozen = dpa.freeze(WEIGHT, "int8")
    function = dpa.jit(lambda x: (frozen * 2 * x, frozen[:, 60:70]))
    for found, expected in zip(
        function(on_device(X)), (rounded(WEIGHT) * 2 * X, rounded(WEIGHT)[:, 60:70]), strict=True
    ):
        assert_close(found, expected)
    assert not dpa.explain(function, on_device(X)).constant_bytes


def test_gates_and_siblings_of_either_orientation():
    def function(x, w, other):
        value, gate = np.split(x @ w.T, 2, axis=1)
        left, right = np.split(x[:, :70] @ w, 2, axis=1)
        y = x[:, 70:140]
        return value * gate, left * right, (x @ w.T) * (x @ other.T), np.hstack([y @ w, y @ other])

    found = dpa.jit(function)(on_device(X), *(dpa.freeze(w, "int8") for w in (WEIGHT, OTHER)))
    for pair in zip(found, function(X, rounded(WEIGHT), rounded(OTHER)), strict=True):
        assert_close(*pair)


def test_gradients_pass_through_it_and_may_be_taken_by_it():
    def loss(x, w):
        return (dpa.linear(x, w) ** 2).sum() / 2

    by_x, by_weight = dpa.grad(loss, (0, 1))(on_device(X), dpa.freeze(WEIGHT, "int8"))
    y = X @ rounded(WEIGHT).T
    assert_close(by_x, y @ rounded(WEIGHT))
    assert_close(by_weight, y.T @ X)


def test_python_may_look_at_it():
    frozen = dpa.freeze(WEIGHT, "int8")
    function = dpa.jit(lambda x: dpa.linear(x, frozen) if np.asarray(frozen)[0, 0] > 0 else x)
    assert_close(function(on_device(X)), X @ rounded(WEIGHT).T)


def test_each_weight_has_its_own_program_which_goes_with_it():
    function = dpa.jit(lambda x, w: x @ w.T)
    for weight in WEIGHT, OTHER:
        frozen = dpa.freeze(weight, "int8")
        assert_close(function(on_device(X), frozen), X @ rounded(weight).T)
        values = weakref.ref(frozen.parts[0])
        del frozen
        gc.collect()
        assert values() is None
