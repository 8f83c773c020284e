"""`precision="half"` through the backend."""

import pytest
import torch
from torch import nn

from tests.pytorch.compiling import compiled, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

pytestmark = pytest.mark.usefixtures("fresh_start")


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_the_option_reaches_products_and_their_gradients(request):
    if TORCH_DEVICE == "cpu":
        request.getfixturevalue("pretend")(has_quick_pairs=True)
    layer, x, grad = nn.Linear(253, 189).to(TORCH_DEVICE), randn(130, 253).requires_grad_(), randn(130, 189)
    results = []
    for run in (compiled(layer, precision="half"), layer):
        y = run(x)
        results.append((y.detach(), *torch.autograd.grad(y, (x, layer.weight), grad)))
    errors = list(map(distance, *results))
    assert errors[0] > 1e-5
    assert max(errors) < 1e-3


@pytest.mark.skipif(not FULL, reason="downloads 700 MB: run `make test-full`")
@pytest.mark.parametrize("name", ["MiniLM", "SmolLM2", "ViT"])
@torch.no_grad()
def test_pretrained_models_stay_close_to_float32(name):
    from benchmarks.pretrained import load

    model, x = (each.to(TORCH_DEVICE) for each in load(name))
    error = distance(compiled(model, freeze=True, precision="half")(x), model(x))
    print(f"{name}: {error:.2e}")
    assert error < 1.5e-3
