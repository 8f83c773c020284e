"""Launches kernels through the CUDA driver."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from ...planning.plan import Launch
from ..arguments import Arguments
from ..place import Bound, Slot
from .binaries import starts_early
from .card import Card, check, is_capturing
from .tensor_maps import TensorMaps, count_maps

_BLOCK, _SIZE = 1, 2  # CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE

Stream = Callable[[], int]  # gives a library's current stream

_captured: set[Launcher] = set()  # a CUDA graph has their code and tables, for who knows how long


class Launcher:
    """Launches with their arguments laid out. It queues them on the caller's current stream."""

    def __init__(
        self, card: Card, stream: Stream, launches: Sequence[Bound], held: object, others: Sequence[Stream]
    ) -> None:
        self.card, self.context, self.lock = card, int(card.context), threading.Lock()
        self.stream, self.held, self.others = stream, held, others
        self.configured = 0  # the stream that the steps name
        with card.current():  # tensor maps need a context, which autograd's thread may not have yet
            self.steps = [self._lay_out(*bound) for bound in launches]

    def _lay_out(self, launch: Launch, slots: Sequence[Slot]) -> tuple[Any, ...]:
        function, local_bytes, module = self.card.load(launch)
        given = Arguments(launch, slots, packed=True)
        first, size = given.address, ctypes.c_size_t(given.size)
        maps = TensorMaps(launch, given, check) if count_maps(launch) else None
        if launch.cooperative or maps:
            table = _addresses(*(first + at for at in given.offsets), maps.address if maps else 0)
            rest = ctypes.addressof(table), 0
        else:  # as one block, which the driver copies faster than many arguments
            table = _addresses(_BLOCK, first, _SIZE, ctypes.addressof(size), 0)
            rest = 0, ctypes.addressof(table)
        config = _configure(launch, local_bytes, starts_early(self.card.architecture))
        start = functools.partial(driver.cuLaunchKernelEx, config, function, *rest)
        return (maps or given).fill, start, config, (table, size, module)

    def __call__(self, addresses: Sequence[int]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self.context:
            with self.card.current():
                return self(addresses)
        stream = self.stream()
        if is_capturing(stream):
            _captured.add(self)
        for other in self.others:
            _order(other(), stream)
        self.queue(addresses, stream)
        for other in self.others:
            _order(stream, other())
        return None

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        with self.lock:
            if stream != self.configured:
                for _, _, config, _ in self.steps:
                    config.hStream = self.configured = stream
            for fill, start, _, _ in self.steps:
                fill(addresses)
                if (answer := start())[0]:
                    check(answer)


def _configure(launch: Launch, local_bytes: int, early: bool) -> Any:
    config, attribute, names = driver.CUlaunchConfig(), driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
    config.gridDimX, config.blockDimX, config.sharedMemBytes = launch.groups, launch.group_size, local_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if launch.cooperative:
        attribute.id, attribute.value.cooperative = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    elif early:
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], int(launch.cooperative or early)
    return config


def _order(earlier: int, later: int) -> None:
    """Makes one stream wait for what another has been given so far."""
    if earlier != later:
        event = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(driver.cuEventRecord(event, earlier))
        check(driver.cuStreamWaitEvent(later, event, 0))
        check(driver.cuEventDestroy(event))


def _addresses(*numbers: int) -> Any:
    return (ctypes.c_uint64 * len(numbers))(*numbers)
