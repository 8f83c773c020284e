"""A launch's PTX, and its machine code for one kind of card. Neither needs a GPU.

A driver refuses PTX from an NVVM newer than itself, but runs a cubin from any release of its major version.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from cuda import pathfinder
from cuda.bindings import nvjitlink, nvvm

from ...planning.launch import Launch
from .. import cache

_MODULE = b"""
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32\
-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
module asm "%b"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""
_AWAIT_PREDECESSOR = b"griddepcontrol.wait;"
# Only a small launch lets the next one in: beside a large one, that would crowd onto whatever units are free.
_ADMIT_SUCCESSOR = (
    b"{ .reg .b32 groups, items; .reg .pred is_small; mov.u32 groups, %nctaid.x; mov.u32 items, %ntid.x; "
    b"mul.lo.u32 items, groups, items; setp.lt.u32 is_small, items, 65536; "
    b"@is_small griddepcontrol.launch_dependents; }"
)
_SMALL_LOCAL_BYTES = 32 << 10
_HARMLESS = rb"ld\.param|prefetch|mov|cvta?|add|sub|mul|mad|min|max|neg|shl|shr|and|or|xor|not|bfe|setp|selp"
_PROLOGUE = re.compile(rb"\.entry [^{]*\{(?:\s+|//.*|(?:\.reg|\.local|%b)\b[^;]*;)*" % _HARMLESS)


class Linked(NamedTuple):
    cubin: bytes
    report: str  # of ptxas: registers, spills, and what it could not do


@functools.cache
def _compiler() -> str:
    """NVVM tells only its IR's version, and may come from a wheel or a toolkit, so its file stands for it."""
    file = os.stat(pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path)
    packages = cache.toolchain("ptx", "numba", "llvmlite", "numba-cuda")
    return f"{packages} nvvm={file.st_size}@{int(file.st_mtime)}"


def fetch_ptx(launch: Launch) -> cache.Binary:
    def compile_kernel(launch: Launch) -> cache.Binary:
        from . import compiler

        return compiler.compile_kernel(launch)

    return cache.fetch(launch, _compiler(), compile_kernel)


def starts_early(architecture: str) -> bool:
    """Whether kernels may start while the one before is still running."""
    return int(architecture.removeprefix("sm_").rstrip("a")) >= 90


def awaiting(ptx: cache.Binary) -> bytes:
    """It works out its indices, and may prefetch, before it waits for the kernel before."""
    wait = _AWAIT_PREDECESSOR + _ADMIT_SUCCESSOR * (ptx.local_bytes <= _SMALL_LOCAL_BYTES)
    return _PROLOGUE.sub(lambda prologue: prologue[0] + wait, ptx.code, count=1)


def fetch_cubin(launch: Launch, architecture: str) -> cache.Binary:
    """`architecture` is a name such as "sm_80" or "sm_90a"."""

    def compile_kernel(launch: Launch) -> cache.Binary:
        ptx = fetch_ptx(launch)
        code = awaiting(ptx) if starts_early(architecture) else ptx.code
        return ptx._replace(code=link(code, architecture).cubin)

    linker = "nvjitlink={}.{}".format(*nvjitlink.version())
    return cache.fetch(
        launch,
        f"{architecture} {linker} {_AWAIT_PREDECESSOR + _ADMIT_SUCCESSOR!r} from {_compiler()}",
        compile_kernel,
    )


def _as_whole_program(ptx: bytes) -> bytes:
    """PTX as the assembly of an otherwise empty module for link-time optimization.

    nvJitLink takes plain PTX for a part of a program, and so a division for a call of outside code. Then it
    would ignore `setmaxnreg`, and wait after each `wgmma`, which makes some kernels twenty times as slow.
    """
    body = ptx.partition(b".address_size 64")[2].replace(b'"', b"\\22").replace(b"\n", b"\\0A")
    module, program = _MODULE % body, nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, module, len(module), "kernel")
        nvvm.compile_program(program, 2, ["-arch=compute_80", "-gen-lto"])
        return _read(nvvm.get_compiled_result_size, nvvm.get_compiled_result, program)
    finally:
        nvvm.destroy_program(program)


def _read(size: Callable[[int], int], fill: Callable[[int, bytearray], None], handle: int) -> bytes:
    fill(handle, buffer := bytearray(size(handle)))
    return bytes(buffer)


def link(ptx: bytes, architecture: str) -> Linked:
    options, module = [f"-arch={architecture}", "-lto", "-Xptxas=-v", "-no-cache"], _as_whole_program(ptx)
    handle = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.LTOIR, module, len(module), "kernel")
        nvjitlink.complete(handle)
        cubin = _read(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin, handle)
        return Linked(cubin, _read(nvjitlink.get_info_log_size, nvjitlink.get_info_log, handle).decode())
    except nvjitlink.nvJitLinkError as error:
        log = _read(nvjitlink.get_error_log_size, nvjitlink.get_error_log, handle)
        reason = log.rstrip(b"\0\n").decode() or error
        raise RuntimeError(f"nvJitLink could not build a kernel for {architecture}: {reason}") from None
    finally:
        nvjitlink.destroy(handle)
