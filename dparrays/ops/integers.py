"""The operands that hold integers, and their checks.

An eager call checks them on the host, before anything is written, unless that would stall a stream.
A kernel checks them too, which covers such streams and whole programs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.lengths import plan_length_check
from ..layout import Tensor
from ..runtime import Call

OPERANDS = ("lengths", "indices")


def lengths(call: Call, batch: int, steps: int, counted: str = "steps of x") -> Tensor:
    """One length for each sequence. Kernels clamp them, so a bad one is safe until it is reported."""
    spec = call.specs.get("lengths")
    if spec is None:
        return call.plan.full_lengths(batch, steps)
    if "int" not in spec.dtype:
        raise TypeError(f"lengths must be integers, not {spec.dtype}")
    if spec.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},) (one per sequence), not {spec.shape}")

    def check(given: NDArray[Any]) -> None:
        values = given.tolist()
        if values and not 0 <= min(values) <= max(values) <= steps:
            wrong = next(i for i, length in enumerate(values) if not 0 <= length <= steps)
            raise ValueError(
                f"lengths must lie between 0 and the {steps} {counted}, "
                f"but lengths[{wrong}] is {values[wrong]}"
            )

    given = call.integers("lengths", check)
    plan_length_check(call.plan, given, steps, counted)
    return given


def indices(call: Call, shape: Sequence[int], cells: int) -> Tensor:
    """Places among this many cells."""
    spec = call.specs.get("indices")
    if not spec or "int" not in spec.dtype:
        raise TypeError(f"indices must be an array of integers, not {spec and spec.dtype}")
    if spec.shape != tuple(shape):
        raise ValueError(f"indices must have shape {tuple(shape)} (that of x), not {spec.shape}")

    def check(given: NDArray[Any]) -> None:
        unsigned = given.view(given.dtype.str.replace("i", "u"))  # so that one pass meets negative ones too
        if given.size and int(unsigned.max()) >= min(cells, np.iinfo(given.dtype).max + 1):
            wrong = given.min() if given.min() < 0 else given.max()
            raise ValueError(f"indices must lie within a channel's {cells} output cells, but one is {wrong}")

    return call.integers("indices", check)


def counts(call: Call, name: str, shape: Sequence[int], meaning: str) -> Tensor:
    """Whole numbers of any type."""
    spec = call.specs[name]
    if "int" not in spec.dtype and spec.dtype not in ("float32", "float64"):
        raise TypeError(f"{name} must be integers, not {spec.dtype}")
    if spec.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)} ({meaning}), not {spec.shape}")
    return call.integers(name)
