"""What every operation promises about layouts, kinds of array, `out` and repeatability."""

import inspect
import pickle

import numpy as np
import pytest

import dparrays as dpa
from tests import oracles
from tests.support import DEVICE, assert_close, kernels_for, normal, on_device, results_of, viewed

rng = np.random.default_rng(0)
X, WEIGHT = normal(rng, (2, 16, 5, 6)), normal(rng, (16, 16, 2, 2))
IMAGE_CALLS = {
    "conv_transpose": lambda x, **k: dpa.conv_transpose(x, WEIGHT, stride=(2, 2), padding=(1, 0), **k),
    "group_norm": lambda x, **k: dpa.group_norm(x, 4, **k),
    "avg_unpool": lambda x, **k: dpa.avg_unpool(x, (2, 2), stride=(1, 2), **k),
}
EXPECTED = {
    "conv_transpose": oracles.conv_transpose(
        X, WEIGHT, None, stride=(2, 2), before=(1, 0), size=(8, 12), dilation=(1, 1), groups=1
    ),
    "group_norm": oracles.group_norm(X, 4),
    "avg_unpool": oracles.avg_unpool(X, (2, 2), stride=(1, 2), padding=[(0, 0)] * 2, size=(6, 12)),
}
each_operation = pytest.mark.parametrize("op", IMAGE_CALLS)


@each_operation
@pytest.mark.parametrize(
    ("layout", "axes"),
    [
        ("bfyx", (0, 1, 2, 3)),
        ("channels_last", (0, 2, 3, 1)),
        ("NHWC", (0, 2, 3, 1)),
        ("yxfb", (2, 3, 1, 0)),
        ("fyxb", (1, 2, 3, 0)),
        ("ncwh", (0, 1, 3, 2)),
    ],
)
def test_the_result_has_the_axes_of_x(op, layout, axes):
    y = IMAGE_CALLS[op](on_device(np.ascontiguousarray(X.transpose(axes))), layout=layout)
    assert y.flags.c_contiguous
    assert_close(y, EXPECTED[op].transpose(axes))


@each_operation
@pytest.mark.parametrize(
    ("view", "axes"), [("last", (0, 2, 3, 1)), ("yxfb", (2, 3, 1, 0)), ("padded", (0, 1, 2, 3))]
)
def test_the_result_has_the_memory_order_of_x(op, view, axes):
    assert IMAGE_CALLS[op](viewed(X, view)).transpose(axes).flags.c_contiguous


@each_operation
def test_numpy_in_gives_numpy_out(op):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(X.shape)
    for x in (X, X.astype(">f4"), unaligned, X[..., ::-1].copy()[..., ::-1]):
        y = IMAGE_CALLS[op](x)
        assert type(y) is np.ndarray
        assert_close(y, EXPECTED[op], "float32")
    out = np.full((*y.shape, 2), np.nan, ">f4")
    IMAGE_CALLS[op](X, out=out[..., 0])
    assert_close(out[..., 0], EXPECTED[op])
    assert np.isnan(out[..., 1]).all()


@each_operation
def test_broadcast_input_and_empty_batch(op):
    x = on_device(X)
    assert IMAGE_CALLS[op](x[:0]).shape == (0, *EXPECTED[op].shape[1:])
    assert_close(IMAGE_CALLS[op](np.broadcast_to(X[:1], X.shape)), EXPECTED[op][[0, 0]])


@each_operation
def test_out_may_have_another_type(op):
    out = on_device(np.empty(EXPECTED[op].shape, "float16"))
    assert_close(IMAGE_CALLS[op](on_device(X), out=out), EXPECTED[op])


@each_operation
@pytest.mark.parametrize("shift", [0, 7, X.size - 1])
def test_out_may_overlap_x(op, shift):
    expected = EXPECTED[op]
    memory = on_device(np.r_[X.ravel(), np.zeros(expected.size, "float32")])
    x = memory[: X.size].reshape(X.shape)
    out = memory[shift : shift + expected.size].reshape(expected.shape)
    assert_close(IMAGE_CALLS[op](x, out=out), expected)


@each_operation
def test_results_repeat_bit_for_bit(op):
    x = on_device(np.tile(X, (3, 1, 9, 9)))
    assert len({dpa.asnumpy(IMAGE_CALLS[op](x)).tobytes() for _ in range(5)}) == 1


def test_parameters_may_be_lists_or_of_any_float_type():
    weight, bias = normal(rng, 16, "float16"), list(range(16))
    y = dpa.group_norm(on_device(X), 4, on_device(weight), bias)
    assert y.dtype == "float32"
    assert_close(y, oracles.group_norm(X, 4, weight, bias))


@pytest.mark.parametrize("shape", [(16, 16, 2, 2), (16, 1, 2, 2)])
def test_frozen_weights_are_snapshots_for_every_kernel(shape):
    weight, groups = on_device(normal(rng, shape)), 16 // shape[1]
    frozen, x = dpa.freeze(weight), viewed(X, "last")
    cases = [{"stride": 2, "groups": groups}, {"stride": 2, "padding": 1, "groups": groups}]
    expected = [dpa.asnumpy(dpa.conv_transpose(x, weight, **options)) for options in cases]
    weight[...] = 0
    for snapshot in (frozen, frozen, pickle.loads(pickle.dumps(frozen))):
        for options, values in zip(cases, expected, strict=True):
            for y in results_of(dpa.conv_transpose, x, snapshot, **options):
                assert_close(y, values)


def test_a_backward_function_takes_the_forward_ones_arguments():
    x = np.arange(4, dtype="float32")
    assert list(inspect.signature(dpa.rms_norm_backward).parameters)[:4] == ["grad", "x", "weight", "axis"]
    for args, kwargs, message in [
        ((x,), {}, "missing a required argument: 'x'"),
        ((x, x), {"out": x}, "unexpected keyword argument 'out'"),
        ((x, x), {"x": x}, "multiple values for argument 'x'"),
        ((x, x, None, -1), {}, "too many positional arguments"),
    ]:
        with pytest.raises(TypeError, match=f"rms_norm_backward.*{message}"):
            dpa.rms_norm_backward(*args, **kwargs)


def test_frozen_lstm_weights():
    x, weights = on_device(normal(rng, (3, 5, 8))), normal(rng, (2, 2, 32, 8))
    frozen, expected = list(map(dpa.freeze, weights)), dpa.asnumpy(dpa.lstm(x, *weights)[0])
    for name in 2 * kernels_for(dpa.lstm, x, *frozen):
        with dpa.use_kernel(name):
            assert_close(dpa.lstm(x, *frozen)[0], expected)


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), "f2", float])
def test_a_type_may_be_spelled_as_numpy_allows(dtype):
    with dpa.use_kernel("reference"):
        assert dpa.group_norm(on_device(X), 4, dtype=dtype).dtype == np.dtype(dtype)


def test_asarray_converts_the_type():
    x = dpa.asarray(np.array([1, 200], "uint8"), DEVICE, dtype=np.float32)
    assert dpa.asarray(x, dtype="float32") is x
    for converted, dtype in (x, "float32"), (dpa.asarray(x, dtype="int16"), "int16"):
        np.testing.assert_array_equal(dpa.asnumpy(converted), np.array([1, 200], dtype), strict=True)
    for dtype in "text", str, 3:
        with pytest.raises(TypeError, match="dtype must be a type of numbers"):
            dpa.asarray(x, dtype=dtype)


def test_asarray_takes_a_usm_type_for_dpnp_arrays():
    with pytest.raises(ValueError, match="usm_type must be one of"):
        dpa.asarray([1.0], DEVICE, usm_type="pinned")
    if (DEVICE or "").startswith("cuda"):
        with pytest.raises(ValueError, match="usm_type is for dpnp arrays"):
            dpa.asarray([1.0], DEVICE, usm_type="shared")
        return
    x = dpa.asarray([1, 2], DEVICE, dtype="float32", usm_type="shared")
    assert dpa.asarray(x, usm_type="shared") is x
    assert [a.usm_type for a in (dpa.activate(x), dpa.asarray(x, usm_type="host"))] == ["shared", "host"]


@pytest.mark.parametrize("wrap", [np.array, lambda sizes: tuple(np.array(sizes))])
def test_options_are_told_apart_by_value_however_they_print(wrap):
    x = on_device(np.ones((1, 1, 4, 4, 4), "float32"))
    with np.printoptions(threshold=0, edgeitems=1, formatter={"all": lambda _: "?"}):
        shapes = [dpa.avg_pool(x, wrap(window)).shape for window in ([2, 2, 2], [2, 4, 2])]
    assert shapes == [(1, 1, 2, 2, 2), (1, 1, 2, 1, 2)]
