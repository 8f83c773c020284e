"""`call_kernel`: finds or makes the program for a user's kernel and these kinds of argument, and runs it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..arrays import host_bits, note_write
from ..backends.interrupts import import_whole
from ..backends.place import Place, Spec
from ..dtypes import storage_type
from ..language import Kernel, NdRange, Range
from ..language.values import READ_ONLY
from ..layout import Tensor
from ..planning import threads
from ..planning.launch import Launch, Variable
from . import operation
from .call import common_place
from .executable import Executable, Slots
from .user_launches import REPORT, plan_launch
from .user_operands import Given, Operands, named_leaves, names_for, words_of


def check_call(kernel: Kernel, space: Range | NdRange) -> None:
    if not isinstance(kernel, Kernel):
        name = getattr(kernel, "__name__", type(kernel).__name__)
        raise TypeError(f"call_kernel needs a function marked with @kernel, which {name} is not")
    if not isinstance(space, (Range, NdRange)):
        raise TypeError(f"index_space must be a Range or an NdRange, not {type(space).__name__}")


def checks_bounds() -> bool:
    return operation.is_set(b"DPARRAYS_CHECK_BOUNDS")


def naming(kernel: Kernel, error: Exception) -> Exception:
    """The error, with the kernel's name in front unless it is of a special class."""
    is_plain = type(error) in (TypeError, ValueError)
    return type(error)(f"kernel {kernel.body.__name__}: {error}") if is_plain else error


def written_buffers(place: Place, launch: Launch) -> set[str]:
    bits = place.compile(launch).written
    return {leaf.buffer for i, leaf in enumerate(launch.leaves) if isinstance(leaf, Tensor) and bits >> i & 1}


def call(kernel: Kernel, space: Range | NdRange, arguments: tuple[Any, ...]) -> Place:
    check_call(kernel, space)
    given, is_checked = Given(arguments), checks_bounds()
    try:
        key = kernel.fingerprint, space, is_checked, threads.allowed(), given.forms
        program = operation.find_program(key) or operation.keep_program(
            key, _Program(kernel, space, given.forms, is_checked)
        )
        for number, scalar in zip(given.numbers, program.operands.scalars, strict=True):
            given.addresses += words_of(number, scalar.dtype)
    except (TypeError, ValueError) as error:
        raise naming(kernel, error) from error.__cause__
    for slot in program.written_tensors:
        note_write(given.arrays[slot])
    program.place.await_operands(program.on_device)
    program.execute(given.arrays, given.addresses)
    return program.place


class _Program(Executable):
    """A run's addresses are those of the arrays, then the numbers' words, then the report's."""

    def __init__(
        self, kernel: Kernel, space: Range | NdRange, forms: tuple[Any, ...], is_checked: bool
    ) -> None:
        leaves = named_leaves(forms, names_for(kernel, forms))
        specs = {name: form for name, form in leaves if isinstance(form, Spec)}
        place, places = common_place(specs), list({spec.place for spec in specs.values() if spec.place})
        super().__init__(place, place.empty, Slots())
        self.name, self.is_checked, self.on_device = kernel.body.__name__, is_checked, bool(places)
        self.operands, self.specs = Operands(kernel, forms, place), list(specs.values())
        self.written_tensors: list[int] = []  # which autograd has to hear of
        if 0 in (space if isinstance(space, Range) else space.global_range):
            return
        launch = plan_launch(
            kernel, space, self.operands, place.allowed_part(), REPORT if is_checked else None
        )
        later = itertools.count(len(specs))
        slots = [
            (int(leaf.buffer) if isinstance(leaf, Tensor) and leaf is not REPORT else next(later), 0)
            for leaf in launch.leaves
            if isinstance(leaf, (Tensor, Variable))
        ]
        try:
            self.launch = place.bind([(launch, slots)], others=places)
        except TypeError as error:
            if READ_ONLY not in str(error):
                raise
            locked = " or ".join(name for name, spec in specs.items() if not spec.writable)
            raise ValueError(
                f"it writes to {locked}, which is read-only" + str(error).partition(READ_ONLY)[2]
            ) from None
        self.stages = [self._run_on_copies if self.operands.staged else self._launch]
        if any(s.host_tensor or (s.place and s.place.takes_tensors) for s in self.specs):
            self.written_tensors = [*map(int, written_buffers(place, launch) - {REPORT.buffer})]

    def _run_on_copies(self, addresses: list[int], arrays: list[Any]) -> None:
        """Only elements that changed are written back, since the arrays may overlap."""
        copies = {}
        for slot in self.operands.staged:
            spec = self.specs[slot]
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
        if not self.is_checked:
            self.launch(addresses)
            return
        saved = [
            (array, _copy(array))
            for array, spec in zip(arrays, self.specs, strict=True)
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
