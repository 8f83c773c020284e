"""How options travel through a custom op, which takes only plain types. `torch.compile` traces `pack`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..ops import arguments, extents
from ..scalars.activations import parse_activation


class Carrier(NamedTuple):
    schema: tuple[str, ...]  # the op's arguments for one option, with {} for its name
    pack: Callable[[str, Any, int], Sequence[Any]]  # from the option's name and value, and the number of axes
    unpack: Callable[..., Any] = lambda value: value
    per_axis: bool = False


def _scalar(kind: str, check: Callable[[str, Any], Any]) -> Carrier:
    return Carrier((kind + " {}",), lambda name, value, _: [check(name, value)])


def _list(kind: str, check: Callable[[str, Any], Any], per_axis: bool = True) -> Carrier:
    def pack(name: str, value: Any, axes: int) -> list[Any]:
        members, repeats = arguments.as_list(value), axes if per_axis else 1
        return [[check(name, member) for member in ([value] * repeats if members is None else members)]]

    return Carrier((kind + "[] {}",), pack, per_axis=per_axis)


def _optional(carrier: Carrier) -> Carrier:
    def pack(name: str, value: Any, axes: int) -> Sequence[Any]:
        return [None] if value is None else carrier.pack(name, value, axes)

    return carrier._replace(schema=(carrier.schema[0].replace(" ", "? "),), pack=pack)


def _integer(name: str, value: Any) -> int:
    """Its range is for the operation to check, unless the op could not even carry it."""
    return arguments.integer(name, value, -(2**62))


def _size(name: str, value: Any) -> Any:
    return (
        value
        if isinstance(value, torch.SymInt) or (torch.compiler.is_compiling() and isinstance(value, int))
        else _integer(name, value)
    )


def _string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def _pack_padding(_name: str, value: Any, axes: int) -> tuple[list[int], str | None]:
    ends = [end for pair in extents.padding_pairs(value, axes) for end in pair]
    return ends, value if isinstance(value, str) else None


def _unpack_padding(ends: Sequence[int], word: str | None) -> Any:
    return list(zip(ends[::2], ends[1::2], strict=True)) if word is None else word


def _pack_activation(_name: str, value: Any, _axes: int) -> tuple[str, list[float]]:
    parts = value if isinstance(value, (tuple, list)) else ["identity" if value is None else value]
    if parts and isinstance(parts[0], str) and all(isinstance(p, (int, float)) for p in parts[1:]):
        return parts[0], [arguments.real("an activation's parameter", p, signed=True) for p in parts[1:]]
    if callable(value):
        raise TypeError(
            "activation must be a name such as 'relu': a function or a module has no known derivative"
        )
    parsed = parse_activation(value)
    return parsed.name, list(parsed.parameters)


# By the option's annotation.
_CARRIERS = {
    "bool": _scalar("bool", arguments.flag),
    "int": _scalar("int", _integer),
    "float": _scalar("float", arguments.real),
    "Signed": _scalar("float", lambda name, value: arguments.real(name, value, signed=True)),
    "str": _scalar("str", _string),
    "PerAxis": _list("int", _integer),
    "Axes": _list("int", _integer, per_axis=False),
    "Scales": _list("float", arguments.real),
    "bool | Sequence[bool]": _list("bool", arguments.flag),
    "Padding": Carrier(("int[] {}", "str? {}_word"), _pack_padding, _unpack_padding, per_axis=True),
    "ActivationLike": Carrier(
        ("str {}", "float[] parameters"), _pack_activation, lambda name, rest: (name, *rest)
    ),
}
_SIZES = _list("SymInt", _size)


def find_carrier(annotation: str, symbolic: bool) -> Carrier:
    required = annotation.removesuffix(" | None")
    carrier = _SIZES if symbolic else _CARRIERS[required]
    return carrier if required == annotation else _optional(carrier)
