"""Works an element-wise value out in the formulas that read it, where that is quicker than storing it.

That reaches through views, which fusion does not: a stencil of a stencil, a mask made from positions, or a
number that fills an array.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...layout import Tensor
from ...scalars.formulas import TABLE, Steps, cost_of, operations, restricted, results_of, tables_of
from ..builder import Graph
from ..nodes import Elementwise, Node, Positions, Value, View
from ..symbols import example
from ..views import Expand, Look, Permute, Reshape, Slice
from .fusion import MOST_ARRAYS, MOST_STEPS

# What storing a value and loading it again costs, in additions: if it fits a CPU's caches, and if not.
_CACHED, _UNCACHED, _CACHE_BYTES = 12, 48, 1 << 22
_FEWEST_GENERATED = 8  # elements for each one that it reads. Then even a constant is not worth its memory.


def _looks(x: Value) -> list[Look]:
    looks = []
    while isinstance(x.node, View):
        looks.append(x.node.look)
        x = x.node.inputs[0]
    return looks[::-1]


def _can_take(x: Value, looks: list[Look]) -> bool:
    """Without a copy."""
    layout: Tensor | None = x.layout
    for look in looks:
        layout = look.of(layout) if layout and isinstance(look, (Expand, Permute, Reshape, Slice)) else None
    return layout is not None


def _stored_elements(x: Value) -> int:
    return 0 if isinstance(x.viewed.node, Positions) else min(example(x.viewed.size), example(x.size))


def _making(node: Elementwise, outputs: list[Value]) -> Elementwise:
    """The part of it that these need."""
    results = dict(zip(node.outputs, results_of(node.formula), strict=True))
    formula, inputs = restricted(node.formula, [node.formula[results[y]].operands[0] for y in outputs])
    return replace(
        node, inputs=[node.inputs[i] for i in inputs], formula=formula, dtypes=[y.dtype for y in outputs]
    )


class _Recomputing:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.places = graph, {node: at for at, node in enumerate(graph.nodes)}
        self.readers, self.writes = defaultdict[Value, dict[Node | None, None]](dict), dict[Value, int]()
        for y in graph.outputs:
            self.readers[y.viewed][None] = None
        for at, node in enumerate(graph.nodes):
            self.writes |= {x.viewed: at for x in node.overwritten}
            for x in () if isinstance(node, View) else node.inputs:
                self.readers[x.viewed][node] = None
        self.added = defaultdict[Node, list[Node]](list)  # what has to come before each reader

    def run(self) -> None:
        graph, nodes = self.graph, self.graph.nodes
        for node in reversed(nodes):
            for y in list(node.outputs) if isinstance(node, Elementwise) else ():
                self._consider(y)
        graph.nodes = [each for node in nodes for each in (*self.added.get(node, ()), node)]
        graph.prune()

    def _consider(self, y: Value) -> None:
        node = y.node
        if not isinstance(node, Elementwise) or tables_of(node.formula):
            return
        takers = [r for r in self.readers[y] if isinstance(r, Elementwise)]
        if not takers or (len(takers) < len(self.readers[y]) and node.inputs and not y.constant):
            return
        maker = _making(node, [y])
        plans = [self._plan(maker, y, reader) for reader in takers]
        reads = sum(example(x.size) for plan in plans for x in plan or ())
        cost = sum(map(cost_of, operations(maker.formula))) + len(maker.inputs)
        size = max(example(y.size), 1)
        budget = _UNCACHED if size * y.layout.itemsize >= _CACHE_BYTES else _CACHED
        is_generated = _FEWEST_GENERATED * sum(map(_stored_elements, maker.inputs)) <= size and cost <= max(
            _CACHED, budget // 2
        )
        is_less = cost * (reads - size) <= budget * size and len(maker.inputs) * (len(takers) - 1) <= len(
            takers
        )
        # If it stays for its other results, the reader would need all that it reads to be stored.
        is_less &= len(node.outputs) == 1 or sum(_stored_elements(x) >= size for x in maker.inputs) <= 1
        if not all(plans) or not (is_generated or (is_less and not y.constant)):
            return
        for reader, plan in zip(takers, plans, strict=True):
            self._splice(maker, plan or [], reader)
        if not self.readers[y]:
            rest = _making(node, [other for other in node.outputs if other is not y])
            for x in {x.viewed for x in node.inputs} - {x.viewed for x in rest.inputs}:
                del self.readers[x][node]
            node.inputs, node.formula, node.dtypes = rest.inputs, rest.formula, rest.dtypes
            node.outputs.remove(y)

    def _plan(self, maker: Elementwise, y: Value, reader: Elementwise) -> list[Value] | None:
        """The reader's views of the value, if it can work them all out."""
        views = list(dict.fromkeys(x for x in reader.inputs if x.viewed is y))
        is_late = any(self.writes.get(x.viewed, len(self.places)) < self.places[reader] for x in maker.inputs)
        if is_late or not all(_can_take(x, _looks(view)) for view in views for x in maker.inputs):
            return None
        steps = len(reader.formula) + len(views) * len(maker.formula)
        if len({maker.real, reader.real} - {None}) > 1 or steps > MOST_STEPS:
            return None
        arrays = {self._name(x, _looks(view)) for view in views for x in maker.inputs}
        arrays |= {self._name(x, []) for x in reader.inputs if x not in views}
        fits = len(arrays) + len(reader.outputs) <= MOST_ARRAYS
        return views if fits and all(len(x.shape) == len(reader.shape) for x in views) else None

    @staticmethod
    def _name(x: Value, looks: list[Look]) -> object:
        """Equal for views of the same elements."""
        layout: Tensor | None = x.viewed.layout
        for look in (*_looks(x), *looks):
            layout = layout and look.of(layout)
        return (x.viewed, repr(layout)) if layout else (x, *looks)

    def _splice(self, maker: Elementwise, views: list[Value], reader: Elementwise) -> None:
        graph, steps = self.graph, Steps()
        inputs, graph.nodes = dict[object, tuple[int, Value]](), self.added[reader]

        def place_of(x: Value, looks: list[Look], dtype: str) -> int:
            if (name := self._name(x, looks)) not in inputs:
                for look in looks:
                    x = graph.view(x, look)
                inputs[name], self.readers[x.viewed][reader] = (len(inputs), x), None
            return steps.input(inputs[name][0], dtype)

        places = [
            steps.splice(
                maker.formula, [place_of(source, _looks(x), source.dtype) for source in maker.inputs]
            )[0]
            if x in views
            else place_of(x, [], x.dtype if len(x.shape) == len(reader.shape) else TABLE)
            for x in reader.inputs
        ]
        del self.readers[views[0].viewed][reader]
        reader.formula = steps.finish(*steps.splice(reader.formula, places))
        reader.inputs, reader.real = [x for _, x in inputs.values()], reader.real or maker.real


def recompute(graph: Graph) -> None:
    _Recomputing(graph).run()
