"""Reading and writing at an index, inside a compiled program."""

import pytest
import torch

import dparrays as dpa
from tests.pytorch.compiling import assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

READS = {
    "embedding": lambda x, i: torch.nn.functional.embedding(i, x) + 1,
    "columns": lambda x, i: x.index_select(1, i.flatten()),
    "gather": lambda x, i: x.gather(0, i),
    "negative": lambda x, i: x.T[i - 21],
}
OTHERS = {
    "two arrays": lambda x, i: x[i, i.flip(1) - 21],
    "accumulate": lambda x, i: x.index_put((i[0],), x[:19], accumulate=True),
    "mask": lambda x, i: x.index_put((x[0] > 0,), x.new_tensor(7.0)).tril(2),
    "cumsum": lambda x, i: [(i > 9).cumsum(1), x.roll((3, -25), (0, 1))],
    "argmax": lambda x, i: [*x.max(1), x.argmin()],
    "index_add": lambda x, i: x.index_add(1, i[0], x[:, :19], alpha=3),
    "index_fill": lambda x, i: x.index_fill(0, i[0] - 21, 5),
    "scatter": lambda x, i: [x.scatter(1, i[:, :1], x * 2), x.scatter(0, i, 2.0), x.scatter_add(0, i, x)],
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i, x.T, "amax"),
    "products": lambda x, i: [x.cumprod(0), x.prod(1), x.std(0), *torch.var_mean(x, 1), x.roll(5), x @ x[0]],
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


@pytest.mark.parametrize("name", OTHERS if FULL else [*OTHERS][:5])
def test_another_use_of_indices_is_eagers_and_ours(name):
    fast, (x, index) = compiled(OTHERS[name]), operands()
    assert_same(fast(x, index), OTHERS[name](x, index))
    assert not dpa.explain(fast, x, index).left


def update(cache, count, new):
    before = cache[0].clone()
    cache.index_copy_(1, count + torch.arange(2, device=count.device), new * 2)
    count += 2
    return before


def test_a_cache_is_updated_in_place():
    fast, new = compiled(update), randn(21, 2)
    ours, theirs = (
        [torch.ones(21, 21, device=TORCH_DEVICE), torch.tensor(3, device=TORCH_DEVICE)] for _ in "ab"
    )
    for _ in range(2):
        assert_same([fast(*ours, new), *ours], [update(*theirs, new), *theirs])
    assert ours[0]._version
    assert not any(
        "copy float32[21, 21]" in launch.operation for launch in dpa.explain(fast, *ours, new).launches
    )


def test_inputs_that_only_later_overlap_see_each_others_writes():
    def function(a, b):
        a += 1
        return b * 2

    fast, ours = compiled(function), randn(12)
    fast(randn(8), randn(8))
    theirs = ours.clone()
    torch.testing.assert_close([fast(ours[:8], ours[4:]), ours], [function(theirs[:8], theirs[4:]), theirs])


def test_an_input_that_overlaps_a_written_one_is_read_first():
    def shift(target, source):
        target.copy_(source * 2)

    fast, x = compiled(shift), randn(4100)
    fast(randn(4000), randn(4000))
    expected = torch.cat([x[:100], x[:4000] * 2])
    fast(x[100:], x[:4000])
    assert torch.equal(x, expected)


def test_what_pytorch_views_of_an_input_keeps_the_old_values():
    def function(x):
        old = x.unfold(0, 2, 2).clone()
        x.mul_(3)
        return old * x.sum()

    x = randn(64)
    twin = x.clone()
    assert_same([compiled(function)(x), x], [function(twin), twin])
