"""Loads SPIR-V kernels and launches them."""

from __future__ import annotations

import ctypes
import threading
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import dpctl.memory

from ...language.complaints import Report
from ...planning.launch import Launch
from .. import cache
from ..arguments import Addresses, Format, lay_out
from ..loaded import find_or_load
from ..place import Bound, Slot
from ..shutdown import this_thread
from . import library
from .driver import refuse_if_forked

_LARGE_BUFFERS = {
    "level_zero": "-ze-opt-greater-than-4GB-buffer-required",
    "opencl": "-cl-intel-greater-than-4GB-buffer-required",
}
# A SPIR-V module opens with its capabilities, each as two words: OpCapability and, here, Float16.
_NEEDS_FLOAT16, _CAPABILITY_BYTES = array("I", (0x20011, 9)).tobytes(), 256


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
    def __init__(self, loader: tuple[Any, Any], launch: Launch) -> None:
        binary, (context, device) = fetch_spirv(launch), loader
        where, options = (context.addressof_ref(), device.addressof_ref()), build_options(device).encode()
        with this_thread.exit_deferred:
            bundle = library.build(*where, binary.code, len(binary.code), options)
            self.handle = bundle and library.find_kernel(bundle, binary.entry.encode())
            library.release_bundle(bundle)
        if not self.handle:
            if not device.has_aspect_fp16 and _NEEDS_FLOAT16 in binary.code[:_CAPABILITY_BYTES]:
                raise TypeError(f"a value is float16, which {device.name} lacks: use float32")
            raise RuntimeError(f"the driver of {device.name} could not build {launch.kernel.origin.__name__}")
        weakref.finalize(self, library.release_kernel, self.handle).atexit = False


_NO_EVENT, _ONE_EVENT = ctypes.c_size_t(0), ctypes.c_size_t(1)


class BaseLauncher(ABC):
    """Runs launches, each after the one before, and waits once, for the last.

    Nothing then has to be kept alive for the device, and the result is ready for dpnp, NumPy and other
    threads alike.
    """

    def __init__(self, queue: Any, launches: Sequence[Bound]) -> None:
        self.queue, self.lock, self.addresses = queue, threading.Lock(), Addresses()
        self.held: list[object] = []
        self.reports: list[tuple[Any, Report]] = []  # a flag and a bad value, with the rule that it breaks
        self.steps = self._prepare_all(launches)
        self.woven: BaseLauncher | None = None

    def weave_in(self, other: BaseLauncher, is_own: Iterable[bool]) -> None:
        """From now on it runs the other's launches too, between its own."""
        sources = iter(other.steps), iter(self.steps)
        self.steps = [next(sources[own]) for own in is_own]
        self.woven, self.lock, self.reports = other, other.lock, self.reports + other.reports

    def _words(self, launch: Launch) -> tuple[Format, array[int]]:
        """One for each argument."""
        form, data = lay_out(launch, packed=False)
        self.held.append(words := array("Q", data))
        for i in form.reports:
            memory = dpctl.memory.MemoryUSMHost(16, queue=self.queue)
            report = memoryview(memory).cast("B").cast("q")
            report[0], words[i] = 0, memory._pointer
            self.reports.append((report, launch.leaves[i]))
        return form, words

    def _prepare_all(self, launches: Sequence[Bound]) -> list[tuple[tuple[Any, ...], Launch]]:
        return [(self._prepare(*bound), bound[0]) for bound in launches]

    @abstractmethod
    def _prepare(self, launch: Launch, slots: Sequence[Slot]) -> tuple[Any, ...]:
        """What the driver is given to start it. Its slots get their users in `addresses`."""

    def fill(self, addresses: Sequence[int]) -> None:
        self.addresses.fill(addresses)
        if self.woven:
            self.woven.fill(addresses)

    def __call__(self, addresses: Sequence[int]) -> None:
        refuse_if_forked()
        with this_thread.exit_deferred, self.lock:
            self.fill(addresses)
            for report, _ in self.reports:
                report[0] = 0
            self.run()
            for words, report in self.reports:
                report.check(*words)

    @abstractmethod
    def run(self) -> None:
        """Even if it raises, no kernel runs afterwards, on memory that is about to be freed."""


class Launcher(BaseLauncher):
    def _prepare(self, launch: Launch, slots: Sequence[Slot]) -> tuple[Any, ...]:
        queue, (form, words) = self.queue, self._words(launch)
        self.held.append(
            kernel := find_or_load((queue.sycl_context, queue.sycl_device), launch, LoadedKernel)
        )
        # A `cpu` kernel takes only the address of its words. The driver wants a pointer's value, but an
        # integer's address.
        count, pointers = (1, [0]) if launch.cpu_only else (len(form.offsets), form.tensors)
        first = words.buffer_info()[0]
        values = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        for i, (slot, skip) in zip(form.varying, slots, strict=True):
            self.addresses.users[slot].append(
                (values if i in pointers and not launch.cpu_only else words, i, skip)
            )
        return (
            ctypes.c_void_p(kernel.handle),
            ctypes.c_void_p(queue.addressof_ref()),
            values,
            (ctypes.c_int * count)(
                *[library.POINTER if i in pointers else library.INT64 for i in range(count)]
            ),
            ctypes.c_size_t(count),
            (ctypes.c_size_t * 3)(launch.started_groups * launch.group_size, 1, 1),
            (ctypes.c_size_t * 3)(launch.group_size, 1, 1),
            ctypes.c_size_t(1),
        )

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
        previous, device = (ctypes.c_void_p * 1)(), self.queue.sycl_device
        for arguments, launch in self.steps:
            if not (event := library.submit(*arguments, previous, _ONE_EVENT if events else _NO_EVENT)):
                raise RuntimeError(f"{device.name} refused the kernel {launch.kernel.origin.__name__}")
            events.append(event)
            previous[0] = event
        if events:
            library.wait(events[-1])  # which hides any failure
        for (_, launch), event in zip(self.steps, events, strict=True):
            if library.status(event) != library.COMPLETE:
                raise RuntimeError(f"the kernel {launch.kernel.origin.__name__} failed on {device.name}")
