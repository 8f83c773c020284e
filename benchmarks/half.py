"""Narrow products with frozen weights: linear layers against our default, and models against the peers."""

import functools

import numpy as np
import torch

from . import whole
from .models import build
from .timing import OURS, Trial, on_cpu, queued, timed

FLOAT32 = "Our float32"
CONVOLUTIONAL = ("resnet50", "mobilenet-v2", "convnext-tiny")
# Rows, inputs and outputs in the models of `TRANSFORMERS`, once the products of one input are joined.
LAYERS = {
    f"{model}-{layer}": (rows, inputs, outputs)
    for model, rows, width, joined, hidden, gates in [
        ("minilm", 1024, 384, 1152, 1536, 1),
        ("bert-base", 128, 768, 2304, 3072, 1),
        ("vit-base", 197, 768, 2304, 3072, 1),
        ("swin-first", 6272, 96, 288, 384, 1),
        ("swin-third", 392, 384, 1152, 1536, 1),
        ("whisper", 1500, 384, 1152, 1536, 1),
        ("gpt2", 256, 768, 2304, 3072, 1),
        ("smollm", 256, 576, 960, 1536, 2),
        ("latent-unet", 256, 320, 960, 1280, 2),
    ]
    for layer, inputs, outputs in [
        ("qkv", width, joined),
        ("out", width, width),
        ("up", width, gates * hidden),
        ("down", hidden, width),
    ]
}
# The side of a square weight, its type, and the rows.
CHAINS = {
    f"{dtype}-{side}-{rows}": (side, dtype, rows)
    for side, dtype in [(1024, "float16"), (4096, "float16"), (2048, "float32")]
    for rows in (1, 16, 32, 128, 2048)
}
DEFAULT, _CHAIN_LENGTH = "Our default", 32


def layer(job):
    import dparrays as dpa

    dpa.set_num_threads(job.threads)
    (rows, inputs, outputs), rng = LAYERS[job.case], np.random.default_rng(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    x, weight, bias, y = (dpa.asarray(rng.standard_normal(shape, "float32")) for shape in shapes)
    precision = "half" if job.engine == OURS else "float32"
    call = functools.partial(dpa.linear, x, dpa.freeze(weight), bias, precision=precision, out=y)
    return timed({"first": call}, on_cpu)


def int8_chain(job):
    """The time of one layer, in a program of so many that the card does not wait for the host."""
    import dparrays as dpa

    (side, dtype, rows), mode = CHAINS[job.case], "int8" if job.engine == OURS else None
    torch.manual_seed(0)
    randn = functools.partial(torch.randn, dtype=getattr(torch, dtype), device=job.device)
    weights = [dpa.freeze(randn(side, side) / side**0.5, mode) for _ in range(_CHAIN_LENGTH)]
    chain = dpa.jit(lambda x: functools.reduce(dpa.linear, weights, x))
    trial = timed({"first": functools.partial(chain, randn(rows, side))}, queued)
    return Trial(lambda: {"first": trial.one_round()["first"] / _CHAIN_LENGTH}, trial.results)


def model(job):
    if job.engine not in (OURS, FLOAT32):
        return whole.inference(job)
    from dparrays.torch.backend import compile_graph

    net, x = build(job.case, job.device)
    options = {"freeze": True, "precision": "half" if job.engine == OURS else None}
    fast = torch.no_grad()(torch.compile(net, backend=compile_graph, dynamic=False, options=options).__call__)
    return timed({"first": functools.partial(fast, x)}, on_cpu if job.device == "cpu" else queued)
