"""What it costs when sizes change from call to call, and when a graph is large. Each is measured once."""

import functools
import re
import statistics
from pathlib import Path

import numpy as np
import torch

from .models import build, random_input
from .timing import OURS, Trial, digest, milliseconds
from .whole import compiled

_SHAPES = {
    "minilm": [(1, length) for length in range(17, 47)],
    "resnet50": [(1, 3, side, side) for side in range(200, 249, 4)],
}
_NEW_TOKENS = 24


def _new_sizes(job):
    """Three of the sizes load the kernels, and the others are new."""
    model, x = build(job.case, job.device, getattr(torch, job.dtype))
    inputs = [random_input(model, shape).to(x) for shape in _SHAPES[job.case]]
    forward = torch.no_grad()(compiled(model, job.engine, frozen=True, dynamic=True).__call__)
    results = [digest(forward(inputs.pop(at))) for at in (0, len(inputs) // 2, -1)]

    def measure():
        times = [[milliseconds(functools.partial(forward, x)) for _ in range(4)] for x in inputs]
        seen = [statistics.median(later) for _, *later in times]
        extra = [first - later for (first, *_), later in zip(times, seen, strict=True)]
        figures = {
            "a seen size, ms": statistics.median(seen),
            "a new size, ms more": statistics.median(extra),
        }
        if job.device == "cpu":
            resident = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
            figures["resident after all sizes, MiB"] = resident / 1024
        return figures

    return Trial(measure, {"first": np.concatenate(results)})


def _generation(job):
    model, ids = build("smollm", job.device, getattr(torch, job.dtype))
    body = model.body
    body.forward = compiled(body.forward, job.engine, frozen=True, dynamic=True)

    def generate(prompt, count, **options):
        return body.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **options)

    logits = generate(ids[:, :16], 4, output_logits=True, return_dict_in_generate=True).logits

    def measure():
        taken = milliseconds(lambda: generate(ids[:, :32], _NEW_TOKENS))
        return {"tokens a second, on new lengths": 1e3 * _NEW_TOKENS / taken}

    return Trial(measure, {"first": digest(torch.cat(logits))})


def _large_graphs(job):
    if job.engine != OURS:
        return Trial(dict, {})
    import dparrays as dpa

    weight, x = dpa.freeze(np.eye(16, dtype="float32")), dpa.asarray(np.ones((16, 16), "float32"), job.device)

    def plan(nodes):
        def chain(x):
            for _ in range(nodes // 4):
                x = np.tanh(dpa.linear(x, weight)) * x + x
            return x

        return milliseconds(lambda: dpa.explain(dpa.jit(chain), x))

    plan(200)
    return Trial(lambda: {f"tracing and planning {n:,} nodes, ms": plan(n) for n in (2_000, 20_000)}, {})


CASES = {
    "generate": f"`smollm` with the default cache: {_NEW_TOKENS} tokens after 32",
    "minilm": "one sentence of 17 to 46 tokens",
    "resnet50": "one image of 13 sizes, 200² to 248²",
    "jit": "a chain of `linear`, `tanh`, `*` and `+`",
}


def prepare(job):
    torch.backends.cudnn.benchmark = False  # it would tune again for every size
    return {"generate": _generation, "jit": _large_graphs}.get(job.case, _new_sizes)(job)


def many_cores(job):
    from .many_cores import efficiencies

    figures = {f"{cores} cores, %": 100 * share for cores, share in efficiencies(job.case).items()}
    return Trial(lambda: figures, {})
