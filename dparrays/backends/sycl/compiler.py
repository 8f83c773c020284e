"""Python to SPIR-V with `numba_dpex.kernel`. Imported only when the cache lacks a kernel."""

from __future__ import annotations

import importlib

from numba.core import types

from ...plan import Launch
from ..cache import Binary
from ..lowering.bridge import Bridge
from ..lowering.emitter import Target
from ..lowering.types import argument_type
from . import dpex
from .emitter import SpirvEmitter

_dpex = dpex.load()
_target = importlib.import_module("numba_dpex.core.descriptor").dpex_kernel_target
_item = importlib.import_module("numba_dpex.core.types.kernel_api.index_space_ids").NdItemType(1)
_bridge = Bridge(_target, SpirvEmitter, _dpex.device_func)


def compile_kernel(launch: Launch) -> Binary:
    _bridge.target = Target(launch.real, launch.index_bits)
    signature = types.void(_item, *map(argument_type, (*launch.arguments, launch.sizes)))
    compiled = _dpex.kernel(_bridge.translate(launch.kernel)).get_compile_result(signature)
    module = compiled.kernel_device_ir_module
    return Binary(module.kernel_name, module.kernel_bitcode)
