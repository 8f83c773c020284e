"""Group normalization as a custom op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..ops import arguments
from ..ops import group_norm as norm
from ..ops.arguments import ActivationLike
from ..ops.statistics import GroupStats, collect_stats, stats_operands
from . import operands
from .custom import Differentiable, Tensors, register

_NAMES = ("x", "weight", "bias", "residual")


@dataclass
class _GroupNorm(Differentiable):
    name, differentiable, kept = "group_norm", len(_NAMES), 2
    images = ("x", "residual")
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    lengths: Tensor | None
    mean: Tensor | None
    remainder: Tensor | None
    var: Tensor | None
    groups: int
    eps: float
    activation: str
    parameters: list[float]
    layout: str | None

    def _arguments(self) -> dict[str, Any]:
        stats = None if self.mean is None else GroupStats(self.mean, self.var, _remainder=self.remainder)
        given = {name: getattr(self, name) for name in (*_NAMES, "lengths", "groups", "eps", "layout")}
        return given | {"stats": stats, "activation": (self.activation, *self.parameters)}

    def run(self) -> list[Tensor]:
        y, stats = norm.group_norm(**self._arguments(), return_stats=True)
        return [y, torch.stack([stats.mean, stats._remainder, stats.var]), stats.count]

    def blank_results(self) -> list[Tensor]:
        x = self.x
        shape = x.shape[Layout.parse(self.layout, x.ndim).axes[0]], self.groups
        moments = x.new_empty((3, *shape), dtype=operands.real_type(x))
        count = x.new_empty(shape, dtype=torch.int64)
        return [operands.blank_image(x, self.layout, x.shape), moments, count]

    def gradients(self, grads: Tensors, kept: Tensors, wanted: Sequence[bool]) -> Tensors:
        saved = collect_stats({"moments": kept[0], "count": kept[1]})
        found = norm.group_norm_backward(grads[0], **self._arguments(), saved=saved)
        return [getattr(found, name) for name in _NAMES]


_op = register(_GroupNorm)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    stats: GroupStats | None = None,
    return_stats: bool = False,
    lengths: Tensor | Sequence[int] | None = None,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
    layout: str | None = None,
) -> Any:
    """`dparrays.group_norm` with autograd. No gradient flows into `stats`, or out of returned statistics.

    >>> import torch, dparrays.torch
    >>> x, bias = torch.tensor([[1.0, 3.0, 9.0, 2.0]]), torch.zeros(4, requires_grad=True)
    >>> dparrays.torch.group_norm(x, 2, None, bias, activation="relu").sum().backward()
    >>> bias.grad
    tensor([0., 1., 1., 0.])
    """
    x = operands.tensor("x", x)
    named = {"weight": weight, "bias": bias, "residual": residual, "lengths": lengths}
    y, moments, count = _op(
        x,
        *[operands.tensor(name, value, x) for name, value in named.items()],
        *[operands.tensor("stats", value, x) for value in stats_operands("stats", stats)],
        arguments.integer("groups", groups, 1),
        arguments.real("eps", eps),
        *operands.activation(activation),
        operands.layout_name(layout),
    )
    if not arguments.flag("return_stats", return_stats):
        return y
    return y, collect_stats(
        {"moments": moments, "count": count if stats is None or stats.count is None else stats.count}
    )
