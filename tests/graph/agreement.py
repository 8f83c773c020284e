"""Compares a `jit` function with the plain one: its results, and what it leaves in its arguments."""

import copy
import warnings

import numpy as np

import dparrays as dpa
from dparrays.numpy.objects import leaves, mapped
from tests.support import on_device

TOLERANCES = {"e": 3e-3, "f": 1e-4, "d": 1e-9}  # of an array's largest value


def plainly(function, arguments):
    """Its results, and then copies of its arguments as it leaves them."""
    arguments = copy.deepcopy(arguments)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [*leaves(function(*arguments)), *arguments]


def moved(arguments, move=on_device):
    return mapped(lambda x: move(x.copy("K")) if type(x) is np.ndarray else x, arguments)


def assert_same(found, expected, context=""):
    if not isinstance(expected, (np.ndarray, np.generic)):
        assert type(found) is type(expected), context
    found, expected = dpa.asnumpy(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), context
    if expected.dtype.kind in "fc":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        tolerance = TOLERANCES[expected.dtype.char.lower()] * float(largest or 1)
        np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=str(context))
    else:
        np.testing.assert_array_equal(found, expected, str(context))


def assert_agrees(function, arguments, move=on_device):
    """It gives the explanation of the call."""
    jitted, given = dpa.jit(function), moved(arguments, move)
    found = [*leaves(jitted(*given)), *given]
    for i, pair in enumerate(zip(found, plainly(function, arguments), strict=True)):
        assert_same(*pair, i)
    return dpa.explain(jitted, *given)
