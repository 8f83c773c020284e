"""The cases as ONNX graphs, for ONNX Runtime and OpenVINO, and as ncnn layers. All pack weights once."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_ONNX_GATES = [0, 3, 1, 2]  # the blocks i, o, f, g among PyTorch's i, f, g, o


def _graph(case, arrays):
    """The nodes and constants that lead from "x" to "y", or None if ONNX has no such operation."""
    op, node = case["op"], helper.make_node
    if op.startswith("conv"):
        rank = arrays["x"].ndim - 2
        options = {
            "strides": [case["stride"]] * rank,
            "pads": [case["padding"]] * 2 * rank,
            "dilations": [case.get("dilation", 1)] * rank,
            "group": case["groups"],
        }
        if op == "conv_transpose":
            options["output_padding"] = [case["output_padding"]] * rank
        convolve = node(
            "Conv" if op == "conv" else "ConvTranspose", ["x", "weight", "bias"], ["y"], **options
        )
        return [convolve], {"weight": arrays["weight"], "bias": arrays["bias"]}
    if op == "group_norm":
        inputs, name = ["x", "weight", "bias"], "z" if case["activation"] else "y"
        if case["groups"] == case["x"][1]:
            nodes = [node("InstanceNormalization", inputs, [name])]
        else:
            nodes = [node("GroupNormalization", inputs, [name], num_groups=case["groups"])]
        if case["activation"] == "silu":
            nodes += [node("Sigmoid", ["z"], ["gate"]), node("Mul", ["z", "gate"], ["y"])]
        elif case["activation"]:
            nodes.append(node(case["activation"].capitalize(), ["z"], ["y"]))
        return nodes, {"weight": arrays["weight"], "bias": arrays["bias"]}
    if op == "avg_unpool":  # as a depthwise transposed convolution
        channels, window = case["x"][1], case["window"]
        weight = np.full((channels, 1, window, window), window**-2, "float32")
        return [
            node("ConvTranspose", ["x", "weight"], ["y"], strides=[case["stride"]] * 2, group=channels)
        ], {"weight": weight}
    if op == "lstm_project":
        constants = {
            "weight": arrays["weight_ih"].reshape(-1, case["inputs"]).T.copy(),
            "bias": arrays["bias"].ravel(),
        }
        return [node("MatMul", ["x", "weight"], ["z"]), node("Add", ["z", "bias"], ["y"])], constants
    return _lstm_graph(case, arrays) if op == "lstm" else None


def _lstm_graph(case, arrays):
    def reordered(name):
        blocks = np.split(arrays[name], 4, 1)
        return np.concatenate([blocks[gate] for gate in _ONNX_GATES], 1)

    constants = {name: reordered(name) for name in ("weight_ih", "weight_hh")}
    constants["bias"] = np.concatenate([reordered("bias"), 0 * arrays["bias"]], 1)
    constants["lengths"] = arrays["lengths"].astype("int32")
    options = {
        "hidden_size": case["hidden"],
        "direction": "bidirectional" if case["directions"] == 2 else "forward",
    }
    return [helper.make_node("LSTM", ["x", *constants], ["y"], **options)], constants


def peer_call(engine, case, arrays, threads):
    """The call, and what turns its result into dparrays' axes; or None if the engine lacks the operation."""
    if engine == "ncnn":
        return _ncnn(case, arrays, threads) if case["op"] == "conv" else None
    if not (found := _graph(case, arrays)):
        return None
    (nodes, constants), is_lstm = found, case["op"] == "lstm"
    x = np.ascontiguousarray(arrays["x"].swapaxes(0, 1) if is_lstm else arrays["x"])
    ends = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)]
        for n, shape in (("x", x.shape), ("y", None))
    )
    graph = helper.make_graph(
        nodes, case["name"], *ends, [numpy_helper.from_array(a, n) for n, a in constants.items()]
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10
    ).SerializeToString()
    return RUNTIMES[engine](model, x, threads), lambda y: y.transpose(2, 0, 1, 3) if is_lstm else y


def _onnx_runtime(model, x, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def _openvino(model, x, threads):
    sys.modules["openvino_telemetry"] = None  # so that importing OpenVINO reports to nobody
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    # Its result lies in a buffer that it keeps, which spares it an allocation.
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}  # each takes a serialized ONNX model


def _ncnn(case, arrays, threads):
    """It has no batch axis, so it takes a sample at a time. Both ends stay in its own packed layout."""
    import ncnn

    weight, rank = arrays["weight"], arrays["x"].ndim - 2
    layer = "Convolution" + "DepthWise" * (case["groups"] > 1) + {1: "1D", 2: "", 3: "3D"}[rank]
    fields = {
        0: len(weight),
        2: case["dilation"],
        3: case["stride"],
        4: case["padding"],
        5: 1,
        6: weight.size,
    }
    fields |= {7: case["groups"]} | dict(zip((1, 11, 21), weight.shape[:1:-1], strict=False))
    net = ncnn.Net()
    net.opt.num_threads, net.opt.lightmode = threads, False
    for option in ("bf16_storage", "bf16_packed", "fp16_storage", "fp16_packed", "fp16_arithmetic"):
        setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        text, weights = Path(folder, "layer.param"), Path(folder, "layer.bin")
        settings = " ".join(f"{key}={value}" for key, value in fields.items())
        text.write_text(f"7767517\n2 2\nInput x 0 1 x\n{layer} y 1 1 x y {settings}\n")
        weights.write_bytes(bytes(4) + weight.tobytes() + arrays["bias"].tobytes())  # zero stands for float32
        net.load_param(str(text))
        net.load_model(str(weights))
    widest = 16 if "avx512f" in Path("/proc/cpuinfo").read_text() else 8
    lanes = next(n for n in (widest, 8, 4, 1) if case["x"][1] % n == 0)
    samples = [ncnn.convert_packing(ncnn.Mat(sample).clone(), lanes) for sample in arrays["x"]]

    def run(sample):
        result = ncnn.Mat()
        with net.create_extractor() as extractor:
            extractor.input("x", sample)
            extractor.extract("y", result, 1)
        return result

    return lambda: list(map(run, samples)), lambda results: [
        np.array(ncnn.convert_packing(y, 1)) for y in results
    ]
