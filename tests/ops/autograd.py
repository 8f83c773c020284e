"""Compares every kernel of an operation, and of its backward function, with PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dparrays as dpa
from tests.support import (
    DEVICE,
    FULL,
    VIEWS,
    assert_close,
    check_into_guarded_out,
    kernels_for,
    normal,
    on_device,
    viewed,
)

checked_at_once = pytest.mark.skipif(
    (DEVICE or "").startswith("cuda"), reason="the assertion would end the device's use: see test_cuda.py"
)


def seeds(*usual, more=24):
    """Parametrizes over (seed, view, dtype). Each usual one is a view, or a view with its type."""
    cases = [(seed, *(case.split() + ["float32"])[:2]) for seed, case in enumerate(usual)]
    types = ("float32", "float64", "float16", "float32", "float32")
    cases += [(seed, VIEWS[seed % 6], types[seed % 5]) for seed in range(100, 100 + more * FULL)]
    return pytest.mark.parametrize(("seed", "view", "dtype"), cases)


def finished(y, residual=None, activation=None):
    y = y if residual is None else y + residual
    return getattr(functional, activation)(y) if activation else y


def check_against_pytorch(op, oracle, arrays, options, view, constants=None):
    """`oracle` takes the `arrays`, which are differentiable, as tensors. `op` also takes the `constants`."""
    dtype = arrays["x"].dtype
    leaves = {name: torch.tensor(a, dtype=torch.float64, requires_grad=True) for name, a in arrays.items()}
    expected = oracle(**leaves)
    grad = normal(np.random.default_rng(0), tuple(expected.shape), dtype)
    expected.backward(torch.tensor(grad, dtype=torch.float64))

    given = {name: viewed(a, view) for name, a in (arrays | (constants or {})).items()} | options
    x, grad, backward = given.pop("x"), viewed(grad, view), getattr(dpa, f"{op.__name__}_backward")
    check_into_guarded_out(op, (x,), given, expected.detach().numpy(), dtype, view)
    np.testing.assert_array_equal(*(dpa.asnumpy(op(x, **given)) for _ in range(2)))
    for kernel in kernels_for(backward, grad, x, **given):
        with dpa.use_kernel(kernel):
            found, again = (backward(grad, x, **given) for _ in range(2))
        for name, leaf in leaves.items():
            assert getattr(found, name).dtype == dtype
            assert_close(
                getattr(found, name), leaf.grad, context=f"in {name} from {kernel}: {x.shape} {options}"
            )
            np.testing.assert_array_equal(*(dpa.asnumpy(getattr(each, name)) for each in (found, again)))


def signal(values, dtype="float32"):
    """One sample of one channel."""
    return on_device(np.array(values, dtype)[None, None])


def assert_values(results, expected, atol=1e-6):
    for result in results:
        np.testing.assert_allclose(dpa.asnumpy(result).ravel(), np.ravel(expected), rtol=0, atol=atol)
