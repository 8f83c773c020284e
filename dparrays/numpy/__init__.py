"""The front end of `dparrays.jit`: it runs a function on stand-ins for its arrays, which add to a graph."""

from . import functions  # noqa: F401  (it files the functions of NumPy)
from .function import jit

__all__ = ["jit"]
