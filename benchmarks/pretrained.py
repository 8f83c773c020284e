"""Pretrained models from the model hub, each with one real input. They show what rounding costs."""

import torch
import transformers

TEXT = (
    "The ferry left the harbour an hour late, as the fog had not lifted and the pilot would not take her "
    "past the sandbanks blind. Most of the passengers went below to drink tea. An old teacher of geography "
    "stayed on deck, and explained to two children how the tides follow the moon, why the sea is salty, and "
    "how sailors found their longitude before there were satellites. They needed a clock that kept the time "
    "of their home port, she said, for every hour of difference at noon means fifteen degrees east or west. "
    "By the time that she had finished, the sun was out, and the white cliffs of the island stood ahead."
)
NAMES = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ViT": "google/vit-base-patch16-224",
}


class FirstResult(torch.nn.Module):
    def __init__(self, body, mask=None):
        super().__init__()
        self.body, self.mask = body, None if mask is None else torch.nn.Buffer(mask)

    def forward(self, x):
        options = {} if self.mask is None else {"attention_mask": self.mask, "use_cache": False}
        return self.body(x, **options)[0]


def _photo():
    from sklearn.datasets import load_sample_image

    square = torch.tensor(load_sample_image("flower.jpg")[None, :, 106:533]).permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(
        square / 127.5 - 1, 224, mode="bilinear", antialias=True
    ).contiguous()


def load(name, tokens=128):
    """The model and its input. The results are MiniLM's last hidden state, and the others' logits."""
    source = NAMES[name]
    if name == "ViT":
        return FirstResult(
            transformers.AutoModelForImageClassification.from_pretrained(source)
        ).eval(), _photo()
    ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids[:, :tokens]
    if name == "MiniLM":
        return FirstResult(transformers.AutoModel.from_pretrained(source)).eval(), ids
    body = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    mask = torch.full((1, 1, tokens, tokens), -torch.inf).triu(1)  # ONNX's old exporter cannot make one
    return FirstResult(body, mask).eval(), ids
