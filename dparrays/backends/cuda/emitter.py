"""The primitives of `lang` that are particular to PTX."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from llvmlite import ir
from numba.core import cgutils

from ...dtypes import HALF_TYPES
from ...language import MemoryScope, Number, Pointer, Vec
from ...language.complaints import Complaint
from ..lowering.emitter import Emitter
from ..lowering.target import I32, I64
from .hopper import HopperInstructions

_F32, _VOID = ir.FloatType(), ir.VoidType()
_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
)
_UNPACK = {
    "float16": "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }",
    "bfloat16": "{ .reg .b32 word; mov.b32 word, $2; shl.b32 $0, word, 16; and.b32 $1, word, 0xffff0000; }",
}
_IDS = {"local_id": "tid", "group_id": "ctaid", "group_size": "ntid", "groups": "nctaid"}
_PACK = {"float16": "cvt.rn.f16x2.f32 $0, $2, $1;", "bfloat16": "cvt.rn.bf16x2.f32 $0, $2, $1;"}
_GRID_BARRIER = """{
.reg .pred early;
.reg .s32 seen;
red.release.gpu.global.add.s32 [$0], 1;
again: ld.acquire.gpu.global.s32 seen, [$0];
sub.s32 seen, seen, $1;
setp.lt.s32 early, seen, 0;
@early bra again;
}"""


def _is_chunk(kind: Any) -> bool:
    return kind in (ir.VectorType(I32, 4), ir.VectorType(_F32, 4))


class PtxEmitter(Emitter):
    aligned_vectors = True
    sub_group_size = 32
    local_bytes: ClassVar[int] = 0  # that the kernel being compiled has asked for

    @property
    def hopper(self) -> HopperInstructions:
        return HopperInstructions(self)

    def call(self, name: str, result: Any, codes: Sequence[Any]) -> Any:
        signature = ir.FunctionType(result, [code.type for code in codes])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), codes)

    def _asm(self, result: Any, text: str, constraints: str, codes: Sequence[Any] = ()) -> Any:
        signature = ir.FunctionType(result, [code.type for code in codes])
        return self.builder.asm(signature, text, constraints, codes, side_effect=True)

    def _by_lane(self, function: Callable[..., Any], *arguments: Number) -> Vec:
        values = self.unify(*arguments, kind="real")
        lanes = ([value[lane].code for value in values] for lane in range(values[0].lanes))
        return self.join([Vec(function(*codes), "real", 1) for codes in lanes])

    def _call_by_lane(self, name: str, *arguments: Number) -> Vec:
        return self._by_lane(lambda *codes: self.call(name, codes[0].type, codes), *arguments)

    @property
    def _single(self) -> bool:
        return self.target.real == "float32"

    def builtin(self, name: str, *arguments: Number) -> Vec:
        return self._call_by_lane(f"__nv_{name}{'f' * self._single}", *arguments)

    def binary(self, name: str, left: Number, right: Number) -> Vec:
        if name == "mul" and self.unify(left, right)[0].kind == "real":  # this one is never fused with a sum
            return self._call_by_lane(f"llvm.nvvm.mul.rn.{'f' if self._single else 'd'}", left, right)
        return super().binary(name, left, right)

    def fast_exp(self, value: Vec) -> Vec:
        if not self._single:
            return super().fast_exp(value)
        return self._call_by_lane("llvm.nvvm.ex2.approx.ftz.f", value * math.log2(math.e))

    def fast_divide(self, a: Number, b: Number) -> Vec:
        if not self._single:
            return super().fast_divide(a, b)
        signature = ir.FunctionType(_F32, [_F32])
        return a * self._by_lane(
            lambda code: self.builder.asm(signature, "rcp.approx.ftz.f32 $0, $1;", "=f,f", [code], False), b
        )

    def load(self, pointer: Pointer, lanes: int) -> Vec:
        if pointer.dtype not in HALF_TYPES or lanes == 1 or self.target.public:
            return super().load(pointer, lanes)
        # NVVM would split a vector of halves into several accesses, so they move as words.
        builder, (address, alignment), singles = self.builder, self._word_access(pointer, lanes), []
        words = self.read(address, alignment, pointer.streaming)
        signature = ir.FunctionType(ir.LiteralStructType([_F32] * 2), [I32])
        for word in range(lanes // 2):
            code = builder.extract_element(words, I32(word))
            pair = builder.asm(signature, _UNPACK[pointer.dtype], "=f,=f,r", [code], False)
            singles += [builder.extract_value(pair, half) for half in range(2)]
        return self.join([Vec(self.recast(s, "float32", self.target.real, 1), "real", 1) for s in singles])

    def store(self, pointer: Pointer, value: Number) -> None:
        if (
            pointer.dtype not in HALF_TYPES
            or not isinstance(value, Vec)
            or value.lanes == 1
            or self.target.public
        ):
            super().store(pointer, value)
            return
        address, alignment = self._word_access(pointer, value.lanes)
        words, signature = ir.Constant(address.type.pointee, ir.Undefined), ir.FunctionType(I32, [_F32] * 2)
        for word in range(value.lanes // 2):
            pair = [self.recast(value[2 * word + i].code, self.target.real, "float32", 1) for i in (0, 1)]
            packed = self.builder.asm(signature, _PACK[pointer.dtype], "=r,f,f", pair, False)
            words = self.builder.insert_element(words, packed, I32(word))
        self.write(words, address, alignment, pointer.streaming)

    def _word_access(self, pointer: Pointer, lanes: int) -> tuple[Any, int]:
        address, alignment = self.access(pointer, lanes)
        words = ir.VectorType(I32, lanes // 2).as_pointer(address.type.addrspace)
        return self.builder.bitcast(address, words), alignment

    def read(self, address: Any, alignment: int, streaming: bool) -> Any:
        if not (streaming and _is_chunk(address.type.pointee)):
            return super().read(address, alignment, streaming)
        builder = self.builder
        signature = ir.FunctionType(ir.LiteralStructType([I32] * 4), [I64])
        text = "ld.global.cs.v4.b32 {$0,$1,$2,$3}, [$4];"
        words = builder.asm(signature, text, "=r,=r,=r,=r,l", [builder.ptrtoint(address, I64)], False)
        chunk = self.join([Vec(builder.extract_value(words, i), "index", 1) for i in range(4)])
        return builder.bitcast(chunk.code, address.type.pointee)

    def write(self, code: Any, address: Any, alignment: int, streaming: bool) -> None:
        if not (streaming and _is_chunk(code.type)):
            super().write(code, address, alignment, streaming)
            return
        chunk = Vec(self.builder.bitcast(code, ir.VectorType(I32, 4)), "index", 4)
        codes = [self.builder.ptrtoint(address, I64), *(chunk[i].code for i in range(4))]
        self._asm(_VOID, "st.global.cs.v4.b32 [$0], {$1,$2,$3,$4};", "l,r,r,r,r,~{memory}", codes)

    def complain(self, complaint: Complaint, value: Number) -> None:
        """Where nobody will read a report, as C's `assert` does."""
        is_read = self.builder.icmp_unsigned("!=", self.exactly(complaint.report)[1], I64(0))
        with self.builder.if_else(is_read) as (reporting, asserting):
            with reporting:
                super().complain(complaint, value)
            with asserting:
                rule, file, function = (self._text(text) for text in (complaint.rule, "dparrays", "kernel"))
                self.call("__assertfail", _VOID, [rule, file, I32(0), function, I64(1)])

    def _text(self, text: str) -> Any:
        characters = cgutils.make_bytearray(text.encode() + b"\0")
        variable = cgutils.add_global_variable(self.builder.module, characters.type, "text", addrspace=1)
        variable.linkage, variable.global_constant, variable.initializer = "internal", True, characters
        return self.builder.addrspacecast(self.builder.gep(variable, [I32(0)] * 2), cgutils.voidptr_t)

    def prefetch(self, pointer: Pointer) -> None:
        self._asm(_VOID, "prefetch.global.L2 [$0];", "l", [self.builder.ptrtoint(pointer.code, I64)])

    def multiply_high(self, a: Any, b: Any) -> Any:
        return self.call("llvm.nvvm.mulhi.ui", I32, [a, b])

    def local_memory(self, size: int) -> Pointer:
        PtxEmitter.local_bytes = size  # given at launch, since a declared size may not pass 48 KiB
        variable = self.local_variable(0)
        variable.linkage = "external"
        return self.carve(Pointer(variable, "", "local"), 0, self.target.real)

    def read_id(self, name: str) -> Any:
        return self.builder.zext(self.call(f"llvm.nvvm.read.ptx.sreg.{_IDS[name]}.x", I32, []), I64)

    def barrier(self, fences_global: bool) -> None:
        self.call("llvm.nvvm.barrier0", _VOID, [])

    def fence(self, scope: MemoryScope) -> None:
        reach = {MemoryScope.SYSTEM: "sys", MemoryScope.DEVICE: "gl"}.get(scope, "cta")
        self.call(f"llvm.nvvm.membar.{reach}", _VOID, [])

    def shuffle_word(self, word: Any, rank: Any) -> Any:
        result, by_rank = ir.LiteralStructType([I32, ir.IntType(1)]), I32(0)
        codes = [I32(-1), by_rank, word, rank, I32(31)]
        return self.builder.extract_value(self.call("llvm.nvvm.shfl.sync.i32", result, codes), 0)

    def read_atomically(self, address: Any) -> Any:
        kind, space = address.type.pointee, "shared" if address.type.addrspace == 3 else "global"
        text = f"ld.relaxed.gpu.{space}.b{kind.width} $0, [$1];"
        return self._asm(
            kind, text, f"={'r' if kind == I32 else 'l'},l,~{{memory}}", [self.builder.ptrtoint(address, I64)]
        )

    def add_float(self, address: Any, operand: Any) -> Any:
        bits, letter = (32, "f") if operand.type == _F32 else (64, "d")
        text = f"atom.{'shared' if address.type.addrspace == 3 else 'global'}.add.f{bits} $0, [$1], $2;"
        codes = [self.builder.ptrtoint(address, I64), operand]
        return self._asm(operand.type, text, f"={letter},l,{letter},~{{memory}}", codes)

    def _local_address(self, pointer: Pointer) -> Any:
        return self.builder.ptrtoint(pointer.code, I32)

    def start_copy(self, target: Pointer, source: Pointer, wanted: Number) -> None:
        size = self.builder.select(self.convert(wanted, "mask", 1).code, I32(16), I32(0))
        codes = self._local_address(target), self.builder.ptrtoint(source.code, I64), size
        self._asm(_VOID, "cp.async.cg.shared.global [$0], [$1], 16, $2;", "r,l,r,~{memory}", codes)

    def commit_copies(self) -> None:
        self._asm(_VOID, "cp.async.commit_group;", "~{memory}")

    def await_copies(self, pending: int) -> None:
        self._asm(_VOID, f"cp.async.wait_group {pending};", "~{memory}")

    def grid_barrier(self, counter: Pointer, arrivals: Number) -> None:
        target = self.resize(self.convert(arrivals, "index", 1).code, I32)
        self._asm(_VOID, _GRID_BARRIER, "l,r,~{memory}", [self.builder.ptrtoint(counter.code, I64), target])

    def load_fragments(self, row: Pointer, transposed: bool) -> tuple[Vec, ...]:
        text = "ldmatrix.sync.aligned.m8n8.x4" + ".trans" * transposed + ".shared.b16 {$0,$1,$2,$3}, [$4];"
        words = self._asm(ir.LiteralStructType([I32] * 4), text, "=r,=r,=r,=r,r", [self._local_address(row)])
        return tuple(Vec(self.builder.extract_value(words, i), "fragment", 1) for i in range(4))

    def mma(self, dtype: str, a: Sequence[Vec], b: Sequence[Vec], total: Vec) -> Vec:
        codes = [value.code for value in (*a, *b, *(total[lane] for lane in range(4)))]
        text, kinds = _MMA, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
        if dtype == "bfloat16":
            text = _MMA.replace(".f16", ".bf16")
        elif dtype == "float64":
            text = _MMA.replace("k16", "k8").replace("f32", "f64").replace("f16", "f64")
            kinds = "=d," * 4 + ",".join("d" * 10)
        sums = self._asm(ir.LiteralStructType([codes[-1].type] * 4), text, kinds, codes)
        return self.join([Vec(self.builder.extract_value(sums, i), "real", 1) for i in range(4)])
