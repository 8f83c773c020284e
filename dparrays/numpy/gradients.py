"""`grad` and `value_and_grad`: they trace a function, and walk back from its result to its arguments."""

from __future__ import annotations

import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..dtypes import FLOAT_TYPES
from ..graph.complexes import PART_TYPES, Pair, each, parts
from ..graph.gradients import NoRuleError, gradients
from ..layout import memory_order
from ..planning.selector import thread_state
from . import foreign_gradients
from .arrays import Traced
from .function import Jitted
from .libraries import ATOMS, is_setting
from .masks import Masked
from .mistakes import refusal, users_line
from .namespaces import is_same, whole
from .objects import MEMBERS, native_base, put_together, take_apart
from .tracer import is_array

if TYPE_CHECKING:
    from .tracer import Tracer


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Any:
    """The gradient of a function that gives one real number, by its argument `argnums`, or a tuple of them.

    The function is anything that `jit` takes, and the result is compiled likewise. An argument's gradient has
    its containers. With `has_aux` the function gives a pair `(number, aux)`, and this `(gradient, aux)`.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.grad(lambda x: np.sum(x**2))(np.array([1.0, -3.0]))
    array([ 2., -6.])
    """
    return _jitted(_gradient, function, argnums, has_aux)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Any:
    """Like `grad`, but it gives a pair: all that the function gives, and the gradient.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.value_and_grad(lambda p: p["w"] @ p["w"])({"w": np.array([1.0, -3.0])})
    (np.float64(10.0), {'w': array([ 2., -6.])})
    """
    return _jitted(_value_and_gradient, function, argnums, has_aux)


def _jitted(transform: Callable[..., Any], function: Any, argnums: Any, has_aux: bool) -> Jitted:
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    try:
        is_one = not isinstance(argnums, (tuple, list, range))
        argnums = operator.index(argnums) if is_one else tuple(map(operator.index, argnums))
    except TypeError:
        raise TypeError(f"argnums must be an integer or a tuple of integers, not {argnums!r}") from None
    jitted = Jitted(functools.partial(transform, function, argnums, bool(has_aux)), None)
    functools.update_wrapper(jitted, function, updated=())
    if not thread_state.tracer:
        inner = inspect.unwrap(function.func if type(function) is functools.partial else function)
        code: Any = getattr(inner, "__code__", type(inner))
        jitted.share_programs(_keeper(transform, code, argnums))
    return jitted


@functools.lru_cache(maxsize=16)
def _keeper(transform: Callable[..., Any], _code: object, _argnums: object) -> Jitted:
    """Of the programs for such functions, so that `grad(f)(x)` in a loop traces once."""
    return Jitted(transform, None)


def _gradient(function: Any, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    result, gradient = _value_and_gradient(function, argnums, has_aux, *args, **kwargs)
    return (gradient, result[1]) if has_aux else gradient


def _value_and_gradient(function: Any, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    t: Tracer = thread_state.tracer
    chosen, given = _positions(argnums, len(args)), [*args]
    variables = _Variables(t)
    builders = [variables.add(args[at]) for at in chosen]
    for at, (copy, _) in zip(chosen, builders, strict=True):
        given[at] = copy
    copies = [each(t.graph.map, "identity", x.value) for x in variables.originals]
    start, outer, t.differentiates = len(t.graph.nodes), t.differentiates, True
    for variable, value in zip(variables.copies, copies, strict=True):
        variable.cell.value = value
    try:
        result = function(*given, **kwargs)
        y = _loss(t, result, has_aux)
        variables.pass_on_changes(start)
        rule = functools.partial(foreign_gradients.of_call, t)
        found = iter(gradients(t.graph, y.value, [part for x in copies for part in parts(x)], start, rule))
    except NoRuleError as error:
        cure = "write that with other operations, or compute it outside the function if it is a constant"
        raise refusal(f"{error} has no gradient; {cure}", line=error.line) from None
    finally:
        t.differentiates = outer
    for x in variables.copies:  # a complex one's is JAX's, the conjugate of the steepest ascent
        value = Pair(next(found), t.graph.map("neg", next(found))) if x.is_complex else next(found)
        variables.gradients.append(Traced.new(t, value, memory_order(x.layout), x.is_scalar))
    built = tuple(build() for _, build in builders)
    return result, built if isinstance(argnums, tuple) else built[0]


def _positions(argnums: Any, count: int) -> list[int]:
    given = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-count <= at < count for at in given):
        raise TypeError(f"argnums is {argnums}, but the call has {count} positional arguments")
    if len(chosen := [at % count for at in given]) > len({*chosen}):
        raise ValueError(f"argnums must name each argument once, not {argnums}")
    return chosen


def _loss(t: Tracer, result: Any, has_aux: bool) -> Traced:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(f"with has_aux the function must return a pair, not a {result.__class__.__name__}")
    y = result[0] if has_aux else result
    if not (type(y) is Traced or is_array(y) or isinstance(y, numbers.Number)):
        found = "a selection" if type(y) is Masked else f"a {y.__class__.__name__}"
    elif (y := t.traced(y)).shape or y.layout.dtype not in FLOAT_TYPES:
        found = f"{y.layout.dtype}{list(y.shape)}"
    else:
        return y
    cure = "sum it, or return the rest as `has_aux` says"
    raise TypeError(f"a gradient is that of one real float, but the function returns {found}; {cure}")


class _Variables:
    """Each gets a value of its own, so that other uses of the same array count as constants."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.originals, self.copies = tracer, list[Traced](), list[Traced]()
        self.versions, self.gradients = list[int](), list[Traced]()
        self.containers: list[tuple[Any, list[Any]]] = []  # the copies, with what they held

    def add(self, thing: Any, within: tuple[Any, ...] = ()) -> tuple[Any, Callable[[], Any]]:
        """Its copy, and what builds its gradient. It lies `within` these containers."""
        t, thing = self.tracer, whole(thing)
        objects = [x for x in within if native_base(type(x)) not in MEMBERS]
        is_array_like = type(thing) in (Traced, Masked) or is_array(thing)
        # As in `jit`, an object's floats are its settings, but a dataclass's are arguments.
        takes_floats = all(hasattr(x, "__dataclass_fields__") for x in objects)
        if is_array_like or (isinstance(thing, numbers.Number) and takes_floats):
            if (x := t.traced(thing)).layout.dtype in (*FLOAT_TYPES, *PART_TYPES):
                return self._variable(x, thing)
        elif not isinstance(thing, ATOMS) and not is_setting(thing) and (found := take_apart(thing)):
            return self._container(thing, *found, within)
        if objects or thing is None:
            return thing, lambda: None
        kind = f"an array of {thing.dtype}" if is_array_like else thing.__class__.__name__
        raise TypeError(f"only floats have gradients, but what argnums names holds {kind}{users_line()}")

    def _variable(self, x: Traced, thing: Any) -> tuple[Traced, Callable[[], Any]]:
        copy, at = Traced.new(self.tracer, x.value, memory_order(x.layout)), len(self.copies)
        copy.is_scalar, copy.writable = isinstance(thing, numbers.Number), x.writable
        copy.is_python = thing.__class__ in (float, complex)
        self.originals.append(x)
        self.copies.append(copy)
        self.versions.append(x.cell.version)
        return copy, lambda: self.gradients[at]

    def _container(
        self, thing: Any, members: list[Any], attributes: dict[str, Any], within: tuple[Any, ...]
    ) -> tuple[Any, Callable[[], Any]]:
        if any(thing is x for x in within):
            raise refusal("what argnums names holds itself; pass its arrays in a list or a dict")
        keys = members[: len(members) // 2 * isinstance(thing, dict)]
        pairs = [self.add(x, (*within, thing)) for x in (*members[len(keys) :], *attributes.values())]

        def build(contents: list[Any]) -> Any:
            named = dict(zip(attributes, contents[len(members) - len(keys) :], strict=True))
            return put_together(type(thing), [*keys, *contents][: len(members)], named)

        copy = build([x for x, _ in pairs])
        self.containers.append((copy, _contents(copy)))
        return copy, lambda: build([gradient() for _, gradient in pairs])

    def pass_on_changes(self, start: int) -> None:
        """Writes reach the originals, as the plain function's would."""
        for copy, before in self.containers:
            if len(now := _contents(copy)) != len(before) or not all(map(is_same, now, before)):
                raise refusal(
                    f"it assigns to a member of the {copy.__class__.__name__} that it is differentiated by; "
                    "write into an array with `[...] =`, or return the new value"
                )
        pairs = [*zip(self.originals, self.copies, strict=True)]
        is_stale = [x.cell.version for x in self.originals] != self.versions
        if written := [(x, copy) for x, copy in pairs if copy.cell.version]:
            read = {x.viewed for node in self.tracer.graph.nodes[start:] for x in node.inputs}
            for x, _ in written:
                is_stale |= sum(other.cell is x.cell for other in self.originals) > 1
                is_stale |= any(part.viewed in read for part in parts(x.whole))
        if is_stale:
            raise refusal(
                "it writes to an array that it is differentiated by, and also reaches that in another way; "
                "pass a copy"
            )
        for x, copy in written:
            x.write(copy)


def _contents(container: Any) -> list[Any]:
    members, attributes = take_apart(container) or ([], {})
    return [*members, *attributes, *attributes.values()]
