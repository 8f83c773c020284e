"""CuPy arrays and PyTorch CUDA tensors. Memory comes from their allocator, and work goes to their stream."""

from __future__ import annotations

import functools
import importlib
import math
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from cuda.bindings import driver

from ...dtypes import itemsize, numpy_type, storage_type, tensor_bits, torch_type, type_name
from ...language.complaints import Report
from ...layout import Shape
from ...planning.launch import Launch
from ..cache import Binary
from ..place import Bound, Memory, Place, Runner, Spec
from . import captures
from .binaries import fetch_cubin
from .card import count_devices, find_card, is_capturing
from .graphs import FEWEST_LAUNCHES, Replayer
from .launcher import Checked, Launcher
from .library import check

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LARGE_BYTES, _FREED_TOGETHER = 1 << 20, 64  # freeing waits for the card, so small things go in batches
_MOST_STREAMS, _STREAM_PER_THREAD = 16, 2  # that keep a small block; the handle that names many streams


class CudaPlace(Place):
    library_name: str
    reads_host_memory = False
    asynchronous = has_bfloat16 = True
    small_bytes = 1 << 20  # below this, PyTorch's allocator mixes blocks with all the small tensors

    def __init__(self, index: int) -> None:
        self.library: Any = importlib.import_module(self.library_name)
        self.index, self.card, self.device = index, find_card(index), f"cuda:{index}"
        self.info, self.label = self.card.info, f"{self.card.info.name} ({self.device})"
        self.loader = self.card
        self.capacity = self.largest_array = self.card.capacity
        self.idle_blocks: dict[int, deque[Memory]] = {}  # by stream

    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def _empty_cache(self) -> None:
        """Return the library's idle memory to the driver."""

    def allocate(self, size: int) -> Memory:
        # The allocator hands freed memory only to later work on the same stream.
        return self.empty((size,), (1,), "uint8")

    def borrow_small(self) -> tuple[Memory, deque[Memory]]:
        """At one address from run to run, since a new one has to be written into each launch of a graph."""
        stream, known = self.stream(), self.idle_blocks
        has_room = stream in known or (len(known) < _MOST_STREAMS and stream != _STREAM_PER_THREAD)
        if not has_room or is_capturing(stream):
            return self.allocate(self.small_bytes), deque()
        idle = known.setdefault(stream, deque())
        try:
            return idle.pop(), idle
        except IndexError:
            return self.allocate_lasting(self.small_bytes), idle

    def download(self, memory: Memory, host: NDArray[Any]) -> None:
        with self.card.current():
            check(driver.cuMemcpyDtoHAsync(host.ctypes.data, memory[1], host.nbytes, self.stream()))
        self.synchronize()

    def clear(self, memory: Memory, size: int) -> None:
        with self.card.current():
            check(driver.cuMemsetD8Async(memory[1], 0, size, self.stream()))

    def allocate_lasting(self, size: int) -> Memory:
        if is_capturing(self.stream()):
            return self.card.allocate(size)
        self.card.free_unused(1 if size >= _LARGE_BYTES else _FREED_TOGETHER)
        try:
            return self.card.allocate(size)
        except MemoryError:
            self.card.free_unused()
            self._empty_cache()
            return self.card.allocate(size)

    def upload_lasting(self, host: NDArray[Any]) -> Memory:
        memory = self.allocate_lasting(host.nbytes)
        self.card.upload(host, memory[1])
        return memory

    def bind(self, launches: Sequence[Bound], held: object = None, others: Sequence[Place] = ()) -> Runner:
        if not is_capturing(self.stream()):
            captures.forget_ended()
            self.card.free_unused(_FREED_TOGETHER)
        streams = [other.stream for other in others if isinstance(other, CudaPlace) and other is not self]
        return Launcher(self.card, self.stream, launches, held, streams)

    def compile(self, launch: Launch) -> Binary:
        return fetch_cubin(launch, self.card.architecture)

    def load(self, launch: Launch) -> None:
        self.card.load(launch)

    def bind_repeated(self, launches: Sequence[Bound], held: object = None) -> Runner:
        if len(launches) < FEWEST_LAUNCHES:
            return self.bind(launches, held)
        return Replayer(self.card, self.stream, launches, held)

    def bind_checked(self, launches: Sequence[Bound], held: object = None) -> Runner:
        if not any(launch.form.find(Report) for launch, _ in launches):
            return self.bind_repeated(launches, held)
        return Checked(lambda: cast("Launcher", self.bind_repeated(launches, held)))

    def synchronize(self) -> None:
        if is_capturing(self.stream()):
            raise RuntimeError(
                "this call has to wait for the device: make it once before capturing a CUDA graph"
            )
        with self.card.current():
            check(driver.cuStreamSynchronize(self.stream()))

    def await_operands(self, on_device: bool) -> None:
        """The stream does that."""

    def _no_room(self, shape: Shape, dtype: str) -> MemoryError:
        return MemoryError(f"{self.label} has no room for {math.prod(shape) * itemsize(dtype):,} bytes")


class CupyPlace(CudaPlace):
    library_name = "cupy"

    def stream(self) -> int:
        return int(self.library.cuda.get_current_stream(self.index).ptr)

    def _empty_cache(self) -> None:
        with self.library.cuda.Device(self.index):
            self.library.get_default_memory_pool().free_all_blocks()

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Memory:
        cuda = self.library.cuda
        if cuda.runtime.getDevice() != self.index:
            with cuda.Device(self.index):
                return self.empty(shape, strides, dtype)
        try:
            memory = cuda.alloc(math.prod(shape) * itemsize(dtype))
        except (MemoryError, OverflowError):
            raise self._no_room(shape, dtype) from None
        return self.library.ndarray(
            shape, numpy_type(dtype), memory, [s * itemsize(dtype) for s in strides]
        ), memory.ptr

    def asarray(self, array: Any) -> Any:
        with self.library.cuda.Device(self.index):
            return self.library.asarray(array)

    def asnumpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def upload(self, host: NDArray[Any]) -> Memory:
        array = self.asarray(host)
        return array, array.data.ptr


class TorchPlace(CudaPlace):
    library_name = "torch"
    takes_tensors = True
    runs_library = False

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._device = self.library.device(self.device)

    def stream(self) -> int:
        return int(self.library._C._cuda_getCurrentRawStream(self.index))  # a tenth of the public call's cost

    def _empty_cache(self) -> None:
        self.library.cuda.empty_cache()

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Memory:
        try:
            tensor = self.library.empty_strided(shape, strides, dtype=torch_type(dtype), device=self._device)
        except self.library.OutOfMemoryError:
            raise self._no_room(shape, dtype) from None
        return tensor, tensor.data_ptr()

    def asarray(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            name = type_name(array.dtype)  # a copy, since PyTorch takes no reversed or read-only array
            array = self.library.from_numpy(array.copy("K").view(storage_type(name))).view(torch_type(name))
        return array.to(self._device)

    def asnumpy(self, array: Any) -> NDArray[Any]:
        return tensor_bits(array).view(numpy_type(type_name(array.dtype)))

    def upload(self, host: NDArray[Any]) -> Memory:
        tensor = self.asarray(host)
        return tensor, tensor.data_ptr()


_cupy_place, _torch_place = functools.cache(CupyPlace), functools.cache(TorchPlace)


def describe_cupy(array: Any) -> tuple[int, Spec]:
    memory, dtype = array.data, array.dtype
    size = dtype.itemsize
    strides = tuple([stride // size for stride in array.strides])
    return memory.ptr, Spec(
        type_name(dtype), array.shape, strides, _cupy_place(memory.device_id), not memory.ptr & 15
    )


def describe_tensor(tensor: Any) -> tuple[int, Spec]:
    address, place = tensor.data_ptr(), _torch_place(tensor.get_device())
    return address, Spec(
        type_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), place, not address & 15
    )


def list_devices() -> list[str]:
    return [f"cuda:{index}" for index in range(count_devices())]


def find_place(name: str, tensor: bool) -> Place:
    """A PyTorch tensor stays one. Others become CuPy's if it is installed. "cuda" is the current card."""
    match, known = re.fullmatch(r"cuda(?::(\d+))?", name), list_devices()
    if not match or int(match[1] or 0) >= len(known):
        raise ValueError(f"device {name!r} was not found; NVIDIA devices here: {', '.join(known) or 'none'}")
    if tensor or (not find_spec("cupy") and find_spec("torch")):
        return _torch_place(int(match[1] or importlib.import_module("torch").cuda.current_device()))
    if not find_spec("cupy"):
        raise ImportError(f"arrays on {name} need CuPy or PyTorch: install dparrays with its `cuda` extra")
    return _cupy_place(int(match[1] or importlib.import_module("cupy").cuda.runtime.getDevice()))
