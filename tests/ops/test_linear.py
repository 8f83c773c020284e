import math

import numpy as np
import pytest
from torch.nn import functional

import dparrays as dpa
from dparrays import lang
from dparrays.kernels.blocks.gemm.gpu.hopper.results import gelu_for_halves, gelu_slope_for_halves
from tests.backends.imagined import HOPPER, ImaginedPlace, run_on
from tests.ops.autograd import assert_values, check_against_pytorch, finished, seeds
from tests.support import (
    DEVICE,
    DRAWS,
    FULL,
    PLANNED_AS_GPU,
    Guarded,
    assert_close,
    kernels_for,
    normal,
    on_device,
)


@seeds("first", "padded")
def test_every_kernel_matches_pytorch(seed, view, dtype):
    rng, activation = np.random.default_rng(seed), [None, "gelu"][seed % 2]

    def oracle(x, weight, bias=None, residual=None):
        return finished(functional.linear(x, weight, bias), residual, activation)

    for draw in range(DRAWS):
        leading, (inputs, outputs) = rng.integers(1, 12, (2, 0, 3, 1)[draw % 4]), rng.integers(1, 150, 2)
        arrays = {
            "x": normal(rng, (*leading, inputs), dtype),
            "weight": normal(rng, (outputs, inputs), dtype, inputs**-0.5),
        }
        if activation:
            arrays |= {
                "bias": normal(rng, outputs, dtype),
                "residual": normal(rng, (*leading, outputs), dtype),
            }
        check_against_pytorch(dpa.linear, oracle, arrays, {"activation": activation}, view)


def test_a_frozen_weight_and_an_out_that_is_x():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (3, 5, 40)), normal(rng, (40, 40))
    given = on_device(x.copy())
    assert_close(dpa.linear(given, dpa.freeze(weight), out=given), x.astype(float) @ weight.T)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_axes(rows, inputs, outputs):
    x, weight, bias = (on_device(np.ones(s, "float32")) for s in ((rows, inputs), (outputs, inputs), outputs))
    y = dpa.linear(x, weight, bias)
    assert_values([y], np.ones((rows, outputs)))
    gradients = dpa.linear_backward(y, x, weight, bias)
    assert_values([gradients.x], np.zeros((rows, inputs)))
    assert_values([gradients.weight], np.zeros((outputs, inputs)))
    assert_values([gradients.bias], [rows] * outputs)


THIN = [
    (1, 400_000, 1),
    (3000, 50, 1),
    (50, 3000, 1),
    (1, 700, 37),
    (2, 40_000, 3),
    (1, 90, 300),
    (9, 350_001, 5),
]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), THIN if FULL or DEVICE else THIN[::2] + THIN[-1:])
def test_thin_and_deep_products(rows, inputs, outputs, transposed):
    rng = np.random.default_rng(0)
    x, weight = (
        normal(rng, (rows, inputs)) + 1,
        normal(rng, (outputs, inputs), scale=inputs**-0.5) + 1 / inputs,
    )
    bias, residual = normal(rng, outputs), normal(rng, (rows, outputs))
    expected = np.abs(x.astype(float) @ weight.T + bias + residual)
    arguments = (*(on_device(m.T.copy()).T if transposed else on_device(m) for m in (x, weight)), bias)
    options = {"residual": on_device(residual), "activation": "abs"}
    names = [name for name in kernels_for(dpa.linear, *arguments, **options) if name != "reference"]
    assert dpa.explain(dpa.linear, *arguments, **options).chosen.endswith("thin")
    for name in names if rows > 1 < outputs else [name for name in names if name.endswith("thin")]:
        out = Guarded(np.full(expected.shape, np.nan, "float32"), "padded")
        with dpa.use_kernel(name):
            assert_close(dpa.linear(*arguments, **options, out=out.array), expected, context=name)
        out.assert_guards_intact()


@pytest.mark.skipif(bool(DEVICE), reason="it only plans")
@pytest.mark.parametrize("matrix", [(100_000, 50), (50, 100_000), (4096, 4096), (1, 4_000_000)], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_matrix_times_a_vector_fills_a_gpu_and_copies_neither(matrix, order, step, monkeypatch):
    place = run_on(ImaginedPlace(HOPPER), monkeypatch)
    x, vector = np.empty(matrix, "float32", order), np.empty((1, matrix[1]), "float32")
    dpa.linear(*(x, vector)[::step])
    assert place.launches[0].groups >= HOPPER.compute_units
    assert {"x", "weight"} <= {tensor.buffer for tensor in place.launches[0].tensors}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_thin_products_keep_infinities_apart_and_do_not_drift(rows, transposed):
    """Their last vectors and tiles are partly empty, and must not multiply what they repeat."""
    x, weight = np.full((rows, 30_001), 0.1, "float32"), np.ones((19, 30_001), "float32")
    weight[-1, -1], weight[3, 0] = np.inf, np.nan
    expected = np.broadcast_to(weight.sum(1, float) / 10, (rows, 19))
    for family in ["cpu", "gpu"][PLANNED_AS_GPU:]:
        with dpa.use_kernel(f"{family}_thin"):
            y = dpa.linear(on_device(x), on_device(weight.T.copy()).T if transposed else on_device(weight))
        np.testing.assert_allclose(dpa.asnumpy(y), expected, rtol=2e-5)


@pytest.mark.skipif(bool(DEVICE), reason="it only plans")
@pytest.mark.parametrize(("inputs", "launches"), [(768, 1), (3072, 2)])
def test_hopper_splits_k_where_tiles_are_few(inputs, launches, monkeypatch):
    place = run_on(ImaginedPlace(HOPPER), monkeypatch)
    dpa.linear(np.empty((128, inputs), "float16"), np.empty((768, inputs), "float16"))
    names = [launch.kernel.origin.__name__ for launch in place.launches]
    assert names == ["pack_panels", "hopper_product", "thin_product"][: 1 + launches]


@pytest.mark.skipif(not DEVICE and not FULL, reason="it is for NVIDIA's tensor cores")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 8, 16), (7, 584, 531), (13, 4104, 40)])
def test_few_rows_of_halves(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    x, weight = (
        normal(rng, (rows, inputs), "float16"),
        normal(rng, (outputs, inputs), "float16", inputs**-0.5),
    )
    bias, residual = normal(rng, outputs, "float16"), normal(rng, (rows, outputs), "float16")
    y = dpa.linear(*map(on_device, (x, weight, bias)), residual=on_device(residual))
    assert_close(y, x.astype(float) @ weight.T + bias + residual)


def test_hoppers_gelu_for_halves_is_within_their_rounding():
    @lang.kernel
    def apply(item, x, slopes):
        slopes[item.get_id(0)] = gelu_slope_for_halves(lang.splat(x[item.get_id(0)]))
        x[item.get_id(0)] = gelu_for_halves(lang.splat(x[item.get_id(0)]))

    v = np.float32([*np.linspace(-12.5, 12.5, 2000), -1e30, -50, 50, 1e30, np.inf, np.nan])
    lang.call_kernel(apply, lang.Range(v.size), x := on_device(v.copy()), slopes := on_device(v.copy()))
    share = np.array([math.erfc(-value / 2**0.5) / 2 for value in v.tolist()])
    expected, finite = v * share, v[:-2].astype(float)
    slope = share[:-2] + finite * np.exp(-(finite**2) / 2) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(dpa.asnumpy(slopes)[:-2], slope, rtol=0, atol=2**-12)
    for within, rounding in (v > -5.5, 2**-11), (slice(None), 2**-8):
        np.testing.assert_allclose(dpa.asnumpy(x)[within], expected[within], rtol=rounding, atol=1e-40)
