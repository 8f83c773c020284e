"""Training through the backend: what is saved and freed, mixed precision, and whole runs beside eager's."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dparrays as dpa
from dparrays.graph import schedule
from dparrays.torch.backend import calls, stages
from tests.pytorch.compiling import Block, Lambda, assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

pytestmark = pytest.mark.usefixtures("fresh_start")
ON_A_CARD = TORCH_DEVICE != "cpu"


@pytest.fixture
def programs(monkeypatch):
    """Those that have run, in both passes."""
    ran, run = {}, calls.TorchProgram.run
    monkeypatch.setattr(
        calls.TorchProgram, "run", lambda self, *given: run(ran.setdefault(self, self), *given)
    )
    return ran


@pytest.fixture
def in_stretches(monkeypatch):
    monkeypatch.setattr(stages, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(schedule, "_LEAST_BLOCK", 0)


def layers(count=6):
    stack = [layer for _ in range(count) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*stack).to(TORCH_DEVICE)


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def saved_by(run, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return run(*inputs), saved


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.usefixtures("in_stretches")
def test_passes_may_accumulate_repeat_and_interleave(dynamic, programs):
    """On a card, each program is by then a CUDA graph, whose addresses change from call to call."""
    model, inputs = layers(), [randn(40 + dynamic * (i % 2), 64) for i in range(3)]
    twin, found = copy.deepcopy(model), []
    for net, run in ((model, model), (twin, compiled(twin))):
        for x in inputs if dynamic else ():
            torch._dynamo.mark_dynamic(x, 0)
        for turn in range(4):
            losses = [run(x * (turn + 1)).square().sum() for x in inputs]
            losses[1].backward(retain_graph=True)
            kept = run(inputs[0])  # it takes whatever memory that pass has let go of
            (losses[0] + 2 * losses[1]).backward()
            losses[2].backward()
        found.append([kept, *gradients(net)])
    assert_same(*found)
    assert len({program.schedule for program in programs}) > 2


@pytest.mark.usefixtures("in_stretches")
def test_a_backward_pass_frees_what_was_saved_as_it_goes(monkeypatch):
    fast, run = compiled(layers()), calls.TorchProgram.run
    fast(randn(40, 64)).sum().backward()
    storages, alive = [], []

    def noting(program, *given):
        alive.append(sum(storage() is not None for storage in storages))
        results = run(program, *given)
        storages.extend([] if storages else {weakref.ref(y.untyped_storage()) for y in results})
        return results

    monkeypatch.setattr(calls.TorchProgram, "run", noting)
    fast(randn(40, 64)).sum().backward()
    assert alive[1] > alive[-1] > 0
    assert not any(storage() for storage in storages)


@pytest.mark.usefixtures("in_stretches")
def test_a_small_saved_array_does_not_keep_a_later_large_one_alive():
    def scaled(x, first, second):
        y = first(x)
        return second(y * y.mean(1, keepdim=True).softmax(0)).sum()

    _, saved = saved_by(compiled(Lambda(scaled, layers(1), layers(1))), randn(40, 64))
    at = [y.shape for y in saved].index((40, 1))
    before, small, after = (y.untyped_storage() for y in saved[at - 1 : at + 2])
    assert before is small is not after


def spelled_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def test_one_array_is_saved_for_a_formula_and_its_input_may_still_be_written_to():
    leaf = randn(40, 64).requires_grad_()
    (expected,) = torch.autograd.grad(spelled_out_gelu(leaf + 1).sum(), leaf)
    y, saved = saved_by(compiled(lambda x: spelled_out_gelu(x + 1)), x := leaf.clone())
    assert len(saved) == 1
    x.zero_()
    assert_same(torch.autograd.grad(y.sum(), leaf)[0], expected)


def test_a_buffer_that_the_forward_pass_changes_is_saved_as_it_was():
    scale = nn.Parameter(randn(40, 64).half(), requires_grad=False)

    def scaled(x):
        y = x * scale.float()
        scale.mul_(2)
        return y

    x, before = randn(40, 64).requires_grad_(), scale.float()
    compiled(scaled)(x).sum().backward()
    assert_same([x.grad, scale.float()], [before, 2 * before])


def test_padding_is_in_the_convolution_in_both_passes(programs):
    block = Block().to(memory_format=torch.channels_last)
    model = Lambda(lambda x, a, b: b(functional.pad(a(x), (0, 1, 2, 0))), block.first, block.second)
    x, twin = randn(2, 8, 8, 16).permute(0, 3, 1, 2), copy.deepcopy(model)
    for run in model, compiled(twin):
        run(x).square().sum().backward()
    for ours, theirs in zip(gradients(twin), gradients(model), strict=True):
        assert_same(ours.contiguous(), theirs.contiguous())
    launches = [launch.operation for program in programs for launch in program.explain().launches]
    assert not [name for name in launches if name.startswith("concatenate")]


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_autocast_makes_no_pass_over_a_weight_or_its_gradient(kind, programs):
    dtype, block = torch.bfloat16 if ON_A_CARD else torch.float16, Block()
    model = layers(2) if kind == "linear" else Lambda(lambda x, a, b: b(a(x)), block.first, block.second)
    x, twin = randn(*((40, 64) if kind == "linear" else (2, 16, 8, 8))), copy.deepcopy(model)
    model(x).square().sum().backward()
    with torch.autocast(x.device.type, dtype):
        y = compiled(twin)(x)
    y.float().square().sum().backward()
    assert y.dtype == dtype
    assert_same(gradients(twin), gradients(model), 8 * torch.finfo(dtype).eps)
    launches = [launch.operation for program in programs for launch in program.explain().launches]
    weight = str(list(next(model.parameters()).shape))
    assert {name.split()[0] for name in launches if name.endswith(weight)} <= {"linear", "conv_backward"}


def fine_tune(model, batches, engine):
    """The losses, and on a card the most bytes that it asked for: the allocator's slack varies by luck."""
    model = copy.deepcopy(model).to(TORCH_DEVICE).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    run, optimizer, losses = engine(model), torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.1), []
    if ON_A_CARD:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    for ids, labels in batches:
        loss = run(ids, attention_mask=ids != 0, labels=labels).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), torch.cuda.memory_stats()[
        "requested_bytes.all.peak"
    ] - before if ON_A_CARD else 0


def sentences(count, length, words):
    """Fifty padded batches. A sentence's class decides which half of the `words` it has."""
    labels = torch.randint(2, (50, count), device=TORCH_DEVICE)
    ids = torch.randint(words.start, words.stop, (50, count, length), device=TORCH_DEVICE)
    ids = ids // 2 * 2 + labels[..., None]
    ids[:, 1::2, length // 2 :] = 0
    return list(zip(ids, labels, strict=True))


def test_fine_tuning_a_small_transformer_follows_eager_and_is_not_cut(programs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=8, **sizes, **rates)
    )
    batches = sentences(8, 20, range(2, 8))
    (expected, _), (losses, _) = (fine_tune(model, batches, engine) for engine in (lambda m: m, compiled))
    assert expected[-5:].mean() < 0.7 * expected[:5].mean()
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert not [left for program in programs for left in program.explain().left]


@pytest.mark.skipif(not FULL, reason="downloads a model: run `make test-full`")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fine_tuning_minilm_follows_eager(dropout):
    """With dropout the two draw different masks, so only their trends can agree."""
    model = pytest.importorskip("transformers").AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    batches = sentences(8, 16, range(2000, 2016))
    (expected, _), (losses, _) = (fine_tune(model, batches, engine) for engine in (lambda m: m, compiled))
    print("largest difference", float((losses / expected - 1).abs().max()), "last", losses[-1], expected[-1])
    assert expected[-5:].mean() < 0.5 * expected[:5].mean()
    steps = 10 if dropout else 1
    losses, expected = (x.view(-1, steps).mean(1) for x in (losses, expected))
    torch.testing.assert_close(losses, expected, rtol=0.15 if dropout else 2e-3, atol=0)


@pytest.mark.skipif(not ON_A_CARD, reason="only there does PyTorch count our memory")
@pytest.mark.parametrize("count", [32, 256])
def test_fine_tuning_takes_no_more_memory_than_eager(count):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}  # MiniLM's
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    batches = sentences(count, 128, range(2000, 2016))[:3]
    most, peak = (fine_tune(model, batches, engine)[1] for engine in (lambda m: m, compiled))
    assert peak <= most


@pytest.mark.skipif(not ON_A_CARD, reason="CUDA graphs")
def test_a_step_with_dropout_replays_as_cuda_graphs(monkeypatch):
    from dparrays.backends.cuda.launcher import Launcher

    model = Lambda(lambda x, a, b: b(functional.dropout(a(x), 0.1)), layers(2), layers(2))
    x, fast, results = randn(40, 64), compiled(model), []
    for turn in range(5):
        if turn == 2:
            monkeypatch.setattr(Launcher, "queue", lambda *_: pytest.fail("a launch outside a graph"))
        results.append(fast(x))
        results[-1].sum().backward()
    assert not torch.equal(results[-1], results[-2])
    assert len(dpa.explain(fast, x).left) == 1


def test_the_gradient_of_gelu_is_a_products_epilogue(programs):
    first, second = layers(2)[::2]
    model, x = nn.Sequential(first, nn.GELU(), second), randn(2, 20, 64)
    twin = copy.deepcopy(model)
    for run in model, compiled(twin):
        run(x).square().sum().backward()
    assert_same(gradients(twin), gradients(model))
    launches = [launch for program in programs for launch in program.explain().launches]
    assert [x.operation.split()[0] for x in launches if "slope" in "".join(x.fused)] == ["linear"]


@pytest.mark.usefixtures("in_stretches")
def test_a_backward_pass_that_can_free_nothing_is_one_program(programs):
    layer, x = layers(1)[0], randn(40, 64)
    compiled(layer)(x).sum().backward()
    assert_same(layer.weight.grad, x.sum(0).repeat(64, 1))
    assert len(programs) == 2


@pytest.mark.usefixtures("in_stretches")
def test_each_checkpoint_is_repeated_by_a_program_of_its_own(programs):
    def checkpointed(x, *blocks):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    model, x = Lambda(checkpointed, *(layers(2) for _ in range(5))), randn(40, 64)
    twin = copy.deepcopy(model)
    for run in model, compiled(twin):
        run(x).square().sum().backward()
    assert_same(gradients(twin), gradients(model))
    assert len(programs) > 5
