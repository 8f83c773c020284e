"""Attention alone, against the quickest of PyTorch's backends: `python -m benchmarks.attention`."""

import argparse
import contextlib
import functools
import statistics
import time
import warnings
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import dparrays as dpa

from .timing import between_events, on_cpu


class Case(NamedTuple):
    batch: int
    heads: int
    queries: int
    size: int
    hiding: str = ""  # "causal", or a mask: "triangle", "padding" or "bias"
    keys: int = 0  # if not the queries
    shared: int = 0  # if not the heads


CASES = {
    "cuda": {
        "vit": Case(64, 12, 197, 64),
        "bert": Case(32, 12, 512, 64),
        "whisper": Case(32, 6, 1500, 64),
        "gpt2": Case(16, 12, 1024, 64, "causal"),
        "unet": Case(8, 8, 4096, 40),
        "llama": Case(4, 32, 4096, 128, "causal"),
        "bert-padded": Case(32, 12, 512, 64, "padding"),
        "smollm-masked": Case(16, 9, 1024, 64, "triangle", shared=3),
        "t5": Case(32, 12, 512, 64, "bias"),
        "swin": Case(4096, 3, 49, 32, "bias"),
        "smollm-decoding": Case(1, 9, 1, 64, "padding", keys=1024, shared=3),
        "llama-decoding": Case(8, 32, 1, 128, keys=8192, shared=8),
    },
    "cpu": {
        "vit": Case(1, 12, 197, 64),
        "bert": Case(1, 12, 512, 64),
        "whisper": Case(1, 6, 1500, 64),
        "gpt2": Case(1, 12, 1024, 64, "causal"),
        "unet": Case(1, 1, 4096, 40),
        "llama": Case(1, 1, 4096, 128, "causal"),
        "bert-short": Case(1, 12, 128, 64),
        "minilm-padded": Case(8, 12, 128, 32, "padding"),
        "minilm-sentence": Case(1, 12, 24, 32),
        "smollm-masked": Case(1, 9, 512, 64, "triangle", shared=3),
        "swin": Case(64, 3, 49, 32, "bias"),
        "smollm-decoding": Case(1, 9, 1, 64, "padding", keys=1024, shared=3),
        "gpt2-decoding": Case(1, 12, 1, 64, keys=1024),
        "llama-decoding": Case(1, 32, 1, 128, keys=8192, shared=8),
    },
}
_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def operands(case, device, dtype):
    normal = functools.partial(torch.randn, device=device, dtype=dtype)
    keys, mask = case.keys or case.queries, None
    q = normal(case.batch, case.queries, case.heads, case.size).transpose(1, 2)  # as a projection leaves it
    k, v = normal(2, case.batch, keys, case.shared or case.heads, case.size).transpose(2, 3)
    if case.keys:  # a cache
        k, v = k.contiguous(), v.contiguous()
    if case.hiding == "triangle":
        mask = torch.ones(1, 1, keys, keys, device=device).tril().bool()
    elif case.hiding == "padding":
        lengths = torch.linspace(keys, keys // 2, case.batch, device=device).view(-1, 1, 1, 1)
        mask = torch.arange(keys, device=device) < lengths
    elif case.hiding == "bias":
        mask = normal(1, case.heads, case.queries, keys)
    return q, k, v, mask


def pytorchs(backend, q, k, v, mask, causal):
    with sdpa_kernel(backend) if q.is_cuda else contextlib.nullcontext():
        shares = q.shape[1] != k.shape[1]
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=shares)


def measure(case, device, dtype, rounds):
    """Our time and PyTorch's in microseconds, and the largest difference over the largest value."""
    (q, k, v, mask), causal = operands(case, device, dtype), case.hiding == "causal"
    calls = [functools.partial(dpa.attention, q, k, v, mask=mask, causal=causal)]
    for backend in (*_BACKENDS, SDPBackend.MATH) if q.is_cuda else [None]:
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            if backend != SDPBackend.MATH or len(calls) == 1:
                expected = pytorchs(backend, q, k, v, mask, causal)
                calls.append(functools.partial(pytorchs, backend, q, k, v, mask, causal))
    difference = float((calls[0]() - expected).abs().max() / expected.abs().max())

    def timed(call):
        time.sleep(0 if q.is_cuda else 0.03)  # for the other engine's threads to stop spinning
        return 1e3 * (between_events if q.is_cuda else on_cpu)(call)

    times = [[timed(call) for call in calls] for _ in range(rounds)]
    ours, *theirs = map(statistics.median, zip(*times, strict=True))
    return ours, min(theirs), difference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--device", choices=CASES, default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    given, ratios = parser.parse_args(), []
    print("| Case | Batch, heads, queries, size | Ours, µs | PyTorch, µs | Ratio | Difference |")
    print("|---|---|--:|--:|--:|--:|")
    for name in given.cases or CASES[given.device]:
        case = CASES[given.device][name]
        ours, theirs, difference = measure(case, given.device, getattr(torch, given.dtype), given.rounds)
        notes = (*case[:5], case.keys and f"{case.keys} keys", case.shared and f"{case.shared} shared")
        shape, ratios = ", ".join(str(note) for note in notes if note), [*ratios, theirs / ours]
        print(f"| {name} | {shape} | {ours:.0f} | {theirs:.0f} | {ratios[-1]:.2f} | {difference:.0e} |")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
