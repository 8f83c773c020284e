"""An operation and its backward pass as two `torch.library` custom ops, derived from its declaration."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..backends.place import Spec
from ..dtypes import torch_type, type_name
from ..ops.arguments import flag
from ..ops.declaration import Declaration, Named
from .carriers import find_carrier
from .running import is_plain_eager, is_transformed, run

Tensors: TypeAlias = "Sequence[Tensor | None]"
Evaluate: TypeAlias = "Callable[[Declaration[..., Any], Named, Named], Named]"

CUSTOM_OPS: dict[Any, Callable[..., Any]] = {}  # the body of each op, which takes an `Evaluate` first


def _blanks(declaration: Declaration[..., Any], operands: Named, options: Named) -> Named:
    """Stands in for `run` on fake tensors."""
    specs = {
        name: Spec(type_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), None, aligned=True)
        for name, tensor in operands.items()
        if tensor is not None
    }
    lead = operands[declaration.lead]
    return {
        name: lead.new_empty_strided(result.shape, result.strides, dtype=torch_type(result.dtype))
        for name, result in declaration.shapes(specs, options).items()
    }


def offer_substitute(result: Tensor, substitute: Callable[..., Tensor]) -> None:
    """PyTorch's own way from an op's differentiable operands to `result`, for gradients that ours lack."""
    vars(result.grad_fn)["substitute"] = substitute


def _needs_substitute(ctx: Any, grad: Tensor | None) -> bool:
    """For a gradient that will be differentiated again, or a batch of them."""
    if grad is None or not hasattr(ctx, "substitute"):
        return False
    return torch.is_grad_enabled() or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(grad)


def _by_substitute(ctx: Any, operands: Tensors, wanted: Sequence[bool], grad: Any) -> Sequence[Tensor]:
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        # Autograd stops at these views, even if one operand was made from another.
        views: list[Any] = [None if t is None else t.view_as(t) for t in operands]
        result = ctx.substitute(*views)
    return torch.autograd.grad(result, list(itertools.compress(views, wanted)), grad, create_graph=records)


class CustomOp:
    """`torch.ops.dparrays.<name>` takes the tensors and then the packed options, and returns the results.

    `<name>_backward` takes which gradients are wanted, those of the results, the saved results, and then
    the same arguments. It returns only the wanted gradients.
    """

    def __init__(
        self,
        declaration: Declaration[..., Any],
        *,
        without: Collection[str] = (),
        settle: Callable[[Named, Named], None] | None = None,
        saves_x: bool | str = True,
    ) -> None:
        """Options that it is `without` keep their defaults.

        `settle(results, operands)` overwrites what kernels leave undefined, since an op's results must
        repeat. Unless it `saves_x`, the backward pass gets a stand-in of that shape. A name is that of a
        result which does as well as x, if it was made.
        """
        assert declaration.gradient
        self.declaration, self.settle, reads = declaration, settle, declaration.gradient.reads
        self.saves_x = saves_x
        self.name, self.kept, self.without = declaration.name, declaration.kept, without
        self.differentiable, self.seeded = declaration.gradient.operands, tuple(declaration.gradient.seeds)
        self.results = (*self.seeded, *(self.kept.results if self.kept else ()))
        as_saved = self.kept and self.kept.as_saved
        self.saved = tuple(
            name for name in self.results if name in reads or (as_saved and name not in self.seeded)
        )
        self.uses_kept = not set(self.saved) <= set(self.seeded)
        others = (n for n in declaration.operands if n not in (*self.differentiable, "out"))
        self.tensors = (*self.differentiable, *others)

        parameters = {name: declaration.signature.parameters[name] for name in declaration.options}
        self.defaults = {name: parameter.default for name, parameter in parameters.items()}
        annotations = {name: p.annotation for name, p in parameters.items() if name not in without}
        if self.kept:
            self.defaults[self.kept.option] = True
            annotations.pop(self.kept.option, None)
            annotations |= {"records": "bool"} if self.kept.large else {}
        self.carriers = {n: find_carrier(kind, n in declaration.sizes) for n, kind in annotations.items()}
        self.has_axes = any(carrier.per_axis for carrier in self.carriers.values())
        self._register()

    def __call__(self, operands: Named, options: Named) -> Named:
        """The results, by name. `torch.compile` traces this."""
        tensors = [operands[name] for name in self.tensors]
        training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        options = {**self.defaults, **options}
        # PyTorch's dispatcher takes several times as long as a small call.
        direct = not torch.compiler.is_compiling() and is_plain_eager(tensors)
        if direct and not training and not callable(options.get("activation")):  # its carrier refuses that
            return run(self.declaration, operands, options)
        if self.kept:
            asked = flag(self.kept.option, options[self.kept.option])
            options["records"] = asked or (training and self.uses_kept)
        axes = self.declaration.count_axes(operands, options) if self.has_axes else 0
        packed: list[Any] = []
        for name, carrier in self.carriers.items():
            packed.extend(carrier.pack(name, options[name], axes))
        results = (self.eager_function.apply if direct else self.op)(*tensors, *packed)
        return dict(zip(self.results, results if len(self.results) > 1 else [results], strict=True))

    def _schema(self) -> list[str]:
        parts = [
            f"Tensor{'?' * (name != self.declaration.lead)} {name.replace('.', ' ').split()[-1]}"
            for name in self.tensors
        ]
        return parts + [part.format(name) for name, each in self.carriers.items() for part in each.schema]

    def _unpack(self, values: Sequence[Any]) -> tuple[Named, Named]:
        rest, options = iter(values), self.defaults.copy()
        operands = dict(zip(self.tensors, rest, strict=False))
        for name, carrier in self.carriers.items():
            options[name] = carrier.unpack(*itertools.islice(rest, len(carrier.schema)))
        if self.kept and self.kept.large:
            options[self.kept.option] = options["records"]
        return operands, options

    def _forward(self, evaluate: Evaluate, *values: Any) -> Any:
        operands, options = self._unpack(values)
        results = evaluate(self.declaration, operands, options)
        found = [results[name] if name in results else operands["x"].new_empty(0) for name in self.results]
        return tuple(found) if len(found) > 1 else found[0]

    def _run_repeatably(self, declaration: Declaration[..., Any], operands: Named, options: Named) -> Named:
        results = run(declaration, operands, options)
        if self.settle:
            self.settle(results, operands)
        return results

    def _backward(self, evaluate: Evaluate, wanted: Sequence[bool], *values: Any) -> list[Tensor]:
        declaration, count = self.declaration, len(self.seeded)
        operands, options = self._unpack(values[count + len(self.saved) :])
        grads, pairs = (
            dict(zip(self.seeded, values, strict=False)),
            zip(self.saved, values[count:], strict=False),
        )
        # An empty vector stands for a result that was not made.
        kept = {name: y for name, y in pairs if name in self.seeded or tuple(y.shape) != (0,)}
        names = list(itertools.compress(self.differentiable, wanted))
        assert declaration.gradient
        found = evaluate(
            declaration.gradient.backward, *declaration.backward_call(operands, options, kept, grads, names)
        )
        return [found[f"{name} gradient"] for name in names]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        kept = output[len(self.seeded) :] if self.kept else ()
        results = dict(zip(self.results, output if len(self.results) > 1 else [output], strict=True))
        ctx.has_x = results[self.saves_x].ndim == 1 if isinstance(self.saves_x, str) else self.saves_x
        ctx.save_for_backward(*map(results.get, self.saved), *inputs[not ctx.has_x : len(self.tensors)])
        ctx.shape = inputs[0].shape
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        ctx.options = inputs[len(self.tensors) :]

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> Tensors:
        wanted, grads = list(ctx.needs_input_grad[: len(self.differentiable)]), grads[: len(self.seeded)]
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if any(wanted) and any(grad is not None for grad in grads):
            gradients = iter(self._gradients(ctx, wanted, grads))
            found[: len(wanted)] = [next(gradients) if needed else None for needed in wanted]
        return tuple(found)

    def _gradients(self, ctx: Any, wanted: list[bool], grads: Tensors) -> Sequence[Tensor]:
        if _needs_substitute(ctx, grads[0]):
            operands = ctx.saved_tensors[-len(self.tensors) :][: len(wanted)]
            return _by_substitute(ctx, operands, wanted, grads[0])
        seeds = () if ctx.has_x else (grad for grad in grads if grad is not None)
        stand_ins = (grad.new_empty(()).expand(ctx.shape) for grad in seeds)
        saved = ctx.saved_tensors
        tensors = *grads, *saved[: len(self.saved)], *stand_ins, *saved[len(self.saved) :]
        # Only the op records, and so can refuse a second derivative.
        direct = not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and is_plain_eager(tensors)
        backward = functools.partial(self._backward, run) if direct else self.backward_op
        return backward(wanted, *tensors, *ctx.options)

    def _register(self) -> None:
        def refuse(_ctx: Any, _grads: Any) -> None:
            raise NotImplementedError(f"dparrays.torch has no second derivative of {self.name}")

        def forward(ctx: Any, *values: Any) -> Any:
            output = self._forward(run, *values)
            self._save(ctx, values, output)
            return output

        members = {"forward": staticmethod(forward), "backward": staticmethod(self._differentiate)}
        self.eager_function: Any = type(f"Dparrays_{self.name}", (torch.autograd.Function,), members)

        results = f"({', '.join(['Tensor'] * len(self.results))})" if len(self.results) > 1 else "Tensor"
        self.op = _define(self.name, self._schema(), results, self._forward, self._run_repeatably)
        self.op.register_autograd(self._differentiate, setup_context=self._save)

        grads = [f"Tensor? grad_{i}" for i in range(len(self.seeded))]
        kept = [f"Tensor kept_{i}" for i in range(len(self.saved))]
        schema = ["bool[] wanted", *grads, *kept, *self._schema()]
        self.backward_op = _define(f"{self.name}_backward", schema, "Tensor[]", self._backward, run)
        self.backward_op.register_autograd(refuse)


def _define(name: str, schema: Sequence[str], results: str, body: Callable[..., Any], real: Evaluate) -> Any:
    op = torch.library.custom_op(
        f"dparrays::{name}",
        lambda *values: body(real, *values),
        mutates_args=(),
        schema=f"({', '.join(schema)}) -> {results}",
    )
    op.register_fake(lambda *values: body(_blanks, *values))
    CUSTOM_OPS[op._opoverload] = body
    return op
