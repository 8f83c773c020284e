"""The reductions over any axes, which only compiled functions reach."""

import numpy as np
import pytest

import dparrays as dpa
from dparrays.kernels.reductions import IMPLEMENTATIONS
from dparrays.problems import Reduce
from dparrays.runtime import Operation
from tests.support import FULL, assert_close, normal, results_of, viewed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about empty and infinite values


def _state(call, kind, axes):
    x = call.required("x")
    return Reduce(x, call.result("y", [1 if axis in axes else n for axis, n in enumerate(x.shape)]), kind)


_OPERATION = Operation("reduce", ("x",), _state, IMPLEMENTATIONS)


def reduce(x, kind, axes):
    return _OPERATION([x], kind, axes)["y"]


def check(x, kind, axes, view="first"):
    expected = getattr(x.astype(float), kind)(axes, keepdims=True)
    for y in results_of(reduce, viewed(x, view), kind, axes):
        finite, y = np.isfinite(expected), dpa.asnumpy(y)
        np.testing.assert_array_equal(y[~finite], expected[~finite])
        assert_close(y[finite], expected[finite], context=f"in {kind} over {axes} of {x.shape}")


@pytest.mark.parametrize("view", ["first", "last", "stepped", "reversed"] if FULL else ["first"])
@pytest.mark.parametrize("axes", [(2, 3), (0, 2, 3), (1,), (0, 1, 2, 3), ()])
def test_means_over_any_axes(axes, view):
    rng = np.random.default_rng(0)
    for shape in ((3, 21, 5, 7), (2, 600, 3, 3), (2, 3, 131, 101)):
        check(normal(rng, shape) + 1, "mean", axes, view)


@pytest.mark.parametrize("kind", ["sum", "var", "max", "min"])
def test_each_kind_with_nan_and_infinity(kind):
    x = 1000 + normal(np.random.default_rng(1), (6, 77))
    x[0, 5], x[1, 76], x[2, 0], x[3, :2] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    check(x, kind, (1,))


@pytest.mark.parametrize("value", [0.1, 3e38])
def test_long_means_neither_drift_nor_overflow(value):
    check(np.full((2**19 + 1, 3), value, "float32"), "mean", (0,))
    check(np.full((3, 2**19 + 1), value, "float32"), "mean", (1,))


def test_an_empty_sum_is_zero():
    assert dpa.asnumpy(reduce(viewed(np.ones((2, 0), "float32")), "sum", (1,))).tolist() == [[0], [0]]
