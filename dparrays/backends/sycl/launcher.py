"""Loads SPIR-V kernels and launches them."""

from __future__ import annotations

import ctypes
import operator
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from ...layout import Tensor
from ...planning.plan import Launch
from .. import cache
from ..arguments import Arguments
from ..loaded import find_or_load
from ..place import Bound, Slot
from ..shutdown import this_thread
from . import library

_LARGE_BUFFERS = {
    "level_zero": "-ze-opt-greater-than-4GB-buffer-required",
    "opencl": "-cl-intel-greater-than-4GB-buffer-required",
}


def build_options(device: Any) -> str:
    """Without one, Intel's GPU compiler addresses a buffer with 32 bits."""
    large = device.is_gpu and device.max_mem_alloc_size > 4 << 30
    return _LARGE_BUFFERS.get(device.backend.name, "") if large else ""


def spirv_toolchain() -> str:
    return cache.toolchain("spirv", "numba", "llvmlite", "numba-dpex")


def fetch_spirv(launch: Launch) -> cache.Binary:
    def compile_kernel(launch: Launch) -> cache.Binary:
        from . import compiler

        return compiler.compile_kernel(launch)

    return cache.fetch(launch, spirv_toolchain(), compile_kernel)


class LoadedKernel:
    def __init__(self, queue: Any, launch: Launch) -> None:
        binary, context, device = fetch_spirv(launch), queue.sycl_context, queue.sycl_device
        where, options = (context.addressof_ref(), device.addressof_ref()), build_options(device).encode()
        with this_thread.exit_deferred:
            bundle = library.build(*where, binary.code, len(binary.code), options)
            self.handle = bundle and library.find_kernel(bundle, binary.entry.encode())
            library.release_bundle(bundle)
        if not self.handle:
            raise RuntimeError(f"the driver of {device.name} could not build {launch.kernel.origin.__name__}")
        weakref.finalize(self, library.release_kernel, self.handle).atexit = False


loaded: dict[Any, Any] = {}  # by device and signature


class _Step:
    """One launch with its arguments laid out, so that a repeat only fills in the addresses."""

    def __init__(self, queue: Any, launch: Launch, slots: Sequence[Slot]) -> None:
        key = queue.sycl_context, queue.sycl_device, launch.signature
        self.kernel = find_or_load(loaded, key, lambda: LoadedKernel(queue, launch))
        self.name, self.given = launch.kernel.origin.__name__, Arguments(launch, slots, packed=False)
        # The driver takes a microsecond for each pointer, so `cpu` kernels read theirs from host memory.
        is_pointer = [True] if launch.cpu_only else [isinstance(leaf, Tensor) for leaf in launch.leaves]
        self.reads_in_place, size, first = launch.cpu_only, len(is_pointer), self.given.address
        # It wants a pointer's value, but an integer's address.
        self.values = (ctypes.c_uint64 * size)(*range(first, first + 8 * size, 8))
        self.pointers = [] if launch.cpu_only else [i for i in range(size) if is_pointer[i]]
        self.arguments = (
            ctypes.c_void_p(self.kernel.handle),
            ctypes.c_void_p(queue.addressof_ref()),
            self.values,
            (ctypes.c_int * size)(*(library.POINTER if p else library.INT64 for p in is_pointer)),
            ctypes.c_size_t(size),
            (ctypes.c_size_t * 3)(launch.started_groups * launch.group_size, 1, 1),
            (ctypes.c_size_t * 3)(launch.group_size, 1, 1),
            ctypes.c_size_t(1),
        )

    def pass_on(self) -> None:
        for i in self.pointers:
            self.values[i] = self.given.words[i]


_NO_EVENT, _ONE_EVENT = ctypes.c_size_t(0), ctypes.c_size_t(1)


class BaseLauncher(ABC):
    """Runs launches, each after the one before, and waits once, for the last.

    Nothing then has to be kept alive for the device, and the result is ready for dpnp, NumPy and other
    threads alike.
    """

    def __init__(self, steps: Sequence[Any]) -> None:
        """Each step has its `given` arguments. Unless it reads them in place, it has to `pass_on` changes."""
        self.steps, self.lock = steps, threading.Lock()
        self.passing_on = [step for step in steps if not step.reads_in_place]
        self.filled: list[int] = []
        self.users: defaultdict[int, list[tuple[Any, int, int]]] = defaultdict(list)  # of each slot
        for step in steps:
            for word, slot, skip in step.given.places:
                self.users[slot].append((step.given.words, word, skip))

    def __call__(self, addresses: Sequence[int]) -> None:
        with this_thread.exit_deferred, self.lock:
            if addresses != self.filled:
                self._fill(addresses)
            self.run()

    def _fill(self, addresses: Sequence[int]) -> None:
        """Only those that have changed, which of a whole model's are few."""
        before, self.filled = self.filled, []  # in case of an interrupt
        for slot in compress(count(), map(operator.ne, addresses, before)) if before else list(self.users):
            for words, word, skip in self.users[slot]:
                words[word] = addresses[slot] + skip
        for step in self.passing_on:
            step.pass_on()
        self.filled = list(addresses)

    @abstractmethod
    def run(self) -> None:
        """Even if it raises, no kernel runs afterwards, on memory that is about to be freed."""


class Launcher(BaseLauncher):
    def __init__(self, queue: Any, launches: Sequence[Bound]) -> None:
        super().__init__([_Step(queue, *bound) for bound in launches])
        self.queue, self.previous = queue, (ctypes.c_void_p * 1)()

    def run(self) -> None:
        events: list[int] = []
        try:
            self._submit_and_wait(events)
        except BaseException:
            self.queue.wait()
            raise
        finally:
            for event in events:
                library.release_event(event)

    def _submit_and_wait(self, events: list[int]) -> None:
        previous = self.previous
        for step in self.steps:
            if not (event := library.submit(*step.arguments, previous, _ONE_EVENT if events else _NO_EVENT)):
                raise RuntimeError(f"{self.queue.sycl_device.name} refused the kernel {step.name}")
            events.append(event)
            previous[0] = event
        if events:
            library.wait(events[-1])  # which hides any failure
        for step, event in zip(self.steps, events, strict=True):
            if library.status(event) != library.COMPLETE:
                raise RuntimeError(f"the kernel {step.name} failed on {self.queue.sycl_device.name}")
