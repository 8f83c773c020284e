"""Plans the launches of each node, as a call of its operation would."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ..backends.place import Place, Spec
from ..dtypes import FLOAT_TYPES
from ..kernels.blocks.fused import POSITIONS, Fused
from ..kernels.elementwise import IMPLEMENTATIONS
from ..layout import Shape, Tensor, memory_order
from ..planning import selector
from ..planning.plan import ALIGNMENT, COUNTERS, SCRATCH, TABLES, Plan, Variable, round_up
from ..scalars.formulas import Scalar, copying, describe, operations, parametrized
from .builder import Graph
from .expressions import as_activation
from .nodes import Assembly, Elementwise, Foreign, Node, Operation, Positions, Value, View, dense, real_type
from .steps import Call, Launches, Lowered, Placed, Spot, digest, spot
from .storage import Storage, coincide, is_whole, may_overlap
from .views import same_layout


def lower(graph: Graph, unaligned: Collection[int] = ()) -> Lowered:
    """`unaligned` lists the inputs that do not start on a multiple of 16 bytes."""
    return _Lowering(graph).run(unaligned)


def _title(name: str, tensor: Tensor) -> str:
    return f"{name} {tensor.dtype}{list(tensor.shape)}"


def _spec(x: Tensor | None, place: Place | None, frozen: bool) -> Spec | None:
    if x is None:
        return None
    return Spec(x.dtype, x.shape, x.strides, place, x.aligned and not spot(x)[1] & 15, frozen=frozen)


def _constants(node: Node) -> Sequence[Value]:
    return node.outputs if node.is_constant else ()


@contextlib.contextmanager
def _forced_among(kernels: Sequence[selector.Implementation]) -> Iterator[None]:
    """`use_kernel` holds for those of a graph's operations that have such a kernel."""
    state, forced = selector.thread_state, selector.thread_state.forced
    state.forced = forced if any(k.answers_to(forced) for k in kernels) else None
    try:
        yield
    finally:
        state.forced = forced


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.place, self.lowered = graph, graph.place, Lowered()
        self.storage = Storage(graph, self.lowered.sizes)
        self.contents = {f"input {i}": graph.contents[x] for i, x in enumerate(graph.inputs) if x.constant}

    def run(self, unaligned: Collection[int]) -> Lowered:
        storage, lowered = self.storage, self.lowered
        for i, value in enumerate(self.graph.inputs):
            tensor = replace(value.layout, buffer=f"input {i}", aligned=i not in unaligned)
            lowered.inputs.append(storage.assign(value, tensor))
        storage.writable |= {storage[x].buffer for x in self.graph.overwritten.values()}
        for storage.now, node in enumerate(self.graph.nodes):
            getattr(self, f"_lower_{type(node).__name__.lower()}")(node)
        storage.now += 1
        self._settle_outputs()
        return lowered

    def _lower_view(self, node: View) -> None:
        (x,), (y,) = node.inputs, node.outputs
        source = self.storage[x]
        view = node.look.of(source) or node.look.of(self._copied(source, dense(x.dtype, x.shape), x.is_fixed))
        assert view
        self.storage.assign(y, view)

    def _lower_positions(self, node: Positions) -> None:
        self.storage.assign(node.outputs[0], node.outputs[0].layout.but(buffer=POSITIONS))

    def _lower_elementwise(self, node: Elementwise) -> None:
        operands = [self.storage[x] for x in node.inputs]
        results = [self.storage.place(y, operands, operands) for y in node.outputs]
        real = node.real or "float32"
        formula, parameters = parametrized(node.formula, lambda *typed: self._variable(*typed, real))
        plan, is_copy = self._plan(real), not operations(formula)
        kernel = self._plan_fused(Fused(formula, parameters, operands, results), plan)
        title = _title("copy" if is_copy else "element-wise", results[0])
        self._commit(title, kernel, plan, _constants(node), () if is_copy else (describe(formula),))

    def _lower_assembly(self, node: Assembly) -> None:
        storage, (y,), sources = self.storage, node.outputs, [self.storage[x] for x in node.inputs]
        if node.overlaps and (evicted := storage.evictions(node.inputs[0])) is not None:
            for x in evicted:
                storage.assign(x, self._copied(storage[x], dense(x.dtype, x.shape, memory_order(x.layout))))
            whole, part = storage.assign(y, sources[0]), storage[node.inputs[1]]
            target = node.regions[1].of(whole)
            is_apart = coincide(part, target) or not may_overlap(part, target)
            sources[1] = part if is_apart else self._copied(part, dense(part.dtype, part.shape))
        else:
            whole = storage.place(y)
        plan, kernel, moved = self._plan(real_type(whole.dtype)), "", 0
        for source, region in zip(sources, node.regions, strict=True):
            if not coincide(source, target := region.of(whole)):
                kernel, moved = self._copy(plan, source, target), moved + 1
        note = (f"{len(node.inputs) - moved} parts written in place",) * (moved < len(node.inputs))
        self._commit(_title("concatenate", whole), kernel, plan, _constants(node), note)

    def _lower_operation(self, node: Operation) -> None:
        storage, declaration, options = self.storage, node.declaration, dict(node.options)
        tensors = {name: self._stored(x) for name, x in node.operands.items()}
        values = dict(zip(node.results, node.outputs, strict=True))
        real = real_type(tensors["x"].dtype)
        if node.epilogue:
            options["activation"] = as_activation(node.epilogue, lambda *typed: self._variable(*typed, real))
        if "out" in values and "out" in declaration.operands:
            reusable = [tensors[name] for name in declaration.operation.roles.in_place if name in tensors]
            tensors["out"] = storage.place(values["out"], reusable, list(tensors.values()))
        place = None if self.graph.on_host else self.place
        frozen = {name for name, x in node.operands.items() if x.constant and not node.is_constant}
        specs = [_spec(tensors.get(name), place, name in frozen) for name in declaration.operands]
        with _forced_among(declaration.operation.implementations):
            call, kernel = declaration.operation.plan(
                specs, tuple(options[name] for name in declaration.options)
            )
        for name, staged in call.staged.items():
            tensors[name] = self._copied(tensors[name], staged.tensor, node.is_constant)
        for name, result in call.results.items():
            tensors[name] = storage.assign(values[name], storage.fresh(result.tensor))
        notes = (*node.folded, *([describe(node.epilogue)] if node.epilogue else []))
        title = _title(node.name, storage[node.outputs[0]])
        self._commit(title, kernel, call.plan, _constants(node), notes, tensors)

    def _lower_foreign(self, node: Foreign) -> None:
        operands = [
            self._arranged(self._stored(x), strides)
            for x, strides in zip(node.inputs, node.wanted, strict=True)
        ]
        names = (f"foreign {self.storage.now} {i}" for i in range(len(node.outputs)))
        results = [
            self.storage.assign(y, replace(y.layout, buffer=name))
            for y, name in zip(node.outputs, names, strict=True)
        ]
        self.lowered.steps.append(Call(node, operands, results))

    def _settle_outputs(self) -> None:
        """Unless it is only saved, each ends up as a buffer of its own, which a run allocates and returns."""
        graph, settled, taken = self.graph, dict[object, Tensor](), set[str]()
        for i, (value, strides) in enumerate(zip(graph.outputs, graph.output_strides, strict=True)):
            tensor = self.storage[value]
            wanted = tensor if strides is None else replace(tensor, strides=strides)
            size = self.lowered.sizes.get(tensor.buffer, -1)
            is_made = size > 0 and not value.constant and tensor.buffer not in taken
            if i in graph.saved and is_made and min(tensor.strides, default=0) >= 0:
                self.lowered.saved.add(tensor.buffer)
                settled[i] = tensor
            elif i not in graph.overwritten:
                is_own = (
                    is_whole(tensor, size) and not value.constant and tensor.buffer not in self.lowered.saved
                )
                is_own |= isinstance(value.node, Foreign)
                if not is_own or tensor.buffer in taken or not same_layout(tensor, wanted.strides):
                    exact = wanted.is_dense(memory_order(wanted))
                    wanted = self._copied(
                        tensor, wanted if exact else dense(value.dtype, value.shape, memory_order(wanted))
                    )
                taken.add(wanted.buffer)
                settled[i] = wanted
        self.lowered.outputs = [settled.get(i) for i in range(len(graph.outputs))]
        targets = {self.storage[argument].buffer for argument in graph.overwritten.values()}
        moves = [(self.storage[graph.outputs[i]], self.storage[x]) for i, x in graph.overwritten.items()]
        moves = [  # arguments are overwritten one by one, so none may be the source of another
            (self._copied(x, dense(x.dtype, x.shape, memory_order(y))) if x.buffer in targets else x, y)
            for x, y in moves
            if not coincide(x, y)
        ]
        for source, target in moves:
            plan = self._plan(real_type(target.dtype))
            self._commit(_title("copy", target), self._copy(plan, source, target), plan)

    def _stored(self, x: Value) -> Tensor:
        tensor = self.storage[x]
        return (
            self._copied(tensor, dense(x.dtype, x.shape), x.is_fixed)
            if tensor.buffer == POSITIONS
            else tensor
        )

    def _arranged(self, x: Tensor, strides: Shape) -> Tensor:
        wanted = replace(x, strides=strides)
        if (
            same_layout(x, strides) and x.buffer not in self.lowered.makers
        ):  # constants are no library's arrays
            return wanted
        return self._copied(x, dense(x.dtype, x.shape, memory_order(wanted)))

    def _copied(self, x: Tensor, layout: Tensor, constant: bool = False) -> Tensor:
        value = Value(layout, constant=constant)
        y, plan = self.storage.place(value), self._plan(real_type(x.dtype))
        self._commit(_title("copy", y), self._copy(plan, x, y), plan, [value] * constant)
        return self.storage[value]

    def _copy(self, plan: Plan, x: Tensor, y: Tensor) -> str:
        return self._plan_fused(
            Fused(copying("real" if x.dtype in FLOAT_TYPES else x.dtype), (), [x], [y]), plan
        )

    def _plan_fused(self, problem: Fused, plan: Plan) -> str:
        with _forced_among(IMPLEMENTATIONS):
            name = selector.choose(
                "element-wise", IMPLEMENTATIONS, problem, plan.device, self.place.label
            ).chosen
        if problem.results[0].size:
            next(k for k in IMPLEMENTATIONS if k.name == name).fill(problem, plan)
        return name

    def _plan(self, real: str) -> Plan:
        return Plan(self.place.allowed_part(), real)

    def _variable(self, scalar: Scalar, dtype: str, real: str) -> Variable:
        variable = Variable(f"scalar {len(self.lowered.variables)}")
        self.lowered.variables[variable] = scalar, dtype, real
        return variable

    def _commit(
        self,
        title: str,
        kernel: str,
        plan: Plan,
        once: Sequence[Value] = (),
        notes: tuple[str, ...] = (),
        tensors: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Adds a plan's launches. If they make constants, `once` lists them."""
        lowered, storage, tensors = self.lowered, self.storage, tensors or {}
        starts: dict[str, Spot] = {name: spot(tensor) for name, tensor in tensors.items()}
        starts |= {TABLES: (TABLES, len(lowered.tables)), COUNTERS: (COUNTERS, lowered.counter_bytes)}
        starts[SCRATCH] = storage.buffer(plan.scratch_bytes), 0
        lowered.tables += plan.tables
        lowered.counter_bytes += round_up(4 * plan.counter_count, ALIGNMENT)
        for packing in plan.packings:
            source = tensors[packing.source]
            contents = self.contents.get(source.buffer, source.buffer)
            name = f"packed {digest((), [packing.key, contents, source.offset, source.strides])}"
            starts[packing.packed.buffer] = name, 0
            lowered.sizes[name] = packing.packed.size * packing.packed.itemsize
            lowered.makers[name] = Launches(
                title, kernel, [Placed.of(each, starts) for each in packing.launches]
            )
        if once:
            self._name_constants(once, plan, starts)
        step = Launches(title, kernel, [Placed.of(each, starts) for each in plan.launches], notes)
        if once:
            lowered.makers |= {storage[value].buffer: step for value in once}
        elif step.placed:
            lowered.steps.append(step)

    def _name_constants(self, values: Sequence[Value], plan: Plan, starts: dict[str, Spot]) -> None:
        """By how they are made, so that the programs for other sizes find them again."""
        own = self.contents | {self.storage[value].buffer: f"result {i}" for i, value in enumerate(values)}
        spots = (
            Placed.of(each, starts | {n: (n, 0) for n in (SCRATCH, TABLES, COUNTERS)}).spots
            for each in plan.launches
        )
        recipe = digest(
            plan.launches, [(own.get(n, n), skip) for each in spots for n, skip in each], [bytes(plan.tables)]
        )
        for i, value in enumerate(values):
            tensor, name = self.storage[value], f"constant {recipe} {i}"
            self.lowered.sizes[name] = self.lowered.sizes[tensor.buffer]
            starts |= {key: (name, skip) for key, (buffer, skip) in starts.items() if buffer == tensor.buffer}
            starts[tensor.buffer] = name, 0
            self.storage.assign(value, replace(tensor, buffer=name))
