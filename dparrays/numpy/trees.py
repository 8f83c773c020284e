"""Nested tuples, lists, dicts and dataclasses, taken apart into their leaves and put together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

# None for a leaf, or else a container's class, its keys and the outline of each member.
Outline = tuple[type, tuple[Any, ...], tuple["Outline", ...]] | None


def flatten(tree: Any, leaves: list[Any]) -> Outline:
    """Appends the leaves."""
    kind = type(tree)
    keys: tuple[Any, ...]
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        keys, members = (), tree
    elif isinstance(tree, dict) and kind.__name__ in ("dict", "OrderedDict"):
        keys, members = tuple(tree), tree.values()
    elif hasattr(kind, "__dataclass_fields__"):
        keys = tuple(field.name for field in dataclasses.fields(tree))
        members = [getattr(tree, name) for name in keys]
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple([flatten(member, leaves) for member in members])


def rebuild(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, outlines = outline
    members = [rebuild(member, leaves) for member in outlines]
    if issubclass(kind, (tuple, list)):
        return getattr(kind, "_make", kind)(members)
    if issubclass(kind, dict):
        return kind(zip(keys, members, strict=True))
    instance = object.__new__(kind)
    for name, member in zip(keys, members, strict=True):
        object.__setattr__(instance, name, member)  # it may be frozen
    return instance
