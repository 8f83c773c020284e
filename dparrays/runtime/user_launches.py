"""The launch for a user's kernel: its work-groups, and the entry point that hands it its arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..language import (
    Divisor,
    Item,
    Kernel,
    NdItem,
    NdRange,
    Pointer,
    Range,
    carve,
    divisor,
    local_memory,
    unrolled,
)
from ..language.control import unravel_narrow
from ..language.functions import DeviceFunc
from ..language.storage import dense_array
from ..language.values import EMITTER
from ..layout import Tensor
from ..planning.launch import Launch
from ..planning.plan import DeviceInfo, ceil_div, round_up
from .user_operands import LocalArray, Operands, Scalar

REPORT = Tensor("report", "int64", (3,), (1,))  # a flag, the first index out of range, and its axis's size

_MOST_ITEMS = 2**31 - 1  # that SYCL starts, and the most work-groups of CUDA
_GROUP_LIMITS = {"cpu": 4096, "gpu": 256}
_GROUPS_FOR_A_CORE = 4
_SHORT_ROW, _VECTOR = 32, 16  # items


class _Sizes(NamedTuple):
    extent: tuple[int, ...] = ()  # of a Range
    inner_sizes: tuple[Divisor, ...] = ()  # which unravel a work-group's id, or an item's
    strips: int = 1  # of a row, each a work-group wide, that one work-group goes through
    report: Any = ()


def _received(argument: Any, local: Pointer | None) -> Any:
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)(_received(member, local) for member in argument)
    if isinstance(argument, LocalArray):
        assert local is not None
        return dense_array(carve(local, argument.start, argument.dtype), argument.shape)
    return argument.value() if isinstance(argument, Scalar) else argument


def _whole_groups(item: NdItem, _s: _Sizes, _strip: int) -> tuple[NdItem, bool]:
    """Like the next two: what the kernel receives, and whether that lies inside the range."""
    return item, True


def _groups_along_rows(item: NdItem, s: _Sizes, strip: int) -> tuple[Item, bool]:
    *outer, piece = unravel_narrow(item.get_group().get_group_linear_id(), s.inner_sizes)
    first = (piece * s.strips + strip) * item.get_local_range(0)
    last = (first & (2**62 - 1)) + item.get_local_id(0)  # the mask shows LLVM that it is not negative
    return Item((*outer, last), s.extent), last < s.extent[-1]


def _groups_across_rows(item: NdItem, s: _Sizes, _strip: int) -> tuple[Item, bool]:
    position = unravel_narrow(item.get_global_id(0), s.inner_sizes)
    return Item(position, s.extent), position[0] < s.extent[0]


@unrolled
def _expect_nothing(result: object) -> None:
    if result is not None:
        raise TypeError("a kernel cannot return a value: write it to an array")


def _entry(
    kernel: Kernel,
    locate: Callable[..., tuple[Any, bool]],
    takes_item: bool,
    local_bytes: int,
    in_strips: bool,
) -> Kernel:
    body: Any = DeviceFunc(kernel.body)

    @unrolled
    def prepare(item: NdItem, arguments: tuple[Any, ...], s: _Sizes, strip: int) -> tuple[Any, bool]:
        if EMITTER.get().target.checks_bounds:
            EMITTER.get().elements.begin_report(s.report)
        given, is_inside = locate(item, s, strip)
        received = _received(arguments, local_memory(local_bytes) if local_bytes else None)
        return (given, *received) if takes_item else received, is_inside

    def run(item: NdItem, arguments: tuple[Any, ...], s: _Sizes) -> None:
        received, is_inside = prepare(item, arguments, s, 0)
        if is_inside:
            _expect_nothing(body(*received))

    def run_strips(item: NdItem, arguments: tuple[Any, ...], s: _Sizes) -> None:
        for strip in range(s.strips):
            received, is_inside = prepare(item, arguments, s, strip)
            if is_inside:
                _expect_nothing(body(*received))

    entry = Kernel(run_strips if in_strips else run)
    entry.origin = kernel.body
    return entry


def _takes_item(kernel: Kernel, count: int) -> bool:
    """As in numba-dpex, a kernel may leave out that parameter."""
    signature = inspect.signature(kernel.body)
    first = next(iter(signature.parameters.values()), "")
    takes_item = "item" in str(first).lower() or len(signature.parameters) > count
    try:
        signature.bind(*range(count + takes_item))
    except TypeError as error:
        raise TypeError(f"{error}: it takes ({', '.join(signature.parameters)})") from None
    return takes_item


def _over_range(extent: Range, device: DeviceInfo) -> tuple[Callable[..., Any], _Sizes, dict[str, Any]]:
    limit = min(_GROUP_LIMITS[device.kind], device.max_group_size)
    most, unit = limit, _SHORT_ROW
    locate: Callable[..., Any]
    if device.kind == "cpu":  # a work-group runs on one core, and a few items may be much work
        most = min(limit, ceil_div(extent.size(), _GROUPS_FOR_A_CORE * device.compute_units))
        unit = min(unit, 1 << most.bit_length() - 1)
    if extent.ndim > 1 and extent[-1] < _SHORT_ROW and extent.size() <= _MOST_ITEMS - limit:
        locate, inner, size, groups = _groups_across_rows, extent[1:], most, ceil_div(extent.size(), most)
    else:
        size = min(limit, round_up(ceil_div(extent[-1], ceil_div(extent[-1], most)), unit))
        counts = *extent[:-1], ceil_div(extent[-1], size)
        locate, inner, groups = _groups_along_rows, counts[1:], math.prod(counts)
    # Work-groups that take turns are slow unless each is one vector wide.
    strips = size // _VECTOR if device.limited and locate is _groups_along_rows and size > _VECTOR else 1
    sizes, size = _Sizes(tuple(extent), tuple(map(divisor, inner)), strips), size // strips
    return locate, sizes, {"groups": groups, "group_size": size, "group_limit": limit}


def _over_groups(space: NdRange, device: DeviceInfo) -> tuple[Callable[..., Any], _Sizes, dict[str, Any]]:
    local = space.local_range
    if local.size() > device.max_group_size:
        raise ValueError(
            f"local_size {local} has {local.size()} items, but {device.name} allows {device.max_group_size}"
        )
    counts = [whole // part for whole, part in zip(space.global_range, local, strict=True)]
    item = NdItem(tuple(map(divisor, counts[1:])), tuple(local))
    return _whole_groups, _Sizes(), {"groups": math.prod(counts), "group_size": local.size(), "item": item}


def plan_launch(
    kernel: Kernel, space: Range | NdRange, operands: Operands, device: DeviceInfo, report: Tensor | None
) -> Launch:
    """With a `report`, it checks bounds."""
    locate, sizes, geometry = (
        _over_range(space, device) if isinstance(space, Range) else _over_groups(space, device)
    )
    if operands.local_bytes and isinstance(space, Range):
        raise TypeError("a LocalAccessor belongs to a work-group: launch over an NdRange")
    if operands.local_bytes + 8 * bool(report) > device.local_bytes:
        raise ValueError(
            f"its LocalAccessors have {operands.local_bytes:,} bytes, "
            f"but {device.name} allows {device.local_bytes:,}"
        )
    if geometry["groups"] > _MOST_ITEMS:
        raise ValueError(
            f"{space} needs {geometry['groups']:,} work-groups, but a launch may have {_MOST_ITEMS:,}"
        )
    if device.limited:
        geometry["most_groups"] = device.compute_units
    elif geometry["groups"] * geometry["group_size"] > _MOST_ITEMS and not device.tensor_cores:
        geometry["most_groups"] = _MOST_ITEMS // geometry["group_size"]
    in_strips = device.limited and locate is _groups_along_rows
    return Launch(
        _entry(kernel, locate, _takes_item(kernel, len(operands.arguments)), operands.local_bytes, in_strips),
        arguments=(operands.arguments,),
        sizes=sizes._replace(report=report or ()),
        real=operands.real,
        public=True,
        checks_bounds=bool(report),
        over_range=isinstance(space, Range),
        **geometry,
    )
