"""Every table of a device: its cases, its peers, and what prepares an engine for a case."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from . import array_libraries, attention, half, onnx_models, single, sizes, steps, whole
from .cases import CASES
from .layers import LAYERS
from .models import CONVOLUTIONAL, MODELS, TRAINED, TRAINED_ON_A_GPU, TRAINED_TRANSFORMERS, TRANSFORMERS
from .peers import RUNTIMES
from .programs import PROGRAMS
from .timing import EAGER, relative_difference


class Table(NamedTuple):
    name: str
    title: str
    prepare: Callable
    inputs: dict[str, str]  # by case
    peers: tuple[str, ...]
    dtype: str
    tolerance: float  # for the difference from the first peer's result
    is_race: bool = True  # else its figures are measured once, and have no speed-up
    is_light: bool = False  # whether one process may serve case after case
    on_request: bool = False  # whether it runs only if `--only` names it
    at_once: int = 1000  # how many of its cases fit in memory together
    compare: Callable = relative_difference


def _shape(sizes):
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


def _described(case):
    if "x" not in case:
        return f"{_shape([case['batch'], case['steps'], case['inputs']])}, hidden {case['hidden']}"
    options = [f"{name} {case[name]}" for name in ("stride", "dilation", "groups") if case.get(name, 1) > 1]
    return ", ".join(
        [_shape(case["x"]), *[f"w {_shape(case.get('weight', ()))}"] * ("weight" in case), *options]
    )


def _model_tables(on_gpu, with_inductor):
    def inputs(models, share=1):
        shapes = {name: model.gpu_input if on_gpu else model.cpu_input for name, model in models.items()}
        return {name: _shape([batch // share, *rest]) for name, (batch, *rest) in shapes.items()}

    trainers = (EAGER, "Inductor") if on_gpu or with_inductor else (EAGER,)
    peers, dtype, tolerance = (
        (trainers, "float16", 5e-2) if on_gpu else ((*trainers, *RUNTIMES), "float32", 2e-4)
    )

    def training(name, title, names, **more):
        shapes = inputs({name: MODELS[name] for name in names}, 1 + on_gpu)
        kind = ("bfloat16", 0.3) if on_gpu else ("float32", 1e-2)
        return Table(name, title, whole.training, shapes, trainers, *kind, at_once=4)._replace(**more)

    if on_gpu:
        yield training("training", "Training", TRAINED_ON_A_GPU)
        others = [name for name in (*TRAINED, *TRAINED_TRANSFORMERS) if name not in TRAINED_ON_A_GPU]
        yield training("training-more", "Training other models", others)
        memory = {"prepare": whole.training_memory, "peers": (EAGER,), "is_race": False}
        yield training("training-memory", "Peak memory in training", TRAINED_ON_A_GPU, **memory)
    else:
        yield training("training", "Training convolutional models", TRAINED)
        yield training("training-transformers", "Training transformers", TRAINED_TRANSFORMERS)
    inference = functools.partial(
        Table, prepare=whole.inference, peers=peers, dtype=dtype, tolerance=tolerance
    )
    yield (convolutional := inference("convolutional", "Convolutional models", inputs=inputs(CONVOLUTIONAL)))
    yield inference("transformers", "Transformers", inputs=inputs(TRANSFORMERS), at_once=8 if on_gpu else 1)
    prompts = dict.fromkeys(["smollm", "gpt2"], f"{whole.NEW_TOKENS} tokens after {whole.PROMPT}")
    title = "`generate` with a static cache, for each token"
    yield Table("generate", title, whole.generation, prompts, trainers, dtype, tolerance, at_once=1 + on_gpu)
    narrow, title = functools.partial(whole.generation, weights="int8"), title + ", with int8 weights"
    yield Table("generate-int8", title, narrow, prompts, (EAGER,), dtype, 0.1, on_request=on_gpu, at_once=1)
    changing = {name: text for name, text in sizes.CASES.items() if name in MODELS or not on_gpu}
    yield Table("sizes", "Changing sizes", sizes.prepare, changing, (EAGER,), dtype, tolerance, is_race=False)
    if on_gpu:  # PyTorch's default flags allow TF32 in convolutions
        yield convolutional._replace(name="float32", dtype="float32", tolerance=2e-2)
        alone = {name: _shape([1, *MODELS[name].gpu_input[1:]]) for name in (*TRANSFORMERS, "resnet50")}
        prepare = functools.partial(whole.inference, samples=1)
        yield inference("batch-1", "One sample at a time", prepare=prepare, inputs=alone)
    else:
        models = inputs({name: MODELS[name] for name in ("resnet50", "unet", "bert-base")})
        yield Table(
            "many-cores", "Simulated efficiency", sizes.many_cores, models, (), dtype, 0, is_race=False
        )


def _layer_tables(on_gpu):
    dtype, tolerance = ("float16", 2e-2) if on_gpu else ("float32", 1e-3)
    table = functools.partial(Table, dtype=dtype, tolerance=tolerance, is_light=True)

    def operations(name, title, cases, peers=(), **more):
        if on_gpu and not name.startswith("upsampling"):  # those have a list for each device
            cases = {
                n: c | {"x": [c["x"][0] * c.get("gpu_batch", 32), *c["x"][1:]]} for n, c in cases.items()
            }
        inputs, prepare = (
            {n: _described(c) for n, c in cases.items()},
            functools.partial(single.operation, cases),
        )
        return table(name, title, prepare, inputs, (EAGER,) if on_gpu else (EAGER, *peers), **more)

    everyone, mixed = (*RUNTIMES, "ncnn"), "Transposed convolution, group norm, unpooling and the LSTM"
    forward, pairs = (CASES["gpu"], CASES["gpu training"]) if on_gpu else (CASES["cpu"], CASES["training"])
    both = ", forward and backward"
    yield operations("convolutions", "Convolutions", CASES["convolutions"], everyone)
    yield operations("convolutions-training", "Convolutions" + both, CASES["convolution training"])
    yield operations("upsampling", mixed, forward, RUNTIMES)
    yield operations(
        "upsampling-training", mixed + both, {n: c for n, c in pairs.items() if c["op"] != "conv"}
    )
    for name, title in [
        ("rows", "Pooling, norms, softmax and resizing"),
        ("rows-backward", "Their backward passes"),
    ]:
        chosen = {n: layer for n, layer in LAYERS.items() if layer.backward == name.endswith("backward")}
        inputs = {n: _shape(layer.gpu if on_gpu else layer.cpu) for n, layer in chosen.items()}
        yield table(name, title, single.layer, inputs, (EAGER,))
    inputs = {
        n: attention.described(case) for n, case in attention.CASES["cuda" if on_gpu else "cpu"].items()
    }
    yield table(
        "attention", "Attention, by batch, heads, queries and size", attention.prepare, inputs, (EAGER,)
    )
    inputs = {name: text for name, text in inputs.items() if "decoding" not in name}
    backward = functools.partial(attention.prepare, backward=True)
    yield table("attention-backward", "Its backward pass", backward, inputs, (EAGER,))
    yield operations("irregular", "Less regular convolutions", CASES["other convolutions"], everyone)
    inputs = {"tutorial": "4096² float32 values, or 2²⁴ pixels"}
    yield Table("kernels", "The tutorial's kernels", single.tutorial, inputs, (), "float32", 0, is_race=False)
    yield operations("depthwise", "Depthwise convolutions", CASES["depthwise"], everyone, on_request=True)
    yield operations(
        "upsampling-irregular", mixed + ", less regular", CASES["other"], RUNTIMES, on_request=True
    )
    inputs = {name: _shape(shape) for name, (_, shape) in single.CONVERTED.items()}
    yield table("convert", "Layers after `convert`", single.converted, inputs, (EAGER,), on_request=True)


def _half_tables(on_gpu):
    """On a GPU it only has to be no slower than the default."""
    table = functools.partial(Table, dtype="float32", tolerance=1e-2, on_request=on_gpu)
    for kind, title, names in [
        ("transformers", "Transformers", TRANSFORMERS),
        ("convolutional", "Convolutional models", half.CONVOLUTIONAL),
    ]:
        inputs = {n: _shape(MODELS[n].gpu_input if on_gpu else MODELS[n].cpu_input) for n in names}
        peers = (half.FLOAT32,) if on_gpu else (EAGER, *RUNTIMES)
        yield table(f"half-{kind}", f'{title} with `precision="half"`', half.model, inputs, peers, at_once=1)
    if on_gpu:
        inputs = {n: _shape([rows, side, side]) for n, (side, _, rows) in half.CHAINS.items()}
        title, peers = "Linear layers with int8 weights", (half.DEFAULT,)
        yield Table(
            "int8-layers", title, half.int8_chain, inputs, peers, "float16 or float32", 0.1, is_light=True
        )
    else:
        inputs, title = {n: _shape(sizes) for n, sizes in half.LAYERS.items()}, 'Linear layers with "half"'
        yield table("half-layers", title, half.layer, inputs, (half.FLOAT32,), is_light=True)


def _program_tables(device):
    peers = ("CuPy", "JAX") if device == "cuda" else ("NumPy", "dpnp", "JAX")
    table = functools.partial(Table, inputs=dict.fromkeys(PROGRAMS, ""), dtype="mostly float64", tolerance=1)
    checked = {"compare": array_libraries.disagreement, "is_light": True, "at_once": 4}
    yield table("programs", "NumPy programs", array_libraries.warm, peers=peers, **checked)
    yield table(
        "programs-cold", "First calls", array_libraries.cold, peers=("JAX",), is_race=False, at_once=4
    )
    if device == "cpu":
        inputs = {name: case.description for name, case in steps.CASES.items()}
        yield Table(
            "steps", "Training steps with `dpa.grad`", steps.prepare, inputs, ("JAX",), "float32", 1e-3
        )


def _onnx_tables(on_gpu):
    names = [name for name in MODELS if name not in ("gpt2", "smollm")]  # the old exporter refuses these
    dtype, tolerance = ("float16", 5e-2) if on_gpu else ("float32", 2e-4)
    title, peers = "Files from PyTorch's old and new exporter", (onnx_models.BACKEND,)
    inputs = dict.fromkeys(names, "")
    yield Table(
        "onnx-exports",
        title,
        onnx_models.exported,
        inputs,
        peers,
        dtype,
        tolerance,
        on_request=True,
        at_once=1,
    )
    if not on_gpu:
        inputs = {name: model.text for name, model in onnx_models.PUBLISHED.items()}
        table = functools.partial(Table, peers=("ONNX Runtime",), dtype="float32", tolerance=0.1, at_once=2)
        yield table(
            "onnx", "Published ONNX models, with a new length at every call", onnx_models.new_lengths, inputs
        )
        inputs = {name: "" for name in inputs if name != "minilm-batch"}
        yield table("onnx-start", "A new process with a warm cache", onnx_models.start, inputs, is_race=False)


def tables(device, with_inductor=False):
    """In the order of the run: what takes longest to prepare comes first."""
    on_gpu = device == "cuda"
    return [
        *_model_tables(on_gpu, with_inductor),
        *_half_tables(on_gpu),
        *_onnx_tables(on_gpu),
        *_program_tables(device),
        *_layer_tables(on_gpu),
    ]
