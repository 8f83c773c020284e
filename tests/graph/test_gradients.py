"""`grad` and `value_and_grad`, against PyTorch in float64, and against values worked out by hand."""

import collections
import dataclasses
import math
import pickle

import numpy as np
import pytest
import scipy.special
import torch
from torch.nn import functional

import dparrays as dpa
import dparrays.lang as dl
from dparrays.numpy.objects import leaves
from dparrays.scalars.primitives import PRIMITIVES, named_by
from tests.graph import gradient_programs
from tests.graph.agreement import moved
from tests.support import FULL, normal

NAN = np.nan


def assert_gradients(function, arguments, *expected):
    arguments = [np.array(x, float) if type(x) is list else x for x in arguments]
    found = dpa.grad(function, tuple(range(len(expected))))(*moved(arguments))
    for gradient, values in zip(found, expected, strict=True):
        np.testing.assert_allclose(dpa.asnumpy(gradient), np.array(values, float), 1e-12, 1e-12, strict=True)


def assert_like_pytorch(ours, theirs, shapes, order=1):
    """The results are weighed at random. With an `order` of 2, so are the gradients."""
    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, "float64") for shape in shapes]
    tensors, argnums = [torch.tensor(x, requires_grad=True) for x in arrays], tuple(range(len(arrays)))

    def weighed(function, results):
        weights = [normal(rng, tuple(y.shape), "float64") for y in results]
        total = sum((y * torch.tensor(w)).sum() for y, w in zip(results, weights, strict=True))
        return (
            dpa.grad(
                lambda *a: sum((y * w).sum() for y, w in zip(leaves(function(*a)), weights, strict=True)),
                argnums,
            ),
            torch.autograd.grad(total, tensors, create_graph=True, materialize_grads=True),
        )

    expected = [*leaves(theirs(*tensors))]
    for _ in range(order):
        ours, expected = weighed(ours, expected)
    for found, wanted in zip(ours(*moved(arrays)), expected, strict=True):
        np.testing.assert_allclose(
            dpa.asnumpy(found), wanted.detach(), 1e-7, 1e-9, equal_nan=False, strict=True
        )


def cases(*listed, quick):
    """So many of the first are not left to the full run."""
    return listed if FULL else listed[:quick]


@pytest.mark.parametrize("seed", range(150 if FULL else 1))
def test_random_programs(seed):
    gradient_programs.check(seed, 5)


@pytest.mark.parametrize("seed", range(50 if FULL else 1))
def test_random_programs_differentiate_twice(seed):
    gradient_programs.check(seed, 2, order=2)


def test_negative_and_repeated_indices():
    def weighed(table, index, weights):
        return (table[index] * weights).sum()

    assert_gradients(weighed, ([10, 20, 30], np.array([-1, 2, 0]), [1, 10, 100]), [100, 0, 11])
    with pytest.raises(IndexError):
        dpa.grad(weighed)(np.zeros(3), np.array([-1, 3, 0]), np.ones(3))


def test_only_the_last_write_to_a_place_counts():
    def written(values, base, index):
        y = base.copy()
        y[index] = values
        return (y * [1, 10, 100]).sum()

    assert_gradients(written, ([1, 2, 3], [0, 0, 0], np.array([2, 0, -1])), [0, 1, 100], [0, 10, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frequent_rows_gradient_is_not_summed_in_16_bits(dtype):
    found = dpa.grad(lambda table, rows: table[rows].sum())(
        torch.ones(3, 2, dtype=dtype), torch.zeros(3072, dtype=int)
    )
    assert (found.dtype, found.tolist()) == (dtype, [[3072, 3072], [0, 0], [0, 0]])


def test_a_gathers_gradient_repeats_bit_for_bit():
    rng = np.random.default_rng(0)
    table, rows, weights = normal(rng, (50, 8)), rng.integers(0, 50, 40_000), normal(rng, (40_000, 8))
    gradient, expected = dpa.grad(lambda t, rows, w: (t[rows] * w).sum()), np.zeros(table.shape)
    np.add.at(expected, rows, weights)
    first, *others = (dpa.asnumpy(gradient(*moved((table, rows, weights)))) for _ in range(4))
    np.testing.assert_allclose(first, expected, 0, 1e-3)
    assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    cases(
        (np.max, [5, 5, 1], [0.5, 0.5, 0]),
        (lambda x: np.maximum(x, x), [3], [1]),
        (lambda x: np.maximum(x, 0), [0, 1, -1], [0.5, 1, 0]),
        (lambda x: dpa.activate(x, "relu"), [0, 1, -1], [0, 1, 0]),
        (lambda x: np.clip(x, 0, 1), [0, 1, 2], [1, 1, 0]),
        (lambda x: np.linalg.norm(x) + x.std(), [0, 0], [0, 0]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (lambda x: np.exp(x[0] + 1j * x[1]).imag + np.sqrt(4 + 1j * x[1]).imag, [1, 0], [0, np.e + 0.25]),
        (lambda x: np.sqrt(x[0] + 2j).real, [0], [0.25]),
        (lambda x: abs(x) + abs(x * 1j) + x**1.5, [0], [0]),
        (lambda x: np.sqrt(np.maximum(x, 0)), [-1, 4], [0, 0.25]),
        (np.cumprod, [2, 0, 3], [1, 8, 0]),
        (np.prod, [0, 0, 3], [0, 0, 0]),
        (lambda x: np.linspace(x[0], x[1], 3), [1, 1], [1.5, 1.5]),
        quick=8,
    ),
)
def test_ties_and_kinks(function, x, expected):
    assert_gradients(lambda x: np.sum(function(x)), [x], expected)


def test_a_broadcast_operand():
    weighed = lambda a, b: (a * b * [[1, 2], [3, 4]]).sum()  # noqa: E731
    assert_gradients(weighed, ([[1], [2]], [10, 30]), [[70], [150]], [7, 10])


@pytest.mark.parametrize(
    ("function", "by_x", "by_w"),
    cases(
        (lambda x, w: np.log(w * x[x > 0]).sum(), [1, 0, 0, 0.25], 1),
        (lambda x, w: np.divide(w, x, out=np.zeros(4), where=x > 0).sum(), [-2, 0, 0, -0.125], 1.25),
        (lambda x, w: np.nanvar(x) * w, [-8 / 9, -20 / 9, 0, 28 / 9], 26 / 9),
        (lambda x, w: (x[:, None][x > 0] @ (w * np.ones((1, 5)))).sum(), [10, 0, 0, 10], 25),
        (lambda x, w: (w / x[x > 0]).var(), [-1.5, 0, 0, 0.09375], 0.5625),
        quick=3,
    ),
)
def test_what_a_mask_leaves_out_spoils_no_gradient(function, by_x, by_w):
    assert_gradients(function, ([1, 0, NAN, 4], np.array(2.0)), by_x, by_w)


def _with_slopes():
    for name, ours in named_by("numpy").items():
        ufunc, row = getattr(np, name, None) or getattr(scipy.special, name, None), PRIMITIVES[ours]
        if isinstance(ufunc, np.ufunc) and len(row.slopes) >= ufunc.nin and not row.compares:
            yield ufunc


@pytest.mark.parametrize("ufunc", [*_with_slopes()] if FULL else [np.arctan2, np.logaddexp])
def test_every_ufunc_differentiates_twice(ufunc):
    x, step = np.array([0.3, 0.8]) + (ufunc is np.arccosh), 1e-4

    def function(x):
        return ufunc(*x[: ufunc.nin]) * x[1]

    def differences(f):
        return lambda x: np.array([f(x + h) - f(x - h) for h in step * np.eye(2)]) / (2 * step)

    found = dpa.grad(lambda x: dpa.grad(function)(x) @ [1, 2])(x)
    np.testing.assert_allclose(found, differences(differences(function))(x) @ [1, 2], 1e-5, 1e-6)


def _lstm(x, w_ih, w_hh, bias, h, c):
    y, *last = torch.lstm(x, (h[None], c[None]), (w_ih, w_hh, bias, 0 * bias), True, 1, 0, False, False, True)
    return y, last[0][0], last[1][0]


def _two_groups(x, stats):
    mean, var = (
        f(stats.reshape(2, 2, -1), 2)[..., None] for f in (torch.mean, lambda v, a: v.var(a, correction=0))
    )
    return ((x.reshape(2, 2, -1) - mean) / (var + 1e-5).sqrt()).reshape(x.shape)


IMAGE, ROWS = (2, 4, 6, 6), (2, 3, 8)
OPERATIONS = {
    "conv": (
        lambda x, w, b, r: dpa.max_pool(dpa.conv(x, w, b, padding=1, residual=r, activation="relu"), 2),
        lambda x, w, b, r: functional.max_pool2d((functional.conv2d(x, w, b, padding=1) + r).relu(), 2),
        [IMAGE, (4, 4, 3, 3), (4,), IMAGE],
    ),
    "norm and pool": (
        lambda x, w, b: dpa.max_pool(dpa.batch_norm(x, w, b, activation="silu"), 2),
        lambda x, w, b: functional.max_pool2d(
            functional.silu(functional.batch_norm(x, None, None, w, b, True)), 2
        ),
        [IMAGE, (4,), (4,)],
    ),
    "attention": (
        lambda q, k, v, mask: dpa.attention(q, k, v, mask=mask),
        lambda q, k, v, mask: functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        [(2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8), (5, 6)],
    ),
    "layer_norm": (
        lambda x, w, b: dpa.layer_norm(x, w, b, activation=lambda v: v * v if v > 0 else 0.5 * v),
        lambda x, w, b: torch.where((v := functional.layer_norm(x, [8], w, b)) > 0, v * v, 0.5 * v),
        [ROWS, (8,), (8,)],
    ),
    "rms_norm": (dpa.rms_norm, lambda x, w: functional.rms_norm(x, [8], w, 1e-6), [ROWS, (8,)]),
    "conv_transpose": (dpa.conv_transpose, functional.conv_transpose2d, [IMAGE, (4, 3, 2, 2), (3,)]),
    "group_norm": (
        lambda x, w: dpa.group_norm(x, 2, w),
        lambda x, w: functional.group_norm(x, 2, w),
        [IMAGE, (4,)],
    ),
    "group_stats": (
        lambda x, s: dpa.group_norm(x, 2, stats=dpa.group_stats(s, 2)),
        _two_groups,
        [IMAGE, IMAGE],
    ),
    "batch statistics": (
        lambda x: dpa.batch_norm(x, return_stats=True, layout="nhwc")[1].var,
        lambda x: x.var((0, 1, 2), correction=0),
        [IMAGE],
    ),
    "avg_pool": (lambda x: dpa.avg_pool(x, 2), lambda x: functional.avg_pool2d(x, 2), [IMAGE]),
    "avg_unpool": (lambda x: dpa.avg_unpool(x, 2), lambda x: functional.interpolate(x, 12) / 4, [IMAGE]),
    "max_unpool": (
        lambda x: dpa.max_unpool(*dpa.max_pool(x, 2, return_indices=True), 2),
        lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2),
        [IMAGE],
    ),
    "resize": (
        lambda x: dpa.resize(x, (9, 4), mode="linear"),
        lambda x: functional.interpolate(x, (9, 4), mode="bilinear"),
        [IMAGE],
    ),
    "reorder": (lambda x: dpa.reorder(x, "nchw", "nhwc"), lambda x: x.permute(0, 2, 3, 1), [IMAGE]),
    "lstm": (
        lambda x, w_ih, w_hh, b, h, c: dpa.lstm(x, w_ih, w_hh, b, state=(h, c)),
        _lstm,
        [ROWS, (12, 8), (12, 3), (12,), (2, 3), (2, 3)],
    ),
    "lstm_project": (
        lambda x, w, b: dpa.lstm_project(x, w, b, lengths=[3, 1]),
        lambda x, w, b: (
            (torch.einsum("bti,dgi->btdg", x, w) + b) * torch.tensor([[1, 1, 1], [1, 0, 0]])[..., None, None]
        ),
        [ROWS, (2, 4, 8), (2, 4)],
    ),
}


@pytest.mark.parametrize("name", cases(*OPERATIONS, quick=3))
def test_operations(name):
    assert_like_pytorch(*OPERATIONS[name])


def _in_both(function, *shapes):
    return lambda *x: function(np, *x), lambda *x: function(torch, *x), shapes


def _parts(z):
    return z.real, z.imag


TWICE = {
    "layers": (
        lambda x, w, b: dpa.log_softmax(dpa.linear(x, w, b, activation="gelu")) * dpa.softmax(x, 1),
        lambda x, w, b: functional.gelu(functional.linear(x, w, b)).log_softmax(-1) * x.softmax(1),
        [ROWS, (8, 8), (8,)],
    ),
    "solve": _in_both(
        lambda xp, a, b: xp.linalg.solve(a, b) * math.prod(xp.linalg.slogdet(a))[:, None], (2, 3, 3), (3,)
    ),
    "rfft": _in_both(lambda xp, x: xp.fft.irfft(xp.fft.rfft(x, 10) ** 2, 7), ROWS),
    "sort": (lambda x: np.sort(x, 1) ** 2, lambda x: x.sort(1)[0] ** 2, [ROWS]),
    "matmul": (dpa.matmul, torch.matmul, [(2, 1, 9, 10), (3, 10, 11)]),
    "vectors": (lambda a, v: dpa.matmul(dpa.matmul(a, v), v), lambda a, v: a @ v @ v, [(2, 9, 9), (9,)]),
    "inverse": _in_both(
        lambda xp, a, b: _parts(xp.linalg.inv(a + 1j * b) * xp.linalg.det(a + 1j * b)), (3, 3), (3, 3)
    ),
    "cholesky": _in_both(lambda xp, a: xp.linalg.cholesky(a @ a.T), (3, 5)),
    "fft2": _in_both(
        lambda xp, x: _parts(xp.fft.ifft(xp.fft.fft2(x, (4, 6), norm="ortho") ** 2, None, 0)), ROWS
    ),
    "rfftn": _in_both(lambda xp, x: xp.fft.irfft2(xp.fft.rfftn(x) ** 2, norm="forward"), ROWS),
    "rows": _in_both(lambda _, x: x[[1, 0, 1], [2, 2, 2]] ** 2, (5, 6, 7)),
}


@pytest.mark.parametrize("name", cases(*TWICE, quick=2))
@pytest.mark.parametrize("order", [1, 2] if FULL else [2])
def test_products_and_library_calls(name, order):
    assert_like_pytorch(*TWICE[name], order)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Layer:
    weight: object
    scale: float
    name: str = "layer"


def test_gradients_have_their_arguments_containers():
    def loss(unused, tree, factor):
        layer, pair = tree["layer"], tree["rest"][0]
        return (layer.weight * layer.scale * pair.first).sum() * factor, {"name": layer.name}

    x = np.float32([1, 2])
    arguments = x.T, {"layer": Layer(x, 3.0), "rest": [Pair(x, None)]}, 2.0
    (value, aux), (zeros, tree, by_factor) = dpa.value_and_grad(loss, (0, 1, -1), has_aux=True)(*arguments)
    assert (value, value.dtype, aux, zeros.tolist(), by_factor) == (
        30,
        np.float32,
        {"name": "layer"},
        [0, 0],
        15,
    )
    (pair,), layer = tree["rest"], tree["layer"]
    assert (type(pair), pair.first.tolist(), pair.second, pair.first.dtype) == (
        Pair,
        [6, 12],
        None,
        np.float32,
    )
    assert (type(layer), layer.weight.tolist(), layer.scale, layer.name) == (Layer, [6, 12], 10, None)


def test_captured_arrays_are_constants_and_are_read_on_each_call(traces):
    x = np.array([1.0, 2.0])
    gradient = dpa.grad(dpa.jit(lambda y: (x * y).sum()))
    assert gradient(x).tolist() == [1, 2]
    x *= 3
    assert gradient(x).tolist() == [3, 6]
    assert len(traces) == 1
    assert dpa.grad(lambda a: a * dpa.grad(lambda b: a + b)(a))(3.0) == 1
    assert pickle.loads(pickle.dumps(dpa.grad(np.sum)))(x).tolist() == [1, 1]


def test_taking_the_same_gradient_in_a_loop_traces_once(traces):
    for factor in np.arange(6.0).reshape(3, 2):
        assert dpa.grad(lambda y, x=factor: (x * y).sum())(np.ones(2)).tolist() == factor.tolist()
    assert len(traces) == 1


def test_a_complex_arguments_gradient_is_jaxs():
    assert dpa.grad(lambda z: (z * z.conj()).real.sum())(np.array([3 + 4j])).tolist() == [6 - 8j]


def test_writes_reach_the_callers_arrays():
    def loss(x, seen):
        x *= x
        seen += x
        return x.sum()

    x, seen = moved((np.array([1.0, 3.0]), np.ones(2)))
    assert [dpa.asnumpy(y).tolist() for y in (dpa.grad(loss)(x, seen), x, seen)] == [[2, 6], [1, 9], [2, 10]]
    with pytest.raises(TypeError, match="also reaches that in another way"):
        dpa.grad(loss)(x, x)


def test_a_whole_step_is_one_program():
    class Model:
        def __init__(self):
            self.weights, self.rate = moved([np.array([0.5, -1.0])]), 0.25

    def loss(model, x):
        return ((model.weights[0] * x) ** 2).sum()

    @dpa.jit
    def step(model, x):
        value, gradients = dpa.value_and_grad(loss)(model, x)
        model.weights[0] -= model.rate * gradients.weights[0]
        return value

    model, x = Model(), np.ones(2)
    assert [float(step(model, x)), float(step(model, x)), *dpa.asnumpy(model.weights[0])] == [
        1.25,
        0.3125,
        0.125,
        -0.25,
    ]
    assert len(dpa.explain(step, model, x).launches) <= 2


@dl.kernel
def double(item, x):
    x[item.get_id(0)] *= 2


def _doubled(x):
    dl.call_kernel(double, dl.Range(2), y := x.copy())
    return y


@pytest.mark.parametrize(
    ("function", "name", "line"),
    [
        (lambda x: np.median(x) + x, "numpy.median", "np.median"),
        (_doubled, "kernel of your own", "call_kernel"),
    ],
)
def test_what_has_no_rule_is_refused_only_if_a_gradient_flows_through_it(function, name, line):
    x = np.array([1.0, 3.0])
    with pytest.raises(TypeError, match=rf"{name} has no gradient.*\n.*test_gradients.py.*{line}"):
        dpa.grad(lambda x: function(x).sum())(x)
    found, aux = dpa.grad(
        lambda x: (x @ (function(np.floor(x)) + np.floor(function(x))), function(x)), has_aux=True
    )(x)
    assert found.tolist() == (2 * aux).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dpa.grad(np.exp)(x), r"one real float.*float64\[2\]"),
        (lambda x: dpa.grad(np.argmax)(x), "one real float.*int64"),
        (lambda x: dpa.grad(lambda v: (v.sum(), v))(x), "tuple.*has_aux"),
        (lambda x: dpa.grad(np.sum, has_aux=True)(x), "must return a pair"),
        (lambda x: dpa.grad(np.sum)(x.astype(int)), "only floats.*int64"),
        (lambda x: dpa.grad(np.sum)(3), "only floats.*int"),
        (lambda x: dpa.grad(np.sum, 1)(x), "1 positional"),
        (lambda x: dpa.grad(np.sum, "x"), "argnums must be"),
        (lambda x: dpa.grad(x), "must be callable"),
        (lambda x: dpa.grad(lambda p: p.pop().sum())([x]), "assigns to a member"),
        (lambda x: dpa.grad(lambda v: float(v))(2.0), "needs the data"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(TypeError, match=message):
        call(np.ones(2))
