"""Launches SPIR-V kernels through dpctl's C library, which, unlike its Python API, takes any address."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dpctl
import dpctl.program

from ...plan import Launch, flatten
from .. import cache
from ..place import Slot

_INT64, _POINTER = 6, 10  # from DPCTLKernelArgType

_library = ctypes.CDLL(str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so")))
_submit = _library.DPCTLQueue_SubmitNDRange
_submit.restype = ctypes.c_void_p
_wait, _release = _library.DPCTLEvent_Wait, _library.DPCTLEvent_Delete
_wait.argtypes = _release.argtypes = [ctypes.c_void_p]

_kernels: dict[tuple[Any, Any, str], Any] = {}


def _compile(launch: Launch) -> cache.Binary:
    from .compiler import compile_kernel

    return compile_kernel(launch)


def _load_kernel(queue: Any, launch: Launch) -> Any:
    key = queue.sycl_context, queue.sycl_device, launch.signature
    with cache.compile_lock:
        if key not in _kernels:
            toolchain = cache.toolchain("spirv", "numba", "llvmlite", "numba-dpex", "dpcpp-llvm-spirv")
            binary = cache.fetch(launch, toolchain, _compile)
            program = dpctl.program.create_program_from_spirv(queue, binary.code)
            _kernels[key] = program.get_sycl_kernel(binary.entry)
        return _kernels[key]


class Launcher:
    """One launch with its arguments laid out, so that a repeat only fills in the addresses.

    It returns when the kernel has ended. Nothing then has to be kept alive for the device, and
    the result is ready for dpnp, NumPy and other threads alike.
    """

    def __init__(self, queue: Any, launch: Launch, slots: Sequence[Slot]) -> None:
        self.queue, self.kernel, self.slots = queue, _load_kernel(queue, launch), slots
        self.name = launch.kernel.body.__name__
        sizes = flatten(launch.sizes)
        self.sizes = (ctypes.c_int64 * len(sizes))(*sizes)
        count, first = len(slots) + len(sizes), ctypes.addressof(self.sizes)
        self.values = (ctypes.c_uint64 * count)(*[0] * len(slots), *range(first, first + 8 * len(sizes), 8))
        self.arguments = (
            ctypes.c_void_p(self.kernel.addressof_ref()),
            ctypes.c_void_p(queue.addressof_ref()),
            self.values,
            (ctypes.c_int * count)(*[_POINTER] * len(slots), *[_INT64] * len(sizes)),
            ctypes.c_size_t(count),
            (ctypes.c_size_t * 3)(launch.groups * launch.group_size, 1, 1),
            (ctypes.c_size_t * 3)(launch.group_size, 1, 1),
            ctypes.c_size_t(1),
            None,  # no events to wait for
            ctypes.c_size_t(0),
        )
        self.lock = threading.Lock()

    def __call__(self, addresses: Sequence[int]) -> None:
        try:
            with self.lock:
                self.values[: len(self.slots)] = [addresses[i] + skip for i, skip in self.slots]
                event = _submit(*self.arguments)
            if not event:
                raise RuntimeError(f"{self.queue.sycl_device.name} refused the kernel {self.name}")
            _wait(event)
        except KeyboardInterrupt:
            self.queue.wait()  # the kernel may be running, on memory that is about to be freed
            raise
        _release(event)
