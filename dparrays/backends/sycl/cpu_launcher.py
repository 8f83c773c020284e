"""Launches kernels on the CPU through OpenCL itself, which halves what a launch costs through SYCL."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...layout import Tensor
from ...planning import threads
from ...planning.plan import Launch, Variable
from ..arguments import Arguments
from ..place import Bound, Slot
from . import launcher, opencl
from .cpu_programs import Program, program_for


class _Step:
    """One launch. It has a kernel object of its own, which keeps its arguments between runs."""

    def __init__(self, program: Program, launch: Launch, slots: Sequence[Slot]) -> None:
        self.kernel = program.new_kernel()
        weakref.finalize(self, opencl.release_kernel, self.kernel).atexit = False
        self.name, self.given = launch.kernel.origin.__name__, Arguments(launch, slots, packed=False)
        leaves = [] if launch.cpu_only else list(enumerate(launch.leaves))
        self.pointers = [i for i, leaf in leaves if isinstance(leaf, Tensor)]
        self.variables = [i for i, leaf in leaves if isinstance(leaf, Variable)]
        self.reads_in_place = launch.cpu_only
        if self.reads_in_place:
            opencl.set_pointer(self.kernel, 0, self.given.address)
        self._set_numbers([i for i, leaf in leaves if not isinstance(leaf, Tensor)])
        items, group = (ctypes.c_size_t(n * launch.group_size) for n in (launch.started_groups, 1))
        ranges = 1, None, ctypes.byref(items), ctypes.byref(group)
        self.arguments = ctypes.c_void_p(self.kernel), *ranges, 0, None, None

    def _set_numbers(self, indices: Sequence[int]) -> None:
        for i in indices:
            opencl.set_argument(self.kernel, i, 8, self.given.address + 8 * i)

    def pass_on(self) -> None:
        for i in self.pointers:
            opencl.set_pointer(self.kernel, i, self.given.words[i])
        if self.variables:
            self._set_numbers(self.variables)


# By device and properties. A queue runs its launches in turn, so calls that overlap each take their own.
_idle_queues: defaultdict[tuple[opencl.Device, int], list[ctypes.c_void_p]] = defaultdict(list)


def start_loading(queue: Any, launch: Launch) -> Program:
    program = program_for(opencl.device_of(queue.sycl_context, queue.sycl_device), launch)
    if threads.allowed() > 1:
        program.build_in_background()
    return program


class CpuLauncher(launcher.BaseLauncher):
    def __init__(self, queue: Any, launches: Sequence[Bound]) -> None:
        self.device = opencl.device_of(queue.sycl_context, queue.sycl_device)
        programs = [start_loading(queue, launch) for launch, _ in launches[:-1]]
        programs += [program_for(self.device, launch) for launch, _ in launches[-1:]]
        super().__init__([_Step(program, *bound) for program, bound in zip(programs, launches, strict=True)])
        # Work for one core wakes no thread of the driver's.
        is_serial = all(launch.started_groups == 1 for launch, _ in launches)
        self.properties = opencl.IN_CALLING_THREAD if is_serial else 0
        self.enqueue = opencl.execute if is_serial else opencl.enqueue
        self.idle = _idle_queues[self.device, self.properties]

    def run(self) -> None:
        device, enqueue = self.device, self.enqueue
        try:
            queue = self.idle.pop()
        except IndexError:
            queue = ctypes.c_void_p(opencl.new_queue(device.context, device.handle, self.properties, None))
        try:
            for step in self.steps:
                if error := enqueue(queue, *step.arguments):
                    raise RuntimeError(f"{device.name} refused the kernel {step.name} (error {error})")
        finally:
            error = opencl.finish(queue)
        if error:
            raise RuntimeError(f"a kernel failed on {device.name} (error {error})")
        self.idle.append(queue)
