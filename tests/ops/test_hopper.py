"""On a Hopper GPU: every tile of its back end, and the portable kernels that other cards run."""

import dataclasses

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays import backends
from dparrays.kernels.blocks.gemm.gpu.hopper import outer_products, outer_tiling, product, tiling
from tests.ops import test_conv, test_lstm
from tests.ops.test_gpu_products import convolve, weight_gradient
from tests.support import DEVICE, assert_close, error, normal, on_device, viewed

pytestmark = pytest.mark.skipif(
    not (DEVICE or "").startswith("cuda") or torch.cuda.get_device_capability(DEVICE) != (9, 0),
    reason="needs --device with a Hopper GPU",
)
TYPES = {"float32": 2e-5, "tf32": 2e-3, "float16": 3e-3, "bfloat16": 2e-2}


@pytest.fixture
def plan_anew(monkeypatch):
    return lambda: monkeypatch.setattr("dparrays.runtime.operation._programs", {})


def tensor(rng, shape, kind, scale=1.0):
    values = torch.tensor(normal(rng, shape, scale=scale), device=DEVICE)
    values = values.to(getattr(torch, kind, torch.float32))
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if values.ndim > 2 else values


def check(rng, kind, x_shape, weight_shape, transposed=False, **options):
    x, weight = tensor(rng, x_shape, kind), tensor(rng, weight_shape, kind, np.prod(weight_shape[1:]) ** -0.5)
    expected = convolve(x.cpu(), weight.cpu(), transposed, **options)
    bias, residual = tensor(rng, expected.shape[1:2], kind), tensor(rng, expected.shape, kind)
    expected = (expected + bias.cpu().view(-1, *[1] * (x.ndim - 2)) + residual.cpu()).relu()
    options |= {
        "residual": residual,
        "activation": "relu",
        "precision": kind if kind == "tf32" else "float32",
    }
    with dpa.use_kernel("gpu" if x_shape[1] == 1 else "gpu_hopper"):  # one channel also counts as first
        found = (dpa.conv_transpose if transposed else dpa.conv)(x, weight, bias, **options)
    assert error(found.double(), expected) <= TYPES[kind], (x_shape, weight_shape, options.keys())


def check_weight_gradient(rng, kind, x_shape, weight_shape, transposed=False, **options):
    x, weight = tensor(rng, x_shape, kind), tensor(rng, weight_shape, kind)
    grad = tensor(rng, convolve(x.cpu(), weight.cpu(), transposed, **options).shape, kind)
    operands = (t.double().cpu().numpy() for t in (grad, x, weight))
    expected = weight_gradient(*operands, transposed=transposed, **options)
    backward = dpa.conv_transpose_backward if transposed else dpa.conv_backward
    found = backward(
        grad, x, weight, wrt=("weight",), precision=kind if kind == "tf32" else "float32", **options
    )
    assert error(found.weight.double(), expected) <= TYPES[kind], (x_shape, weight_shape, options)


@pytest.mark.parametrize(
    ("kind", "tile"),
    [
        *(("float32", t) for t in tiling.SPLIT_TILES),
        *((k, t) for k in ("float16", "tf32") for t in tiling.TILES),
    ],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value[:4])),
)
def test_every_tile_with_every_halo(kind, tile, plan_anew, monkeypatch):
    """There are more tiles than work-groups, and more blocks of k than stages."""
    monkeypatch.setattr(tiling, "SPLIT_TILES" if kind == "float32" else "TILES", [tile])
    rng = np.random.default_rng(0)
    shapes = ((9, 72, 37, 45), (tile.columns + 8 * (tile.columns > 8), 72, 2, 5))
    found = {}

    def note(work):
        found.update({(t.boxes.halo, t.boxes.axes, t.tile): t for _, t in tiling.rated_tilings(work)})
        return tiling.choose_tiling(work)

    def check_with(choose):
        monkeypatch.setattr(product, "choose_tiling", choose)
        plan_anew()
        check(rng, kind, *shapes, padding=(1, 3), dilation=(3, 1))

    check_with(note)
    assert len(found) > 2
    for choice in found.values():
        check_with(lambda _, choice=choice: choice)


@pytest.mark.parametrize("seed", range(16))
def test_random_layers(seed):
    rng, kind = np.random.default_rng(seed), list(TYPES)[seed % 4]
    for _ in range(4):
        rank, transposed = rng.integers(1, 4), rng.random() < 0.4
        groups = rng.choice([1, 1, 2, 6]) if rank < 3 else 1
        inputs, outputs = rng.choice([1, 3, 8, 20, 33, 64, 130], 2)
        window, dilation = rng.integers(1, [12, 6, 4][rank - 1], rank), rng.choice([1, 1, 2, 3], rank)
        stride = rng.choice([1, 1, 2, 3, 9 if rank < 3 and not transposed else 2], rank)
        size = rng.integers(1, [700, 30, 7][rank - 1], rank) + (4 if transposed else (window - 1) * dilation)
        channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
        options = {
            "stride": stride,
            "dilation": dilation,
            "padding": rng.integers(0, 3, rank),
            "groups": groups,
        }
        options = {
            name: value.tolist() if hasattr(value, "tolist") else value for name, value in options.items()
        }
        shapes = (rng.choice([1, 3, 16]), inputs * groups, *size), (*channels, *window)
        check(rng, kind, *shapes, transposed, **options)
        check_weight_gradient(rng, kind, *shapes, transposed, **options)


@pytest.mark.parametrize("outputs", [20, 64, 100, 250])
@pytest.mark.parametrize("kind", TYPES)
def test_every_tile_of_the_gathered_weight_gradient(kind, outputs):
    """No box divides these sizes."""
    rng = np.random.default_rng(1)
    check_weight_gradient(rng, kind, (5, 40, 33, 41), (outputs, 40, 3, 3), padding=1, stride=(1, 2))


@pytest.mark.parametrize("channels", [72, 104])
@pytest.mark.parametrize("tile", outer_tiling.TILES, ids=lambda tile: "x".join(map(str, tile[:3])))
def test_every_tile_of_the_weight_gradient(tile, channels, plan_anew, monkeypatch):
    monkeypatch.setattr(outer_tiling, "TILES", [tile])
    rng, found = np.random.default_rng(1), {}

    def note(work):
        found.update({(t.boxes.halo, t.boxes.axes): t for _, t in outer_tiling.rated_tilings(work)})
        return outer_tiling.choose_tiling(work)

    def check_with(choose):
        monkeypatch.setattr(outer_products, "choose_tiling", choose)
        plan_anew()
        shapes = (19, channels, 12, 20), (tile.columns + 5, channels, 3, 5)
        check_weight_gradient(rng, "float16", *shapes, padding=2, stride=(1, 2), dilation=(2, 1))

    check_with(note)
    assert found
    for choice in found.values():
        check_with(lambda _, choice=choice: choice._replace(share=min(choice.count, 11)))


def test_a_repeat_reads_its_own_operands():
    """A tensor map holds an address."""
    rng = np.random.default_rng(2)
    weight, images = normal(rng, (64, 64, 3, 3)), normal(rng, (3, 2, 64, 9, 9))
    frozen, arrays = dpa.freeze(on_device(weight)), [viewed(x, "last") for x in images]
    with dpa.use_kernel("gpu_hopper"):
        results = [dpa.conv(x, frozen) for x in arrays]
    for x, y in zip(images, results, strict=True):
        assert_close(y, convolve(x, weight))


def test_precision():
    rng = np.random.default_rng(3)
    x, weight = normal(rng, (8, 64, 32, 32)), np.eye(64, dtype="float32")[..., None, None]
    errors = {
        p: error(dpa.conv(viewed(x, "last"), weight, precision=p), x) for p in ("direct", "float32", "tf32")
    }
    assert errors["direct"] == 0 < errors["float32"] < 2**-19 < errors["tf32"] <= 2**-11
    grad = dpa.conv_backward(viewed(x, "last"), viewed(x, "last"), weight, precision="direct").x
    assert error(grad, x) == 0


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        *(
            (test_conv.test_every_backward_kernel_matches_autograd, (c, dpa.conv_backward))
            for c in test_conv.CASES[:2]
        ),
        *((test_lstm.test_every_kernel_matches_the_oracle, (case,)) for case in test_lstm.CASES[:3]),
    ],
)
def test_the_kernels_of_other_cards(test, arguments, plan_anew, monkeypatch):
    place = backends.find_place(DEVICE)
    monkeypatch.setattr(place, "info", dataclasses.replace(place.info, hopper=False))
    plan_anew()
    test(*arguments)
