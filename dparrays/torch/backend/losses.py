"""ATen's losses. Those that are only element-wise steps and a mean are taken apart in PyTorch's own way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...graph import indexing
from ...graph.nodes import Value, real_type
from ...graph.passes.rows import unwidened
from ...graph.reductions import reduced
from ...graph.terms import Term
from .sizes import Unsupported
from .snapshots import snapshot
from .translation import Translation, aten, float_rule

_PLAIN = "mse_loss smooth_l1_loss huber_loss soft_margin_loss"
DECOMPOSED = (
    *(getattr(aten, name + way) for name in _PLAIN.split() for way in ("", "_backward")),
    *(aten.binary_cross_entropy_with_logits, aten.binary_cross_entropy_backward, aten.xlogy.Tensor),
    *(aten.log_sigmoid_forward, aten.log_sigmoid_backward),
)
_NONE, _MEAN = 0, 1  # of ATen's reductions; the third is the sum


def _total(t: Translation, x: Term) -> Term:
    wide = t.graph.cast(x.value, x.dtype)
    return x.like(
        reduced(t.graph, wide, "sum", tuple(range(len(wide.shape))), keep=False) if wide.shape else wide
    )


def _classes(t: Translation, x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[Any, ...]:
    """The axis of the classes; and for each sample its class, whether it counts, and its weight."""
    graph, axis = t.graph, min(len(x.shape) - 1, 1)
    if not x.size:
        raise Unsupported("there is nothing to reduce")
    target = graph.reshape(
        graph.cast(target, "int64"), [1 if a == axis else n for a, n in enumerate(x.shape)]
    )
    counts = Term(graph, real_type(x.dtype), graph.map("ne", target, ignored, dtype="bool"))
    target = graph.map("select", counts.value, target, 0, dtype="int64")
    return (
        axis,
        target,
        counts,
        counts.select(indexing.take(graph, weight, 0, target, False) if weight else 1.0, 0.0),
    )


@float_rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    t: Translation, x: Value, target: Value, weight: Any, reduction: int, ignored: int
) -> list[Value]:
    graph, (axis, target, counts, weights) = t.graph, _classes(t, x, target, weight, ignored)
    picked = indexing.take_along_axis(graph, unwidened(graph, x), axis, target, wraps=False)
    losses, total = counts.select(weights.neg() * picked, 0.0), _total(t, weights)
    if reduction == _NONE and len(x.shape) > 1:
        return [graph.reshape(losses.value, t.result.shape), graph.full((), 0.0, x.dtype)]
    loss = _total(t, losses)
    return [(loss / total if reduction == _MEAN else loss).value, total.value]


@float_rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(t: Translation, grad: Value, x: Value, target: Value, *rest: Any) -> Value:
    """A formula of positions, which the gradient of the softmax before it works out for itself."""
    graph, (weight, reduction, ignored, total) = t.graph, rest
    axis, target, counts, weights = _classes(t, x, target, weight, ignored)
    each = weights.neg() * (graph.reshape(grad, target.shape) if grad.shape else grad)
    each = counts.select(each / total if reduction == _MEAN else each, 0.0)
    classes = graph.along(graph.positions(x.shape[axis]), axis, len(x.shape))
    return each.like(graph.map("eq", classes, target, dtype="bool")).select(each, 0.0).value  # type: ignore[no-any-return]


@float_rule(aten.binary_cross_entropy)
def _binary_cross_entropy(
    t: Translation, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN
) -> Any:
    """PyTorch's own decomposition would drop its check."""
    graph, (p, y) = t.graph, (Term(t.graph, real_type(x.dtype), v) for v in (x, target))
    if not x.size:
        raise Unsupported("there is nothing to reduce")
    holds = p.ge(0.0).logical_and(p.le(1.0)).logical_and(y.ge(0.0).logical_and(y.le(1.0))).value
    rule = "the input and the target of binary_cross_entropy must lie between 0 and 1"
    one = graph.checked(graph.cast(holds, "int32"), holds, rule, RuntimeError)
    losses: Term = (y - 1.0) * p.neg().log1p().maximum(-100.0) - y * p.log().maximum(-100.0)
    losses = losses * one * (weight or 1.0)
    if reduction != _NONE:
        losses = _total(t, losses) / (x.size if reduction == _MEAN else 1)
    return losses.value


class _LogSum(torch.autograd.Function):
    """`log(sum(exp(x - top)))` over the classes. Its gradient needs no saved array of their size but x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, top: Tensor) -> Tensor:
        total = (x - top).exp().sum(1, keepdim=True)
        ctx.save_for_backward(x, top, total)
        return total.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, top, total = ctx.saved_tensors
        return (x - top).exp() * (grad / total), None


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """It stores no probabilities. Each pass reads the logits once, and smoothing once more."""
    is_usual = size_average is None and reduce is None and isinstance(label_smoothing, (int, float))
    if not is_usual or target.is_floating_point() or input.ndim < 2 or not input.numel():
        return None
    x = snapshot(input).to(torch.promote_types(input.dtype, torch.float32))
    top, counts = x.detach().amax(1, keepdim=True), target != ignore_index
    rest = _LogSum.apply(x, top).squeeze(1)  # type: ignore[no-untyped-call]
    losses = rest + (
        top.squeeze(1) + functional.nll_loss(x, target, ignore_index=ignore_index, reduction="none")
    )
    weights = counts if weight is None else weight[target.long().where(counts, 0)] * counts
    losses = losses * weights
    if label_smoothing:
        shares = x.new_ones(x.shape[1]) if weight is None else weight
        below = ((top - x) * shares.view(-1, *[1] * (x.ndim - 2))).sum(1)
        losses = losses * (1 - label_smoothing) + (below + rest * shares.sum()) * (
            label_smoothing / x.shape[1]
        )
    losses = losses.where(counts, 0.0)
    if reduction == "mean":  # if nothing counts, the loss is NaN, and its gradient zero
        return losses.sum() / weights.sum()
    return losses if reduction == "none" else losses.sum()
