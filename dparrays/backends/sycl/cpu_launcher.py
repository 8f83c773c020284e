"""Launches kernels on the CPU through OpenCL itself, which halves what a launch costs through SYCL."""

from __future__ import annotations

import ctypes
import functools
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...planning import threads
from ...planning.launch import Launch
from ..arguments import JoinedWords
from ..loaded import find_or_load
from ..place import Bound, Slot
from . import launcher, opencl
from .cpu_programs import Program


class _Arguments:
    """Those of a kernel object, which keeps them between runs."""

    def __init__(self, kernel: ctypes.c_void_p, pointers: Sequence[int]) -> None:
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

    def _new_kernel(self, launch: Launch) -> ctypes.c_void_p:
        self.kernels.append(kernel := self.programs[launch.signature].new_kernel())
        return ctypes.c_void_p(kernel)

    def _prepare(self, launch: Launch, slots: Sequence[Slot]) -> tuple[Any, ...]:
        """The arguments of the call that starts it, and those of one that has to come first."""
        (form, words), kernel = self._words(launch), self._new_kernel(launch)
        users, target = self.addresses.users, words if launch.cpu_only else _Arguments(kernel, form.tensors)
        if not launch.cpu_only:
            for i in range(len(form.offsets)):
                target[i] = words[i]
        else:  # the driver takes a microsecond for each argument, so it reads them from memory
            opencl.set_pointer(kernel, 0, words.buffer_info()[0])
        for i, (slot, skip) in zip(form.varying, slots, strict=True):
            users[slot].append((target, i, skip))
        return (kernel, *_range(launch.started_groups, launch.group_size)), None

    @functools.cached_property
    def _way(self) -> tuple[int, Any, list[ctypes.c_void_p]]:
        """A queue's properties, its function, and the idle ones. Work for one core wakes no other thread."""
        is_serial = all(launch.started_groups == 1 for _, launch in self.steps)
        properties = opencl.IN_CALLING_THREAD if is_serial else 0
        return (
            properties,
            opencl.execute if is_serial else opencl.enqueue,
            _idle_queues[self.device, properties],
        )

    def run(self) -> None:
        device, (properties, enqueue, idle) = self.device, self._way
        try:
            queue = idle.pop()
        except IndexError:
            queue = ctypes.c_void_p(opencl.new_queue(device.context, device.handle, properties, None))
        try:
            for (arguments, first), launch in self.steps:
                if first:
                    opencl.set_pointer(*first)
                if error := enqueue(queue, *arguments):
                    name = launch.kernel.origin.__name__
                    raise RuntimeError(f"{device.name} refused the kernel {name} (error {error})")
        finally:
            error = opencl.finish(queue)
        if error:
            raise RuntimeError(f"a kernel failed on {device.name} (error {error})")
        idle.append(queue)


class SharingLauncher(CpuLauncher):
    """Its `cpu` launches share kernel objects and one array of words: they bind sooner, but start later."""

    def _prepare_all(self, launches: Sequence[Bound]) -> list[tuple[tuple[Any, ...], Launch]]:
        own = [bound for bound in launches if bound[0].cpu_only]
        self.joined = joined = JoinedWords(own)
        distinct = dict.fromkeys([launch for launch, _ in own])
        kernels = {name: self._new_kernel(x) for name, x in {x.signature: x for x in distinct}.items()}
        calls = {x: (kernels[x.signature], *_range(x.started_groups, x.group_size)) for x in distinct}
        base, parts = joined.words.ctypes.data, iter(joined.parts)
        steps: list[tuple[tuple[Any, ...], Launch]] = []
        for launch, slots in launches:
            if not (call := calls.get(launch)):
                steps.append((self._prepare(launch, slots), launch))
                continue
            form, start = next(parts)
            for i in form.reports:
                self.reports.append((report := array("q", (0, 0)), launch.leaves[i]))
                joined.words[start + i] = report.buffer_info()[0]
            steps.append(((call, (call[0], 0, base + 8 * start)), launch))
        return steps

    def fill(self, addresses: Sequence[int]) -> None:
        self.joined.fill(addresses)
        super().fill(addresses)
