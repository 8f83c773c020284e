"""Attention alone, forward or backward, against the quickest of PyTorch's backends."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timing import OURS, between_events, on_cpu, timed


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


def described(case):
    notes = (*case[:5], case.keys and f"{case.keys} keys", case.shared and f"{case.shared} shared")
    return ", ".join(str(note) for note in notes if note)


def _ours(q, k, v, mask, causal):
    import dparrays.torch

    module = dparrays.torch if q.requires_grad else dparrays
    return module.attention(q, k, v, mask=mask, causal=causal)


def _backward(forward, leaves):
    """The gradients of q, k and v, from one recorded forward pass."""
    y = forward()
    grad = torch.empty_like(y).copy_(leaves[0].detach().roll(1, 2))
    return functools.partial(torch.autograd.grad, y, leaves, grad, retain_graph=True)


def prepare(job, backward=False):
    """Each of PyTorch's fused backends that takes the call is a variant, and else its plain one is."""
    torch.manual_seed(0)
    case, calls = CASES[job.device][job.case], {}
    (*leaves, mask), causal = operands(case, job.device, getattr(torch, job.dtype)), case.hiding == "causal"
    leaves, on_gpu = [x.detach().requires_grad_(backward) for x in leaves], job.device == "cuda"

    def checked(*forward):
        call = functools.partial(*forward, *leaves, mask, causal)
        with torch.set_grad_enabled(backward):
            (call := _backward(call, leaves) if backward else call)()
        return call

    if job.engine == OURS:
        calls["first"] = checked(_ours)
    for backend in () if calls else (*_BACKENDS, SDPBackend.MATH) if on_gpu else [None]:
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if backend != SDPBackend.MATH or not calls:
                calls[backend.name if calls else "first"] = checked(pytorchs, backend)
    return timed(calls, between_events if on_gpu else on_cpu, lambda y: torch.cat(y, 1) if backward else y)
