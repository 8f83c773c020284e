"""Cuts Numba's pages of nested errors down to the mistake, with its file and line."""

from __future__ import annotations

import builtins
import dis
import linecache
import os
import re
import traceback
from pathlib import Path
from types import FunctionType

import numba
from numba.core import errors

_COMPILERS = (
    *(str(Path(__file__).parents[2] / part) for part in ("backends", "runtime", "language")),
    *numba.__path__,
)
_PLACE = re.compile(r'File "([^"]+)", line (\d+)')
_OURS = re.compile("«(.*?)»", re.DOTALL)
_NO_HEAP = "a kernel cannot allocate: use a tuple, a PrivateArray or an argument"
_REWORDED = {
    r"Unknown attribute '_allocate'|in function 'ol_np_empty": _NO_HEAP,
    r"Untyped global name '(\w+)': Cannot determine Numba type of <class 'function'>": (
        r"\1 is a plain Python function: mark it with @device_func"
    ),
    r"Untyped global name '(\w+)': (.*)": r"a kernel cannot use \1: \2",
    r"(Unknown attribute '\w+' of type [\w()]+)": r"\1",
    r"Cannot unify (.+?) and (.+?) for '(\w+)": r"\3 would hold both \1 and \2",
    r"No implementation of function .*\s+>>> (.*)": r"a kernel cannot compute \1",
}
_FRAMING = ("Failed in ", "During: ", "Internal error", "Enable logging", "raised from")


class KernelError(TypeError, errors.TypingError):  # type: ignore[misc]
    """Also Numba's error, which is what numba-dpex raises."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.msg, self.loc = message, None
        self._contexts: list[str] = []


def in_unrolled_code(error: Exception) -> Exception:
    """An error that lets Numba try other types, and that `shortened` finds again if none will do."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_COMPILERS)]
    place = f'\nFile "{frames[-1].filename}", line {frames[-1].lineno}:' if frames else ""
    reason = error if isinstance(error, TypeError) else f"{type(error).__name__}: {error}"
    return errors.TypingError(f"«{reason}»{place}")  # type: ignore[no-any-return]


def check_statements(body: FunctionType) -> None:
    """For what Numba would ignore, or report with no line."""
    code, names = body.__code__, body.__globals__.keys() | vars(builtins).keys()
    instructions, lines = list(dis.get_instructions(code)), dict(dis.findlinestarts(code))
    unpacks = any(
        "LIST_TO_TUPLE" in each.opname + each.argrepr for each in instructions
    )  # as `f(a, *b)` does
    line = code.co_firstlineno
    for instruction in instructions:
        line, operation, reason = lines.get(instruction.offset) or line, instruction.opname, ""
        if operation == "LOAD_GLOBAL" and instruction.argval not in names:
            reason = f"name {instruction.argval!r} is not defined"
        elif operation == "RAISE_VARARGS":
            reason = "a kernel cannot raise or assert: write a flag to an array"
        elif operation in ("BUILD_MAP", "BUILD_SET") or (operation == "BUILD_LIST" and not unpacks):
            reason = _NO_HEAP
        if reason:
            raise errors.TypingError(f'«{reason}»\nFile "{code.co_filename}", line {line}:')


def _reason(text: str) -> str:
    if ours := _OURS.search(text):
        return ours[1]
    for pattern, wording in _REWORDED.items():
        if found := re.search(pattern, text):
            return re.sub(r"Literal\[(\w+)\]\(.*?\)", r"\1", found.expand(wording))
    lines = (line.strip() for line in text.splitlines())
    return next((line for line in lines if line and not line.startswith(_FRAMING)), "it cannot be compiled")


def shortened(error: Exception, kernel: str, home: tuple[str, int]) -> KernelError:
    """`home` is the kernel's own file and line, for an error that names none."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    places = [(os.path.abspath(file), int(line)) for file, line in _PLACE.findall(text)]
    file, line = next((place for place in places if not place[0].startswith(_COMPILERS)), home)
    source = linecache.getline(file, line).strip()
    return KernelError(f'kernel {kernel}: {_reason(text)[:400]}\n  File "{file}", line {line}\n    {source}')
