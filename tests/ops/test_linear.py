import numpy as np
import pytest
from torch.nn import functional

import dparrays as dpa
from tests.ops.autograd import assert_values, check_against_pytorch, finished, seeds
from tests.support import DRAWS, assert_close, normal, on_device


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
