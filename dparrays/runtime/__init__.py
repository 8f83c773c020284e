"""From a public function to its launches: check and plan once, then repeat by a cheap key."""

from .call import Call, Roles
from .operation import Operation

__all__ = ["Call", "Operation", "Roles"]
