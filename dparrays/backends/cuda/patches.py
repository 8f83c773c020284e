"""Every change that dparrays makes to numba-cuda 0.30, each with its reason. None outlasts its block."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core import errors

from ..lowering.shortcuts import replaced


def load() -> Any:
    """`numba.cuda`, with its tables filled. They still name `np.row_stack`, which NumPy 2.5 dropped."""
    lent = "row_stack" not in vars(np)
    vars(np).setdefault("row_stack", np.vstack)
    try:
        target = importlib.import_module("numba.cuda.descriptor").cuda_target
        target.typing_context.refresh()
        target.target_context.refresh()
    finally:
        if lent:
            del vars(np)["row_stack"]
    return importlib.import_module("numba.cuda")


def imagined_card(capability: tuple[Any, ...]) -> Any:
    """Typing a device function asks the current GPU what it can do. There may be none, or another."""
    card = SimpleNamespace(compute_capability=capability)
    return replaced(importlib.import_module("numba.cuda.dispatcher"), "get_current_device", lambda: card)


def numbas_errors_caught() -> Any:
    """Its type inference catches only its own errors. Numba's lose their line, and get no second try."""
    inference: Any = importlib.import_module("numba.cuda.core.typeinfer")
    append = inference.ConstraintNetwork.append

    def append_relayed(self: Any, constraint: Any) -> None:
        def relayed(inferer: Any) -> None:
            try:
                constraint(inferer)
            except errors.TypingError as error:
                raise inference.TypingError(str(error)) from error

        vars(relayed).update(vars(constraint))
        append(self, relayed)

    return replaced(inference.ConstraintNetwork, "append", append_relayed)
