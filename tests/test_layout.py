import numpy as np
import pytest

from dparrays.layout import Layout, Tensor, memory_order, merge_axes


def addresses(tensor):
    return np.array([np.dot(at, tensor.strides) for at in np.ndindex(*tensor.shape)], int)


def random_tensors():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape, strides = rng.integers(1, 4, 3).tolist(), rng.integers(-7, 8, 3).tolist()
        yield Tensor("a", "float32", tuple(shape), tuple(strides))


def test_span_and_self_overlap_agree_with_enumeration():
    for tensor in random_tensors():
        found = addresses(tensor)
        assert tensor.span() == (found.min(), found.max() + 1)
        assert tensor.overlaps_itself() == (len(set(found)) < len(found))


def test_merging_axes_keeps_elements_paired():
    for tensor in random_tensors():
        pair = [tensor.reshaped(tensor.shape), tensor]
        before, after = (
            sorted(zip(*map(addresses, views), strict=True)) for views in (pair, merge_axes(*pair))
        )
        assert before == after
    assert merge_axes(tensor.reshaped((2, 1, 3)))[0].shape == (6,)


@pytest.mark.parametrize(
    ("shape", "strides", "order"),
    [
        ((2, 3, 4, 5), (60, 1, 15, 3), (0, 2, 3, 1)),
        ((1, 3, 1, 5), (0, 1, 0, 3), (0, 2, 3, 1)),  # axes of size 1 may grow in a result
        ((2, 3, 1, 1), (3, 1, 1, 1), (0, 1, 2, 3)),
        ((2, 3, 4, 5), (0, 20, -5, 1), (0, 1, 2, 3)),
    ],
)
def test_memory_order(shape, strides, order):
    assert memory_order(Tensor("a", "float32", shape, strides), (0, 2, 3, 1)) == order


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        (None, (0, 1, 2)),
        ("NWC", (0, 2, 1)),
        ("hwcn", (3, 2, 0, 1)),
        ("bfzyx", (0, 1, 2, 3, 4)),
        ("channels_last", (0, 1)),
    ],
)
def test_layout_names(name, axes):
    assert Layout.parse(name, len(axes)).axes == axes
