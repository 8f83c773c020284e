"""dpctl's C library. Unlike its Python API it takes any address, and lets threads run while it builds."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import dpctl

INT64, POINTER = 6, 10  # from DPCTLKernelArgType
COMPLETE = 3  # from DPCTLSyclEventStatusType

_PATH = str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so"))
_slow, _quick = ctypes.CDLL(_PATH), ctypes.PyDLL(_PATH)  # the second keeps the interpreter's lock
SYCL = _quick  # a library's handle also finds the symbols of those that it needs


def _function(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(library, f"DPCTL{name}")
    function.restype, function.argtypes = result, arguments or None
    return function


build = _function(
    _slow, "KernelBundle_CreateFromSpirv", c_void_p, c_void_p, c_void_p, c_char_p, c_size_t, c_char_p
)
find_kernel = _function(_slow, "KernelBundle_GetKernel", c_void_p, c_void_p, c_char_p)
release_bundle = _function(_quick, "KernelBundle_Delete", None, c_void_p)
release_kernel = _function(_quick, "Kernel_Delete", None, c_void_p)
submit = _function(_slow, "Queue_SubmitNDRange", c_void_p)
wait = _function(_slow, "Event_Wait", None, c_void_p)
status = _function(_quick, "Event_GetCommandExecutionStatus", c_int, c_void_p)
release_event = _function(_quick, "Event_Delete", None, c_void_p)
