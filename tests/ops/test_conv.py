"""Convolution, and the gradients of both convolutions, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import dparrays as dpa
from tests.ops.test_conv_transpose import Case, random_case
from tests.support import (
    DRAWS,
    FULL,
    assert_close,
    check_into_guarded_out,
    normal,
    on_device,
    results_of,
    usual,
    viewed,
)

CASES = [
    Case((3, 3), (2, 1), (1, 2), 19, 70, 1, "float32", "first", "first"),
    Case((2, 3, 2), (2, 1, 3), (1, 2, 1), 5, 17, 2, "float16", "last", "last", "silu", True),
    Case((7,), (1,), (3,), 32, 1, 1, "float32", "padded", "last", "tanh"),
    Case((3, 3), (2, 3), (1, 1), 1, 1, 19, "float32", "first", "first"),
    Case((7, 7), (1, 1), (1, 1), 1, 1, 35, "float32", "last", "last"),
    Case((31,), (1,), (2,), 1, 1, 3, "float16", "first", "first"),
    Case((3, 5), (1, 2), (3, 1), 1, 1, 8, "float32", "reversed", "last", None, True),
    Case((4,), (1,), (5,), 1, 1, 16, "float32", "last", "last"),
]
CASES += [random_case(seed)._replace(activation=[None, "mish"][seed % 2]) for seed in range(40 * FULL)]


def draw(rng, case, transposed=False):
    rank = len(case.window)
    reach = (np.array(case.window) - 1) * case.dilation + 1
    inputs = rng.integers(1, [600, 30, 8][rank - 1], rank) + (4 if transposed else reach)
    channels = (case.inputs, case.outputs) if transposed else (case.outputs, case.inputs)
    scale = (case.inputs * np.prod(case.window)) ** -0.5
    return {
        "x": normal(rng, (rng.integers(1, 4), case.inputs * case.groups, *inputs), case.dtype),
        "weight": normal(rng, (channels[0] * case.groups, channels[1], *case.window), case.dtype, scale),
        "bias": normal(rng, case.outputs * case.groups, case.dtype),
    }


def pytorch(rng, case, arrays, padding, transposed=False):
    """The result and its leaves. A residual is added to `arrays` if the case has one."""
    leaves = {name: torch.tensor(a, dtype=torch.float64, requires_grad=True) for name, a in arrays.items()}
    options = {"stride": case.stride, "dilation": case.dilation, "groups": case.groups}
    rank = len(case.window)
    if transposed:
        y = getattr(torch, f"conv_transpose{rank}d")(*leaves.values(), **options)
        y = y[
            (
                ...,
                *(
                    slice(before, size - after)
                    for (before, after), size in zip(padding, y.shape[2:], strict=True)
                ),
            )
        ]
    else:
        x = torch.nn.functional.pad(leaves["x"], [cells for pair in padding[::-1] for cells in pair])
        y = getattr(torch, f"conv{rank}d")(x, leaves["weight"], leaves["bias"], **options)
    if case.residual:
        arrays["residual"] = normal(rng, y.shape, case.dtype)
        leaves["residual"] = torch.tensor(arrays["residual"], dtype=torch.float64, requires_grad=True)
    y = y + leaves.get("residual", 0)
    y = getattr(torch.nn.functional, case.activation)(y) if case.activation else y
    return y, leaves, options | {"padding": padding, "activation": case.activation}


def some_padding(case):
    return np.random.default_rng(0).integers(0, 3, (len(case.window), 2)).tolist()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_matches_pytorch(case):
    rng = np.random.default_rng(1)
    for _ in range(DRAWS):
        arrays = draw(rng, case)
        y, _, options = pytorch(rng, case, arrays, some_padding(case))
        options |= {name: viewed(a, case.view) for name, a in arrays.items()}
        check_into_guarded_out(
            dpa.conv, [options.pop("x")], options, y.detach().numpy(), case.dtype, case.out_view
        )


@pytest.mark.parametrize(
    ("case", "op"),
    [(case, dpa.conv_backward) for case in CASES]
    + [(case, dpa.conv_transpose_backward) for case in usual(CASES, but=[1, 5, 6])],
    ids=lambda given: getattr(given, "__name__", str(given)),
)
def test_every_backward_kernel_matches_autograd(case, op):
    rng, transposed = np.random.default_rng(2), op is dpa.conv_transpose_backward
    for _ in range(DRAWS):
        arrays = draw(rng, case, transposed)
        y, leaves, options = pytorch(rng, case, arrays, some_padding(case), transposed)
        grad = normal(rng, y.shape, case.dtype)
        y.backward(torch.tensor(grad).double())
        options |= {name: viewed(a, case.view) for name, a in arrays.items()}
        for gradients in results_of(op, viewed(grad, case.out_view), **options):
            for name, leaf in leaves.items():
                assert getattr(gradients, name).dtype == case.dtype
                assert_close(
                    getattr(gradients, name), leaf.grad, context=f"in {name} for {arrays['x'].shape}"
                )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "same"}, [21, 32, 43, 4]),
        ({"padding": "same_lower"}, [10, 21, 32, 43]),
        ({"padding": "same", "stride": 3}, [21, 4]),
        ({"padding": "valid", "dilation": 2}, [31, 42]),
        ({"padding": [(3, 0)], "stride": 2}, [0, 10, 32]),
    ],
    ids=str,
)
def test_padding_forms(options, expected):
    x, weight = on_device(np.array([[[1, 2, 3, 4]]], "float32")), np.array([[[1, 10]]], "float32")
    assert dpa.asnumpy(dpa.conv(x, weight, **options)).ravel().tolist() == expected


@pytest.mark.parametrize("outputs", [70, 3])
def test_wide_dilation_needs_no_wide_scratch(outputs):
    rng, options = np.random.default_rng(3), {"dilation": (10**5, 37), "padding": (10**5, 37)}
    x, weight = normal(rng, (2, 19, 9, 80)), normal(rng, (outputs, 19, 3, 3))
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight)]
    y = torch.conv2d(
        leaves[0], leaves[1][:, :, 1:2], dilation=(1, 37), padding=(0, 37)
    )  # the rest is padding
    y.backward(y.detach())
    found = dpa.conv(on_device(x), weight, **options)
    gradients = dpa.conv_backward(found, on_device(x), weight, **options)
    for array, expected in zip(
        (found, gradients.x, gradients.weight), (y.detach(), *(a.grad for a in leaves)), strict=True
    ):
        assert_close(array, expected)


@pytest.mark.parametrize("seed", range(4))
def test_the_adjoint_identities(seed):
    rng, case = np.random.default_rng(seed), CASES[0]
    x, weight, _ = map(on_device, draw(rng, case).values())
    options = {
        "stride": case.stride,
        "dilation": case.dilation,
        "padding": rng.integers(0, 3, (2, 2)).tolist(),
    }
    y = dpa.conv(x, weight, **options)
    probe = dpa.activate(y, "sign")  # like y, so that the products do not cancel
    back = dpa.conv_transpose(probe, weight, output_size=x.shape[2:], **options)
    pairs = (
        (y, probe),
        (x, back),
        (weight, dpa.conv_backward(probe, x, weight, wrt=("weight",), **options).weight),
    )
    first, *others = (np.vdot(dpa.asnumpy(a).astype(float), dpa.asnumpy(b)) for a, b in pairs)
    assert others == pytest.approx([first] * 2, rel=1e-5)


def test_wrt_and_an_empty_batch():
    x, weight, bias = (on_device(np.ones(shape, "float32")) for shape in ((0, 2, 5), (3, 2, 2), (3,)))
    grad = dpa.conv(x, weight, bias)
    gradients = dpa.conv_backward(grad, x, weight, bias, wrt=("weight", "bias", "residual"))
    assert gradients.x is gradients.residual is None
    assert not dpa.asnumpy(gradients.weight).any()
    assert dpa.asnumpy(gradients.bias).tolist() == [0, 0, 0]
