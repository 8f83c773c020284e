"""A call's options as part of the key by which its program is found again."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

_THEMSELVES = {int, str, type(None)}
_SCALARS = _THEMSELVES | {bool, float}


def option_key(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal only for equal values of the same types, since the checks tell 2 from 2.0 and True.

    Of a lone float, such as `eps`, -0.0 counts as 0.0. Inside a tuple the sign is kept.
    It never relies on how an array prints, which a user may shorten or round.
    """
    kinds = (*map(type, options),)
    return kinds, options if _SCALARS.issuperset(kinds) else _keys(options)


def _keys(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple([value if type(value) in _THEMSELVES else _key(value) for value in values])


def _key(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is bool:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()  # tells the zeros apart, and finds NaN again
    if isinstance(value, (tuple, list)):
        return kind, *_keys(value)
    if isinstance(value, (type, np.dtype)):  # these have some of the methods that are tested below
        return kind, value
    if isinstance(value, np.longdouble):  # its `tolist` gives itself
        return kind, float(value).hex()
    if hasattr(value, "tolist"):
        return kind, getattr(value, "dtype", None), *_keys([value.tolist()])
    if hasattr(value, "__index__"):
        return kind, operator.index(value)
    if (
        hasattr(value, "__len__")
        and hasattr(value, "__getitem__")
        and not isinstance(value, (str, bytes, dict, range))
    ):
        return kind, *_keys(value)
    return kind, value if isinstance(value, Hashable) else repr(value)
