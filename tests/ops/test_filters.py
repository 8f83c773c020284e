"""Convolution as an image filter: borders, plain kernels, layouts without a batch or channels, integers."""

import numpy as np
import pytest
import scipy
import torch

import dparrays as dpa
from dparrays.runtime import operation
from tests.ops.autograd import assert_values, check_against_pytorch, finished, seeds, signal
from tests.support import DRAWS, FULL, PLANNED_AS_GPU, assert_close, normal, on_device, results_of

BORDERS = ("reflect", "symmetric", "edge", "wrap")


def padded(x, padding, border):
    """`numpy.pad` with autograd."""
    for axis, pair in enumerate(padding, 2):
        x = x.index_select(axis, torch.tensor(np.pad(np.arange(x.shape[axis]), pair, border)))
    return x


@seeds("first", "last", more=30)
def test_every_kernel_matches_numpys_borders(seed, view, dtype):
    """Odd seeds have a plain filter, and even ones a dense weight."""
    rng, wide = np.random.default_rng(seed), seed > 9
    rank, activation = int(rng.integers(1, 4)) if wide else 2, "silu" if wide and seed % 4 < 2 else None
    window = rng.integers(1, 5, rank) if wide else np.array([3, 3])
    options = {name: rng.integers(1, 4 if wide else 2, rank).tolist() for name in ("stride", "dilation")}
    channels, groups = (8, 8) if seed % 2 else (6, 1 + wide)

    def oracle(x, weight, bias, residual=None):
        weight = weight.expand(channels, 1, *window) if seed % 2 else weight
        y = getattr(torch, f"conv{rank}d")(padded(x, padding, border), weight, bias, groups=groups, **options)
        return finished(y, residual, activation)

    for draw in range(DRAWS + 1):
        border, padding = BORDERS[draw % 4], rng.integers(0, 3 if draw % 3 else 12, (rank, 2)).tolist()
        least = np.maximum((window - 1) * options["dilation"] + 1 - np.sum(padding, 1), 1)
        shape = window if seed % 2 else (channels, channels // groups, *window)
        arrays = {"x": normal(rng, (2, channels, *least + rng.integers(0, 9, rank)), dtype)}
        arrays |= {"weight": normal(rng, shape, dtype, 0.3), "bias": normal(rng, channels, dtype)}
        if activation:
            result = oracle(**{name: torch.tensor(a).double() for name, a in arrays.items()})
            arrays["residual"] = normal(rng, tuple(result.shape), dtype)
        more = {"padding": padding, "padding_mode": border, "groups": groups, "activation": activation}
        check_against_pytorch(dpa.conv, oracle, arrays, options | more, view)


@pytest.mark.parametrize(
    ("border", "expected"),
    [
        ("wrap", [[213, 321, 132], [546, 654, 465]]),
        ("circular", [[213, 321, 132], [546, 654, 465]]),
        ("reflect", [[212, 321, 232], [545, 654, 565]]),
        ("replicate", [[211, 321, 332], [544, 654, 665]]),
    ],
)
def test_borders_lie_on_the_right_axis(border, expected):
    x, options = signal([[1, 2, 3], [4, 5, 6]]), {"padding": (0, 1), "padding_mode": border}
    weight = np.array([[[[1, 10, 100]]]], "float32")
    assert_values([dpa.conv(x, weight, **options)], expected)
    if border == "reflect":
        assert_values([dpa.conv_backward(x * 0 + 1, x, weight, wrt=("x",), **options).x], [11, 212, 110] * 2)


def test_a_border_takes_no_copy_of_x(monkeypatch):
    plans = []
    monkeypatch.setattr(operation, "_programs", {})
    monkeypatch.setattr(
        operation, "Program", lambda call, *_: plans.append(call.plan) or pytest.fail("planned")
    )
    x = on_device(np.zeros((1024, 1024), "float32"))
    for padding, stride, mode in (4, 1, "wrap"), (2**31, 2**31, "wrap"), (2**31, 2**31, "zeros"):
        with pytest.raises(pytest.fail.Exception):
            dpa.conv(
                x, np.ones((9, 9), "float32"), stride=stride, padding=padding, padding_mode=mode, layout="hw"
            )
    near, far, without_border = (plan.scratch_bytes + len(plan.tables) for plan in plans)
    assert near < x.nbytes / 4
    # At such a stride a GPU takes its product, which copies x with any padding.
    assert far < x.nbytes / 4 + without_border * PLANNED_AS_GPU


@pytest.mark.parametrize("dtype", ["int64", "uint8", "uint32"])
def test_full_padding_with_integer_weights(dtype):
    x, kernel = np.array([1, 2, 3, 4], "float32"), np.array([1, 10, 100], dtype)
    for weight in kernel, on_device(kernel), dpa.freeze(kernel):
        assert_values(
            [dpa.conv(on_device(x), weight, padding="full", layout="w")], np.convolve(x, kernel[::-1])
        )


def test_a_stream_takes_a_plain_signal_and_filter():
    x, stream = (
        on_device(np.arange(7, dtype="float32")),
        dpa.ConvStream([1, 10, 100], padding="full", layout="w"),
    )
    parts = map(dpa.asnumpy, (stream.push(x[:3]), stream.push(x[3:]), stream.flush()))
    assert_values([np.concatenate(list(parts))], np.convolve(range(7), [100, 10, 1]))


CALLS = {
    "conv": lambda x, **k: dpa.conv(x, np.arange(9.0, dtype="float32").reshape(3, 3), **k),
    "conv_transpose": lambda x, **k: dpa.conv_transpose(x, np.eye(2, dtype="float32"), stride=2, **k),
    "avg_pool": lambda x, **k: dpa.avg_pool(x, 2, **k),
    "max_pool": lambda x, **k: dpa.max_pool(x, 2, **k),
    "batch_norm": dpa.batch_norm,
    "resize": lambda x, **k: dpa.resize(x, scale=2, **k),
    "group_norm": lambda x, **k: dpa.group_norm(x, 1, **k),
}


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize(
    ("layout", "shape", "shown"),
    [
        ("hw", (1, 1, 6, 7), lambda a: a[0, 0]),
        ("hwc", (1, 3, 6, 7), lambda a: a[0].transpose(1, 2, 0)),
        ("xby", (3, 1, 6, 7), lambda a: a[:, 0].transpose(2, 0, 1)),
    ],
)
def test_a_layout_may_leave_out_the_batch_and_channels(op, layout, shape, shown):
    x = normal(np.random.default_rng(0), shape)
    with dpa.use_kernel("reference"):
        y = CALLS[op](on_device(shown(x).copy()), layout=layout)
        assert y.flags.c_contiguous
        assert_close(y, shown(dpa.asnumpy(CALLS[op](on_device(x)))))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"] if FULL else ["uint8"])
def test_integer_images_give_float32(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    image = rng.integers(limits.min, limits.max, (9, 16, 3), dtype, endpoint=True)
    x, wide = on_device(image), torch.tensor(image.astype(float)).permute(2, 0, 1)[None]
    kernel, dense = rng.integers(-3, 4, (3, 3)), normal(rng, (8, 3, 3, 3))
    around = padded(wide, [(1, 1)] * 2, "reflect")
    options = {"padding": "same", "padding_mode": "reflect", "layout": "hwc"}
    for results, expected in [
        (
            results_of(dpa.conv, x, kernel, **options),
            torch.conv2d(around, torch.tensor(kernel).double().expand(3, 1, 3, 3), groups=3),
        ),
        ([dpa.conv(x, dense, **options)], torch.conv2d(around, torch.tensor(dense).double())),
        ([dpa.avg_pool(x, 2, layout="hwc")], torch.nn.functional.avg_pool2d(wide, 2)),
        ([dpa.activate(x, ("linear", 0.5, 0))], wide / 2),
    ]:
        for y in results:
            assert y.dtype == np.float32
            assert_close(y, expected[0].permute(1, 2, 0))
    np.testing.assert_array_equal(
        dpa.asnumpy(dpa.reorder(x, "hwc", "chw")), image.transpose(2, 0, 1), strict=True
    )


def test_scipys_filters_are_what_the_migration_page_says():
    """Kernels of even length show on which side the odd cell of padding lies."""
    rng = np.random.default_rng(0)
    image, kernel = normal(rng, (2, 4, 6))
    modes = {
        "reflect": "symmetric",
        "mirror": "reflect",
        "nearest": "edge",
        "wrap": "wrap",
        "constant": "zeros",
    }
    with dpa.use_kernel("reference"):
        for theirs, ours in modes.items():
            y = dpa.conv(
                on_device(image), kernel[:, 1:], padding="same_lower", padding_mode=ours, layout="hw"
            )
            assert_close(y, scipy.ndimage.correlate(image, kernel[:, 1:], mode=theirs))
        for theirs, ours in {"full": "full", "same": "same_lower", "valid": "valid"}.items():
            y = dpa.conv(on_device(image.ravel()), kernel[0, ::-1], padding=ours, layout="w")
            assert_close(y, scipy.signal.convolve(image.ravel(), kernel[0], theirs))
