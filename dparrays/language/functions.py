"""The three kinds of function that make up a kernel."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from .fingerprints import Fingerprint, Fingerprinted
from .values import EMITTER

F = TypeVar("F", bound=Callable[..., Any])

# numba-dpex's options. They steer its own compiler and launcher, and change no result.
_IGNORED_OPTIONS = (
    "debug",
    "inline_threshold",
    "no_cfunc_wrapper",
    "no_compile",
    "no_cpython_wrapper",
    "opt",
    "release_gil",
)


class Function(Fingerprinted):
    """Python code that a backend compiles. What it captures and the globals that it reads are constants."""

    def __init__(self, body: Callable[..., Any], signatures: tuple[Any, ...] = ()) -> None:
        if not isinstance(body, types.FunctionType):
            raise TypeError(f"only a plain Python function can be compiled, not {body!r}")
        self.body, self.signatures = body, signatures
        self.origin = body  # the function that errors and signatures name
        functools.update_wrapper(self, body, updated=())  # type: ignore[arg-type]

    @property
    def fingerprint(self) -> str:
        """Differs between any two functions that compile to different code."""
        return f"{self.origin.__name__}:{Fingerprint.of(self).digest}"

    def ingredients(self) -> object:
        return type(self).__name__, self.body, tuple(map(str, self.signatures))


class Kernel(Function):
    """An entry point, which `call_kernel` launches."""

    def __call__(self, *_args: Any, **_kwargs: Any) -> None:
        raise TypeError(
            f"{self.body.__name__} is a kernel: launch it with call_kernel(kernel, Range(...), ...)"
        )


class DeviceFunc(Function):
    """A helper with run-time loops and branches."""

    def __call__(self, *_args: Any, **_kwargs: Any) -> None:
        raise TypeError(
            f"{self.body.__name__} is a device_func: only kernels and other device_funcs can call it"
        )


class Unrolled(Function):
    """A helper that runs while the kernel compiles, and leaves straight-line code behind."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.body(*args, **kwargs)
        except LookupError as error:
            if error.args != (EMITTER,):
                raise
            raise TypeError(f"{self.body.__name__} can only be called inside a kernel") from None


def _check_options(options: dict[str, Any]) -> None:
    for name in options.keys() - set(_IGNORED_OPTIONS):
        warnings.warn(f"the option {name} is unknown, and has no effect", stacklevel=3)


@overload
def kernel(function: Callable[..., None], **options: Any) -> Kernel: ...
@overload
def kernel(function: None = None, **options: Any) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Callable[..., None] | None = None, **options: Any) -> Any:
    """Mark a function that `call_kernel` runs once for each work item.

    Its first parameter receives an `Item` or an `NdItem`, and the others the launch's arguments. It
    returns nothing, and is compiled when it is first launched with arguments of new types.
    """
    _check_options(options)
    return Kernel if function is None else Kernel(function)


@overload
def device_func(function: F, **options: Any) -> F: ...
@overload
def device_func(function: object = None, **options: Any) -> Callable[[F], F]: ...
def device_func(function: object = None, **options: Any) -> Any:
    """Mark a helper that kernels and other device functions may call.

    Given a Numba signature of scalars, or a list of them, it returns a decorator that compiles only those.
    """
    _check_options(options)
    if isinstance(function, types.FunctionType):
        return DeviceFunc(function)
    signatures = () if function is None else tuple(function) if isinstance(function, list) else (function,)
    if not all(hasattr(signature, "return_type") for signature in signatures):
        raise TypeError(f"device_func takes a plain Python function or Numba's signatures, not {function!r}")
    return functools.partial(DeviceFunc, signatures=signatures)


def unrolled(function: F) -> F:
    """Mark a helper whose loops, comprehensions and `if`s are over constants.

    It is called with stand-ins for the run-time values, so it may use all of Python to build
    tuples of vectors, which stay in registers. It decides at run time with `where`.
    """
    return cast("F", Unrolled(function))
