"""The built-ins that ask what a thing is. In the mirror, they answer for what a stand-in stands for."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..planning.selector import thread_state
from .arrays import Traced
from .masks import Masked
from .offers import ArrayClass
from .scalars import TracedFloat


def _likeness(thing: Any) -> Any:
    if type(thing) in (Traced, Masked):
        return np.empty((0, 0)) if thing.__class__ is np.ndarray else thing.__class__()
    return thing.example if type(thing) is TracedFloat else thing


def _getattr(thing: Any, name: str, *default: Any) -> Any:
    is_absent = (
        default and type(thing) in (Traced, Masked, TracedFloat) and not hasattr(_likeness(thing), name)
    )
    return default[0] if is_absent else getattr(thing, name, *default)


class _PassesForType(type):
    def __call__(cls, *operands: Any, **options: Any) -> Any:
        kind = operands[0].__class__ if len(operands) == 1 else type(*operands, **options)
        if kind is np.ndarray and (tracer := thread_state.tracer) and tracer.lessons.calls_array_class:
            return ArrayClass
        return cls if kind is type else kind

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, type)


class TypeOfStandIns(type, metaclass=_PassesForType):
    """In place of `type`: it gives the class that a stand-in passes for."""


BUILTINS: dict[str, Any] = {
    "type": TypeOfStandIns,
    "isinstance": lambda thing, kinds: isinstance(_likeness(thing), kinds),
    "hasattr": lambda thing, name: hasattr(_likeness(thing), name),
    "getattr": _getattr,
}
