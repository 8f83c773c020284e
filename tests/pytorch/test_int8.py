"""The backend's option `"weights": "int8"`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import dparrays as dpa
from dparrays.graph import constants
from tests.ops.test_int8 import rounded, uneven
from tests.pytorch.compiling import Lambda, assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.support import DEVICE, FULL


class Decoder(nn.Module):
    """With siblings, a gate, a weight that lies transposed, and a tied table."""

    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        self.weights = nn.ParameterList(torch.tensor(uneven(rng, (200, 200))) for _ in range(6))
        self.weights[4] = self.weights[4].detach().T.contiguous().T

    def forward(self, ids):
        q, k, gate, up, down, table = self.weights
        x = nn.functional.embedding(ids, table)
        x = torch.cat([x @ q.T, x @ k.T], -1)[:, ::2].contiguous()
        return ((x @ gate.T).relu() * (x @ up.T)) @ down.T @ table.T


def with_rounded_weights(model):
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        weight.copy_(torch.tensor(rounded(weight.detach().cpu().numpy())))
    return twin


@torch.no_grad()
def test_all_sizes_share_one_copy_of_at_most_three_tenths_of_float32():
    model, before = Decoder().to(TORCH_DEVICE), set(constants._shared)
    twin, fast = with_rounded_weights(model), compiled(model, weights="int8")
    ids, kept = torch.arange(19, device=TORCH_DEVICE), []
    model.weights[5].copy_(twin.weights[5])  # the embedding reads PyTorch's own table
    for rows in (1, 19):
        assert_same(fast(ids[:rows]), twin(ids[:rows]), 3e-3)
        assert 0.25 < dpa.explain(fast, ids[:rows]).constant_bytes / (6 * 200 * 200 * 4) <= 0.3
        kept.append(set(constants._shared) - before)
    assert kept[0] == kept[1]


@torch.no_grad()
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_as_it_is(special):
    layer, x = nn.Linear(200, 70, bias=False).to(TORCH_DEVICE), randn(1, 200)
    layer.weight[3, 100] = special
    torch.testing.assert_close(compiled(layer, weights="int8")(x), layer(x), equal_nan=True)


@pytest.mark.skipif(not (FULL or DEVICE), reason="chiefly of tensor cores")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rows", [1, 7, 70])
@torch.no_grad()
def test_a_gate_in_16_bits(dtype, tolerance, rows):
    torch._dynamo.reset()
    layers = [nn.Linear(208, 72, bias=False) for _ in range(2)]
    for seed, layer in enumerate(layers):
        layer.weight.copy_(torch.tensor(rounded(uneven(np.random.default_rng(seed), (72, 208)))))
    model = Lambda(lambda x, gate, up: gate(x).relu() * up(x), *layers).to(TORCH_DEVICE)
    x = randn(rows, 208).to(dtype)
    expected = model(x.float())
    assert_same(compiled(model.to(dtype), weights="int8")(x).float(), expected, tolerance)


def test_training_uses_the_floats():
    layer, x = nn.Linear(200, 70, bias=False).to(TORCH_DEVICE), randn(1, 200)
    assert_same(compiled(layer, weights="int8")(x), layer(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int4"}, "weights must be None or 'int8'"),
        ({"weights": "int8", "freeze": False}, "freeze must not"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(nn.ReLU(), **options)(randn(3))


@pytest.mark.skipif(not FULL, reason="downloads 700 MB: run `make test-full`")
@pytest.mark.parametrize("name", ["MiniLM", "SmolLM2", "ViT"])
@torch.no_grad()
def test_pretrained_models_stay_close_to_float32(name):
    from benchmarks.pretrained import load

    model, x = (each.to(TORCH_DEVICE) for each in load(name))
    expected = model(x)
    error = (compiled(model, weights="int8")(x) - expected).norm() / expected.norm()
    print(f"{name}: {error:.2e}")
    assert 1e-3 < error < 4e-2
