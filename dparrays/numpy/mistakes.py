"""Errors that name the line of the user's function."""

from __future__ import annotations

import traceback
from pathlib import Path

import numpy as np

_LIBRARIES = tuple(f"{path}/" for path in (Path(__file__).parents[1], Path(np.__file__).parent))


def refusal(cause: str) -> TypeError:
    frames = (
        frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_LIBRARIES)
    )
    line = next((f"\n  {f.filename}, line {f.lineno}: {f.line or ''}" for f in frames), "")
    return TypeError(f"dparrays.jit cannot trace this: {cause}{line}")


def branch() -> TypeError:
    return refusal("it branches on a traced value, which is only known at run time; use numpy.where")
