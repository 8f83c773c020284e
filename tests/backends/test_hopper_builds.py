"""The Hopper kernels, assembled without a GPU: a spill or a serialized `wgmma` fails no other test."""

import re

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends.cuda import binaries
from dparrays.kernels.blocks.gemm.gpu.hopper import outer_tiling, product, tiling
from tests.backends.imagined import HOPPER, ImaginedPlace, run_on
from tests.support import FULL


def image(shape, dtype="float16"):
    return np.zeros((shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)


def fullest(tiles, totals=1):
    """Those that leave the fewest registers beside their totals, or with `--full` all of them."""
    spare = sorted(tiles, key=lambda tile: tile.registers[1] - totals * tile.strips * tile.columns // 2)
    return spare[: None if FULL else 2]


def assemble(place, name):
    """The registers of an item at launch."""
    (launch,) = (launch for launch in place.launches if launch.kernel.origin.__name__ == name)
    ptx = binaries.fetch_ptx(launch)
    report = binaries.link(ptx.code, "sm_90a").report
    assert b"wgmma.mma_async" in ptx.code
    assert ptx.local_bytes <= HOPPER.local_bytes
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"], report
    assert "Performance Loss" not in report, report
    return int(re.search(r"Used (\d+) registers", report)[1])


def assert_enough_registers(tile, at_launch):
    """Or else a consumer would wait for ever for those that it claims."""
    producer, consumer = tile.registers
    assert producer + tile.consumers * consumer <= (1 + tile.consumers) * at_launch


@pytest.fixture
def place(monkeypatch):
    return run_on(ImaginedPlace(HOPPER), monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        *(("float16", tile) for tile in fullest(tiling.TILES)),
        *(("float32", tile) for tile in fullest(tiling.SPLIT_TILES, totals=2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value[:4])),
)
def test_products(dtype, tile, place, monkeypatch):
    def choose(work):
        found = [t for _, t in tiling.rated_tilings(work) if t.tile[:4] == tile[:4]]
        return max(found, key=lambda t: t.tile.row_bytes)

    monkeypatch.setattr(product, "choose_tiling", choose)
    x, weight = image((2, 64, 16, 16), dtype), np.zeros((tile.columns, 64, 3, 3), dtype)
    dpa.conv(x, weight, padding=1, residual=image((2, tile.columns, 16, 16), dtype), activation="relu")
    assert_enough_registers(tile, assemble(place, "hopper_product"))


@pytest.mark.parametrize("tile", fullest(outer_tiling.TILES), ids=lambda tile: "x".join(map(str, tile[:3])))
def test_weight_gradients(tile, place, monkeypatch):
    monkeypatch.setattr(outer_tiling, "TILES", [tile])
    x, weight = image((2, 64, 18, 18)), np.zeros((tile.columns, 64, 3, 3), "float16")
    dpa.conv_backward(image((2, tile.columns, 16, 16)), x, weight, wrt=("weight",))
    assert_enough_registers(tile, assemble(place, "hopper_outer_products"))


def test_the_weight_gradient_in_float32(place):
    x, weight = image((2, 64, 8, 8), "float32"), np.zeros((64, 64, 1, 1), "float32")
    dpa.conv_backward(x, x, weight, wrt=("weight",))
    assemble(place, "weight_gradient")


def test_an_epilogue_that_divides(place):
    """A division calls a subroutine. Unless that is linked into the same program, `wgmma` is serialized."""
    dpa.conv(
        image((64, 128, 32, 32)), np.zeros((512, 128, 1, 1), "float16"), activation=lambda v: v / (v + 3)
    )
    assemble(place, "hopper_product")
