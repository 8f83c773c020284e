"""Attention's custom op. The backend's has dropout too, and so they share the declaration of graphs."""

from __future__ import annotations

import torch

from ..ops.attention import ATTENTION, GRAPH_ATTENTION
from ..ops.declaration import Named
from .custom import CustomOp
from .running import is_plain_eager, run
from .twins import twin


class _Attention(CustomOp):
    def __call__(self, operands: Named, options: Named) -> Named:
        tensors, q, mask = [*operands.values()], operands["q"], operands["mask"]
        training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        if not training and not torch.compiler.is_compiling() and is_plain_eager(tensors):
            return run(ATTENTION, operands, options)
        if mask is not None and mask.ndim == q.ndim == 4 and mask.shape[0] not in (1, q.shape[0]):
            raise ValueError(f"mask must broadcast to a batch of {q.shape[0]}, not be {tuple(mask.shape)}")
        return super().__call__({**operands, "seed": None}, options)


OP = _Attention(GRAPH_ATTENTION, without=("empty", "hidden", "skips"))
OP.defaults["stacked"] = None  # an option of the backward pass alone
attention = twin(
    ATTENTION,
    """`dparrays.attention` with autograd.

    >>> import torch, dparrays.torch
    >>> q, v = torch.zeros(1, 1, 2, 1), torch.ones(1, 1, 2, 1, requires_grad=True)
    >>> dparrays.torch.attention(q, q, v, causal=True).sum().backward()
    >>> v.grad.ravel()
    tensor([1.5000, 0.5000])
    """,
    OP,
)
