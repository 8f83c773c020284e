"""Spares Numba, and numba-cuda's copy of it, work that a kernel does not need. None outlasts its block."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Under Numba's lock, so that no other thread's compile meets it."""
    with global_compiler_lock:
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, before)


def _has_heap() -> bool:
    """Whether the function at hand is no kernel's own, but `njit` code that one names."""
    flags = ConfigStack.top_or_none()
    return bool(flags and flags.nrt)


def _bare_passes(machinery: Any) -> Any:
    """Without timers and events, and without the pass that rewrites expressions of whole arrays."""

    def run(manager: Any, _number: int, step: Any, state: Any) -> None:
        if step.name() != "nopython_rewrites" or _has_heap():
            step.analysis = manager._analysis
            step.run_pass(state)

    return replaced(machinery.PassManager, "_runPass", run)


def _without_lifetimes(postproc: Any) -> Any:
    """Numba works out where each variable dies after a dozen of its passes. A kernel has nothing to free."""
    usual = postproc.PostProcessor.run

    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        if (function := self.func_ir).is_generator or _has_heap():
            return usual(self, *args, **kwargs)  # type: ignore[no-any-return]
        function.blocks = postproc.transforms.canonicalize_cfg(function.blocks)
        function.variable_lifetime, function.generator_info = postproc.VariableLifetime(function.blocks), None

    return replaced(postproc.PostProcessor, "run", run)


def _only_what_changed(inference: Any) -> Any:
    """Type inference runs every constraint until no type changes. One with the same operands adds nothing."""
    usual = inference.ConstraintNetwork.propagate

    def names(value: Any) -> list[str]:
        if isinstance(value, (list, tuple)):
            return [name for member in value for name in names(member)]
        return [value.name] if isinstance(value, inference.ir.Var) else []

    def operands(constraint: Any, variables: Any) -> list[Any]:
        fields = vars(constraint)
        named = [name for name in (fields.get("src"), fields.get("func")) if isinstance(name, str)]
        return [variables[name] for name in named + names(list(fields.values())) if name in variables]

    def propagate(network: Any, inferer: Any) -> Any:
        seen = vars(network).setdefault("seen", {})

        def due() -> Iterator[Any]:
            for constraint in network.constraints:
                kinds = [variable.type for variable in operands(constraint, inferer.typevars)]
                if seen.get(constraint) != kinds:
                    seen[constraint] = kinds
                    yield constraint

        if errors := usual(SimpleNamespace(constraints=due()), inferer):
            seen.clear()  # the last round has to raise them again
        return errors

    return replaced(inference.ConstraintNetwork, "propagate", propagate)


def _remembered_signatures(function_type: Any) -> Any:
    """Numba rates every overload of `+` for each sum, and again when it lowers it."""
    usual, found = function_type.get_call_type, {}

    def get_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        if (key := (id(function), context, *arguments, *dict(keywords).items())) not in found:
            found[key] = function, usual(function, context, arguments, keywords)
        return found[key][1]

    return replaced(function_type, "get_call_type", get_call_type)


@contextmanager
def taken(core: str) -> Iterator[None]:
    """For one kernel. `core` names the package that has the compiler's passes."""
    machinery, postproc, inference = (
        importlib.import_module(f"{core}.{name}") for name in ("compiler_machinery", "postproc", "typeinfer")
    )
    with (
        _bare_passes(machinery),
        _without_lifetimes(postproc),
        _only_what_changed(inference),
        _remembered_signatures(inference.types.functions.BaseFunction),
    ):
        yield
