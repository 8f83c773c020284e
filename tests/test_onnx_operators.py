"""ONNX's operators against ONNX Runtime, with random attributes and old opsets; and known traps."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import dparrays as dpa
from dparrays.onnx import InferenceSession
from tests.support import DEVICE, FULL

onnxruntime.set_default_logger_severity(4)
DRAWS = 40 if FULL else 1


def model_of(op, opset, x, *constants, outputs=1, **attributes):
    """One node. Its first input is fed, with symbolic sizes."""
    while constants and constants[-1] is None:  # on which ONNX Runtime's layer norm crashes
        constants = constants[:-1]
    names = ["" if c is None else f"c{i}" for i, c in enumerate(constants)]
    tensors = [
        numpy_helper.from_array(np.asarray(c), name) for c, name in zip(constants, names, strict=True) if name
    ]
    fed = helper.make_tensor_value_info(
        "x", helper.np_dtype_to_tensor_dtype(x.dtype), [f"n{i}" for i in range(x.ndim)]
    )
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, ["x", *names], results, **attributes)
    graph = helper.make_graph([node], op, [fed], [onnx.ValueInfoProto(name=y) for y in results], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def run(op, opset, x, *constants, **attributes):
    """On our kernels alone."""
    session = InferenceSession(
        model_of(op, opset, x, *constants, **attributes).SerializeToString(), device=DEVICE
    )
    assert not dpa.explain(session, {"x": x}).left
    return session.run(None, {"x": x})


class Draw:
    """Each method gives the arguments of `model_of`, with the attributes last."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def ints(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def floats(self, *shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return self.rng.standard_normal(shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min if "8" in dtype else -9, 128, shape).astype(dtype)

    def array(self, rank=3, dtype="float32"):
        return self.floats(*self.ints(2, 5, rank), dtype=dtype)

    def axes(self, rank, count=None):
        return [
            int(a) - rank * self.ints(0, 1) for a in self.rng.permutation(rank)[: count or self.ints(1, rank)]
        ]

    def window(self, rank, dilates=True, words=("VALID", "SAME_UPPER", "SAME_LOWER")):
        size = self.ints(2, 3, rank)
        options = {"kernel_shape": size, "strides": self.ints(1, 2, rank)}
        if self.ints(0, 2) == 0:
            return options | {"auto_pad": self.one(*words)}
        return options | {
            "pads": self.ints(0, 1, 2 * rank),
            "dilations": self.ints(1, 2, rank) if dilates else None,
        }

    def image(self, channels=4, dtype="float32"):
        return self.floats(self.ints(1, 2), channels, *self.ints(6, 9, self.ints(1, 2)), dtype=dtype)


def conv(d):
    x, group = d.image(), d.one(1, 2, 4)
    options = d.window(x.ndim - 2) | {"group": group}
    return "Conv", d.one(7, 22), x, d.floats(8, 4 // group, *options["kernel_shape"]), d.floats(8), options


def conv_transpose(d):
    x, group = d.image(), d.one(1, 2)
    options = d.window(x.ndim - 2) | {"group": group}
    options["output_padding"] = [d.ints(0, stride - 1) for stride in options["strides"]]
    if d.ints(0, 2) == 0:
        options["output_shape"] = [
            n * s - d.ints(0, 1) for n, s in zip(x.shape[2:], options["strides"], strict=True)
        ]
    return "ConvTranspose", d.one(7, 11, 22), x, d.floats(4, 3, *options["kernel_shape"]), options


def max_pool(d):
    x = d.image()
    options = {"ceil_mode": d.ints(0, 1), "storage_order": d.ints(0, 1), "outputs": d.ints(1, 2)}
    return "MaxPool", d.one(10, 22), x, d.window(x.ndim - 2) | options


def average_pool(d):
    x, opset, flags = d.image(), d.one(10, 19), {"ceil_mode": d.ints(0, 1), "count_include_pad": d.ints(0, 1)}
    return "AveragePool", opset, x, d.window(x.ndim - 2, opset > 18 and not all(flags.values())) | flags


def lp_pool(d):
    x = d.image()
    return "LpPool", 18, x, d.window(x.ndim - 2) | {"p": d.ints(1, 3), "ceil_mode": d.ints(0, 1)}


def local_norm(d):
    return "LRN", 7, d.floats(2, 6, 3, 4), {"size": d.one(3, 5), "alpha": 0.5, "beta": d.one(0.5, 0.75)}


def batch_norm(d):
    x, spatial = d.array(), d.ints(0, 1)
    vectors = [abs(d.floats(*x.shape[1 : 3 - spatial])) for _ in range(4)]
    return "BatchNormalization", 7, x, *vectors, {"spatial": spatial, "epsilon": 0.01}


def instance_norm(d):
    return "InstanceNormalization", 7, d.image(), d.floats(4), d.floats(4), {}


def layer_norm(d):
    x, axis = d.array(), d.ints(-3, 2)
    weight, bias = (d.floats(*x.shape[d.one(axis, -1) :]) for _ in range(2))
    return "LayerNormalization", 17, x, weight, d.one(bias, None), {"axis": axis, "outputs": d.one(1, 3)}


def softmax(d):
    return (
        d.one("Softmax", "LogSoftmax", "Hardmax"),
        d.one(7, 11, 13),
        d.array(),
        {"axis": d.one(None, 0, 1, -1)},
    )


def reduce(d):
    op = "Reduce" + d.one("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    opset, axes, x = (
        d.one(11, 13, 18),
        d.one(None, d.axes(3)),
        d.array(3, d.one("float32", "float32", "int32")),
    )
    x, options = x % 3 if op == "ReduceProd" and x.dtype == "int32" else x, {"keepdims": d.ints(0, 1)}
    if opset < (13 if op == "ReduceSum" else 18):
        return op, opset, x, options | {"axes": axes}
    return op, opset, x, axes, options | {"noop_with_empty_axes": d.ints(0, 1)}


def position(d):
    options = {"axis": d.ints(-3, 2), "keepdims": d.ints(0, 1), "select_last_index": d.ints(0, 1)}
    return d.one("ArgMax", "ArgMin"), 13, d.array().round(), options


def top_k(d):
    x, options = d.array(3, d.one("float32", "int64")).round(), {"axis": d.ints(-3, 2), "outputs": 2}
    return d.one(
        ("TopK", 7, x.astype("f"), options | {"k": 2}),
        ("TopK", 11, x, [2], options | {"largest": d.ints(0, 1)}),
    )


def cumsum(d):
    options = {"exclusive": d.ints(0, 1), "reverse": d.ints(0, 1)}
    return "CumSum", 14, d.array(3, d.one("float32", "int64")), np.int64(d.ints(-3, 2)), options


def clip(d):
    x, limits = d.array(), [d.one(None, n) for n in d.floats(2)]
    attributes = {
        name: None if n is None else float(n)
        for name, n in zip(("min", "max"), sorted(d.floats(2)), strict=True)
    }
    return d.one(("Clip", 7, x, attributes), ("Clip", 13, x, *limits, {}))


def divide(d):
    x, y = (d.floats(3, 4, dtype=dtype) for dtype in [d.one("int32", "int64", "int8")] * 2)
    y[y == 0] = -3
    op = d.one("Div", "Mod")
    return op, 14, x, d.one(y, y[0, 0]), {"fmod": d.ints(0, 1)} if op == "Mod" else {}


def pad(d):
    x, mode = d.floats(4, 5, 6), d.one("constant", "reflect", "edge")
    if d.ints(0, 1):
        return "Pad", 7, x, {"pads": d.ints(-1, 1, 6), "mode": mode, "value": 1.5}
    return "Pad", 19, x, d.ints(-1, 1, 4), np.float32(2), d.axes(3, 2), {"mode": d.one(mode, "wrap")}


def slice_(d):
    x, ends = d.array(), [[d.one(*range(-7, 8), 2**62, -(2**62)) for _ in range(2)] for _ in range(2)]
    if d.ints(0, 2) == 0:
        return "Slice", 7, x, {"starts": ends[0], "ends": ends[1], "axes": [2, 0]}
    return "Slice", 13, x, *ends, d.axes(3, 2), [d.one(1, 2, -1, -2) for _ in range(2)], {}


def split(d):
    x, options = d.floats(2, d.one(8, 9), 3), {"axis": d.one(1, -2), "outputs": 3}
    parts = [1, 4, x.shape[1] - 5]
    forms = (
        (11, x, options | {"split": parts}),
        (13, x, parts, options),
        (18, x, options | {"num_outputs": 3}),
    )
    return "Split", *d.one(*forms)


def unsqueeze(d):
    x, axes = d.array(2), d.axes(4, 2)
    return "Unsqueeze", *d.one((11, x, {"axes": axes}), (13, x, axes, {}))


def blocks(d):
    x = d.floats(2, 8, 4, 6)
    return d.one(
        ("SpaceToDepth", 7, x, {"blocksize": 2}),
        ("DepthToSpace", 11, x, {"blocksize": 2, "mode": d.one("DCR", "CRD")}),
    )


def gather(d):
    op, axis = d.one("Gather", "GatherElements"), d.ints(-3, 2)
    indices = d.rng.integers(-2, 2, d.ints(1, 2, 3 if op == "GatherElements" else d.ints(0, 2)))
    return op, 13, d.array(), indices, {"axis": axis}


def gather_nd(d):
    return (
        "GatherND",
        13,
        d.floats(3, 4, 5),
        d.rng.integers(-3, 3, (3, 2, d.ints(1, 2))),
        {"batch_dims": d.ints(0, 1)},
    )


def scatter(d):
    x, options = d.floats(4, 4, 3), {"reduction": d.one("add", "mul", "max", "min")}
    if d.ints(0, 1):
        return "ScatterND", 18, x, d.rng.integers(-4, 4, (6, 2)), d.floats(6, 3), options
    return (
        "ScatterElements",
        18,
        x,
        d.rng.integers(-3, 3, (3, 2, 3)),
        d.floats(3, 2, 3),
        options | {"axis": d.ints(-3, 2)},
    )


def one_hot(d):
    return (
        "OneHot",
        11,
        d.rng.integers(-6, 6, (3, 4)),
        np.int64(4),
        np.float32([2, 5]),
        {"axis": d.ints(-3, 2)},
    )


def gemm(d):
    options = {
        "transA": d.ints(0, 1),
        "transB": d.ints(0, 1),
        "alpha": d.one(1.0, 0.5),
        "beta": d.one(1.0, -2.0),
    }
    return "Gemm", 7, d.floats(4, 4), d.floats(4, 4), d.floats(*d.one((), (4,), (4, 1), (4, 4))), options


def resize(d):
    x, mode = d.floats(1, 2, *d.ints(4, 7, 2)), d.one("nearest", "linear", "cubic")
    places = d.one("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric")
    options = {
        "mode": mode,
        "coordinate_transformation_mode": places,
        "exclude_outside": d.ints(0, mode == "cubic"),
    }
    options["nearest_mode"] = d.one("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if d.ints(0, 1):
        return "Resize", 19, x, None, None, [1, 2, *d.ints(1, 12, 2)], options
    scales = d.one([2, 2], [d.one(0.5, 0.7, 1, 1.5, 3) for _ in range(2)])
    return "Resize", 19, x, None, np.float32([1, 1, *scales]), options


def resize_with_antialiasing(d):
    options = {
        "mode": d.one("linear", "cubic"),
        "antialias": 1,
        "axes": [2, 3],
        "cubic_coeff_a": -0.5,
        "exclude_outside": 1,
    }
    return "Resize", 18, d.floats(1, 2, 9, 12), None, None, d.ints(2, 14, 2), options


def crop_and_resize(d):
    options = {
        "mode": "linear",
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 9.0,
    }
    sizes = d.one(1, 3, 8), d.one(4, 7, 11)  # ONNX Runtime does not crop an axis whose size stays
    roi = np.float32([0, 0, *d.rng.uniform(-0.2, 0.4, 2), 1, 1, *d.rng.uniform(0.6, 1.2, 2)])
    return "Resize", 13, d.floats(1, 2, 5, 6), roi, None, [1, 2, *sizes], options


def upsample(d):
    x, options = d.floats(1, 2, 5, 6), {"mode": d.one("nearest", "linear")}
    larger, either = (
        [1.0, 1.0, *(d.one(*factors) for _ in range(2))] for factors in ((1.5, 2.0, 3.0), (0.6, 2.0))
    )
    forms = ("Upsample", 7, x, options | {"scales": larger}), ("Upsample", 9, x, np.float32(larger), options)
    return d.one(*forms, ("Resize", 10, x, np.float32(either), options))


def grid_sample(d):
    options = {"mode": d.one("nearest", "bilinear", "bicubic"), "align_corners": d.ints(0, 1)}
    options["padding_mode"] = d.one("zeros", "border", "reflection")
    return "GridSample", 16, d.floats(2, 3, 4, 5), d.floats(2, 3, 2, 2), options


def stft(d):
    size = d.one(8, 20)
    return (
        "STFT",
        17,
        d.floats(2, 50),
        np.int64(d.ints(3, 5)),
        d.floats(size),
        np.int64(size),
        {"onesided": d.ints(0, 1)},
    )


def recurrent(d):
    op, direction = d.one("RNN", "GRU", "LSTM"), d.one("forward", "reverse", "bidirectional")
    count, rows, states = (
        1 + (direction == "bidirectional"),
        {"RNN": 3, "GRU": 9, "LSTM": 12}[op],
        1 + (op == "LSTM"),
    )
    others = {
        "RNN": ["Relu"],
        "GRU": ["HardSigmoid", "Softsign"],
        "LSTM": ["HardSigmoid", "Tanh", "Softsign"],
    }[op]
    options = {"hidden_size": 3, "direction": direction, "outputs": 1 + states, "clip": d.one(None, 0.7)}
    options |= d.one(
        {},
        {"activations": others * count, "activation_alpha": [0.3] * count, "activation_beta": [0.4] * count},
    )
    options |= {"GRU": {"linear_before_reset": d.ints(0, 1)}, "LSTM": {"input_forget": d.ints(0, 1)}}.get(
        op, {}
    )
    optional = [d.floats(count, 2 * rows), np.int32(d.ints(1, 3, 2)), *d.floats(states, count, 2, 3)]
    optional += [d.floats(count, 9)] * (op == "LSTM")
    weights = d.floats(count, rows, 4), d.floats(count, rows, 3)
    return op, 7, d.floats(3, 2, 4), *weights, *(d.one(x, None) for x in optional), options


def attention(d):
    keys, shared = d.ints(2, 5), d.ints(1, 2)
    k, v, past_k, past_v = (d.floats(2, shared, length, 8) for length in (keys, keys, 2, 2))
    past = d.one((), (past_k, past_v))
    mask = d.one(None, d.floats(3, keys + len(past)), d.floats(2, 1, 3, keys + len(past)) > -1.5)
    options = {"is_causal": d.ints(0, 1), "scale": d.one(None, 0.2), "outputs": 1 + len(past)}
    return "Attention", 23, d.floats(2, 2, 3, 8), k, v, mask, *past, options


def quantize(d):
    x, dtype = d.floats(2, 3, 4), d.one("int8", "uint8")
    count = d.one((), (3,))
    scale, zero = abs(d.floats(*count)) / 30 + np.float32(0.01), d.floats(*count, dtype=dtype)
    return d.one(
        ("QuantizeLinear", 13, x, scale, zero, {}),
        ("DequantizeLinear", 13, d.floats(2, 3, 4, dtype=dtype), scale, zero, {}),
    )


def quantize_dynamically(d):
    return "DynamicQuantizeLinear", 11, d.floats(5, 7) + d.one(0, 9, -9), {"outputs": 3}


def quantized_product(d):
    """With unsigned weights, since ONNX Runtime may saturate pairs of products with signed ones."""
    x = d.floats(2, 5, d.one(7, 600), dtype="uint8")
    w, zeros = (
        d.floats(x.shape[-1], 6, dtype="uint8"),
        (np.uint8(60), d.one(np.uint8(70), d.floats(6, dtype="uint8"))),
    )
    scales = np.float32(0.013), np.full(zeros[1].shape, 0.021, "f"), np.float32(0.17)
    whole = "QLinearMatMul", 10, x, scales[0], zeros[0], w, scales[1], zeros[1], scales[2], np.uint8(99), {}
    return d.one(("MatMulInteger", 10, x, w, *zeros, {}), whole)


def quantized_conv(d):
    x = d.floats(1, d.one(4, 64), 6, 7, dtype="uint8")
    options = d.window(2) | {"group": 2}
    w, zero = d.floats(6, x.shape[1] // 2, *options["kernel_shape"], dtype="uint8"), np.uint8(60)
    numbers = np.float32(0.013), zero, w, abs(d.floats(6)) / 50, zero, np.float32(0.17), np.uint8(99)
    return d.one(
        ("ConvInteger", 10, x, w, zero, zero, options),
        ("QLinearConv", 10, x, *numbers, d.floats(6, dtype="int32"), options),
    )


FAMILIES = [
    f for f in [*globals().values()] if getattr(getattr(f, "__code__", None), "co_varnames", ())[:1] == ("d",)
]


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_against_onnx_runtime(family, seed):
    d = Draw(seed)
    op, opset, x, *constants, attributes = family(d)
    model = model_of(op, opset, x, *constants, **attributes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = (
        InferenceSession(model.SerializeToString(), device=DEVICE),
        onnxruntime.InferenceSession(model.SerializeToString(), options),
    )
    text, longer = f"{op} of {x.shape}, opset {opset}, {attributes}", np.concatenate([x, x[..., :2]], -1)
    for feed in {"x": x}, {"x": longer}:
        try:
            expected = theirs.run(None, feed)
        except Exception:
            if feed["x"] is x:
                raise
            break  # its constants fit only one size
        for y, wanted in zip(ours.run(None, feed), expected, strict=True):
            bound = 2e-5 * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(y, wanted, 0, bound, err_msg=text, strict=True)
        assert not dpa.explain(ours, feed).left, text


def test_softmax_flattens_before_opset_13():
    (y,) = run("Softmax", 11, np.arange(4, dtype="f").reshape(1, 2, 2))
    np.testing.assert_allclose(y.ravel(), [0.032059, 0.087144, 0.236883, 0.643914], atol=1e-6)


def test_nearest_resizing_is_no_repetition():
    (y,) = run("Resize", 13, np.float32([[[10, 20, 30]]]), None, np.float32([1, 1, 2]), nearest_mode="floor")
    assert y.ravel().tolist() == [10, 10, 10, 20, 20, 30]


@pytest.mark.parametrize("low", [None, np.float32([])])
def test_an_input_is_left_out_by_an_empty_name_or_tensor(low):
    assert run("Clip", 13, np.float32([-5, 0, 5]), low, np.float32(2))[0].tolist() == [-5, 0, 2]


def test_zero_in_a_reshape():
    assert run("Reshape", 14, np.ones((4, 2, 3), "f"), [0, -1])[0].shape == (4, 6)
    assert run("Reshape", 14, np.ones((3, 0), "f"), [0, 3], allowzero=1)[0].shape == (0, 3)


@pytest.mark.parametrize(("flag", "expected"), [(1, -0.023778), (0, 0.699186)])
def test_the_two_formulas_of_a_gru(flag, expected):
    ones, bias = np.ones((1, 3, 1), "f"), np.float32([[0, 0, 0, 0, 0, 2]])
    x, h = np.float32([[[-1]]]), np.float32([[[0.5]]])
    (y,) = run("GRU", 14, x, ones, ones / 2, bias, None, h, hidden_size=1, linear_before_reset=flag)
    assert y.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rows", [1, 16])
def test_pairs_of_8_bit_products_do_not_saturate(rows):
    (y,) = run("MatMulInteger", 10, np.full((rows, 2), 250, "uint8"), np.int8([[120, -128]] * 2))
    assert y.tolist() == [[60000, -64000]] * rows


def test_a_deep_product_of_bytes_is_exact():
    x, w = np.full((2, 3001), 255, "uint8"), np.full((3001, 3), 127, "int8")
    assert (run("MatMulInteger", 10, x, w, None, np.int8(-128))[0] == 3001 * 255**2).all()
    assert (
        run("ConvInteger", 10, x[:1, :, None], w.T[:1, :, None], None, np.int8(-128))[0].item()
        == 3001 * 255**2
    )


def test_ties_in_quantizing():
    (y,) = run("QuantizeLinear", 13, np.float32([0.25, 0.75, 1.25, 200, -9]), np.float32(0.5), np.uint8(3))
    assert y.tolist() == [3, 5, 5, 255, 0]


def test_quantizing_divides_exactly():
    scale = np.float32(0.0123)
    ties = (np.arange(255, dtype="f") + np.float32(0.5)) * scale
    x = np.concatenate([np.nextafter(ties, -1), ties, np.nextafter(ties, 9)])
    np.testing.assert_array_equal(run("QuantizeLinear", 13, x, scale, np.uint8(0))[0], np.rint(x / scale))


def test_a_quantized_convolution_pads_with_its_zero_point():
    (y,) = run(
        "ConvInteger", 10, np.uint8([[[101, 102]]]), np.uint8([[[1, 1, 1]]]), np.uint8(100), pads=[1, 1]
    )
    assert y.ravel().tolist() == [3, 3]


def test_roi_align_of_opset_10_has_no_half_pixels():
    x, boxes = Draw(0).floats(1, 2, 8, 9), np.float32([[1.3, 2.2, 4.1, 6.5]])
    model = model_of("RoiAlign", 10, x, boxes, [0], output_height=2, output_width=3).SerializeToString()
    (y,), (expected,) = (
        kind(model).run(None, {"x": x}) for kind in (InferenceSession, onnxruntime.InferenceSession)
    )
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_the_stft_of_a_complex_signal():
    x, window = Draw(0).floats(2, 50, 2), Draw(1).floats(20)
    (y,) = run("STFT", 17, x, np.int64(4), window, onesided=0)
    frames = np.lib.stride_tricks.sliding_window_view(x.view("complex64")[..., 0], 20, 1)[:, ::4]
    np.testing.assert_allclose(y.view("complex64")[..., 0], np.fft.fft(frames * window), atol=1e-4)


@pytest.mark.parametrize(("channels", "words"), [(3, "does not fit"), (2, "channels")])
def test_an_image_that_does_not_fit_a_convolution(channels, words):
    with pytest.raises(ValueError, match=f"Conv.*{words}"):
        run("Conv", 11, np.ones((1, channels, 2, 2), "f"), np.ones((4, 3, 3, 3), "f"))


def test_elements_are_not_gathered_from_a_broadcast():
    with pytest.raises(ValueError, match="GatherElements"):
        run("GatherElements", 13, np.ones((1, 3), "f"), [[0], [1]], axis=1)


def test_gemm_transposes_the_last_two_axes():
    a, b = Draw(0).floats(4, 4, 4), Draw(1).floats(4, 4)
    np.testing.assert_allclose(
        run("Gemm", onnx.defs.onnx_opset_version(), a, b, transA=1)[0], a.mT @ b, atol=1e-5
    )


@pytest.mark.parametrize(
    ("op", "constants", "attributes", "shape"),
    [
        ("Pad", [[0, 0, 1, 1] * 2], {"mode": "reflect"}, (0, 4, 4, 4)),
        ("DepthToSpace", [], {"blocksize": 2}, (0, 1, 4, 4)),
        ("DynamicQuantizeLinear", [], {"outputs": 3}, (0, 4, 2, 2)),
    ],
)
def test_an_empty_batch(op, constants, attributes, shape):
    y, *others = run(op, 13, np.ones((0, 4, 2, 2), "f"), *constants, **attributes)
    assert y.shape == shape
    assert others in ([], [1, 0])


def test_the_top_none():
    assert [y.shape for y in run("TopK", 11, np.ones((2, 3), "f"), [0], outputs=2)] == [(2, 0)] * 2


def test_bernoulli_gives_one_with_its_probability():
    x = np.full(4000, 0.9, "f")
    session = InferenceSession(model_of("Bernoulli", 15, x, seed=1.0).SerializeToString())
    assert session.run(None, {"x": x})[0].mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("Reshape", [[4, 2]], {}),
        ("Expand", [[2, 4]], {}),
        ("Transpose", [], {"perm": [0, 0]}),
        ("Concat", [np.ones((1, 4), "f")], {"axis": 0}),
        ("Squeeze", [[1]], {}),
        ("Softmax", [], {"axis": 2}),
        ("Split", [[2, 2]], {"axis": 1, "outputs": 2}),
        ("TopK", [[4]], {"outputs": 2}),
        ("MatMul", [np.ones((4, 2), "f")], {}),
        ("Pad", [[0, -4, 0, 0]], {}),
        ("ScatterND", [[[0]], np.ones((1, 4), "f")], {}),
        ("GatherElements", [np.zeros((3, 3), "int64")], {"axis": 1}),
    ],
)
def test_a_node_that_does_not_fit_its_input_is_refused_by_name(op, constants, attributes):
    x = np.ones((2, 3), "f")
    session = InferenceSession(model_of(op, 13, x, *constants, **attributes).SerializeToString())
    with pytest.raises(ValueError, match=op):
        session.run(None, {"x": x})


def _spelled(inputs, body, feeds, opset=17):
    """The names of the launches, once the results are seen to be ONNX Runtime's."""
    text = f'<ir_version: 10, opset_import: ["": {opset}]> spelled ({inputs}) => (y) {{ {body} }}'
    numbers = {n: f"number{i}" for i, n in enumerate(dict.fromkeys(re.findall(r"#([-.\de]+)", text)))}
    constants = "".join(f"{name} = Constant<value = float {{{n}}}>()\n" for n, name in numbers.items())
    text = re.sub(r"#([-.\de]+)", lambda found: numbers[found[1]], text).replace(
        "(y) {", f"(y) {{ {constants}"
    )
    model = onnx.parser.parse_model(text).SerializeToString()
    session, (expected,) = (
        InferenceSession(model, device=DEVICE),
        onnxruntime.InferenceSession(model).run(None, feeds),
    )
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=2e-5)
    return [
        *dict.fromkeys((step.operation.split()[0], *step.fused) for step in dpa.explain(session, feeds).steps)
    ]


def _norm(x, y):
    return f"""m = ReduceMean<axes = [-1]>({x})  d = Sub({x}, m)  s = Pow(d, #2.0)
    v = ReduceMean<axes = [-1]>(s)
    e = Add(v, #1e-5)  r = Sqrt(e)  {y} = Div(d, r)"""


def test_the_gelu_and_layer_norm_of_old_opsets_are_recognized():
    body = f"""p = MatMul(x, w)  h = Add(b, p)  q = Div(h, #1.4142135)  f = Erf(q)  g = Add(f, #1.0)
    u = Mul(h, g)
    a = Mul(u, #0.5)  p2 = MatMul(a, w)  h2 = Add(b, p2)  z = Add(h2, x)  {_norm("z", "n")}  t = Mul(n, b)
    y = Add(t, b)"""
    d = Draw(0)
    feeds = {"x": d.floats(2, 20, 32), "w": d.floats(32, 32) / 5, "b": d.floats(32)}
    found = _spelled("float[n, t, 32] x, float[32, 32] w, float[32] b", body, feeds, 11)
    assert [step[0] for step in found if step[1:] or step[0] != "linear"] == [
        "linear",
        "linear",
        "layer_norm",
    ]
    assert any("gelu" in step for step in found)


def test_a_group_norm_between_reshapes_is_one_operation():
    body = """s = Constant<value_ints = [0, 2, -1]>()  g = Reshape(x, s)
    one = Constant<value_floats = [1.0, 1.0]>()
    zero = Constant<value_floats = [0.0, 0.0]>()  n = InstanceNormalization(g, one, zero)  whole = Shape(x)
    b = Reshape(n, whole)  t = Mul(b, w)  y = Add(t, w)"""
    feeds = {"x": Draw(0).floats(2, 4, 5, 6), "w": Draw(1).floats(4, 1, 1)}
    assert _spelled("float[n, 4, h, v] x, float[4, 1, 1] w", body, feeds) == [("group_norm",)]


def test_a_signals_norm_takes_a_weight_for_each_channel():
    feeds = {"x": Draw(0).floats(1, 4, 30), "w": Draw(1).floats(1, 4, 1)}
    body = f"{_norm('x', 'n')}  t = Mul(w, n)  y = Add(t, w)"
    assert _spelled("float[1, 4, length] x, float[1, 4, 1] w", body, feeds) == [("group_norm",)]


def test_attention_whose_softmax_is_cleared_of_nan_is_recognized():
    body = """t = Transpose<perm = [0, 1, 3, 2]>(k)  p = MatMul(q, t)  s = Div(p, #4.0)  a = Add(s, mask)
    w = Softmax<axis = 3>(a)  bad = IsNaN(w)  safe = Where(bad, #0.0, w)  y = MatMul(safe, v)"""
    feeds = dict(zip("qkv", Draw(0).floats(3, 2, 2, 24, 16), strict=True)) | {"mask": np.zeros((24, 24), "f")}
    feeds["mask"][1], feeds["q"][0, 0, 3, 0], feeds["v"][1, 1, 2, 5] = -np.inf, np.nan, np.nan
    inputs = ", ".join(f"float[n, 2, t, 16] {name}" for name in "qkv") + ", float[t, t] mask"
    found = {step[0] for step in _spelled(inputs, body, feeds, 11)}
    assert "attention" in found
    assert "softmax" not in found


def test_an_exported_write_to_a_slice_scatters_nothing():
    body = """whole = Shape(x)  zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
    n = Gather(whole, zero)
    rows = Range(zero, n, one)  axes = Constant<value_ints = [1, 2]>()  first = Unsqueeze(rows, axes)
    s = Shape(first)
    second = Expand(one, s)  at = Concat<axis = -1>(first, second)  y = ScatterND(x, at, part)"""
    feeds = {"x": Draw(0).floats(5, 3), "part": Draw(1).floats(5, 1)}
    assert {step[0] for step in _spelled("float[n, 3] x, float[n, 1] part", body, feeds)} == {"write"}
