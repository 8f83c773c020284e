"""bfloat16, and group norm's integers."""

import ml_dtypes
import numpy as np
import pytest
import torch

import dparrays as dpa
from tests import oracles
from tests.support import DEVICE, assert_close, error, normal, on_device, results_of, viewed

BFLOAT16_TOLERANCE = 2**-8  # half a unit in the last place


def tensor(array):
    return torch.tensor(array, device=DEVICE if (DEVICE or "").startswith("cuda") else "cpu").bfloat16()


def test_bfloat16_rounds_as_pytorch_does():
    x = np.r_[normal(np.random.default_rng(0), 1000), 1 + 2**-8, 1 + 3 * 2**-8, np.nan, np.inf, 3.4e38, -0.0]
    x = x.astype("float32")
    out = dpa.activate(x, out=np.empty(x.shape, ml_dtypes.bfloat16))
    np.testing.assert_array_equal(out.astype("float32"), torch.tensor(x).bfloat16().float().numpy())
    assert dpa.activate(out, "relu").dtype == ml_dtypes.bfloat16


def test_bfloat16_tensors_in_and_out():
    rng = np.random.default_rng(1)
    x, weight = tensor(normal(rng, (2, 32, 40))), tensor(normal(rng, (16, 32, 3)))
    expected = torch.conv1d(x.double(), weight.double()).cpu()
    for y in results_of(dpa.conv, x, dpa.freeze(weight)):
        assert (y.dtype, y.device) == (torch.bfloat16, x.device)
        assert error(y, expected) <= BFLOAT16_TOLERANCE
    assert error(dpa.group_norm(x, 4), torch.group_norm(x.double(), 4).cpu()) <= BFLOAT16_TOLERANCE


@pytest.mark.parametrize(
    ("source", "target", "view"), [("int8", "uint8", "first"), ("uint8", "int8", "last")]
)
def test_integers_in_and_out(source, target, view):
    x = np.random.default_rng(2).integers(0, 256, (2, 16, 8, 9)).astype(source)
    limits, exact = np.iinfo(target), oracles.group_norm(x, 4) / 0.005
    for y in results_of(dpa.group_norm, viewed(x, view), 4, dtype=target, out_scale=0.005):
        assert y.dtype == target
        assert np.abs(dpa.asnumpy(y) - np.clip(exact, limits.min, limits.max)).max() <= 0.501
    assert_close(dpa.group_norm(viewed(x, view), 4, dtype=np.float32), oracles.group_norm(x, 4))


def test_halves_round_to_even_and_nan_becomes_zero():
    x = np.array([[[0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -np.inf, np.nan]]], "float32")
    one = np.ones((1, 1), "float32")
    for y in results_of(
        dpa.group_norm, on_device(x), 1, eps=0, stats=dpa.GroupStats(0 * one, one), dtype="int8"
    ):
        assert dpa.asnumpy(y).ravel().tolist() == [0, 2, 2, 0, -2, 127, -128, 0]
