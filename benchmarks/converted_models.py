"""Whole models before and after `convert`, with PyTorch's default flags.

`python -m benchmarks.converted_models [MODEL ...] [--device cuda] [--dtype float16] [--training]` leaves out
the models in which `convert` finds nothing to swap. Each model is timed with channels first and last.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

from dparrays.torch import convert

from . import models

NAMES = ("unet", "vae-decoder", "ddpm", "hifigan", "encodec-decoder", "wav2vec2-front")


def speech_front_end():
    """Wav2vec2's seven convolutions, with one group norm amid PyTorch's own work."""
    layers = nn.Sequential(nn.Conv1d(1, 512, 10, 5, bias=False), nn.GroupNorm(512, 512), nn.GELU())
    for window in (3, 3, 3, 3, 2, 2):
        layers.extend([nn.Conv1d(512, 512, window, 2, bias=False), nn.GELU()])
    return layers.eval()


def build(name, device, dtype):
    if name in models.MODELS:
        return models.build(name, device, dtype)
    x = torch.randn(1 if device == "cpu" else 16, 1, 48_000)
    return speech_front_end().to(device, dtype), x.to(device, dtype)


def seconds(model, x, training):
    repeats, wait = (3, torch.cuda.synchronize) if x.is_cuda else (1, lambda: None)
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        with torch.set_grad_enabled(training):
            y = model(x)
        if training:
            torch.autograd.grad(y.square().mean(), list(model.parameters()), allow_unused=True)
    wait()
    return (time.perf_counter() - start) / repeats


def rivals(name, device, dtype, training):
    """For each memory order: its name, the model before and after, and the input. All have run once."""
    model, x = build(name, device, dtype)
    orders = {"first": torch.contiguous_format} | ({"last": torch.channels_last} if x.ndim == 4 else {})
    for order, memory_format in orders.items():
        eager = copy.deepcopy(model).train(training).to(memory_format=memory_format)
        pair, given = (eager, convert(copy.deepcopy(eager))), x.contiguous(memory_format=memory_format)
        for each in pair:
            seconds(each, given, training)
        yield order, pair, given


def row(name, order, pair, x, training, rounds):
    samples = [[seconds(each, x, training) for each in pair] for _ in range(rounds)]
    eager, converted = (1e3 * statistics.median(times) for times in zip(*samples, strict=True))
    speed_up = statistics.median(before / after for before, after in samples)
    return f"| {name} | {order} | {eager:.3g} | {converted:.3g} | {speed_up:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print("| Model | Channels | Eager, ms | Converted, ms | Speed-up |\n|---|---|--:|--:|--:|")
    for name in given.models:
        for case in rivals(name, given.device, getattr(torch, given.dtype), given.training):
            print(row(name, *case, given.training, given.rounds), flush=True)


if __name__ == "__main__":
    main()
