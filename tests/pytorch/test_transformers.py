"""The models of the transformers library leave nothing to PyTorch: tiny ones, and pretrained ones."""

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.torch.backend import compile_graph
from tests.pytorch.compiling import assert_same, compiled, randn
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("ignore")]
downloads = pytest.mark.skipif(not FULL, reason="downloads a model: run `make test-full`")

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = SMALL | TOKENS | {"num_key_value_heads": 2}


def tiny(family, head="Model", **options):
    config = getattr(transformers, f"{family}Config")(**options)
    return getattr(transformers, family + head)(config).to(TORCH_DEVICE).eval()


def tokens(length=19, count=3):
    return torch.randint(3, 64, (count, length), device=TORCH_DEVICE)


def prompts(length=19):
    return {"input_ids": tokens(length), "use_cache": False}


def padded(length=19):
    seen = torch.arange(length) < torch.tensor([[length], [7], [12]])
    return {"input_ids": tokens(length), "attention_mask": seen.long().to(TORCH_DEVICE)}


def translations(length=19):
    return padded(length) | {"decoder_input_ids": tokens(length - 5), "use_cache": False}


def photos(_length=None):
    return {"pixel_values": randn(2, 3, 56, 56)}


MODELS = {
    "bert": (lambda: tiny("Bert", **SMALL, **TOKENS), padded),
    "llama": (lambda: tiny("Llama", **DECODER), prompts),
    "llama, spelled out": (lambda: tiny("Llama", **DECODER, attn_implementation="eager"), prompts),
    "mistral": (lambda: tiny("Mistral", **DECODER, sliding_window=8, head_dim=10), prompts),
    "gpt2": (lambda: tiny("GPT2", n_layer=1, n_embd=64, n_head=4, **TOKENS), prompts),
    "roberta": (lambda: tiny("Roberta", **SMALL, **TOKENS), padded),
    "mpnet": (lambda: tiny("MPNet", **SMALL, **TOKENS), padded),
    "t5": (
        lambda: tiny("T5", num_layers=1, d_model=64, d_kv=16, num_heads=4, d_ff=64, **TOKENS),
        translations,
    ),
    "vit": (lambda: tiny("ViT", **SMALL, image_size=56, patch_size=14), photos),
    "swin": (lambda: tiny("Swin", image_size=56, embed_dim=32, depths=[2], num_heads=[2]), photos),
}


def launched(explanation):
    assert not explanation.left
    return [launch.operation.split()[0] for launch in explanation.launches]


@pytest.mark.parametrize("name", MODELS if FULL else ["bert"])
@torch.no_grad()
def test_a_tiny_model_is_eagers_and_ours(name):
    make, draw = MODELS[name]
    model = make()
    fast = compiled(model, freeze=True)
    for length in (19, 24, 31) if FULL else (19,):  # its sizes become symbolic
        inputs = draw(length)
        assert_same(fast(**inputs)[0], model(**inputs)[0])
        found = launched(dpa.explain(fast, **inputs))
        assert "attention" in found
        assert not {"softmax", "matmul"} & {*found}


@torch.no_grad()
def test_a_models_floats_are_numbers_until_they_change():
    norm, x = transformers.models.llama.modeling_llama.LlamaRMSNorm(64).to(TORCH_DEVICE), randn(3, 19, 64)
    fast = torch.compile(norm, backend=compile_graph, dynamic=True, fullgraph=True)
    assert launched(dpa.explain(fast, x)) == ["rms_norm"]
    for step in range(torch._dynamo.config.recompile_limit + 2 if FULL else 0):
        norm.variance_epsilon = step + 0.5
        assert_same(fast(x), norm(x))


def generated(model, ids, count, **options):
    options |= {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "disable_compile": True,
    }
    output = model.generate(ids, max_new_tokens=count, min_new_tokens=count, **options)
    return output.sequences, torch.stack(output.logits)


def watched(model):
    """Compiles its `forward`. The list gains the explanation of each call."""
    fast, explanations = compiled(model.forward, freeze=True), []

    def forward(*args, **kwargs):
        results = []
        explanations.append(dpa.explain(lambda: results.append(fast(*args, **kwargs))))
        return results[0]

    forward.__wrapped__, model.forward = model.forward, forward  # `generate` reads its signature
    return explanations


@pytest.mark.parametrize("cache", ["static", "dynamic"] if FULL else ["static"])
@torch.no_grad()
def test_generate_gives_eagers_logits(cache):
    model, ids = tiny("Llama", "ForCausalLM", **DECODER), tokens(19, 1)
    expected, logits = generated(model, ids, 5, cache_implementation=cache)
    explanations = watched(model)
    found = generated(model, ids, 5, cache_implementation=cache)
    assert torch.equal(found[0], expected)
    assert_same(found[1], logits)
    assert all("attention" in launched(explanation) for explanation in explanations[1:])
    copies = [launch.operation for launch in explanations[-1].launches if launch.operation.startswith("copy")]
    assert not [copy for copy in copies if copy.count(",") > 2]  # of a cache, or of repeated heads


@downloads
@torch.no_grad()
def test_minilm_gives_eagers_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(name).to(TORCH_DEVICE),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    fast, texts = (
        compiled(model, freeze=True),
        ["A cat sits on the mat.", "Rain.", "The market fell sharply on Monday morning."],
    )
    for batch in texts, texts[:2]:
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to(TORCH_DEVICE)
        assert_same(fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
        assert "attention" in launched(dpa.explain(fast, **inputs))


@downloads
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@torch.no_grad()
def test_smollm_gives_eagers_tokens(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(TORCH_DEVICE)
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "The three primary colours are", return_tensors="pt"
    )
    expected, _ = generated(model, ids.input_ids.to(TORCH_DEVICE), 20, cache_implementation=cache)
    explanations = watched(model)
    assert torch.equal(
        generated(model, ids.input_ids.to(TORCH_DEVICE), 20, cache_implementation=cache)[0], expected
    )
    assert "attention" in launched(explanations[-1])


@downloads
@torch.no_grad()
def test_whisper_gives_eagers_text():
    name, seconds = "openai/whisper-tiny", np.arange(48_000) / 16_000
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).to(TORCH_DEVICE)
    processor = transformers.AutoProcessor.from_pretrained(name)
    hum = sum(np.sin(2 * np.pi * 120 * k * seconds * (1 + 0.05 * seconds)) / k for k in range(1, 20))
    features = processor(
        0.1 * hum * np.sin(7 * seconds) ** 2, sampling_rate=16_000, return_tensors="pt"
    ).input_features

    def transcribed():
        return processor.batch_decode(
            model.generate(features.to(TORCH_DEVICE), language="en", max_new_tokens=12)
        )

    expected = transcribed()
    heard, spoken = watched(model.model.encoder), watched(model)
    assert transcribed() == expected
    assert expected[0].strip()
    assert all("attention" in launched(explanation) for explanation in (heard[0], *spoken[1:]))
