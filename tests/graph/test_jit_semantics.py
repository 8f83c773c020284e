"""NumPy's views, scalars and floats inside `jit`, against the plain function."""

import dataclasses
import enum
import itertools
import math
import numbers
import random
from collections.abc import Iterable

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.graph.builder import Graph
from dparrays.numpy.function import _tracing
from dparrays.numpy.tracer import Lessons, Tracer
from tests.support import DEVICE, FULL, assert_close, normal, on_device, viewed

X = np.arange(1, 5, dtype="float32")
VIEWS = (
    lambda a, draw: a.transpose(draw.sample(range(a.ndim), a.ndim)),
    lambda a, draw: a.T,
    lambda a, draw: a[::-1] if a.ndim else a[...],
    lambda a, draw: a[..., ::2] if a.ndim else a[None],
    lambda a, draw: a[1:] if a.ndim and len(a) > 1 else a[None],
    lambda a, draw: a[0] if a.ndim else a[()],
    lambda a, draw: a[..., None],
    lambda a, draw: a.reshape(-1),
    lambda a, draw: a.reshape(-1, *a.shape[2:]),
    lambda a, draw: a.ravel(),
    lambda a, draw: np.flip(a),
    lambda a, draw: a.astype("float32", copy=False),
    lambda a, draw: np.broadcast_to(a, (2, *a.shape)),
)
COPIES = (
    lambda a, draw: a.copy(),
    lambda a, draw: np.copy(a),
    lambda a, draw: a.flatten(),
    lambda a, draw: a.astype("float32"),
    lambda a, draw: np.reshape(a, a.shape).copy("F"),
    lambda a, draw: a + a,
)
ARITHMETIC = (
    lambda a, draw: a + a.copy(),
    lambda a, draw: np.tanh(a) * a.T.copy().T,
    lambda a, draw: a.copy("F") + np.ones(a.shape[-1:], "float32"),
    lambda a, draw: np.where(a > 0, a.copy("F"), 0),
    lambda a, draw: a.clip(0, a.copy()),
    lambda a, draw: np.round(a, draw.choice([0, 1, -1])),
    lambda a, draw: np.zeros_like(a),
    lambda a, draw: getattr(a, draw.choice(["sum", "max", "mean", "var", "std"]))(draw.randrange(a.ndim)),
    lambda a, draw: a.any(draw.randrange(a.ndim), keepdims=True) * np.float32(1),
    lambda a, draw: np.concatenate([a, draw.choice([a, a.copy(), a.copy("F")])], draw.randrange(a.ndim)),
    lambda a, draw: np.stack([a, a], draw.randrange(a.ndim + 1)),
    lambda a, draw: np.pad(a, 1),
    lambda a, draw: np.repeat(a, 2, draw.randrange(a.ndim)),
    lambda a, draw: draw.choice([np.matmul, np.dot])(a, np.ones((a.shape[-1], 2), "float32")),
    lambda a, draw: a @ np.ones(a.shape[-1], "float32"),
)
KNOWN_DATA = np.generic, np.ndarray  # NumPy's own results, which need no tracing


def random_function(seed, steps, length):
    def function(x):
        draw, values = random.Random(seed), [x]
        for _ in range(length):
            a, step = draw.choice(values[-3:]), draw.choice(steps)
            values.append(step(a.reshape(1) if step in ARITHMETIC and not a.ndim else a, draw))
        return values

    return function


def significant_strides(shape, strides):
    return [stride for n, stride in zip(shape, strides, strict=True) if n > 1]


def test_every_result_is_laid_out_and_shares_memory_as_numpys():
    """It only traces, so it can afford many functions."""
    for seed in range(5000 if FULL else 300):
        function = random_function(seed, VIEWS + COPIES + ARITHMETIC, 8)
        x = np.zeros((2, 3, 4), "float32").transpose(random.Random(seed).sample(range(3), 3))
        with _tracing(tracer := Tracer((function, (x,), {}), None, Lessons(), {})):
            pairs = list(zip(tracer.run(), function(x), strict=True))
        pairs = [pair for pair in pairs if not issubclass(type(pair[0]), KNOWN_DATA)]
        for ours, theirs in pairs:
            assert (ours.__class__, ours.shape) == (type(theirs), theirs.shape), seed
            strides = [4 * stride for stride in significant_strides(ours.shape, ours.layout.strides)]
            assert strides == significant_strides(theirs.shape, theirs.strides), seed
        for (a, plain_a), (b, plain_b) in itertools.combinations(pairs, 2):
            assert a.cell is b.cell or not np.shares_memory(plain_a, plain_b), seed
            if a.cell is b.cell and not a.is_scalar:
                assert owner(plain_a) is owner(plain_b), seed


def owner(array):
    return array if array.base is None else owner(array.base)


@pytest.mark.parametrize("seed", range(100 if FULL else 8))
def test_a_write_to_one_result_reaches_the_same_others_as_in_numpy(seed):
    function, x = random_function(seed, VIEWS + COPIES, 6), normal(np.random.default_rng(seed), (2, 3, 4))
    results, expected = dpa.jit(function)(on_device(x.copy())), function(x)
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if isinstance(wanted, np.ndarray) and wanted.flags.writeable:
            result[...] = wanted[...] = i
        for a, b in zip(results, expected, strict=True):
            np.testing.assert_array_equal(dpa.asnumpy(a), b)


def test_a_write_through_a_reshape_is_lost_only_where_numpy_loses_it():
    def function(a):
        kept, lost = a.T + a, a.T + a.T
        kept.reshape(-1)[::4] = 0
        lost.reshape(-1)[::4] = 0
        return kept, lost

    a = normal(np.random.default_rng(0), (3, 3))
    for result, expected in zip(dpa.jit(function)(on_device(a)), function(a), strict=True):
        np.testing.assert_array_equal(dpa.asnumpy(result), expected)


@pytest.mark.skipif(bool(DEVICE), reason="for the CPU")
def test_views_of_tensors_and_of_bare_arrays_are_views():
    bare = on_device(np.zeros((2, 3), "float32")).get_array()
    dpa.jit(lambda a: a.T[1:].reshape(2, 1, 2))(bare)[...] = 1
    assert dpa.asnumpy(bare).tolist() == [[0, 1, 1]] * 2
    x = torch.zeros(2, 3)
    dpa.jit(lambda a: a.T[1:].reshape(2, 1, 2))(x)[...] = 1
    assert x.tolist() == [[0, 1, 1]] * 2
    with pytest.raises(TypeError, match="reversed view"):
        dpa.jit(lambda a: a[::-1])(x)


def test_scalars_are_immutable():
    def function(x):
        total, totals, first = x[0] * 0, [], x[0]
        for value in x:
            total += value
            totals.append(total)
        cell, box = x[1, ...], first[...]
        cell += 1
        box += 1
        x[0] = 9
        return *totals, first, box, x[1]

    results, expected = dpa.jit(function)(on_device(X.copy())), function(X.copy())
    assert [float(y) for y in results] == [float(y) for y in expected] == [1, 3, 6, 10, 1, 2, 3]
    assert type(dpa.jit(lambda x: x[0])(X)) is np.float32


def test_an_array_that_it_makes_is_read_when_it_is_used():
    def function(x):
        mask = np.ones(4, "float32")
        before = x * mask
        mask[0] = 0
        return before, x * mask, mask, mask

    results = dpa.jit(function)(on_device(X))
    for result, expected in zip(results, function(X), strict=True):
        assert_close(result, expected)
    assert results[2] is results[3]
    assert np.shares_memory(*dpa.jit(lambda: (mask := np.ones(4), mask[1:]))())


def test_stand_ins_pass_for_what_they_stand_for():
    def function(x, gain, narrow):
        things = x, x[0], x[0, ...], x.sum() > 0, gain, gain * 2, gain > 0, narrow, np.sqrt(gain), [x]
        kinds = float, bool, np.ndarray, np.generic, np.float32, numbers.Real, list, Iterable
        return [
            (
                type(y),
                np.isscalar(y),
                hasattr(y, "__len__"),
                getattr(y, "value", 0),
                [isinstance(y, k) for k in kinds],
            )
            for y in things
        ]

    assert dpa.jit(function)(X, 0.5, np.float32(2)) == function(X, 0.5, np.float32(2))


def filled(s):
    a = np.ones(2)
    a *= s
    a[0] = -s
    return a


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x.astype("float16") * 0 + np.float16(0.1) >= s,
        lambda x, s: np.full_like(x > 0, s),
        lambda x, s: np.full_like(x, s * 25, "int32"),
        lambda x, s: x * np.full(4, s, "float32"),
        lambda x, s: x * np.linspace(0, s, 4, dtype="float32"),
        lambda x, s: x * np.array([s, 1, 2, -s], "float32"),
        lambda x, s: x * np.cumsum(np.ones(4, "float32") * s),
        lambda x, s: filled(s),
        lambda x, s: np.ones(2).clip(0, s),
        lambda x, s: (f"{s:.2f}", str(s), hash(s), s.is_integer()),
        lambda x, s: (round(s, 1), divmod(s, 0.3), math.floor(s), (-s) ** 0.5, (s > 0) & (s < 1), np.ndim(s)),
    ],
)
def test_a_float_argument_acts_as_a_float(function):
    jitted = dpa.jit(function)
    for s in 0.1, 0.0, 2.0:
        result, expected = jitted(on_device(X), s), function(X, s)
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(dpa.asnumpy(result), expected, 1e-6, strict=True)
        else:
            assert result == expected


def test_a_float_may_send_the_function_another_way():
    def function(s):
        try:
            return (1 / s) ** 0.5
        except ZeroDivisionError:
            return None

    for order in itertools.permutations([0.0, 4.0, -4.0]):
        assert [*map(dpa.jit(function), order)] == [*map(function, order)]


def test_a_long_chain_of_floats_costs_a_step_each():
    def function(x, t, dt):
        for _ in range(2000):
            t = t + dt * t
        return x * t

    jitted = dpa.jit(function)
    for dt in 1e-3, 1e-4:
        assert_close(jitted(on_device(X), 1.0, dt), function(X, 1.0, dt))


def test_subclasses_with_arithmetic_of_their_own_are_refused():
    for array in (
        np.ones((2, 2)).view(np.matrix),
        np.ma.masked_less(X, 2),
        X.view(type("Own", (np.ndarray,), {})),
    ):
        for function in lambda a: a * a, lambda _, a=array: a * a, lambda a: a * X.view(np.matrix):
            with pytest.raises(TypeError, match="arithmetic of its own"):
                dpa.jit(function)(X if function.__defaults__ else array)


def test_rounding_to_tens():
    whole = np.array([123456, -150000, 250000, 49999])
    np.testing.assert_array_equal(dpa.asnumpy(dpa.jit(np.round)(on_device(whole), -5)), np.round(whole, -5))


LEVEL = enum.IntEnum("Level", "LOW").LOW


def assigned(array, values):
    array[:] = values
    return array


@pytest.mark.parametrize(
    "function",
    [
        lambda i, u: (np.where(i > 0, u, 255), np.pad(u, 1, constant_values=-1), (i > 0) ** 2, u * LEVEL),
        lambda i, u: (np.clip(i, 200, 0.5), np.clip(i, u, np.float16(9)), u.mean(dtype="uint8"), u[0].sum(0)),
        lambda i, u: (assigned(i[:2].astype("int64"), [2**62 + 1, 1.0]), u[None].transpose(np.array([1, 0]))),
        # On each of these, LLVM's SPIR-V back end aborted.
        lambda i, u: [i.astype("uint32") + np.int64(1)],
        lambda i, u: [(mask := i > 0) | mask],
        lambda i, u: [np.sign(u) * 2.5, -(i > 0).astype("int64") * 2.5],
    ],
)
def test_small_integers_mix_with_other_types_as_in_numpy(function):
    arrays = np.int8([-128, 127, -7, 3] * 5), np.uint8([0, 255, 7, 130] * 5)
    for result, expected in zip(dpa.jit(function)(*map(on_device, arrays)), function(*arrays), strict=True):
        np.testing.assert_array_equal(dpa.asnumpy(result), expected, strict=True)


def test_a_choice_that_does_not_fit_wraps_or_is_refused_as_this_numpy_has_it():
    def outcome(function, array):
        try:
            return dpa.asnumpy(function(array)).tolist()
        except OverflowError as error:
            return str(error)

    def choose(u):
        return np.where(u > 7, u, -1)

    array = np.uint8([0, 255, 7, 130])
    assert outcome(dpa.jit(choose), on_device(array)) == outcome(choose, array)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (np.errstate(divide="raise")(lambda x: x / 0), "floating-point errors"),
        (lambda x: [1, 2] * x.astype(int)[0], "how often a sequence is repeated"),
        (lambda x: x.astype(">f4"), ">f4"),
        (lambda x: x.std(dtype="int32"), "int32"),
        (lambda x: x == "auto", "not str"),
    ],
)
def test_what_it_would_get_wrong_is_refused(function, cause):
    with pytest.raises(TypeError, match=f"(?s){cause}.*test_jit_semantics.py, line"):
        dpa.jit(function)(on_device(X))


def test_integers_are_reduced_and_clipped_exactly():
    def function(big, small):
        limit = 2**60 + 2
        extremes = big.max(1), big.min(), big.clip(-limit, limit), (big > 0).all(1), small.any(0)
        empty = small[:0].any(), small[:0].all(), small[:0].sum()
        return big.sum(0), small.sum(), small.sum(dtype="uint8"), small.mean(), *extremes, *empty

    arrays = np.array([[2**60 + 1, 2**60 + 3], [-(2**60) - 7, 5]]), np.uint8([[200, 0], [100, 0]])
    for result, expected in zip(dpa.jit(function)(*map(on_device, arrays)), function(*arrays), strict=True):
        np.testing.assert_array_equal(dpa.asnumpy(result), expected, strict=True)


@pytest.mark.parametrize("dtype", ["uint64", *["int8", "int32", "int64", "uint16", "bool"] * FULL])
def test_long_integer_reductions_wrap_as_numpys_do(dtype):
    def function(x):
        return [getattr(x, kind)(axes) for kind in ("sum", "max", "min") for axes in (None, 1, (0, 2))]

    x = np.random.default_rng(0).integers(0, 2**64, (3, 5000, 7), "uint64")[:, ::-1]
    x = x > 2**50 if dtype == "bool" else x.astype(dtype)
    for result, expected in zip(dpa.jit(function)(viewed(x, "reversed")), function(x), strict=True):
        np.testing.assert_array_equal(dpa.asnumpy(result), expected, strict=True)


def test_a_thousand_layers_on_frozen_arrays():
    turn = dpa.freeze(np.roll(np.eye(4, dtype="float32"), 1, 0))

    def function(x):
        weight = turn
        for _ in range(1000):
            weight = dpa.linear(weight, turn)
        return dpa.linear(x, weight)

    assert_close(dpa.jit(function)(on_device(X[None])), X[None] @ np.asarray(turn).T)


def test_interleaved_arguments_may_be_written():
    @dpa.jit
    def add(a, b):
        a += b

    expected = normal(np.random.default_rng(0), (9, 2))
    a = on_device(expected.copy())
    add(a[:, 0], a[:, 1])
    add(a[:, 1], a[:, 0])
    expected[:, 0] += expected[:, 1]
    expected[:, 1] += expected[:, 0]
    np.testing.assert_array_equal(dpa.asnumpy(a), expected)
    add(a[1:, 0], a[:-1, 1])
    with pytest.raises(TypeError, match="shares memory"):  # the same layouts, at another distance
        add(a[1:, 0], a[:-1, 0])


def test_results_are_of_the_callers_classes():
    @dataclasses.dataclass(frozen=True)
    class Result:
        value: object

    class Table(dict):
        pass

    function, given = dpa.jit(lambda x, given: (Result(x * x), Table(a=[]), given)), [1]
    first, second = (function(on_device(X), given) for _ in range(2))
    assert (type(first[0]), type(first[1]), first[1]) == (Result, Table, {"a": []})
    assert first[1]["a"] is not second[1]["a"]
    assert first[2] is given
    assert_close(first[0].value, X * X)
    with pytest.raises(TypeError, match="it returns a function"):
        dpa.jit(lambda x: lambda: x)(X)


@pytest.mark.parametrize(
    "step", [lambda x: x[1:], lambda x: x[1:].T[::-1].T, lambda x: x[None][0, 1:].reshape(-1).reshape(-1, 2)]
)
def test_views_of_views_are_traced_in_linear_time(step, monkeypatch):
    def function(x, count):
        rows = np.zeros_like(x)
        for t in range(count):
            x = step(x)
            rows[t] = x[0]
        return rows

    views, view = [], Graph.view
    monkeypatch.setattr(Graph, "view", lambda *call: views.append(None) or view(*call))
    with _tracing(
        tracer := Tracer((function, (np.zeros((500, 2), "float32"), 400), {}), None, Lessons(), {})
    ):
        tracer.run()
    assert 400 < len(views) < 400 * 30


def test_an_empty_array_that_it_makes_may_be_written():
    def function(x):
        y = np.zeros(len(x)) + 1
        y += x
        return y

    assert dpa.jit(function)(np.ones(0)).shape == (0,)
