"""`call_kernel`: finds or makes the program for a user's kernel and these kinds of argument, and runs it."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import numpy as np

from ..arrays import host_bits, note_write
from ..backends.interrupts import import_whole
from ..backends.place import Place, Spec
from ..dtypes import numpy_type, storage_type
from ..language import Kernel, NdRange, Range
from ..language.fingerprints import Fingerprint
from ..language.values import READ_ONLY
from ..layout import Tensor
from ..planning import threads
from . import operation
from .call import common_place
from .executable import Executable, Slots
from .user_launches import REPORT, plan_launch
from .user_operands import Given, Operands, named_leaves


def call(kernel: Kernel, space: Range | NdRange, arguments: tuple[Any, ...]) -> Place:
    if not isinstance(kernel, Kernel):
        name = getattr(kernel, "__name__", type(kernel).__name__)
        raise TypeError(f"call_kernel needs a function marked with @kernel, which {name} is not")
    if not isinstance(space, (Range, NdRange)):
        raise TypeError(f"index_space must be a Range or an NdRange, not {type(space).__name__}")
    given, checks_bounds = Given(arguments), operation.is_set(b"DPARRAYS_CHECK_BOUNDS")
    try:
        key = kernel.fingerprint, space, checks_bounds, threads.allowed(), given.forms
        program = operation.find_program(key) or operation.keep_program(
            key, _Program(kernel, space, given.forms, checks_bounds)
        )
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"kernel {kernel.body.__name__}: {error}") from None
    program.run(given)
    return program.place


def _names(kernel: Kernel, count: int) -> list[str]:
    parameters = list(inspect.signature(kernel.body).parameters)
    names = parameters[len(parameters) > count :][:count]
    return names + [f"argument {i}" for i in range(len(names), count)]


class _Program(Executable):
    """A run's addresses are those of the arrays, then the numbers' words, then the report's."""

    def __init__(
        self, kernel: Kernel, space: Range | NdRange, forms: tuple[Any, ...], checks_bounds: bool
    ) -> None:
        names = _names(kernel, len(forms))
        specs = {name: form for name, form in named_leaves(forms, names) if isinstance(form, Spec)}
        place = common_place(specs)
        super().__init__(place, place.empty, Slots())
        self.name, self.checks_bounds = kernel.body.__name__, checks_bounds
        self.operands = operands = Operands(forms, names, self.place, Fingerprint.of(kernel).names_float64)
        self.number_types = [numpy_type(dtype) for dtype in operands.number_types]
        places = list({spec.place for spec in specs.values() if spec.place})
        self.on_device = bool(places)
        is_empty = 0 in (space if isinstance(space, Range) else space.global_range)
        launches = (
            []
            if is_empty
            else [plan_launch(kernel, space, operands, self.place.allowed_part(), checks_bounds)]
        )
        next_slot = {True: itertools.count(), False: itertools.count(len(specs))}
        slots = [(next(next_slot[is_array]), 0) for is_array in operands.is_array + [False] * checks_bounds]
        try:
            self.launch = self.place.bind([(launch, slots) for launch in launches], others=places)
        except TypeError as error:
            if READ_ONLY not in str(error):
                raise
            locked = " or ".join(name for name, spec in specs.items() if not spec.writable)
            raise ValueError(
                f"it writes to {locked}, which is read-only" + str(error).partition(READ_ONLY)[2]
            ) from None
        self.stages = [self._run_on_copies if operands.staged else self._launch]
        self.written_tensors: list[int] = []  # which autograd has to hear of
        if launches and any(s.host_tensor or (s.place and s.place.takes_tensors) for s in specs.values()):
            arrays = [i for i, leaf in enumerate(launches[0].leaves) if isinstance(leaf, Tensor)]
            written = self.place.compile(launches[0]).written
            self.written_tensors = [slot for slot in range(len(specs)) if written >> arrays[slot] & 1]

    def run(self, given: Given) -> None:
        addresses = given.addresses
        for number, dtype in zip(given.numbers, self.number_types, strict=True):
            try:
                bits = int.from_bytes(np.array(number, dtype).tobytes(), "little")
            except OverflowError:
                raise ValueError(f"kernel {self.name}: an integer argument does not fit in 64 bits") from None
            addresses += divmod(bits, 1 << 64)[::-1] if dtype.itemsize > 8 else (bits,)
        for slot in self.written_tensors:
            note_write(given.arrays[slot])
        self.place.await_operands(self.on_device)
        self.execute(given.arrays, addresses)

    def _run_on_copies(self, addresses: list[int], arrays: list[Any]) -> None:
        """Only elements that changed are written back, since the arrays may overlap."""
        copies = {}
        for slot in self.operands.staged:
            spec = self.operands.specs[slot]
            before = np.array(host_bits(arrays[slot]), storage_type(spec.dtype), order="C")
            view = addresses[slot], spec
            if view not in copies:
                copies[view] = slot, before, self.place.upload(before.copy())
            addresses[slot] = copies[view][2][1]
        self._launch(addresses, arrays)
        for (_, spec), (slot, before, memory) in copies.items():
            if spec.writable:
                after = np.empty_like(before)
                self.place.download(memory, after)
                bits = f"V{before.itemsize}"
                np.copyto(host_bits(arrays[slot]), after, where=after.view(bits) != before.view(bits))

    def _launch(self, addresses: list[int], arrays: list[Any]) -> None:
        """If it checks bounds and finds an index out of range, every array gets its values back."""
        if not self.checks_bounds:
            self.launch(addresses)
            return
        saved = [
            (array, _copy(array))
            for array, spec in zip(arrays, self.operands.specs, strict=True)
            if spec.writable and not Tensor("", spec.dtype, spec.shape, spec.strides).overlaps_itself()
        ]
        self.place.await_operands(self.on_device)
        report, found = (
            self.place.upload(np.zeros(REPORT.size, REPORT.dtype)),
            np.empty(REPORT.size, REPORT.dtype),
        )
        self.launch([*addresses, report[1]])
        self.place.download(report, found)
        if found[0]:
            for array, values in saved:
                array[...] = values
            raise IndexError(
                f"kernel {self.name}: index {found[1]} is out of range for an axis of size {found[2]}"
            )


def _copy(array: Any) -> Any:
    if hasattr(array, "clone"):
        return array.clone()
    return array.copy() if hasattr(array, "copy") else import_whole("dpnp").tensor.copy(array)
