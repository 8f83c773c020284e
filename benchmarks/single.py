"""Each engine's calls of one layer: an operation, a converted layer, or a kernel of the tutorial."""

import copy
import functools
import importlib
import re
from pathlib import Path

import numpy as np
import torch
from torch import nn

from . import layers, peers
from .cases import axes_in_memory, operands, orders
from .engines import dparrays_call, placed, torch_call
from .timing import EAGER, OURS, Trial, between_events, on_cpu, queued, timed


def _on_gpu(case, order, dtype):
    """Images are drawn on the device, since the host would take longer than the whole measurement."""
    torch.manual_seed(0)
    one_sample = case | {"x": [1, *case["x"][1:]]} if "x" in case else case
    tensors = {name: torch.from_numpy(a).cuda() for name, a in operands(one_sample, order, dtype).items()}
    for name in sorted(tensors.keys() & {"x", "grad"}) if "x" in case else ():
        axes = axes_in_memory(len(case["x"]), order)
        image = tensors[name].new_empty([case["x"][axis] for axis in axes]).normal_()
        tensors[name] = image.permute(np.argsort(axes).tolist())
    if case["op"].startswith("conv"):
        del tensors["bias"]  # PyTorch would add it in a pass of its own
    return tensors


def _call(job, case, order):
    frozen = not case.get("pair")
    if job.device == "cuda":
        tensors = _on_gpu(case, order, job.dtype)
        if job.engine == EAGER:
            return torch_call(case, tensors, order)
        if frozen and case["op"].startswith("conv"):
            import dparrays as dpa

            tensors["weight"] = dpa.freeze(tensors["weight"])
        return dparrays_call(case, tensors)
    arrays = operands(case, order)
    if job.engine == EAGER:
        return torch_call(case, {name: torch.from_numpy(a) for name, a in arrays.items()}, order)
    return dparrays_call(case, placed(arrays, frozen))


def operation(cases, job):
    case = cases[job.case]
    if job.engine not in (OURS, EAGER):
        return peers.trial(job, case)
    calls = {order: _call(job, case, order) for order in orders(case)}
    timer = on_cpu if job.device == "cpu" else queued if case["op"] == "lstm" else between_events
    return timed(calls, timer, functools.partial(peers.without_padding, case))


def layer(job):
    case, make = layers.LAYERS[job.case], layers.dparrays_call if job.engine == OURS else layers.torch_call
    calls = {order: make(case, *layers.operands(case, order, job.dtype, job.device)) for order in case.orders}
    return timed(calls, on_cpu if job.device == "cpu" else between_events)


# The layer, its input's shape without the batch, and batches on both sides of `serving.py`'s limits.
CONVERTED = {
    f"{name}-{batch}": (make, (batch, *shape))
    for name, make, shape, batches in [
        ("norm", lambda: nn.GroupNorm(32, 128), (128, 32, 32), (4, 16, 64, 512)),
        ("dcgan", lambda: nn.ConvTranspose2d(512, 256, 4, 2, 1), (512, 8, 8), (1, 4, 16, 256)),
        ("unet-up", lambda: nn.ConvTranspose2d(64, 32, 2, 2), (64, 128, 128), (1, 4, 32)),
        ("vocoder", lambda: nn.ConvTranspose1d(256, 128, 8, 4, 2), (256, 400), (1, 8, 64)),
        ("depthwise", lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64), (64, 32, 32), (1, 8, 32)),
        ("small-lstm", lambda: nn.LSTM(64, 64, batch_first=True), (40, 64), (1, 32, 256)),
        ("lstm", lambda: nn.LSTM(512, 512, 2, batch_first=True), (100, 512), (1, 16, 64)),
    ]
    for batch in batches
}


def converted(job):
    """As `convert` leaves the layer, and with our kernel forced on it."""
    torch.manual_seed(0)
    (make, shape), dtype = CONVERTED[job.case], getattr(torch, job.dtype)
    plain, x = make().to(job.device, dtype), torch.randn(shape).to(job.device, dtype)
    before = x.new_ones(1 << 17)

    @torch.no_grad()
    def call(module):
        before.neg_()  # as in a model, PyTorch's threads have just been at work
        return module(x)

    calls = {"first": functools.partial(call, plain)}
    if job.engine == OURS:
        import dparrays as dpa

        ours = functools.partial(call, dpa.torch.convert(copy.deepcopy(plain)))

        def forced():
            with dpa.use_kernel("gpu" if x.is_cuda else "cpu"):
                return ours()

        calls = {"converted": ours, "forced": forced}
    return timed(calls, queued if x.is_cuda else on_cpu, lambda y: y[0] if isinstance(y, tuple) else y)


def tutorial(job):
    """The kernels of docs/kernels.md, read from that page."""
    import dparrays as dpa
    import dparrays.lang as dl

    if job.device == "cuda":  # in a forked worker, the driver crashes CuPy unless CuPy is the one to start it
        importlib.import_module("cupy").zeros(1)
    text, page = Path(__file__).parents[1].joinpath("docs/kernels.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), page)
    rng, on_gpu = np.random.default_rng(0), job.device == "cuda"
    images, pixels = rng.random((2, 4096, 4096), "float32"), rng.integers(0, 256, 2**24, "uint8")
    u, new, pixels, counts = (dpa.asarray(a, job.device) for a in (*images, pixels, np.zeros(256, "int32")))
    groups = dl.NdRange([1024 * 256], [256]) if on_gpu else dl.NdRange([16], [1])
    launches = {
        "relax": (dl.Range(4094, 4094), u, new, 0.2),
        "count": (dl.Range(pixels.size), pixels, counts),
        "count_locally": (groups, pixels, counts, dl.LocalAccessor(256, "int32")),
        "rms_scalar": (dl.Range(4096), u, new, 1e-6),
        "rms_vectors": (dl.Range(4096), u, new, 1e-6),
        "rms_together": (dl.NdRange([4096, 32], [4, 32]), u, new, 1e-6),
    }
    calls = {f"`{n}`, ms": functools.partial(dl.call_kernel, page[n], *rest) for n, rest in launches.items()}
    calls["a plain copy, ms"] = lambda: dpa.activate(u, out=new)
    for call in calls.values():
        call()
    timer = between_events if on_gpu else on_cpu
    return Trial(lambda: {name: timer(call) for name, call in calls.items()}, {})
