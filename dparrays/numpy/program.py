"""A program that makes library calls between its launches, on arrays that view its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..arrays import DESCRIBERS
from ..backends.interrupts import import_whole
from ..backends.place import Memory, Place
from ..dtypes import numpy_type
from ..graph.program import Program
from ..graph.schedule import Schedule
from ..graph.steps import Call
from ..graph.views import same_layout
from ..layout import Tensor
from ..runtime.executable import NewArray, Stage
from .foreign import Target
from .lines import in_blocks
from .objects import leaves


def _library_of(place: Place) -> Any:
    """Whose arrays can lie in the place's memory."""
    if place.reads_host_memory:
        return np
    return getattr(place, "library", None) or import_whole("dpnp")


@contextlib.contextmanager
def _as_numpy(place: Any) -> Iterator[None]:
    """CuPy works on the current card, and by default lets a singular matrix pass."""
    if _library_of(place).__name__ != "cupy":
        yield
        return
    with place.library.cuda.Device(place.index), import_whole("cupyx").errstate(linalg="raise"):
        yield


def _viewer(place: Place, x: Tensor, writable: bool = False) -> Callable[[int], Any]:
    """It shows the library a dense array at an address, and does not keep that alive."""
    library, kind = _library_of(place), numpy_type(x.dtype)
    protocol = {"numpy": "array", "dpnp": "sycl_usm_array"}.get(library.__name__, "cuda_array")
    is_usm = protocol == "sycl_usm_array"
    strides = tuple(stride * (1 if is_usm else kind.itemsize) for stride in x.strides)
    layout: dict[str, Any] = {
        "shape": x.shape,
        "strides": strides,
        "typestr": kind.str,
        "version": 1 if is_usm else 3,
    }
    layout |= {"syclobj": place.device, "offset": 0} if is_usm else {}
    is_read_only = library is np and not writable  # the others refuse such memory

    def view(address: int) -> Any:
        if not x.size:
            return np.empty(x.shape, kind) if library is np else place.empty(x.shape, x.strides, x.dtype)[0]
        shown = SimpleNamespace(**{f"__{protocol}_interface__": {"data": (address, is_read_only), **layout}})
        if is_usm:  # dpnp alone would copy it to another queue
            return library.asarray(library.tensor.asarray(shown, copy=False), copy=False)
        return library.as_tensor(shown) if place.takes_tensors else library.asarray(shown)

    return view


class JitProgram(Program):
    waits_for_complaints = True

    def __init__(
        self, schedule: Schedule, new_array: NewArray, complex_outputs: Mapping[int, str], is_plain: bool
    ) -> None:
        """It `is_plain` unless its results are tensors on the host."""
        super().__init__(schedule, new_array)
        outputs, self.is_plain = self.lowered.outputs, is_plain
        self.complex_types = {y.buffer: dtype for i, dtype in complex_outputs.items() if (y := outputs[i])}
        self.library = _library_of(self.place)
        for step in self.lowered.steps:
            if isinstance(step, Call):
                name = (
                    self.library.__name__
                    if self._own_function(step.node.target)
                    else "numpy, on a copy on the host"
                )
                step.node.reason = f"it runs in {name}"

    def _own_function(self, target: Target) -> Any:
        return target.function_in(self.library) if self.place.runs_library else None

    def add_result(self, name: object, layout: Tensor) -> None:
        if dtype := self.complex_types.get(str(name)):
            layout = Tensor(
                "", dtype, layout.shape[:-1], tuple(stride // 2 for stride in layout.strides[:-1])
            )
        super().add_result(name, layout)

    def bind_call(self, step: Call) -> Stage:
        place, target, library = self.place, step.node.target, self.library
        sources = [(*self.slot(x.buffer), x.offset * x.itemsize) for x in step.operands]
        viewers, own = [_viewer(place, x) for x in target.operands], self._own_function(target)
        if library is np:
            own = in_blocks(target.name, target.operands, target.results) or own
        slots = [self.slots[y.buffer] for y in step.results]
        keepers = [
            self._keeper(target, y, slot in self.outputs)
            for y, slot in zip(target.results, slots, strict=True)
        ]

        def results(operands: list[Any]) -> Any:
            if library is np:
                return target.call(own, operands)
            if own:
                # It may lack an option, or take no list for an array.
                with contextlib.suppress(TypeError, ValueError, AttributeError, NotImplementedError):
                    return target.call(own, operands)
            return target.call(target.function, [*map(place.asnumpy, operands)])

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            starts = [addresses[slot] + start + skip for slot, start, skip in sources]
            with _as_numpy(place):
                found = results([view(start) for view, start in zip(viewers, starts, strict=True)])
                for slot, keep, y in zip(
                    slots, keepers, (y for y in leaves(found) if y is not None), strict=True
                ):
                    arrays[slot], addresses[slot] = keep(y, starts)
                    starts.append(addresses[slot])
            place.await_operands(library is not np)

        return stage

    def _keeper(
        self, target: Target, wanted: Tensor, is_returned: bool
    ) -> Callable[[Any, Collection[int]], Memory]:
        """It checks a result, and copies it unless it is a new array that lies as the graph expects."""
        place, view = self.place, _viewer(self.place, wanted, writable=True)
        home = None if self.schedule.on_host or (self.library is np and not is_returned) else place
        may_stay = self.is_plain or not is_returned

        def keep(y: Any, taken: Collection[int]) -> Memory:
            y = y if (describe := DESCRIBERS[type(y)]) else np.asarray(y)
            if tuple(y.shape) != wanted.shape or (y.dtype.kind == "c") > ("complex" in wanted.dtype):
                raise TypeError(
                    f"dparrays.jit cannot run this: the shape or type of numpy.{target.name}'s result "
                    f"depends on the data, and is now {y.dtype}{list(y.shape)}; "
                    f"do that outside the function{target.line}"
                )
            if describe and may_stay:
                address, spec = describe(y)
                is_new = spec.writable and spec.aligned and spec.regular and address not in taken
                if (
                    is_new
                    and (spec.place, spec.dtype) == (home, wanted.dtype)
                    and same_layout(wanted, spec.strides)
                ):
                    return y, address
            memory = self.new_array(wanted.shape, wanted.strides, wanted.dtype)
            view(memory[1])[...] = y if self.library is np else place.asarray(y)
            return memory

        return keep
