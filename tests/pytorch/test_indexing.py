"""Reading at an index, inside a compiled program."""

import pytest
import torch

import dparrays as dpa
from tests.pytorch.compiling import compiled, randn
from tests.pytorch.support import TORCH_DEVICE

READS = {
    "embedding": lambda x, i: torch.nn.functional.embedding(i, x) + 1,
    "columns": lambda x, i: x.index_select(1, i.flatten()),
    "gather": lambda x, i: x.gather(0, i),
    "negative": lambda x, i: x.T[i - 21],
}


def operands():
    return randn(21, 21), torch.randint(0, 21, (3, 19), generator=torch.Generator().manual_seed(0)).to(
        TORCH_DEVICE
    )


@pytest.mark.parametrize("name", READS)
def test_a_read_is_eagers_and_ours(name):
    fast, (x, index) = compiled(READS[name]), operands()
    torch.testing.assert_close(fast(x, index), READS[name](x, index), rtol=0, atol=0)
    assert not dpa.explain(fast, x, index).left


@pytest.mark.skipif("cuda" in str(TORCH_DEVICE), reason="it would be an assertion on the card, as in eager")
@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("wrong", [-1, 42, 2**40])
def test_an_index_out_of_range_is_an_error_and_nothing_is_lost(name, wrong):
    fast, (x, index) = compiled(READS[name]), operands()
    bad = index.clone()
    bad[-1, -1] = wrong
    with pytest.raises(RuntimeError if name == "gather" else IndexError, match="must lie within its axis"):
        fast(x, bad)
    assert torch.equal(fast(x, index), READS[name](x, index))


def test_an_index_into_empty_rows_is_not_checked_as_in_eager():
    x, index = operands()
    assert compiled(lambda x, i: x[:, :0][i])(x, index + 21).shape == (3, 19, 0)
