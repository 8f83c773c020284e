"""Errors that name the line of the user's function."""

from __future__ import annotations

import contextlib
import linecache
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..planning.selector import thread_state

ARRAY_LIBRARIES = ("dpnp", "cupy")  # their functions take no stand-ins, so NumPy's are called in their place
_OTHERS = ("cupyx", "dparrays", "dpctl", "ml_dtypes", "numba", "numpy", "scipy", "torch")
LIBRARIES = {*ARRAY_LIBRARIES, *_OTHERS, *sys.stdlib_module_names}  # all other code is the user's


class Again(BaseException):
    """The tracer has learnt something that it needed from the start. No user's handler may catch this."""


class OverlapError(TypeError, ValueError):
    """An array that the function writes to shares elements with another."""


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


def users_line(frame: FrameType | None = None) -> str:
    """The innermost one that is running, as the end of a message."""
    frame = frame or sys._getframe(1)
    while frame and not _is_users(frame):
        frame = frame.f_back
    if not frame:
        return ""
    path, number = frame.f_code.co_filename, frame.f_lineno
    return f"\n  {path}, line {number}: {linecache.getline(path, number).strip()}"


def line_that_causes(has_happened: Callable[[], object], run: Callable[[], object]) -> str:
    """Runs the user's code line by line, to find the one after which something has happened."""
    line, found = "", False

    def watch(frame: FrameType, event: str, _argument: Any) -> Any:
        nonlocal line, found
        if found or not _is_users(frame):
            return None
        if not (found := bool(has_happened())):
            line = users_line(frame.f_back if event == "return" else frame)
        return watch

    debugger = sys.gettrace()
    sys.settrace(watch)
    try:
        with contextlib.suppress(Exception):
            run()
    finally:
        sys.settrace(debugger)
    return line


def refusal(cause: str, *unknown: Any, line: str | None = None) -> TypeError:
    """`cause` may give a cure after a semicolon. The error holds even if the function catches it.

    If the trace can have the data of the `unknown` stand-ins, it starts again instead.
    """
    cure = "" if ";" in cause else "; do that outside the function"
    error = TypeError(f"dparrays.jit cannot trace this: {cause}{cure}{line or users_line()}")
    if tracer := thread_state.tracer:
        tracer.ask_for_data(unknown)
        tracer.refusal = tracer.refusal or error
    return error


def refuse_stand_ins(error: Exception) -> None:
    """Turns a library's complaint about a stand-in into a refusal."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if ("Traced" in str(error) or "'Opaque'" in str(error)) and (users := [*filter(_is_users, frames)]):
        operands = [] if frames[-1] is users[-1] else [*frames[-1].f_locals.values()]
        refusal(f"a call needs a real array or number ({error})", *operands, line=users_line(users[-1]))


def branch(*unknown: Any) -> TypeError:
    return refusal(
        "it branches on a traced value, which is only known at run time; use numpy.where", *unknown
    )
