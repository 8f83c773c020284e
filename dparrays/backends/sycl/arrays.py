"""dpnp arrays and dpctl queues. dpnp is slow to import, so calls on NumPy arrays do without it."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import dpctl
import dpctl.memory
import numpy as np

from ...dtypes import itemsize, numpy_type, type_name
from ...layout import Shape
from ...planning.launch import Launch
from ...planning.plan import ALIGNMENT, DeviceInfo
from .. import pool
from ..cache import Binary
from ..diagnosis import advice
from ..interrupts import import_whole
from ..loaded import find_or_load
from ..place import Bound, Memory, Place, Runner, Spec, host_view
from ..shutdown import this_thread
from .driver import is_inherited, note_use, refuse_if_forked, takes_cpu_kernels
from .launcher import BaseLauncher, Launcher, LoadedKernel, fetch_spirv
from .leases import MEMORY_TYPES, leased_memory
from .recycling import Recycler

if TYPE_CHECKING:
    from numpy.typing import NDArray

# dpnp can deadlock when two threads first use a function, and dpctl can make two default queues.
_first_use = threading.Lock()
_recycler = Recycler()
_SC_LEVEL2_CACHE_SIZE = 191  # glibc's, for which Python has no name


def _cache_bytes(device: Any) -> int:
    """On some Xeons the driver reports a quarter of the second-level cache, so the C library is asked too."""
    known = os.sysconf(_SC_LEVEL2_CACHE_SIZE) if device.is_cpu else 0
    return int(min(max(known, device.global_mem_cache_size, 256 << 10), 2 << 20))


def _has_quick_pairs() -> bool:
    """AVX-512 without VNNI takes two instructions for them, on the ports that would do two FMAs."""
    with open("/proc/cpuinfo") as lines:
        features = next((line.split() for line in lines if line.startswith("flags")), [])
    return "avx512f" not in features or "avx512_vnni" in features


def describe_device(device: Any) -> DeviceInfo:
    acts_as_gpu = device.is_cpu and not takes_cpu_kernels(device)  # and so it gets a GPU's limits
    return DeviceInfo(
        name=device.name.strip(),
        kind="cpu" if takes_cpu_kernels(device) else "gpu",
        compute_units=device.max_compute_units,
        vector_bytes=4 * min(max(device.native_vector_width_float, 4), 16),
        cache_bytes=_cache_bytes(device),
        has_float64=device.has_aspect_fp64,
        max_group_size=min(device.max_work_group_size, 1024) if acts_as_gpu else device.max_work_group_size,
        local_bytes=min(device.local_mem_size, 64 << 10) if acts_as_gpu else device.local_mem_size,
        sub_group_size=16,
        has_quick_pairs=_has_quick_pairs(),
    )


def _owner(memory: Memory) -> Any:
    """dpctl's own object for it."""
    return memory[0].block.owner if isinstance(memory[0], pool.Lease) else memory[0]


def _cpu_launcher() -> Any:
    """It opens OpenCL's library, which other devices may lack."""
    return import_whole(f"{__package__}.cpu_launcher")


class SyclPlace(Place):
    """Arrays of one USM type on one queue: dpnp's own, or with `bare` its `usm_ndarray`s."""

    weaves = True

    def __init__(self, queue: Any, usm_type: str, bare: bool) -> None:
        note_use()
        device = queue.sycl_device
        self.queue = self.device = queue
        self.usm_type, self.bare, self.is_opencl = usm_type, bare, device.backend.name == "opencl"
        self.info = describe_device(device)
        self.label = f"{self.info.name} ({device.backend.name}:{device.device_type.name})"
        self.capacity, self.largest_array = device.global_mem_size, device.max_mem_alloc_size
        self.cores = device.max_compute_units if device.is_cpu else 0
        self.reads_host_memory = self.info.kind == "cpu" and device.has_aspect_usm_system_allocations
        # dpnp's reductions divide by the first size, and PoCL's is zero.
        self.runs_library = self.reads_host_memory or 0 not in device.sub_group_sizes

    def _new_memory(self, size: int, usm_type: str | None = None) -> Memory:
        try:
            memory = MEMORY_TYPES[usm_type or self.usm_type](size, alignment=ALIGNMENT, queue=self.queue)
        except (dpctl.memory.USMAllocationError, OverflowError):
            _recycler.clear()  # the pool then tries once more
            raise MemoryError(f"{self.label} has no room for {size:,} bytes") from None
        if self.info.kind == "cpu":
            pool.prefer_huge_pages(memory._pointer, size)
        return memory, memory._pointer

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Memory:
        if self.bare:  # the caller gets this very object, and may have a weak reference to an old one
            return self._new_array(shape, strides, dtype)
        kind = self, shape, strides, dtype
        if not (memory := _recycler.take(kind)):
            memory = self._new_array(shape, strides, dtype)
            _recycler.note(kind, *memory)
        return self._wrap(memory[0]), memory[1]

    @functools.cached_property
    def _wrap(self) -> Any:
        return import_whole("dpnp").ndarray._create_from_usm_ndarray

    def _check_type(self, dtype: str) -> None:
        if dtype == "float16" and not self.queue.sycl_device.has_aspect_fp16:
            raise TypeError(f"an array is float16, which {self.label} lacks: keep those on the host")

    def _new_array(self, shape: Shape, strides: Shape, dtype: str) -> Memory:
        self._check_type(dtype)
        size, tensor = math.prod(shape) * itemsize(dtype), import_whole("dpnp").tensor
        memory, address = leased_memory(self.queue, self.usm_type, size, self._new_memory, self.largest_array)
        return tensor.usm_ndarray(shape, numpy_type(dtype), strides if size else None, memory), address

    def asarray(self, array: Any, usm_type: str | None = None) -> Any:
        dpnp = import_whole("dpnp")
        if type_name(array.dtype) == "bfloat16":
            raise TypeError(
                "dpnp has no bfloat16: pass the NumPy array or PyTorch tensor itself to an operation"
            )
        self._check_type(type_name(array.dtype))
        refuse_if_forked()
        with _first_use:
            return dpnp.asarray(array, usm_type=usm_type, sycl_queue=self.queue)

    def asnumpy(self, array: Any) -> NDArray[Any]:
        dpnp = import_whole("dpnp")
        if self.reads_host_memory and array.size:  # quicker than dpnp, and open to a forked child
            if not is_inherited():
                self.synchronize()
            return np.array(host_view(*_describe_bare(dpnp.get_usm_ndarray(array))), order="K")
        refuse_if_forked()
        with _first_use:
            return np.asarray(dpnp.asnumpy(array, order="K"))

    def allocate(self, size: int) -> Memory:
        if self.reads_host_memory:
            return pool.host_memory(size)
        allocate = functools.partial(self._new_memory, usm_type="device")
        lease = pool.lease((self.queue, "device"), size, allocate, self.largest_array)
        return lease, lease.block.address

    def upload(self, host: NDArray[Any]) -> Memory:
        if self.reads_host_memory:
            return host, host.ctypes.data
        memory, address = self._new_memory(max(host.nbytes, 1), "device")
        if host.size:
            memory.copy_from_host(host.reshape(-1).view(np.uint8).copy())
        return memory, address

    def download(self, memory: Memory, host: NDArray[Any]) -> None:
        target = host.reshape(-1).view(np.uint8)
        if self.reads_host_memory:
            ctypes.memmove(target.ctypes.data, memory[1], host.nbytes)
        elif host.size:
            self.queue.memcpy(target, _owner(memory), host.nbytes)

    def clear(self, memory: Memory, size: int) -> None:
        if self.reads_host_memory:
            ctypes.memset(memory[1], 0, size)
        else:
            _owner(memory).memset(0)

    def bind(self, launches: Sequence[Bound], held: object = None, others: Sequence[Place] = ()) -> Runner:
        return self._launcher(launches, shares=False)

    def bind_between(self, fixed: Runner, launches: Sequence[Bound], is_new: Iterable[bool]) -> Runner:
        launcher = self._launcher(launches, shares=True)
        launcher.weave_in(cast("BaseLauncher", fixed), is_new)
        return launcher

    def _launcher(self, launches: Sequence[Bound], shares: bool) -> BaseLauncher:
        refuse_if_forked()
        if self._takes_opencl():
            kind = _cpu_launcher().SharingLauncher if shares else _cpu_launcher().CpuLauncher
            return cast("Launcher", kind(self.queue, self._opencl_device, launches))
        return Launcher(self.queue, launches)

    def compile(self, launch: Launch) -> Binary:
        return fetch_spirv(launch)

    def load(self, launch: Launch) -> None:
        refuse_if_forked()
        if self._takes_opencl():
            _cpu_launcher().start_loading(self._opencl_device, launch)
        else:
            find_or_load(self.loader, launch, LoadedKernel)

    @property
    def loader(self) -> Any:  # type: ignore[override]
        return (
            self._opencl_device if self._takes_opencl() else (self.queue.sycl_context, self.queue.sycl_device)
        )

    @functools.cached_property
    def _opencl_device(self) -> Any:
        return _cpu_launcher().opencl.device_of(self.queue.sycl_context, self.queue.sycl_device)

    def _takes_opencl(self) -> bool:
        return self.reads_host_memory and self.is_opencl

    def synchronize(self) -> None:
        with this_thread.exit_deferred:
            self.queue.wait()

    def event(self) -> Any:
        return dpctl.SyclEvent()  # complete, as every launch is

    def await_operands(self, on_device: bool) -> None:
        refuse_if_forked()
        if on_device:
            with this_thread.exit_deferred:
                self.queue.wait()


_place = functools.lru_cache(maxsize=256)(SyclPlace)


def _describer(bare: bool) -> Callable[[Any], tuple[int, Spec]]:
    """For `usm_ndarray`s if they are `bare`, or else for dpnp's arrays, which each have one inside."""
    known: dict[int, tuple[Shape, bool, tuple[int, Spec], Any]] = {}  # by `id`, while the array lives

    def describe(given: Any) -> tuple[int, Spec]:
        array = given if bare else given._array_obj
        shape, writable, description, _ = known.get(id(array), _UNKNOWN)
        if shape == array.shape and writable is array.flags.writable:  # these two can be assigned to
            return description
        shape, writable, address = array.shape, array.flags.writable, array._pointer
        place = _place(array.sycl_queue, array.usm_type, bare)
        description = (
            address,
            Spec(type_name(array.dtype), shape, array.strides, place, not address & 15, writable),
        )
        known[id(array)] = (
            shape,
            writable,
            description,
            weakref.ref(array, functools.partial(known.pop, id(array))),
        )
        return description

    def for_reading(given: Any) -> tuple[int, Spec]:
        """Its `writable` may be out of date: to ask takes as long as all the rest."""
        array = given if bare else given._array_obj
        shape, _, description, _ = known.get(id(array), _UNKNOWN)
        return description if shape == array.shape else describe(given)

    vars(describe)["for_reading"] = for_reading
    return describe


_UNKNOWN: Any = (None,) * 4
_describe_dpnp, _describe_bare = _describer(bare=False), _describer(bare=True)


def find_describer(kind: type) -> Callable[[Any], tuple[int, Spec]] | None:
    dpnp = import_whole("dpnp")
    if issubclass(kind, dpnp.tensor.usm_ndarray):
        return _describe_bare
    return _describe_dpnp if issubclass(kind, dpnp.ndarray) else None


def find_place(device: object) -> SyclPlace:
    refuse_if_forked()
    queue = getattr(device, "sycl_queue", device)  # as an array's `.device` has
    if not isinstance(queue, dpctl.SyclQueue):
        if not isinstance(device, (str, dpctl.SyclDevice, type(None))):
            raise TypeError(
                "device must be a filter string such as 'cpu', a dpctl device or a queue, "
                f"not {type(device).__name__}"
            )
        # The queue that dpnp itself gives arrays on that device.
        with _first_use:
            queue = dpctl.get_device_cached_queue(_find_device(device))
    return _place(queue, "device", False)


def _find_device(device: Any) -> Any:
    if isinstance(device, dpctl.SyclDevice):
        return device
    try:
        return dpctl.SyclDevice(device)
    except dpctl.SyclDeviceCreationError:
        found = list_devices()
        names = ", ".join(known.filter_string for known in found) or "the devices, as there are none"
        raise ValueError(" ".join([f"device {device!r} matches none of {names}.", *advice(found)])) from None


def list_devices() -> list[Any]:
    return list(dpctl.get_devices())
