"""Sorts of which only one end is used."""

import numpy as np
import pytest

import dparrays as dpa
from tests.support import PLANNED_AS_GPU, on_device

KIND = "stable" if PLANNED_AS_GPU else None  # only NumPy breaks ties as NumPy does
SHORTENED = [
    lambda x: np.argsort(x, axis=1, kind=KIND)[:, :5],
    lambda x: x.argsort(kind=KIND)[::2, ::-1][:, 1:7:2],
    lambda x: np.argsort(x.T, 0, "stable")[-3:],
    lambda x: np.argsort(x[0], kind=KIND)[2],
    lambda x: np.argsort(x[-1], kind=KIND)[:2],
    lambda x: np.sort(x)[:, 1:4],
]
WHOLE = [
    lambda x: np.sort(x)[:, 70:73],
    lambda x: np.sort(x, axis=None)[:3],
    lambda x: (y := np.sort(x))[:, :1] + y,
    lambda x: (y := np.sort(x))[:, :2] + y[:, -2:],
]


@pytest.mark.parametrize("function", SHORTENED + WHOLE)
def test_the_end_of_a_sort_is_numpys_even_with_ties(function):
    x = np.random.default_rng(0).standard_normal((6, 200), "float32")
    x[:3] = x[:3].round()
    x[1, 7:9] = x[2, 2:] = np.nan
    np.testing.assert_array_equal(dpa.asnumpy(dpa.jit(function)(on_device(x))), function(x), strict=True)
    assert ("select " in str(dpa.explain(dpa.jit(function), on_device(x)))) == (function in SHORTENED)
