"""Complex numbers, as pairs of real values. In memory they are real arrays with a last axis of 2."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..layout import Shape, Tensor
from .builder import Graph
from .nodes import Value
from .terms import Term
from .views import broadcast_shapes

PART_TYPES = {"complex64": "float32", "complex128": "float64"}
_FAR = 40.0  # beyond it, sinh and cosh are half of an exponential
_LARGEST_WHOLE_POWER = 99  # as in NumPy, which takes logarithms beyond it


@dataclass(frozen=True, eq=False)
class Pair:
    """As an operand, its parts may also be numbers."""

    real: Any
    imag: Any
    stored: Value | None = None  # the array that both are views of

    @property
    def shape(self) -> Shape:
        return tuple(self.real.shape)

    @property
    def dtype(self) -> str:
        return "complex128" if self.real.dtype == "float64" else "complex64"


def parts(x: Any) -> tuple[Any, ...]:
    return (x.real, x.imag) if type(x) is Pair else (x,)


def each(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """A function of real values, on the real parts and then the imaginary parts of any pairs."""
    if Pair not in map(type, operands):
        return function(*operands, **options)
    return Pair(
        *(function(*[x if type(x) is not Pair else parts(x)[i] for x in operands], **options) for i in (0, 1))
    )


def as_reals(x: Tensor) -> Tensor:
    """The layout of the same memory as a real array."""
    if x.dtype not in PART_TYPES:
        return x
    return Tensor("", PART_TYPES[x.dtype], (*x.shape, 2), (*(2 * stride for stride in x.strides), 1))


def split(graph: Graph, stored: Value) -> Pair:
    real, imag = (graph.reshape(graph.cut(stored, -1, range(i, i + 1)), stored.shape[:-1]) for i in (0, 1))
    return Pair(real, imag, stored)


def interleaved(graph: Graph, x: Pair | Value) -> Value:
    """The value to store. A real one is its own."""
    if isinstance(x, Value):
        return x
    return x.stored or graph.concatenate([graph.reshape(part, (*x.shape, 1)) for part in parts(x)], -1)


def cast(graph: Graph, x: Pair | Value, dtype: str) -> Any:
    """Between any two types. A real type drops the imaginary part."""
    if x.dtype == dtype:
        return x
    if dtype in PART_TYPES:
        part = PART_TYPES[dtype]
        return each(graph.cast, x if isinstance(x, Pair) else Pair(x, graph.full(x.shape, 0, part)), part)
    if isinstance(x, Pair) and dtype == "bool":
        return graph.map("logical_or", x.real, x.imag, dtype="bool")
    return graph.cast(parts(x)[0], dtype)


def multilinear(graph: Graph, product: Callable[..., Value], *operands: Any) -> Any:
    """A product of real values, such as a matrix product, for operands of which any may be pairs."""
    sums: list[list[tuple[str, Value]]] = [[], []]
    for choice in itertools.product(*(enumerate(parts(x)) for x in operands)):
        power = sum(i for i, _ in choice)  # of the imaginary unit
        sums[power % 2].append(("sub" if power & 2 else "add", product(*(part for _, part in choice))))
    totals = [
        functools.reduce(lambda total, term: graph.map(term[0], total, term[1]), terms[1:], terms[0][1])
        for terms in sums
        if terms
    ]
    return Pair(*totals) if sums[1] else totals[0]


_Complex = tuple[Term, Term]


def _product(a: Term, b: Term, c: Term, d: Term) -> _Complex:
    return a * c - b * d, a * d + b * c


def _fused_product(a: Term, b: Term, c: Term, d: Term) -> _Complex:
    """As NumPy's vector loops have it: of two products that overflow, one does not count."""
    return a.linear(c, (b * d).neg()), a.linear(d, b * c)


def _quotient(a: Term, b: Term, c: Term, d: Term) -> _Complex:
    """Smith's, which overflows only where the quotient does."""
    if isinstance(d.value, float) and not d.value:
        return (a + b * 0.0) / c, (b - a * 0.0) / c
    is_flat = c.abs().ge(d.abs())
    large, small = is_flat.select(c, d), is_flat.select(d, c)
    is_zero = large.eq(0.0).logical_and(small.eq(0.0))
    ratio = is_zero.select(0.0, small / large)
    scale = is_zero.select(math.inf, (large + small * ratio).reciprocal())
    real, imag = is_flat.select(a + b * ratio, a * ratio + b), is_flat.select(b - a * ratio, b * ratio - a)
    return real * scale, imag * scale


def _root(a: Term, b: Term) -> _Complex:
    """It takes no `abs`, whose gradient would vanish on the axes."""
    half, is_right, is_far, side = a * 0.5, a.ge(0.0), b.isinf(), b.like(1.0).copysign(b)
    large = (is_right.select(half, half.neg()) + half.hypot(b * 0.5)).sqrt()
    small = large.eq(0.0).select(side * 0.0, b * 0.5 / large)
    real, imag = is_right.select(large, small * side), is_right.select(small, large * side)
    return is_far.select(math.inf, real), is_far.select(b, imag)


def _tamed(large: Term, factor: Term) -> Term:
    """To multiply the factor by, so that a zero stays one even if the other has overflowed."""
    return factor.eq(0.0).select(large.isfinite().select(large, 1.0), large)


def _grown(factor: Term, root: Term) -> Term:
    """`factor * root ** 2`, which may be finite although the square is not."""
    root = _tamed(root, factor)
    return factor * root * root


def _turn(angle: Term, growth: Term) -> _Complex:
    """Its cosine and sine. With infinite growth, one part is infinite or zero even at no definite angle."""
    return growth.isinf().select(_tamed(angle.cos(), angle.like(0.0)), angle.cos()), angle.sin()


def _exp(a: Term, b: Term) -> _Complex:
    root, (cosine, sine) = (a * 0.5).exp(), _turn(b, a)
    return cosine * root * root, _grown(a.eq(-math.inf).select(_tamed(sine, root), sine), root)


def _hyperbolic(a: Term, of_sinh: Term, of_cosh: Term) -> _Complex:
    """`sinh(a)` and `cosh(a)`, each times its factor."""
    is_far, root = a.abs().ge(_FAR), (a.abs() * 0.5).exp()
    odd = _tamed(a.sinh(), of_sinh) * _tamed(of_sinh, a)
    far_odd, far_even = _grown(of_sinh * a.like(0.5).copysign(a), root), _grown(of_cosh * 0.5, root)
    return is_far.select(far_odd, odd), is_far.select(far_even, _tamed(a.cosh(), of_cosh) * of_cosh)


def _cosine(a: Term, b: Term) -> _Complex:
    odd, even = _hyperbolic(b, *_turn(a, b)[::-1])
    return even, odd.neg()


def _log(a: Term, b: Term) -> _Complex:
    return a.hypot(b).log(), b.atan2(a)


def _power(a: Term, b: Term, c: Term, d: Term) -> _Complex:
    exponent = c.value if isinstance(c.value, float) and d.value == 0 else math.nan
    if exponent == 0.5:
        return _root(a, b)
    if exponent == 2:
        return _fused_product(a, b, a, b)
    if not exponent or exponent % 1 or abs(exponent) > _LARGEST_WHOLE_POWER:
        real, imag = _exp(*_product(*_log(a, b), c, d))
        of_zero, is_zero = (c * -1.0).ge(0.0).select(math.nan, 0.0), a.eq(0.0).logical_and(b.eq(0.0))
        is_one = c.eq(0.0).logical_and(d.eq(0.0)).logical_and(real.isnan())
        return is_one.select(1.0, is_zero.select(of_zero, real)), is_one.select(
            0.0, is_zero.select(of_zero, imag)
        )
    power = a, b
    for bit in bin(abs(int(exponent)))[3:]:
        power = _product(*power, *power)
        power = _product(*power, a, b) if bit == "1" else power
    return power if exponent > 0 else _reciprocal(*power)


def _reciprocal(a: Term, b: Term) -> _Complex:
    return _quotient(a.like(1.0), a.like(0.0), a, b)


# By NumPy's names. Each takes the real and the imaginary part of each operand in turn.
_FUNCTIONS: dict[str, Callable[..., _Complex | Term]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": _fused_product,
    "divide": _quotient,
    "power": _power,
    "positive": lambda a, b: (a, b),
    "negative": lambda a, b: (a.neg(), b.neg()),
    "conjugate": lambda a, b: (a, b.neg()),
    "square": lambda a, b: _fused_product(a, b, a, b),
    "reciprocal": _reciprocal,
    "absolute": lambda a, b: a.hypot(b),
    "rint": lambda a, b: (a.rint(), b.rint()),
    "sqrt": _root,
    "exp": _exp,
    "log": _log,
    "sin": lambda a, b: _hyperbolic(b, *_turn(a, b))[::-1],
    "cos": _cosine,
    "sinh": lambda a, b: _hyperbolic(a, *_turn(b, a)),
    "cosh": lambda a, b: _hyperbolic(a, *_turn(b, a)[::-1])[::-1],
    "equal": lambda a, b, c, d: a.eq(c).logical_and(b.eq(d)),
    "not_equal": lambda a, b, c, d: a.ne(c).logical_or(b.ne(d)),
    "isnan": lambda a, b: a.isnan().logical_or(b.isnan()),
    "isinf": lambda a, b: a.isinf().logical_or(b.isinf()),
    "isfinite": lambda a, b: a.isfinite().logical_and(b.isfinite()),
}


def apply(graph: Graph, name: str, operands: Sequence[Pair], dtype: str) -> Pair | Value | None:
    """A ufunc of NumPy's on operands of this complex type, or None if it has no formula here."""
    if name not in _FUNCTIONS:
        return None
    given, part = [x for pair in operands for x in parts(pair)], PART_TYPES[dtype]
    result = _FUNCTIONS[name](*(Term(graph, part, x) for x in given))
    shape = broadcast_shapes([x.shape for x in given if isinstance(x, Value)])

    def spread(term: Term) -> Value:
        x = term.value
        return graph.expand(x, shape) if isinstance(x, Value) else graph.full(shape, x, part)

    return spread(result) if isinstance(result, Term) else Pair(spread(result[0]), spread(result[1]))
