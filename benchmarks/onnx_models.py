"""ONNX files: published models against ONNX Runtime, and exported ones against the backend."""

import functools
import importlib
import json
import random
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch

from . import whole
from .models import build
from .timing import OURS, Trial, digest, milliseconds, on_cpu, queued, timed

BACKEND = "The backend"


def _tokens(batch, rng, length):
    ids = rng.integers(1000, 20_000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _piper_phonemes(rng, length):
    """Letters with blanks between them. With no noise, both engines say the same."""
    ids = rng.integers(14, 39, length) * (np.arange(length) % 2 == 0)
    ids[[0, -1]] = 1, 2
    return {"input": ids[None], "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def _kokoro_phonemes(rng, length):
    style = np.random.default_rng(0).standard_normal((1, 256), "float32") / 10
    return {
        "input_ids": np.pad(rng.integers(43, 69, length - 2), 1)[None],
        "style": style,
        "speed": np.float32([1]),
    }


class Published(NamedTuple):
    repository: str
    file: str
    make_feed: Callable
    lengths: range
    text: str
    tolerance: float = 2e-3  # for the largest difference from ONNX Runtime, over the largest value

    def path(self):
        from huggingface_hub import hf_hub_download

        return hf_hub_download(self.repository, self.file)

    def feed(self, length):
        return self.make_feed(np.random.default_rng(length), length)


_MINILM, _PIPER = "Xenova/all-MiniLM-L6-v2", "rhasspy/piper-voices"
_SENTENCE = functools.partial(_tokens, 1), range(8, 48), "one sentence of 8 to 47 tokens"
_BATCH = functools.partial(_tokens, 16), range(49, 79), "16 sentences of 49 to 78 tokens"
_PHONEMES = _piper_phonemes, range(80, 110), "80 to 109 phoneme ids"
PUBLISHED = {
    "minilm": Published(_MINILM, "onnx/model.onnx", *_SENTENCE),
    "minilm-batch": Published(_MINILM, "onnx/model.onnx", *_BATCH),
    "minilm-quantized": Published(_MINILM, "onnx/model_quantized.onnx", *_SENTENCE, 0.1),
    "piper-medium": Published(_PIPER, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", *_PHONEMES),
    "kokoro": Published(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        _kokoro_phonemes,
        range(20, 30),
        "20 to 29 phonemes",
    ),
}
_ROUNDS = 5

# Its own process imports nothing but NumPy and the engine.
_START = """
import json, re, sys, time
start = time.perf_counter()
import numpy as np
if sys.argv[1] == "dparrays":
    from dparrays.onnx import InferenceSession
else:
    from onnxruntime import InferenceSession
session = InferenceSession(sys.argv[2])
session.run(None, dict(np.load(sys.argv[3])))
seconds, status = time.perf_counter() - start, open("/proc/self/status").read()
resident = int(re.search(r"VmRSS:\\s*(\\d+)", status)[1]) / 1024
print(json.dumps({"the first answer, s": seconds, "resident, MiB": resident}))
"""


def _session(job, path):
    if job.engine == OURS:
        from dparrays.onnx import InferenceSession

        return InferenceSession(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def new_lengths(job):
    """The mean time of a call. Lengths beyond both ends of the timed ones load the kernels."""
    model = PUBLISHED[job.case]
    session, lengths = _session(job, model.path()), list(model.lengths)
    results = [digest(session.run(None, model.feed(n))[0]) for n in (lengths[0] - 1, lengths[-1] + 1)]
    if job.case == "kokoro":  # it takes the phase of rounding errors, so no two engines agree on its samples
        results = [np.float32([len(y)]) for y in results]
    random.Random(0).shuffle(lengths)
    rounds = [[model.feed(n) for n in lengths[at::_ROUNDS]] for at in range(_ROUNDS)]

    def one_round():
        if not rounds:  # a further one would meet lengths again
            return {}
        calls = [functools.partial(session.run, None, feed) for feed in rounds.pop(0)]
        return {"first": statistics.mean(map(milliseconds, calls))}

    return Trial(one_round, {"first": np.concatenate(results)})


def start(job):
    """Of a new process, once another has filled the cache of kernels."""
    model, feed = PUBLISHED[job.case], Path(job.folder, f"{job.engine}.npz")
    np.savez(feed, **model.feed(model.lengths[len(model.lengths) // 2]))
    command = [sys.executable, "-c", _START, job.engine, model.path(), feed]

    def measure():
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    measure()
    return Trial(measure, {})


def exported(job):
    """Our variants come from PyTorch's old exporter and its new one."""
    if job.engine == BACKEND:
        return whole.inference(job._replace(engine=OURS))
    from dparrays.onnx import InferenceSession

    model, x = build(job.case, job.device, getattr(torch, job.dtype))
    calls, feed = {}, x.numpy() if job.device == "cpu" else importlib.import_module("cupy").asarray(x)
    for variant, dynamo in (("first", False), ("last", True)):
        path = Path(job.folder, f"{job.engine} {variant}.onnx")
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, (x,), path, input_names=["x"], opset_version=20, dynamo=dynamo)
        try:
            onnx.checker.check_model(path, full_check=True)
        except onnx.shape_inference.InferenceError:
            continue  # in float16 the old exporter mixes types after a mask, and no engine takes that file
        calls[variant] = functools.partial(InferenceSession(path).run, None, {"x": feed})
    return timed(calls, on_cpu if job.device == "cpu" else queued, lambda results: results[0])
