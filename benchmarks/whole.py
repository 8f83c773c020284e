"""Each engine's inference and training of a whole model."""

import copy
import fcntl
import functools
import gc
import warnings
from pathlib import Path

import torch

from . import peers
from .models import build
from .timing import EAGER, OURS, Trial, digest, milliseconds, on_cpu, queued, timed

PROMPT, NEW_TOKENS = 32, 32


def compiled(function, engine, frozen, dynamic=False, **options):
    """An engine that still meets the limit of recompilations fails, where it would have run eagerly."""
    if engine == EAGER:
        return function
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 1024
    config.fail_on_recompile_limit_hit = True
    if engine == OURS:
        from dparrays.torch.backend import compile_graph  # "dparrays" would need the package to be installed

        return torch.compile(
            function, backend=compile_graph, dynamic=dynamic, options=options | {"freeze": frozen}
        )
    torch._inductor.config.freezing = frozen
    return torch.compile(function, mode="reduce-overhead", dynamic=dynamic)


def _in_its_orders(engine, model, x):
    """dparrays gets the model as it is written. Inductor would turn its convolutions to channels last."""
    if x.ndim != 4 or engine == OURS:
        return {"first": (model, x)}
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    orders = {"first": (model, x)} if engine == EAGER else {}
    return orders | {"last": (last, x.contiguous(memory_format=torch.channels_last))}


def _exported(job):
    """The model's file and its input's. The first engine that needs them writes them."""
    model_file, input_file = Path(job.folder, "model.onnx"), Path(job.folder, "input.pt")
    with Path(job.folder, "lock").open("w") as lock, warnings.catch_warnings(), torch.no_grad():
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not input_file.exists():
            warnings.simplefilter("ignore")
            model, x = build(job.case)
            torch.onnx.export(model, (x,), model_file, input_names=["x"], opset_version=20, dynamo=False)
            torch.save(x, input_file)
            del model
            gc.collect()  # the exporter's cycles hold copies of the weights
    return str(model_file), torch.load(input_file).numpy()


def inference(job, samples=None):
    if job.engine in peers.RUNTIMES:
        return timed({"first": peers.RUNTIMES[job.engine](*_exported(job), job.threads)}, on_cpu)
    mode, calls = torch.inference_mode if job.engine == EAGER else torch.no_grad, {}
    built, batch = build(job.case, job.device, getattr(torch, job.dtype))
    for order, (model, x) in _in_its_orders(job.engine, built, batch[:samples]).items():
        calls[order] = functools.partial(mode()(compiled(model, job.engine, frozen=True).__call__), x)
    return timed(calls, on_cpu if job.device == "cpu" else queued)


def generation(job, **narrow):
    """With a static cache. Inductor is left to the transformers library, which compiles only the decoding."""
    model, ids = build(job.case, job.device, getattr(torch, job.dtype))
    body, options = (
        model.body,
        {"cache_implementation": "static", "disable_compile": job.engine != "Inductor"},
    )
    options |= {
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": 0,
    }
    if job.engine == OURS:
        body.forward = compiled(body.forward, OURS, frozen=True, **narrow)
    generate = functools.partial(body.generate, ids[:1, :PROMPT], **options)
    for _ in range(1 if job.device == "cpu" else 3):
        logits = generate(output_logits=True, return_dict_in_generate=True).logits
    # Random weights make near ties, after which two right engines may go different ways.
    logits = logits[: 1 if narrow else 2]
    return Trial(lambda: {"first": milliseconds(generate) / NEW_TOKENS}, {"first": digest(torch.cat(logits))})


def _training_step(job, model, x):
    """Forward and backward. It returns the last layer's gradient, which rounding affects least."""
    for layer in model.train().modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0  # no two engines would drop the same values
        if isinstance(layer, torch.nn.BatchNorm2d) and job.dtype == "bfloat16":
            layer.bias.data += 1  # or random layers would magnify rounding until no two gradients agree
    parameters, forward = list(model.parameters()), compiled(model, job.engine, frozen=False)

    @functools.cache
    def random_gradient(shape, strides, dtype):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return torch.empty_strided(shape, strides, dtype=dtype, device=x.device).copy_(values)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast(job.device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
            y = forward(x)
        y.backward(random_gradient(y.shape, y.stride(), y.dtype))
        return next(p.grad for p in reversed(parameters) if p.ndim > 1 and p.grad is not None)

    return step


def training(job):
    model, x = build(job.case, job.device)
    orders = _in_its_orders(job.engine, model, x if job.device == "cpu" else x[: len(x) // 2].clone())
    calls = {order: _training_step(job, *pair) for order, pair in orders.items()}
    return timed(calls, on_cpu if job.device == "cpu" else queued)


def training_memory(job):
    """As PyTorch's allocator counts it, with the weights and the input."""
    model, x = build(job.case, job.device)
    step = _training_step(job, model, x := x[: len(x) // 2].clone())
    result = digest(step())

    def measure():
        torch.cuda.reset_peak_memory_stats()
        step()
        return {"MiB": torch.cuda.max_memory_allocated() / 2**20}

    return Trial(measure, {"first": result})
