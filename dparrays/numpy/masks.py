"""`a[mask]`, whose length is only known at run time. It stays the whole array, with the mask beside it.

Element-wise steps compute all of the elements. A reduction or an assignment then applies the mask.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..graph.nodes import Foreign, Value
from ..layout import Shape
from .arrays import Traced
from .mistakes import refusal, users_line
from .objects import leaves, mapped
from .stand_ins import METHODS, StandIn, is_basic
from .table import function_name

if TYPE_CHECKING:
    from .tracer import Tracer

_ELEMENTWISE = """angle around array asanyarray asarray astype clip copy empty_like full_like imag isclose
nan_to_num ones_like real round sinc where zeros_like"""
# The other functions that know this class, or only call ones that do.
_TAKERS = re.compile(
    r"""(nan)?(sum|prod|mean|var|std|(a|arg)?(max|min))|all|any|average|bincount|count_nonzero|dot|histogram
    |linalg\.norm|matmul|polyval|ptp|take|_operator\.[gs]etitem|\w+\.(at|reduce)""",
    re.VERBOSE,
)


class Masked(StandIn):
    def __init__(self, full: Traced, mask: Value, axis: int, coordinate: int | None = None) -> None:
        """The mask covers the axes of `full` from `axis` on, which stand for one."""
        self.tracer, self.full, self.mask, self.axis = full.tracer, full, mask, axis
        self.ndim, self.dtype = full.ndim - len(mask.shape) + 1, full.dtype
        self.coordinate = coordinate  # which result of `nonzero` it is
        self.after, self.line = self.ndim - axis - 1, users_line()

    def like(self, full: Traced, after: int | None = None) -> Masked:
        """With the same mask, and by default as many axes after it."""
        return Masked(
            full, self.mask, full.ndim - len(self.mask.shape) - (self.after if after is None else after)
        )

    @property
    def spread_mask(self) -> Traced:
        """It broadcasts against `full`."""
        return Traced(self.tracer, self.mask)[(..., *[None] * self.after)]  # type: ignore[no-any-return]

    def filled(self, number: Any) -> Traced:
        """`full`, with a harmless number where the mask does not hold."""
        return self.tracer.traced(np.where(self.spread_mask, self.full, self.dtype.type(number)))

    @property
    def operand(self) -> Traced:
        """`full`, to compute with. The zero gradient of what the mask leaves out must meet no NaN."""
        return guarded(self.tracer, self.full, self.spread_mask) if self.tracer.differentiates else self.full

    def axes_of_full(self, axes: Sequence[int]) -> Shape:
        extra = len(self.mask.shape) - 1
        ends = ((a + extra * (a > self.axis), a + extra * (a >= self.axis)) for a in axes)
        return tuple(axis for first, last in ends for axis in range(first, last + 1))

    def reduced_to(self, y: Traced, axes: Shape, keepdims: bool, is_plain: bool) -> Any:
        """From the reduction of `full` over these axes, which `is_plain` if the mask's are among them."""
        if not is_plain:
            return Masked(y, self.mask, self.axis - sum(axis < self.axis and not keepdims for axis in axes))
        return y.squeeze(self.axes_of_full([self.axis])[1:]) if keepdims else y

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes, count = self.full.shape, Traced(self.tracer, self.mask).sum().item()
        return *sizes[: self.axis], count, *sizes[len(sizes) - self.after :]

    @property
    def size(self) -> Any:
        return functools.reduce(lambda a, b: a * b, self.shape)

    @property
    def real(self) -> Masked:
        return self.like(self.full.real)

    @property
    def imag(self) -> Masked:
        return self.like(self.full.imag)

    @property
    def T(self) -> Masked:
        return Masked(self.full.transpose(self.axes_of_full(range(self.ndim)[::-1])), self.mask, self.after)

    def copy(self, order: str = "C") -> Masked:
        return self.like(self.full.copy(order))

    def ravel(self, order: str = "C") -> Masked:
        if self.axis or order not in "CK":
            refuse(self)
        mask = np.broadcast_to(self.spread_mask, self.full.shape)
        return Masked(self.full, self.tracer.traced(mask).value, 0) if self.after else self

    def __getattr__(self, name: str) -> Any:
        if name in METHODS.split():
            return self._method(name)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            refuse(self)
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __getitem__(self, index: Any) -> Any:
        if not (found := self._index_of_full(index)):
            return self.tracer.call(np.ndarray.__getitem__, (self, index), {})
        entries, after = found
        part = self.full[entries]
        return part if type(part) is Masked else self.like(part, after)

    def __setitem__(self, index: Any, given: Any) -> None:
        entries, after = self._index_of_full(index) or refuse(self)
        if not any(type(entry) is Traced and entry.dtype == bool for entry in entries):
            given = aligned(self.tracer, self.like(self.full[entries], after), given)
        self.full[entries] = given

    def _index_of_full(self, index: Any) -> tuple[tuple[Any, ...], int] | None:
        """With the number of axes after the mask's. None unless it takes all that axis, or masks it."""
        entries = [*index] if isinstance(index, tuple) else [index]
        at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        entries[at : at + 1] = [slice(None)] * (
            self.ndim - sum(x is not None and x is not ... for x in entries)
        )
        at = [i for i, entry in enumerate(entries) if entry is not None][self.axis]
        before, own, after = entries[:at], entries[at], entries[at + 1 :]
        if type(own) is Masked and own.dtype == bool and own.ndim == 1 and same_values(own.mask, self.mask):
            covering = [Traced(self.tracer, self.mask) & own.full]
        elif type(own) is slice and own == slice(None):
            covering = [own] * len(self.mask.shape)
        else:
            return None
        kept = sum(1 if entry is None or type(entry) is slice else np.ndim(entry) for entry in after)
        whole = *before, *covering, *after
        is_plain = all(map(is_basic, (*before, *after))) or self._has_one_array(whole)
        return (whole, kept) if is_plain else None

    def _has_one_array(self, entries: Sequence[Any]) -> bool:
        """Of integers, among slices, so that the other axes stay where they are."""
        first, *others = (entry for entry in entries if entry is not None and type(entry) is not slice)
        return not others and type(first) is not Masked and self.tracer.traced(first).dtype.kind in "iu"

    def _needs_length(self, *_arguments: Any, **_options: Any) -> NoReturn:
        refuse(self)

    __array__ = __len__ = __iter__ = __bool__ = __float__ = __int__ = __index__ = __str__ = _needs_length


def guarded(t: Tracer, x: Any, where: Any) -> Any:
    """An operand whose elements only count `where` that holds, with ones in place of the others."""
    if type(x) is not Traced or x.is_scalar or x.dtype == bool:
        return x
    return t.traced(np.where(where, x, x.dtype.type(1)))


def refuse(*unknown: Any, line: str | None = None) -> NoReturn:
    raise refusal(
        "it needs the length of `a[mask]`, which depends on the data; keep the whole shape with numpy.where, "
        "reduce the selection (`mask.sum()` is its length), or assign it through the same mask",
        *unknown,
        line=line,
    )


def same_values(first: Value, second: Value) -> bool:
    """Whether they are computed alike, as the two masks in `y[x > 0] = x[x > 0]` are."""
    left, met = [(first, second)], set()
    while left:
        a, b = pair = left.pop()
        if a is b or pair in met:
            continue
        met.add(pair)
        p, q = a.node, b.node
        if (
            not p
            or not q
            or type(p) is not type(q)
            or isinstance(p, Foreign)
            or len(p.inputs) != len(q.inputs)
        ):
            return False
        names = [
            field.name for field in dataclasses.fields(p) if field.name not in ("inputs", "outputs", "order")
        ]
        if (
            a.shape != b.shape
            or p.outputs.index(a) != q.outputs.index(b)
            or any(getattr(p, n) != getattr(q, n) for n in names)
        ):
            return False
        left += zip(p.inputs, q.inputs, strict=True)
    return True


def aligned(t: Tracer, model: Masked, thing: Any) -> Any:
    """An operand that meets `model`, as one that meets all of its `full`."""
    if type(thing) is Masked:
        if thing.after != model.after or not same_values(thing.mask, model.mask):
            raise refusal(
                "it combines selections by different masks, whose lengths depend on the data; "
                "use one mask, or keep the whole shape with numpy.where",
                thing,
                model,
            )
        return thing.full
    if not isinstance(thing, (np.ndarray, list, tuple)) or (x := t.traced(thing)).ndim <= model.after:
        return thing
    at = x.ndim - model.after
    if x.shape[at - 1] != 1:
        refuse(model)
    return x.reshape(*x.shape[:at], *[1] * (len(model.mask.shape) - 1), *x.shape[at:])


def is_elementwise(function: Any) -> bool:
    return (type(function) is np.ufunc and not function.signature) or function_name(
        function
    ) in _ELEMENTWISE.split()


def is_taken(function: Any) -> bool:
    return bool(_TAKERS.fullmatch(function_name(function)))


def elementwise(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    selections = [x for x in leaves((args, kwargs)) if type(x) is Masked]
    model, originals = selections[0], {id(x.full): x for x in selections}
    if function is np.where and len(args) == 1:
        refuse(model)
    if function is np.power and type(args[1]) is Masked and args[1].dtype.kind == "i":  # it would be checked
        args = args[0], args[1].like(args[1].filled(0)), *args[2:]
    align = functools.partial(aligned, t, model)
    options = {name: tuple(map(align, x)) if type(x) is tuple else align(x) for name, x in kwargs.items()}
    operands, computes = [*map(align, args)], type(function) is np.ufunc or function in (np.sinc, np.angle)
    for at, x in enumerate(args[: getattr(function, "nin", 1) * computes]):
        operands[at] = x.operand if type(x) is Masked else operands[at]
    result = t.call(function, tuple(operands), options)
    return mapped(lambda y: originals[id(y)] if id(y) in originals else model.like(t.traced(y)), result)


def contracted(t: Tracer, a: Any, b: Any) -> Any:
    """A product of vectors and matrices, of which one or both are selections."""
    if not 0 < np.ndim(a) <= 2 or not 0 < np.ndim(b) <= 2:
        return NotImplemented
    if type(a) is Masked and type(b) is Masked and not a.after and not b.axis and same_values(a.mask, b.mask):
        product = np.tensordot(a.filled(0), b.filled(0), len(a.mask.shape))
        return product if product.ndim else product[()]
    if type(a) is Masked and type(b) is not Masked and a.after:
        return Masked(a.operand @ b, a.mask, 0)
    if type(b) is Masked and type(a) is not Masked and b.axis:
        return b.like(t.traced(np.tensordot(a, b.operand, 1)))
    return NotImplemented
