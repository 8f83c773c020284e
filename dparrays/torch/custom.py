"""Registers an operation and its backward pass as a pair of `torch.library` custom ops."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .operands import blank_image

Tensors: TypeAlias = "Sequence[Tensor | None]"


class Differentiable(ABC):
    """One call of an operation. Subclasses are dataclasses whose fields are the op's arguments."""

    name: ClassVar[str]
    differentiable: ClassVar[int]  # these fields come first, and then the other tensors
    images: ClassVar[tuple[str, ...]] = ()  # those whose gradients have the memory order of `x`
    results: ClassVar[int] = 1
    kept: ClassVar[int] = 0  # further results, without gradients, which the backward pass is given

    @abstractmethod
    def run(self) -> list[Tensor]: ...

    @abstractmethod
    def blank_results(self) -> list[Tensor]:
        """With the shapes and strides that `run` gives. Sizes may be symbolic."""

    @abstractmethod
    def gradients(self, grads: Tensors, kept: Tensors, wanted: Sequence[bool]) -> Tensors:
        """One for each differentiable argument. Those that are not wanted may be None."""


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _schema(kind: Any) -> str:
    parts = []
    for field in dataclasses.fields(kind):
        plain = str(field.type).removesuffix(" | None")
        member = plain.removeprefix("list[").removesuffix("]")
        spelling = "SymInt" if field.name == "output_size" else member
        parts.append(f"{spelling}{'[]' * (member != plain)}{'?' * (plain != field.type)} {field.name}")
    return ", ".join(parts)


def register(kind: type[Differentiable]) -> Callable[..., Any]:
    """Calls the op `torch.ops.dparrays.<name>`, which returns one tensor or a tuple."""
    name, count = kind.name, kind.results + kind.kept

    def packed(results: list[Tensor]) -> Any:
        return tuple(results) if count > 1 else results[0]

    op = _define(
        kind.name,
        _schema(kind),
        f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor",
        lambda *arguments: packed(kind(*arguments).run()),
        lambda *arguments: packed(kind(*arguments).blank_results()),
    )
    backward_op, tensors = _register_backward(kind), _schema(kind).count("Tensor")

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        kept = output[kind.results :] if kind.kept else ()
        ctx.save_for_backward(*kept, *inputs[:tensors])
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        ctx.options = inputs[tensors:]

    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        wanted, grads = list(ctx.needs_input_grad[: kind.differentiable]), grads[: kind.results]
        found: list[Tensor | None] = [None] * (tensors + len(ctx.options))
        if any(wanted) and any(grad is not None for grad in grads):
            gradients = iter(backward_op(wanted, *grads, *ctx.saved_tensors, *ctx.options))
            found[: len(wanted)] = [next(gradients) if flag else None for flag in wanted]
        return tuple(found)

    def call(*arguments: Any) -> Any:
        if is_transformed():  # a custom op would give a tangent of zero, without a word
            raise NotImplementedError(
                f"dparrays.torch's {name} supports neither forward-mode differentiation nor torch.func"
            )
        return op(*arguments)

    op.register_autograd(backward, setup_context=setup_context)
    return call


def _register_backward(kind: type[Differentiable]) -> Any:
    """It returns only the wanted gradients."""
    count = kind.results + kind.kept
    given = [
        *(f"Tensor? grad_{i}" for i in range(kind.results)),
        *(f"Tensor kept_{i}" for i in range(kind.kept)),
    ]

    def run(wanted: Sequence[bool], *rest: Any) -> list[Tensor | None]:
        found = kind(*rest[count:]).gradients(rest[: kind.results], rest[kind.results : count], wanted)
        return [gradient for gradient, flag in zip(found, wanted, strict=True) if flag]

    def blank(wanted: Sequence[bool], *rest: Any) -> list[Tensor]:
        call: Any = kind(*rest[count:])
        return [
            _blank_gradient(call, field.name)
            for field, flag in zip(dataclasses.fields(call), wanted, strict=False)
            if flag
        ]

    def refuse(_ctx: Any, _grads: Any) -> None:
        raise NotImplementedError(f"dparrays.torch has no second derivative of {kind.name}")

    op = _define(
        f"{kind.name}_backward", ", ".join(["bool[] wanted", *given, _schema(kind)]), "Tensor[]", run, blank
    )
    op.register_autograd(refuse)
    return op


def _blank_gradient(call: Any, name: str) -> Tensor:
    argument: Tensor = getattr(call, name)
    if name in call.images:
        return blank_image(call.x, call.layout, argument.shape, argument.dtype)
    return argument.new_empty(argument.shape)


def _define(
    name: str, arguments: str, results: str, run: Callable[..., Any], blank: Callable[..., Any]
) -> Any:
    op = torch.library.custom_op(
        f"dparrays::{name}", run, mutates_args=(), schema=f"({arguments}) -> {results}"
    )
    op.register_fake(blank)
    return op
