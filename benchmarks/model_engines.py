"""Each engine's calls of one whole model, by memory order. Every call returns a tensor or a NumPy array."""

import copy
import functools
import io
import warnings

import torch

from .models import build


def _in_each_order(model, x):
    yield "first", model, x
    if x.ndim == 4:
        last = torch.channels_last
        yield "last", copy.deepcopy(model).to(memory_format=last), x.contiguous(memory_format=last)


def _inference(model, x):
    return functools.partial(torch.no_grad()(model.__call__), x)


def _training(model, x):
    """Forward and backward. It returns the last layer's gradient, which rounding affects least."""
    parameters = list(model.train().parameters())
    last = next(p for p in reversed(parameters) if p.ndim > 1)

    def step():
        for parameter in parameters:
            parameter.grad = None
        model(x).square().mean().backward()
        return last.grad

    return step


def _eager(prepare, model, x):
    return {order: prepare(*pair) for order, *pair in _in_each_order(model, x)}


def _compiled(prepare, backend, options, model, x):
    torch.compiler.reset()
    return {"first": prepare(torch.compile(model, backend=backend, options=options), x)}


def _inductor(model, x):
    from torch._inductor import config

    config.freezing = True  # which has to be set before tracing starts
    return _compiled(_inference, "inductor", None, model, x)


def _exported(runtime, model, x):
    from . import peers

    exported = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), exported, input_names=["x"], opset_version=18, dynamo=False)
    return {"first": peers.RUNTIMES[runtime](exported.getvalue(), x.numpy(), torch.get_num_threads())}


ENGINES = {
    "dparrays, frozen": functools.partial(_compiled, _inference, "dparrays", {"freeze": True}),
    "dparrays": functools.partial(_compiled, _inference, "dparrays", None),
    "dparrays, training": functools.partial(_compiled, _training, "dparrays", None),
    "eager": functools.partial(_eager, _inference),
    "eager, training": functools.partial(_eager, _training),
    "Inductor": _inductor,
    "ONNX Runtime": functools.partial(_exported, "ONNX Runtime"),
    "OpenVINO": functools.partial(_exported, "OpenVINO"),
}


def prepare(engine, name, device, dtype):
    """The engine's calls, which have yet to run."""
    torch.backends.cudnn.allow_tf32 = False
    return ENGINES[engine](*build(name, device, getattr(torch, dtype)))
