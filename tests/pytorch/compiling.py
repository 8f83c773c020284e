"""What the tests of the `torch.compile` backend share."""

import copy

import torch
from torch import nn

from dparrays.torch.backend import compile_graph
from tests.pytorch.support import TORCH_DEVICE


def compiled(model, **options):
    return torch.compile(model, backend=compile_graph, options=options)


def randn(*shape):
    return torch.randn(shape, device=TORCH_DEVICE)


def assert_same(result, expected, tolerance=2e-4):
    if isinstance(expected, (tuple, list)):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    assert (result.dtype, result.shape, result.stride()) == (
        expected.dtype,
        expected.shape,
        expected.stride(),
    )
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * largest)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(16)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)
        self.to(TORCH_DEVICE).eval()

    def forward(self, x):
        return (self.second(self.norm(self.first(x)).relu_()) + x).relu()


def train_both(model, x, steps=3):
    twin = copy.deepcopy(model)
    losses = []
    for net, run in ((model, model), (twin, compiled(twin))):
        optimizer = torch.optim.SGD(net.parameters(), 0.05)
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append((run(x) - 0.5).square().mean())
            losses[-1].backward()
            optimizer.step()
    assert_same(losses[steps:], losses[:steps])
    for (name, ours), theirs in zip(twin.state_dict().items(), model.state_dict().values(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, msg=name)


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)
