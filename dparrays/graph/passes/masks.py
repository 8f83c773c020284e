"""Takes a mask of attention apart: the band of keys that `causal` and `window` can state, and the rest."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...layout import Tensor
from ..builder import Graph
from ..nodes import Elementwise, Value, View
from ..views import Look
from .matching import converted_from, narrowed, number_in, step_of
from .peeking import peek
from .positions import Forms, affine, extremes, margin, scaled

_DEEPEST = 16  # steps and views that are followed
_MOST_TERMS = 16


class Term(NamedTuple):
    """A key is seen only where the value is true, or only where it is false."""

    value: Value
    truth: bool
    bounds: tuple[Tensor, ...] = ()  # affine forms, if that is exactly where none of them is negative


class Band(NamedTuple):
    keys: int  # those after them are hidden from every query
    causal: bool
    window: int | None
    rest: list[Term]


class Masks:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.forms = graph, Forms()
        self.forms.note(graph.nodes)

    def viewed(self, term: Term, look: Look) -> Term:
        bounds: Any = tuple(look.of(bound) for bound in term.bounds)
        return Term(self.graph.view(term.value, look), term.truth, bounds if all(bounds) else ())

    def terms(self, x: Any, truth: bool = True, depth: int = _DEEPEST) -> list[Term] | None:
        """Conditions that all hold exactly where x has this truth value. None for a number of the other."""
        if (number := number_in(self.graph, x)) is not None and bool(number) == truth:
            return []
        if not isinstance(x, Value):
            return None
        if depth and isinstance(x.node, View):
            found = self.terms(x.node.inputs[0], truth, depth - 1) or []
            return [self.viewed(term, x.node.look) for term in found]
        parts = [self.terms(*part, depth - 1) for part in self._conjuncts(x, truth)] if depth else []
        if parts and None not in parts and sum(len(part or ()) for part in parts) <= _MOST_TERMS:
            return [term for part in parts for term in part or ()]
        return [Term(x, truth, self._bounds(x, truth))]

    def _conjuncts(self, x: Value, truth: bool) -> list[tuple[Any, bool]]:
        name, operands = step_of(x)
        is_bool = [isinstance(y, Value) and y.dtype == "bool" for y in operands]
        if name == "cast" and (x.dtype == "bool" or is_bool[0]):
            return [(operands[0], truth)]
        if name == "logical_not" or (name == "invert" and is_bool[0]):
            return [(operands[0], not truth)]
        if name in ("eq", "ne") and number_in(self.graph, operands[1]) == 0:
            return [(operands[0], truth == (name == "ne"))]
        joins = "and" if truth else "or"
        if name == f"logical_{joins}" or (name == f"bitwise_{joins}" and all(is_bool)):
            return [(operand, truth) for operand in operands]
        for taken in (1, 2) if name == "select" else ():
            number, kept = number_in(self.graph, operands[3 - taken]), operands[taken]
            if number is not None and bool(number) != truth and getattr(kept, "dtype", x.dtype) == x.dtype:
                return [(operands[0], taken == 1), (kept, truth)]
        return []

    def _bounds(self, x: Value, truth: bool) -> tuple[Tensor, ...]:
        name, operands = step_of(x)
        if not isinstance(x.node, Elementwise) or len(operands) != 2:
            return ()
        (a, b), (inner, distances) = self.forms.operands(x.node), step_of(operands[0])
        sides = [a]
        if (
            inner == "abs"
            and name in (("lt", "le") if truth else ("gt", "ge"))
            and distances[0].dtype == "int64"
        ):
            sides = [distance, scaled(distance, -1)] if (distance := self.forms.get(distances[0])) else sides
        found: Any = [side and b and margin(name, side, b) for side in sides]
        return tuple(m if truth else scaled(m, -1, -1) for m in found) if all(found) else ()

    def hiding(self, x: Any, depth: int = _DEEPEST) -> tuple[list[Term], bool]:
        """Of a mask that is added: conditions without which it is -inf, and whether it is zero otherwise."""
        name, operands = step_of(x)
        if (number := number_in(self.graph, x)) is not None or not depth or not isinstance(x, Value):
            return [], number == 0
        if isinstance(x.node, View):
            terms, is_all = self.hiding(x.node.inputs[0], depth - 1)
            return [self.viewed(term, x.node.look) for term in terms], is_all
        if source := converted_from(x):
            return self.hiding(source, depth - 1)
        for taken in (1, 2) if name == "select" else ():
            if number_in(self.graph, operands[3 - taken]) == -math.inf:
                terms, is_all = self.hiding(operands[taken], depth - 1)
                seen = self.terms(operands[0], taken == 1)
                return (seen + terms, is_all) if seen is not None else ([], False)
        parts = [self.hiding(operand, depth // 2) for operand in operands if name == "add"]
        return [term for terms, _ in parts for term in terms], bool(parts) and all(p[1] for p in parts)

    def _with_known_bounds(self, term: Term) -> Term:
        """A constant is looked at, in case it is a band."""
        if term.bounds or not term.value.is_fixed:
            return term
        shape, plane = term.value.shape, narrowed(self.graph, term.value)
        known = (
            peek(self.graph, plane)
            if plane.size == math.prod(shape[-2:]) and plane.shape[-2:] == shape[-2:]
            else None
        )
        if known is None or not (seen := (known.reshape(shape[-2:]) != 0) == term.truth).any():
            return term
        ahead = np.arange(shape[-1], dtype=np.int32) - np.arange(shape[-2], dtype=np.int32)[:, None]
        low, high, zeros = int(ahead[seen].min()), int(ahead[seen].max()), [0] * (len(shape) - 2)
        bounds = affine(shape, [*zeros, 1, -1], high), affine(shape, [*zeros, -1, 1], -low)
        return (
            term._replace(bounds=bounds) if np.array_equal(seen, (ahead >= low) & (ahead <= high)) else term
        )

    def band(self, terms: list[Term], queries: int, keys: int) -> Band:
        """The terms have the shape of the scores."""
        terms = [self._with_known_bounds(term) for term in terms]
        bounds = [[bound for bound in term.bounds if extremes(bound)[0] < 0] for term in terms]

        def reach(direction: int) -> Tensor | None:
            """The tightest bound on how far the keys go ahead of the query, or behind it."""
            fitting = (b for each in bounds for b in each if _is_diagonal(b, direction))
            return min(fitting, key=lambda bound: bound.offset, default=None)

        ahead, behind, used = reach(1), reach(-1), []
        causal = bool(ahead and 0 < queries + ahead.offset <= keys)
        if ahead and causal:
            keys, used = queries + ahead.offset, [ahead]
        window = behind.offset + keys - queries + 1 if behind else None
        if (
            window is not None
            and window > 0
            and (causal or (ahead and ahead.offset == keys - queries + window - 1))
        ):
            used = [ahead, behind]  # type: ignore[list-item]
        else:
            window = None
        pairs = zip(terms, bounds, strict=True)
        rest = [term for term, each in pairs if not term.bounds or not all(bound in used for bound in each)]
        return Band(keys, causal, window, rest)

    def joined(self, terms: list[Term]) -> Value | None:
        """One boolean mask, no larger than its terms need."""
        graph, test = self.graph, functools.partial(self.graph.map, dtype="bool")
        parts = [
            graph.cast(x, "bool") if term.truth else test("logical_not", x)
            for term in terms
            for x in [narrowed(graph, term.value)]
        ]
        return functools.reduce(functools.partial(test, "logical_and"), parts) if parts else None


def _is_diagonal(bound: Tensor, direction: int) -> bool:
    """Whether it is `direction * (query - key)` and a constant."""
    wanted = [*[0] * (len(bound.shape) - 2), direction, -direction]
    return all(n == 1 or a == b for n, a, b in zip(bound.shape, bound.strides, wanted, strict=True))
