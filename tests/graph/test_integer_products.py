"""ONNX's integer products are exact, and never saturate."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, parser

import dparrays as dpa
from dparrays.onnx import InferenceSession

from ..support import DEVICE, PLANNED_AS_GPU, assert_close, normal


def bytes_of(rng, shape, dtype):
    return rng.integers(0, 256, shape).astype(dtype)


def run(operator, inputs, constants, **attributes):
    """The result, and the kernels that made it. Operands come in the order of their names."""
    node = helper.make_node(operator, sorted(inputs | constants), ["y"], **attributes)
    graph = helper.make_graph(
        [node],
        "product",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    session = InferenceSession(helper.make_model(graph).SerializeToString(), device=DEVICE)
    (y,) = session.run(None, inputs)
    assert y.dtype == "int32"
    assert PLANNED_AS_GPU or "integer_matmul" in str(dpa.explain(session, inputs))
    return y


@pytest.mark.parametrize("rows", [1, 16])
def test_pairs_of_products_do_not_saturate(rows):
    a, b = np.full((rows, 2), 250, "uint8"), np.array([[120, -128]] * 2, "int8")
    assert run("MatMulInteger", {"a": a}, {"b": b}).tolist() == [[60000, -64000]] * rows


@pytest.mark.parametrize("kernel", ["cpu", "reference"][PLANNED_AS_GPU:])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3, 97, 1500), (1500, 125)), ((7, 901), (901, 61)), ((2, 1, 9, 33), (3, 33, 64))],
)
def test_matrices_with_zero_points(a_shape, b_shape, kernel):
    rng = np.random.default_rng(0)
    a, b = bytes_of(rng, a_shape, "uint8"), bytes_of(rng, b_shape, "int8")
    a[..., 0, :], b[..., 0] = 0, 127  # a sum that float32 could not hold
    a_zero, b_zero = np.array(255, "uint8"), bytes_of(rng, b_shape[-1], "int8")
    b_zero[0] = -128
    inputs, constants = {"a": a, "c": a_zero}, {"d": b_zero}
    (constants if b.ndim == 2 else inputs)["b"] = b
    with dpa.use_kernel(kernel):
        y = run("MatMulInteger", inputs, constants)
    np.testing.assert_array_equal(y, (a - 255.0) @ (b - b_zero.astype(float)))


@pytest.mark.skipif(PLANNED_AS_GPU, reason="only of the CPU")
def test_the_tiles_of_avx2(pretend):
    pretend(vector_bytes=32, compute_units=5)
    test_matrices_with_zero_points((3, 97, 1500), (1500, 125), "cpu")


@pytest.mark.parametrize(("window", "pads"), [((1, 1), (0, 0, 0, 0)), ((3, 2), (1, 0, 2, 1))])
def test_a_convolution_pads_with_its_zero_point(window, pads):
    rng = np.random.default_rng(0)
    x, weight = bytes_of(rng, (2, 50, 9, 8), "uint8"), bytes_of(rng, (61, 50, *window), "uint8")
    constants = {"b": weight, "c": np.array(100, "uint8"), "d": np.array(7, "uint8")}
    y = run("ConvInteger", {"a": x}, constants, pads=pads, strides=(2, 1), dilations=(1, 2))
    padded = np.pad(x - 100.0, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    expected = torch.conv2d(torch.tensor(padded), torch.tensor(weight - 7.0), stride=(2, 1), dilation=(1, 2))
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("kernel", ["cpu", "reference"][PLANNED_AS_GPU:])
@pytest.mark.parametrize("scales", [(), (125,)])
def test_a_quantized_layer_is_one_product(scales, kernel):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        layer (uint8[2, n, 300] x, float step, float[2, n, 125] skip) => (float[2, n, 125] y) {
            sums = MatMulInteger(x, weight)
            floats = Cast<to = 1>(sums)
            both = Mul(step, scales)
            scaled = Mul(floats, both)
            biased = Add(bias, scaled)
            total = Add(biased, skip)
            y = Relu(total)
        }""")
    rng = np.random.default_rng(0)
    known = {
        "weight": bytes_of(rng, (300, 125), "int8"),
        "scales": normal(rng, scales),
        "bias": normal(rng, 125),
    }
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in known.items())
    session = InferenceSession(model.SerializeToString(), device=DEVICE)
    for rows in (5, 301):
        x, skip = bytes_of(rng, (2, rows, 300), "uint8"), normal(rng, (2, rows, 125))
        feed = {"x": x, "step": np.array(1e-5, "float32"), "skip": skip}
        expected = x.astype(float) @ known["weight"] * 1e-5 * known["scales"] + known["bias"] + skip
        with dpa.use_kernel(kernel):
            assert_close(session.run(None, feed)[0], np.maximum(expected, 0))
    assert PLANNED_AS_GPU or len(dpa.explain(session, feed).launches) == 2  # the first widens x
