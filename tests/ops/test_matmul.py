import numpy as np
import pytest
import torch

import dparrays as dpa
import dparrays.torch
from dparrays.ops.matmul import MATMUL_BACKWARD
from tests.support import FULL, VIEWS, assert_close, check_into_guarded_out, normal, on_device, viewed

SHAPES = [
    ((7,), (7,)),
    ((37,), (3, 37, 21)),
    ((2, 3, 21, 37), (37,)),
    ((3, 40, 33), (3, 33, 70)),
    ((3, 5, 33), (3, 33, 70)),
    ((2, 3, 20, 33), (33, 70)),
    ((40, 33), (2, 3, 33, 70)),
    ((4, 1, 20, 9), (3, 9, 70)),
    ((2, 3, 2, 20, 9), (2, 3, 1, 9, 70)),
    ((3, 21, 1), (3, 1, 70)),
    ((50, 3, 3), (50, 3, 3)),
    ((0, 4, 3), (1, 3, 2)),
    ((2, 4, 0), (0, 2)),
]


def transposed(x):
    return on_device(x.mT.copy()).mT if x.ndim > 1 and x.size else on_device(x)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("view", VIEWS if FULL else ["padded"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"][: None if FULL else 1])
def test_every_kernel_matches_numpy(shapes, view, dtype):
    rng = np.random.default_rng(0)
    a, b = (normal(rng, shape, dtype) for shape in shapes)
    expected = np.asarray(a.astype(float) @ b)
    if expected.ndim:
        check_into_guarded_out(dpa.matmul, (viewed(a, view), viewed(b, view)), {}, expected, dtype, view)
    for left, right in (on_device(a), on_device(b)), (transposed(a), transposed(b)):
        assert_close(dpa.matmul(left, right), expected)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_gradients_match_pytorch(shapes):
    rng = np.random.default_rng(1)
    arrays = dict(zip("ab", (normal(rng, shape) for shape in shapes), strict=True))
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays.values()]
    result = torch.matmul(*leaves)
    grad = np.asarray(normal(rng, tuple(result.shape)))
    result.backward(torch.tensor(grad).double())
    operands = {name: on_device(x) for name, x in (arrays | {"grad": grad}).items()}
    found = MATMUL_BACKWARD.run(operands, {"precision": "float32", "wrt": None})
    for name, leaf in zip("ab", leaves, strict=True):
        assert_close(found[f"{name} gradient"], leaf.grad)


def test_an_out_that_is_an_operand_and_a_frozen_matrix():
    rng = np.random.default_rng(2)
    a, b = normal(rng, (3, 40, 70)), normal(rng, (3, 70, 70))
    given = on_device(a.copy())
    assert_close(dpa.matmul(given, dpa.freeze(on_device(b)), out=given), a.astype(float) @ b)


def test_matrices_that_are_repeated_by_a_stride_of_zero():
    rng = np.random.default_rng(3)
    a, b = (np.broadcast_to(normal(rng, shape), (3, *shape)) for shape in ((40, 33), (33, 70)))
    assert_close(dpa.matmul(a, b), a.astype(float) @ b)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [((), (3,), "at least one axis"), ((2, 3), (4, 2), "3 rows"), ((2, 1, 3), (4, 3, 1), "broadcast")],
)
def test_shapes_that_do_not_fit(a, b, message):
    with pytest.raises(ValueError, match=message):
        dpa.matmul(np.ones(a, "float32"), np.ones(b, "float32"))


def test_random_batches_and_strides():
    """How axes merge is the same for every kernel."""
    rng = np.random.default_rng(4)

    def draw(batch, matrix):
        shape = [n if rng.random() < 0.7 else 1 for n in batch[rng.integers(2) :]] + matrix
        order, x = rng.permutation(len(shape)), normal(rng, [n if rng.random() < 0.9 else 1 for n in shape])
        return np.broadcast_to(x.transpose(order).copy().transpose(np.argsort(order)), shape)

    with dpa.use_kernel("reference"):
        for _ in range(60):
            *batch, rows, depth, columns = rng.integers(1, 6, rng.integers(3, 7)).tolist()
            a, b = draw(batch, [rows, depth]), draw(batch, [depth, columns])
            expected = a.astype(float) @ b
            out = np.full(expected.shape, np.nan, "float32", rng.choice(["C", "F"]))
            assert_close(dpa.matmul(a, b, out=out), expected, context=f"{a.strides} {b.strides}")
