"""Every operation and kernel at sizes 0, 1 and around a vector's width, with guards around what it writes.

Operands lie amid NaN. The oracles are PyTorch's functions and its autograd, in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from tests.ops.fences import Fences
from tests.ops.nests import reduce
from tests.ops.test_lstm_backward import unrolled_lstm
from tests.support import FULL, TOLERANCES, Guarded, kernels_for, normal, on_device, viewed

EDGES = (0, 1, 7, 8, 9, 15, 16, 17)
IMAGE = {"n": 2, "c": 20, "h": 12, "w": 20}
EPS = 0.1  # keeps the gradient of a norm over one or two values from cancelling


class Case(NamedTuple):
    op: Callable
    oracle: Callable  # of the arrays as tensors, and the options
    arrays: dict[str, str]  # a letter for each axis. They are differentiable.
    result: str
    sizes: dict[str, int]  # of each letter, where it is not at an edge
    options: Callable = lambda _sizes, _rng: {}
    never_empty: str = ""  # the letters whose size of zero is a ValueError
    usual: bool = True  # false for those that only `--full` runs


def given(**options):
    return lambda _sizes, _rng: options


def standardized(x, axes, centred=True):
    x = x - x.mean(axes, keepdim=True) if centred else x
    return x / (x.square().mean(axes, keepdim=True) + EPS).sqrt()


def by_channel(z, weight, bias):
    return z * weight[:, None, None] + bias[:, None, None]


def group_norm(x, weight, bias, groups, eps):
    return by_channel(standardized(x.reshape(len(x), groups, -1), 2).reshape(x.shape), weight, bias)


def group_stats(x, groups):
    stats = dpa.group_stats(x, groups)
    stats = stats.merge(stats)
    return stats.mean + stats.var


def max_pool_indices(x, **options):
    return dpa.max_pool(x, **options, return_indices=True)[1].astype("float32")


def pytorchs_indices(x, window, **options):
    y, indices = functional.max_pool2d(x, window, **options, return_indices=True)
    return indices + 0 * y


def max_unpool(x, indices, window, output_size):
    cells = torch.tensor(indices).flatten(2)
    y = x.new_zeros(*x.shape[:2], np.prod(output_size)).scatter(2, cells, x.flatten(2))
    return y.reshape(*x.shape[:2], *output_size)


def tile_indices(sizes, rng):
    """One cell of each input's own tile of two by two."""
    n, c, h, w = (sizes[letter] for letter in "nchw")
    rows, columns = 2 * np.indices((h, w))[:, None, None] + rng.integers(0, 2, (2, n, c, h, w))
    return {"indices": rows * 2 * w + columns, "window": 2, "output_size": (2 * max(h, 1), 2 * max(w, 1))}


def lstm(x, weight_ih, weight_hh, bias, lengths):
    zeros = x.new_zeros(len(weight_hh), len(x), weight_hh.shape[2])
    leaves = {"x": x, "weight_ih": weight_ih, "weight_hh": weight_hh, "bias": bias, "h": zeros, "c": zeros}
    return unrolled_lstm(leaves, lengths, (False, True))[0]


def lstm_project(x, weight, bias, lengths):
    running = torch.tensor(np.arange(x.shape[1]) < lengths[:, None])
    return (torch.einsum("bti,dgi->btdg", x, weight) + bias) * running[..., None, None]


def lengths(sizes, rng):
    return {"lengths": rng.integers(0, sizes["t"] + 1, sizes["b"])}


def image_case(op, oracle, options, never_empty="hw", usual=True, **arrays):
    return Case(op, oracle, {"x": "nchw", **arrays}, "nchw", IMAGE, options, never_empty, usual)


def row_case(op, oracle, options, usual=True, **arrays):
    return Case(op, oracle, {"x": "abc", **arrays}, "abc", {"a": 2, "b": 12, "c": 20}, options, "", usual)


def convolution(op, oracle, weight, usual=True, **options):
    sizes = {"n": 2, "c": 20, "o": 24, "h": 6, "w": 10}
    arrays = {"x": "nchw", "weight": weight, "bias": "o"}
    return Case(op, oracle, arrays, "nohw", sizes, given(**options), "hw", usual)


def resizing(mode, theirs, usual, **options):
    def oracle(x, mode, size=None, scale=None):
        return functional.interpolate(x, size, scale, theirs)

    return image_case(dpa.resize, oracle, given(mode=mode, **options), usual=usual)


def pooling(op, oracle, whole=False):
    def options(sizes, _rng):
        window = max(sizes["h"], 1), max(sizes["w"], 1)
        return {"window": window} if whole else {"window": 3, "stride": 2, "padding": 1}

    return image_case(op, lambda x, window, **rest: oracle(x, window, **rest), options)


def reduction(kind, axes, usual):
    def oracle(x, kind, axes):
        rest = {"correction": 0} if kind == "var" else {}
        return getattr(torch, "amax" if kind == "max" else kind)(x, axes, keepdim=True, **rest)

    result = "".join("1" if axis in axes else letter for axis, letter in enumerate("abc"))
    return row_case(reduce, oracle, given(kind=kind, axes=axes), usual)._replace(result=result)


SEQUENCES = {"b": 3, "t": 3, "i": 5, "u": 6}  # g is the four gates of the u hidden units
CASES = {
    "attention": Case(
        dpa.attention,
        lambda q, k, v: (q @ k.mT / max(q.shape[3], 1) ** 0.5).softmax(3) @ v,
        {"q": "nhid", "k": "nhjd", "v": "nhje"},
        "nhie",
        {"n": 2, "h": 2, "i": 20, "j": 12, "d": 8, "e": 8},
    ),
    "activate": row_case(
        dpa.activate,
        lambda x, residual, activation: (x + residual).relu(),
        given(activation="relu"),
        residual="abc",
    ),
    "reorder": image_case(
        dpa.reorder, lambda x, **_: x.permute(0, 2, 3, 1), given(source="nchw", target="nhwc"), ""
    )._replace(result="nhwc"),
    "softmax": row_case(dpa.softmax, lambda x, axis: x.softmax(axis), given(axis=2)),
    "softmax across": row_case(dpa.softmax, lambda x, axis: x.softmax(axis), given(axis=1), False),
    "log_softmax": row_case(dpa.log_softmax, lambda x, axis: x.log_softmax(axis), given(axis=2)),
    "layer_norm": row_case(
        dpa.layer_norm,
        lambda x, weight, bias, eps: standardized(x, 2) * weight + bias,
        given(eps=EPS),
        weight="c",
        bias="c",
    ),
    "layer_norm across": row_case(
        dpa.layer_norm,
        lambda x, weight, axis, eps: standardized(x, 1) * weight[:, None],
        given(axis=1, eps=EPS),
        False,
        weight="b",
    ),
    "rms_norm": row_case(
        dpa.rms_norm, lambda x, weight, eps: standardized(x, 2, False) * weight, given(eps=EPS), weight="c"
    ),
    "sum": reduction("sum", (2,), True),
    "sum across": reduction("sum", (0, 1), False),
    "mean": reduction("mean", (0, 2), False),
    "var": reduction("var", (2,), False),
    "max": reduction("max", (0, 1, 2), False),
    "group_norm": image_case(
        dpa.group_norm,
        group_norm,
        lambda sizes, _: {"groups": 1 + (sizes["c"] in (8, 16, 20)), "eps": EPS},
        "c",
        weight="c",
        bias="c",
    ),
    "group_stats": image_case(
        group_stats,
        lambda x, groups: (x.mean((1, 2, 3)) + x.var((1, 2, 3), correction=0))[:, None],
        given(groups=1),
        "c",
    )._replace(result="n1"),
    "batch_norm": image_case(
        dpa.batch_norm,
        lambda x, weight, bias, eps: by_channel(standardized(x, (0, 2, 3)), weight, bias),
        given(eps=EPS),
        "c",
        weight="c",
        bias="c",
    ),
    "max_pool": pooling(dpa.max_pool, functional.max_pool2d),
    "max_pool's indices": pooling(max_pool_indices, pytorchs_indices),
    "global max_pool": pooling(dpa.max_pool, functional.max_pool2d, whole=True)._replace(usual=False),
    "avg_pool": pooling(dpa.avg_pool, functional.avg_pool2d),
    "global avg_pool": pooling(dpa.avg_pool, functional.avg_pool2d, whole=True),
    "max_unpool": image_case(dpa.max_unpool, max_unpool, tile_indices),
    "avg_unpool": image_case(
        dpa.avg_unpool, lambda x, window: functional.interpolate(x, scale_factor=2) / 4, given(window=2)
    ),
    "nearest": resizing("nearest", "nearest", True, scale=2),
    "linear": resizing("linear", "bilinear", False, scale=2),
    "cubic": resizing("cubic", "bicubic", False, size=(9, 17)),
    "conv": convolution(dpa.conv, functional.conv2d, "oc33", padding=1),
    "pointwise conv": convolution(dpa.conv, functional.conv2d, "oc11", False),
    "strided conv": convolution(dpa.conv, functional.conv2d, "oc33", False, stride=2, padding=1),
    "depthwise conv": image_case(
        dpa.conv,
        functional.conv2d,
        lambda sizes, _: {"groups": max(sizes["c"], 1), "padding": 1},
        "chw",
        weight="c133",
        bias="c",
    ),
    "conv_transpose": convolution(
        dpa.conv_transpose, functional.conv_transpose2d, "co44", stride=2, padding=1
    ),
    "linear layer": Case(
        dpa.linear,
        functional.linear,
        {"x": "ri", "weight": "oi", "bias": "o"},
        "ro",
        {"r": 12, "i": 20, "o": 24},
    ),
    "matmul": Case(
        dpa.matmul, lambda a, b: a @ b, {"a": "nri", "b": "nio"}, "nro", {"n": 2, "r": 20, "i": 20, "o": 24}
    ),
    "lstm": Case(
        dpa.lstm,
        lstm,
        {"x": "bti", "weight_ih": "2gi", "weight_hh": "2gu", "bias": "2g"},
        "bt2u",
        SEQUENCES,
        lengths,
    ),
    "lstm_project": Case(
        dpa.lstm_project,
        lstm_project,
        {"x": "bti", "weight": "2gi", "bias": "2g"},
        "bt2g",
        SEQUENCES,
        lengths,
    ),
}


def shape_of(letters, sizes):
    return tuple(int(a) if a.isdigit() else 4 * sizes["u"] if a == "g" else sizes[a] for a in letters)


def all_sizes(case, rng):
    """Each axis in turn at each edge, and all axes at one. `--full` adds random edges on all at once."""
    is_product = case.op in (dpa.conv, dpa.conv_transpose, dpa.lstm)  # their tiles follow the channels
    yield dict.fromkeys(case.sizes, 1)
    for letter in case.sizes:
        edges = (0, 17) if is_product and letter in "cou" and not FULL else EDGES
        yield from (case.sizes | {letter: size} for size in edges)
        if FULL or not is_product:
            yield dict.fromkeys(case.sizes, 1) | {letter: 9}
    for _ in range(24 * FULL):
        yield {letter: int(rng.choice([1, 1, 2, *EDGES[2:]])) for letter in case.sizes}


def expectation(case, sizes, arrays, options, rng):
    """The result, a gradient for it, and those of the arrays. An empty axis counts as one cell of zeros."""

    def filled(a):
        return a if a.size else np.zeros([max(n, 1) for n in a.shape], a.dtype)

    cells = {letter: max(size, 1) for letter, size in sizes.items()}
    leaves = {
        name: torch.tensor(a if a.size else np.zeros(shape_of(case.arrays[name], cells)), dtype=torch.float64)
        for name, a in arrays.items()
    }
    constants = {
        name: filled(value) if isinstance(value, np.ndarray) else value for name, value in options.items()
    }
    y = case.oracle(*(leaf.requires_grad_() for leaf in leaves.values()), **constants)
    shape = [n if wanted else 0 for n, wanted in zip(y.shape, shape_of(case.result, sizes), strict=True)]
    grad = normal(rng, shape, next(iter(arrays.values())).dtype)
    y.backward(torch.tensor(grad, dtype=torch.float64) if grad.size else torch.zeros_like(y))
    gradients = {name: leaves[name].grad.numpy() if a.size else a for name, a in arrays.items()}
    return y.detach().numpy() if grad.size else grad, grad, gradients


def compare(found, expected, context):
    found = dpa.asnumpy(found)
    assert found.shape == expected.shape, context
    limit = 5 * TOLERANCES[found.dtype.name] * np.abs(expected).max(initial=1)
    assert np.abs(found - expected).max(initial=0) <= limit, context


def check(case, sizes, rng, view, dtype, fences):
    arrays = {name: normal(rng, shape_of(letters, sizes), dtype) for name, letters in case.arrays.items()}
    arrays |= {name: a / max(a.shape[-1], 1) for name, a in arrays.items() if name.startswith("weight_")}
    options = case.options(sizes, rng)
    operands = {name: viewed(a, view) for name, a in arrays.items()}
    operands |= {name: on_device(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}
    if any(sizes[letter] == 0 for letter in case.never_empty):
        with pytest.raises(ValueError, match="must"):
            case.op(**operands)
        return
    expected, grad, gradients = expectation(case, sizes, arrays, options, rng)
    for kernel in kernels_for(case.op, **operands):
        with dpa.use_kernel(kernel):
            y = fences.run(case.op, **operands)
        compare(y[0] if isinstance(y, tuple) else y, expected, f"{kernel} at {sizes}")
    if backward := getattr(dpa, f"{case.op.__name__}_backward", None):
        grad = viewed(grad, view)
        for kernel in kernels_for(backward, grad, **operands):
            with dpa.use_kernel(kernel):
                found = fences.run(backward, grad, **operands)
            for name, gradient in gradients.items():
                compare(getattr(found, name), gradient, f"the gradient of {name} from {kernel} at {sizes}")


FORMS = [("first", "float32")] + FULL * [("last", "float32"), ("padded", "float16"), ("reversed", "float64")]


@pytest.mark.parametrize(("view", "dtype"), FORMS)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.usual or FULL])
def test_every_kernel_at_the_edges(name, view, dtype, monkeypatch):
    case, rng, fences = CASES[name], np.random.default_rng(len(name)), Fences(monkeypatch)
    for sizes in all_sizes(case, rng):
        if case.op is not reduce or all(sizes.values()):  # a graph answers an empty one itself
            check(case, sizes, rng, view, dtype, fences)


@pytest.mark.parametrize("op", [dpa.softmax, dpa.layer_norm, lambda x, out: dpa.avg_pool(x, 1, out=out)])
def test_one_element_into_a_view(op):
    x, out = on_device(np.ones((1, 1, 1), "float32")), Guarded(np.zeros((1, 1, 1), "float32"), "first")
    op(x, out=out.array)
    out.assert_guards_intact()
    assert dpa.asnumpy(out.array).item() == (op is not dpa.layer_norm)


def test_every_public_operation_has_a_case():
    covered = {case.op.__name__ for case in CASES.values() if case.usual}
    helpers = {
        "asarray",
        "asnumpy",
        "devices",
        "explain",
        "freeze",
        "grad",
        "jit",
        "use_kernel",
        "value_and_grad",
    }
    operations = {
        name.removesuffix("_backward") for name in dpa.__all__ if name.islower() and "threads" not in name
    }
    assert operations - helpers - {"__version__"} <= covered
