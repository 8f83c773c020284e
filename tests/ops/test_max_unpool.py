import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from dparrays.kernels.pooling import gpu_unpooling
from dparrays.lang import kernel
from tests.ops.autograd import assert_values, check_against_pytorch, checked_at_once, seeds, signal
from tests.support import DEVICE, DRAWS, normal, on_device, results_of, viewed


@seeds("first", "last", "reversed", more=12)
def test_every_kernel_matches_pytorch(seed, view, dtype):
    """Windows lie apart, since PyTorch's gradient is wrong where an index repeats."""
    rng = np.random.default_rng(seed)
    for _ in range(DRAWS):
        rank, window = int(rng.integers(1, 4)), int(rng.integers(2, 4))
        size = rng.integers(window, [90, 20, 9][rank - 1], rank).tolist()
        image = torch.tensor(normal(rng, (rng.integers(1, 3), rng.choice([1, 3, 37]), *size)))
        x, indices = getattr(functional, f"max_pool{rank}d")(image, window, return_indices=True)
        options, unpool = {"output_size": size}, getattr(functional, f"max_unpool{rank}d")
        check_against_pytorch(
            dpa.max_unpool,
            lambda x: unpool(x, indices, window, **options),  # noqa: B023
            {"x": x.numpy().astype(dtype)},
            options | {"window": window},
            view,
            constants={"indices": indices.numpy()},
        )


def test_the_last_of_a_repeated_index_wins():
    x, indices = signal([5, 8, 3]), signal([1, 1, 3], "int64")
    assert_values(results_of(dpa.max_unpool, x, indices, 2, stride=1), [0, 8, 0, 3])
    gradients = results_of(dpa.max_unpool_backward, signal([1, 10, 100, 1000]), x, indices, 2, stride=1)
    assert_values([each.x for each in gradients], [0, 10, 1000])
    many = np.arange(5000)
    assert_values(
        results_of(dpa.max_unpool, signal(many), signal(many % 2, "int64"), 1, output_size=2), many[-2:]
    )


@pytest.mark.parametrize(
    ("cells", "values", "gradient"),
    [([2, 1, 5], [0, 8, 5, 0, 0, 3], [3, 2, 6]), ([1, 5, 5], [0, 5, 0, 0, 0, 3], [2, 0, 6])],
)
def test_an_index_may_stray_from_its_own_window(cells, values, gradient):
    x, indices = signal([5, 8, 3]), signal(cells, "int64")
    assert_values(results_of(dpa.max_unpool, x, indices, 2), values)
    found = results_of(dpa.max_unpool_backward, signal(range(1, 7)), x, indices, 2)
    assert_values([each.x for each in found], gradient)


@pytest.mark.parametrize("ascending", [False, True])
def test_scattered_and_repeated_indices_of_one_image_with_channels_last(ascending):
    """A CPU's cores then each write a range of the cells, and skip the blocks of inputs that miss it."""
    rng = np.random.default_rng(0)
    x, indices = normal(rng, (1, 5, 300)), rng.integers(0, 601, (1, 5, 300))
    indices, expected = np.sort(indices) if ascending else indices, np.zeros((1, 5, 601), "float32")
    for (n, c, j), cell in np.ndenumerate(indices):
        expected[n, c, cell] = x[n, c, j]
    for y in results_of(dpa.max_unpool, viewed(x, "last"), on_device(indices), 2, output_size=601):
        np.testing.assert_array_equal(dpa.asnumpy(y), expected)


@pytest.mark.parametrize("view", ["first", "last"])
def test_windows_that_tile_a_volume(view):
    image, window = torch.tensor(normal(np.random.default_rng(0), (2, 5, 4, 9, 14))), (2, 3, 2)
    x, indices = functional.max_pool3d(image, window, return_indices=True)
    check_against_pytorch(
        dpa.max_unpool,
        lambda x: functional.max_unpool3d(x, indices, window),
        {"x": x.numpy()},
        {"window": window},
        view,
        constants={"indices": indices.numpy()},
    )


def test_a_gpus_tiles_need_no_winners_for_poolings_own_indices(monkeypatch):
    """Without claims, settling winners would leave only zeros."""
    monkeypatch.setattr(gpu_unpooling, "claim_cells", _claim_nothing)
    monkeypatch.setattr("dparrays.runtime.operation._programs", {})
    x = signal([5, 8, 3])
    with dpa.use_kernel("gpu"):
        for cells, expected in ([2, 1, 5], [0] * 6), ([1, 2, 5], [0, 5, 8, 0, 0, 3]):
            assert_values([dpa.max_unpool(x, signal(cells, "int64"), 2)], expected)


@kernel
def _claim_nothing(item, indices, winners):
    pass


def test_each_run_of_a_program_looks_for_strays_afresh():
    image = torch.tensor(normal(np.random.default_rng(0), (2, 40, 64, 64)))
    x, own = functional.max_pool2d(image, 2, return_indices=True)
    unpool = dpa.jit(lambda x, indices: dpa.max_unpool(x, indices, 2))
    for indices in (own, own.flip(3), own, own.flip(2), own):
        found = unpool(on_device(x.numpy()), on_device(indices.numpy()))
        np.testing.assert_array_equal(dpa.asnumpy(found), functional.max_unpool2d(x, indices, 2))


@checked_at_once
@pytest.mark.parametrize("index", [-1, 4, 2**32 + 1])
def test_an_index_out_of_range(index):
    x, indices, out = signal([5, 8]), signal([index, 2], "int64"), signal([7] * 4)
    with pytest.raises(
        ValueError, match=f"indices must lie within a channel's 4 output cells, but one is {index}"
    ):
        dpa.max_unpool(x, indices, 2, out=out)
    assert_values([out], [7] * 4)


def test_a_negative_index_of_a_narrow_type_among_many_cells():
    x, indices = signal([5, 8]), np.array([[[-100, 2]]], "int8")
    with pytest.raises(ValueError, match="300 output cells, but one is -100"):
        dpa.max_unpool(x, indices, 2, output_size=300)


@checked_at_once
@pytest.mark.parametrize("family", ["cpu"] * (not DEVICE) + ["gpu", "reference"])
def test_the_kernels_refuse_an_index_whose_low_half_is_in_range(family):
    """A whole program has no check on the host."""
    x, grad = signal([5, 8]), signal([1, 2, 3, 4])
    forward = dpa.jit(lambda x, indices: dpa.max_unpool(x, indices, 2))
    backward = dpa.jit(lambda x, indices: dpa.max_unpool_backward(grad, x, indices, 2).x)
    with dpa.use_kernel(family):
        for function, expected in (forward, [0, 5, 8, 0]), (backward, [2, 3]):
            for index in (-1, 4, 2**32 + 1):
                with pytest.raises(ValueError, match=f"output cells, but one is {index}"):
                    function(x, signal([index, 2], "int64"))
            assert_values([function(x, signal([1, 2], "int64"))], expected)


@checked_at_once
def test_a_program_finds_one_bad_index_anywhere_among_many():
    x, unpool = signal(np.ones(1100)), dpa.jit(lambda x, indices: dpa.max_unpool(x, indices, 1))
    for at, index in (0, -1), (63, 1100), (512, 2**40), (700, -7), (1099, 1100):
        with pytest.raises(ValueError, match=f"output cells, but one is {index}"):
            unpool(x, signal(np.where(np.arange(1100) == at, index, np.arange(1100)), "int64"))


def test_the_default_size_and_other_integers():
    y = dpa.max_unpool(
        signal([5, 8], "uint8"), on_device(np.array([[[0, 2]]], "int16")), 3, stride=2, padding=1
    )
    assert y.dtype == np.float32
    assert_values([y], [5, 0, 8])
