"""Group norm over part of an array: lengths, and merged statistics."""

import numpy as np
import pytest

import dparrays as dpa
from tests import oracles
from tests.ops.test_group_norm import autograd
from tests.support import assert_close, check_into_guarded_out, normal, on_device, results_of, viewed


@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize("shape", [(4, 6, 37), (4, 8, 300, 68), (1, 6, 40000)])
def test_what_lies_past_a_length_is_not_read_and_comes_out_zero(shape, view):
    rng = np.random.default_rng(1)
    x, grad, (weight, bias) = normal(rng, shape), normal(rng, shape), normal(rng, (2, shape[1]))
    lengths = [shape[2] // 3, 0, shape[2], 1][: shape[0]]
    y, expected = np.zeros(shape), {"x": np.zeros(shape), "weight": 0, "bias": 0}
    for n, length in enumerate(lengths):
        part = np.s_[n : n + 1, :, :length]
        if length:
            y[part] = oracles.group_norm(x[part], 2, weight, bias)
            found = autograd(grad[part], x[part], 2, weight, bias)
            expected["x"][part] = found.pop("x")
            expected |= {name: expected[name] + values for name, values in found.items()}
        x[n, :, length:] = grad[n, :, length:] = np.nan
    args, options = (viewed(x, view), 2, weight, bias), {"lengths": on_device(np.array(lengths))}
    check_into_guarded_out(dpa.group_norm, args, options, y, "float32", view)
    for gradients in results_of(dpa.group_norm_backward, viewed(grad, view), *args, **options):
        for name, values in expected.items():
            assert_close(getattr(gradients, name), values, context=name)
    counts = dpa.asnumpy(dpa.group_stats(*args[:2], **options).count)
    assert counts[:, 0].tolist() == [x[0, ::2, :length].size for length in lengths]


def test_padding_stays_out_of_the_statistics():
    x = on_device(np.array([[[1, 3, np.nan, np.nan]]], "float32"))
    for y in results_of(dpa.group_norm, x, 1, lengths=[2]):
        assert_close(y.ravel(), [-0.999995, 0.999995, 0, 0])


def test_no_seams_between_tiles():
    tiles = [on_device(np.array([[tile]], "float32")) for tile in ([0, 2], [10, 12])]
    stats = dpa.group_stats(tiles[0], 1).merge(dpa.group_stats(tiles[1], 1))
    for tile, expected in zip(tiles, ([-1.176697, -0.784464], [0.784464, 1.176697]), strict=True):
        assert_close(dpa.group_norm(tile, 1, stats=stats).ravel(), expected)


def test_merging_many_tiles_keeps_a_tiny_spread():
    x = (1000 + normal(np.random.default_rng(2), (2, 4, 500), scale=0.1)).astype("float32")
    stats = dpa.group_stats(on_device(x[..., :0]), 2)
    for tile in np.split(x, [0, 1, 90, 91, 300], 2):
        stats = stats.merge(dpa.group_stats(on_device(tile), 2))
    assert dpa.asnumpy(stats.count).tolist() == [[1000] * 2] * 2
    assert_close(dpa.group_norm(on_device(x), 2, stats=stats), oracles.group_norm(x, 2))


def test_merging_needs_counts_and_like_shapes():
    one, two = np.ones((1, 1), "float32"), np.ones((1, 2), "float32")
    assert dpa.GroupStats(one, one, 3).merge(dpa.GroupStats(5 * one, one, [[1]])).mean.item() == 2
    with pytest.raises(ValueError, match=r"other\.count is None"):
        dpa.GroupStats(one, one, 3).merge(dpa.GroupStats(one, one))
    with pytest.raises(ValueError, match=r"other.*shape"):
        dpa.GroupStats(one, one, 3).merge(dpa.GroupStats(two, two, 3))
