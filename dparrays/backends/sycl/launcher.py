"""Launches SPIR-V kernels through dpctl's C library, which, unlike its Python API, takes any address."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dpctl
import dpctl.program

from ...layout import Tensor
from ...plan import Launch
from .. import cache
from ..arguments import Arguments
from ..place import Slot

_INT64, _POINTER = 6, 10  # from DPCTLKernelArgType

_library = ctypes.CDLL(str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so")))
_submit = _library.DPCTLQueue_SubmitNDRange
_submit.restype = ctypes.c_void_p
_wait, _release = _library.DPCTLEvent_Wait, _library.DPCTLEvent_Delete
_wait.argtypes = _release.argtypes = [ctypes.c_void_p]

_kernels: dict[tuple[Any, ...], Any] = {}


def load_kernel(queue: Any, launch: Launch) -> Any:
    def compile_kernel(launch: Launch) -> cache.Binary:
        from . import compiler

        return compiler.compile_kernel(launch)

    key = queue.sycl_context, queue.sycl_device, launch.signature
    if key not in _kernels:
        binary = cache.fetch(
            launch, cache.toolchain("spirv", "numba", "llvmlite", "numba-dpex"), compile_kernel
        )
        program = dpctl.program.create_program_from_spirv(queue, binary.code)
        _kernels[key] = program.get_sycl_kernel(binary.entry)
    return _kernels[key]


class Launcher:
    """One launch with its arguments laid out, so that a repeat only fills in the addresses.

    It returns when the kernel has ended. Nothing then has to be kept alive for the device, and
    the result is ready for dpnp, NumPy and other threads alike.
    """

    def __init__(self, queue: Any, launch: Launch, slots: Sequence[Slot]) -> None:
        self.queue, self.kernel = queue, load_kernel(queue, launch)
        self.name, self.lock = launch.kernel.origin.__name__, threading.Lock()
        self.given = given = Arguments(launch, slots, packed=False)
        # The driver takes a microsecond for each pointer, so `cpu` kernels read theirs from host memory.
        kinds = (
            [_POINTER]
            if launch.cpu_only
            else [_POINTER if isinstance(leaf, Tensor) else _INT64 for leaf in launch.leaves]
        )
        # It wants a pointer's value, but an integer's address.
        self.values = values = (ctypes.c_uint64 * len(kinds))(
            *range(given.address, given.address + 8 * len(kinds), 8)
        )
        self.pointers = [] if launch.cpu_only else [i for i, kind in enumerate(kinds) if kind == _POINTER]
        self.filled: list[int] = []
        self.arguments = (
            ctypes.c_void_p(self.kernel.addressof_ref()),
            ctypes.c_void_p(queue.addressof_ref()),
            values,
            (ctypes.c_int * len(kinds))(*kinds),
            ctypes.c_size_t(len(kinds)),
            (ctypes.c_size_t * 3)(launch.groups * launch.group_size, 1, 1),
            (ctypes.c_size_t * 3)(launch.group_size, 1, 1),
            ctypes.c_size_t(1),
            None,  # no events to wait for
            ctypes.c_size_t(0),
        )

    def __call__(self, addresses: Sequence[int]) -> None:
        with self.lock:
            try:
                if addresses != self.filled:
                    self.filled = []  # in case of an interrupt
                    self.given.fill(addresses)
                    for i in self.pointers:
                        self.values[i] = self.given.words[i]
                    self.filled = list(addresses)
                if not (event := _submit(*self.arguments)):
                    raise RuntimeError(f"{self.queue.sycl_device.name} refused the kernel {self.name}")
                _wait(event)
            except KeyboardInterrupt:
                self.queue.wait()  # the kernel may be running, on memory that is about to be freed
                raise
        _release(event)
