"""A user's kernel as a node of a graph, and so as one more launch of its program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import language as lang
from ..backends.place import Place, Spec
from ..dtypes import KERNEL_TYPES
from ..language import Kernel, NdItem, NdRange, Pointer, Range
from ..language.complaints import Complaint
from ..layout import Tensor
from ..ops.arguments import Array
from ..ops.declaration import Bundle, Declaration, Options
from ..planning.launch import Launch
from ..planning.plan import Plan
from ..planning.selector import Implementation
from ..runtime import Call, user_calls
from ..runtime.user_launches import REPORT, plan_launch
from ..runtime.user_operands import Given, Operands, words_of
from .builder import Graph
from .nodes import Update, Value
from .views import is_broadcast

_OUT_OF_RANGE = Complaint("a kernel's index must lie within its array", IndexError)


@dataclass(eq=False)
class Argument:
    """A traced array. Each object is memory of its own, and one that is passed twice is the same memory."""

    value: Value
    number: str | None = None  # if the kernel gets a number instead: its type, or "float" for Python's


class _Slot(NamedTuple):
    """An `Argument` within a node, which knows its values by name."""

    name: str
    number: str | None


class _Given(Given):
    def __init__(self, arguments: tuple[Any, ...], specs: Mapping[str, Spec]) -> None:
        self.specs = specs
        super().__init__(arguments)

    def take(self, argument: Any) -> Any:
        if not isinstance(argument, _Slot):
            return super().take(argument)
        (self.numbers if argument.number else self.arrays).append(argument)
        return argument.number or self.specs[argument.name]


def _replaced(argument: Any, replace: Callable[[Argument], _Slot]) -> Any:
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)([_replaced(member, replace) for member in argument])
    return replace(argument) if isinstance(argument, Argument) else argument


def _launch(options: Options, specs: Mapping[str, Spec], place: Place, report: Tensor | None) -> Launch:
    given = _Given(options.arguments, specs)
    operands = Operands(options.kernel, given.forms, place)
    for array, slot in zip(operands.arrays, given.arrays, strict=True):
        array.data = array.data.but(buffer=slot.name)
    for scalar, number in zip(operands.scalars, given.numbers, strict=True):
        if isinstance(number, _Slot):
            scalar.words = Tensor(number.name, specs[number.name].dtype, (), ())
        else:
            scalar.words = tuple(
                word - (word >> 63 << 64) for word in words_of(number, scalar.dtype)
            )  # signed
    return plan_launch(options.kernel, options.space, operands, place.allowed_part(), report)


@lang.kernel
def check_report(item: NdItem, report: Pointer, complaint: Complaint) -> None:
    complaint.unless(report[0] == 0, report[1])


def _state(call: Call, options: Options) -> Callable[[Plan], None]:
    def fill(plan: Plan) -> None:
        report = plan.counters(2 * REPORT.size).but(dtype=REPORT.dtype) if options.checks_bounds else None
        plan.launches.append(_launch(options, call.specs, call.place, report))
        if report:
            plan.launch_items(check_report, 1, report, sizes=_OUT_OF_RANGE)

    return fill


def _names(count: int) -> list[str]:
    return ["x", *(f"operand {i}" for i in range(1, count))]


@functools.cache
def _declaration(count: int) -> Declaration[..., None]:
    def call_kernel(
        x: Array,
        others: Any,
        kernel: Kernel,
        fingerprint: str,
        space: Any,
        arguments: Any,
        checks_bounds: bool,
    ) -> None:
        """The fingerprint tells the plans of different kernels apart."""

    others = Bundle(lambda _: _names(count)[1:], lambda _, given: given)
    kernels = [Implementation("reference", "reference", lambda fill, plan: fill(plan))]
    return Declaration(call_kernel, _state, kernels, bundles={"others": others}, image_types=KERNEL_TYPES)


def call_kernel(
    graph: Graph, place: Place, kernel: Kernel, space: Range | NdRange, arguments: tuple[Any, ...]
) -> dict[Argument, Value]:
    """The new contents of each array that the kernel writes, which it is compiled to find out."""
    user_calls.check_call(kernel, space)
    traced: dict[Argument, int] = {}

    def slot(argument: Argument) -> _Slot:
        return _Slot(_names(traced.setdefault(argument, len(traced)) + 1)[-1], argument.number)

    options = {"kernel": kernel, "fingerprint": kernel.fingerprint, "space": space}
    options |= {"arguments": _replaced(arguments, slot), "checks_bounds": user_calls.checks_bounds()}
    values, names = [argument.value for argument in traced], _names(len(traced))
    if not values or 0 in (space if isinstance(space, Range) else space.global_range):
        return {}
    # An array that is only broadcast, as zeros are, will probably be written, and so be stored.
    layouts = [x.layout.reshaped(x.shape) if is_broadcast(x.layout) else x.layout for x in values]
    specs = {n: Spec(x.dtype, x.shape, x.strides, place, True) for n, x in zip(names, layouts, strict=True)}
    try:
        launch = _launch(Options(**options), specs, place, REPORT if options["checks_bounds"] else None)
        buffers = user_calls.written_buffers(place, launch)
    except (TypeError, ValueError) as error:
        raise user_calls.naming(kernel, error) from error.__cause__
    written = {argument: i for argument, i in traced.items() if names[i] in buffers and not argument.number}
    if not written:
        return {}
    node = Update(values, _declaration(len(values)), names, options, [*written.values()])
    return dict(zip(written, graph.add(node), strict=True))
