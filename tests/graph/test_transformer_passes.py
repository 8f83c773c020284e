"""The passes that recognize a transformer's parts: the graph that they leave, and the values."""

import contextlib
import math

import numpy as np
import pytest
from scipy.special import erf

import dparrays as dpa
from dparrays.graph import passes
from dparrays.graph.nodes import Elementwise, Operation, View
from dparrays.scalars.formulas import describe
from tests.support import FULL, on_device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LENGTH, SIZE = 24, 16


@pytest.fixture
def recognized(monkeypatch):
    """A function's nodes after the passes that recognize. Nothing is compiled."""

    def nodes_of(function, *arrays):
        found, last = [], passes.PASSES.index(passes.arrange_attention) + 1

        def note(graph):
            found.extend(node for node in graph.nodes if not isinstance(node, View))
            raise InterruptedError

        with monkeypatch.context() as patch, contextlib.suppress(InterruptedError):
            patch.setattr(passes, "PASSES", (*passes.PASSES[:last], note))
            dpa.explain(dpa.jit(function), *map(on_device, arrays))
        return found

    return nodes_of


def names(nodes):
    return [
        node.name
        if isinstance(node, Operation)
        else describe(node.formula)
        if isinstance(node, Elementwise)
        else type(node).__name__
        for node in nodes
    ]


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def assert_plain(function, *arrays, tolerance=2e-5):
    found = dpa.asnumpy(dpa.jit(function)(*map(on_device, arrays)))
    expected = function(*(x.astype(float) if x.dtype.kind == "f" else x for x in arrays))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def attention(masking):
    def function(q, k, v, bias, padding):
        return softmax(masking(q @ k.swapaxes(-1, -2) / SIZE**0.5, bias, padding)) @ v

    return function


def operands():
    padding = np.arange(LENGTH) < np.array([17, 0]).reshape(2, 1, 1, 1)  # one sample has no key at all
    return *draw(*[(2, 3, LENGTH, SIZE)] * 3, (3, LENGTH, LENGTH)), padding


def ahead():
    return np.arange(LENGTH) - np.arange(LENGTH)[:, None]


def lower():
    return np.tril(np.ones((LENGTH, LENGTH), bool))


# How the scores are masked; then whether that is causal, its window, and the shape of the mask that remains.
MASKINGS = {
    "none": (lambda s, *_: s, False, None, None),
    "tril": (lambda s, *_: np.where(lower(), s, -np.inf), True, None, None),
    "window": (lambda s, *_: np.where((ahead() > 0) | (ahead() <= -5), -np.inf, s), True, 5, None),
    "both sides": (lambda s, *_: np.where(np.abs(ahead()) < 4, s, -np.inf), False, 4, None),
    "strict": (lambda s, *_: np.where(ahead() < 0, s, -np.inf), True, None, None),
    "bias": (lambda s, bias, _: (s + bias) * 2, False, None, (1, 3, LENGTH, LENGTH)),
    "widened": (lambda s, *_: s / np.sqrt(2), False, None, None),
    "a scale for each query": (lambda s, bias, _: s * bias[..., :1], False, None, None),
    "padding": (lambda s, _, seen: np.where(seen & lower(), s, -np.inf), True, None, (2, 1, 1, LENGTH)),
    "finite": (lambda s, _, seen: np.where(seen, s, -1e9), False, None, (2, 1, 1, LENGTH)),
    "added": (
        lambda s, *_: s + np.where(lower(), 0, -np.inf).astype("float32"),
        False,
        None,
        (1, 1, LENGTH, LENGTH),
    ),
    "bias and padding": (
        lambda s, bias, seen: np.where(seen, s + bias, -np.inf),
        False,
        None,
        (2, 3, LENGTH, LENGTH),
    ),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_spelled_out_attention_is_one_operation(recognized, name):
    masking, *expected = MASKINGS[name]
    nodes = recognized(attention(masking), *operands())
    (node,) = (node for node in nodes if isinstance(node, Operation))
    mask = node.operands.get("mask")
    assert [node.options["causal"], node.options["window"], mask and mask.shape] == expected


@pytest.mark.parametrize("name", MASKINGS if FULL else ["window", "finite", "bias and padding"])
@pytest.mark.parametrize("spoiled", [None, 0, 1, 2])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_spelled_out_attention_keeps_its_values_and_its_nans(name, spoiled, number):
    arrays = operands()
    if spoiled is not None:
        arrays[spoiled][0, 1, 20, 3] = number
    assert_plain(attention(MASKINGS[name][0]), *arrays)


@pytest.mark.parametrize("name", ["window", *FULL * ["tril", "both sides", "strict"]])
def test_a_hidden_infinity_spoils_a_seen_one(name):
    arrays = operands()
    arrays[2][0, 1, [0, -1], 3] = np.inf
    assert_plain(attention(MASKINGS[name][0]), *arrays)


UNFUSED = {
    "weights that are returned": lambda q, k, v, *_: [(p := softmax(q @ k.swapaxes(-1, -2))) @ v, p],
    "a scale for each key": attention(lambda s, bias, _: s * bias[:, :1]),
    "another axis": lambda q, k, v, *_: dpa.softmax(q @ k.swapaxes(-1, -2), -2) @ v,
    "no shift": lambda q, k, v, *_: (e := np.exp(q @ k.swapaxes(-1, -2))) / e.sum(-1, keepdims=True) @ v,
    "a maximum across": lambda q, k, v, *_: (
        (e := np.exp((s := q @ k.swapaxes(-1, -2)) - s.max(-1)[..., None, :])) / e.sum(-1, keepdims=True) @ v
    ),
    "a negative scale of a mask": attention(lambda s, *_: -2 * np.where(lower(), s, -np.inf)),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_only_resembles_attention_stays(recognized, name):
    assert "attention" not in names(recognized(UNFUSED[name], *operands()))


def test_one_head_without_a_batch_is_attention_too(recognized):
    assert names(recognized(lambda q, k, v: softmax((q * 0.25) @ k.T) @ v, *draw(*[(LENGTH, SIZE)] * 3))) == [
        "attention"
    ]


def test_a_scale_may_be_an_argument():
    def function(q, k, v, temperature):
        return softmax(q @ k.swapaxes(-1, -2) / temperature) @ v

    fast, arrays = dpa.jit(function), operands()[:3]
    for temperature in 4.0, -3.0:
        found = dpa.asnumpy(fast(*map(on_device, arrays), temperature))
        np.testing.assert_allclose(found, function(*arrays, temperature), rtol=0, atol=2e-5)
    assert "attention" in dpa.explain(fast, *map(on_device, arrays), 1.0).launches[-1].operation


def test_repeated_heads_are_shared_and_merge_without_a_copy(recognized):
    def function(q, k, v):
        y = dpa.attention(q, np.repeat(k, 3, 1), np.repeat(v, 3, 1), mask=ahead() <= 0)
        return y.swapaxes(1, 2).reshape(2, LENGTH, -1)

    (node,) = recognized(function, *draw((2, 6, LENGTH, SIZE), *[(2, 2, LENGTH, SIZE)] * 2))
    assert [x.shape[1] for x in node.inputs] == [6, 2, 2]
    assert (node.options["causal"], node.order) == (True, (0, 2, 1, 3))


def test_chains_of_views_and_rolls_move_their_rows_once():
    def shifted_windows(x, weight):
        rolled = np.roll(x, (-1, -3), (1, 2))
        y = rolled.reshape(2, 2, 4, 3, 4, 32).swapaxes(2, 3).reshape(12, 16, 32) * weight
        y = y.reshape(2, 2, 3, 4, 4, 32).swapaxes(2, 3).reshape(x.shape)
        return x + np.roll(y, (1, 3), (1, 2))

    def regrouped(x):
        merged = x[..., :12].reshape(5, 6, 4).swapaxes(0, 1)
        return merged.reshape(2, 3, 5, 4).swapaxes(0, 2) + 1

    arrays = draw((2, 8, 12, 32), (16, 1))
    assert_plain(shifted_windows, *arrays)
    assert_plain(regrouped, *draw((5, 2, 36)))
    for function, given in (shifted_windows, arrays), (regrouped, draw((5, 2, 36))):
        launches = dpa.explain(dpa.jit(function), *map(on_device, given)).launches
        assert len(launches) <= 2
        assert all(launch.operation.startswith("element-wise") for launch in launches)


def test_a_gather_at_positions_is_a_view(recognized):
    def function(x):
        return x[np.arange(3, 8)[:, None], 2 * np.arange(4) + 1] + 1

    assert names(recognized(function, *draw((9, 8)))) == ["add"]
    assert_plain(function, *draw((9, 8)))
    with pytest.raises(IndexError):
        dpa.asnumpy(dpa.jit(function)(on_device(draw((7, 8))[0])))


ROOT = math.sqrt(2 / math.pi)
GELUS = {
    "erf": (lambda x: x * 0.5 * (1 + erf(x / math.sqrt(2))), "gelu"),
    "halved last": (lambda x: (erf(0.70710678 * x) + 1) * x / 2, "gelu"),
    "halved inside": (lambda x: x * (0.5 + 0.5 * erf(x * math.sqrt(0.5))), "gelu"),
    "tanh": (lambda x: 0.5 * x * (1 + np.tanh(ROOT * (x + 0.044715 * x**3))), "gelu_tanh"),
    "nested": (lambda x: 0.5 * x * (1 + np.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
    "another constant": (lambda x: 0.5 * x * (1 + erf(0.7071 * x)), None),
    "another array": (lambda x: 0.5 * x * (1 + erf(x.T / math.sqrt(2))), None),
}


@pytest.mark.parametrize("name", GELUS)
def test_a_gelu_is_one_step(recognized, name):
    function, expected = GELUS[name]
    found = names(recognized(function, *draw((8, 8))))
    assert found == [expected] if expected else "erf" in found


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


def narrow_rms_norm(x, weight, _bias):
    wide = x.astype("float32")
    return weight * (wide * (np.mean(wide * wide, -1, keepdims=True) + 1e-6) ** -0.5).astype(x.dtype)


NORMS = {
    "layer": (layer_norm, "float32", ["layer_norm"]),
    "variance": (
        lambda x, w, b: w * ((x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 1e-5)) + b,
        "float32",
        ["layer_norm"],
    ),
    "rms": (
        lambda x, w, b: x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * w + b,
        "float32",
        ["rms_norm", "add"],
    ),
    "wide weight": (
        lambda x, w, b: narrow_rms_norm(x.astype("float32"), w.astype("float32"), b).astype(x.dtype),
        "float16",
        ["copy", "rms_norm"],
    ),
    "narrow": (narrow_rms_norm, "float16", ["rms_norm"]),
    "scaled rows": (lambda x, w, b: layer_norm(x, w[:, None], b), "float32", ["layer_norm", "mul", "add"]),
    "columns": (lambda x, *_: x / np.sqrt(np.mean(x**2, -1) + 1e-6), "float32", None),
    "unbiased": (
        lambda x, *_: (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1, ddof=1)[:, None] + 1e-5),
        "float32",
        None,
    ),
}


def test_a_residual_and_its_norm_are_one_kernel():
    def function(x, residual, *vectors):
        return layer_norm(x + residual, *vectors)

    arrays = draw((32, 32), (32, 32), 32, 32)
    assert_plain(function, *arrays)
    assert len(dpa.explain(dpa.jit(function), *map(on_device, arrays)).launches) == 1


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_operation(recognized, name):
    function, dtype, expected = NORMS[name]
    arrays = [x.astype(dtype) for x in draw((32, 32), 32, 32)]
    found = names(recognized(function, *arrays))
    assert found == expected if expected else "Reduction" in found
    if name in ("layer", "rms") or FULL:
        assert_plain(function, *arrays, tolerance=2e-5 if dtype == "float32" else 8e-3)
