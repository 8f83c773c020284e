"""Speak a text with a Piper voice, whose HiFi-GAN decoder runs on dparrays as one program.

ONNX Runtime runs the front end, from phonemes to latents. Needs `pip install ".[speech]"`.
"""

import argparse
import io
import json
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import dparrays as dpa

DEFAULT_VOICE = "en_US-ljspeech-medium"


class Layer:
    """One of the model's convolutions."""

    def __init__(self, node, weights):
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        self.op = dpa.conv if node.op_type == "Conv" else dpa.conv_transpose
        self.parameters = [dpa.freeze(onnx.numpy_helper.to_array(weights[name])) for name in node.input[1:]]
        self.options = {
            "stride": attributes["strides"],
            "dilation": attributes["dilations"],
            "padding": [attributes["pads"]],
        }

    def __call__(self, x):
        return self.op(x, *self.parameters, **self.options)


class Decoder:
    """HiFi-GAN: each stage upsamples, and then averages several residual blocks."""

    def __init__(self, model):
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        nodes = [n for n in model.graph.node if n.name.startswith("/dec/") and n.op_type.startswith("Conv")]
        if not nodes or any("/convs1." in node.name for node in nodes):
            raise ValueError("this is not a Piper voice of low or medium quality")
        self.input_name, self.stages = nodes[0].input[0], []
        self.first, self.last = Layer(nodes[0], weights), Layer(nodes[-1], weights)
        for node in nodes[1:-1]:
            if node.op_type == "ConvTranspose":
                self.stages.append((Layer(node, weights), {}))
            else:
                self.stages[-1][1].setdefault(node.name.split("/")[2], []).append(Layer(node, weights))

    @dpa.jit
    def __call__(self, latents):
        """From (batch, channels, frames) to (batch, samples)."""
        x = self.first(latents)
        for upsample, blocks in self.stages:
            x = upsample(leaky(x))
            outputs = [residual_block(x, layers) for layers in blocks.values()]
            x = sum(outputs[1:], outputs[0]) / len(outputs)
        return np.tanh(self.last(leaky(x, 0.01)))[:, 0]


def leaky(x, slope=0.1):
    return dpa.activate(x, ("leaky_relu", slope))


def residual_block(x, layers):
    for layer in layers:
        x = x + layer(leaky(x))
    return x


def session(model, inputs, outputs):
    """ONNX Runtime on the part of the model that leads from these tensors to those."""
    graph, needed, nodes = model.graph, set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - set(inputs):
            nodes.append(node)
            needed.update(node.input)
    known = {value.name: value for value in graph.input}
    ends = (
        [
            known.get(name) or onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in names
        ]
        for names in (inputs, outputs)
    )
    part = onnx.helper.make_graph(
        nodes[::-1], "part", *ends, [t for t in graph.initializer if t.name in needed]
    )
    part = onnx.helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)
    return onnxruntime.InferenceSession(part.SerializeToString(), providers=["CPUExecutionProvider"])


def load_voice(voice):
    """The model and settings of a voice, from a path or else by name from rhasspy/piper-voices."""
    if voice.endswith(".onnx"):
        paths = [voice, voice + ".json"]
    else:
        from huggingface_hub import hf_hub_download

        name = f"{voice.split('_')[0]}/{voice.replace('-', '/')}/{voice}.onnx"
        paths = [hf_hub_download("rhasspy/piper-voices", name + ending) for ending in ("", ".json")]
    return onnx.load(paths[0]), json.loads(Path(paths[1]).read_text(encoding="utf-8"))


def sentence_latents(text, model, settings, latent_name):
    from piper.phoneme_ids import phonemes_to_ids
    from piper.phonemize_espeak import EspeakPhonemizer

    names = [value.name for value in model.graph.input]
    front_end, scales = session(model, names, [latent_name]), settings["inference"]
    for phonemes in filter(None, EspeakPhonemizer().phonemize(settings["espeak"]["voice"], text)):
        ids = phonemes_to_ids(phonemes, settings["phoneme_id_map"])
        feed = {
            "input": np.array([ids]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.float32([scales["noise_scale"], scales["length_scale"], scales["noise_w"]]),
            "sid": np.array([0]),
        }
        yield front_end.run(None, {name: feed[name] for name in names})[0]


def encode_wave(audio, rate):
    encoded = io.BytesIO()
    with wave.open(encoded, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(audio * 32767).astype("<i2").tobytes())
    return encoded.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("out", type=Path, metavar="OUT.wav")
    parser.add_argument(
        "--voice", default=DEFAULT_VOICE, help="a name, or a .onnx file with its .onnx.json beside it"
    )
    options = parser.parse_args()
    if options.out.suffix.lower() != ".wav":
        parser.error(f"{options.out} must end in .wav")
    try:
        model, settings = load_voice(options.voice)
        if settings.get("num_speakers", 1) > 1:
            raise ValueError("voices with several speakers are not supported")
        decoder, rate = Decoder(model), settings["audio"]["sample_rate"]
        sentences = [
            decoder(z)[0] for z in sentence_latents(options.text, model, settings, decoder.input_name)
        ]
        if not sentences:
            raise ValueError("the text has nothing to say")
        options.out.write_bytes(encode_wave(np.concatenate(sentences), rate))
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"{options.out}: {sum(map(len, sentences)) / rate:.1f} s")


if __name__ == "__main__":
    main()
