"""A converted model behaves as before towards the program around it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import dparrays as dpa
from dparrays.torch import convert, layers
from tests.pytorch.support import TORCH_DEVICE, ops_run_by

pytestmark = pytest.mark.usefixtures("served")


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def randn(*shape):
    return torch.randn(shape, device=TORCH_DEVICE)


def decoder():
    layers = nn.ConvTranspose1d(4, 4, 4, 2), nn.ReLU(), nn.GroupNorm(2, 4), nn.SiLU()
    return nn.Sequential(*layers).to(TORCH_DEVICE)


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(5, 7, device=TORCH_DEVICE)

    def forward(self, x):
        _, state = self.rnn(x)
        return (state[0] if isinstance(self.rnn, nn.LSTM) else state)[-1]


@pytest.mark.parametrize(
    "layer", [nn.LSTM(5, 7, 2, dropout=0.5), nn.GroupNorm(2, 4), nn.ConvTranspose2d(1, 1, 1)], ids=type
)
def test_a_layer_that_a_list_also_holds_stays_one_layer(layer):
    model, held = nn.ModuleDict({"layer": layer}), [layer]
    convert(model).eval()
    assert model["layer"] is held[0]
    assert type(held[0]).__module__ == layers.__name__
    assert not held[0].training


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_layers_weight_may_be_replaced_through_another_reference():
    def edited(model, prepare):
        layer = nn.utils.weight_norm(model[0])
        prepare(model)
        nn.utils.remove_weight_norm(layer).weight.data.mul_(2)
        results, weight = [model(x)], layer.weight.detach() + 1
        del layer.weight
        layer.weight = weight
        return [*results, model(x)]

    model, x = decoder(), randn(2, 4, 5)
    torch.testing.assert_close(edited(copy.deepcopy(model), convert), edited(model, lambda _: None))


def test_a_gradient_penalty_and_a_vectorized_jacobian():
    """Each layer is used twice, so its second input depends on its own weight."""

    def derivatives(model):
        (gradient,) = torch.autograd.grad(model(model(x)).square().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(gradient.square().sum(), list(model.parameters()))
        return gradient, penalty, torch.autograd.functional.jacobian(model, x, vectorize=True)

    model, x = decoder().double(), randn(2, 4, 5).double().requires_grad_()
    with dpa.use_kernel("reference"):
        torch.testing.assert_close(derivatives(convert(copy.deepcopy(model))), derivatives(model))


def test_a_type_test_holds_with_and_without_compiling():
    model, x = Tagger(), randn(4, 4, 5)
    expected = model(x)
    convert(model)
    assert ops_run_by(model, x) == ["lstm"]
    for run in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(run(x), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_other_recurrent_layers_are_still_kept_out_of_graphs(kind):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(Tagger(kind), fullgraph=True, backend="eager")(randn(4, 4, 5))


@pytest.mark.parametrize(("make", "shape"), [(decoder, (2, 4, 5)), (Tagger, (4, 4, 5))])
def test_symbolic_trace_records_each_layer_and_runs_its_hooks_once(make, shape):
    model, x = make(), randn(*shape)
    next(model.children()).register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    expected, ops = model(x), ops_run_by(convert(model), x)
    traced = torch.fx.symbolic_trace(model)
    assert ops_run_by(traced, x) == ops != []
    torch.testing.assert_close(traced(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_a_layer_with_weight_norm_compiles(normalize):
    model, x = decoder(), randn(2, 4, 5)
    normalize(model[0])
    expected = model(x)
    torch.testing.assert_close(
        torch.compile(convert(model), fullgraph=True, backend="aot_eager")(x), expected
    )


def test_layers_built_from_numpy_integers_compile():
    four, two = np.int64(4), np.int32(2)
    layers = nn.ConvTranspose1d(four, four, four, two, groups=np.int64(1)), nn.GroupNorm(two, four)
    model, x = nn.Sequential(*layers).to(TORCH_DEVICE), randn(2, 4, 5)
    expected = model(x)
    torch.testing.assert_close(
        torch.compile(convert(model), fullgraph=True, backend="aot_eager")(x), expected
    )


@pytest.mark.skipif(TORCH_DEVICE == "cpu", reason="CUDA graphs need an NVIDIA card")
def test_cuda_graphs():
    from torch._dynamo.utils import counters

    model = decoder()
    compiled = torch.compile(convert(copy.deepcopy(model)), mode="reduce-overhead", fullgraph=True)
    counters.clear()
    with torch.no_grad():
        for _ in range(4):  # a warm-up, the capture, and replays
            x = randn(3, 4, 11)
            torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    assert not counters["inductor"]["cudagraph_skips"]
