"""Turns each node into tasks on buffers. That is done once for a graph, whatever its symbolic sizes."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..backends.place import Spec
from ..dtypes import FLOAT_TYPES
from ..kernels.blocks.fused import POSITIONS, unbroadcast
from ..layout import Shape, Tensor, memory_order
from ..planning.launch import Variable
from ..scalars.formulas import Formula, Loops, Scalar, copying, describe, operations, parametrized, tables_of
from .builder import Graph
from .expressions import as_activation
from .nodes import (
    Assembly,
    Elementwise,
    Foreign,
    Nest,
    Operation,
    Positions,
    Update,
    Value,
    View,
    dense,
    real_type,
)
from .steps import Call, Lowered, Work
from .storage import Storage, coincide, is_whole, may_overlap
from .tasks import Expression, Operand, Spot, Task
from .views import same_layout

_PLAIN = Loops()


def lower(graph: Graph, unaligned: Collection[int] = ()) -> Lowered:
    """`unaligned` lists the inputs that do not start on a multiple of 16 bytes."""
    return _Lowering(graph).run(unaligned)


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.lowered = graph, Lowered()
        self.storage = Storage(graph, self.lowered.sizes)
        self.tasks: dict[object, Task] = {}
        self.variables: dict[str, Spot] = {}  # of the task in the making

    def run(self, unaligned: Collection[int]) -> Lowered:
        graph, storage, lowered = self.graph, self.storage, self.lowered
        for i, value in enumerate(graph.inputs):
            tensor = storage.assign(value, value.layout.but(buffer=f"input {i}", aligned=i not in unaligned))
            lowered.inputs[tensor.buffer] = i
            lowered.contents |= {tensor.buffer: graph.contents[value]} if value.constant else {}
        storage.writable |= {storage[x].buffer for x in graph.overwritten.values()}
        for storage.now, node in enumerate(graph.nodes):
            getattr(self, f"_lower_{type(node).__name__.lower()}")(node)
        storage.now += 1
        lowered.outputs = self._settle_outputs()
        self._overwrite_arguments()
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
        operands = [
            self.storage[x] if len(x.shape) == len(node.shape) else self._stored(x) for x in node.inputs
        ]
        results = [self.storage.place(y, operands, operands) for y in node.outputs]
        self._commit([self._formula(node.formula, node.real or "float32", operands, results)], node.outputs)

    def _lower_nest(self, node: Nest) -> None:
        tables, row = tables_of(node.formula), len(node.shape) - sum(node.loops)
        operands = [self._stored(x) if i in tables else self.storage[x] for i, x in enumerate(node.inputs)]
        reads, results = list(zip(operands, node.axes, strict=False)), []
        for y, axes in zip(node.outputs, node.axes[len(operands) :], strict=True):
            # What lacks the row is still being read while another work item writes its result.
            unsafe = [x for x, other in reads if other != axes or (node.loops.row and axes[row] is None)]
            results.append(self.storage.place(y, [x for x in operands if x not in unsafe], operands))
        views = []
        for i, (x, axes) in enumerate(zip((*operands, *results), node.axes, strict=True)):
            x = x.pick([*axes, -1] if i in tables else axes)
            views.append(x.view((*node.shape, *x.shape[len(axes) :]), x.strides))
        count, real = len(operands), node.real or "float32"
        self._commit(
            [self._formula(node.formula, real, views[:count], views[count:], node.loops)], node.outputs
        )

    def _lower_assembly(self, node: Assembly) -> None:
        storage, (y,), sources = self.storage, node.outputs, [self.storage[x] for x in node.inputs]
        if node.overlaps and self._take_over(node.inputs[0], y):
            whole, part = storage[y], storage[node.inputs[1]]
            target = node.regions[1].of(whole)
            is_apart = coincide(part, target) or not may_overlap(part, target)
            sources[1] = part if is_apart else self._copied(part, dense(part.dtype, part.shape))
        else:
            whole = storage.place(y)
        moves = zip(sources, (region.of(whole) for region in node.regions), strict=True)
        copies = [self._copy(source, target) for source, target in moves if not coincide(source, target)]
        for work in copies:
            work.title = "write" if node.overlaps else "concatenate"
        self._commit(copies, [y])

    def _take_over(self, old: Value, new: Value) -> bool:
        """Gives a value the place of the one that it changes, unless a copy would be less work."""
        storage, place = self.storage, self.storage[old]
        if (evicted := storage.evictions(old)) is None:
            return False
        for x in evicted:
            storage.assign(x, self._copied(storage[x], dense(x.dtype, x.shape, memory_order(x.layout))))
        storage.assign(new, place)
        return True

    def _lower_update(self, node: Update) -> None:
        storage, declaration, written = self.storage, node.declaration, dict[int, Tensor]()
        for i, y in zip(node.written, node.outputs, strict=True):
            x = node.inputs[i]
            if any(storage[x].buffer == w.buffer for w in written.values()) or not self._take_over(x, y):
                self._commit([self._copy(storage[x], storage.place(y))], ())
            written[i] = storage[y]

        def apart(x: Tensor) -> Tensor:
            overlaps = any(may_overlap(x, y) for y in written.values())
            return self._copied(x, dense(x.dtype, x.shape, memory_order(x))) if overlaps else x

        given = [written.get(i) or apart(self._stored(x)) for i, x in enumerate(node.inputs)]
        tensors = dict(zip(node.names, given, strict=True))
        options = [node.options[name] for name in declaration.options]
        task = Task(declaration, [Operand.of(*pair) for pair in tensors.items()], options)
        self._commit([self._work(task, tensors, declaration.name, given[node.written[0]], ())], ())

    def _lower_operation(self, node: Operation) -> None:
        storage, declaration, options = self.storage, node.declaration, dict(node.options)
        tensors = {name: self._stored(x) for name, x in node.operands.items()}
        values = dict(zip(node.results, node.outputs, strict=True))
        if node.epilogue:
            real = real_type(tensors["x"].dtype)
            options["activation"] = as_activation(
                node.epilogue, lambda x, dtype: self._variable(x, dtype, real)
            )
        if "out" in values and "out" in declaration.operands:
            reusable = [tensors[name] for name in declaration.operation.roles.in_place if name in tensors]
            tensors["out"] = storage.place(values["out"], reusable, list(tensors.values()))
        if values.keys() - tensors.keys():
            specs = {
                name: Spec(x.dtype, x.shape, x.strides, None, True)
                for name, x in tensors.items()
                if name != "out"
            }
            for name, layout in declaration.shapes(specs, node.options).items():
                tensors[name] = tensors.get(name) or storage.assign(values[name], storage.fresh(layout))
        frozen = {name for name, x in node.operands.items() if x.is_fixed and not node.outputs[0].constant}
        operands = [Operand.of(name, x, name in frozen) for name, x in tensors.items()]
        task = Task(declaration, operands, [options[name] for name in declaration.options])
        notes = (*node.folded, *([describe(node.epilogue)] if node.epilogue else []))
        self._commit([self._work(task, tensors, node.name, storage[node.outputs[0]], notes)], node.outputs)

    def _lower_foreign(self, node: Foreign) -> None:
        operands = [
            self._arranged(self._stored(x), strides)
            for x, strides in zip(node.inputs, node.wanted, strict=True)
        ]
        results = [
            self.storage.assign(y, y.layout.but(buffer=f"foreign {self.storage.now} {i}"))
            for i, y in enumerate(node.outputs)
        ]
        self.lowered.steps.append(Call(node, operands, results))

    def _settle_outputs(self) -> list[Tensor | None]:
        """Unless it is only saved, each ends up as a buffer of its own, which a run allocates and returns."""
        graph, lowered, settled, taken = self.graph, self.lowered, dict[int, Tensor](), set[str]()
        for i, (value, strides) in enumerate(zip(graph.outputs, graph.output_strides, strict=True)):
            tensor = self.storage[value]
            wanted = tensor if strides is None else tensor.but(strides=strides)
            size = lowered.sizes.get(tensor.buffer, -1)
            is_made = size > 0 and tensor.buffer not in lowered.makers and tensor.buffer not in taken
            if i in graph.saved and is_made and all(stride >= 0 for stride in tensor.strides):
                lowered.saved.add(tensor.buffer)
                settled[i] = tensor
            elif i not in graph.overwritten:
                is_own = is_made and is_whole(tensor, size) and tensor.buffer not in lowered.saved
                is_own |= isinstance(value.node, Foreign) and tensor.buffer not in taken
                if not is_own or not same_layout(tensor, wanted.strides):
                    order = memory_order(wanted)
                    layout = wanted if wanted.is_dense(order) else dense(value.dtype, value.shape, order)
                    wanted = self._copied(tensor, layout)
                taken.add(wanted.buffer)
                settled[i] = wanted
        return [settled.get(i) for i in range(len(graph.outputs))]

    def _overwrite_arguments(self) -> None:
        """That happens one by one, so none may be the source of another."""
        moves = [
            (self.storage[self.graph.outputs[i]], self.storage[x]) for i, x in self.graph.overwritten.items()
        ]
        targets = {y.buffer for _, y in moves}
        moves = [
            (self._copied(x, dense(x.dtype, x.shape, memory_order(y))) if x.buffer in targets else x, y)
            for x, y in moves
            if not coincide(x, y)
        ]
        self._commit([self._copy(x, y) for x, y in moves], ())

    def _stored(self, x: Value) -> Tensor:
        tensor = self.storage[x]
        return (
            self._copied(tensor, dense(x.dtype, x.shape), x.is_fixed)
            if tensor.buffer == POSITIONS
            else tensor
        )

    def _arranged(self, x: Tensor, strides: Shape) -> Tensor:
        """With the strides that a foreign call expects, even padded ones. It gets no constant."""
        if same_layout(x, strides) and x.buffer not in self.lowered.makers:
            return x.but(strides=strides)
        once = [n if stride else min(n, 1) for n, stride in zip(x.shape, strides, strict=True)]
        target = Tensor("", x.dtype, tuple(once), strides)
        if target.overlaps_itself():  # the front end spreads it
            return self._copied(x, dense(x.dtype, x.shape, memory_order(target)))
        target = target.but(buffer=self.storage.buffer(target.span()[1] * x.itemsize))
        self._commit([self._copy(x.view(once, x.strides), target)], ())
        return target.view(x.shape, strides)

    def _copied(self, x: Tensor, layout: Tensor, constant: bool = False) -> Tensor:
        value = Value(layout, constant=constant)
        self._commit([self._copy(x, self.storage.place(value))], [value])
        return self.storage[value]

    def _copy(self, x: Tensor, y: Tensor) -> Work:
        return self._formula(
            copying("real" if x.dtype in FLOAT_TYPES else x.dtype), real_type(x.dtype), [x], [y]
        )

    def _formula(
        self,
        formula: Formula,
        real: str,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        loops: Loops = _PLAIN,
    ) -> Work:
        formula, parameters = parametrized(formula, lambda x, dtype: self._variable(x, dtype, real))
        tensors = {f"array {i}": x for i, x in enumerate((*operands, *results))}
        task = Task(
            Expression(formula, real, loops), [Operand.of(*pair) for pair in tensors.items()], parameters
        )
        title, notes = ("element-wise", (describe(formula),)) if operations(formula) else ("copy", ())
        title = "reduce" if any(step.name == "reduce" for step in formula) else title
        return self._work(task, tensors, title, unbroadcast(results[0]) if any(loops) else results[0], notes)

    def _variable(self, scalar: Scalar, dtype: str, real: str) -> Variable:
        variable, name = Variable(f"variable {len(self.variables)}"), f"scalar {scalar.index} {dtype} {real}"
        self.lowered.variables[name], self.variables[variable.name] = (scalar, dtype, real), (name, 0)
        return variable

    def _work(self, task: Task, tensors: Mapping[str, Tensor], *labels: Any) -> Work:
        starts = {
            name: (x.buffer, x.offset * x.itemsize) for name, x in tensors.items() if x.buffer != POSITIONS
        }
        starts, self.variables = starts | self.variables, {}
        return Work(self.tasks.setdefault(task.key, task), starts, *labels)

    def _commit(self, works: list[Work], results: Sequence[Value]) -> None:
        """Constants are named by how they are made, so that other graphs find them again."""
        lowered, storage = self.lowered, self.storage
        if not results or not results[0].constant:
            lowered.steps += works
            return
        own = {storage[y].buffer: f"result {i}" for i, y in enumerate(results)}
        recipe = hashlib.blake2b(digest_size=16)
        for work in works:
            starts = [
                (own.get(name) or lowered.contents.get(name, name), at) for name, at in work.starts.values()
            ]
            recipe.update(
                repr((getattr(work.task.recipe, "name", work.task.recipe), work.task.key[1], starts)).encode()
            )
        names = {buffer: f"constant {recipe.hexdigest()} {label}" for buffer, label in own.items()}
        for work in works:
            work.starts = {key: (names.get(name, name), at) for key, (name, at) in work.starts.items()}
        for y in results:
            name = names[storage[y].buffer]
            lowered.sizes[name], lowered.makers[name] = lowered.sizes[storage[y].buffer], works
            storage.assign(y, storage[y].but(buffer=name))
