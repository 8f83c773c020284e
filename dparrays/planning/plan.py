"""Plain data: a device's description, and the launches and memory that answer a problem."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from ..dtypes import itemsize
from ..language import Kernel, Records
from ..language.records import outline_of
from ..layout import Tensor, dense_strides
from .deferral import deferred, greater, is_symbolic, lesser
from .launch import Launch, flatten

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

R = TypeVar("R")
Address: TypeAlias = Any  # a field that is a `Tensor` on the host, and a `Pointer` in a kernel

SCRATCH, TABLES, COUNTERS = "scratch", "tables", "counters"
ALIGNMENT = 256  # bytes: a whole number of cache lines on every device
COUNTERS_IN_A_LINE = 16  # of a CPU's cache
NARROW_INDEX_LIMIT = 1 << 30  # leaves room for the overshoot of a last, partial tile
_MOST_GROUPS = 1 << 20  # kernels of one item per result loop, so that ranges stay below 2**31


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class DeviceInfo:
    """What kernels need to know of a device to accept a problem and size their tiles."""

    name: str
    kind: str  # "cpu" or "gpu"
    compute_units: int
    vector_bytes: int  # of a CPU's vector registers
    cache_bytes: int  # that one CPU core has to itself
    has_float64: bool
    max_group_size: int
    local_bytes: int  # that a work-group may have
    sub_group_size: int
    tensor_cores: bool = False  # and asynchronous copies to local memory
    cooperative_groups: bool = False  # whether one work-group for each compute unit may wait for the others
    hopper: bool = False  # wgmma and TMA: compute capability 9.0 exactly
    limited: bool = False  # a CPU with more cores than `compute_units`, which must be left alone
    has_quick_pairs: bool = True  # whether a CPU multiplies int16 faster than float32


class Tasks(NamedTuple):
    """The work of a CPU launch, as its kernel claims it (`kernels/blocks/work.py`)."""

    count: int  # type: ignore[assignment]
    parts: int  # runs of consecutive tasks, each claimed at once. There are no more of them than tasks.
    workers: int
    claimed: Address  # a cache line of counters for each worker, if there are more parts than workers


@dataclass
class Packing:
    """Launches that rearrange one weight. If it is frozen, they run once and the result is kept."""

    source: str
    packed: Tensor
    launches: list[Launch] = field(default_factory=list)
    key: str = ""


class Plan:
    """What a kernel fills in to answer a problem."""

    def __init__(self, device: DeviceInfo, real: str, frozen: frozenset[str] = frozenset()) -> None:
        self.device, self.real, self.frozen = device, real, frozen
        self.for_gpu = device.kind == "gpu"  # also for `gpu` kernels on a CPU, so that their helpers run too
        self.launches: list[Launch] = []
        self.packings: list[Packing] = []
        self.scratch_bytes = self._scratch_used = self.counter_count = 0
        self.tables = bytearray()
        self.open_tables: list[tuple[int, Any]] = []  # the symbolic ones, and where they go among the others
        self._open_bytes = 0

    @property
    def real_bytes(self) -> int:
        return 8 if self.real == "float64" else 4

    @property
    def lanes(self) -> int:
        """How many reals fill one of a CPU's vector registers."""
        return self.device.vector_bytes // self.real_bytes

    @property
    def group_size(self) -> int:
        """Of `gpu` kernels: 256, or on a device that allows fewer, 64."""
        return 256 if self.device.max_group_size >= 256 else 64

    def scratch(
        self, shape: Sequence[int], dtype: str | None = None, order: Sequence[int] | None = None
    ) -> Tensor:
        """Dense memory that lasts for one call. It starts with any contents."""
        start, size = self._scratch_used, itemsize(dtype := dtype or self.real)
        self._scratch_used += round_up(max(math.prod(shape), 1) * size, ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_used)
        return Tensor(SCRATCH, dtype, tuple(shape), dense_strides(shape, order), start // size)

    @contextmanager
    def passing_scratch(self) -> Iterator[None]:
        """Later launches may reuse the scratch that is taken inside the block."""
        used = self._scratch_used
        yield
        self._scratch_used = used

    def table(self, values: ArrayLike, dtype: str = "int64") -> Tensor:
        """Constants worked out on the host, which stay on the device as long as the plan."""
        try:
            array = np.ascontiguousarray(values, dtype)
            data = _table_bytes(dtype, array)
        except TypeError:  # some are symbolic
            array = np.array(values, object)
            data = deferred(_table_bytes, dtype, *array.flat)
        return self._add_table(data, dtype, array.shape)

    def table_of(self, make: Callable[..., NDArray[Any]], *operands: Any, dtype: str = "int64") -> Tensor:
        """The row `make(*operands)`, whose length may change with them."""
        row = deferred(make, *operands)
        return self._add_table(deferred(_table_bytes, dtype, row), dtype, (deferred(len, row),))

    def _add_table(self, data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
        start, size = len(self.tables) + self._open_bytes, itemsize(dtype)
        if is_symbolic(data):
            self.open_tables.append((len(self.tables), data))
            self._open_bytes += round_up(greater(math.prod(shape) * size, 1), ALIGNMENT)
        else:
            self.tables += data
        return Tensor(TABLES, dtype, shape, (1,) if len(shape) == 1 else dense_strides(shape), start // size)

    def records(self, entries: Sequence[R] | NDArray[Any], blank: R | None = None) -> Records[R]:
        """A table of named tuples of integers. `blank` shows their form if they are an array, or none."""
        numbers = entries if isinstance(entries, np.ndarray) else flatten(tuple(entries))
        return Records(self.table(numbers), outline_of(entries[0] if blank is None else blank))

    def scratch_records(self, count: int, blank: R) -> Records[R]:
        """Room for records that a kernel writes itself."""
        return Records(self.scratch((count, len(flatten(blank))), "int64"), outline_of(blank))

    def counters(self, count: int) -> Tensor:
        """Integers that are zero at the start of each call."""
        self.counter_count += count
        return Tensor(COUNTERS, "int32", (count,), (1,), self.counter_count - count)

    def full_lengths(self, batch: int, steps: int) -> Tensor:
        return self.table([steps]).view((batch,), (0,))

    def filled(self, shape: Sequence[int], value: float = 0.0) -> Tensor:
        """One real, broadcast."""
        return self.table([value], self.real).view(shape, [0] * len(shape))

    @contextmanager
    def packing(self, weight: Tensor, size: int, dtype: str | None = None) -> Iterator[Tensor]:
        """Memory for a rearranged weight, to be filled by the launches inside the block."""
        if weight.buffer not in self.frozen:
            yield self.scratch((size,), dtype)
            return
        packed = Tensor(f"packed {len(self.packings)}", dtype or self.real, (size,), (1,))
        packing, others = Packing(weight.buffer, packed), self.launches
        self.launches = packing.launches
        yield packed
        self.launches = others
        packing.key = self._recipe(packing)
        self.packings.append(packing)

    def for_any_size(self, planner: Callable[..., R], *arguments: Any) -> R:
        """`planner(self, *arguments)`, for a part that plans of other sizes have too, such as a packing.

        It is planned only once if it comes before all scratch and tables that depend on the size. Plans then
        share its launches and its result, which nobody may change.
        """
        table_bytes = len(self.tables) + self._open_bytes
        taken = table_bytes, self._scratch_used, self.counter_count, len(self.packings)
        setting = self.device, self.real, self.frozen, self.for_gpu
        try:
            result, part = _planned(planner, arguments, *setting, taken)
        except TypeError:  # a symbolic size is no key
            return planner(self, *arguments)
        self.tables += part.tables
        self.launches += part.launches
        self.packings += part.packings
        self._scratch_used, self.counter_count = part._scratch_used, part.counter_count
        self.scratch_bytes = max(self.scratch_bytes, part.scratch_bytes)
        return cast("R", result)

    def _recipe(self, packing: Packing) -> str:
        digest = hashlib.sha256(str(packing.packed.size).encode())
        for launch in packing.launches:
            digest.update(
                f"{launch.signature} {[n for n in launch.leaves if not isinstance(n, Tensor)]}".encode()
            )
            for tensor in launch.tensors:
                start, stop = (tensor.itemsize * (tensor.offset + n) for n in (0, tensor.size))
                if tensor.buffer not in (SCRATCH, COUNTERS):  # their places depend on the rest of the call
                    digest.update(self.tables[start:stop] if tensor.buffer == TABLES else b"%d" % start)
        return digest.hexdigest()

    def workers(self, tasks: int) -> int:
        """How many CPU work items share this many tasks: one for each core, at most."""
        return min(tasks, self.device.compute_units)

    def tasks(self, count: int, most_workers: int | None = None, parts: int | None = None) -> Tasks:
        """For one launch. They are claimed one by one, or in so many `parts`."""
        workers = lesser(lesser(count, most_workers or count), self.device.compute_units)
        parts = lesser(lesser(count, parts or count), 1 + (workers - 1) * count)  # one for a lone worker
        is_claimed = lesser(greater(parts - workers, 0), 1)
        return Tasks(count, parts, workers, self.counters(workers * COUNTERS_IN_A_LINE * is_claimed))

    def launch_workers(self, kernel: Kernel, tasks: Tasks | int, *tensors: Any, sizes: Any) -> None:
        """Run one large work item for each worker. The kernel finds `tasks` among its own arguments."""
        count, workers = (
            (tasks.count, tasks.workers) if isinstance(tasks, Tasks) else (tasks, self.workers(tasks))
        )
        self._add(Launch(kernel, workers, 1, tensors, sizes, self.real, cpu_only=True, tasks=count))

    def launch_items(self, kernel: Kernel, items: int, *tensors: Any, sizes: Any) -> None:
        """Run up to `items` small work items, which stride over whatever is left."""
        group_size = min(128, self.device.max_group_size)
        groups = min(ceil_div(items, group_size), _MOST_GROUPS)
        self._add(Launch(kernel, groups, group_size, tensors, sizes, self.real))

    def launch_groups(
        self,
        kernel: Kernel,
        groups: int,
        *tensors: Any,
        sizes: Any,
        size: int = 0,
        resident: int = 1,
        cooperative: bool = False,
    ) -> None:
        """Run work-groups of `size` items, or of `group_size`. Indices have 32 bits where that is enough."""
        size = size or self.group_size
        launch = Launch(kernel, groups, size, tensors, sizes, self.real, 32, resident, cooperative)
        is_narrow = groups * size < NARROW_INDEX_LIMIT and all(map(_is_narrow, launch.tensors))
        launch.index_bits = 32 if is_narrow else 64
        self._add(launch)

    def _add(self, launch: Launch) -> None:
        if self.device.limited and not launch.cpu_only:
            launch = replace(launch, most_groups=self.device.compute_units)
        if launch.groups:
            self.launches.append(launch)


def _table_bytes(dtype: str, *values: Any) -> bytes:
    data = np.array(values, dtype).tobytes()
    return data.ljust(round_up(max(len(data), 1), ALIGNMENT), b"\0")


def _is_narrow(x: Tensor) -> bool:
    """Whether 32 bits hold every index into it."""
    span = sum([(n - 1) * abs(stride) for n, stride in zip(x.shape, x.strides, strict=True)])
    return span < NARROW_INDEX_LIMIT - 1 and x.size < NARROW_INDEX_LIMIT


@functools.lru_cache(512)
def _planned(
    planner: Callable[..., Any],
    arguments: tuple[Any, ...],
    device: DeviceInfo,
    real: str,
    frozen: frozenset[str],
    for_gpu: bool,
    taken: tuple[int, int, int, int],
) -> tuple[Any, Plan]:
    """The planner's result, and what it adds to a plan that has `taken` so much."""
    part = Plan(device, real, frozen)
    table_bytes, part._scratch_used, part.counter_count, packings = taken
    part.for_gpu, part.tables = for_gpu, bytearray(table_bytes)
    part.packings = [cast("Packing", None)] * packings
    result = planner(part, *arguments)
    part.tables, part.packings = part.tables[table_bytes:], part.packings[packings:]
    return result, part
