"""Calls of dparrays' own operations, and of a user's kernels, in a traced function."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import DESCRIBERS, from_list
from ..graph import user_kernels
from ..graph.nodes import Value
from ..graph.passes.scales import normalize
from ..graph.user_kernels import Argument
from ..graph.views import Permute, Reshape, Slice
from ..layout import Tensor
from ..ops import arguments as checks
from ..scalars.activations import parse_activation
from .arrays import Traced
from .mistakes import refusal
from .objects import mapped
from .scalars import TracedFloat, known
from .transport import share_elements

if TYPE_CHECKING:
    from ..ops.declaration import Declaration
    from .tracer import Tracer


def call(t: Tracer, declaration: Declaration[..., Any], arguments: dict[str, Any]) -> Any:
    operands = dict(zip(declaration.operands, declaration.split(arguments), strict=True))
    out = operands.pop("out", None)
    arrays = {
        name: _image(t, name, x, name == declaration.lead) for name, x in operands.items() if x is not None
    }
    options = {name: _concrete(arguments[name]) for name in declaration.options}
    if t.precision and options.get("precision") == "float32":
        options["precision"] = t.precision
    if out is not None and "dtype" in options and options["dtype"] is None:
        options["dtype"] = t.traced(out, "out").layout.dtype
    given = {name: x.value for name, x in arrays.items()} | options
    values = t.graph.results(declaration, given)
    layouts = {name: value.layout for name, value in values.items()}
    if any(x.layout.strides != x.value.strides for x in arrays.values()):
        specs = {name: x.value.spec._replace(strides=x.layout.strides) for name, x in arrays.items()}
        layouts = declaration.shapes(specs, options)
    values = _simpler(t, declaration.name, given, values)
    results = {
        name: Traced(t, y, Tensor("", y.dtype, y.shape, layouts[name].strides)) for name, y in values.items()
    }
    if out is not None:
        target, result = t.target(out), results.pop("out")
        if target.shape != result.shape:
            raise ValueError(f"out must have shape {result.shape} (the result's), not {target.shape}")
        target[...] = result
    return declaration.collect(results, arguments)


def _image(t: Tracer, name: str, thing: Any, is_lead: bool) -> Traced:
    if isinstance(thing, np.ndarray) or type(thing) is Traced or DESCRIBERS[type(thing)]:
        if (array := t.traced(thing)).is_complex:
            raise TypeError(f"{name} must be real, not {array.dtype}")
        return array
    if is_lead:
        raise TypeError(f"{name} must be an array, not {thing.__class__.__name__}")
    return t.traced(from_list(name, thing, name in ("lengths", "indices")))


def _simpler(t: Tracer, name: str, given: dict[str, Any], results: dict[str, Value]) -> dict[str, Value]:
    """What is only element-wise becomes so, and can then be fused. The call has passed its checks."""
    if name not in ("batch_norm", "activate"):
        return results
    graph, x = t.graph, given["x"]
    has_plain_stats = "stats.mean" in given and "stats.deviation" not in given
    if name == "batch_norm" and has_plain_stats and len(results) == 1 and given["layout"] is None:
        vectors = (given.get(n) for n in ("stats.mean", "stats.var", "weight", "bias"))
        x = normalize(
            graph, x, *vectors, eps=checks.real("eps", given["eps"]), remainder=given.get("stats.remainder")
        )
    elif name != "activate":
        return results
    if "residual" in given or not parse_activation(given["activation"]).is_identity or name == "activate":
        x = graph.activate(x, given["activation"], given.get("residual"))
    return {"out": x}


def call_kernel(t: Tracer, kernel: Any, space: Any, given: tuple[Any, ...]) -> None:
    arrays: dict[object, tuple[Argument, Traced, Any]] = {}  # one for each view, however often it is passed

    def argument(thing: Any) -> Any:
        if (
            not isinstance(thing, np.ndarray)
            and type(thing) not in (Traced, TracedFloat)
            and not DESCRIBERS[type(thing)]
        ):
            return thing
        if (x := t.traced(thing)).is_complex:
            raise refusal("a kernel cannot take a traced complex value; pass its `real` and `imag`")
        if x.is_scalar or type(thing) is TracedFloat:
            return Argument(x.value, "float" if thing.__class__ is float else x.layout.dtype)
        return arrays.setdefault((x.cell, x.layout, x.looks), (Argument(x.value), x, thing))[0]

    written = user_kernels.call_kernel(t.graph, t.place, kernel, space, mapped(argument, given))
    for key, x, thing in arrays.values():
        if key not in written:
            continue
        if any(y is not x and _may_overlap(x, y) for _, y, _ in arrays.values()):
            raise refusal("a kernel writes to an array that overlaps another of its arguments; pass a copy")
        t.target(thing).write(Traced(t, written[key]))


def _may_overlap(a: Traced, b: Traced) -> bool:
    if a.cell is not b.cell:
        return False
    is_placed = all(isinstance(look, (Permute, Reshape, Slice)) for look in (*a.looks, *b.looks))
    return not is_placed or share_elements(
        a.layout, b.layout, (b.layout.offset - a.layout.offset) * a.layout.itemsize
    )


def _concrete(option: Any) -> Any:
    if type(option) is Traced:
        if option.is_known:
            return option.known.copy()
        raise refusal("an option has to be known while it traces, but this one is an array", option)
    if type(option) in (list, tuple):
        return type(option)(map(_concrete, option))
    return known(option)
