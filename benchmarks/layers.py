"""The layers between convolutions, at their sizes in common networks, for dparrays and for PyTorch.

Norms have a weight and a bias. A `-grad` case is the backward pass alone, with what each library keeps from
the forward pass. The last cases are operations that those networks lack, at like sizes.
"""

import functools
from typing import NamedTuple


class Layer(NamedTuple):
    op: str
    cpu: tuple  # the shape of x
    gpu: tuple
    options: tuple = ()  # the keywords, as pairs
    backward: bool = False

    @property
    def orders(self):
        return (
            ("first", "last") if self.op in ("max_pool", "max_unpool", "batch_norm", "resize") else ("first",)
        )


def _layer(op, shape, gpu_batch, gpu_size=1, **options):
    larger = (gpu_batch, shape[1], *(size * gpu_size for size in shape[2:]))
    return Layer(op, shape, larger, tuple(options.items()))


_FORWARD = {
    "resnet-pool": _layer("max_pool", (8, 64, 112, 112), 128, window=3, stride=2, padding=1),
    "unet-pool": _layer("max_pool", (1, 32, 256, 256), 8, 2, window=2),
    "unet-pool-deep": _layer("max_pool", (1, 256, 32, 32), 8, 2, window=2),
    "resnet18-norm": _layer("batch_norm", (8, 64, 56, 56), 128, frozen=True),
    "resnet50-norm": _layer("batch_norm", (1, 1024, 14, 14), 64, frozen=True),
    "mobilenet-norm": _layer("batch_norm", (1, 96, 112, 112), 128, frozen=True),
    "train-norm-112": _layer("batch_norm", (8, 64, 112, 112), 128),
    "train-norm-28": _layer("batch_norm", (8, 128, 28, 28), 128),
    "train-norm-7": _layer("batch_norm", (8, 512, 7, 7), 128),
    "train-norm-unet": _layer("batch_norm", (1, 32, 256, 256), 8, 2),
    "convnext-norm-96": _layer("layer_norm", (1, 56, 56, 96), 64),
    "convnext-norm-384": _layer("layer_norm", (1, 14, 14, 384), 64),
    "ddpm-softmax": _layer("softmax", (4, 256, 256), 128),
    "vae-softmax": Layer("softmax", (1, 256, 256), (2, 4096, 4096)),
    "vae-resize": _layer("resize", (1, 256, 64, 64), 2, 4, scale=2),
    "ddpm-resize": _layer("resize", (4, 256, 16, 16), 128, scale=2),
    "rms-norm": _layer("rms_norm", (4, 196, 768), 64),
    "log-softmax": _layer("log_softmax", (4, 256, 1000), 64),
    "bilinear": _layer("resize", (1, 128, 64, 64), 32, scale=2, mode="linear"),
    "bicubic": _layer("resize", (1, 3, 256, 256), 32, scale=2, mode="cubic"),
    "unpool": _layer("max_unpool", (1, 64, 128, 128), 16, window=2),
}
_TRAINED = "resnet-pool unet-pool train-norm-112 train-norm-28 train-norm-7 train-norm-unet convnext-norm-96"
_TRAINED += " ddpm-softmax ddpm-resize rms-norm bilinear"
LAYERS = _FORWARD | {f"{name}-grad": _FORWARD[name]._replace(backward=True) for name in _TRAINED.split()}


def operands(layer, order, dtype="float32", device="cpu"):
    """Tensors by name, in the order of the arguments, and the result's gradient if the case needs one."""
    import torch

    torch.manual_seed(0)
    shape, dtype = layer.cpu if device == "cpu" else layer.gpu, getattr(torch, dtype)
    layout = torch.channels_last if order == "last" else torch.contiguous_format
    tensors = {"x": torch.empty(shape, dtype=dtype, device=device, memory_format=layout).uniform_()}
    if layer.op == "max_unpool":  # the last cell of each window
        rows, columns = (2 * torch.arange(size, device=device) + 1 for size in shape[2:])
        cells = rows[:, None] * 2 * shape[3] + columns
        tensors["indices"] = cells.expand(shape).contiguous(memory_format=layout)
    names = {"batch_norm": ["weight", "bias"], "layer_norm": ["weight", "bias"], "rms_norm": ["weight"]}
    for name in names.get(layer.op, []) + ["mean", "var"] * (("frozen", True) in layer.options):
        tensors[name] = tensors["x"].new_empty(shape[1 if layer.op == "batch_norm" else -1]).uniform_(1, 2)
    return tensors, torch.randn_like(torch_call(layer, tensors)()) if layer.backward else None


def dparrays_call(layer, tensors, grad=None):
    """On the CPU it takes dpnp arrays."""
    import dparrays as dpa

    def placed(tensor):
        return dpa.asarray(tensor.numpy(), "cpu") if getattr(tensor, "is_cpu", False) else tensor

    arrays, options = {name: placed(tensor) for name, tensor in tensors.items()}, dict(layer.options)
    if options.pop("frozen", False):
        options["stats"] = arrays.pop("mean"), arrays.pop("var")
    forward = functools.partial(getattr(dpa, layer.op), *arrays.values(), **options)
    if grad is None:
        return forward
    if layer.op == "batch_norm":
        options["saved"] = forward(return_stats=True)[1]
    backward = functools.partial(
        getattr(dpa, f"{layer.op}_backward"), placed(grad), *arrays.values(), **options
    )
    return lambda: backward().x


def torch_call(layer, tensors, grad=None):
    import torch
    from torch.nn import functional

    t = {name: a.detach().requires_grad_(grad is not None) for name, a in tensors.items()}
    x, weight, bias, options = t["x"], t.get("weight"), t.get("bias"), dict(layer.options)
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(options.get("mode"), "nearest")
    forward = {
        "max_pool": lambda: functional.max_pool2d(x, *options.values()),
        "max_unpool": lambda: functional.max_unpool2d(x, t["indices"], options["window"]),
        "batch_norm": lambda: functional.batch_norm(
            x, t.get("mean"), t.get("var"), weight, bias, not options
        ),
        "layer_norm": lambda: functional.layer_norm(x, x.shape[-1:], weight, bias),
        "rms_norm": lambda: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
        "softmax": lambda: x.softmax(-1),
        "log_softmax": lambda: x.log_softmax(-1),
        "resize": lambda: functional.interpolate(x, scale_factor=options["scale"], mode=mode),
    }[layer.op]
    if grad is None:
        return forward
    y, leaves = forward(), list(t.values())
    return lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True)[0]
