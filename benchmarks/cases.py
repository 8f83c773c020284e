"""The benchmark cases: layers of real networks, with random operands.

Shapes are (N, C, *spatial). Convolutions and norms have a bias, and norms a weight. Sequence
lengths are spread evenly from `shortest` to `steps`, then shuffled. On a GPU, the batch of the
"convolutions" is multiplied by `gpu_batch`.
"""

import json
from pathlib import Path

import numpy as np

CASES = {
    device: {case["name"]: case for case in cases}
    for device, cases in json.loads(Path(__file__).with_name("cases.json").read_text()).items()
}


def orders(case):
    """Images are run in both memory orders; sequences have only one."""
    return ("first", "last") if "x" in case else ("first",)


def axes_in_memory(rank, order):
    return [0, *range(2, rank), 1] if order == "last" else list(range(rank))


def in_order(array, order):
    axes = axes_in_memory(array.ndim, order)
    return np.ascontiguousarray(array.transpose(axes)).transpose(np.argsort(axes))


def operands(case, order="first", dtype="float32"):
    """NumPy arrays, by name."""
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (rng.standard_normal(shape, "float32") * np.float32(scale)).astype(dtype)

    if "x" not in case:
        directions, hidden, inputs = case["directions"], case["hidden"], case["inputs"]
        lengths = np.linspace(case["shortest"], case["steps"], case["batch"]).round().astype(np.int64)
        return {
            "x": normal(case["batch"], case["steps"], inputs),
            "weight_ih": normal(directions, 4 * hidden, inputs, scale=inputs**-0.5),
            "weight_hh": normal(directions, 4 * hidden, hidden, scale=hidden**-0.5),
            "bias": normal(directions, 4 * hidden),
            "lengths": rng.permutation(lengths),
        }
    arrays, channels = {"x": in_order(normal(*case["x"]), order)}, case["x"][1]
    if case["op"] == "conv_transpose":
        arrays["weight"] = normal(*case["weight"], scale=(channels / case["groups"]) ** -0.5)
        arrays["bias"] = normal(case["weight"][1] * case["groups"])
    elif case["op"] == "conv":
        arrays["weight"] = normal(*case["weight"], scale=np.prod(case["weight"][1:]) ** -0.5)
        arrays["bias"] = normal(case["weight"][0])
    elif case["op"] != "avg_unpool":
        arrays |= {"weight": normal(channels), "bias": normal(channels)}
    if case["op"] == "group_norm_backward" or (case["op"] == "group_norm" and case.get("pair")):
        arrays["grad"] = in_order(normal(*case["x"]), order)
    return arrays


def _training_cases(device):
    """Each transposed convolution's mirror image, and every layer's forward and backward passes together."""
    for name, case in CASES[device].items():
        if case["op"] == "conv_transpose":
            extra = case["output_padding"] - 2 * case["padding"]
            sizes = [
                (n - 1) * case["stride"] + k + extra
                for n, k in zip(case["x"][2:], case["weight"][2:], strict=True)
            ]
            mirror = case | {"op": "conv", "x": [case["x"][0], case["weight"][1] * case["groups"], *sizes]}
            yield mirror | {"name": f"{name}-conv"}
            yield mirror | {"name": f"{name}-conv-pair", "pair": True}
        if case["op"] in ("conv_transpose", "group_norm", "lstm"):
            yield case | {"name": f"{name}-pair", "pair": True}


CASES["training"] = {case["name"]: case for case in _training_cases("cpu")}
CASES["convolution training"] = {
    f"{name}-pair": case | {"name": f"{name}-pair", "pair": True}
    for name, case in CASES["convolutions"].items()
}
CASES["gpu training"] = {case["name"]: case for case in _training_cases("gpu")}
