"""examples/chat.py, against the transformers library."""

import sys

import pytest

from tests.support import FULL, python

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from dparrays.numpy.function import Jitted  # noqa: E402
from examples import chat  # noqa: E402


@pytest.mark.skipif(not FULL, reason="long")
@torch.no_grad()
def test_a_tiny_llama_gives_transformers_logits_from_two_traces(monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=64, initializer_range=0.2)
    theirs, ids = transformers.LlamaForCausalLM(config), torch.randint(0, 64, (60,))
    ours = chat.Llama(config.to_dict(), {name: x.numpy() for name, x in theirs.state_dict().items()}, 60)
    traces, trace = [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda *call: traces.append(None) or trace(*call))
    expected = theirs(ids[None]).logits[0]
    for end in (40, 41, 42, 59, 60):
        logits = ours.read(ids[ours.length : end].tolist())
        torch.testing.assert_close(torch.from_numpy(logits), expected[end - 1], rtol=0, atol=1e-4)
    assert len(traces) == 2
    with pytest.raises(ValueError, match="longer than the context"):
        ours.read([1])


@pytest.mark.parametrize("files", [{}, {"config.json": "{}", "model.safetensors": "no weights"}])
def test_chat_names_what_is_wrong_with_a_model(tmp_path, monkeypatch, capsys, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["chat.py", "Hello", "--model", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        chat.main()
    assert ("header" if files else "model.safetensors") in capsys.readouterr().err


@pytest.mark.skipif(not FULL, reason="downloads 270 MB: run `make test-full`")
def test_chat_gives_transformers_reply():
    question, tokenizer = (
        "What is the capital of France?",
        transformers.AutoTokenizer.from_pretrained(chat.DEFAULT_MODEL),
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(chat.DEFAULT_MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    answer = theirs.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    found = python("examples/chat.py", question, "--tokens", "24").stdout
    assert found == tokenizer.decode(answer, skip_special_tokens=True) + "\n"
    assert "Paris" in found
