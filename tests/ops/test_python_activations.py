import functools
import math
from math import tanh

import numpy as np
import pytest

import dparrays as dpa
from tests import oracles
from tests.support import assert_close, normal, on_device, results_of

X = np.linspace(-4, 4, 203, dtype="float32")
GAIN = 1.0


def piecewise(v):
    if v < -1 or v > 3:
        return 0.5
    total = 0.0
    for power in range(3):
        total += v**power
    return math.log(v, 2) if 1 < v < 2 else min(total, 2.5, abs(v) * 3)


def with_helpers(v, scale=0.1):
    return (
        tanh(piecewise(v)) * scale
        + np.where(v > 0, np.exp(-v * v), np.clip(v, -2, -1))
        + v % 1.5
        + 2**v / math.pi
    )


class Snake:
    alpha = 0.7

    def __call__(self, v):
        return v + math.sin(self.alpha * v) ** 2 / self.alpha


@pytest.mark.parametrize("function", [functools.partial(with_helpers, scale=2), Snake(), math.erf])
def test_a_function_gives_what_python_gives(function):
    assert_close(dpa.activate(on_device(X), function), [function(float(v)) for v in X])


def test_it_is_fused_into_every_kernel():
    x, expected = normal(np.random.default_rng(0), (2, 4, 9)), np.vectorize(Snake())
    for y in results_of(dpa.group_norm, on_device(x), 2, activation=Snake()):
        assert_close(y, expected(oracles.group_norm(x, 2)))
    y = dpa.conv(on_device(x), np.ones((4, 1, 1), "float32"), groups=4, activation=Snake())
    assert_close(y, expected(x.astype(float)))


def test_nothing_goes_stale(monkeypatch):
    shift, x = 0.0, on_device(X)

    def function(v):
        return v * GAIN + shift

    assert_close(dpa.activate(x, function), X)
    shift = 2.0
    assert_close(dpa.activate(x, function), X + 2)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_close(dpa.activate(x, function), 3 * X + 2)
    function.__code__ = (lambda v: v - shift).__code__
    assert_close(dpa.activate(x, function), X - 2)


def endless(v):
    while v > 1:
        v /= 2
    return v


@pytest.mark.parametrize(
    "function", [endless, lambda v: "one", lambda v: [1, 2][v], lambda a, b: a, lambda v: None]
)
def test_a_function_that_cannot_compile_is_named(function):
    with pytest.raises(TypeError, match=f"activation .*{function.__name__} cannot be compiled") as raised:
        dpa.activate(on_device(X), function)
    assert len(str(raised.value)) < 400


def test_backward_passes_refuse_it():
    x = on_device(np.ones((1, 1, 2), "float32"))
    with pytest.raises(TypeError, match="piecewise has no known derivative"):
        dpa.group_norm_backward(x, x, 1, activation=piecewise)
    with pytest.raises(TypeError, match="piecewise has no known derivative"):
        dpa.conv_backward(x, x, [[[1.0]]], activation=piecewise)
