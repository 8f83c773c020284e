"""Kernels as the CPU's machine code. It is cached, since the driver takes up to seconds to make it."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress

from ...planning.launch import Launch
from .. import cache
from ..shutdown import this_thread
from . import launcher, opencl


class Program:
    def __init__(self, device: opencl.Device, launch: Launch) -> None:
        self.device, self.launch, self.lock = device, launch, threading.Lock()
        self.toolchain = f"{device.compiler} from {launcher.spirv_toolchain()}"
        self.handle: int | None = None
        if stored := cache.find(launch, self.toolchain):
            with this_thread.exit_deferred:
                self._own(device.load(stored.code))
        self.binary = stored if stored and self.handle else launcher.fetch_spirv(launch)
        self.entry = self.binary.entry.encode()

    def _own(self, handle: int | None) -> None:
        if handle:
            weakref.finalize(self, opencl.release_program, handle).atexit = False
            self.handle = handle

    def build(self) -> None:
        """Sets `handle`, unless the driver fails."""
        with this_thread.exit_deferred, self.lock:
            if not self.handle:
                spirv, is_exact = self.binary.code, self.device.has_fma or not self.launch.cpu_only
                self._own(self.device.compile(spirv if is_exact else opencl.unfused(spirv)))
                if self.handle and (code := opencl.machine_code(self.handle)):
                    cache.store(self.launch, self.toolchain, self.binary._replace(code=code))

    def build_in_background(self) -> None:
        """The driver needs no interpreter, which can compile the next kernel meanwhile."""
        if not self.lock.locked():
            with suppress(RuntimeError):  # no thread starts during Python's exit
                threading.Thread(target=self.build, name="dparrays build").start()

    def new_kernel(self) -> int:
        if not self.handle:
            self.build()
        kernel: int | None = self.handle and opencl.new_kernel(self.handle, self.entry, None)
        if not kernel:
            name = self.launch.kernel.origin.__name__
            raise RuntimeError(f"the driver of {self.device.name} could not build {name}")
        return kernel
