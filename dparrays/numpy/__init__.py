"""The front end of `dparrays.jit`: it runs a function on stand-ins for its arrays, which add to a graph."""

from .function import jit
from .gradients import grad, value_and_grad

__all__ = ["grad", "jit", "value_and_grad"]
