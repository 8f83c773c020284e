"""Python to SPIR-V with `numba_dpex.kernel`. Imported only when the cache lacks a kernel."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types

from ...planning.launch import Launch
from ..cache import Binary
from ..lowering import shortcuts
from ..lowering.bridge import Bridge
from ..lowering.target import ADDRESS_SPACES, I32, I64, Target
from ..lowering.variables import Builder
from ..lowering.writes import written_arguments
from . import patches
from .cpu_intrinsics import CpuEmitter, restore_names
from .emitter import SUB_GROUP_SIZE, SpirvEmitter
from .rewrites import rewritten

_ENTRY = "dparrays_kernel"
_TRIPLE = "spirv64v1.4-unknown-unknown"
_BOUND, _HEADER_WORDS, _OP_TYPES, _OP_LABEL = 3, 5, range(19, 39), 248  # of SPIR-V
_EMIT_ELSEWHERE = f"""
import sys
sys.path[:] = sys.argv[1:]
import llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("{_TRIPLE}").create_target_machine(opt=0, codemodel="default")
sys.stdout.buffer.write(machine.emit_object(llvm.parse_bitcode(sys.stdin.buffer.read())))
"""
# The driver optimises what it gets. These only clear away what Numba leaves, which it is slow to read.
_PASSES = (
    "always_inliner global_dead_code_eliminate sroa instruction_combine simplify_cfg sroa aggressive_dce"
)


def _emitter(context: Any, builder: Any, target: Target) -> SpirvEmitter:
    return (CpuEmitter if target.cpu_only else SpirvEmitter)(context, builder, target)


def _from_word(builder: Any, word: Any, kind: Any) -> Any:
    if isinstance(kind, ir.PointerType):
        return word if word.type == kind else builder.inttoptr(word, kind)
    return builder.bitcast(builder.trunc(word, I32) if kind == ir.FloatType() else word, kind)


def _entry_module(description: Any, text: str) -> Any:
    """The entry point. It takes pointers and 64-bit words, or for a `cpu` kernel the address of them all."""
    context, in_block = _dpex.target.target_context, _bridge.target.cpu_only
    module, packer = context.create_module("entry"), context.get_arg_packer(description.argtypes)
    kinds = [kind if isinstance(kind, ir.PointerType) else I64 for kind in packer.argument_types]
    kinds += [I64] * _bridge.target.folded  # the number of work-groups
    block = [I64.as_pointer(ADDRESS_SPACES["global"])]
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), block if in_block else kinds), _ENTRY)
    entry.calling_convention = "spir_kernel"
    # The CPU driver's own vectoriser crashes on large explicit-vector kernels; this hint stops it.
    if not _bridge.target.public or re.search(r"<\d+ x ", text):
        hint = ir.Constant(ir.VectorType(ir.FloatType(), 8), ir.Undefined)
        entry.set_metadata("vec_type_hint", module.add_metadata([hint, I32(0)]))
    if "sub_group_shuffle" in text:
        entry.set_metadata("intel_reqd_sub_group_size", module.add_metadata([I32(SUB_GROUP_SIZE)]))
    builder, words = Builder(entry.append_basic_block()), entry.args
    if in_block:
        words = [builder.load(builder.gep(entry.args[0], [I64(i)])) for i in range(len(kinds))]
    codes = [_from_word(builder, *pair) for pair in zip(words, packer.argument_types, strict=False)]
    body = context.declare_function(module, description)
    arguments = packer.from_arguments(builder, codes)
    run = functools.partial(
        context.call_conv.call_function, builder, body, types.void, description.argtypes, arguments
    )
    if _bridge.target.folded:
        _emitter(context, builder, _bridge.target).for_each_group(words[-1], run)
    else:
        run()
    builder.ret_void()
    builder.drop_unused()
    return llvm.parse_assembly(
        str(module).replace(", !intel_reqd", " !intel_reqd")
    )  # llvmlite adds the comma


def _linked(library: Any, description: Any) -> Any:
    """With its entry point and each of its helpers, which are linked only here."""
    library._ensure_finalized()
    libraries, module = [library], library.final_module.clone()
    for caller in libraries:
        libraries += [each for each in dict.fromkeys(caller._linking_libraries) if each not in libraries]
    for helper in libraries[1:]:
        module.link_in(helper.final_module, preserve=True)
    module.link_in(_entry_module(description, str(module)))
    module.triple = _TRIPLE
    for function in module.functions:
        if not function.is_declaration and function.name != _ENTRY:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"
            if "addrspace(3)" in str(
                variable.type
            ):  # PoCL knows local memory by the name that Clang gives it
                variable.name = f"{_ENTRY}.{variable.name}"
    return module


def _has_distinct_ids(code: bytes) -> bool:
    """Whether blocks, types and values each have an id of their own, below the header's bound."""
    words, at, ids, types = memoryview(code).cast("I"), _HEADER_WORDS, [], set()
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if opcode == _OP_LABEL or opcode in _OP_TYPES:
            ids.append(words[at + 1])
            types.update(ids[-1:] * (opcode != _OP_LABEL))
        elif length > 2 and words[at + 1] in types:  # a value's id follows its type's
            ids.append(words[at + 2])
        at += length
    return len(set(ids)) == len(ids) and max(ids) < words[_BOUND]


def _simplified(library: Any, description: Any) -> tuple[Any, Any]:
    """With its entry point, and a new machine for it: one that has been used before crashes."""
    linked, passes = _linked(library, description), llvm.create_new_module_pass_manager()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(opt=0, codemodel="default")
    for name in _PASSES.split():
        getattr(passes, f"add_{name}_pass")()
    passes.run(linked, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    llvm.NewPassManager._dispose(passes)  # llvmlite's own `close` does nothing
    return rewritten(linked), machine


def _written(entry: Any) -> int:
    pointers = {f"%{given.name}": i for i, given in enumerate(entry.arguments) if given.type.is_pointer}
    return written_arguments(str(entry), pointers)


def _to_spirv(library: Any, description: Any) -> Binary:
    """LLVM remembers the ids of blocks by their function's address, even after the function is gone.

    That is LLVM's issue 160613. One kernel in thousands lands on an old address and gets stale ids, which
    would crash the driver. A new process, which has no old addresses, then makes it again.
    """
    linked, machine = _simplified(library, description)
    written = _written(linked.get_function(_ENTRY)) if _bridge.target.public else 0
    code = machine.emit_object(linked)
    if not _has_distinct_ids(code):
        bitcode = _simplified(library, description)[0].as_bitcode()
        command = [sys.executable, "-c", _EMIT_ELSEWHERE, *sys.path]
        code = subprocess.run(command, input=bitcode, stdout=subprocess.PIPE, check=True).stdout
        if not _has_distinct_ids(code):
            raise RuntimeError(f"LLVM wrote invalid SPIR-V for {description.qualname}, in a new process too")
    return Binary(_ENTRY, restore_names(code), written=written)


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
_dpex = patches.load(_to_spirv)
_bridge = Bridge(_dpex.target, _emitter, _dpex.device_func)


def compile_kernel(launch: Launch) -> Binary:
    with _bridge.compiling(launch) as (function, signature), shortcuts.taken("numba.core"):
        binary: Binary = _dpex.kernel(function).get_compile_result(signature).kernel_device_ir_module
    return binary
