"""`dparrays.jit` against NumPy, and against the same calls made one by one."""

import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.backends import cache
from tests.support import DEVICE, FULL, VIEWS, Guarded, assert_close, normal, on_device, viewed

rng = np.random.default_rng(0)


def check(function, *arrays, move=on_device):
    """It gives NumPy's values and types."""
    with np.errstate(all="ignore"):
        expected = function(*(a.copy() for a in arrays))
    results = dpa.jit(function)(*map(move, arrays))
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.dtype == wanted.dtype, i
        if wanted.dtype.kind == "f":
            finite = np.isfinite(wanted)
            np.testing.assert_array_equal(dpa.asnumpy(result)[~finite], np.asarray(wanted)[~finite])
            assert_close(
                np.where(finite, dpa.asnumpy(result), 0), np.where(finite, wanted, 0), wanted.dtype, i
            )
        else:
            np.testing.assert_array_equal(dpa.asnumpy(result), wanted, str(i))


def adam(p, g, m, v, rate, step):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g**2
    return p - rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v


def adam_in_place(p, g, m, v, rate, step):
    m *= 0.9
    m += 0.1 * g
    v[...] = 0.999 * v + 0.001 * g**2
    p -= rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return p, m, v


@pytest.mark.parametrize("update", [adam, adam_in_place])
def test_an_adam_step_is_one_launch_and_new_numbers_compile_nothing(update):
    step = dpa.jit(update)
    for turn, (shape, rate) in enumerate([((33, 40), 0.1), ((33, 40), 0.02), ((7, 3, 8), 0.5)]):
        p, g, m, v = (np.abs(normal(rng, shape)) for _ in range(4))
        given, before = [on_device(a.copy()) for a in (p, g, m, v)], cache.activity.compiled
        assert len(dpa.explain(step, *given, rate, turn + 1.0).launches) == 1
        results = step(*given, rate, turn + 1.0)
        assert not turn or cache.activity.compiled == before
        for result, expected in zip(results, adam(p, g, m, v, rate, turn + 1.0), strict=True):
            assert_close(result, expected)
        assert (results[0] is given[0]) == (update is adam_in_place)


@pytest.mark.parametrize("family", ["cpu", "gpu", "reference"])
def test_every_fused_kernel_takes_broadcast_and_strided_operands(family):
    if family == "cpu" and DEVICE:
        pytest.skip("for the CPU")

    def function(x, row, column):
        return np.where(x > row, x * column, -x), x > 0

    for view, shape in zip(
        VIEWS if FULL else ("first", "padded", "reversed"), [(2, 5, 24), (3, 4, 37)] * 3, strict=False
    ):
        with dpa.use_kernel(family):
            arrays = normal(rng, shape), normal(rng, shape[-1]), normal(rng, (shape[1], 1))
            check(function, *arrays, move=lambda a, view=view: viewed(a, view))


def test_a_transposed_operand_meets_a_plain_one():
    check(lambda a, b: [a + b.T], normal(rng, (150, 130)), normal(rng, (130, 150)))


UNARY = """negative absolute sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan
arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh floor ceil trunc rint sign isnan isinf isfinite
signbit degrees logical_not"""
BINARY = """divide power remainder fmod floor_divide hypot arctan2 copysign maximum minimum fmax fmin
logaddexp logaddexp2 heaviside less_equal not_equal logical_and logical_or logical_xor"""


def test_ufuncs_give_numpys_values_at_special_ones_too():
    special = [0.0, 1.0, -1.0, 2.5, np.inf, -np.inf, np.nan, 0.0]
    x, y = (
        np.concatenate([normal(rng, 64), v], dtype="float32")
        for v in (np.repeat(special, 8), np.tile(special, 8))
    )
    names = [*UNARY.split(), *BINARY.split()]

    def all_of(x, y):
        shared = x * 1.5
        return [
            getattr(np, name)(*(shared, y)[: getattr(np, name).nin]) for name in names[:: 1 if FULL else 4]
        ]

    check(all_of, x, y)


def test_types_follow_numpys_rules():
    def function(half, single, byte, whole):
        return (
            half * 2.5,
            half * single + np.float64(2),
            byte / 255,
            byte + byte,
            whole // 3 + whole % -4 * whole,
            (single > 0).sum(0),
        )

    byte, whole = rng.integers(0, 256, (4, 9), "uint8"), rng.integers(-(10**6), 10**6, 9)
    check(function, normal(rng, (4, 9), "float16"), normal(rng, 9), byte, whole)


def test_a_cast_rounds_even_inside_a_fused_kernel():
    x = normal(rng, 50, scale=40)
    check(lambda x: [x.astype(np.float16).astype(np.float32) - x, x.astype(np.int32)], x)


def test_reductions_and_layout_functions():
    def function(x):
        joined = np.concatenate([np.tanh(x), x[::-1, 1:3]], axis=1)
        spread = x.var(axis=(0, 2), ddof=1, keepdims=True)
        return (
            joined.transpose(2, 0, 1).reshape(-1, 4),
            x.mean(-1) - x.max((1, 2))[:, None],
            spread,
            np.sum(x),
        )

    check(function, normal(rng, (4, 5, 6)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
def test_pad_of_any_width(mode):
    check(lambda x: [np.pad(x, [(0, 0), (1, 7), (2, 0)], mode)], normal(rng, (2, 3, 4)))


def test_writes_reach_views_and_arguments_but_nothing_around_them():
    def function(a, b):
        old, line = a.copy(), a[1]
        a[...], b[...] = b, old
        a.T[::2, 1:] += 1
        return line, old

    a, b = normal(rng, (3, 5)), normal(rng, (3, 5))
    guarded = Guarded(a, "padded"), Guarded(b, "reversed")
    results = dpa.jit(function)(*(g.array for g in guarded))
    expected = function(a, b)
    for result, wanted in zip([*results, *(g.array for g in guarded)], [*expected, a, b], strict=True):
        assert_close(result, wanted)
    for g in guarded:
        g.assert_guards_intact()


def test_a_write_that_could_go_wrong_is_refused_before_it_starts():
    def double(a, b):
        a += b

    x = on_device(np.arange(6, dtype="float32"))
    with pytest.raises(TypeError, match=r"(?s)shares memory.*a \+= b"):
        dpa.jit(double)(x[1:], x[:-1])
    with pytest.raises(ValueError, match="read-only"):
        dpa.jit(double)(np.broadcast_to(np.float32(1), 3), np.ones(3, "float32"))
    np.testing.assert_array_equal(dpa.asnumpy(x), np.arange(6))


def test_results_keep_their_nesting_and_the_arguments_kind():
    function = dpa.jit(lambda arrays, name, *, gain: {name: [arrays["x"] * gain, (None, gain * 2)]})
    for x in (np.ones(3, "float32"), on_device(np.ones(3, "float32"))):
        ((name, (y, rest)),) = function({"x": x}, "y", gain=1.5).items()
        assert (name, type(y), rest) == ("y", type(x), (None, 3.0))
        assert_close(y, [1.5] * 3)


def test_captured_arrays_are_read_afresh_and_frozen_ones_are_not():
    weight, mask, gain = on_device(np.ones(4, "float32")), np.ones(4, "float32"), 1.0
    frozen = dpa.freeze(mask)

    def helper(x):
        return x * (weight * mask)

    function, x = dpa.jit(lambda x: helper(x) * gain + frozen), on_device(np.ones(4, "float32"))
    assert_close(function(x), [2] * 4)
    weight[...], mask[...] = 2, 3
    assert_close(function(x), [7] * 4)
    weight, gain = weight * 2, 0.5
    assert_close(function(x), [7] * 4)


def test_it_traces_once_for_each_signature_and_for_floats_that_it_needs_to_know(traces):
    @dpa.jit
    def function(x, gain, root, twice):
        return x * (gain * math.sqrt(root) * (2 if twice else 1))

    x = np.ones(3, "float32")
    calls = [(1.0, 4.0, False), (3.0, 4.0, False), (3.0, 9.0, False), (3.0, 9.0, True), (5.0, 4.0, False)]
    assert [function(x, *call)[0] for call in calls] == [2, 6, 9, 18, 10]
    assert len(traces) == 3


def test_threads_share_a_function_and_no_result_is_overwritten():
    function = dpa.jit(lambda x, gain: (x * gain)[::-1] * x)
    inputs = [normal(rng, 40000) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: function(on_device(inputs[i]), float(i)), range(16)))
    for i, (x, result) in enumerate(zip(inputs, results, strict=True)):
        assert_close(result, x[::-1] * i * x)


def test_a_lazily_negated_tensor_is_read_but_not_written():
    x = torch.complex(torch.ones(3), torch.arange(3.0)).conj().imag
    assert dpa.jit(lambda a: a + 1)(x).tolist() == [1, 0, -1]
    with pytest.raises(ValueError, match="read-only"):
        dpa.jit(lambda a: a.__iadd__(1))(x)


def test_it_can_be_pickled_with_or_without_its_functions_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert_close(pickle.loads(pickle.dumps(dpa.jit(np.square)))(np.float32([3])), [9])


@dpa.jit
def doubled(x):
    return 2 * x


def test_empty_arrays():
    check(lambda x: [x * 2, x.sum(0), np.concatenate([x, x], 1)], np.zeros((0, 3), "float32"))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, gain: x if x.sum() > 0 else -x, "branches"),
        (lambda x, gain: x if gain > 0 else -x, "branches"),
        (lambda x, gain: x * float(x[0]), "data of a traced array"),
        (lambda x, gain: dpa.freeze(x), "needs a real array"),
        (lambda x, gain: np.ndarray.sum(x), "needs a real array"),
    ],
)
def test_what_cannot_be_traced_is_named_with_the_users_line(function, cause):
    place = re.escape(f"{__file__}, line {function.__code__.co_firstlineno}:")
    with pytest.raises(TypeError, match=f"(?s){cause}.*; .*{place}"):
        dpa.jit(function)(np.ones(3, "float32"), 1.0)


def test_operations_keep_their_own_checks():
    with pytest.raises(ValueError, match="weight must take the 3 channels"):
        dpa.jit(dpa.conv)(np.ones((1, 3, 8), "float32"), np.ones((4, 2, 3), "float32"))
    with pytest.raises(ValueError, match="precision must be one of"):
        dpa.jit(precision="fast")


def test_a_network_and_its_gradients_match_the_calls_one_by_one():
    w1, w2, shift = (
        on_device(normal(rng, shape, scale=0.1)) for shape in [(16, 16, 3, 3), (16, 16, 1, 1), (16, 1, 1)]
    )

    def block(x, gain):
        y = dpa.conv(dpa.resize(x, scale=2), w1, padding=1, activation="relu")
        z, stats = dpa.group_norm(dpa.conv(y, w2) * gain + shift, 4, return_stats=True)
        gradients = dpa.conv_backward(z, y, w2, wrt=("weight",))
        return z, stats.var, gradients.weight

    for size in (6, 9):
        x = on_device(normal(rng, (2, 16, size, 8)))
        for result, expected in zip(dpa.jit(block)(x, 0.5), block(x, 0.5), strict=True):
            assert_close(result, dpa.asnumpy(expected))
            assert result.strides == expected.strides


@pytest.mark.skipif(bool(DEVICE), reason="for the default device")
def test_host_arrays_travel_to_a_device_that_cannot_read_them(pretend):
    pretend(reads_host_memory=False)
    frozen = dpa.freeze(x := normal(rng, (3, 4)))
    result = dpa.jit(lambda a: a * frozen)(x[::-1])
    assert isinstance(result, np.ndarray)
    assert_close(result, x[::-1] * x)
    whole, flat = dpa.jit(lambda a: (y := (a * frozen).T.copy("K"), y.T.reshape(-1)))(x)
    assert np.shares_memory(whole, flat)
    assert_close(whole, (x * x).T)
    with pytest.raises(TypeError, match="cannot reach"):
        dpa.jit(lambda a: a.__iadd__(1))(x)


@pytest.mark.skipif(bool(DEVICE), reason="for the default device")
def test_bfloat16_comes_back_from_a_device_whose_arrays_lack_it(pretend):
    pretend(reads_host_memory=False)
    function, x = dpa.jit(lambda a: (a * a, a > 2)), torch.tensor([1.5, -2, 3], dtype=torch.bfloat16)
    for given in (x, dpa.asnumpy(x)):
        squares, are_large = function(given)
        assert (type(squares), squares.dtype) == (type(given), given.dtype)
        assert (squares.tolist(), are_large.tolist()) == ([2.25, 4, 9], [False, False, True])


def test_captured_settings_take_effect_wherever_they_lie():
    settings, gains, mode, counts = {"rate": 1.0}, [1.0], None, np.ones(3, "int8")
    function = dpa.jit(lambda x: x * settings["rate"] * gains[0] * (2 if mode else 1) * counts.astype("f"))
    x = np.ones(3, "float32")
    found = [function(x)[0]]
    for container, key, value in ((settings, "rate", 2.0), (gains, 0, 3.0), (counts, 0, 5)):
        container[key] = value
        found.append(function(x)[0])
    mode = "twice"
    assert [*found, function(x)[0]] == [1, 2, 6, 30, 60]


def test_writes_that_would_be_lost_are_refused_and_constant_results_are_new():
    def into_a_local_array(x):
        total = np.frombuffer(bytes(12), "float32").copy()
        total += x
        return total * 2

    def into_a_dict(state):
        state["mean"] = state["mean"] + 1

    x = np.ones(3, "float32")
    with pytest.raises(TypeError, match="an array that it does not trace"):
        dpa.jit(into_a_local_array)(x)
    with pytest.raises(TypeError, match="assigns to a member"):
        dpa.jit(into_a_dict)({"mean": x})
    function = dpa.jit(lambda _: np.zeros(3, "float32"))
    function(x)[...] = 1
    assert not function(x).any()


def test_copies_are_numpys_and_integers_compare_beyond_their_range():
    def function(x, pixels):
        column, turned = x[:, 0].ravel(), x.T.copy()
        column += 1
        turned.reshape(-1)[:3] = 0
        return x * 1, column, turned, pixels < 256, pixels > -1, np.clip(pixels, -1, 300)

    check(function, normal(rng, (4, 6)), np.uint8([0, 7, 255]))
