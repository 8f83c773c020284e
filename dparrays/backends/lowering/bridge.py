"""Teaches a Numba target to call `lang`: its functions, and the operators of its values."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from numba.core import errors, types
from numba.core.datamodel import models
from numba.core.typing import templates

from ...lang.functions import DeviceFunc, Function, Unrolled
from ...lang.values import EMITTER
from .emitter import Emitter, Target
from .types import (
    Constant,
    ConstantType,
    PointerType,
    RegisterModel,
    VecType,
    from_numba,
    scratch_builder,
    to_numba,
)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "and", "or")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Bridge:
    """One per backend. It compiles one kernel at a time, under the backend's lock."""

    def __init__(
        self,
        descriptor: Any,
        emitter: Callable[[Any, Target], Emitter],
        device_func: Callable[[FunctionType], Any],
    ) -> None:
        self.typing_context, self.target_context = descriptor.typing_context, descriptor.target_context
        self.emitter, self.device_func = emitter, device_func
        self.target = Target("float32", 64)
        self._translated: dict[tuple[str, Target], Any] = {}
        for numba_type in (VecType, PointerType):
            self.target_context.data_model_manager.register(numba_type, RegisterModel)
        self.target_context.data_model_manager.register(ConstantType, models.OpaqueModel)
        for name in _ARITHMETIC + _COMPARISONS:
            self._define_operator(name, name, (VecType, types.Any), (types.Number, VecType))
        for name in _ARITHMETIC:
            self._define_operator("i" + name, name, (VecType, types.Any))
        self._define_operator("neg", "neg", (VecType,))
        self._define_operator("add", "add", (PointerType, types.Integer))
        self._define_operator("iadd", "add", (PointerType, types.Integer))
        self._define_operator("getitem", "getitem", (PointerType, types.Integer))
        self._define_operator("setitem", "setitem", (PointerType, types.Integer, types.Any))

    def translate(self, function: Function) -> FunctionType:
        """A copy of the function that finds this target's version of each `lang` function."""
        body = function.body
        used = {name: body.__globals__[name] for name in body.__code__.co_names & body.__globals__.keys()}
        scope = body.__globals__ | {name: self._resolve(value) for name, value in used.items()}
        cells = tuple(CellType(self._resolve(c.cell_contents)) for c in body.__closure__ or ())
        return FunctionType(body.__code__, scope, body.__name__, body.__defaults__, cells)

    def _resolve(self, value: object) -> object:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return Constant(value)
        if not isinstance(value, (Unrolled, DeviceFunc)):
            return value
        key = value.fingerprint, self.target
        if key not in self._translated:
            if isinstance(value, DeviceFunc):
                self._translated[key] = self.device_func(self.translate(value))
            else:
                self._translated[key] = self._define_function(value.body)
        return self._translated[key]

    def _run(self, body: Callable[..., Any], builder: Any, kinds: Any, codes: Any) -> tuple[Any, Any]:
        emitter = self.emitter(builder, self.target)
        token = EMITTER.set(emitter)
        try:
            arguments = [from_numba(emitter, *pair) for pair in zip(kinds, codes, strict=True)]
            return to_numba(self.target_context, emitter, body(*arguments))
        finally:
            EMITTER.reset(token)

    def _result_type(self, body: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
        builder, codes = scratch_builder(self.target_context, kinds)
        try:
            return self._run(body, builder, kinds, codes)[0]
        except TypeError as error:
            raise errors.TypingError(f"in {body.__name__}: {error}") from error

    def _install(self, key: Any, body: Callable[..., Any], typer: Callable[..., Any], *patterns: Any) -> None:
        def lower(_context: Any, builder: Any, signature: Any, codes: Any) -> Any:
            return self._run(body, builder, signature.args, codes)[1]

        members = {"key": key, "generic": typer, "prefer_literal": True}
        template = type(f"Template_{body.__name__}", (templates.AbstractTemplate,), members)
        registry = templates.Registry()
        registry.register_global(key, types.Function(template))
        self.typing_context.install_registry(registry)
        self.target_context.insert_func_defn([(lower, key, pattern) for pattern in patterns])

    def _define_function(self, body: FunctionType) -> Callable[..., Any]:
        parameters = inspect.signature(body)
        result_type = functools.cache(functools.partial(self._result_type, body))

        def typer(_template: Any, args: Any, kwargs: Any) -> Any:
            given = parameters.bind(*args, **kwargs).arguments
            kinds = tuple(
                given[name] if name in given else _default_type(parameter.default)
                for name, parameter in parameters.parameters.items()
            )
            return templates.signature(result_type(kinds), *kinds).replace(pysig=parameters)

        def handle() -> None:
            """Stands for `body` in compiled code."""

        handle.__name__ = handle.__qualname__ = body.__name__
        self._install(handle, body, typer, (types.VarArg(types.Any),))
        return handle

    def _define_operator(self, name: str, meaning: str, *patterns: tuple[Any, ...]) -> None:
        body = getattr(operator, f"__{meaning}__")

        def matches(kinds: Any, pattern: tuple[Any, ...]) -> bool:
            return len(kinds) == len(pattern) and all(
                wanted is types.Any or isinstance(kind, wanted)
                for kind, wanted in zip(kinds, pattern, strict=True)
            )

        def typer(_template: Any, args: Any, _kwargs: Any) -> Any:
            if not any(matches(args, pattern) for pattern in patterns):
                return None
            return templates.signature(self._result_type(body, tuple(args)), *args)

        self._install(getattr(operator, f"__{name}__"), body, typer, *patterns)


def _default_type(default: object) -> Any:
    return types.none if default is None else types.literal(default)
