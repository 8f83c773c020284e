"""Launches kernels on the CPU through OpenCL itself, which halves what a launch costs through SYCL."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...planning import threads
from ...planning.plan import Launch
from ..loaded import find_or_load
from ..place import Bound, Slot
from . import launcher, opencl
from .cpu_programs import Program


class _Arguments:
    """Those of a kernel object, which keeps them between runs."""

    def __init__(self, kernel: int, pointers: Sequence[int]) -> None:
        self.kernel, self.pointers = kernel, pointers

    def __setitem__(self, index: int, word: int) -> None:
        if index in self.pointers:
            opencl.set_pointer(self.kernel, index, word)
        else:
            opencl.set_argument(self.kernel, index, 8, ctypes.byref(ctypes.c_uint64(word)))


@functools.lru_cache(maxsize=256)
def _range(groups: int, group_size: int) -> tuple[Any, ...]:
    """All that `clEnqueueNDRangeKernel` takes after the kernel."""
    items, group = ctypes.c_size_t(groups * group_size), ctypes.c_size_t(group_size)
    return 1, None, ctypes.byref(items), ctypes.byref(group), 0, None, None


def _release(kernels: list[int]) -> None:
    for kernel in kernels:
        opencl.release_kernel(kernel)


# By device and properties. A queue runs its launches in turn, so calls that overlap each take their own.
_idle_queues: defaultdict[tuple[opencl.Device, int], list[ctypes.c_void_p]] = defaultdict(list)


def start_loading(device: opencl.Device, launch: Launch) -> Program:
    program = find_or_load(device, launch, Program)
    if not program.handle and threads.allowed() > 1:
        program.build_in_background()
    return program


class CpuLauncher(launcher.BaseLauncher):
    def __init__(self, queue: Any, device: opencl.Device, launches: Sequence[Bound]) -> None:
        self.device, self.kernels = device, list[int]()
        weakref.finalize(self, _release, self.kernels).atexit = False
        distinct = {launch.signature: launch for launch, _ in launches}
        self.programs = {signature: start_loading(device, launch) for signature, launch in distinct.items()}
        super().__init__(queue, launches)
        # Work for one core wakes no thread of the driver's.
        is_serial = all(launch.started_groups == 1 for launch, _ in launches)
        self.properties = opencl.IN_CALLING_THREAD if is_serial else 0
        self.enqueue = opencl.execute if is_serial else opencl.enqueue
        self.idle = _idle_queues[self.device, self.properties]

    def _prepare(self, launch: Launch, slots: Sequence[Slot]) -> tuple[Any, ...]:
        self.kernels.append(kernel := self.programs[launch.signature].new_kernel())
        form, words = self._words(launch)
        users, target = self.addresses.users, words if launch.cpu_only else _Arguments(kernel, form.tensors)
        if launch.cpu_only:  # the driver takes a microsecond for each argument, so it reads them from memory
            opencl.set_pointer(kernel, 0, words.buffer_info()[0])
        else:
            for i in range(len(form.offsets)):
                target[i] = words[i]
        for i, (slot, skip) in zip(form.varying, slots, strict=True):
            users[slot].append((target, i, skip))
        return ctypes.c_void_p(kernel), *_range(launch.started_groups, launch.group_size)

    def run(self) -> None:
        device, enqueue = self.device, self.enqueue
        try:
            queue = self.idle.pop()
        except IndexError:
            queue = ctypes.c_void_p(opencl.new_queue(device.context, device.handle, self.properties, None))
        try:
            for arguments, launch in self.steps:
                if error := enqueue(queue, *arguments):
                    name = launch.kernel.origin.__name__
                    raise RuntimeError(f"{device.name} refused the kernel {name} (error {error})")
        finally:
            error = opencl.finish(queue)
        if error:
            raise RuntimeError(f"a kernel failed on {device.name} (error {error})")
        self.idle.append(queue)
