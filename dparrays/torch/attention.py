"""Attention's custom op. Its gradient comes from the plain decomposition, which stores the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import arguments
from ..ops.attention import ATTENTION
from ..ops.declaration import Named
from .custom import Evaluate, _by_substitute, _define
from .running import is_plain_eager, run
from .twins import twin

_TENSORS = "q", "k", "v", "mask", "lengths"
_OPTIONS = "causal", "window", "scale", "precision"
_SCHEMA = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? lengths"
_SCHEMA += ", bool causal, int? window, float? scale, str precision"


def _plain(tensors: Sequence[Any], causal: bool, window: int | None, scale: float | None, _: str) -> Any:
    q, k, v, mask, lengths = tensors
    (_, heads, queries, size), keys, real = q.shape, k.shape[2], torch.promote_types(q.dtype, torch.float32)
    length = keys if lengths is None else lengths.to(q.device, torch.int64).view(-1, 1, 1, 1)
    places = torch.arange(keys, device=q.device).view(1, 1, 1, keys)
    ahead = places - (torch.arange(queries, device=q.device)[:, None] + length - queries)
    seen = places < length
    k, v = (x.to(real).where(seen.mT, 0).repeat_interleave(heads // max(x.shape[1], 1), 1) for x in (k, v))
    scores = q.to(real) @ k.mT * (max(size, 1) ** -0.5 if scale is None else scale)
    if causal:
        seen = seen & (ahead <= 0)
    if window is not None:
        seen = seen & (ahead.abs() < window)
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask.to(q.device)
    elif mask is not None:
        scores = scores + mask.to(q.device, real)
    scores = scores.where(seen, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v).to(q.dtype)


def _forward(evaluate: Evaluate, *values: Any) -> Any:
    operands = dict(zip(_TENSORS, values, strict=False))
    return evaluate(ATTENTION, operands, dict(zip(_OPTIONS, values[len(_TENSORS) :], strict=True)))["out"]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[: len(_TENSORS)])
    options = inputs[len(_TENSORS) :]
    ctx.substitute = lambda *tensors: _plain(tensors, *options)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    with torch.autocast(grad.device.type, enabled=False):
        found = iter(_by_substitute(ctx, ctx.saved_tensors, wanted, grad))
    return tuple(next(found) if needed else None for needed in wanted)


_op = _define("attention", [_SCHEMA], "Tensor", _forward, run)
_op.register_autograd(_differentiate, setup_context=_save)


class _AttentionOp:
    """What `twin` needs of a `CustomOp`."""

    without = ()

    def __call__(self, operands: Named, options: Named) -> Named:
        tensors, window, scale = [operands[name] for name in _TENSORS], options["window"], options["scale"]
        training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        if not training and not torch.compiler.is_compiling() and is_plain_eager(tensors):
            return run(ATTENTION, operands, options)
        checked = (
            arguments.flag("causal", options["causal"]),
            None if window is None else arguments.integer("window", window, 1),
            None if scale is None else arguments.real("scale", scale, signed=True),
            arguments.precision(options["precision"]),
        )
        return {"out": _op(*tensors, *checked)}


attention = twin(
    ATTENTION,
    """`dparrays.attention` with autograd. The backward pass stores the scores.

    >>> import torch, dparrays.torch
    >>> q, v = torch.zeros(1, 1, 2, 1), torch.ones(1, 1, 2, 1, requires_grad=True)
    >>> dparrays.torch.attention(q, q, v, causal=True).sum().backward()
    >>> v.grad.ravel()
    tensor([1.5000, 0.5000])
    """,
    _AttentionOp(),  # type: ignore[arg-type]
)
