"""Operators that we run in NumPy ourselves, as `onnx.reference` lacks them or does not suit.

Each function takes a node's inputs, and its attributes by name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import asnumpy


def _optional(element: Any = None, type: Any = None) -> Any:
    """It is its element, or None. The reference would wrap that in a list."""
    return element


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional holds nothing")
    return optional


def _zip_map(
    x: Any, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_int64s or classlabels_strings
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(asnumpy(x)).tolist()]


def _map_categories(
    x: Any,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> NDArray[Any]:
    if x.dtype.kind == "O":
        numbers = dict(zip(cats_strings, cats_int64s, strict=True))
        return np.vectorize(numbers.get, [np.int64])(x, default_int64)  # type: ignore[no-any-return]
    names = dict(zip(cats_int64s, cats_strings, strict=True))
    return np.vectorize(names.get, [object])(asnumpy(x), default_string)  # type: ignore[no-any-return]


IN_NUMPY: dict[str, Callable[..., Any]] = {
    "NonZero": lambda x: np.argwhere(asnumpy(x)).T,
    "Optional": _optional,
    "OptionalHasElement": lambda optional=None: np.array(optional is not None),
    "OptionalGetElement": _element,
    "ai.onnx.ml.CategoryMapper": _map_categories,
    "ai.onnx.ml.ZipMap": _zip_map,
}
