"""Speak a text with a Piper voice, whose ONNX file runs on dparrays as it is.

Needs `pip install ".[speech]"`.
"""

import argparse
import io
import json
import wave
from pathlib import Path

import numpy as np

from dparrays.onnx import InferenceSession

DEFAULT_VOICE = "en_US-ljspeech-medium"


def load_voice(voice):
    """The session and settings of a voice, from a path or else by name from rhasspy/piper-voices."""
    if voice.endswith(".onnx"):
        paths = [voice, voice + ".json"]
    else:
        from huggingface_hub import hf_hub_download

        name = f"{voice.split('_')[0]}/{voice.replace('-', '/')}/{voice}.onnx"
        paths = [hf_hub_download("rhasspy/piper-voices", name + ending) for ending in ("", ".json")]
    return InferenceSession(paths[0]), json.loads(Path(paths[1]).read_text(encoding="utf-8"))


def sentences(text, settings):
    """The ids of each one's phonemes."""
    from piper.phoneme_ids import phonemes_to_ids
    from piper.phonemize_espeak import EspeakPhonemizer

    found = EspeakPhonemizer().phonemize(settings["espeak"]["voice"], text)
    return [phonemes_to_ids(phonemes, settings["phoneme_id_map"]) for phonemes in found if phonemes]


def synthesize(session, settings, ids):
    """A voice with several speakers uses its first."""
    scales = settings["inference"]
    feed = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.float32([scales["noise_scale"], scales["length_scale"], scales["noise_w"]]),
        "sid": np.array([0]),
    }
    return session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})[0].ravel()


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
        session, settings = load_voice(options.voice)
        parts = [synthesize(session, settings, ids) for ids in sentences(options.text, settings)]
        if not parts:
            raise ValueError("the text has nothing to say")
        rate = settings["audio"]["sample_rate"]
        options.out.write_bytes(encode_wave(np.concatenate(parts), rate))
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"{options.out}: {sum(map(len, parts)) / rate:.1f} s")


if __name__ == "__main__":
    main()
