"""Runs a graph in stages. Each is one program, and then the nodes that run on the host.

Most graphs are one stage. Another begins where a size or a branch depends on the data. A stage is translated
when it is first reached, for all the sizes that pass its guards, and goes on with the tape of the one before.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import READERS, asnumpy
from ..backends import pool
from ..backends.cache import no_collections
from ..backends.place import Memory, Place
from ..dtypes import GRAPH_TYPES, type_name
from ..graph.builder import Graph
from ..graph.explanation import Left, ProgramExplanation
from ..graph.nodes import Value
from ..graph.program import Program
from ..graph.schedule import Schedule
from ..graph.symbols import Size, Symbols, resolved
from ..layout import dense_strides
from .model import Body, Node, needed
from .shapes import Symbolic, on_host
from .steps import Step, draw, step_for
from .translation import Noise, Stored, Translation, Weights, aligned, at_sizes

PROGRAM_LIMIT = 64  # of one translation
TRANSLATION_LIMIT = 144  # of one stage: an unrolled GRU has one for each of 64 lengths, batched and not
Hints = Sequence[Any]  # for each axis of a new array: its size, a name for that, or None


@dataclass(eq=False)
class Context:
    """What the stages of a session share on one device."""

    weights: Weights
    place: Place
    on_host: bool  # whether its programs make NumPy arrays
    precision: str
    weight_mode: str | None
    generators: dict[str, np.random.Generator]
    uploaded: dict[str, Memory] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def memory(self, array: Any) -> Memory:
        if type(array) is np.ndarray and not self.place.reads_host_memory:
            return self.place.upload(array)
        return array, READERS[type(array)](array)[0]  # type: ignore[misc]

    def lasting(self, name: str, array: Any) -> Memory:
        if self.place.reads_host_memory:
            return self.memory(array)
        return self.uploaded.get(name) or self.uploaded.setdefault(name, self.place.upload_lasting(array))


class _Checked(Program):
    waits_for_complaints = True  # so that a bad index in a feed is an error, and the card stays usable


def _dense(x: Any) -> Any:
    """An array as programs take their new inputs: in C's order, and aligned."""
    if isinstance(x, (np.ndarray, np.generic)):
        return aligned(np.asarray(x))
    if describe := READERS[type(x)]:
        spec = describe(x)[1]
        if not spec.aligned or spec.strides != dense_strides(spec.shape):
            return x.copy(order="C") if hasattr(x, "copy") else x.contiguous().clone()
    return x


def _outline(x: Any) -> tuple[str, tuple[int, ...]]:
    return (type_name(x.dtype), tuple(x.shape)) if hasattr(x, "dtype") else ("", ())


# What a tape reads of a call's `facts`: the outline of each new array, and the bytes of those that it sees.
def _kind(facts: Any, name: str) -> tuple[str, int]:
    return facts[name][0], len(facts[name][1])


def _size(facts: Any, name: str, axis: int) -> int:
    return facts[name][1][axis]  # type: ignore[no-any-return]


def _bytes(facts: Any, name: str) -> bytes:
    return facts[name,]  # type: ignore[no-any-return]


def _number(facts: Any, name: str, dtype: str, at: int) -> Any:
    return np.frombuffer(facts[name,], dtype)[at].item()


class Stage:
    def __init__(
        self,
        context: Context,
        nodes: Sequence[Node],
        outputs: Sequence[str],
        new: Mapping[str, Hints],
        carried: Mapping[str, Any] | None = None,
    ) -> None:
        """It gets `new` arrays, whose shapes may be any, and what is `carried` over from the stage before."""
        self.context, self.nodes, self.outputs = context, nodes, outputs
        self.new, self.carried = new, carried or {}
        self.translations: list[_Translated] = []  # the latest first
        self.first_outlines: dict[str, tuple[str, tuple[int, ...]]] = {}

    def run(self, arrays: dict[str, Any], explained: dict[object, Any] | None) -> tuple[list[Any], set[str]]:
        """From a graph's first stage: its outputs, and the names of those that are surely new arrays."""
        stage: Stage | None = self
        run, made = None, set[str]()
        while stage:
            arrays |= {name: _dense(arrays[name]) for name in stage.new}
            run = stage._find(arrays, run)
            arrays, stage = run(arrays, explained), run.next
            made.update(run.returned)
        return [arrays[name] for name in self.outputs], made

    def _find(self, arrays: dict[str, Any], before: _Run | None) -> _Run:
        outlines = tuple([_outline(arrays[name]) for name in self.new])
        contents: dict[str, bytes] = {}

        def key_of(translated: _Translated) -> tuple[Any, ...]:
            contents.update({n: asnumpy(arrays[n]).tobytes() for n in translated.seen if n not in contents})
            return before and before.token, outlines, *map(contents.__getitem__, translated.seen)

        for translated in self.translations:
            if run := translated.runs.get(key_of(translated)):
                return run
        earlier = before.numbers if before else []
        facts = dict[Any, Any](zip(self.new, outlines, strict=True))
        with self.context.lock, no_collections():
            for translated in self.translations:
                key = key_of(translated)
                facts |= {(name,): data for name, data in contents.items()}
                if (numbers := translated.symbols.evaluate([*earlier, facts])) is not None:
                    break
            else:
                self.first_outlines = self.first_outlines or dict(facts)
                translated = _Translated(self, earlier, facts, arrays)
                self.translations = [translated, *self.translations[: TRANSLATION_LIMIT - 1]]
                key, numbers = key_of(translated), translated.symbols.examples
            if len(translated.runs) >= PROGRAM_LIMIT:
                del translated.runs[next(iter(translated.runs))]
            translated.runs[key] = run = _Run(translated, numbers)
            return run


class _Translated:
    """A stage, for all the calls that pass its guards."""

    def __init__(self, stage: Stage, earlier: Sequence[Any], facts: Any, arrays: Mapping[str, Any]) -> None:
        self.context = context = stage.context
        self.symbols = symbols = Symbols([*earlier, facts])
        self.seen: list[str] = []  # the arrays whose contents it depends on
        self.runs: dict[object, _Run] = {}

        def read(x: Stored, is_fixed: bool) -> Any:
            shape, array = tuple(map(int, x.shape)), asnumpy(arrays[x.name])
            facts[x.name,], self.seen = array.tobytes(), [*dict.fromkeys([*self.seen, x.name])]
            if is_fixed or array.dtype.kind not in "iuf" or x.dtype not in GRAPH_TYPES:
                symbols.guard(_bytes, symbols.given[-1], x.name)
                return array.copy()
            numbers = [
                symbols.apply(_number, symbols.given[-1], x.name, x.dtype, i) for i in range(math.prod(shape))
            ]
            return on_host(numbers, shape, x.dtype)

        values = at_sizes(stage.carried, symbols.given) | dict(self._new_arrays(stage, facts))
        t = Translation(Graph(context.place.info), context.weights, context.precision, values, read)
        t.graph.weights = context.weight_mode
        t.translate(stage.nodes)
        self._settle(t, stage.outputs)

    def _new_arrays(self, stage: Stage, facts: Any) -> Iterable[tuple[str, Stored]]:
        """A size is symbolic if it has a name, or has been seen to change. Zero and one never are."""
        symbols, alike = self.symbols, dict[object, Any]()
        for name, hints in stage.new.items():
            dtype, rank = symbols.guard(_kind, symbols.given[-1], name)
            first, shape = stage.first_outlines[name][1], list[Any]()
            for axis, n in enumerate(facts[name][1]):
                hint = hints[axis] if len(hints) == rank else None
                size = symbols.apply(_size, symbols.given[-1], name, axis)
                varies = isinstance(hint, str) or first[axis : axis + 1] != (n,)
                wanted = alike.setdefault((hint, n), size) if varies and n > 1 else n
                shape.append(wanted if size == wanted else size)  # the comparison leaves the guard
            yield name, Stored(name, dtype, tuple(shape), dense_strides(shape))

    def _settle(self, t: Translation, outputs: Sequence[str]) -> None:
        """Decides what the program returns, and what is left for the next stage."""
        graph, context = t.graph, self.context
        made = {name: hints for node, _ in t.steps for name, hints in _hints(t, node) if name}
        now = [*(name for node, _ in t.steps for name in node.reads), *outputs, *t.seen]
        # What costs nothing is translated again, so that it is not stored, and folds and fuses there.
        again = [node for node in t.free if t.seen.isdisjoint(node.outputs)]
        later = needed([*again, *t.later], [name for node in t.later for name in node.outputs if name])
        remade = {name for node in later for name in node.outputs}
        kept = [*outputs, *(name for node in later for name in node.reads if name not in remade)]
        constants = context.weights.model.constants
        values = {name: t[name] for name in (*now, *kept) if name in t.values or name in constants}
        returned = {name: x for name, x in values.items() if type(x) is Value}
        for name, x in returned.items():
            graph.output(x, dense_strides(x.shape) if name in outputs else None)
        self.schedule = Schedule(graph, context.place, context.on_host) if returned else None
        for name, y in zip(returned, self.schedule.lowered.outputs if self.schedule else (), strict=True):
            assert y
            values[name] = Stored(name, y.dtype, y.shape, y.strides)
        self.returned, self.noisy = list(returned), t.noisy
        self.moved = {
            name: x.name for name, x in values.items() if type(x) is Stored and name not in returned
        }
        self.hosts = {
            name: values[name] for name in now if name in values and type(values[name]) is not Stored
        }
        self.sources = [
            context.lasting(*source) if type(source) is tuple and x.uses else source
            for source, x in zip(t.sources, graph.inputs, strict=True)
        ]
        self.held = t.sources  # whose contents passes may look at again
        self.steps = [
            (node, reason, step_for(node, context.weights.model, functools.partial(_runner, context, values)))
            for node, reason in t.steps
        ]
        self.kept, self.next = [*dict.fromkeys([*kept, *made])], None
        if later:
            carried = {name: values[name] for name in kept if name in values}
            carried |= {name: x._replace(name=name) for name, x in carried.items() if type(x) is Stored}
            self.next = Stage(context, later, outputs, made, carried)


def _runner(context: Context, values: Mapping[str, Any], body: Body) -> Step:
    """Of a loop's body. It takes the body's inputs, and then what it captures."""
    names = [*body.inputs, *body.captured.values()]
    fixed = {name: x for name in body.captured.values() if type(x := values[name]) is np.ndarray}
    stage = Stage(context, body.nodes, body.outputs, {name: () for name in names if name not in fixed}, fixed)
    return lambda inputs, explained: stage.run(dict(zip(names, inputs, strict=True)), explained)[0]


def _hints(t: Translation, node: Node) -> Iterable[tuple[str, Hints]]:
    """For the results of a step on the host. Many have the shape of their first operand."""
    shape = getattr(t[node.reads[0]], "shape", ()) if node.reads else ()
    like = [repr(n) if type(n) is Size else None for n in shape]
    return [(name, [None, "count"] if node.op == "NonZero" else like) for name in node.outputs]


class _Run:
    """A stage at one set of sizes, at which the symbols are these `numbers`."""

    def __init__(self, translated: _Translated, numbers: Sequence[Any]) -> None:
        self.context = context = translated.context
        self.numbers, self.token, self.next = numbers, object(), translated.next
        self.returned, self.moved, self.kept = translated.returned, translated.moved, translated.kept
        self.steps, self.noisy, self.held = translated.steps, translated.noisy, translated.held
        self.hosts = {
            name: on_host(*x) if type(x) is Symbolic else x
            for name, x in at_sizes(translated.hosts, numbers).items()
        }
        self.program, sources = None, translated.sources
        if translated.schedule:
            new_array = pool.host_array if context.on_host else context.place.empty
            self.program = _Checked(translated.schedule, new_array, numbers)
            self.program.load([x[1] if type(x) is tuple and type(x[1]) is int else 0 for x in sources])
            self.sources = [
                resolved(x, numbers) if type(x := sources[i]) is Noise else x for i in self.program.read
            ]

    def _memory(self, source: Any, arrays: Mapping[str, Any]) -> Any:
        if type(source) is Stored:
            return self.context.memory(arrays[source.name])
        if type(source) is Noise:
            noise = draw(self.noisy[source.node], source.dtype, source.shape, self.context.generators)
            return self.context.memory(noise)
        return source

    def __call__(self, arrays: Mapping[str, Any], explained: dict[object, Any] | None) -> dict[str, Any]:
        place = self.context.place
        known = self.hosts | {name: arrays[old] for name, old in self.moved.items()}
        if program := self.program:
            if explained is not None and program.schedule not in explained:
                explained[program.schedule] = program.explain()
            read = [self._memory(source, arrays) for source in self.sources]
            place.await_operands(not self.context.on_host)
            results = program.run([x[0] for x in read], [x[1] for x in read])
            known.update(zip(self.returned, results, strict=True))
        for node, reason, step in self.steps:
            if explained is not None and node.op not in ("Loop", "Scan"):
                explained[id(node)] = ProgramExplanation(place.label, (Left(node.op, reason),))
            inputs = [known[name] if name else None for name in (*node.inputs, *node.captured)]
            known.update(zip(node.outputs, step(inputs, explained), strict=False))
        return {name: known[name] for name in self.kept if name in known}
