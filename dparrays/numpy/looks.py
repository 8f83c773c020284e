"""The steps from an array's memory to a view of it: reading and writing through them, and repeating them."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from ..graph.builder import Graph
from ..graph.complexes import PART_TYPES, Pair, each
from ..graph.indexing import gather, scatter
from ..graph.nodes import Value
from ..graph.views import Expand, Permute, Reshape, Slice, Strided
from ..layout import Tensor

if TYPE_CHECKING:
    from .foreign import Target


class Part(NamedTuple):
    """Of a complex array."""

    name: str  # "real" or "imag"

    def of(self, x: Tensor) -> Tensor:
        return Tensor("", PART_TYPES[x.dtype], x.shape, tuple(2 * stride for stride in x.strides))


class Pick(NamedTuple):
    """Indexing by integers that are only known at run time, which is still a view in NumPy."""

    indices: tuple[Any, ...]  # for the leading axes, with None for a whole one

    def of(self, x: Tensor) -> Tensor:
        return x.pick([a for a in range(len(x.shape)) if a >= len(self.indices) or self.indices[a] is None])


class Through(NamedTuple):
    """Any other view that a function of NumPy's gives, such as a diagonal."""

    target: Target
    order: Permute
    strided: Strided  # of the array's elements in that order

    def of(self, x: Tensor) -> Tensor:
        return x.view(self.strided.shape, self.strided.strides)

    def flat(self, graph: Graph, x: Value) -> Value:
        return graph.reshape(graph.view(x, self.order), [x.size])


Look = Permute | Reshape | Slice | Expand | Part | Pick | Through


def followed(looks: tuple[Look, ...], look: Look) -> tuple[Look, ...]:
    """With one more step, which joins those before it where it can."""
    last = looks[-1] if looks else None
    if isinstance(last, Permute) and isinstance(look, Slice):
        earlier = Slice(tuple(look.ranges[axis] for axis in last.inverse(()).axes))
        return *followed(looks[:-1], earlier), last
    if isinstance(last, Permute) and isinstance(look, Permute):
        look = Permute(tuple(last.axes[axis] for axis in look.axes))
    elif isinstance(last, Slice) and isinstance(look, Slice):
        look = last.then(look)
    is_joined = type(last) is type(look) and not isinstance(look, (Pick, Through))
    return (*looks[:-1], look) if is_joined else (*looks, look)


def read(graph: Graph, x: Any, look: Look) -> Any:
    if isinstance(look, Part):
        return getattr(x, look.name)
    if isinstance(look, Pick):
        return each(gather, graph, x, look.indices)
    if isinstance(look, Through):
        return each(graph.view, each(look.flat, graph, x), look.strided)
    return each(graph.view, x, look)


def written(graph: Graph, whole: Any, look: Look, part: Any) -> Any:
    """The whole, once its view has become `part`."""
    if isinstance(look, Part):
        return Pair(part, whole.imag) if look.name == "real" else Pair(whole.real, part)
    if isinstance(look, Pick):
        return each(scatter, graph, whole, look.indices, part)
    if isinstance(look, Through):
        flat, shape = each(look.flat, graph, whole), tuple(whole.shape[axis] for axis in look.order.axes)
        places = graph.view(graph.positions(flat.shape[0]), look.strided)
        ordered = each(graph.reshape, each(scatter, graph, flat, [places], part), shape)
        return each(graph.view, ordered, look.order.inverse(()))
    if isinstance(look, Slice):
        return each(graph.overlay, whole, look, part)
    assert not isinstance(look, Expand)  # a broadcast view is not writable
    return each(graph.view, part, look.inverse(whole.shape))


def library_of(array: Any) -> Any:
    package = sys.modules[type(array).__module__.partition(".")[0]]
    return package if hasattr(array, "reshape") else array.__array_namespace__()


def _as_slice(part: range) -> slice:
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step) if part else slice(0)


def viewed(array: Any, looks: tuple[Look, ...]) -> Any:
    """By the array's own library. The array has the strides that NumPy's would have, so nothing is copied."""
    library = library_of(array)
    for look in looks:
        if isinstance(look, Slice):
            array = array[(*map(_as_slice, look.ranges), ...)]
        elif isinstance(look, Permute):
            name = next(name for name in ("permute", "permute_dims", "transpose") if hasattr(library, name))
            array = getattr(library, name)(array, look.axes)
        elif isinstance(look, Part):
            array = getattr(array, look.name)
        elif isinstance(look, Pick):
            array = array[tuple(slice(None) if index is None else int(index) for index in look.indices)]
        elif isinstance(look, Through):
            array = look.target.call(look.target.function_in(library), [array])
        else:
            array = (library.reshape if isinstance(look, Reshape) else library.broadcast_to)(
                array, look.shape
            )
    return array
