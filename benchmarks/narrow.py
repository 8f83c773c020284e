"""Writes the table of docs/narrow.md: each mode on pretrained models, beside ONNX Runtime.

Both engines run one exported file, each mode in a new process, whose growth is then the model's memory.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[1] / "docs/narrow.md"
CASES = {  # the model, and its tokens
    "MiniLM, 128 tokens": ("MiniLM", 128),
    "ViT, one image": ("ViT", 0),
    "SmolLM2, 128 tokens": ("SmolLM2", 128),
}
MODES = {  # our session's options, or the file that ONNX Runtime gets
    "float32": {},
    '`precision="half"`': {"precision": "half"},
    '`weights="int8"`': {"weights": "int8"},
    "ONNX Runtime, float32": "float32.onnx",
    "ONNX Runtime, int8": "int8.onnx",
}


def export(case, folder):
    """The model in both types, its input, and eager PyTorch's result."""
    import torch
    from onnxruntime.quantization import quantize_dynamic

    from .pretrained import load

    folder.mkdir(parents=True, exist_ok=True)
    model, x = load(*CASES[case])
    with torch.no_grad():
        torch.onnx.export(
            model, (x,), folder / "float32.onnx", input_names=["x"], opset_version=20, dynamo=False
        )
        quantize_dynamic(
            folder / "float32.onnx",
            folder / "int8.onnx",
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
        )
        np.savez(folder / "sample.npz", x=x, y=model(x))


def _resident():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(mode, folder):
    """Milliseconds, MiB, and the relative Euclidean error."""
    import onnxruntime

    import dparrays as dpa
    from dparrays.onnx import InferenceSession

    x, expected = np.load(folder / "sample.npz").values()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    dpa.activate(np.ones(1, "float32"), "relu")  # loads the driver, which is no part of the model
    before = _resident()
    if isinstance(MODES[mode], str):
        session = onnxruntime.InferenceSession(folder / MODES[mode], options)
    else:
        session = InferenceSession(folder / "float32.onnx", options, **MODES[mode])
    times = []
    while len(times) < 4 or sum(times[1:]) < 0.7:
        start = time.perf_counter()
        (y,) = session.run(None, {"x": x})
        times.append(time.perf_counter() - start)
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    return 1e3 * statistics.median(times[1:]), _resident() - before, float(error)


def table(figures):
    lines = ["| Model | Mode | ms | Speed-up | MiB | Error |", "|---|---|--:|--:|--:|--:|"]
    for case, modes in figures.items():
        for at, (mode, (ms, memory, error)) in enumerate(modes.items()):
            speed_up, shown = modes["float32"][0] / ms, f"{error:.1e}".replace("e-0", "e-")
            lines.append(
                f"| {'' if at else case} | {mode} | {ms:.3g} | {speed_up:.2f} | {memory:.0f} | {shown} |"
            )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.narrow", description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the exported models, which take 1.5 GB")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    folders = {case: options.folder / model for case, (model, _) in CASES.items()}
    if options.one:
        print(json.dumps(measure(options.one[1], folders[options.one[0]])))
        return
    figures = {case: {} for case in CASES}
    for case, folder in folders.items():
        if not (folder / "sample.npz").exists():
            export(case, folder)
        for turn, mode in itertools.product(range(3), MODES):
            command = sys.executable, "-m", __spec__.name, options.folder, "--one", case, mode
            found = json.loads(subprocess.check_output(command))
            if turn:  # the first compiles, which takes memory
                figures[case][mode] = min(figures[case].get(mode, found), found)
    print(text := table(figures))
    PAGE.write_text(
        re.sub(r"(?s)(<!-- modes -->).*?(<!-- end -->)", rf"\1\n\n{text}\n\n\2", PAGE.read_text())
    )


if __name__ == "__main__":
    main()
