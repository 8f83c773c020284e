"""Chat with SmolLM2-135M-Instruct, on dpnp arrays and with no PyTorch. The reply streams as it is made.

Needs `pip install ".[chat]"`. The first run downloads 270 MB and compiles the kernels.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import dparrays as dpa

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
CHUNK = 32  # tokens of a prompt that are read at once, so that one program serves every length


class Llama:
    """A decoder with a cache. The position is an array, so no token has the function traced again."""

    def __init__(self, config, weights, context=2048, mode=None, precision=None):
        if config.get("model_type") != "llama" or config.get("rope_scaling") or config.get("attention_bias"):
            raise ValueError("the model is not a plain Llama decoder in transformers' format")
        self.weights = {name.removesuffix(".weight"): dpa.freeze(a, mode) for name, a in weights.items()}
        self.step = dpa.jit(self.logits, precision=precision)
        self.head = self.weights.get("lm_head", self.weights["model.embed_tokens"])
        self.eps, self.context, self.length = config["rms_norm_eps"], context, 0
        self.size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        theta = config.get("rope_parameters", config)["rope_theta"]
        slots = context + CHUNK  # the last chunk's padding is written too, and later written over
        angles = np.arange(slots)[:, None, None] * theta ** (-np.arange(0, self.size, 2) / self.size)
        self.cos, self.sin = (dpa.freeze(np.float32(np.tile(f(angles), 2))) for f in (np.cos, np.sin))
        shape = (1, config["num_key_value_heads"], slots, self.size)
        self.caches = [
            [dpa.asarray(np.zeros(shape, "float32")) for _ in "kv"]
            for _ in range(config["num_hidden_layers"])
        ]

    def linear(self, name, x):
        return dpa.linear(x, self.weights[name])

    def norm(self, name, x):
        return dpa.rms_norm(x, self.weights[name], eps=self.eps)

    def attention(self, name, x, cache, positions):
        def rotated(y):
            first, second = np.split(y, 2, axis=-1)
            return y * cos + np.concatenate([-second, first], axis=-1) * sin

        cos, sin = self.cos[positions], self.sin[positions]
        q, k, v = (self.linear(f"{name}.{part}_proj", x).reshape(len(x), -1, self.size) for part in "qkv")
        for stored, new in zip(cache, (rotated(k), v), strict=True):
            stored[:, :, positions] = new.swapaxes(0, 1)
        y = dpa.attention(rotated(q).swapaxes(0, 1)[None], *cache, causal=True, lengths=positions[-1:] + 1)
        return self.linear(f"{name}.o_proj", y[0].swapaxes(0, 1).reshape(len(x), -1))

    def feed_forward(self, name, x):
        gate = dpa.activate(self.linear(f"{name}.gate_proj", x), "silu")
        return self.linear(f"{name}.down_proj", gate * self.linear(f"{name}.up_proj", x))

    def logits(self, numbers):
        """The logits after one token. `numbers` are the first one's position, its index, and the tokens."""
        start, last, tokens = numbers[0], numbers[1:2], numbers[2:]
        x, positions = self.weights["model.embed_tokens"][tokens], start + np.arange(len(tokens))
        for i, cache in enumerate(self.caches):
            layer = f"model.layers.{i}"
            y = self.norm(f"{layer}.input_layernorm", x)
            x = x + self.attention(f"{layer}.self_attn", y, cache, positions)
            x = x + self.feed_forward(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        return dpa.linear(self.norm("model.norm", x[last]), self.head)[0]

    def read(self, tokens):
        """Adds tokens to the conversation, and returns the logits of the next one."""
        if self.length + len(tokens) > self.context:
            raise ValueError(f"the conversation is longer than the context of {self.context} tokens")
        for at in range(0, len(tokens), CHUNK):
            chunk = tokens[at : at + CHUNK]
            padding = [0] * (CHUNK - len(chunk) if len(chunk) > 1 else 0)
            logits = self.step(dpa.asarray(np.array([self.length, len(chunk) - 1, *chunk, *padding])))
            self.length += len(chunk)
        return dpa.asnumpy(logits)

    def generate(self, prompt, most, stop, temperature=0.0):
        """Yields tokens until it makes the one to `stop` at. That one is not added to the conversation."""
        logits, rng = self.read(prompt), np.random.default_rng()
        for _ in range(most):
            noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0
            if (token := int(np.argmax(logits + noise))) == stop:
                return
            yield token
            logits = self.read([token])


def as_float32(dtype, shape, data):
    """NumPy lacks bfloat16, which is the upper half of a float32."""
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if dtype not in ("F16", "F32"):
        raise ValueError(f"weights must be floats of 16 or 32 bits, not {dtype}")
    return np.frombuffer(data, f"<f{int(dtype[1:]) // 8}").astype(np.float32).reshape(shape)


def load_model(name, *options):
    """The model and its tokenizer, from a folder, or else by name from the model hub."""
    if Path(name).is_dir():
        config, weights, tokenizer = (Path(name, file) for file in FILES)
    else:
        from huggingface_hub import hf_hub_download

        config, weights, tokenizer = (Path(hf_hub_download(name, file)) for file in FILES)
    arrays = {key: as_float32(**tensor) for key, tensor in deserialize(weights.read_bytes())}
    model = Llama(json.loads(config.read_text(encoding="utf-8")), arrays, *options)
    return model, Tokenizer.from_str(tokenizer.read_text(encoding="utf-8"))


def reply(model, tokenizer, message, most=512, temperature=0.0):
    """Yields the pieces of the answer. The model's cache remembers the earlier turns."""
    before = "" if model.length else f"<|im_start|>system\n{SYSTEM}"
    prompt = f"{before}<|im_end|>\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
    stream, stop = DecodeStream(skip_special_tokens=True), tokenizer.token_to_id("<|im_end|>")
    for token in model.generate(tokenizer.encode(prompt).ids, most, stop, temperature):
        yield stream.step(tokenizer, token) or ""  # a character may take several tokens


def typed_messages():
    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "message", nargs="?", metavar="MESSAGE", help="without one, each line of input is a turn"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name, or a folder with " + ", ".join(FILES))
    parser.add_argument("--tokens", type=int, default=512, help="the most in one reply")
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in the conversation")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--weights", choices=["int8"], help="a quarter of the memory, and quicker replies")
    parser.add_argument("--precision", choices=["float32", "half"], help="half reads long prompts quicker")
    options = parser.parse_args()
    if min(options.tokens, options.context) < 1 or options.temperature < 0:
        parser.error("--tokens and --context must be positive, and --temperature must not be negative")
    try:
        model, tokenizer = load_model(options.model, options.context, options.weights, options.precision)
        for message in typed_messages() if options.message is None else [options.message]:
            times = []
            for piece in reply(model, tokenizer, message, options.tokens, options.temperature):
                print(piece, end="", flush=True)
                times.append(time.perf_counter())
            print()
            if len(times) > 2:  # the second token may have waited for the compiler
                print(f"[{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second]", file=sys.stderr)
    except (ImportError, OSError, SafetensorError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
