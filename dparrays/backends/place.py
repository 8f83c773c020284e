"""What the rest of the library asks of a backend."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..layout import Shape
from ..planning import threads
from ..planning.launch import Launch
from ..planning.plan import DeviceInfo
from . import pool
from .cache import Binary

if TYPE_CHECKING:
    from numpy.typing import NDArray

Memory = tuple[Any, int]  # an object that keeps memory alive, and its address
Slot = tuple[int, int]  # which of a call's addresses a kernel argument is, and a byte offset
Bound = tuple[Launch, Sequence[Slot]]
Runner = Callable[[Sequence[int]], None]

_idle_host_blocks: deque[Memory] = deque(maxlen=16)


class Spec(NamedTuple):
    """All that a plan may depend on of one array."""

    dtype: str
    shape: Shape
    strides: Shape
    place: Place | None  # None on the host
    aligned: bool  # to 16 bytes
    writable: bool = True
    regular: bool = True  # aligned to its elements, and in the machine's byte order
    frozen: bool = False
    host_tensor: bool = False  # PyTorch's, on the CPU


def host_view(address: int, spec: Spec) -> NDArray[Any]:
    """Shows NumPy an array on the CPU device, which must not be empty. It does not keep the array alive."""
    kind = np.dtype(spec.dtype)
    strides = tuple(stride * kind.itemsize for stride in spec.strides)
    layout = {"shape": spec.shape, "strides": strides, "typestr": kind.str}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))


@functools.lru_cache(64)
def _limited(info: DeviceInfo, cores: int) -> DeviceInfo:
    return replace(info, compute_units=cores, limited=True)


class Place(ABC):
    """One kind of array on one device."""

    info: DeviceInfo
    label: str
    device: Hashable  # equal for places whose arrays may meet in a call
    loader: Hashable = None  # what `loaded` files its kernels under
    reads_host_memory: bool
    capacity: int  # bytes, like the next
    largest_array: int
    cores = 0  # of a CPU
    has_bfloat16 = False
    takes_tensors = False  # PyTorch's
    runs_library = True  # whether its arrays' library has NumPy's functions, and they work there
    asynchronous = False  # whether launches return before their kernels have run
    weaves = False  # whether it has `bind_between`, which spares a wait between two runners

    def allowed_part(self) -> DeviceInfo:
        """The device with only the CPU cores that this thread's calls may use."""
        limited = self.info.kind == "cpu" and threads.allowed() < self.cores
        return _limited(self.info, threads.allowed()) if limited else self.info

    @abstractmethod
    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Memory:
        """A new dense array."""

    @abstractmethod
    def asarray(self, array: Any) -> Any:
        """A host array, or an array of this backend, as an array of this place."""

    @abstractmethod
    def asnumpy(self, array: Any) -> NDArray[Any]: ...

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """`size` bytes that only kernels use."""

    @abstractmethod
    def upload(self, host: NDArray[Any]) -> Memory:
        """The contents of a C-contiguous array, where kernels can read them."""

    @abstractmethod
    def download(self, memory: Memory, host: NDArray[Any]) -> None:
        """Fill a C-contiguous array from allocated or uploaded memory."""

    @abstractmethod
    def clear(self, memory: Memory, size: int) -> None:
        """Zero the first `size` bytes of allocated memory, before the next launches."""

    @property
    def small_bytes(self) -> int:
        """The size of the block that `borrow_small` gives, or 0 if there is none."""
        return 256 << 10 if self.reads_host_memory else 0

    def borrow_small(self) -> tuple[Memory, deque[Memory]]:
        """Scratch for one run, and where to put it back. Asking the pool takes a fifth of a small call."""
        try:
            return _idle_host_blocks.pop(), _idle_host_blocks
        except IndexError:
            return pool.host_memory(self.small_bytes), _idle_host_blocks

    def allocate_lasting(self, size: int) -> Memory:
        """Like `allocate`, for memory that outlives the call. Any stream may use it."""
        return self.allocate(size)

    def upload_lasting(self, host: NDArray[Any]) -> Memory:
        """Likewise for `upload`."""
        return self.upload(host)

    @abstractmethod
    def bind(self, launches: Sequence[Bound], held: object = None, others: Sequence[Place] = ()) -> Runner:
        """Compile or load the kernels. The result launches them in order, given the call's addresses.

        `held` is kept for as long as they may run. They are also ordered with the work of the `others`.
        """

    def bind_repeated(self, launches: Sequence[Bound], held: object = None) -> Runner:
        """Like `bind`, for many launches that will mostly run on the same addresses."""
        return self.bind(launches, held)

    def bind_checked(self, launches: Sequence[Bound], held: object = None) -> Runner:
        """Like `bind_repeated`, but a kernel's complaint is raised even if that takes a wait."""
        return self.bind_repeated(launches, held)

    def bind_between(self, fixed: Runner, launches: Sequence[Bound], is_new: Iterable[bool]) -> Runner:
        """One runner for these launches and those of the `fixed` one, in the order that the flags give."""
        raise NotImplementedError("it needs `weaves`")

    def compile(self, launch: Launch) -> Binary:
        """Put one kernel in the disk cache. It must not touch the device, as a forked child may call it."""
        return Binary("", b"")

    def load(self, launch: Launch) -> None:  # noqa: B027
        """Compile or load one kernel ahead of `bind`. Part of that may go on in the background."""

    @abstractmethod
    def synchronize(self) -> None:
        """Return when all launches so far have ended."""

    def event(self) -> Any:
        """Its `wait` method returns when all launches so far have ended."""
        return SimpleNamespace(wait=self.synchronize)

    @abstractmethod
    def await_operands(self, on_device: bool) -> None:
        """Order the next launches after the caller's queued work, if any operand is `on_device`."""
