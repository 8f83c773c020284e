"""Which of its arguments a compiled kernel may write through, from its text in LLVM's language or in PTX.

With every helper inlined, an address only passes from register to register. One that is stored, as for a
tuple of arrays that is indexed at run time, is lost from sight, and so counts as written.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

_NAME = re.compile(r'%"[^"]*"|%[\w.$-]+|\w+_param_\d+')
_WRITES = re.compile(r"\s(store|atomicrmw|cmpxchg) |[\s}](st|atom|red)\.")
_GIVES_NO_ADDRESS = re.compile(r"^define |= (load|icmp|(tail )?call) |\s(ld(?!\.param)|setp)\.")


def written_arguments(text: str, pointers: Mapping[str, int]) -> int:
    """A bit for each. `pointers` has the name and number of each argument that is an address."""
    sources, stack = defaultdict[str, list[str]](list), []
    for line in text.splitlines():
        names = _NAME.findall(line)
        if _WRITES.search(line):
            stack += names
        elif names and not _GIVES_NO_ADDRESS.search(line):
            sources[names[0]] += names[1:]  # in both languages the result comes first
    reached = set(stack)
    while stack:
        found = set(sources[stack.pop()]) - reached
        reached |= found
        stack += found
    return sum(1 << number for name, number in pointers.items() if name in reached)
