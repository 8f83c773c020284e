"""The primitives of `lang._hopper` as PTX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from ...language import Number, Pointer, Vec
from ...language._hopper import Matrix, Split
from ..lowering.target import I32, I64
from .tensor_maps import PARAMETER

if TYPE_CHECKING:
    from .emitter import PtxEmitter

_F32 = ir.FloatType()
_CONSTRAINTS = {I32: "r", I64: "l", _F32: "f"}
_PRODUCTS = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16", "float32": "k8.f32.tf32.tf32"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_LARGEST_BFLOAT16 = "0f7F7F0000"
_AWAIT_PHASE = """{
.reg .pred ended;
again: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1;
@!ended bra again;
}"""
_COPY_BOX = """cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes
    [$1], [map, {$7, $6, $5, $4, $3}], [$2];"""
_COPY_BULK = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"


class HopperInstructions:
    def __init__(self, emitter: PtxEmitter) -> None:
        self.emitter, self.builder = emitter, emitter.builder

    def _code(self, operand: Pointer | Number) -> Any:
        """Integers and local addresses have 32 bits."""
        if isinstance(operand, Pointer):
            return self.builder.ptrtoint(operand.code, I32 if operand.space == "local" else I64)
        return self.emitter.resize(self.emitter.convert(operand, "index", 1).code, I32)

    def _run(self, text: str, *operands: Pointer | Number) -> None:
        codes = [self._code(operand) for operand in operands]
        constraints = ",".join([*(_CONSTRAINTS[code.type] for code in codes), "~{memory}"])
        self.builder.asm(
            ir.FunctionType(ir.VoidType(), [c.type for c in codes]), text, constraints, codes, True
        )

    def _compute(self, text: str, result: Any, *codes: Any) -> Any:
        constraints = ",".join(["=" + _CONSTRAINTS[result], *(_CONSTRAINTS[code.type] for code in codes)])
        return self.builder.asm(
            ir.FunctionType(result, [c.type for c in codes]), text, constraints, codes, False
        )

    def init_mbarrier(self, mbarrier: Pointer, arrivals: Number) -> None:
        self._run("mbarrier.init.shared::cta.b64 [$0], $1;", mbarrier, arrivals)

    def publish(self) -> None:
        self._run("fence.proxy.async.shared::cta;")

    def arrive(self, mbarrier: Pointer) -> None:
        self._run("mbarrier.arrive.shared::cta.b64 _, [$0];", mbarrier)

    def arrive_expecting(self, mbarrier: Pointer, size: Number) -> None:
        self._run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", mbarrier, size)

    def await_phase(self, mbarrier: Pointer, parity: Number) -> None:
        self._run(_AWAIT_PHASE, mbarrier, parity)

    def meet(self, manner: str, number: Number, items: int) -> None:
        self._run(f"bar.{manner} $0, {items};", number)

    def start_box_copy(
        self, target: Pointer, tensor_map: Pointer, corner: Sequence[Number], mbarrier: Pointer
    ) -> None:
        self._run(_with_map(_COPY_BOX), tensor_map, target, mbarrier, *corner)

    def start_bulk_copy(self, target: Pointer, source: Pointer, size: Number, mbarrier: Pointer) -> None:
        self._run(_COPY_BULK, target, source, size, mbarrier)

    def prefetch_map(self, tensor_map: Pointer) -> None:
        self._run(_with_map("prefetch.tensormap [map];"), tensor_map)

    def set_registers(self, direction: str, count: int) -> None:
        self._run(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")

    def fresh(self, index: Number) -> Vec:
        code = self.builder.asm(
            ir.FunctionType(I32, [I32]), "mov.b32 $0, $1;", "=r,r", [self._code(index)], True
        )
        return Vec(self.builder.zext(code, self.emitter.element("index", 1)), "index", 1)

    def commit_wgmmas(self) -> None:
        self._run("wgmma.commit_group.sync.aligned;")

    def in_place(
        self, text: str, vectors: Sequence[Vec], *others: Any, reads: bool = True
    ) -> tuple[Vec, ...]:
        """The vectors are tied to the results, which keeps them in their registers and orders their uses."""
        count = 4 * len(vectors)
        held = [vector[lane].code for vector in vectors for lane in range(4)] if reads else []
        inputs = [*map(str, range(len(held))), *(_CONSTRAINTS[code.type] for code in others)]
        constraints, codes = ",".join([*["=f"] * count, *inputs, "~{memory}"]), [*held, *others]
        signature = ir.FunctionType(ir.LiteralStructType([_F32] * count), [code.type for code in codes])
        results = self.builder.asm(signature, text, constraints, codes, True)
        lanes = [Vec(self.builder.extract_value(results, i), "real", 1) for i in range(count)]
        return tuple(self.emitter.join(lanes[first : first + 4]) for first in range(0, count, 4))

    def begin_wgmmas(self, totals: Sequence[Vec], fragments: Sequence[Vec]) -> tuple[Vec, ...]:
        """Fragments become integers before the fence. After it, even that move would need another."""
        words = [self.builder.bitcast(vector[lane].code, I32) for vector in fragments for lane in range(4)]
        signature = ir.FunctionType(I32, [I32])
        pinned = [self.builder.asm(signature, "", "=r,0", [word], True) for word in words]
        lanes = [Vec(self.builder.bitcast(word, _F32), "real", 1) for word in pinned]
        totals = self.in_place("", totals) if totals else ()
        self._run("wgmma.fence.sync.aligned;")
        return *totals, *(self.emitter.join(lanes[first : first + 4]) for first in range(0, len(lanes), 4))

    def await_wgmmas(self, totals: Sequence[Vec], pending: int) -> tuple[Vec, ...]:
        """LLVM may copy what it ties, and a copy before the wait would serialize every `wgmma`."""
        self._run(f"wgmma.wait_group.sync.aligned {pending};")
        return self.in_place("", totals)

    def _descriptor(self, matrix: Matrix) -> Any:
        """Addresses and pitches count 16 bytes."""
        builder, pitch = self.builder, matrix.transposed_pitch
        start = builder.lshr(self._code(matrix.start), I32(4))
        low = builder.add(start, self._code((matrix.skip >> 4) + ((16 if pitch is None else pitch) << 12)))
        high = 8 * matrix.row_bytes >> 4 | _SWIZZLE_MODES[matrix.row_bytes] << 30
        return self._compute(f"mov.b64 $0, {{$1, {high}}};", I64, low)

    def wgmma(
        self, dtype: str, a: Matrix | Vec, b: Matrix, totals: Sequence[Vec], adds: bool
    ) -> tuple[Vec, ...]:
        count, matrices = 4 * len(totals), [m for m in (a, b) if isinstance(m, Matrix)]
        fragments = [] if isinstance(a, Matrix) else [self.builder.bitcast(a[i].code, I32) for i in range(4)]
        codes = [*fragments, *map(self._descriptor, matrices)]
        *left, right = (f"${count * (1 + adds) + i}" for i in range(len(codes)))
        operands = [_braced([f"${i}" for i in range(count)]), _braced(left) if fragments else left[0], right]
        flags = [adds, True, True]  # and neither operand is negated
        if dtype != "float32":
            flags += [matrix.transposed_pitch is not None for matrix in matrices]
        name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}{_PRODUCTS[dtype]}"
        operands += [f"{flag:d}" for flag in flags]
        return self.in_place(f"{name} {', '.join(operands)};", totals, *codes, reads=adds)

    def round_to_tf32(self, value: Vec) -> Vec:
        return self._word("cvt.rn.tf32.f32 $0, $1;", value)

    def split_tf32(self, value: Vec) -> Split:
        whole = Vec(self.builder.bitcast(value.code, _F32), "real", 1)
        text = f"min.xorsign.abs.f32 $0, $1, {_LARGEST_BFLOAT16};"
        capped = Vec(self._compute(text, _F32, whole.code), "real", 1)
        high = self.round_to_tf32(capped)
        return Split(capped, high, whole - high)

    def half_pair(self, dtype: str, first: Vec, second: Vec) -> Vec:
        return self._word(f"cvt.rn.{'b' * (dtype == 'bfloat16')}f16x2.f32 $0, $2, $1;", first, second)

    def exp2(self, value: Vec) -> Vec:
        codes = (self._compute("ex2.approx.ftz.f32 $0, $1;", _F32, value[i].code) for i in range(value.lanes))
        return self.emitter.join([Vec(code, "real", 1) for code in codes])

    def _word(self, text: str, *values: Vec) -> Vec:
        word = self._compute(text, I32, *(value.code for value in values))
        return Vec(self.builder.bitcast(word, _F32), "real", 1)


def _with_map(text: str) -> str:
    """In place of an address, the first operand says where a map lies within the parameter."""
    return f"{{ .reg .b64 map; cvta.param.u64 map, {PARAMETER}; add.u64 map, map, $0; {text} }}"


def _braced(registers: Sequence[str]) -> str:
    return "{" + ",".join(registers) + "}"
