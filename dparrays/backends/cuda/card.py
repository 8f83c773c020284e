"""One GPU, and what the library itself keeps on it: loaded kernels, and tables."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from cuda.bindings import driver

from ...language.complaints import Report
from ...planning.launch import Launch
from ...planning.plan import DeviceInfo
from ..loaded import find_or_load
from ..place import Memory
from ..shutdown import this_thread
from .binaries import fetch_cubin, starts_early
from .library import asserted, check
from .tensor_maps import count_maps

if TYPE_CHECKING:
    from numpy.typing import NDArray


def count_devices() -> int:
    try:
        check(driver.cuInit(0))
        return int(check(driver.cuDeviceGetCount()))
    except (RuntimeError, OSError):  # no driver, or no card
        return 0


def is_capturing(stream: int) -> bool:
    """Whether launches on it go into a CUDA graph. The default stream's never do."""
    return bool(stream and driver.cuStreamIsCapturing(stream)[1])


class Owned:
    """Something of the driver's, which is freed some time after this object."""


class LoadedKernel(NamedTuple):
    function: ctypes.c_void_p
    local_bytes: int  # to launch it with
    has_maps: bool
    module: Owned


class Card:
    """One GPU, in the context that CuPy and PyTorch also use."""

    def __init__(self, index: int) -> None:
        check(driver.cuInit(0))
        self.index, self.handle = index, check(driver.cuDeviceGet(index))
        self.context = check(driver.cuDevicePrimaryCtxRetain(self.handle))
        self.capacity = int(check(driver.cuDeviceTotalMem(self.handle)))
        name = check(driver.cuDeviceGetName(128, self.handle)).split(b"\0")[0].decode()
        capability = self._ask("COMPUTE_CAPABILITY_MAJOR"), self._ask("COMPUTE_CAPABILITY_MINOR")
        if capability < (8, 0):
            raise RuntimeError(f"dparrays needs compute capability 8.0 or later, which {name} lacks")
        self.info = DeviceInfo(
            name=name,
            kind="gpu",
            compute_units=self._ask("MULTIPROCESSOR_COUNT"),
            vector_bytes=16,
            cache_bytes=0,
            has_float64=True,
            max_group_size=self._ask("MAX_THREADS_PER_BLOCK"),
            local_bytes=self._ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            sub_group_size=self._ask("WARP_SIZE"),
            tensor_cores=True,
            hopper=capability == (9, 0),
            cooperative_groups=bool(self._ask("COOPERATIVE_LAUNCH")),
        )
        self.architecture = "sm_{}{}".format(*capability) + "a" * self.info.hopper
        self.starts_early = starts_early(self.architecture)
        self._unused: deque[Callable[[], Any]] = deque()

    def _ask(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(attribute, self.handle)))

    @contextmanager
    def current(self) -> Iterator[None]:
        check(driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            check(driver.cuCtxPopCurrent())

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """While a CUDA graph is being captured, the driver refuses to allocate unless it is asked so."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with this_thread.exit_deferred, self.current():
            mode = check(driver.cuThreadExchangeStreamCaptureMode(mode))
            try:
                yield
            finally:
                driver.cuThreadExchangeStreamCaptureMode(mode)

    def own(self, handle: Any, free: Callable[[Any], Any]) -> Owned:
        owned = Owned()
        weakref.finalize(owned, self._unused.append, functools.partial(free, handle)).atexit = False
        return owned

    def free_unused(self, at_least: int = 1) -> None:
        """This waits for every stream, so it may neither happen in the collector nor during a capture."""
        if len(self._unused) >= at_least:
            with self.outside_capture(), suppress(IndexError):
                check(driver.cuCtxSynchronize())
                while True:
                    self._unused.pop()()

    def allocate(self, size: int) -> Memory:
        """Not from PyTorch's allocator, which ties memory to a stream, and counts what its graphs own."""
        with self.outside_capture():
            answer = driver.cuMemAlloc(max(size, 1))
        if answer[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"{self.info.name} has no room for {size:,} bytes")
        return self.own(check(answer), driver.cuMemFree), int(answer[1])

    def upload(self, host: NDArray[Any], address: int) -> None:
        """At once, on a stream of its own."""
        with self.outside_capture():
            stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            check(driver.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream))
            check(driver.cuStreamSynchronize(stream))
            check(driver.cuStreamDestroy(stream))

    def load(self, launch: Launch) -> LoadedKernel:
        return find_or_load(self, launch, Card._load)

    def _load(self, launch: Launch) -> LoadedKernel:
        binary = fetch_cubin(launch, self.architecture)
        with self.outside_capture():
            module = check(driver.cuModuleLoadData(binary.code))
            function = check(driver.cuModuleGetFunction(module, binary.entry.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(function, limit, binary.local_bytes))
        asserted.update(leaf.rule for leaf in launch.leaves if isinstance(leaf, Report))
        owner = self.own(module, driver.cuModuleUnload)
        return LoadedKernel(ctypes.c_void_p(int(function)), binary.local_bytes, count_maps(launch) > 0, owner)


find_card = functools.cache(Card)
