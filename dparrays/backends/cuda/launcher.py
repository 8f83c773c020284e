"""Loads PTX and launches it through the CUDA driver."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from ...plan import DeviceInfo, Launch
from .. import cache
from ..arguments import Arguments
from ..place import Bound, Slot
from .tensor_maps import TensorMaps, count_maps

_BLOCK, _SIZE = 1, 2  # CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE

_kernels: dict[tuple[int, str], tuple[Any, int]] = {}


def check(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise RuntimeError(f"the CUDA driver reports {answer[0].name}")
    return answer[-1]


def count_devices() -> int:
    try:
        check(driver.cuInit(0))
        return int(check(driver.cuDeviceGetCount()))
    except (RuntimeError, OSError):  # no driver, or no card
        return 0


class Card:
    """One GPU, in the context that CuPy and PyTorch also use."""

    def __init__(self, index: int) -> None:
        check(driver.cuInit(0))
        self.index, self.handle = index, check(driver.cuDeviceGet(index))
        self.context = check(driver.cuDevicePrimaryCtxRetain(self.handle))
        self.capacity = int(check(driver.cuDeviceTotalMem(self.handle)))
        name = check(driver.cuDeviceGetName(128, self.handle)).split(b"\0")[0].decode()
        if self._ask("COMPUTE_CAPABILITY_MAJOR") < 8:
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
            hopper=(self._ask("COMPUTE_CAPABILITY_MAJOR"), self._ask("COMPUTE_CAPABILITY_MINOR")) == (9, 0),
            cooperative_groups=bool(self._ask("COOPERATIVE_LAUNCH")),
        )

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

    def load(self, launch: Launch) -> tuple[Any, int]:
        """The function, and the local memory to launch it with."""
        key = self.index, launch.signature
        with cache.compile_lock, self.current():
            if key not in _kernels:
                binary = fetch_ptx(launch)
                module = check(driver.cuModuleLoadData(binary.code + b"\0"))
                function = check(driver.cuModuleGetFunction(module, binary.entry.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(driver.cuFuncSetAttribute(function, limit, binary.local_bytes))
                _kernels[key] = function, binary.local_bytes
            return _kernels[key]


find_card = functools.cache(Card)


def fetch_ptx(launch: Launch) -> cache.Binary:
    def compile_kernel(launch: Launch) -> cache.Binary:
        from . import compiler

        return compiler.compile_kernel(launch)

    return cache.fetch(launch, cache.toolchain("ptx", "numba", "llvmlite", "numba-cuda"), compile_kernel)


class Launcher:
    """Launches with their arguments laid out. It queues them on the caller's current stream."""

    def __init__(self, card: Card, stream: Callable[[], int], launches: Sequence[Bound]) -> None:
        self.card, self.context, self.stream, self.lock = card, int(card.context), stream, threading.Lock()
        self.steps = [self._lay_out(*bound) for bound in launches]

    def _lay_out(self, launch: Launch, slots: Sequence[Slot]) -> tuple[Any, ...]:
        function, local_bytes = self.card.load(launch)
        given = Arguments(launch, slots, packed=True)
        first, size = given.address, ctypes.c_size_t(given.size)
        maps = TensorMaps(launch, given, check) if count_maps(launch) else None
        if launch.cooperative:
            start, table = driver.cuLaunchCooperativeKernel, _addresses(*(first + at for at in given.offsets))
            rest: tuple[int, ...] = (ctypes.addressof(table),)
        elif maps:
            start, table = (
                driver.cuLaunchKernel,
                _addresses(*(first + at for at in given.offsets), maps.address),
            )
            rest = ctypes.addressof(table), 0
        else:  # as one block, which the driver copies faster than many arguments
            start, table = driver.cuLaunchKernel, _addresses(_BLOCK, first, _SIZE, ctypes.addressof(size), 0)
            rest = 0, ctypes.addressof(table)
        start = functools.partial(start, function, launch.groups, 1, 1, launch.group_size, 1, 1, local_bytes)
        return (maps or given).fill, start, rest, (table, size)

    def __call__(self, addresses: Sequence[int]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self.context:
            with self.card.current():
                return self(addresses)
        stream = self.stream()
        with self.lock:
            for fill, start, rest, _ in self.steps:
                fill(addresses)
                if (answer := start(stream, *rest))[0]:
                    check(answer)
        return None


def _addresses(*numbers: int) -> Any:
    return (ctypes.c_uint64 * len(numbers))(*numbers)
