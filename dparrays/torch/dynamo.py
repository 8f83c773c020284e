"""What reaches into the private parts of `torch.compile`'s tracer."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch._dynamo import config
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.builder import VariableBuilder


def admit_recurrent(kind: type[torch.nn.Module], backend: object = None) -> None:
    """The tracer refuses any `nn.LSTM` on sight. Its own switch would also admit those that trace badly.

    With a `backend`, only that one gets to see them.
    """
    wrap_module = VariableBuilder.wrap_module

    @functools.wraps(wrap_module)
    def wrap_admitting(builder: Any, value: Any, *rest: Any, **named: Any) -> Any:
        if not isinstance(value, kind) or backend not in (None, backend_of(builder.tx)):
            return wrap_module(builder, value, *rest, **named)
        with config.patch(allow_rnn=True):
            return wrap_module(builder, value, *rest, **named)

    VariableBuilder.wrap_module = wrap_admitting  # type: ignore[method-assign,assignment]


def backend_of(tracer: Any) -> object:
    compiler = tracer.output.compiler_fn
    compiler = getattr(compiler, "__wrapped__", compiler)
    return getattr(compiler, "compiler_fn", compiler)


def example_size(size: Any) -> int:
    """What a symbolic size was in the traced call. Asking adds no guard."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def python_numbers(option: Any) -> Any:
    """While tracing: the option with Python's numbers for NumPy's, which the tracer takes for tensors."""
    if isinstance(option, (tuple, list)):
        return [python_numbers(member) for member in option]
    if not isinstance(option, np.ndarray):
        return option
    if option.ndim or torch.as_tensor(option).dtype == torch.bool:  # no guard can watch their values
        return _untraced_values(option)
    comptime(_guard_option)
    return _constant_value(option)


def _guard_option(context: Any) -> None:
    """Has the graph traced again when the number changes."""
    source = context.get_local("option")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    if source is None:
        context.graph_break("an option of dparrays.torch was computed by NumPy in traced code: use int()")
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_value(option: Any) -> Any:
    return option.tolist()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _untraced_values(option: Any) -> Any:
    return option.tolist()
