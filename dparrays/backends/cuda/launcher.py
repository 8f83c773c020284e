"""Launches kernels through the CUDA driver."""

from __future__ import annotations

import functools
import threading
from array import array
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_int64, c_uint64, memset
from typing import Any, NamedTuple

from cuda.bindings import driver

from ...language.complaints import Report
from ...planning.launch import Launch
from ..arguments import Addresses, lay_out
from ..place import Bound, Slot
from . import captures, library
from .card import Card, is_capturing
from .library import check, raise_for
from .tensor_maps import TensorMaps

_BLOCK, _SIZE = 1, 2  # CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE
_PORTABLE_AND_MAPPED = 3  # host memory that every card can write

Stream = Callable[[], int]  # gives a library's current stream


class Step(NamedTuple):
    call: tuple[Any, ...]  # the arguments of `cuLaunchKernelEx`
    config: library.Config
    held: object


class Launcher:
    """Launches with their arguments laid out. It queues them on the caller's current stream."""

    def __init__(
        self, card: Card, stream: Stream, launches: Sequence[Bound], held: object, others: Sequence[Stream]
    ) -> None:
        self.card, self.context, self.lock = card, int(card.context), threading.RLock()
        self.stream, self.held, self.others = stream, held, others
        self.configured = 0  # the stream that the steps name
        self.reports: list[tuple[Any, int, Report]] = []  # a launch's words, and which one takes the address
        self.addresses, self.start = Addresses(), library.cuda().cuLaunchKernelEx
        with card.current():  # tensor maps need a context, which autograd's thread may not have yet
            self.steps = [self._lay_out(*bound) for bound in launches]

    def _lay_out(self, launch: Launch, slots: Sequence[Slot]) -> Step:
        kernel, (form, data) = self.card.load(launch), lay_out(launch, packed=True)
        words, users, offsets = array("Q", data), self.addresses.users, form.offsets
        first, maps = words.buffer_info()[0], TensorMaps(launch) if kernel.has_maps else None
        for i, (slot, skip) in zip(form.varying, slots, strict=True):
            if maps and i in maps.starts:
                words[offsets[i] // 8] = maps.starts[i]
                users[slot].append((maps, i, skip))
            else:
                users[slot].append((words, offsets[i] // 8, skip))
        self.reports += [(words, offsets[i] // 8, launch.leaves[i]) for i in form.reports]
        each = block = None
        if launch.cooperative or maps:
            table = array("Q", [*[first + at for at in offsets], maps.address if maps else 0])
            each = (c_uint64 * len(table)).from_buffer(table)
        else:  # as one block, which the driver copies faster than many arguments. Its size follows the list.
            block = (c_uint64 * 6)(_BLOCK, first, _SIZE, 0, 0, form.packer.size)
            block[3] = addressof(block) + 5 * 8
        config = library.Config(launch.groups, 1, 1, launch.group_size, 1, 1, kernel.local_bytes)
        if launch.cooperative or self.card.starts_early:
            attribute = library.COOPERATIVE if launch.cooperative else library.STARTS_EARLY
            config.attributes, config.count = addressof(attribute), 1
        return Step((byref(config), kernel.function, each, block), config, (kernel, words, maps))

    def __call__(self, addresses: Sequence[int]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self.context:
            with self.card.current():
                return self(addresses)
        stream = self.stream()
        if is_capturing(stream):
            captures.keep(self, stream)
        for other in self.others:
            _order(other(), stream)
        self.queue(addresses, stream)
        for other in self.others:
            _order(stream, other())
        return None

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        with self.lock:
            if stream != self.configured:
                self.configured = -1  # in case of an interrupt
                for step in self.steps:
                    step.config.stream = stream
                self.configured = stream
            self.addresses.fill(addresses)
            for call, _, _ in self.steps:
                if error := self.start(*call):
                    raise_for(error)


class Checked:
    """Waits for the launches, and raises what their kernels complain of, which leaves the card usable."""

    def __init__(self, bind: Callable[[], Launcher]) -> None:
        self.launcher, self.asserting = (launcher := bind()), functools.cache(bind)
        with launcher.card.outside_capture():
            self.start = int(check(driver.cuMemHostAlloc(16 * len(launcher.reports), _PORTABLE_AND_MAPPED)))
        self.held = launcher.card.own(self.start, driver.cuMemFreeHost)
        self.notes = (c_int64 * 2 * len(launcher.reports)).from_address(self.start)
        for (words, at, _), note in zip(launcher.reports, self.notes, strict=True):
            words[at] = addressof(note)

    def __call__(self, addresses: Sequence[int]) -> None:
        launcher = self.launcher
        if is_capturing(stream := launcher.stream()):  # nobody can wait
            return self.asserting()(addresses)
        with launcher.lock, launcher.card.current():
            memset(self.start, 0, 16 * len(self.notes))
            launcher(addresses)
            check(driver.cuStreamSynchronize(stream))
            for (_, _, report), note in zip(launcher.reports, self.notes, strict=True):
                report.check(*note)
        return None


def _order(earlier: int, later: int) -> None:
    """Makes one stream wait for what another has been given so far."""
    if earlier != later:
        event = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(driver.cuEventRecord(event, earlier))
        check(driver.cuStreamWaitEvent(later, event, 0))
        check(driver.cuEventDestroy(event))
