"""`dparrays.torch.attention`, against PyTorch's own."""

import functools

import pytest
import torch
from torch.nn import functional

import dparrays.torch as dpt
from tests.pytorch import support
from tests.pytorch.support import TORCH_DEVICE

leaves = functools.partial(support.leaves, dtype=torch.float32)


def test_a_query_that_sees_no_key_has_no_gradient():
    q, k, v = (torch.tensor(x).view(1, 1, 2, 1).requires_grad_() for x in ([1.0, 1], [0.0, 1], [10.0, 20]))
    y = dpt.attention(q, k, v, mask=[[True, True], [False, False]])
    y.sum().backward()
    expected = [[17.310586, 0], [1.966119, 0], [-1.966119, 1.966119], [0.268941, 0.731059]]
    torch.testing.assert_close(torch.stack([y, q.grad, k.grad, v.grad]).view(4, 2), torch.tensor(expected))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_values_and_gradients_match_pytorchs(backend):
    def attend(q, k, v, bias, lengths):
        return dpt.attention(q, k, v, mask=bias, causal=True, window=4, lengths=lengths, scale=0.3)

    q, k, v, bias, grad = leaves((1, 4, 5, 8), (1, 2, 9, 8), (1, 2, 9, 6), (4, 1, 9), (1, 4, 5, 6))
    spoiled = [x.masked_fill(torch.arange(9, device=TORCH_DEVICE)[:, None] >= 7, torch.nan) for x in (k, v)]
    function = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    y = function(q, *spoiled, bias, torch.tensor([7], device=TORCH_DEVICE))
    mask = bias[..., :7].where(q.new_ones(5, 7).tril(2).triu(-1).bool(), -torch.inf)
    expected = functional.scaled_dot_product_attention(
        q, k[:, :, :7], v[:, :, :7], mask, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (q, k, v, bias), grad) for each in (y, expected)))


def test_the_op_follows_pytorchs_rules():
    q, k = leaves((2, 5, 2, 8), (2, 2, 9, 8))
    q = q.detach().transpose(1, 2).requires_grad_()
    torch.library.opcheck(
        torch.ops.dparrays.attention, (q, k, k, None, None, None, True, None, None, "float32", 0.0)
    )


@pytest.mark.parametrize(
    ("dtypes", "precision", "tolerance"),
    [
        (("bfloat16",) * 2, "float32", 1e-2),
        (("float32", "bfloat16"), "float32", 2e-5),
        (("float32",) * 2, "tf32", 1e-4),
    ],
)
def test_other_types_with_keys_that_the_batch_shares(dtypes, precision, tolerance):
    q, k, v = (x.detach() for x in leaves((3, 2, 150, 64), *[(1, 2, 300, 64)] * 2))
    q, (k, v) = (
        q.to(getattr(torch, dtypes[0])),
        (x.to(getattr(torch, dtypes[1])).expand(3, -1, -1, -1) for x in (k, v)),
    )
    y = dpt.attention(q, k, v, precision=precision)
    expected = functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert y.dtype == q.dtype
    assert (y - expected).abs().max() <= tolerance * expected.abs().max()
