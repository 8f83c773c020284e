"""Converted layers against PyTorch's own, each call after one of PyTorch's, as in a model.

`python -m benchmarks.converted [--device cuda] [--dtype float16] [--training]` times our kernels on every
layer, and shows whether `convert` takes the call. The limits in `dparrays/torch/serving.py` come from it.
"""

import argparse
import contextlib
import copy
import statistics
import time

import torch
from torch import nn

import dparrays as dpa
from dparrays.torch import convert, serving

# The layer, its input's shape without the batch, and batches for a CPU and for a GPU.
CASES = [
    (lambda: nn.GroupNorm(32, 128), (128, 32, 32), (4, 16, 64), (8, 32, 128, 512)),
    (lambda: nn.GroupNorm(32, 256), (256, 128, 128), (1, 4), (1, 4)),
    (lambda: nn.GroupNorm(512, 512), (512, 9599), (1, 2), (2, 8)),
    (lambda: nn.ConvTranspose2d(512, 256, 4, 2, 1), (512, 8, 8), (1, 4, 16), (16, 64, 256)),
    (lambda: nn.ConvTranspose2d(512, 256, 2, 2), (512, 16, 16), (1, 8), (8, 64)),
    (lambda: nn.ConvTranspose2d(64, 32, 2, 2), (64, 128, 128), (1, 4), (4, 32)),
    (lambda: nn.ConvTranspose1d(256, 128, 8, 4, 2), (256, 400), (1, 8), (8, 64)),
    (lambda: nn.ConvTranspose2d(64, 3, 4, 2, 1), (64, 64, 64), (2, 16), (16, 128)),
    (lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64), (64, 32, 32), (1, 8), (4, 32)),
    (lambda: nn.LSTM(64, 64, batch_first=True), (40, 64), (1, 32), (1, 256)),
    (lambda: nn.LSTM(512, 512, 2, batch_first=True), (16, 512), (1, 16), (1, 64)),
    (lambda: nn.LSTM(512, 512, 2, batch_first=True), (100, 512), (1, 16), (1, 16, 64, 256)),
    (lambda: nn.LSTM(1024, 1024, batch_first=True), (100, 1024), (1,), (1, 16, 128)),
]


def is_taken(layer, x):
    if isinstance(layer, nn.GroupNorm):
        return serving.takes_group_norm(layer, x)
    return (serving.takes_lstm if isinstance(layer, nn.LSTM) else serving.takes_conv_transpose)(layer, x)


def seconds(layer, x, repeats):
    """Of a call, with a brief operation of PyTorch's that keeps its threads awake."""
    before, wait = x.new_ones(1 << 17), torch.cuda.synchronize if x.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        before.neg_()
        y = layer(x)
        if x.requires_grad:
            y = y[0] if isinstance(y, tuple) else y
            torch.autograd.grad(y, [x, *layer.parameters()], y.detach())
    wait()
    return (time.perf_counter() - start) / repeats


def compare(layer, x, rounds):
    """The median seconds of PyTorch's layer and of ours."""
    ours = convert(copy.deepcopy(layer))
    rivals = [(layer, contextlib.nullcontext), (ours, lambda: dpa.use_kernel("gpu" if x.is_cuda else "cpu"))]
    samples = [[], []]
    for _ in range(rounds):
        for (rival, context), times in zip(rivals, samples, strict=True):
            with context():
                seconds(rival, x, 1)
                times.append(seconds(rival, x, 10 if x.is_cuda else 3))
    return [statistics.median(times) for times in samples]


def table(device, dtype, training, rounds, cases=CASES):
    for make, shape, *batches in cases:
        layer = make().to(device, dtype)
        for batch in batches[device != "cpu"]:
            x = torch.randn(batch, *shape, device=device, dtype=dtype, requires_grad=training)
            with torch.set_grad_enabled(training):
                theirs, ours = compare(layer, x, rounds)
                taken = "taken" if is_taken(layer, x) else "left"
            name = f"{type(layer).__name__}{tuple(next(layer.parameters()).shape)}"
            times = f"{1e6 * theirs:.0f} | {1e6 * ours:.0f} | {theirs / ours:.2f}"
            yield f"| {name} | {tuple(x.shape)} | {times} | {taken} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    print("| Layer and weight | Input | PyTorch, µs | dparrays, µs | Speed-up | Call |")
    print("|---|---|--:|--:|--:|---|")
    for row in table(given.device, getattr(torch, given.dtype), given.training, given.rounds):
        print(row, flush=True)


if __name__ == "__main__":
    main()
