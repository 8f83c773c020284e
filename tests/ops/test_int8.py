"""Weights that are frozen as int8, in plain calls."""

import pickle
import re
import tracemalloc

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.backends.cuda.binaries import awaiting, fetch_ptx
from tests.backends.imagined import HOPPER, ImaginedPlace, run_on
from tests.support import (
    DEVICE,
    FULL,
    ROOT,
    TOLERANCES,
    assert_close,
    error,
    kernels_for,
    normal,
    on_device,
    viewed,
)


def rounded(weight):
    """What the manual says is left of a matrix, in float64."""
    blocks = np.split(np.asarray(weight, float), range(64, weight.shape[1], 64), axis=1)
    steps = [np.abs(block).max(axis=1, keepdims=True) / 127 for block in blocks]
    return np.hstack([np.rint(b / np.where(s, s, 1)) * s for b, s in zip(blocks, steps, strict=True)])


def uneven(rng, shape, dtype="float32"):
    """Neighbouring blocks differ in scale, and no value lies near a tie."""
    whole = rng.integers(-126, 127, shape) + rng.uniform(-0.3, 0.3, shape)
    whole[:, ::64] = 127
    scales = rng.uniform(0.1, 1, (shape[0], shape[1] // 64 + 1)).repeat(64, axis=1)[:, : shape[1]]
    return (whole * scales / 512).astype(dtype)


def check_kernels(op, args, options, expected):
    for name in kernels_for(op, *args, **options):
        with dpa.use_kernel(name):
            found = op(*args, **options)
        assert found.dtype == args[0].dtype
        is_16_bits = name in ("cpu_tiles", "gpu_hopper") and found.dtype == "float32"  # its activations
        assert error(found, expected) <= (3e-3 if is_16_bits else TOLERANCES[found.dtype.name]), name


SHAPES = [(1, 70, 200), (1, 33, 9300), (3, 70, 136), (19, 70, 200), (7, 70, 128)]
WIDER = [
    (r, n, k) for r in (1, 2, 5, 16, 30, 130) for n, k in ((1, 1), (1, 130), (67, 1), (48, 576), (130, 77))
]


def check_layer(rows, outputs, inputs, dtype):
    rng = np.random.default_rng(rows)
    weight, x = uneven(rng, (outputs, inputs), dtype), normal(rng, (rows, inputs), dtype)
    bias, residual = normal(rng, outputs, dtype), normal(rng, (rows, outputs), dtype)
    expected = np.maximum(x @ rounded(weight).T + bias + residual, 0)
    options = {"residual": on_device(residual), "activation": "relu"}
    check_kernels(dpa.linear, (viewed(x), dpa.freeze(weight, "int8"), bias), options, expected)


@pytest.mark.parametrize("shape", SHAPES + WIDER * FULL)
def test_every_kernel_multiplies_by_the_rounded_weight(shape):
    check_layer(*shape, "float32")


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(
    "shape",
    [(1, 70, 208), (7, 70, 208), (27, 70, 592), (13, 2900, 1040), (40, 64, 8712), *WIDER]
    if FULL or DEVICE
    else [(1, 70, 208)],
)
def test_other_types(shape, dtype):
    check_layer(*shape, dtype)


@pytest.mark.skipif(bool(DEVICE), reason="only of the CPU")
@pytest.mark.parametrize("shape", SHAPES + WIDER if FULL else SHAPES[:1])
def test_the_tiles_of_avx2(shape, pretend, monkeypatch):
    pretend(vector_bytes=32)
    monkeypatch.setattr("tests.support.FAMILY", "cpu")
    check_layer(*shape, "float32")


@pytest.mark.parametrize("shape", [(1, 200, 136), (19, 200, 70), *WIDER * FULL])
def test_matmul_uses_it_transposed(shape):
    rng, (rows, outputs, inputs) = np.random.default_rng(0), shape
    weight, x = uneven(rng, (inputs, outputs)), normal(rng, (rows, inputs))
    frozen = dpa.freeze(weight, "int8")
    check_kernels(dpa.matmul, (on_device(x), frozen), {}, x @ rounded(weight))
    vector = normal(rng, outputs)
    assert_close(dpa.matmul(frozen, on_device(vector)), rounded(weight) @ vector)


def test_other_operations_see_its_floats():
    rng = np.random.default_rng(0)
    weight, x, grad = uneven(rng, (70, 200)), normal(rng, (3, 200)), normal(rng, (3, 70))
    frozen = dpa.freeze(weight, "int8")
    assert (frozen.shape, frozen.dtype) == (weight.shape, weight.dtype)
    assert_close(np.asarray(frozen), rounded(weight))
    assert_close(
        dpa.linear_backward(on_device(grad), on_device(x), frozen, wrt=["x"]).x, grad @ rounded(weight)
    )
    assert not frozen._forms


@pytest.mark.parametrize("rows", [1, 19])
def test_blocks_keep_their_digits_at_any_magnitude(rows):
    rng = np.random.default_rng(0)
    sizes = 10.0 ** np.linspace(-30, 30, 70)[:, None]
    weight, x = np.float32(uneven(rng, (70, 200)) * sizes), normal(rng, (rows, 200))
    weight[5], weight[6, 64:128] = 0, 0
    found = dpa.asnumpy(dpa.linear(on_device(x), dpa.freeze(weight, "int8")))
    assert error(found / sizes.T, x @ (rounded(weight) / sizes).T) < 3e-3
    assert not found[:, 5].any()


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, np.finfo("float32").max])
def test_a_matrix_that_no_scale_can_stand_for_stays_as_it_is(special):
    weight = normal(np.random.default_rng(0), (3, 100))
    weight[1, 70] = special
    np.testing.assert_array_equal(np.asarray(dpa.freeze(weight, "int8")), weight)


@pytest.mark.parametrize("rows", [3, 19])
def test_nan_and_infinity_in_x_stay_in_their_rows(rows):
    rng = np.random.default_rng(0)
    weight, x = uneven(rng, (70, 136)), normal(rng, (rows, 136))
    x[0, 135], x[1, 64] = np.nan, -np.inf
    found = dpa.asnumpy(dpa.linear(on_device(x), dpa.freeze(weight, "int8")))
    assert np.isnan(found[0]).all()
    assert (found[1] == -np.inf).all()
    assert error(found[2:], x[2:] @ rounded(weight).T) < 3e-3


@pytest.mark.parametrize("shape", [(), (70,), (4, 3, 3, 3), (0, 70), (70, 0)])
def test_what_is_no_matrix_stays_as_it_is(shape):
    weight = np.asarray(normal(np.random.default_rng(0), shape))
    np.testing.assert_array_equal(np.asarray(dpa.freeze(weight, "int8")), weight)


def test_no_rows():
    assert dpa.linear(np.ones((0, 70), "float32"), dpa.freeze(np.ones((3, 70), "float32"), "int8")).shape == (
        0,
        3,
    )


def test_bfloat16_is_widened_as_pytorch_rounds():
    weight = torch.tensor(uneven(np.random.default_rng(0), (5, 100))).bfloat16()
    values, scales, dtype = dpa.freeze(weight, "int8").__reduce__()[1]
    expected = torch.tensor(values * scales.repeat(64, axis=1)[:, :100]).bfloat16()
    found = dpa.arrays.host_reals(dpa.freeze(weight, "int8"), dtype)
    np.testing.assert_array_equal(found, expected.float())
    assert error(found, weight.float()) < 1e-2


def test_it_takes_at_most_three_tenths_of_float32_and_no_call_adds_to_that():
    rng = np.random.default_rng(0)
    weight = normal(rng, (6000, 200))  # large, since other threads' objects are traced too
    tracemalloc.start()
    frozen = dpa.freeze(weight, "int8")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(held, len(pickle.dumps(frozen))) < 0.3 * weight.nbytes
    for rows in (1, 19):
        dpa.linear(on_device(normal(rng, (rows, 200))), frozen)
    uploads = {"as int8", "as float32"} if DEVICE else set()
    assert {form for each in (frozen, *frozen.parts) for _, form in each._forms} <= uploads


def test_freezing_again_and_bad_modes():
    weight = uneven(np.random.default_rng(0), (5, 100))
    frozen = dpa.freeze(dpa.freeze(weight), "int8")
    assert_close(np.asarray(frozen), rounded(weight))
    assert dpa.freeze(frozen) is dpa.freeze(frozen, "int8") is frozen
    with pytest.raises(ValueError, match="mode must be None or 'int8', not 'int4'"):
        dpa.freeze(weight, "int4")
    with pytest.raises(TypeError, match="mode must be None or 'int8'"):
        dpa.freeze(weight, np.int8)
    with pytest.raises(ValueError, match=r"weight must be \(outputs, 7\)"):
        dpa.linear(np.ones(7, "float32"), frozen)


def test_a_stored_weight_loads():
    stored = pickle.loads((ROOT / "tests/stored/int8-weight.pickle").read_bytes())
    for frozen in (stored["frozen"], pickle.loads(pickle.dumps(stored["frozen"]))):
        assert "int8" in repr(frozen)
        assert_close(np.asarray(frozen), rounded(stored["weight"]))
    kind, (values, scales, dtype) = frozen.__reduce__()
    with pytest.raises(ValueError, match="do not suit values"):
        kind(values, scales[:, :1], dtype)


@pytest.mark.skipif(bool(DEVICE), reason="needs no device")
@pytest.mark.parametrize(("rows", "instruction"), [(1, "shfl"), (8, "mma.sync"), (99, "st.global.v4")])
def test_nvidias_kernels_load_whole_words(rows, instruction, monkeypatch):
    place = run_on(ImaginedPlace(HOPPER), monkeypatch)
    dpa.linear(np.ones((rows, 576), "float16"), dpa.freeze(np.ones((576, 576), "float16"), "int8"))
    launch = place.launches[0]
    code = fetch_ptx(launch).code.decode()
    assert instruction in code
    before, after = awaiting(fetch_ptx(launch)).decode().split("griddepcontrol.wait;")
    assert not re.search(r"\b(ld\.(?!param)|st\.|bra|call)", before.partition(".entry")[2])
    assert "launch_dependents" in after
    assert not [word for word in ("ld.global.u8", "ld.global.s8", ".local") if word in code]
