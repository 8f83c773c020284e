"""Graphs that a test builds by hand, run through `jit`."""

import dparrays as dpa
from dparrays.graph.nodes import Value
from dparrays.numpy.arrays import Traced
from tests.support import on_device


def run_sketch(sketch, *arrays):
    """`sketch(graph, *values)` gives a value or several."""

    def function(*given):
        tracer = given[0].tracer
        made = sketch(tracer.graph, *(x.value for x in given))
        return [Traced(tracer, value) for value in ([made] if isinstance(made, Value) else made)]

    return [dpa.asnumpy(y) for y in dpa.jit(function)(*map(on_device, arrays))]
