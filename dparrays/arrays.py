"""The arrays that calls take: where they lie, how they move, and frozen weights."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from . import backends
from .backends.place import Memory, Place, Spec
from .dtypes import FLOAT_TYPES, address_of, numpy_type, storage_type, tensor_bits, torch_type, type_name
from .layout import Shape, dense_strides
from .problems import INT8_BLOCK

if TYPE_CHECKING:
    from numpy.typing import NDArray

_USM_TYPES = ("device", "shared", "host")
serial_numbers = itertools.count()
unchanging: weakref.WeakValueDictionary[str, Any] = (
    weakref.WeakValueDictionary()
)  # by the names of their contents


class Frozen:
    """A snapshot of a weight, made by `freeze`."""

    def __init__(self, bits: NDArray[Any], dtype: str) -> None:
        self._bits = np.array(bits, storage_type(dtype), order="C")
        self._bits.flags.writeable = False
        address, spec = _describe_host(self._bits)
        self._describe(address, spec._replace(dtype=dtype, frozen=True))

    def _describe(self, address: int, spec: Spec) -> None:
        self._description = address, spec
        self._name = f"frozen {next(serial_numbers)}"
        unchanging[self._name] = self
        self._forms: dict[tuple[Hashable, str], Memory] = {}  # by device and recipe

    @property
    def shape(self) -> Shape:
        return self._description[1].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(self._description[1].dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(host_bits(self).view(self.dtype), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self._bits, self._description[1].dtype)

    def __repr__(self) -> str:
        return f"Frozen(shape={self.shape}, dtype={self._description[1].dtype})"

    def _transposed(self) -> Frozen:
        """A view, which shares its memory."""
        view = object.__new__(Frozen)
        view._bits, (address, spec) = self._bits.T, self._description
        view._describe(address, spec._replace(shape=spec.shape[::-1], strides=spec.strides[::-1]))
        view._forms = self._forms  # uploads keep the order of memory
        return view


class Int8Frozen(Frozen):
    """A matrix of floats of type `dtype`: `values[i, j] * scales[i, j // INT8_BLOCK]`.

    Products read those two `parts`. To all else it is a host array out of reach, widened for each call.
    """

    def __init__(self, values: NDArray[Any], scales: NDArray[Any], dtype: str) -> None:
        if values.ndim != 2 or scales.shape != (len(values), -(-values.shape[1] // INT8_BLOCK)):
            raise ValueError(f"scales of shape {scales.shape} do not suit values of shape {values.shape}")
        self.parts = Frozen(values, "int8"), Frozen(scales, type_name(scales.dtype))
        self._describe(0, Spec(dtype, values.shape, dense_strides(values.shape), None, True, False, False))

    @functools.cached_property
    def transposed_parts(self) -> tuple[Frozen, ...]:
        return tuple(part._transposed() for part in self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Int8Frozen, (*map(host_bits, self.parts), self._description[1].dtype)

    def __repr__(self) -> str:
        return f"Frozen(shape={self.shape}, dtype={self._description[1].dtype}, kept as int8)"

    def _widened(self) -> NDArray[Any]:
        (values, scales), dtype = map(host_bits, self.parts), self._description[1].dtype
        reals: NDArray[Any] = values * _spread(scales, values.shape[1])
        if dtype != "bfloat16":
            return reals.astype(dtype, copy=False)
        bits = reals.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)  # ties go to even


def _spread(scales: NDArray[Any], inputs: int) -> NDArray[Any]:
    return np.repeat(scales, INT8_BLOCK, axis=1)[:, :inputs]


def _describe_host(array: NDArray[Any]) -> tuple[int, Spec]:
    address, flags = address_of(array), array.flags
    return address, _host_spec(
        array.dtype, array.shape, array.strides, not address & 15, flags.writeable, flags.aligned
    )


@functools.lru_cache(maxsize=1024)
def _host_spec(
    dtype: np.dtype[Any], shape: Shape, byte_strides: Shape, aligned: bool, writable: bool, whole: bool
) -> Spec:
    strides = tuple(stride // (dtype.itemsize or 1) for stride in byte_strides)
    whole = whole and not any(
        stride % (dtype.itemsize or 1) for stride, n in zip(byte_strides, shape, strict=True) if n > 1
    )
    return Spec(type_name(dtype), shape, strides, None, aligned, writable, whole and dtype.isnative)


class LazyTensorError(TypeError):
    """PyTorch has yet to negate it, conjugate it or fill it with zeros. Its `clone()` is plain."""


def _describe_tensor(tensor: Any) -> tuple[int, Spec]:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "a tensor requires a gradient, which this function would not record: call the one in "
            "dparrays.torch instead, or detach the tensor, or use torch.no_grad()"
        )
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:
        raise TypeError("tensors must be plain ones, not sparse, nested or transformed") from None
    if tensor.is_neg() or tensor.is_conj() or (not address and tensor._is_zerotensor()):
        raise LazyTensorError("this tensor's memory does not hold its values yet: pass its clone()")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"tensors must be plain ones on the CPU or a CUDA device, not on {tensor.device}")
    if not address and tensor.numel():
        raise TypeError(f"tensors must be plain ones, but this {type(tensor).__name__} has no memory")
    if tensor.is_cuda:
        return cast("tuple[int, Spec]", _cuda_tensor_describer()(tensor))
    return address, _tensor_spec(tensor.dtype, tensor.shape, strides, address & 15)


@functools.lru_cache(maxsize=1024)
def _tensor_spec(dtype: Any, shape: Shape, strides: Shape, misalignment: int) -> Spec:
    regular = misalignment % dtype.itemsize == 0
    return Spec(
        type_name(dtype), tuple(shape), strides, None, not misalignment, True, regular, host_tensor=True
    )


def note_write(array: Any) -> None:
    """Tells autograd, which may have saved a tensor's old values."""
    if DESCRIBERS[type(array)] is _describe_tensor:
        sys.modules["torch"].autograd.graph.increment_version(array)


def _is_masked(kind: type) -> bool:
    return "numpy.ma" in sys.modules and issubclass(kind, np.ma.MaskedArray)


def _refuse_mask(_array: Any) -> NoReturn:
    raise TypeError("a masked array's hidden values would count: pass its filled() values instead")


def refuse_masks(value: Any) -> None:
    """NumPy drops the mask of an array that it converts, even inside lists."""
    if _is_masked(type(value)):
        _refuse_mask(value)
    if isinstance(value, (list, tuple)):
        for member in value:
            if not isinstance(member, (int, float)):
                refuse_masks(member)


@functools.cache
def _cuda_tensor_describer() -> Any:
    return backends.cuda_arrays().describe_tensor


class _Describers(dict[type, "backends.Describer | None"]):
    def __missing__(self, kind: type) -> backends.Describer | None:
        if issubclass(kind, np.ndarray):
            self[kind] = _refuse_mask if _is_masked(kind) else _describe_host
        else:
            self[kind] = (
                _describe_tensor if "torch" in backends.library_of(kind) else backends.find_describer(kind)
            )
        return self[kind]


DESCRIBERS = _Describers(dict.fromkeys((Frozen, Int8Frozen), lambda frozen: frozen._description))


class _Readers(dict[type, "backends.Describer | None"]):
    def __missing__(self, kind: type) -> backends.Describer | None:
        return self.setdefault(kind, getattr(DESCRIBERS[kind], "for_reading", DESCRIBERS[kind]))


READERS = _Readers()  # quicker describers, for arrays that will not be written


def from_list(name: str, value: object, integers: bool = False) -> NDArray[Any]:
    """A small operand that was given as nested lists."""
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(f"{name} must be an array or a list, not {type(value).__name__}")
    refuse_masks(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length") from None
    if integers:
        return array if array.size else array.astype(np.int64)
    return array.astype(np.float64) if array.dtype.kind in "iu" else array


def asnumpy(a: Any) -> NDArray[Any]:
    """`a` as a NumPy array. A device array is copied to the host.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.asnumpy(dpa.asarray([1, 2]))
    array([1, 2])
    """
    if "torch" in backends.library_of(type(a)):
        return tensor_bits(a, lasting=True).view(numpy_type(type_name(a.dtype)))
    refuse_masks(a)
    place = _place_of(a)
    return place.asnumpy(a) if place else np.asarray(a)


def host_bits(a: Any) -> NDArray[Any]:
    """Like `asnumpy`, but with bfloat16 as integers, which needs no further package."""
    if isinstance(a, Frozen):
        return a._widened() if isinstance(a, Int8Frozen) else a._bits
    if "torch" in backends.library_of(type(a)):
        return tensor_bits(a)
    host = asnumpy(a)
    return host.view(np.uint16) if type_name(host.dtype) == "bfloat16" else host


def host_reals(a: Any, dtype: str) -> NDArray[Any]:
    """An array of this type on the host, as float64 if it is that, and otherwise as float32."""
    bits = host_bits(a)
    if dtype == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.astype("float64" if dtype == "float64" else "float32", copy=False)


def _place_of(a: Any) -> Place | None:
    describe = DESCRIBERS[type(a)]
    try:
        return describe(a)[1].place if describe else None
    except LazyTensorError:
        return _place_of(a.new_empty(0))


def asarray(a: Any, device: Any = None, *, dtype: Any = None, usm_type: str | None = None) -> Any:
    """`a` as a device array, copied only if it is not yet on that device with that `dtype` and `usm_type`.

    `device` is a dpctl filter string such as "cpu" or "level_zero:gpu:0", a dpctl device or queue, or
    "cuda:0", which gives a CuPy array (a PyTorch tensor if CuPy is not installed).
    By default a device array stays where it is, and anything else goes to the default device.
    `usm_type` is "device", "shared" or "host", for dpnp arrays.

    >>> import numpy as np, dparrays as dpa
    >>> x = dpa.asarray(np.ones(3, "uint8"), dtype="float32")
    >>> dpa.asarray(x) is x
    True
    """
    name, current = None if dtype is None else _number_type("dtype", dtype), _place_of(a)
    tensor = "torch" in backends.library_of(type(a))
    if current and device is None and usm_type is None and name in (None, type_name(a.dtype)):
        return a
    place = current if current and device is None else backends.find_place(device, tensor=tensor)
    if usm_type is not None and usm_type not in _USM_TYPES:
        error = ValueError if isinstance(usm_type, str) else TypeError
        raise error(f"usm_type must be one of {', '.join(map(repr, _USM_TYPES))}, not {usm_type!r}")
    if usm_type is not None and not hasattr(place, "usm_type"):
        raise ValueError(f"usm_type is for dpnp arrays, which {place.label} does not have")
    if name == "float64" and not place.info.has_float64:
        raise TypeError(f"dtype is float64, which {place.label} lacks: use float32")
    if tensor and name:
        a = a.to(torch_type(name))
    if place.takes_tensors and tensor:
        return place.asarray(a)
    if type(current) is not type(place):
        a = host_bits(a).view(numpy_type(type_name(a.dtype))) if tensor else asnumpy(a)
        own = _number_type("a", a.dtype)
        a = a.astype(numpy_type(name or own), copy=False)
    elif name == "bfloat16" and not place.has_bfloat16:
        raise TypeError(f"dtype is bfloat16, which arrays on {place.label} cannot have")
    elif name:
        a = sys.modules["dpnp" if hasattr(place, "usm_type") else "cupy"].asarray(a, dtype=numpy_type(name))
    return place.asarray(a, usm_type) if usm_type else place.asarray(a)  # type: ignore[call-arg]


def _number_type(argument: str, dtype: Any) -> str:
    try:
        name = type_name(dtype)
        if storage_type(name).kind in "biufc":
            return name
    except TypeError:
        pass
    raise TypeError(f"{argument} must {'hold' if argument == 'a' else 'be a type of'} numbers, not {dtype}")


def devices() -> list[Any]:
    """The devices that dparrays can run on. `asarray` takes any of them.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.asarray(np.ones(3, "float32"), dpa.devices()[0]).shape
    (3,)
    """
    return backends.list_devices()


def weight_mode(name: str, value: object) -> str | None:
    """How weights are to be kept: None, as they are, or "int8"."""
    if value is not None and not (isinstance(value, str) and value == "int8"):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be None or 'int8', not {value!r}")
    return value


def _as_int8(weight: NDArray[Any], dtype: str) -> Int8Frozen | None:
    """As `kernels/linear/int8.py` rounds it on a device. No scale stands for NaN or infinity."""
    largest = np.maximum.reduceat(np.abs(weight), range(0, weight.shape[1], INT8_BLOCK), axis=1)
    limits = np.finfo(weight.dtype)
    if not largest.max() < limits.max / 2:
        return None
    with np.errstate(under="ignore"):
        scales = np.maximum(largest / 127, limits.tiny)
        values = np.rint(weight / _spread(scales, weight.shape[1]))
    return Int8Frozen(values, scales * (largest > 0), dtype)


def freeze(weight: Any, mode: str | None = None) -> Frozen:
    """A snapshot of `weight` that serves as any weight argument, on any device.

    Tuned kernels rearrange their weights on every call, but keep the rearranged forms of a frozen
    one. Later changes to `weight` do not reach the snapshot.

    With `mode="int8"`, a matrix is kept as int8, with a scale for each 64 elements of a row. That takes
    0.27 of float32's memory. Other arrays, and matrices with NaN or infinity, stay as they are.

    >>> import numpy as np, dparrays as dpa
    >>> weight = dpa.freeze(np.array([[[1.0, 10.0]]]))
    >>> dpa.conv(np.array([[[1.0, 2.0, 3.0]]]), weight)
    array([[[21., 32.]]])
    >>> dpa.linear(np.ones(2), dpa.freeze([[127.0, 2.3]], "int8"))
    array([129.])
    """
    narrows = weight_mode("mode", mode)
    if isinstance(weight, Int8Frozen if narrows else Frozen):
        return weight
    if not DESCRIBERS[type(weight)]:
        weight = from_list("weight", weight)
    dtype = weight._description[1].dtype if isinstance(weight, Frozen) else type_name(weight.dtype)
    if dtype.removeprefix("u").startswith("int"):
        dtype = "float64"
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"weight must be one of {', '.join(FLOAT_TYPES)} or integers, not {dtype}")
    if narrows and len(weight.shape) == 2 and 0 not in weight.shape:
        return _as_int8(host_reals(weight, dtype), dtype) or freeze(weight)
    return weight if isinstance(weight, Frozen) else Frozen(host_bits(weight), dtype)
