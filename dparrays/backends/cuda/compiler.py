"""Python to PTX with numba-cuda. It needs no GPU, and is imported only when the cache lacks a kernel."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 still refers to it; NumPy 2.5 dropped it

from numba import cuda
from numba.core import types
from numba.core.datamodel import models
from numba.cuda import descriptor, dispatcher, extending

from ...plan import Launch
from ..cache import Binary
from ..lowering.bridge import Bridge
from ..lowering.emitter import I32, I64, Target
from ..lowering.types import argument_type
from .emitter import PtxEmitter

CAPABILITY = (8, 0)  # the oldest with asynchronous copies; the driver compiles PTX for the card it has


class ItemType(types.Type):  # type: ignore[misc]
    """SYCL's item and its group. It holds nothing, so it is no argument of the PTX kernel."""


def _define_id(name: str, formula: Callable[[Any, Callable[[str], Any]], Any]) -> None:
    def lower(_context: Any, builder: Any, _signature: Any, _codes: Any) -> Any:
        emitter = PtxEmitter(builder, _bridge.target)
        return formula(
            builder, lambda r: builder.zext(emitter.call(f"llvm.nvvm.read.ptx.sreg.{r}.x", I32, []), I64)
        )

    read = extending.intrinsic(lambda _context: (types.int64(), lower))
    extending.overload_method(ItemType, name)(lambda item, dimension: lambda item, dimension: read())


_target = descriptor.cuda_target
_target.target_context.data_model_manager.register(
    ItemType, functools.partial(models.StructModel, members=[])
)
_bridge = Bridge(_target, PtxEmitter, cuda.jit(device=True, forceinline=True))
_define_id("get_local_id", lambda _, read: read("tid"))
_define_id("get_group_id", lambda _, read: read("ctaid"))
_define_id("get_global_id", lambda b, read: b.add(b.mul(read("ctaid"), read("ntid")), read("tid")))
_define_id("get_global_range", lambda b, read: b.mul(read("nctaid"), read("ntid")))
extending.overload_method(ItemType, "get_group")(lambda item: lambda item: item)


def compile_kernel(launch: Launch) -> Binary:
    _bridge.target, PtxEmitter.local_bytes = Target(launch.real, launch.index_bits), 0
    signature = types.void(ItemType("Item"), *map(argument_type, (*launch.arguments, launch.sizes)))
    # Typing a device function asks the current GPU what it can do, and would make it current.
    ask, dispatcher.get_current_device = dispatcher.get_current_device, _imagined_device
    try:
        bounds = launch.group_size, launch.resident_groups
        ptx, _ = cuda.compile_ptx(
            _bridge.translate(launch.kernel), signature, cc=CAPABILITY, launch_bounds=bounds
        )
    finally:
        dispatcher.get_current_device = ask
    name = launch.kernel.body.__name__
    (mangled,) = re.findall(r"\.entry (\S+)\(", ptx)
    return Binary(name, ptx.replace(mangled, name).encode(), PtxEmitter.local_bytes)


def _imagined_device() -> Any:
    return SimpleNamespace(compute_capability=CAPABILITY)
