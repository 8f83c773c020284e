"""Dropout through the backend. Its masks are its own, so each test reads them off the results."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dparrays as dpa
from dparrays.torch.backend.dropout import KEPT
from tests.pytorch.compiling import assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE

pytestmark = pytest.mark.usefixtures("fresh_start")


def twice(x):
    return functional.dropout(x, 0.25), functional.dropout(x, 0.25)


@torch.no_grad()
def test_it_follows_the_seed_and_only_the_draw_is_left_to_pytorch():
    x, fast = randn(512, 512), compiled(twice)
    first, again, other = ((torch.manual_seed(seed), fast(x))[1] for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again))
    assert_same(first[0], x * (first[0] != 0) / 0.75)
    kept = np.stack([(y != 0).cpu().numpy() for y in (*first, *other, *fast(x))])
    shifted = [np.roll(kept[0], shift, axis) for axis in (0, 1) for shift in (1, 2, 16, 256)]
    assert np.abs(kept.mean((1, 2)) - 0.75).max() < 4 * 0.433 / 512
    assert np.abs(np.corrcoef(np.reshape([*kept, *shifted], (14, -1))) - np.eye(14)).max() < 4.5 / 512
    assert 0.85 < kept.sum(1).var() / (512 * 0.75 * 0.25) < 1.15
    explanation = dpa.explain(fast, x)
    assert tuple(explanation.left) == explanation.steps[:1]


@torch.no_grad()
def test_pytorch_makes_the_same_masks_where_a_pass_stays_with_it():
    fast = compiled(lambda seed: KEPT(seed, (37, 19), 0.3))
    for seed in torch.tensor([[0], [-1], [2**63 - 1], [-0x1234567890ABCDEF]], device=TORCH_DEVICE):
        assert torch.equal(fast(seed.clone()), KEPT(seed, (37, 19), 0.3))


def broken(x):
    y = functional.dropout(x * x, 0.25, inplace=True)
    torch._dynamo.graph_break()
    return y * x


def block(x):
    return functional.dropout(x * x, 0.25) * x


@pytest.mark.parametrize(
    "make",
    [
        lambda: compiled(block),
        lambda: compiled(lambda x: checkpoint(block, x, use_reentrant=False)),
        lambda: lambda x: checkpoint(compiled(block), x, use_reentrant=False),
        lambda: lambda x: checkpoint(compiled(block), x, use_reentrant=True),
        lambda: compiled(broken),
        lambda: compiled(lambda x: checkpoint(broken, x, use_reentrant=False)),
    ],
    ids=["plain", "checkpoint inside", "checkpoint outside", "reentrant", "in place", "broken checkpoint"],
)
def test_the_backward_pass_drops_what_the_forward_pass_did(make):
    x, run = randn(37, 19).requires_grad_(), make()
    results = [run(x), run(x)]
    assert not torch.equal(*results)
    for y in results:
        x.grad = None
        y.sum().backward()
        assert_same(x.grad, 3 * x.detach() ** 2 * (y != 0) / 0.75)


def test_no_mask_is_saved():
    x, sizes = randn(37, 19).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        compiled(twice)(x)
    assert sizes == [2]


@torch.no_grad()
def test_whole_channels_are_dropped_together():
    x = randn(40, 50, 3, 2)
    y = compiled(lambda x: functional.dropout2d(x, 0.25))(x)
    kept = y[..., :1, :1] != 0
    assert_same(y, x * kept / 0.75)
    assert abs(kept.float().mean() - 0.75) < 0.04
