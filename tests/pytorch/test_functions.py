"""`dparrays.torch`'s functions: their values, and PyTorch's own checks of custom ops."""

import pytest
import torch

import dparrays as dpa
from dparrays import torch as dpt
from tests.pytorch.support import TORCH_DEVICE, Recorder, flat, leaves, with_gradients
from tests.support import usual


def stats(x):
    return dpa.GroupStats(x.new_full((len(x), 2), 0.5), x.new_full((len(x), 2), 2.0))


# Each takes the module to call, and tensors of these shapes.
CALLS = {
    "conv_transpose": (
        lambda m, x, w, b, r: m.conv_transpose(
            x,
            w,
            b,
            stride=2,
            padding=[(1, 0)],
            output_size=r.shape[1],
            residual=r,
            activation=("elu", 0.5),
            layout="nwc",
        ),
        [(2, 3, 4), (4, 3, 3), (3,), (2, 7, 3)],
    ),
    "conv": (lambda m, x, w: m.conv(x, w, padding="same", groups=2), [(2, 4, 5), (6, 2, 2)]),
    "group_norm": (
        lambda m, x, w, b, r: m.group_norm(x.mT, 2, w, b, lengths=[3, 2], residual=r.mT, activation="silu"),
        [(2, 3, 4), (4,), (4,), (2, 3, 4)],
    ),
    "group_norm with stats": (
        lambda m, x: m.group_norm(x, 2, stats=stats(x), return_stats=True)[0],
        [(3, 4)],
    ),
    "avg_pool": (
        lambda m, x: m.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
        [(2, 2, 6)],
    ),
    "avg_unpool, overhanging": (
        lambda m, x: m.avg_unpool(
            x,
            3,
            stride=1,
            padding=[(1, 0)],
            output_size=x.shape[2] - 1,
            count_include_pad=False,
            activation="tanh",
        ),
        [(2, 2, 6)],
    ),
    "avg_unpool, with a gap": (lambda m, x: m.avg_unpool(x, 2, output_size=11, divide=False), [(2, 2, 3)]),
    "conv with a border": (
        lambda m, x, w: m.conv(x, w, padding="full", padding_mode="reflect", layout="wc"),
        [(5, 2), (2,)],
    ),
    "linear": (lambda m, x, w, b: m.linear(x.mT, w, b, activation="tanh"), [(2, 4, 3), (5, 4), (5,)]),
    "matmul": (lambda m, a, b: m.matmul(a.mT, b), [(2, 1, 4, 3), (3, 4, 2)]),
    "resize by a scale": (lambda m, x: m.resize(x, scale=1.5, mode="linear"), [(2, 2, 5)]),
    "resize to a size": (lambda m, x: m.resize(x, x.shape[0] + 2, mode="linear", layout="wc"), [(5, 2)]),
    "max_unpool": (lambda m, x: m.max_unpool(x, [[[1, 1, 4]]], 2), [(1, 1, 3)]),
    "max_pool": (lambda m, x: m.max_pool(x, 2, stride=1, dilation=2, padding=1), [(2, 2, 6)]),
    "max_pool with indices": (
        lambda m, x: m.max_pool(x, 2, ceil_mode=True, return_indices=True),
        [(2, 2, 5)],
    ),
    "batch_norm": (
        lambda m, x, w, b, r: m.batch_norm(x.mT, w, b, residual=r.mT, activation="silu"),
        [(2, 3, 4), (4,), (4,), (2, 3, 4)],
    ),
    "batch_norm with stats": (lambda m, x: m.batch_norm(x, stats=(x.new_ones(4), [1, 2, 3, 4])), [(3, 4)]),
    "layer_norm": (lambda m, x, w, b: m.layer_norm(x, w, b, axis=(1, 2)), [(2, 3, 4), (3, 4), (3, 4)]),
    "rms_norm": (lambda m, x, w, r: m.rms_norm(x, w, axis=0, residual=r), [(3, 4), (3,), (3, 4)]),
    "softmax": (lambda m, x: m.softmax(x), [(3, 4)]),
    "log_softmax": (lambda m, x: m.log_softmax(x.mT, 1), [(3, 4)]),
    "lstm": (
        lambda m, x, wi, wh, b, p, h, c: m.lstm(
            x, wi, wh, b, peephole=p, state=(h, c), lengths=[1, 3], time_major=True
        ),
        [(3, 2, 2), (2, 8, 2), (2, 8, 2), (2, 8), (2, 6), (2, 2, 2), (2, 2, 2)],
    ),
    "lstm, one direction": (lambda m, x, w: m.lstm(x, None, w, reverse=True)[1][1], [(2, 3, 8), (8, 2)]),
}
each_call = pytest.mark.parametrize(("call", "shapes"), CALLS.values(), ids=CALLS)


@each_call
def test_values_are_the_librarys_and_gradients_are_right(call, shapes):
    inputs = leaves(*shapes)
    with torch.no_grad():
        expected = call(dpa, *inputs)
    torch.testing.assert_close(call(dpt, *inputs), expected, rtol=0, atol=0)
    assert torch.autograd.gradcheck(lambda *given: tuple(flat(call(dpt, *given))), inputs)


@each_call
def test_opcheck(call, shapes):
    inputs = leaves(*shapes)
    with Recorder() as recorder:
        with_gradients(call(dpt, *inputs), inputs)
    assert len(recorder.calls) == 2
    for (op, args), differentiable in zip(recorder.calls, (True, False), strict=True):
        args = [
            a.detach().requires_grad_(differentiable and a.requires_grad) if torch.is_tensor(a) else a
            for a in args
        ]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@each_call
@pytest.mark.parametrize("dynamic", usual([False, True], but=[0]))
def test_it_compiles_as_one_graph(call, shapes, dynamic):
    inputs = leaves(*shapes)
    compiled = torch.compile(
        lambda *given: call(dpt, *given), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    torch.compiler.reset()
    torch.testing.assert_close(
        with_gradients(compiled(*inputs), inputs), with_gradients(call(dpt, *inputs), inputs)
    )


def test_only_wanted_gradients_are_made():
    x, weight = leaves((2, 4, 5), (6, 2, 2))
    with Recorder() as recorder:
        dpt.conv(x.detach(), weight, padding="same", groups=2).sum().backward()
    assert recorder.calls[1][1][0] == [False, True, False, False]


def test_a_second_derivative_is_refused():
    (x,) = leaves((3, 4))
    (gradient,) = torch.autograd.grad(dpt.group_norm(x, 2).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative of group_norm"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: dpa.group_norm(x, 2), ValueError, r"requires a gradient.*dparrays\.torch"),
        (lambda x: dpa.group_norm(x.detach(), 2, x[0, :, 0]), ValueError, r"dparrays\.torch"),
        (lambda x: dpt.group_norm(x, 3), ValueError, "groups must divide the 4 channels"),
        (lambda x: dpt.group_norm(x, 2, activation=abs), TypeError, "no known derivative"),
        (lambda x: dpt.group_norm(x, 2, layout=torch.channels_last), TypeError, "layout must be a string"),
        (lambda x: dpt.avg_unpool(x, 2, output_size=6.0), TypeError, "output_size must be an integer"),
        (
            lambda x: torch.func.jvp(lambda z: dpt.avg_pool(z, 2), (x,), (x,)),
            NotImplementedError,
            "forward-mode",
        ),
        (lambda x: dpt.group_norm([[1.0]], 1), TypeError, "x must be a tensor, not list"),
        (lambda x: dpt.conv(x, dpa.freeze(x.detach())), TypeError, "weight must be a tensor, not Frozen"),
        (lambda x: dpt.conv(x, None), TypeError, "weight must be an array, not None"),
        (lambda x: dpt.conv(x, x, stride=(1, 1)), ValueError, "stride must have one entry for each"),
        (lambda x: dpt.avg_pool(x[0], 2), ValueError, "x must have 3 to 5 axes"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call(*leaves((2, 4, 3)))


def test_a_tensor_comes_back_as_one():
    x = torch.arange(48.0, device=TORCH_DEVICE).reshape(2, 4, 6)[:, :, ::2]
    torch.testing.assert_close(dpa.group_norm(x, 2), torch.group_norm(x, 2))
