"""Python to PTX with numba-cuda. It needs no GPU, and is imported only when the cache lacks a kernel."""

from __future__ import annotations

import importlib
import re

from ...layout import Tensor
from ...planning.launch import Launch
from ..cache import Binary
from ..lowering import shortcuts
from ..lowering.bridge import Bridge
from ..lowering.writes import written_arguments
from . import patches, tensor_maps
from .emitter import PtxEmitter

CAPABILITY = (8, 0)  # the oldest with asynchronous copies; the linker compiles PTX for the card at hand
# ptxas forgets that these two wrap around at -32768, so they are done in 32 bits and cut.
_SHORT_SIGN_CHANGE = re.compile(r"\b(abs|neg)\.s16\s+(%\w+), (%\w+);")
_IN_32_BITS = r"{ .reg .s32 wide; cvt.s32.s16 wide, \3; \1.s32 wide, wide; cvt.s16.s32 \2, wide; }"

_cuda = patches.load()
_target = importlib.import_module("numba.cuda.descriptor").cuda_target
_bridge = Bridge(_target, PtxEmitter, _cuda.jit(device=True, forceinline=True))


def compile_kernel(launch: Launch) -> Binary:
    PtxEmitter.local_bytes, bounds = 0, (launch.group_limit or launch.group_size, launch.resident_groups)
    with (
        _bridge.compiling(launch) as (function, signature),
        patches.imagined_card(CAPABILITY),
        patches.numbas_errors_caught(),
        shortcuts.taken("numba.cuda.core"),
    ):
        ptx, _ = _cuda.compile_ptx(function, signature, cc=CAPABILITY, launch_bounds=bounds)
    name = launch.kernel.origin.__name__.encode("ascii", "replace").decode()
    name = re.sub(r"\W", "_", name)  # for profilers to show
    (mangled,) = re.findall(r"\.entry (\S+)\(", ptx)
    ptx = tensor_maps.declare(_SHORT_SIGN_CHANGE.sub(_IN_32_BITS, ptx).replace(mangled, name), launch)
    pointers = {f"{name}_param_{i}": i for i, leaf in enumerate(launch.leaves) if isinstance(leaf, Tensor)}
    written = written_arguments(ptx, pointers) if launch.public else 0
    return Binary(name, ptx.encode(), PtxEmitter.local_bytes, written)
