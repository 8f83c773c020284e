"""`weights="int8"` of an ONNX session."""

import numpy as np
import pytest

import dparrays as dpa
from tests.ops.test_int8 import rounded, uneven
from tests.support import assert_close, normal

onnx = pytest.importorskip("onnx")

from dparrays.onnx import InferenceSession  # noqa: E402

RNG = np.random.default_rng(0)
WEIGHT, X = uneven(RNG, (70, 200)), normal(RNG, (1, 200))


def session_of(body, weight, argument="float[1, 200] x", weights="int8"):
    model = onnx.parser.parse_model(
        f'<opset_import: ["": 17]> g ({argument}) => (float[m, n] y) {{ {body} }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return InferenceSession(model.SerializeToString(), weights=weights)


def share_kept(session, feed):
    held = sum(array.nbytes for array in session._model.constants.values())
    return (held + dpa.explain(session, feed).constant_bytes) / WEIGHT.nbytes


@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("y = MatMul(x, w)", WEIGHT.T),
        ("y = Gemm<transB = 1>(x, w)", WEIGHT),
        ("t = Transpose(w) y = MatMul(x, t)", WEIGHT),
    ],
)
def test_a_products_weight_is_kept_only_as_int8(body, weight):
    session = session_of(body, weight)
    assert_close(session.run(None, {"x": X})[0], X @ rounded(WEIGHT).T)
    assert share_kept(session, {"x": X}) <= 0.3


def test_a_tied_table():
    session = session_of("r = Gather(w, i) t = Transpose(w) y = MatMul(r, t)", WEIGHT, "int64[1] i")
    feed = {"i": np.array([-3])}
    assert_close(session.run(None, feed)[0], rounded(WEIGHT)[[-3]] @ rounded(WEIGHT).T)
    assert share_kept(session, feed) <= 0.3


def test_a_weight_that_the_model_works_out():
    session = session_of("v = Neg(w) y = Gemm<transB = 1>(x, v)", WEIGHT)
    assert_close(session.run(None, {"x": X})[0], X @ -rounded(WEIGHT).T)


def test_other_constants_keep_their_floats():
    np.testing.assert_array_equal(session_of("y = Mul(x, w)", WEIGHT).run(None, {"x": X})[0], X * WEIGHT)


def test_a_bad_mode():
    with pytest.raises(ValueError, match="weights must be None or 'int8'"):
        session_of("y = Mul(x, w)", WEIGHT, weights="int4")
