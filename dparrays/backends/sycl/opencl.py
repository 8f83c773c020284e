"""OpenCL's C library, on the device and context beneath a dpctl queue."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import dpctl

from .library import SYCL

IN_CALLING_THREAD = 1 << 31  # a queue's property, from cl_intel_exec_by_local_thread
_BINARY_SIZES, _BINARIES = 0x1165, 0x1166  # what to ask of a program
_HEADER_WORDS, _OP_EXT_INST, _FMA, _MAD = 5, 12, 26, 42  # of SPIR-V, and of its OpenCL instructions

dpctl.get_platforms()  # SYCL must open its own loader first: the system's would not find the CPU driver
_slow, _quick = ctypes.CDLL("libOpenCL.so.1"), ctypes.PyDLL("libOpenCL.so.1")  # as in `library`


def _function(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(library, f"cl{name}")
    function.restype, function.argtypes = result, arguments or None
    return function


_from_spirv = _function(_slow, "CreateProgramWithIL", c_void_p, c_void_p, c_char_p, c_size_t, c_void_p)
_from_binary = _function(_slow, "CreateProgramWithBinary", c_void_p)
_build = _function(_slow, "BuildProgram", c_int, c_void_p, c_uint, *[c_void_p] * 4)
_program_info = _function(_slow, "GetProgramInfo", c_int, c_void_p, c_uint, c_size_t, c_void_p, c_void_p)
new_kernel = _function(_quick, "CreateKernel", c_void_p, c_void_p, c_char_p, c_void_p)
set_argument = _function(_quick, "SetKernelArg", c_int, c_void_p, c_uint, c_size_t, c_void_p)
# As plain host memory. Set as USM, a pointer would tie the kernel to one allocation, which may be freed.
set_pointer = _function(_quick, "SetKernelArgSVMPointer", c_int, c_void_p, c_uint, c_void_p)
new_queue = _function(_slow, "CreateCommandQueue", c_void_p, c_void_p, c_void_p, c_uint64, c_void_p)
enqueue = _function(_quick, "EnqueueNDRangeKernel", c_int)
execute = _function(_slow, "EnqueueNDRangeKernel", c_int)  # for a queue that runs it at once
finish = _function(_slow, "Finish", c_int)
release_program = _function(_quick, "ReleaseProgram", c_int, c_void_p)
release_kernel = _function(_quick, "ReleaseKernel", c_int, c_void_p)


def _native(kind: str, wrapper: Any) -> c_void_p:
    """As `sycl::get_native` does."""
    function = getattr(SYCL, f"_ZNK4sycl3_V1{len(kind)}{kind}9getNativeEv")
    function.restype = c_void_p
    return c_void_p(function(c_void_p(wrapper.addressof_ref())))


def _processor() -> tuple[str, bool]:
    """All that the driver's machine code depends on, beside its version; and whether it may use FMA."""
    with open("/proc/cpuinfo") as lines:
        features = next(line for line in lines if line.startswith("flags"))
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    has_fma = "fma" in features.split() and "corei7" not in os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", "")
    return hashlib.sha256(f"{features} {settings}".encode()).hexdigest()[:16], has_fma


def unfused(spirv: bytes) -> bytes:
    """With `mad`, which may round twice, for `fma`: without the instruction, that is 300 times as slow."""
    words, at = array("I", spirv), _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if opcode == _OP_EXT_INST and words[at + 4] == _FMA:
            words[at + 4] = _MAD
        at += length
    return words.tobytes()


class Device:
    def __init__(self, context: Any, device: Any) -> None:
        self.context, self.handle = _native("context", context), _native("device", device)
        processor, self.has_fma = _processor()
        self.name, self.compiler = device.name, f"{device.name} {device.driver_version} {processor}"

    def compile(self, spirv: bytes) -> int | None:
        return self._built(_from_spirv(self.context, spirv, len(spirv), None))

    def load(self, code: bytes) -> int | None:
        """From the `machine_code` of an earlier program."""
        sizes, codes = byref(c_size_t(len(code))), byref(c_char_p(code))
        return self._built(_from_binary(self.context, 1, byref(self.handle), sizes, codes, None, None))

    def _built(self, program: int | None) -> int | None:
        if program and _build(program, 1, byref(self.handle), None, None, None):
            release_program(program)
            return None
        return program


def machine_code(program: int) -> bytes:
    """Empty if its context has several devices."""
    size = c_size_t()
    if _program_info(program, _BINARY_SIZES, 8, byref(size), None):
        return b""
    code = ctypes.create_string_buffer(size.value)
    return b"" if _program_info(program, _BINARIES, 8, byref(ctypes.pointer(code)), None) else code.raw


device_of = functools.cache(Device)
