"""The front end of `dparrays.jit`: it runs a function on stand-ins for its arrays, which add to a graph."""

from .function import jit

__all__ = ["jit"]
