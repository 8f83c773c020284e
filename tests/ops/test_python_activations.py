import contextlib
import functools
import math
import random
from math import tanh

import numpy as np
import pytest

import dparrays as dpa
from tests import oracles
from tests.backends.imagined import H100, ImaginedPlace, run_on
from tests.expressions import EXACT, INPUTS, draw_expression, function_of, values_of
from tests.support import DRAWS, assert_close, normal, on_device, results_of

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


def assert_exact_on_the_device(source):
    function = function_of(source)
    expected = values_of(function, INPUTS)
    found = dpa.asnumpy(dpa.activate(on_device(np.array(list(map(float, expected)), "float32")), function))
    for v, value in zip(expected, found, strict=True):
        assert repr(value) == repr(np.float32(expected[v])), f"{source} at {v}"


@pytest.mark.parametrize(
    "source", ["np.maximum(0, v)", "v % 3 if v < 1e9 else -3 % v", "np.rint(v) if v // -2 else -round(v)"]
)
def test_nan_infinity_zeros_and_large_values(source):
    assert_exact_on_the_device(source)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_expressions():
    rng, compiled = random.Random(1), 0
    while compiled < DRAWS:
        source = draw_expression(rng, 3, EXACT)
        if len(set(values_of(function_of(source), INPUTS).values())) > 5:
            with contextlib.suppress(TypeError):
                assert_exact_on_the_device(source)
                compiled += 1


def test_a_new_closure_value_compiles_nothing(monkeypatch):
    functions = {slope: lambda v, m=slope: v if v > 1.0 else v * m for slope in (0.0, 1.0, 2.0, 0.25)}
    for slope, function in functions.items():
        assert_close(dpa.activate(on_device(X), function), np.where(X > 1, X, X * slope))
    place = run_on(ImaginedPlace(H100), monkeypatch)
    for function in functions.values():
        dpa.activate(X, function)
    assert len(place.launches) == len(functions)
    assert len({launch.signature for launch in place.launches}) == 1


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
