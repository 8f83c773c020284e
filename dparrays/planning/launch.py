"""One start of a kernel: its arguments as a flat list, and what tells its compiled code from another's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..language import Array, Kernel, NdItem
from ..language.fingerprints import Fingerprint
from ..language.values import Struct
from ..layout import Tensor

_MOST_FORMS = 1024


@dataclass(frozen=True)
class Variable:
    """An integer argument that is given anew for each run, as a tensor's address is."""

    name: str


class Form:
    """What is common to all launches whose arguments have the same structure and types."""

    def __init__(self, arguments: tuple[Any, ...], leaves: Sequence[Any]) -> None:
        self.digest, self.kinds = Fingerprint(_form(arguments)).digest, [*map(type, leaves)]
        self.tensors, self.varying = self.find(Tensor), self.find(Tensor, Variable)

    def find(self, *wanted: type) -> list[int]:
        """The positions of such leaves."""
        return [i for i, kind in enumerate(self.kinds) if issubclass(kind, wanted)]


_forms: dict[tuple[Any, ...], Form] = {}


@dataclass(eq=False)
class Launch:
    """Arguments are integers, floats and tensors (which become pointers), in any tuples and structs."""

    kernel: Kernel
    groups: int
    group_size: int
    arguments: tuple[Any, ...]
    sizes: tuple[Any, ...]  # the kernel's last argument
    real: str
    index_bits: int = 64
    resident_groups: int = 1  # that should fit one compute unit together, which bounds the registers
    cooperative: bool = False
    cpu_only: bool = False  # if set, it may use the CPU driver's own instructions and host memory
    public: bool = False  # a user's kernel
    checks_bounds: bool = False
    over_range: bool = False  # if set, the user's kernel knows of no work-groups
    item: NdItem = field(default_factory=NdItem)
    group_limit: int = 0  # if set, the code suits work-groups of any size up to this
    most_groups: int = 0  # if set, a SYCL device starts only so many, which do the others' work in turn
    tasks: int = 0  # that a CPU's workers share

    def __post_init__(self) -> None:
        self.leaves: list[Any] = []  # all that the compiled kernel is passed, in order
        outline: list[Any] = []
        _walk(arguments := (self.item, self.arguments, self.sizes), self.leaves, outline)
        self.leaves += [self.groups] * bool(self.most_groups)
        if not (form := _forms.get(key := (*outline, *map(type, self.leaves)))):
            if len(_forms) >= _MOST_FORMS:
                _forms.clear()
            form = _forms[key] = Form(arguments, self.leaves)
        self.form = form
        self.tensors: list[Tensor] = [*map(self.leaves.__getitem__, form.tensors)]

    def with_numbers(self, groups: int, tasks: int, leaves: list[Any]) -> Launch:
        """The same code at other sizes. Its `arguments` and `sizes` then tell only their types."""
        launch, own = object.__new__(Launch), vars(self)
        vars(launch).update(
            {name: own[name] for name in _LAUNCH_STATE},
            groups=groups,
            tasks=tasks,
            leaves=leaves,
            signature=self.signature,
        )
        return launch

    @property
    def started_groups(self) -> int:
        return min(self.groups, self.most_groups or self.groups)

    @functools.cached_property
    def signature(self) -> str:
        """Equal for launches that can share compiled code."""
        dtypes = ",".join([tensor.dtype for tensor in self.tensors])
        names = "cpu_only", "public", "checks_bounds", "over_range", "most_groups"
        flags = [name for name in names if getattr(self, name)]
        shape = f"i{self.index_bits} {self.group_limit or self.group_size}x{self.resident_groups}"
        return " ".join([self.kernel.fingerprint, self.real, shape, f"({dtypes})", self.form.digest, *flags])


_LAUNCH_STATE = (*(each.name for each in fields(Launch)), "form", "tensors")


def _walk(members: tuple[Any, ...], leaves: list[Any], outline: list[Any]) -> None:
    """Adds the leaves, and for each tuple and struct its class, its length and where it starts."""
    for member in members:
        if (kind := type(member)) is int or kind is Tensor:
            leaves.append(member)
        elif kind is Array:  # as below, but quicker
            shape, strides = member.shape, member.strides
            outline += (
                kind,
                type(shape),
                type(strides),
                len(shape),
                member.adjacent,
                member.writable,
                len(leaves),
            )
            leaves += member.data, *shape, *strides
        elif isinstance(member, tuple):
            outline += kind, len(member), len(leaves)
            _walk(member, leaves, outline)
        elif isinstance(member, Struct):
            parts, facts = member.take_apart()
            outline += kind, facts, len(leaves)
            _walk(parts, leaves, outline)
        else:
            leaves.append(member)


def flatten(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    _walk((nested,), leaves, [])
    return leaves


def _form(argument: Any) -> Any:
    """The classes and constants in an argument, without its values."""
    if isinstance(argument, Struct):
        parts, facts = argument.take_apart()
        return type(argument), _form(parts), facts
    if isinstance(argument, tuple):
        return type(argument), *map(_form, argument)
    if isinstance(argument, Tensor):
        return type(argument)
    return "real" if isinstance(argument, float) else "integer"
