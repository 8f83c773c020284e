"""What a Python activation is traced into, judged on the host against the function itself."""

import contextlib
import copy
import functools
import math
import numbers
import random
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from dparrays.scalars.primitives import named_by
from dparrays.scalars.python_activations import trace_formula
from tests.expressions import INPUTS, draw_expression, function_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about constant operands

_NUMPY_NAMES = {ours: theirs for theirs, ours in named_by("numpy").items() if hasattr(np, theirs)}
_NUMPY_NAMES |= {"identity": "positive", "pow": "power"}


def in_c(name, *operands):
    """By `math` where it has a value, since NumPy's may differ in the last place."""
    if name not in ("floor", "ceil", "trunc"):
        with contextlib.suppress(AttributeError, ValueError, OverflowError):
            return float(getattr(math, name)(*operands))
    if "gamma" in name:
        (v,) = operands
        return math.nan if name == "gamma" and v < 0 else math.inf
    return float(getattr(np, _NUMPY_NAMES[name])(*operands))


def formula_value(formula, constants, v):
    values = []
    for name, _, operands, detail in formula:
        if not operands:
            values.append(v if name == "input" else float(detail) if name == "literal" else constants[detail])
            continue
        first, *rest = (values[position] for position in operands)
        with np.errstate(all="ignore"):
            values.append(
                first
                if name == "result"
                else rest[first == 0]
                if name == "select"
                else in_c(name, first, *rest)
            )
    return values[-1]


def assert_faithful(function, context=""):
    """Returns at how many inputs the function has a value."""
    formula, constants = trace_formula(function)
    expected = values_of(function, INPUTS)
    for v, wanted in expected.items():
        found = formula_value(formula, constants, float(v))
        same = repr(found) == repr(wanted) or (
            wanted != 0 and found == pytest.approx(wanted, rel=1e-9, abs=0)
        )
        assert same, f"{context} at {v}: {found}, not {wanted}"
    return len(expected)


def test_random_expressions_give_their_own_values_or_are_refused():
    rng, compared = random.Random(0), []
    for _ in range(1500):
        source = draw_expression(rng, depth=3)
        try:
            compared.append(assert_faithful(function_of(source), source))
        except TypeError as error:
            assert "cannot be compiled" in str(error)  # noqa: PT017
    assert len(compared) > 1100
    assert sum(compared) > 0.8 * len(compared) * len(INPUTS)


def catching(function, *errors):
    def caught(v):
        try:
            return function(v)
        except errors:
            return -7.0

    return caught


def suppressing(v):
    with contextlib.suppress(ZeroDivisionError):
        return 1 / v
    return 5


def quietly(v):
    with np.errstate(all="ignore"):
        return np.log(v) + 1 / v


def asking_twice(v):
    for _ in range(20):
        if v > 0:
            gain = 2
    return v * gain if v > 0 else v


def matching(v):
    match v > 0, v:
        case True, float():
            return 1
    return 2


def is_true(value):
    return value is True


@functools.cache
def remembering(v):
    return math.cos(v)


class Scaled:
    gain = 3.0

    def __call__(self, v):
        return math.tanh(v) * type(self).gain


SCALED, KIND, LARGER = Scaled(), float, max
ELSEWHERE = SimpleNamespace(
    log=catching(lambda v: 1 / v, ArithmeticError),
    floor=lambda v: math.floor(v),
    is_float=lambda v: v * 2 if type(v) is float else v + 1,
    is_positive=lambda v: (v > 0) is True,
)
ACCEPTED = [
    "np.maximum(0, v)",
    "np.rint(v) + np.round(v / 3)",
    "np.clip(v, None, 1) + np.clip(v, a_min=0, a_max=None)",
    "np.sign(v)",
    "v % 3",
    "-5 % v",
    "v // 0.1",
    "divmod(v, -2)[1]",
    "-int(v)",
    "-max(0, v)",
    "round(v) * -1",
    "(v > 0) & (v < 2) | (v == -1) ^ True",
    "(v > 0) & 1",
    "np.greater(v, 0) + np.greater(v, 1)",
    "~np.isnan(v)",
    "math.log(v, 2) + math.log(8, 2)",
    "isinstance(v, float) + 2 * isinstance(v, int) + 4 * isinstance(int(v), numbers.Integral)",
    "isinstance(np.exp(v), np.floating) + 2 * isinstance(v > 0, bool) + 4 * np.isscalar(v)",
    "(type(v) is float) + 2 * (type(v) is KIND) + 4 * (type(round(v)) in (int,)) + 8 * (type(1.0) == float)",
    "v.__class__ is float",
    "hasattr(v, 'shape')",
    "(v > 0) is True",
    "is_true(v > 0)",
    "max(v, 0.5) is v",
    "v in (1, 2.5)",
    "max([v, 1], key=abs) + min(x * v for x in (1, -1)) + LARGER(v, 2)",
    "sorted([v, 0, 1])[1]",
    "sum(max(0, v - k) * 2 for k in range(40))",
    "sum(v > k for k in range(100))",
    "np.sum([v, v * v])",
    "v * Fraction(1, 4) + np.array(2.0) * v + np.int64(3) * v",
    "SCALED(v) + SCALED.gain + isinstance(SCALED, Scaled)",
    "copy.deepcopy(v)",
    "ELSEWHERE.log(v) + ELSEWHERE.floor(v) + ELSEWHERE.is_positive(v)",
    *(f"{name}(v)" for name in ("suppressing", "quietly", "asking_twice", "matching", "remembering")),
]
REFUSED = [
    "int(v) & 3",
    "int(v) | 1",
    "~(v > 0)",
    "v & 1",
    "int(v) << 1",
    "round(v, 1)",
    "np.round(v, 1)",
    "math.hypot(v, 1, 2)",
    "v in {1, 2}",
    "{1.0: 5}.get(v, 0)",
    "len(str(v))",
    "hasattr(v, 'is_integer')",
    "isinstance(max(0, v), int)",
    "isinstance(np.where(v > 0, v, 0.0), float)",
    "np.exp(v > 0)",
    "np.int8(100) * int(v)",
    "np.add.reduce(v)",
    "np.add(v, 1, dtype=int)",
    "np.max([v, 0])",
    "v * 1j",
    "v * np.complex64(1j)",
    "v < 10**400",
    "catching(math.frexp, TypeError)(v)",
    "catching(lambda u: [1, 2][int(u)], Exception)(v)",
    "ELSEWHERE.is_float(v)",
]
SCOPE = globals() | {"copy": copy, "numbers": numbers, "Fraction": Fraction}


@pytest.mark.parametrize("source", ACCEPTED)
def test_it_is_accepted_and_right(source):
    assert assert_faithful(function_of(source, SCOPE)) > len(INPUTS) / 3


@pytest.mark.parametrize("source", REFUSED)
def test_it_is_refused(source):
    with pytest.raises(TypeError, match="cannot be compiled"):
        trace_formula(function_of(source, SCOPE))


@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError, OverflowError])
def test_errors_are_caught_where_python_raises_them(error):
    names = "acos acosh asin atanh ceil cos cosh exp expm1 floor gamma lgamma log log10 log1p log2 sin sinh"
    names += " sqrt tan"
    sources = [f"math.{name}(v)" for name in names.split()] + [
        "int(v)",
        "round(v)",
        "1 / v",
        "2 % v",
        "2 // v",
    ]
    sources += ["v ** -1", "2.5 ** v", "math.pow(v, -0.5)", "math.fmod(v, 2)", "math.fmod(2, v)", "np.log(v)"]
    for source in sources:
        assert assert_faithful(catching(function_of(source), error), source)


@pytest.mark.parametrize(
    "source",
    [
        "v * a + b",
        "v if v > 0 else v * a",
        "(a if v > 0 else b) * v",
        "a if v > b else 1.0",
        "max(min(v, a), b) ** a % b",
        "np.clip(v, a, b) + math.sin(a * v) ** 2 / b",
        "(a * v + b) * v + a",
    ],
)
def test_a_closure_changes_only_the_constants(source):
    formulas, values = set(), (0.0, 1.0, 2.0, -0.5)
    for a in values:
        for b in values:
            function = function_of(source, SCOPE | {"a": a, "b": b})

            assert_faithful(function, f"a={a}, b={b}")
            formulas.add(trace_formula(function)[0])
    assert len(formulas) == 1
