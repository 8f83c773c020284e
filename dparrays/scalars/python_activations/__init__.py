"""A caller's Python function as an activation: run on a stand-in, it leaves a formula behind.

The function is run again for each way through its branches, and the ways are joined by selections,
so the formula serves vectors. It is traced on every call and known only by its formula and constants,
so nothing that the function depends on can go stale.

    namespace   gives the function a `math` and built-ins that take stand-ins
    stand_in    follows Python's and NumPy's types, and refuses what a formula cannot say
    rules       finds the primitive for each operator and function
    trace       records the steps, and finds every way through the branches
"""

from __future__ import annotations

from collections.abc import Callable

from ..formulas import Formula
from .namespace import Namespace
from .stand_in import StandIn, term_of
from .trace import Trace

__all__ = ["Formula", "trace_formula"]


def trace_formula(function: Callable[[float], float]) -> tuple[Formula, tuple[float, ...]]:
    """The function's formula, and the values of its constants."""
    try:
        namespace = Namespace()
        copy = namespace.traceable(function)
        trace = Trace(tests_identity=namespace.tests_identity)
        return trace.formula_of(lambda v: term_of(copy(StandIn(v)), trace))
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise TypeError(
            f"activation {name} cannot be compiled: {str(error)[:200] or type(error).__name__}. "
            "It must map one float to one float, with arithmetic, branches and the functions of `math`"
        ) from None
