"""A call without a device, on which an operation's statement serves as its shape rule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.place import Spec
from ..layout import Tensor, dense_strides
from ..runtime import Call, Roles


class _NoPlan:
    """Adds nothing up, since that would compare symbolic sizes."""

    def __init__(self, real: str) -> None:
        self.real = real

    def scratch(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return Tensor("scratch", dtype or self.real, tuple(shape), dense_strides(shape))

    def launch_items(self, *_arguments: Any, sizes: Any) -> None: ...

    def full_lengths(self, batch: int, steps: int) -> Tensor:
        return Tensor("lengths", "int64", (batch,), (0,))


class Outline(Call):
    plan: Any

    def __init__(self, specs: Mapping[str, Spec], roles: Roles) -> None:
        self.specs, self.roles, self.detour, self.results = specs, roles, False, {}
        self.dtype = self._element_type(roles.lead)
        self.plan = _NoPlan("float64" if self.dtype == "float64" else "float32")

    def required(self, name: str) -> Tensor:
        if name not in self.specs:
            raise TypeError(f"{name} must be an array, not None")
        self._element_type(name)
        return self.given(name)

    def integers(self, name: str, check: object = None) -> Tensor:
        return self.given(name)

    def whole_numbers(self, name: str) -> Tensor:
        return self.given(name)

    def rows(self, tensor: Tensor, written: bool = False) -> Tensor:
        return tensor.reshaped((math.prod(tensor.shape[:-1]), tensor.shape[-1]))

    def can_hold(self, dtype: str) -> bool:
        return True
