"""ONNX models, in place of `onnxruntime.InferenceSession`. It needs the `onnx` extra.

model               reads and checks a file
table, handlers/    translate one operator each
translation, shapes walk the nodes, and keep shape arithmetic on the host
stages, steps       cut the graph where a size depends on the data, and run what lies between programs
session, bench      are what users call
"""

try:
    import onnx as _  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "dparrays.onnx needs the onnx package: install dparrays with its `onnx` extra"
    ) from error

from . import handlers  # noqa: F401
from .session import InferenceSession

__all__ = ["InferenceSession"]
