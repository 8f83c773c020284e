"""Every form of PyTorch's attention runs in our kernels, and gives eager's results."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import dparrays as dpa
import dparrays.torch
from dparrays.graph.steps import Call
from dparrays.torch.backend import calls, compile_graph, stages
from tests.pytorch.compiling import assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL, assert_close

pytestmark = pytest.mark.usefixtures("fresh_start")


def operations(fast, *inputs):
    explanation = dpa.explain(fast, *inputs)
    assert not explanation.left
    return [launch.operation.split()[0] for launch in explanation.launches]


def ahead(q, k):
    return torch.arange(k.shape[-2], device=q.device) - torch.arange(q.shape[-2], device=q.device)[:, None]


def repeated(x):
    return x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def added(seen):
    return torch.zeros(seen.shape, device=seen.device).masked_fill(~seen, -math.inf)


ALONE = {  # which take no other launch
    "causal, with more keys": lambda q, k, v, _: attention(q, k, v, is_causal=True),
    "shared heads": lambda q, k, v, _: attention(q, k[:, :2], v[:, :2], scale=0.3, enable_gqa=True),
    "repeated heads": lambda q, k, v, _: attention(q, repeated(k), repeated(v), ahead(q, k) <= 0),
    "a window": lambda q, k, v, _: attention(q, k, v, added((ahead(q, k) <= 4) & (ahead(q, k) > -3))),
    "a bias": lambda q, k, v, bias: attention(q, k, v, bias),
    "three axes": lambda q, k, v, _: attention(q[0], k[0], v[0]),
}
FORMS = ALONE | {
    "causal, with fewer keys": lambda q, k, v, _: attention(q, k[:, :, :9], v[:, :, :9], is_causal=True),
    "rows without a key": lambda q, k, v, bias: attention(q, k, v, (bias > 0) & (bias[..., :1] > 0)),
    "broadcast batches": lambda q, k, v, bias: attention(q[:, None], k, v[:1], bias[0]),
    "spelled out": lambda q, k, v, bias: (q @ k.mT / 4 + bias).softmax(-1) @ v,
    "safe softmax": lambda q, k, v, bias: (
        torch.ops.aten._safe_softmax(q @ k.mT + added(bias[..., :1] > 0), -1) @ v
    ),
    "baddbmm": lambda q, k, v, bias: (
        torch.baddbmm(bias, q[0], k[0].mT, beta=2, alpha=0.25).softmax(-1) @ v[0]
    ),
}


def operands(queries=19, keys=23):
    return randn(2, 4, queries, 16), randn(2, 4, keys, 16), randn(2, 4, keys, 16), randn(4, queries, keys)


@pytest.mark.parametrize("name", FORMS)
@torch.no_grad()
def test_a_form_of_attention_is_eagers_and_ours(name):
    fast, inputs = compiled(FORMS[name]), operands()
    assert_same(fast(*inputs), FORMS[name](*inputs))
    found = operations(fast, *inputs)
    assert "attention" in found
    assert not {"matmul", "softmax", *(["element-wise"] if name in ALONE else [])} & {*found}


@pytest.mark.parametrize("name", FORMS if FULL else ["repeated heads"])
@torch.no_grad()
def test_attention_takes_symbolic_sizes(name):
    fast = compiled(FORMS[name])
    for sizes in (19, 23), (20, 29), (21, 40), (30, 21), (25, 25):
        inputs = operands(*sizes)
        assert_same(fast(*inputs), FORMS[name](*inputs))
        assert "attention" in operations(fast, *inputs)


BANDS = {
    "between": lambda d, low, high: (d >= low) & (d <= high),
    "around": lambda d, low, high: ~((d - low).abs() > high),
    "added": lambda d, low, high: added(d > low) + added(d < high),
}


@pytest.mark.parametrize("name", BANDS if FULL else ["between"])
@torch.no_grad()
def test_any_band_of_keys_is_eagers(name):
    def function(q, k, v, *ends):
        mask = BANDS[name](ahead(q, k), *ends)
        return attention(q, k, v, mask.to(q.dtype) if mask.is_floating_point() else mask)

    fast, rng = torch.compile(function, backend=compile_graph, dynamic=True), random.Random(0)
    for _ in range(200 if FULL else 30):
        queries, keys, width = rng.randint(17, 21), rng.randint(17, 23), rng.choice([0, 2, 5, 30])
        low, high = rng.choices([keys - queries + width, keys - queries - width, width, -width, 0], k=2)
        arrays = operands(queries, keys)[:3]
        exact = function(*(x.cpu().double() for x in arrays), low, high)
        assert_close(
            fast(*arrays, low, high).cpu().numpy(), exact.numpy(), context=(queries, keys, low, high)
        )


@torch.no_grad()
def test_is_causal_aligns_the_first_query_with_the_first_key():
    q, k = (torch.zeros(1, 1, length, 16, device=TORCH_DEVICE) for length in (2, 3))
    v = torch.tensor([[3.0], [9.0], [30.0]], device=TORCH_DEVICE) + k
    y = compiled(FORMS["causal, with more keys"])(q, k, v, None)
    assert y[0, 0, :, 0].tolist() == pytest.approx([3, 6])


@pytest.mark.parametrize("counts", [(2, 6), (2, 3), (6, 3)])
@torch.no_grad()
def test_keys_and_values_may_have_different_numbers_of_heads(counts):
    q, k, v = randn(2, 6, 19, 16), *(randn(2, heads, 23, 16) for heads in counts)
    fast = compiled(lambda *x: attention(*x, enable_gqa=True))
    assert_same(fast(q, k, v), attention(q, k, v, enable_gqa=True))
    assert "attention" in operations(fast, q, k, v)


@torch.inference_mode()
def test_our_own_attention_takes_lengths():
    def function(q, k, v, lengths):
        return dparrays.torch.attention(q, k, v, causal=True, lengths=lengths)

    fast, inputs = compiled(function), (*operands()[:3], torch.tensor([23, 20], device=TORCH_DEVICE))
    q, k, v, _ = inputs
    assert_same(fast(*inputs)[1], attention(q[1], k[1], v[1], (ahead(q, k) <= 1)))
    assert "attention" in operations(fast, *inputs)


@pytest.mark.skipif(not FULL, reason="long")
@torch.no_grad()
def test_attention_follows_autocast():
    fast, inputs = compiled(FORMS["a bias"]), operands()
    with torch.autocast(inputs[0].device.type, torch.float16):
        assert_same(fast(*inputs), FORMS["a bias"](*inputs), 4e-3)
        assert "attention" in operations(fast, *inputs)


def trained(function, *inputs):
    """The result and the gradients, and what the programs of both passes launch."""
    leaves, programs = [x.detach().requires_grad_() for x in inputs], []
    with pytest.MonkeyPatch.context() as patch:
        run = calls.TorchProgram.run
        patch.setattr(
            calls.TorchProgram, "run", lambda self, *rest: programs.append(self) or run(self, *rest)
        )
        y = function(*leaves)
        gradients = torch.autograd.grad(y, leaves, y.detach().cos(), materialize_grads=True)
    steps = [step for program in programs for step in program.lowered.steps]
    assert not [step.node.name for step in steps if isinstance(step, Call) and "rand" not in step.node.name]
    return (y, *(x.contiguous() for x in gradients)), steps


TRAINED = [name for name in FORMS if name not in ("spelled out", "safe softmax", "baddbmm")]


@pytest.mark.parametrize("name", TRAINED if FULL else ["a bias"])
def test_a_training_step_is_eagers_and_ours(name):
    inputs = operands()
    found, steps = trained(compiled(FORMS[name]), *inputs)
    assert_same(found, trained(FORMS[name], *inputs)[0])
    assert {"attention", "attention_backward"} <= {getattr(step, "title", "") for step in steps}


@pytest.mark.parametrize(("order", "copies"), [((0, 1, 2), False), ((1, 0, 2), True)])
def test_the_gradients_of_one_projection_are_made_side_by_side(order, copies):
    def function(x):
        parts = [part.unflatten(2, (4, 16)).transpose(1, 2) for part in x.split(64, 2)]
        return attention(*(parts[i] for i in order))

    found, steps = trained(
        torch.compile(function, backend=compile_graph, dynamic=not copies), x := randn(2, 19, 192)
    )
    assert_same(found, trained(function, x)[0])
    assert ("concatenate" in [step.title for step in steps]) == copies


def test_each_stretch_of_the_backward_pass_sees_through_a_mask(monkeypatch):
    def function(q, k, v, bias):
        mask = (ahead(q, k) <= 4) & (bias[0, 0] > -1).expand(2, 1, 19, 23)
        return attention(attention(q, k, v, mask), k, v, mask)

    def cut_after_attention(_inputs, nodes, _output):
        at = next(i for i, node in enumerate(nodes) if "attention" in str(node.target)) + 4
        return [nodes[:at], nodes[at:]]

    monkeypatch.setattr(stages, "_parts_for_memory", cut_after_attention)
    inputs = operands()
    found, steps = trained(compiled(function), *inputs)
    assert_same(found, trained(function, *inputs)[0])
    given = (x for step in steps if step.title == "attention_backward" for x in step.task.numbers[0])
    assert [math.prod(x.shape) for x in given if x.name == "mask"] == [23, 23]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_follows_the_seed_and_the_backward_pass_repeats_it(checkpoints):
    def function(*x):
        return attention(*x, dropout_p=0.25)

    fast = compiled((lambda *x: checkpoint(function, *x, use_reentrant=False)) if checkpoints else function)
    q, k, *_ = operands(19, 16)
    v = torch.eye(16, device=TORCH_DEVICE).repeat(2, 4, 1, 1)  # so that the result is the weights
    torch.manual_seed(3)
    (first, _), (second, _) = trained(fast, q, k, v), trained(fast, q, k, v)
    torch.manual_seed(3)
    assert all(map(torch.equal, trained(fast, q, k, v)[0], first))
    for found in (first, second):
        kept = found[0] != 0
        assert 0.7 < kept.float().mean() < 0.8
        assert_same(
            [found[0].contiguous(), *found[1:]],  # on a card it has the strides of PyTorch's attention
            trained(lambda q, k, v, kept=kept: (q @ k.mT / 4).softmax(-1) * kept / 0.75 @ v, q, k, v)[0],
        )
    assert not torch.equal(first[0], second[0])


def encoder(**options):
    layer = nn.TransformerEncoderLayer(64, 4, 64, **options)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


def native(m, x, hidden):
    projections = m.in_proj_weight, m.in_proj_bias, m.out_proj.weight, m.out_proj.bias
    return torch._native_multi_head_attention(x, x, x, 64, 4, *projections, hidden, True, True, 1)


def causal(x):
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)


LAYERS = {
    "fast encoder": (
        lambda: encoder(batch_first=True),
        lambda m, x, hidden: m(x, src_key_padding_mask=hidden),
    ),
    "multi-head": (
        lambda: nn.MultiheadAttention(64, 4),
        lambda m, x, _: m(x, x[1:], x[1:], need_weights=False)[0],
    ),
    "causal encoder": (
        lambda: encoder(batch_first=True, norm_first=True, activation="gelu"),
        lambda m, x, _: m(x, causal(x), is_causal=True),
    ),
    "slow encoder": (encoder, lambda m, x, hidden: m(x.transpose(0, 1), src_key_padding_mask=hidden)),
    "unread weights": (
        lambda: nn.MultiheadAttention(64, 4, batch_first=True),
        lambda m, x, hidden: m(x, x, x, hidden)[0],
    ),
    "weights": (lambda: nn.MultiheadAttention(64, 4, batch_first=True), native),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(64, 4, 64, batch_first=True),
        lambda m, x, hidden: m(x, x * 2, causal(x), memory_key_padding_mask=hidden, tgt_is_causal=True),
    ),
}


@pytest.mark.parametrize("name", LAYERS if FULL else [*LAYERS][:2])
@torch.no_grad()
def test_pytorchs_own_layers_leave_nothing(name):
    make, call = LAYERS[name]
    model, x = make().to(TORCH_DEVICE).eval(), randn(3, 19, 64)
    hidden = (torch.arange(19) >= torch.tensor([[19], [7], [12]])).to(TORCH_DEVICE)
    fast = compiled(lambda *inputs: call(model, *inputs), freeze=True)
    assert_same(fast(x, hidden), call(model, x, hidden))
    assert ("attention" in operations(fast, x, hidden)) == (name != "weights")


@pytest.mark.skipif(not FULL, reason="long")
@pytest.mark.parametrize("name", ["multi-head", "causal encoder", "decoder"])
def test_pytorchs_own_layers_train_with_nothing_left(name):
    make, call = LAYERS[name]
    model, hidden = make().to(TORCH_DEVICE), torch.rand(3, 19, device=TORCH_DEVICE) < 0.2
    _, steps = trained(compiled(lambda x: call(model, x, hidden)), randn(3, 19, 64))
    assert "attention_backward" in [getattr(step, "title", "") for step in steps]
