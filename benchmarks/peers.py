"""The cases as ONNX graphs, for ONNX Runtime and OpenVINO. Both prepare the weights once."""

import sys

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
    make = _onnx_runtime if engine == "ONNX Runtime" else _openvino
    return make(model, x, threads), lambda y: y.transpose(2, 0, 1, 3) if is_lstm else y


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
