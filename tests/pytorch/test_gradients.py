"""Losses, embeddings and norms in a training step: nothing is left to PyTorch, and little is saved."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dparrays as dpa
import dparrays.torch as dpt
from dparrays.graph.builder import Graph
from dparrays.graph.steps import Call
from dparrays.torch.backend import compile_graph
from dparrays.torch.backend.calls import TorchProgram
from tests.pytorch.compiling import Lambda, compiled, randn, train_both
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("error:dparrays leaves")]
on_the_cpu = pytest.mark.skipif("cuda" in str(TORCH_DEVICE), reason="it would be an assertion on the card")


@pytest.fixture
def steps(monkeypatch):
    """Those of the programs that run. None may be PyTorch's."""
    found, run = [], TorchProgram.run
    monkeypatch.setattr(
        TorchProgram, "run", lambda self, *a: found.extend(self.lowered.steps) or run(self, *a)
    )
    yield found
    assert not [step.node.name for step in found if isinstance(step, Call)]


def with_gradients(function, *given):
    given = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
    y = function(*given)
    seed = torch.linspace(0.5, 1.5, y.numel(), device=y.device).view(y.shape).bfloat16().to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [x for x in given if x.requires_grad], seed)


def check(function, *given, tolerance=2e-5, dynamic=False):
    """Against eager PyTorch in float64."""
    fast = torch.compile(function, backend=compile_graph, dynamic=dynamic)
    expected = with_gradients(function, *(x.double() if x.is_floating_point() else x for x in given))
    for ours, exact in zip(with_gradients(fast, *given), expected, strict=True):
        largest = float(exact.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            ours.double(), exact.double(), rtol=0, atol=tolerance * largest, equal_nan=True
        )


def classes(count, *shape):
    return torch.randint(0, count, shape, device=TORCH_DEVICE)


def weights(x):
    return (torch.arange(x.shape[min(x.ndim - 1, 1)], device=x.device) + 1).to(x.dtype)


F = functional
OF_CLASSES = {
    "cross entropy": lambda x, t: F.cross_entropy(x, t, weights(x), ignore_index=2, label_smoothing=0.1),
    "nll": lambda x, t: F.nll_loss(x.log_softmax(1), t, weights(x), ignore_index=2),
    "each sample": lambda x, t: F.cross_entropy(x, t, ignore_index=2, reduction="none"),
    "a sum": lambda x, t: F.cross_entropy(x, t, reduction="sum", label_smoothing=1.0),
    "nll of each": lambda x, t: F.nll_loss(x, t, reduction="none"),
    "nll of one": lambda x, t: F.nll_loss(x.flatten()[:7], t.flatten()[0], reduction="none"),
    "nothing counts": lambda x, t: F.cross_entropy(x, t * 0 - 100),
    "probabilities": lambda x, t: F.cross_entropy(x, (x * 3).softmax(1)),
}
OF_VALUES = {
    "mse and l1": lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y, reduction="sum"),
    "binary": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), weights(x)) + y[0],
    "logits": lambda x, y: (
        F.binary_cross_entropy_with_logits(x, y.detach().sigmoid(), pos_weight=weights(x)) + y[0]
    ),
    "huber": lambda x, y: F.huber_loss(x, y, delta=0.5) + F.smooth_l1_loss(x, y, reduction="none"),
    "kl": lambda x, y: (
        F.kl_div(x.log_softmax(1), y.detach().softmax(1), reduction="batchmean") + F.logsigmoid(y)
    ),
}


@pytest.mark.parametrize("name", [*OF_CLASSES][: None if FULL else 2])
@pytest.mark.parametrize("shape", [(9, 37), (3, 37, 4, 5)][: 1 + FULL], ids=str)
def test_a_loss_over_classes(name, shape, steps):
    target = classes(7, shape[0], *shape[2:])
    target[0] = 2
    check(OF_CLASSES[name], randn(*shape) * 3, target, dynamic=len(shape) > 2)


@pytest.mark.parametrize("name", [*OF_VALUES][: None if FULL else 2])
def test_a_loss_between_values(name, steps):
    check(OF_VALUES[name], randn(9, 37), randn(9, 37))


def test_cross_entropy_reads_long_rows_of_halves_once_in_each_pass(steps):
    def loss(x, t):
        return F.cross_entropy(x.float().flatten(0, 1), t)

    x = (randn(2, 2, 50257) * 4 + 100).bfloat16()
    x[0, 0, :20000] = -torch.inf
    check(loss, x, classes(30000, 4) + 20000, tolerance=4e-3)
    whole = [
        [a.dtype for a in s.task.numbers[0] if a.strides.count(0) < 1 and 50257 in a.shape] for s in steps
    ]
    assert {dtype for each in whole for dtype in each} == {"bfloat16"}
    assert sum("exp_sum" in str(step.fused) for step in steps) == 1


@pytest.mark.parametrize(("kernel", "shape"), [(None, (4, 50257)), ("gpu", (5, 8195))])
def test_large_logits_keep_their_small_differences(kernel, shape, steps):
    """A GPU takes rows of an odd length one element at a time."""
    with dpa.use_kernel(kernel) if kernel else contextlib.nullcontext():
        check(F.cross_entropy, randn(*shape) + 1e5, classes(shape[1], shape[0]))


@on_the_cpu
def test_bad_targets_are_errors():
    with pytest.raises(IndexError, match="must lie within its axis"):
        compiled(F.cross_entropy)(randn(9, 37), classes(7, 9) - 7)
    with pytest.raises(RuntimeError, match="must lie between 0 and 1"):
        compiled(F.binary_cross_entropy)(randn(9, 37), randn(9, 37).sigmoid())


@pytest.mark.parametrize("by_count", [False, True][: 1 + FULL])
def test_an_embeddings_gradient_skips_its_padding(by_count, steps):
    check(lambda w, i: F.embedding(i, w, 3, scale_grad_by_freq=by_count), randn(50, 24), classes(9, 6, 40))


@pytest.mark.parametrize(
    "read",
    [F.embedding, lambda i, w: w[i], lambda i, w: w.gather(0, i[:, None].expand(-1, 24))][: 1 + 2 * FULL],
)
def test_a_frequent_row_is_not_summed_in_16_bits(read, steps):
    table = torch.ones(5, 24, dtype=torch.bfloat16, device=TORCH_DEVICE, requires_grad=True)
    y = compiled(lambda i, w: read(i, w))(classes(1, 3072), table)
    y.backward(torch.ones_like(y))
    assert table.grad[:, 0].tolist() == [3072, 0, 0, 0, 0]


def saved_by(function, *given):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = function(*given)
    return y, saved


def test_twins_keep_what_their_gradients_would_work_out_again():
    x = randn(2, 8, 6, 32).requires_grad_()
    y, saved = saved_by(dpt.softmax, x)
    assert [each.data_ptr() for each in saved] == [y.data_ptr()]
    scale = saved_by(dpt.layer_norm, x)[1][0] / 2
    torch.testing.assert_close(scale, (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt())
    assert [(each.dtype, each.shape) for each in saved_by(dpt.max_pool, x, 2)[1]] == [
        (torch.uint8, (2, 8, 3, 16))
    ]


@pytest.mark.parametrize("kernel", ["cpu", "gpu", "reference"]["cuda" in str(TORCH_DEVICE) :])
@pytest.mark.parametrize(
    ("shape", "last"),
    [((2, 16, 9, 256), True), ((1, 3, 7, 300), False), ((1, 8, 5, 4, 256), True)][: 1 + 2 * FULL],
)
def test_a_byte_tells_a_windows_cells_apart(kernel, shape, last):
    """Rows of 256 cells, few values so that they tie, and a NaN."""
    x = randn(*shape).round()
    x.view(-1)[300] = torch.nan
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    with dpa.use_kernel(kernel):
        found = with_gradients(lambda x: dpt.max_pool(x, 3, stride=2, padding=1), x)
    pool = getattr(F, f"max_pool{len(shape) - 2}d")
    torch.testing.assert_close(found, with_gradients(lambda x: pool(x, 3, 2, 1), x), equal_nan=True)


def test_a_norm_takes_its_activation_into_both_passes(steps):
    def network(x, first, norm, relu6, groups):
        return F.silu(groups(relu6(norm(first(x) * 9) * 1)), inplace=True) + F.relu6(norm(x), inplace=True)

    layers = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU6(), nn.GroupNorm(4, 16)
    train_both(Lambda(network, *layers).to(TORCH_DEVICE), randn(4, 16, 8, 8))
    assert not [step for step in steps if "slope of silu" in str(step.fused) or "relu6" in str(step.fused)]


@pytest.mark.parametrize(
    "norm", [lambda x, w: F.rms_norm(x, x.shape[-1:], w[:6], 1e-6), lambda x, w: F.instance_norm(x, weight=w)]
)
def test_other_norms_are_ours_in_both_passes(norm, steps):
    check(norm, randn(2, 16, 8, 6), randn(16))


def test_a_masked_gradient_may_be_infinite():
    x = torch.tensor([[-1.0], [1.0], [2.0]], device=TORCH_DEVICE, requires_grad=True)
    bias = torch.zeros(1, device=TORCH_DEVICE, requires_grad=True)
    dpt.batch_norm(x, None, bias, activation="relu").backward(x.new_tensor([[torch.inf], [1], [2]]))
    assert bias.grad.item() == 3


def test_a_gpus_layer_norm_shares_its_launch_with_casts_and_residuals(steps, monkeypatch):
    def block(x, branch, weight, bias):
        x = x + branch
        return F.layer_norm(x, x.shape[-1:], weight, bias).to(branch.dtype) + x.detach().to(branch.dtype)

    start = Graph.__init__
    monkeypatch.setattr(
        Graph, "__init__", lambda g, device: start(g, dataclasses.replace(device, kind="gpu"))
    )
    check(block, randn(3, 7, 96), randn(3, 7, 96).bfloat16(), randn(96), randn(96), tolerance=1e-2)
    assert [step.title for step in steps] == ["reduce", "reduce", "layer_norm_gradient"]


def test_group_norm_reads_and_writes_halves_between_casts(steps):
    def block(x, weight):
        return F.silu(F.group_norm(x.to(weight.dtype), 4, weight)).to(x.dtype)

    check(block, randn(2, 16, 8, 8).bfloat16(), randn(16), tolerance=1e-2)
    assert [step.title for step in steps] == ["group_norm", "copy", "group_norm_gradient"]  # of the input x


@pytest.mark.parametrize("way", ["dynamic", "checkpoint", "exported"][: 1 + 2 * FULL])
def test_running_statistics_follow_eager(way, steps):
    def network(x, norm):
        def block(x):
            return F.max_pool2d(norm(x * 2).relu_(), 3, 2, 1)

        return checkpoint(block, x, use_reentrant=False) if way == "checkpoint" else block(x)

    model, twin = (Lambda(network, nn.BatchNorm2d(16)).to(TORCH_DEVICE) for _ in range(2))
    twin = torch.export.export(twin, (randn(4, 16, 8, 8),)).module() if way == "exported" else twin
    fast = torch.compile(twin, backend=compile_graph, dynamic=way == "dynamic")
    for batch in (4, 5 if way == "dynamic" else 4):
        x, before = randn(batch, 16, 8, 2 * batch) + 1, copy.deepcopy(model)
        expected = with_gradients(before, x)  # a checkpoint's second run would count too
        model(x)
        torch.testing.assert_close(with_gradients(fast, x), expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(twin.state_dict(), model.state_dict())
