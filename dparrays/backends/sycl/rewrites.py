"""Instructions that LLVM's combiner makes and its SPIR-V back end gets wrong, put in other words.

It aborts on four of them, and it converts a signed bit to 1.0 where -1.0 is right.
"""

from __future__ import annotations

import re
from typing import Any

import llvmlite.binding as llvm

_RESIZING = re.compile(r"(%\S+) = (?:sext|trunc)[ a-z]* <")
_WIDENING = re.compile(r"(%\S+) = (zext[ a-z]*) (<\d+ x i\d+>) (%\S+)")
_MASK_TO_FLOAT = re.compile(r"= ([su])itofp[ a-z]* ((?:<\d+ x i1>|i1) %\S+) to (<\d+ x (\w+)>|\w+)")
_LOWEST_BIT = re.compile(r"(%\S+) = trunc[ a-z]* (<\d+ x (i\d+)>) (%\S+) to <\d+ x i1>")
_REVERSED_BIT = re.compile(r"= call [^@\n]*@llvm\.bitreverse\.(?:v\d+)?i1\((.*)\).*")


def _selected(cast: re.Match[str]) -> str:
    sign, mask, kind, element = cast.groups()
    one = "-1.0" if sign == "s" else "1.0"
    return f"= select {mask}, {kind} {f'splat ({element} {one})' if element else one}, {kind} zeroinitializer"


def _compared(cast: re.Match[str]) -> str:
    name, vector, element, source = cast.groups()
    bit, one = f"%bit.{cast.start()}", f"splat ({element} 1)"
    return f"{bit} = and {vector} {source}, {one}\n{name} = icmp eq {vector} {bit}, {one}"


def rewritten(module: Any) -> Any:
    text = str(module)
    resized = {*_RESIZING.findall(text)}

    def apart(cast: re.Match[str]) -> str:
        """A copy keeps the back end from joining two casts of a vector into one that it lacks."""
        name, instruction, vector, source = cast.groups()
        if source not in resized:
            return cast[0]
        copy = f"%apart.{cast.start()}"
        return f"{copy} = freeze {vector} {source}\n{name} = {instruction} {vector} {copy}"

    new = _REVERSED_BIT.sub(r"= freeze \1", _MASK_TO_FLOAT.sub(_selected, _WIDENING.sub(apart, text)))
    new = _LOWEST_BIT.sub(_compared, new)
    return module if new == text else llvm.parse_assembly(new)
