"""Teaches a Numba target to call `lang`: its functions, and the operators and methods of its values."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from numba.core import errors, imputils, types
from numba.core.typing import templates

from ...language import builtin
from ...language.fingerprints import read_code
from ...language.functions import DeviceFunc, Function, Unrolled
from ...language.items import DimensionError
from ...language.values import EMITTER, Struct
from ...planning.launch import Launch
from . import mistakes, promotion
from .emitter import Emitter
from .maths import meaning_of
from .target import Target
from .types import (
    MODELS,
    ConstantType,
    OperandType,
    PointerType,
    StructType,
    Typed,
    VecType,
    argument_type,
    from_numba,
    pack,
    scratch_builder,
    to_numba,
)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "and", "or")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_POSITIONAL = "_positional"
_REMEMBERED_KERNELS = 64  # whose helpers stay compiled for the next, at about 1 MB a kernel

Conclude = Callable[[Emitter, Any], tuple[Any, Any]]


class Bridge:
    """One per backend. It compiles one kernel at a time, under the backend's lock."""

    def __init__(
        self,
        descriptor: Any,
        emitter: Callable[[Any, Any, Target], Emitter],
        device_func: Callable[[FunctionType], Any],
    ) -> None:
        self.typing_context, self.target_context = descriptor.typing_context, descriptor.target_context
        self.emitter, self.device_func = emitter, device_func
        self.target = Target("float32", 64)
        self._translated: dict[tuple[object, Target | None], Any] = {}
        self._result_types: dict[tuple[Any, ...], Any] = {}
        self._keys: list[_Named] = []  # of the lowerings that Numba has been given for `_translated`
        self._kernels = 0
        self._typings, self._lowerings = templates.Registry(), imputils.Registry()
        for numba_type, model in MODELS.items():
            self.target_context.data_model_manager.register(numba_type, model)
        self._define_operators()
        self._define_attributes()
        self._lowerings.lower_cast(StructType, StructType)(lambda _c, _b, _from, _to, code: code)
        for number in (types.Number, types.Boolean, types.IntegerLiteral, types.BooleanLiteral):
            self._lowerings.lower_cast(number, OperandType)(_as_operand)
        self.target_context.refresh()  # Numba files intrinsics in the first registry, which is not ours
        self.typing_context.install_registry(self._typings)
        self.target_context.install_registry(self._lowerings)
        promotion.install(self.typing_context)

    @contextmanager
    def compiling(self, launch: Launch) -> Iterator[tuple[FunctionType, Any]]:
        """The kernel and its signature, for Numba to compile inside the block."""
        self.target, self._kernels = Target.of(launch), self._kernels + 1
        if self._kernels % _REMEMBERED_KERNELS == 0:
            self._forget()
        arguments = launch.item, *launch.arguments, launch.sizes
        try:
            yield (
                self._translate(launch.kernel),
                types.void(*(argument_type(a, launch.real) for a in arguments)),
            )
        except (errors.NumbaError, errors.UnsupportedBytecodeError) as error:
            body = launch.kernel.origin
            raise mistakes.shortened(
                error, body.__name__, (body.__code__.co_filename, body.__code__.co_firstlineno)
            ) from None

    def _forget(self) -> None:
        """Numba keeps for good whatever it is told of, and so it has to be made to let go."""
        context, helpers = (
            self.target_context,
            (getattr(f, "overloads", {}) for f in self._translated.values()),
        )
        for key in [*self._keys, *(compiled.entry_point for each in helpers for compiled in each.values())]:
            context._defns.pop(key, None)
        for table in (self._translated, self._result_types, self._keys):
            table.clear()
        lookups = (
            context._get_constants,
            context._casts,
            *context._defns.values(),
            *context._getattrs.values(),
        )
        for lookup in lookups:
            lookup._cache.clear()
        context.data_model_manager._cache.clear()

    def _translate(self, function: Function) -> FunctionType:
        """A copy of the function that finds this target's version of all that it names."""
        body, narrow = function.body, self.target.real == "float32"
        if self.target.public:
            mistakes.check_statements(body)
        code = promotion.narrowed(body.__code__) if narrow else body.__code__
        used = body.__globals__.keys() & read_code(body.__code__).globals
        scope = body.__globals__ | {name: self._resolve(body.__globals__[name]) for name in used}
        cells = tuple(CellType(self._resolve(cell.cell_contents)) for cell in body.__closure__ or ())
        copy = FunctionType(code, scope, body.__name__, self._resolve(body.__defaults__), cells)
        promotion.mark(copy, self.target)
        return copy

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, (ModuleType, enum.EnumMeta)) or (
            isinstance(value, tuple) and hasattr(value, "_fields")
        ):
            return Typed(ConstantType(value))
        if isinstance(value, enum.IntEnum):
            return int(value)
        if isinstance(value, tuple):
            return tuple(map(self._resolve, value))
        value = meaning_of(value)
        if not isinstance(value, (Unrolled, DeviceFunc)) and not (
            isinstance(value, type) and issubclass(value, Struct)
        ):
            return promotion.narrowed(value) if self.target.real == "float32" else value
        key = getattr(value, "fingerprint", value), self.target
        if key not in self._translated:
            self._translated[key] = (
                self._define_device_func(value)
                if isinstance(value, DeviceFunc)
                else self._define_function(value)
            )
        return self._translated[key]

    def _define_device_func(self, function: DeviceFunc) -> Any:
        dispatcher = self.device_func(self._translate(function))
        for signature in function.signatures:
            getattr(dispatcher, "compile_device", lambda *_, s=signature: dispatcher.compile(s))(
                signature.args, signature.return_type
            )
        if function.signatures:
            dispatcher.disable_compile()
        return dispatcher

    def _run(
        self, body: Callable[..., Any], conclude: Conclude, builder: Any, kinds: Any, codes: Any
    ) -> tuple[Any, Any]:
        emitter = self.emitter(self.target_context, builder, self.target)
        token = EMITTER.set(emitter)
        try:
            return conclude(
                emitter, body(*(from_numba(emitter, *pair) for pair in zip(kinds, codes, strict=True)))
            )
        finally:
            EMITTER.reset(token)

    def _result_type(self, key: object, body: Callable[..., Any], conclude: Conclude, kinds: Any) -> Any:
        """`key` stands for the body."""
        if (key := (key, kinds, self.target)) not in self._result_types:
            builder, codes = scratch_builder(self.target_context, kinds)
            try:
                self._result_types[key] = self._run(body, conclude, builder, kinds, codes)[0]
            except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError) as error:
                raise mistakes.in_unrolled_code(error) from error
            builder.discard()
        return self._result_types[key]

    def _result(self, emitter: Emitter, value: Any) -> tuple[Any, Any]:
        return self._constant(emitter, value) if type(value) is int else to_numba(emitter, value)

    def _constant(self, emitter: Emitter, value: Any) -> tuple[Any, Any]:
        """As if a kernel had named it as a global."""
        if type(value) is tuple:
            return pack(emitter, value, [self._constant(emitter, member) for member in value])
        value = self._resolve(value)
        if isinstance(value, FunctionType):
            raise TypeError(f"{value.__name__} is a plain Python function: mark it with @device_func")
        kind = types.maybe_literal(value) or self.typing_context.resolve_value_type(value)
        if isinstance(kind, (types.Boolean, types.Number)):
            return kind, self.target_context.get_constant_generic(
                emitter.builder, types.unliteral(kind), value
            )
        return kind, self.target_context.get_dummy_value()

    def _template(self, body: Callable[..., Any], name: str) -> Any:
        """Types and lowers calls of `body`. As a method's, it gets its object first."""

        refused: dict[tuple[Any, ...], Exception] = {}  # Numba tries a wrong constant again as a variable

        def call_with(names: tuple[str, ...]) -> Callable[..., Any]:
            first = -len(names) or None
            return lambda *given: body(*given[:first], **dict(zip(names, given[first:], strict=False)))

        def typer(template: Any, args: Any, kwargs: Any) -> Any:
            this, kinds = getattr(template, "this", None), (*args, *kwargs.values())
            given = (this, *kinds) if this is not None else kinds
            if error := refused.pop(given, None):
                raise error
            try:
                result = self._result_type((key, *kwargs), call_with(tuple(kwargs)), self._result, given)
            except errors.TypingError as mistake:
                retried = tuple(map(types.unliteral, given))
                if isinstance(mistake.__cause__, DimensionError) and retried != given:
                    refused[retried] = mistake
                raise
            names = [*(f"{_POSITIONAL}{i}" for i in range(len(args))), *kwargs]
            parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
            return _Signature(result, kinds, this, inspect.Signature(parameters))

        def lower(_context: Any, builder: Any, signature: Any, codes: Any) -> Any:
            names = tuple(n for n in signature.pysig.parameters if not n.startswith(_POSITIONAL))
            return self._run(call_with(names), self._result, builder, signature.args, codes)[1]

        self._keys.append(key := _Named(name))
        self.target_context.insert_func_defn([(lower, key, (types.VarArg(types.Any),))])
        return _new_template(key, typer)

    def _define_function(self, function: Callable[..., Any]) -> Typed:
        return Typed(types.Function(self._template(function, function.__name__)))

    def _define_attributes(self) -> None:
        def method(name: str) -> Any:
            if (name, None) not in self._translated:
                self._translated[name, None] = self._template(
                    lambda this, *args, **kwargs: getattr(this, name)(*args, **kwargs), name
                )
            return self._translated[name, None]

        def read(this: Any, name: str) -> tuple[Callable[..., Any], Conclude]:
            def conclude(emitter: Emitter, value: Any) -> tuple[Any, Any]:
                if isinstance(value, MethodType):
                    return types.BoundFunction(method(name), this), None
                known = isinstance(this, ConstantType) or (
                    isinstance(value, tuple) and str in map(type, value)
                )
                return self._constant(emitter, value) if known else self._result(emitter, value)

            return operator.attrgetter(name), conclude

        def typer(_template: Any, this: Any, name: str) -> Any:
            key = name, self._kernels  # a module may change between kernels
            return self._result_type(key, *read(this, name), (this,))

        def lower(_context: Any, builder: Any, this: Any, code: Any, name: str) -> Any:
            return self._run(*read(this, name), builder, (this,), (code,))[1]

        for kind in (StructType, ConstantType):
            members = {"key": kind, "generic_resolve": typer}
            self._typings.register_attr(type("Attributes", (templates.AttributeTemplate,), members))
            self._lowerings.lower_getattr_generic(kind)(lower)

    def _define_operators(self) -> None:
        def define(name: str, meaning: str, *patterns: tuple[Any, ...]) -> None:
            self._overload(getattr(operator, f"__{name}__"), getattr(operator, f"__{meaning}__"), *patterns)

        for name in _ARITHMETIC + _COMPARISONS:
            define(name, name, (VecType, types.Any), (types.Number, VecType), (types.Boolean, VecType))
        for name in _ARITHMETIC:
            define("i" + name, name, (VecType, types.Any), (types.Number, VecType))
        define("neg", "neg", (VecType,))
        for name in ("add", "iadd"):
            define(name, "add", (PointerType, types.Integer), (StructType, types.Integer))
        define(
            "getitem",
            "getitem",
            (PointerType, types.Integer),
            (VecType, types.Integer),
            (StructType, types.Any),
        )
        define(
            "setitem", "setitem", (PointerType, types.Integer, types.Any), (StructType, types.Any, types.Any)
        )
        self._overload(len, lambda array: array.shape[0], (StructType,))
        self._overload(abs, builtin("fabs"), (VecType,))
        for key, name in promotion.OVERRULED.items():
            patterns = [(OperandType,) * count for count in range(1, 5 if key in (min, max) else 3)]
            self._overload(key, functools.partial(promotion.compute, name), *patterns)

    def _overload(self, key: Any, body: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
        """Gives one of Python's functions a meaning for arguments of our types."""

        def matches(kinds: Any, pattern: tuple[Any, ...]) -> bool:
            return len(kinds) == len(pattern) and all(
                wanted is types.Any or isinstance(kind, wanted)
                for kind, wanted in zip(kinds, pattern, strict=True)
            )

        def typer(_template: Any, args: Any, _kwargs: Any) -> Any:
            if not any(matches(args, pattern) for pattern in patterns):
                return None
            return templates.signature(self._result_type(body, body, to_numba, tuple(args)), *args)

        def lower(_context: Any, builder: Any, signature: Any, codes: Any) -> Any:
            return self._run(body, to_numba, builder, signature.args, codes)[1]

        self._typings.register_global(key, types.Function(_new_template(key, typer)))
        self.target_context.insert_func_defn([(lower, key, pattern) for pattern in patterns])


def _as_operand(context: Any, builder: Any, given: Any, wanted: OperandType, code: Any) -> Any:
    return context.cast(builder, code, given, types.unliteral(wanted.number))


class _Signature(templates.Signature):  # type: ignore[misc]
    def as_function(self) -> Any:
        """Numba's own forgets the names of a method's keyword arguments."""
        return super().as_function().replace(pysig=self.pysig)


class _Named:
    """What Numba files a function's lowering under, and shows in its errors."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name

    def __repr__(self) -> str:
        return self.__name__


def _new_template(key: Any, typer: Callable[..., Any]) -> Any:
    return type(
        "Template", (templates.AbstractTemplate,), {"key": key, "generic": typer, "prefer_literal": True}
    )
