"""What eager lets a program change between the two passes, it may change under the backend too."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attention

from tests.pytorch.compiling import Lambda, assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE

pytestmark = pytest.mark.usefixtures("fresh_start")


def assert_same_gradient(step, *shape):
    """`step` gets `compiled`, or what changes nothing, and a tensor that it may write to."""
    leaf = randn(*shape).requires_grad_()
    assert_same(
        *(
            torch.autograd.grad(step(wrap, leaf.clone()).sum(), leaf)[0].flatten()
            for wrap in (compiled, lambda f: f)
        )
    )


@pytest.mark.parametrize("name", ["logits", "attended", "mask", "transposed"])
def test_an_operand_of_which_eager_saves_a_copy_may_be_written_to(name):
    target, seen = torch.arange(4, device=TORCH_DEVICE), randn(4, 4) > -1
    function = {
        "logits": lambda x, _: functional.cross_entropy(x[0], target),
        "attended": lambda x, _: attention(x, x, x * 1),
        "mask": lambda x, mask: attention(*[x[None] * 1] * 3, mask) * 1,
        "transposed": lambda x, _: functional.group_norm(x.permute(1, 2, 0), 2),
    }[name]

    def step(wrap, x):
        y = wrap(function)(x, mask := seen.clone())
        x.detach().zero_()
        mask.fill_(True)
        return y.add_(1).sin()

    assert_same_gradient(step, 2, 4, 8)


def test_logits_may_be_written_to_after_their_loss():
    def loss(x):
        first = functional.cross_entropy(logits := x * 2, torch.arange(4, device=TORCH_DEVICE))
        return first + logits.mul_(3)

    assert_same_gradient(lambda wrap, x: wrap(loss)(x), 4, 8)


def test_a_weight_that_eager_does_not_save_may_change():
    def step(wrap, x):
        shift = nn.Parameter(torch.ones(8, device=TORCH_DEVICE))
        y = wrap(lambda x: x.sin() + (x + shift).sin())(x)
        shift.data.add_(1)
        return y

    assert_same_gradient(step, 4, 8)


def test_a_norms_bias_that_trains_alone_may_be_stepped():
    def step(wrap, x):
        model = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU()).to(TORCH_DEVICE)
        model[0].weight.requires_grad_(False)
        y = wrap(model)(x)
        model[0].bias.detach().add_(1)
        return y.sin()

    assert_same_gradient(step, 4, 8)


def test_a_norms_activation_under_no_grad_passes_no_gradient():
    def gated(x, norm):
        y = norm(x)
        with torch.no_grad():
            y = y.relu()
        return x * y

    assert_same_gradient(lambda wrap, x: wrap(Lambda(gated, nn.BatchNorm1d(8)).to(TORCH_DEVICE))(x), 4, 8)


def test_running_statistics_may_be_read_and_then_updated():
    def twice(x, norm):
        given = functional.batch_norm(x, norm.running_mean, norm.running_var)
        return given.detach() + norm(x).sin() + 0 * given

    model = Lambda(twice, nn.BatchNorm1d(8)).to(TORCH_DEVICE)
    assert_same_gradient(lambda wrap, x: wrap(copy.deepcopy(model))(x), 4, 8)
