"""The cases as ONNX graphs, for ONNX Runtime and OpenVINO, and as ncnn layers. All pack weights once."""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

from .cases import axes_in_memory, operands, orders
from .timing import as_tensor, on_cpu, timed

_ONNX_GATES = [0, 3, 1, 2]  # the blocks i, o, f, g among PyTorch's i, f, g, o


def node(*arguments, **attributes):
    from onnx import helper

    return helper.make_node(*arguments, **attributes)


def _graph(case, arrays):
    """The nodes and constants that lead from "x" to "y", or None if ONNX has no such operation."""
    op = case["op"]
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
    return [node("LSTM", ["x", *constants], ["y"], **options)], constants


def _model(nodes, constants, x, order):
    """Serialized. With channels last it has a transpose at each end, which the engine may fuse or drop."""
    from onnx import TensorProto, helper, numpy_helper

    if order == "last":
        axes = axes_in_memory(x.ndim, order)
        for each in nodes:
            for names in (each.input, each.output):
                names[:] = [f"{name} first" if name in ("x", "y") else name for name in names]
        entry = node("Transpose", ["x"], ["x first"], perm=np.argsort(axes).tolist())
        nodes = [entry, *nodes, node("Transpose", ["y first"], ["y"], perm=axes)]
    ends = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (("x", x.shape), ("y", None))
    )
    graph = helper.make_graph(
        nodes, "layer", *ends, [numpy_helper.from_array(a, n) for n, a in constants.items()]
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10
    ).SerializeToString()


def without_padding(case, y):
    """The peers project every step, and we only those within a sequence's length."""
    if case["op"] != "lstm_project":
        return y
    y = as_tensor(y).reshape(case["batch"], case["steps"], -1)
    return y * y.new_tensor(np.arange(case["steps"]) < operands(case)["lengths"][:, None])[..., None]


def trial(job, case):
    """It has no variant if the engine lacks the operation."""
    arrays, calls = operands(case), {}
    if job.engine == "ncnn":
        call, unpack = _ncnn(case, arrays, job.threads)
        return timed({"first": call}, on_cpu, lambda results: np.array(unpack(results)))
    for order in orders(case) if _graph(case, arrays) else ():
        axes = [1, 0, 2] if case["op"] == "lstm" else axes_in_memory(arrays["x"].ndim, order)
        x, back = (
            arrays["x"].transpose(axes).copy(),
            [2, 0, 1, 3] if case["op"] == "lstm" else np.argsort(axes),
        )
        run = RUNTIMES[job.engine](_model(*_graph(case, arrays), x, order), x, job.threads)
        calls[order] = lambda run=run, back=tuple(back): run().transpose(back)
    return timed(calls, on_cpu, lambda y: without_padding(case, y))


@functools.cache
def _share_one_pool(threads):
    """With a pool for each memory order, the idle one's threads would spin through the other's turn."""
    import onnxruntime

    onnxruntime.set_global_thread_pool_sizes(threads, 1)


def _onnx_runtime(model, x, threads):
    import onnxruntime

    _share_one_pool(threads)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads, options.log_severity_level = False, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def _openvino(model, x, threads):
    sys.modules["openvino_telemetry"] = None  # so that importing OpenVINO reports to nobody
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    # Its result lies in a buffer that it keeps, which spares it an allocation.
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}  # each takes an ONNX model or its path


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
