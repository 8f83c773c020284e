"""Sizes that change between calls, or depend on the data: the results, and the number of translations."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import dparrays as dpa
from dparrays.torch.backend import compile_graph, runner
from tests.pytorch.compiling import Lambda, assert_same, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.pytorch.test_networks import FAMILIES
from tests.support import FULL

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("error:dparrays leaves")]


@pytest.fixture
def translations(monkeypatch):
    made, translate = [], runner.Translated

    def record(*arguments):
        made.append(translate(*arguments))
        return made[-1]

    monkeypatch.setattr(runner, "Translated", record)
    return made


def results(run, model, x, training):
    with torch.set_grad_enabled(training):
        y = run(x.requires_grad_(training))
        wanted = [x, *model.parameters()]
        gradients = torch.autograd.grad((y - 0.5).square().sum(), wanted) if training else ()
    return [y, *([torch.cat([gradient.ravel() for gradient in gradients])] if training else [])]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", FAMILIES if FULL else ["unet", "transformer"])
def test_a_network_is_translated_once_for_all_sizes(name, training, translations):
    model, shape = FAMILIES[name]()
    model.to(TORCH_DEVICE).train(training)
    fast = torch.compile(model, backend=compile_graph, options={"freeze": True})
    axis = 1 if shape[-1] == 16 else 2
    for size in 10, 12, 14, 18, 20, 22:
        x = randn(*shape[:axis], size, *shape[axis + 1 :])
        torch._dynamo.mark_dynamic(x, axis)
        assert_same(results(fast, model, x, training), results(model, model, x, training))
    assert len(translations) == 1 + training


FUNCTIONS = {
    "slices": lambda x: x[1:-1, -3:] * 2 + x[2:100, :3],
    "steps": lambda x: x[::2, 1::3] * 2,
    "last row": lambda x: x[-1] * x[x.shape[0] // 2],
    "padding": lambda x: functional.pad(x * 2, (x.shape[0] - 4, -1, 1, 2), value=3.0),
    "concatenation": lambda x: torch.cat([x, x[1:] * 2, x.flip(0)]) + 1,
    "stack and split": lambda x: torch.stack((x * 2).split([1, x.shape[1] - 1], 1)[:1] * 2) + 1,
    "reshape": lambda x: (x.t() * 2).reshape(-1)[1:] + 1,
    "repeat": lambda x: x.repeat(2, x.shape[0]) * 2,
    "roll": lambda x: x.roll((1, -2), (0, 1)) * 2,
    "writes": lambda x: x.slice_scatter(x[:2] * 2, 0, -2).select_scatter(x[:, 0], 1, -1),
    "sizes as operands": lambda x: x * x.shape[0] + x.shape[1] ** -0.5 + x.new_full(x.shape, x.shape[1]),
    "positions": lambda x: x.masked_fill(torch.arange(1, x.shape[1] + 1, device=x.device) > x.shape[0], 0),
    "reductions": lambda x: x.mean(0) + x.var(1).sum() + x.softmax(0).amax(0) + (x > 0).any(0),
    "strided": lambda x: functional.conv1d(x[:, None], x.new_ones(1, 1, 3), stride=2),
    "pooling": lambda x: functional.avg_pool2d(x[None, None], 2, ceil_mode=True),
    "resizing": lambda x: functional.interpolate(x[None], size=2 * x.shape[1] + 1),
    "scaling": lambda x: functional.interpolate(x[None], scale_factor=1.5),
    "storage": lambda x: (x * 2).as_strided((x.shape[0] - 1, 2), (x.shape[1] + 1, 1), 1) * 2,
}
SHAPES = (9, 7), (10, 8), (8, 8), (11, 8), (12, 7), (9, 13), (13, 9), (14, 10), (7, 7), (15, 11)


@pytest.mark.parametrize("training", [False, True][: 1 + FULL], ids=lambda training: f"training={training}")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_function_is_pinned_to_its_sizes(name, training, translations):
    """Among them are axes that are equal by chance, and odd and even ones."""
    model = Lambda(FUNCTIONS[name])
    fast = torch.compile(model, backend=compile_graph, dynamic=True)
    for shape in SHAPES:
        x = randn(*shape)
        assert_same(results(fast, model, x, training), results(model, model, x, training))
    assert 0 < len(translations) <= 4 * (1 + training)  # two axes may each be odd or even


@torch.no_grad()
def test_numbers_are_operands_and_results(translations):
    def function(x, count, scale):
        return x[:count] * scale + count, x.shape[0] + count, x.shape[0] / count

    fast = torch.compile(function, backend=compile_graph, dynamic=True)
    for size, count, scale in (6, 6, 0.5), (7, 3, 0.25), (9, 4, 1.5), (10, 5, 3.0), (11, 7, 0.75):
        given = randn(size), count, scale
        torch.testing.assert_close(fast(*given), function(*given))
    assert 0 < len(translations) <= 3


ASKING = {
    "mask": lambda x, layer, norm: norm(layer(x * 2)[x[:, 0] > 0] * 2).sum(0) + x,
    "nonzero": lambda x, layer, _: layer(x)[(x[:, 0] > 0).nonzero()[:, 0]] * 2 + (x > 1).nonzero().sum(),
    "integer": lambda x, layer, _: layer(x).sum(0) * (x > 0).sum().item() + 1,
    "float": lambda x, layer, _: layer(x).clamp(max=(x * 2).mean().item()),
    "count": lambda x, layer, _: layer(x.new_ones((x[:, 0] > 0).sum().item(), 16) * x[0]) * 2,
}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ASKING)
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_a_size_that_depends_on_the_data_parts_two_programs(name, training):
    model = Lambda(ASKING[name], nn.Linear(16, 16), nn.LayerNorm(16) if name == "mask" else None).to(
        TORCH_DEVICE
    )
    fast = torch.compile(model, backend=compile_graph, fullgraph=True, options={"freeze": True})
    for size, chosen in (12, 5), (12, 9), (12, 1), (12, 0), (14, 14), (15, 5):
        x = randn(size, 16)
        x[:, 0] = torch.arange(chosen, chosen - size, -1) - 0.5
        assert_same(results(fast, model, x, training), results(model, model, x, training))
    with torch.set_grad_enabled(training):
        steps = dpa.explain(fast, x.requires_grad_(training)).steps
    asking = [i for i, step in enumerate(steps) if step[1] == "it asks the data"]
    assert 0 < asking[0] <= asking[-1] < len(steps) - 1
    assert "linear" in {step.operation.split()[0] for step in steps}
    assert "the whole graph" not in {step.operation for step in steps}


@torch.no_grad()
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_check_of_such_a_number_is_made_in_every_call():
    def function(x, count):
        y, n = x * 2, count.item()
        torch._check(n >= 2)
        return y * n

    fast, x = torch.compile(function, backend=compile_graph, fullgraph=True), randn(4)
    assert_same(fast(x, torch.tensor(3)), x * 6)
    with pytest.raises(RuntimeError, match=">= 2"):
        fast(x, torch.tensor(1))
