"""All that is known of an operation, for its own function and for the front ends that are derived from it.

A public function hands its `locals()` to its `Declaration`, which has read its signature. Arguments that are
annotated as an `Array` are operands, as are the parts of a `Bundle`, and the others are options.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar

from ..arrays import note_write
from ..backends.place import Spec
from ..layout import Tensor
from ..planning.selector import Implementation, thread_state
from ..runtime import Call, Operation
from ..scalars.activations import traced
from . import integers
from .arguments import Array, spatial_rank
from .outline import Outline
from .results import Gradients, collect_gradients

Named: TypeAlias = "dict[str, Any]"  # arguments, operands, options or results, by name
Options: TypeAlias = SimpleNamespace  # as the caller gave them, unchecked
Statement: TypeAlias = "Callable[[Call, Options], Any]"
Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
_FORWARD_ONLY = ("out", "dtype", "out_scale", "return_stats", "return_indices", "return_saved", "keep")


class Bundle(NamedTuple):
    """An argument that holds several operands, such as a pair of states."""

    parts: Callable[[str], Sequence[str]]  # their names, from the argument's
    split: Callable[[str, Any], Sequence[Array | None]]


class Kept(NamedTuple):
    """Further results without gradients, which may spare the backward pass some work."""

    option: str  # the flag that asks for them. Only front ends can set "keep", which no public function has.
    results: tuple[str, ...]
    as_saved: Callable[[Named], Any] | None = None  # makes the backward pass's `saved` argument of them
    large: bool = False  # so that they are only made when needed


class Gradient(NamedTuple):
    backward: Declaration[..., Gradients]
    operands: tuple[str, ...]  # the differentiable ones
    seeds: Mapping[str, str]  # each differentiable result, and the backward operand that takes its gradient
    reads: Mapping[str, str]  # each result that the backward pass uses, and the operand that takes it


def only_result(results: Named, arguments: Named) -> Any:
    return results["out"] if "out" in results else arguments["out"]


def _spatial_rank(operands: Named, options: Named) -> int:
    return spatial_rank(tuple(operands["x"].shape), options["layout"])


def _with_keywords(signature: inspect.Signature, default: Any, annotations: Named) -> inspect.Signature:
    kind = inspect.Parameter.KEYWORD_ONLY
    added = (inspect.Parameter(n, kind, default=default, annotation=a) for n, a in annotations.items())
    return signature.replace(parameters=[*signature.parameters.values(), *added])


class Declaration(Generic[Parameters, Returned]):
    def __init__(
        self,
        function: Callable[Parameters, Returned],
        statement: Statement,
        kernels: Sequence[Implementation],
        *,
        bundles: Mapping[str, Bundle] | None = None,
        collect: Callable[[Named, Named], Returned] = only_result,
        kept: Kept | None = None,
        count_axes: Callable[[Named, Named], int] = _spatial_rank,
        sizes: Collection[str] = (),
        **dispatch: Any,
    ) -> None:
        """`statement(call, options)` checks a call, names its results, and returns the kernels' problem.

        `collect(results, arguments)` makes the function's return value. `count_axes(operands, options)` says
        how many entries a per-axis option has. `sizes` are the options that a tracer may leave symbolic.
        The other keywords are the operands' `Roles`.
        """
        self.name, self.signature = function.__name__, inspect.signature(function)
        self.statement, self.collect, self.kept = statement, collect, kept
        self.bundles, self.count_axes, self.sizes = dict(bundles or {}), count_axes, sizes
        self.gradient: Gradient | None = None

        if kept and kept.option == "keep":
            self.signature = _with_keywords(self.signature, False, {"keep": "bool"})
        parameters = self.signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._good_forms: set[tuple[object, ...]] = set()  # of calls: a count of arguments, and keywords
        loose = [p for p in parameters if p.name not in self.bundles]
        arrays = [p.name for p in loose if p.annotation.startswith("Array")]
        self.lead = "x" if "x" in arrays else next(name for name in arrays if name != "grad")
        self.arrays = [self.lead, *(name for name in arrays if name != self.lead)]
        self.options = [p.name for p in loose if p.name not in self.arrays]
        parts = (part for name, bundle in self.bundles.items() for part in bundle.parts(name))
        self.operands = [*self.arrays, *parts]
        self._traces = "activation" in self.options and "grad" not in self.arrays
        dispatch |= {"target": "out" if "out" in self.operands else None, "integers": integers.OPERANDS}
        self.operation = Operation(self.name, self.operands, self._state, kernels, **dispatch)

    def __call__(self, arguments: Named) -> Returned:
        if self._traces and callable(arguments["activation"]):
            arguments["activation"] = traced(arguments["activation"])
        if thread_state.tracer:
            return thread_state.tracer(self, self._defaults | arguments)  # type: ignore[no-any-return]
        get = arguments.get
        operands = self.split(arguments) if self.bundles else [*map(get, self.arrays)]
        results = self.operation(operands, *map(get, self.options))
        if (out := get("out")) is not None:
            note_write(out)
        return self.collect(results, arguments)

    def call_with(self, *args: Any, **kwargs: Any) -> Returned:
        """Binds arguments to the signature, several times as quickly as `inspect` does."""
        if (form := (len(args), *kwargs)) not in self._good_forms:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.name}() {error}") from None
            self._good_forms.add(form)
        arguments = self._defaults | kwargs
        arguments.update(zip(self._positional, args))  # noqa: B905
        return self(arguments)

    def split(self, arguments: Named) -> list[Any]:
        """The operands, in the order of their names."""
        operands = [*map(arguments.get, self.arrays)]
        for name, bundle in self.bundles.items():
            operands += bundle.split(name, arguments[name])
        return operands

    def run(self, operands: Named, options: Named) -> Named:
        """The new arrays. Operands may be left out, and an activation is a name or has been traced."""
        return self.operation([*map(operands.get, self.operands)], *[options[name] for name in self.options])

    def shapes(self, operands: Mapping[str, Spec], options: Named) -> dict[str, Tensor]:
        """The shape rule: the type, shape and strides of each array that `run` would make.

        It makes the same checks, but needs no device, and sizes may be symbolic.
        """
        outline = Outline(operands, self.operation.roles)
        self.statement(outline, Options(**options))
        return {name: result.tensor for name, result in outline.results.items()}

    def declare_backward(
        self,
        function: Callable[..., Any] | None,
        statement: Statement,
        kernels: Sequence[Implementation],
        *,
        of: tuple[str, ...],
        seeds: Mapping[str, str] | None = None,
        reads: Mapping[str, str] | None = None,
        bundles: Mapping[str, Bundle] | None = None,
        **dispatch: Any,
    ) -> Declaration[..., Gradients]:
        """The operation that gives the gradients `of` these operands. Its public `function` is optional.

        In that function, `*args, **kwargs` stand for this operation's own arguments: see `call_with`.
        If it lacks the operands that `reads` names, front ends differentiate by a private one that has them.
        """

        def declared(function: Callable[..., Any]) -> Declaration[..., Gradients]:
            return Declaration(
                self._with_own_arguments(function),
                statement,
                kernels,
                bundles={**self.bundles, **(bundles or {})},
                collect=lambda results, _: collect_gradients(results),
                **dispatch,
            )

        backward = chosen = declared(function or self._private("backward"))
        if lacking := [name for name in (reads or {}).values() if name not in backward.operands]:
            chosen = declared(self._private("gradient", wrt="Any", **dict.fromkeys(lacking, "Array | None")))
        self.gradient = Gradient(chosen, of, seeds or {"out": "grad"}, reads or {})
        return backward

    def backward_call(
        self, operands: Named, options: Named, results: Named, grads: Named, wanted: Iterable[str]
    ) -> tuple[Named, Named]:
        """The operands and options that turn the results' `grads` into those of the `wanted` operands."""
        assert self.gradient
        backward, _, seeds, reads = self.gradient
        operands = operands | {seeds[result]: grad for result, grad in grads.items()}
        operands |= {operand: results[result] for result, operand in reads.items() if result in results}
        if self.kept and self.kept.as_saved and options[self.kept.option]:
            parts, split = backward.bundles["saved"]
            operands |= zip(parts("saved"), split("saved", self.kept.as_saved(results)), strict=True)
        return operands, options | {"wrt": tuple(name.split()[0] for name in wanted)}

    def _private(self, suffix: str, **annotations: str) -> Callable[..., Any]:
        def backward(grad: Array, *args: Any) -> None: ...

        backward.__name__ = f"{self.name}_{suffix}"
        vars(backward)["__signature__"] = _with_keywords(inspect.signature(backward), None, annotations)
        return backward

    def _with_own_arguments(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Shows them in the signature of a `backward` function, but for those that only shape the result."""
        signature = inspect.signature(backward)
        if "args" in signature.parameters:
            named = [p for p in signature.parameters.values() if p.name not in ("args", "kwargs")]
            own = [p for p in self.signature.parameters.values() if p.name not in _FORWARD_ONLY]
            parameters = sorted([*named, *own], key=lambda parameter: parameter.kind)
            vars(backward)["__signature__"] = signature.replace(parameters=parameters)
        return backward

    def _state(self, call: Call, *values: Any) -> Any:
        return self.statement(call, Options(**dict(zip(self.options, values, strict=True))))
