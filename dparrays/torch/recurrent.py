"""The LSTM as a custom op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.lstm.cell import RECORD_ROWS
from ..ops import arguments
from ..ops import lstm as layer
from . import operands
from .custom import Differentiable, Tensors, register

_NAMES = ("x", "weight_ih", "weight_hh", "bias", "peephole")


@dataclass
class _Lstm(Differentiable):
    name, differentiable, results, kept = "lstm", len(_NAMES) + 2, 3, 1
    x: Tensor
    weight_ih: Tensor | None
    weight_hh: Tensor
    bias: Tensor | None
    peephole: Tensor | None
    h: Tensor | None
    c: Tensor | None
    lengths: Tensor | None
    reverse: list[bool] | None
    gates: str
    clip: float | None
    input_forget: bool
    time_major: bool
    records: bool  # if not, the record is empty, and a backward pass runs the forward one again

    def _arguments(self) -> dict[str, Any]:
        names = (*_NAMES, "lengths", "reverse", "gates", "clip", "input_forget", "time_major")
        return {name: getattr(self, name) for name in names} | {"state": (self.h, self.c)}

    def run(self) -> list[Tensor]:
        y, state, *saved = layer.lstm(**self._arguments(), return_saved=self.records)
        record = saved[0]._values if saved else self._blank_record((0,))
        if saved and self.lengths is not None:  # never read, but an op's results must repeat
            unused = torch.arange(record.shape[1], device=y.device) >= self.lengths.to(y.device)[:, None]
            record.masked_fill_(unused[..., None, None, None], 0)
        return [y, *state, record]

    def _blank_record(self, shape: Sequence[int]) -> Tensor:
        return self.x.new_empty(shape, dtype=operands.real_type(self.x))

    def blank_results(self) -> list[Tensor]:
        x, (*directions, _, hidden) = self.x, self.weight_hh.shape
        batch, steps = (x.shape[1], x.shape[0]) if self.time_major else x.shape[:2]
        record = (batch, steps, *(directions or [1]), RECORD_ROWS, hidden) if self.records else (0,)
        state = (x.new_empty((*directions, batch, hidden)) for _ in "hc")
        return [x.new_empty((*x.shape[:2], *directions, hidden)), *state, self._blank_record(record)]

    def gradients(self, grads: Tensors, kept: Tensors, wanted: Sequence[bool]) -> Tensors:
        wrt = tuple(name for name, flag in zip((*_NAMES, "state", "state"), wanted, strict=True) if flag)
        saved = layer.LstmRecord(kept[0]) if self.records else None
        found = layer.lstm_backward(grads[0], **self._arguments(), grad_state=grads[1:], saved=saved, wrt=wrt)
        return [*(getattr(found, name) for name in _NAMES), *(found.state or (None, None))]


_op = register(_Lstm)


def lstm(
    x: Tensor,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    state: Sequence[Tensor | None] | None = None,
    reverse: bool | Sequence[bool] | None = None,
    gates: str = "ifgo",
    peephole: Tensor | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    time_major: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """`dparrays.lstm` with autograd.

    >>> import torch, dparrays.torch
    >>> x, weight = torch.zeros(1, 2, 1, requires_grad=True), torch.ones(4, 1)
    >>> y, (h, c) = dparrays.torch.lstm(x, weight, weight, lengths=[1])
    >>> y.sum().backward()
    >>> x.grad.ravel()
    tensor([0.2500, 0.0000])
    """
    x, given = (
        operands.tensor("x", x),
        (x, weight_ih, weight_hh, bias, peephole, *layer.state_pair("state", state)),
    )
    tensors = [
        operands.tensor(name, value, x)
        for name, value in zip((*_NAMES, "state", "state"), given, strict=True)
    ]
    directions = tensors[2].shape[0] if operands.tensor("weight_hh", tensors[2]).ndim == 3 else 1
    y, h, c, _ = _op(
        *tensors,
        operands.tensor("lengths", lengths, x),
        None if reverse is None else list(layer.reversal(reverse, directions)),
        gates,
        None if clip is None else arguments.real("clip", clip),
        arguments.flag("input_forget", input_forget),
        arguments.flag("time_major", time_major),
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors),
    )
    return y, (h, c)
