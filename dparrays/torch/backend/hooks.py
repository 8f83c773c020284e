"""What the tracer does differently for our backend: it reads settings, and keeps LSTMs whole."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import config, exc, symbolic_convert
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ListVariable, TorchInGraphFunctionVariable, TupleVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.utils._pytree import tree_map_only

from ..dynamo import admit_recurrent, backend_of
from .settings import as_number
from .substitutes import lstm, takes_lstm

Call = tuple[Any, Sequence[Any]]  # the tracer's variables for a function and its arguments


def _padding(tracer: Any, function: Any, args: Sequence[Any]) -> Call:
    if len(args) > 1 and isinstance(args[1], (TupleVariable, ListVariable)):
        args = [args[0], TupleVariable([as_number(tracer, width) for width in args[1].items]), *args[2:]]
    return function, args


def _recurrence(_tracer: Any, _function: Any, args: Sequence[Any]) -> Call:
    """PyTorch would unroll every step, and may give the last states an axis too many."""
    proxies = [argument.as_proxy() for argument in args[:2]]
    fakes = tree_map_only(torch.fx.Proxy, lambda proxy: proxy.node.meta["example_value"], proxies)
    if len(args) != lstm.__code__.co_argcount or not takes_lstm(*fakes):
        raise exc.Unsupported("dparrays leaves this LSTM to eager PyTorch")
    return TorchInGraphFunctionVariable(lstm), args


_CHANGES: dict[int, Callable[[Any, Any, Sequence[Any]], Call]] = {
    id(torch.nn.functional.pad): _padding,
    id(torch._C._nn.pad): _padding,
    id(torch.lstm): _recurrence,
}


def install_hooks(backend: object) -> None:
    call_function, wrap_float = TorchInGraphFunctionVariable.call_function, VariableBuilder.wrap_symfloat

    @functools.wraps(call_function)
    def call_changed(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if (change := _CHANGES.get(id(function.value))) and backend_of(tracer) is backend:
            function, args = change(tracer, function, args)
        return call_function(function, tracer, args, kwargs)

    def before_jump(jump: Any, tracer: Any, instruction: Any) -> None:
        if backend_of(tracer) is backend:
            tracer.stack[-1] = as_number(tracer, tracer.stack[-1])
        jump(tracer, instruction)

    @functools.wraps(wrap_float)
    def wrap_setting(builder: Any, value: float) -> Any:
        """`dynamic=True` would make a tensor on the host of every `eps` and scale, not only if it changes."""
        is_setting = backend_of(builder.tx) is backend and isinstance(builder.source, AttrSource)
        with config.patch(assume_static_by_default=is_setting or config.assume_static_by_default):
            return wrap_float(builder, value)

    VariableBuilder.wrap_symfloat = wrap_setting  # type: ignore[method-assign,assignment]
    admit_recurrent(torch.nn.LSTM, backend)
    TorchInGraphFunctionVariable.call_function = call_changed  # type: ignore[method-assign,assignment]
    for kind in (symbolic_convert.InstructionTranslator, symbolic_convert.InliningInstructionTranslator):
        for name, code in dis.opmap.items():
            if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
                kind.dispatch_table[code] = functools.partial(before_jump, kind.dispatch_table[code])
