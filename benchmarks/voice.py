"""The Piper decoder on dparrays beside ONNX Runtime, on the same latents: `python -m benchmarks.voice`."""

import functools
import time

import numpy as np

from dparrays.backends import cache

from .timing import median_times

TEXT = (
    "Hello there. The quick brown fox jumps over the lazy dog. A longer sentence shows how the time grows "
    "with the length of the audio, and whether a new length makes the library compile anything again."
)


def main():
    from examples import speak  # here, since asv imports this file from elsewhere

    model, settings = speak.load_voice(speak.DEFAULT_VOICE)
    decoder = speak.Decoder(model)
    session = speak.session(model, [decoder.input_name], ["output"])
    print(
        "| Audio, s | dparrays, ms | ONNX Runtime, ms | Speed-up | Difference | First call, ms | Compiled |"
    )
    print("|--:" * 7 + "|")
    for latents in list(speak.sentence_latents(TEXT, model, settings, decoder.input_name)):
        calls = (
            functools.partial(decoder, latents),
            functools.partial(session.run, None, {decoder.input_name: latents}),
        )
        before, start = cache.activity.compiled, time.perf_counter()
        audio, first, (expected,) = calls[0](), 1e3 * (time.perf_counter() - start), calls[1]()
        difference = np.abs(audio - expected.reshape(1, -1)).max()
        seconds = audio.size / settings["audio"]["sample_rate"]
        ours, theirs = median_times(calls, rounds=7)
        figures = f"{seconds:.1f} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {difference:.1e}"
        print(f"| {figures} | {first:.0f} | {cache.activity.compiled - before} |", flush=True)


if __name__ == "__main__":
    main()
