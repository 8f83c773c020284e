"""Each case as a call without arguments, for dparrays and for PyTorch. Both allocate their results."""

import functools

import numpy as np

from .cases import axes_in_memory


def _conv_options(case):
    names = (
        "stride",
        "padding",
        "dilation",
        "groups",
        *["output_padding"] * (case["op"] == "conv_transpose"),
    )
    return {name: case[name] for name in names if name in case}


def _dparrays_pair(case, forward, grad):
    """Returns the gradient of x. Without `grad`, the result stands in for its own gradient."""
    import dparrays as dpa

    backward = functools.partial(getattr(dpa, f"{case['op']}_backward"), **forward.keywords)
    keep = {"group_norm": {"return_stats": True}, "lstm": {"return_saved": True}}.get(case["op"])

    def run():
        y, *rest = forward(**keep) if keep else [forward()]
        return backward(y if grad is None else grad, *forward.args, **({"saved": rest[-1]} if keep else {})).x

    return run


def placed(arrays, frozen):
    """On the CPU device."""
    import dparrays as dpa

    return {
        n: dpa.freeze(a) if frozen and n.startswith("weight") else dpa.asarray(a, "cpu")
        for n, a in arrays.items()
    }


def dparrays_call(case, arrays):
    """`arrays` are on the device. Weights are passed as they are."""
    forward = _dparrays_forward(case, arrays)
    if case.get("pair"):
        return _dparrays_pair(case, forward, arrays.get("grad"))
    return (lambda: forward()[0]) if case["op"] == "lstm" else forward


def _dparrays_forward(case, arrays):
    import dparrays as dpa

    x, op, weight, bias = arrays["x"], case["op"], arrays.get("weight"), arrays.get("bias")
    if op.startswith("conv"):
        options = _conv_options(case) | ({"precision": case["precision"]} if "precision" in case else {})
        return functools.partial(getattr(dpa, op), x, weight, bias, **options)
    if op == "group_norm":
        return functools.partial(
            dpa.group_norm, x, case["groups"], weight, bias, activation=case["activation"]
        )
    if op == "group_norm_backward":
        saved = dpa.group_stats(x, case["groups"])
        return lambda: dpa.group_norm_backward(arrays["grad"], x, case["groups"], weight, bias, saved=saved).x
    if op == "avg_unpool":
        return functools.partial(dpa.avg_unpool, x, case["window"], stride=case["stride"])
    if op == "lstm_project":
        return functools.partial(dpa.lstm_project, x, arrays["weight_ih"], bias, lengths=arrays["lengths"])
    return functools.partial(
        dpa.lstm, x, arrays["weight_ih"], arrays["weight_hh"], bias, lengths=arrays["lengths"]
    )


def torch_call(case, tensors, order):
    """`tensors` are on the device. Whatever a model would do once is done here, outside the call."""
    import torch

    if case["op"].startswith("conv"):
        axes = axes_in_memory(tensors["weight"].ndim, order)
        tensors = tensors | {
            "weight": tensors["weight"].permute(axes).contiguous().permute(np.argsort(axes).tolist())
        }
    if not case.get("pair"):
        return _torch_forward(case, tensors, order, [])
    tensors = {name: t.requires_grad_(t.is_floating_point()) for name, t in tensors.items()}
    leaves = [
        tensors[name]
        for name in (["x"] if case["op"] == "lstm" else ["x", "weight", "bias"])
        if name in tensors
    ]
    forward = _torch_forward(case, tensors, order, leaves)

    def run():
        y = forward()
        return torch.autograd.grad(y, leaves, tensors.get("grad", y).detach())[0]

    return run


def _torch_forward(case, tensors, order, leaves):
    """An LSTM adds its own parameters to `leaves`, if there are any."""
    import torch

    x, op, weight, bias = tensors["x"], case["op"], tensors.get("weight"), tensors.get("bias")
    functional = torch.nn.functional
    if op.startswith("conv"):
        return functools.partial(
            getattr(functional, f"{op}{x.ndim - 2}d"), x, weight, bias, **_conv_options(case)
        )
    if op == "group_norm":
        activate = getattr(functional, case["activation"]) if case["activation"] else lambda y: y
        return lambda: activate(functional.group_norm(x, case["groups"], weight, bias))
    if op == "group_norm_backward":
        leaves = [leaf.detach().requires_grad_() for leaf in (x, weight, bias)]
        y = functional.group_norm(leaves[0], case["groups"], *leaves[1:])
        return lambda: torch.autograd.grad(y, leaves, tensors["grad"], retain_graph=True)[0]
    if op == "avg_unpool":  # PyTorch has it as the gradient of pooling
        window, stride = [case["window"]] * 2, [case["stride"]] * 2
        size = [(n - 1) * stride[0] + window[0] for n in x.shape[2:]]
        image = x.new_empty(*x.shape[:2], *size)
        image = image.contiguous(memory_format=torch.channels_last) if order == "last" else image
        return lambda: torch.ops.aten.avg_pool2d_backward(x, image, window, stride, [0, 0], False, True, None)
    if op == "lstm_project":  # every step, with no masking: the least that PyTorch could do
        return functools.partial(functional.linear, x, tensors["weight_ih"].flatten(0, 1), bias.flatten())
    return _torch_lstm(case, tensors, leaves)


def _torch_lstm(case, tensors, leaves):
    import torch
    from torch.nn.utils import rnn

    x, lengths = tensors["x"], tensors["lengths"].cpu()
    layer = torch.nn.LSTM(
        case["inputs"], case["hidden"], bidirectional=case["directions"] == 2, batch_first=True
    )
    layer.to(x.device, x.dtype).requires_grad_(False).train(bool(leaves))
    for direction, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(layer.all_weights):
        weight_ih.copy_(tensors["weight_ih"][direction].detach())
        weight_hh.copy_(tensors["weight_hh"][direction].detach())
        bias_ih.copy_(tensors["bias"][direction].detach())
        bias_hh.zero_()
    if leaves:
        leaves += layer.requires_grad_().parameters()

    @torch.set_grad_enabled(bool(leaves))
    def run():
        if case["shortest"] == case["steps"]:
            return layer(x)[0]
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(layer(packed)[0], batch_first=True)[0]

    return run
