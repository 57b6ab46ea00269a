"""Hugging Face models of a few thousand random weights, each saved in a folder, and data that they can learn."""

import csv
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

hf = pytest.importorskip("transformers")
pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")

WORDS = {"cold": ["ice", "snow", "frost"], "warm": ["sun", "fire", "sand"], "wet": ["rain", "sea", "mud"]}
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *(x for words in WORDS.values() for x in words)]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def _saved(kind, config, folder):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind.from_config(config)
        for name, x in model.state_dict().items():  # or a norm that was left out would change nothing
            if x.is_floating_point() and x.dim() == 1:
                x += torch.rand_like(x) * (0.5 if "running" in name or "weight" in name else 0.1)
    model.save_pretrained(folder)
    return str(folder)


def text_encoder(folder, family="bert", pooling=None):
    vocabulary = {word: number for number, word in enumerate(_VOCABULARY)}
    hf.BertTokenizer(vocab=vocabulary, model_max_length=12).save_pretrained(folder)
    if pooling:
        modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16} if family == "distilbert" else _SIZES
    more = {"vocab_size": len(vocabulary), "max_position_embeddings": 16, "pad_token_id": 0, "initializer_range": 0.3}
    return _saved(hf.AutoModel, hf.AutoConfig.for_model(family, **sizes, **more), folder)


def picture_model(folder, family="resnet"):
    hf.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_mean=[0.2, 0.5, 0.7]).save_pretrained(folder)
    if family == "resnet":
        config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[12], depths=[1], layer_type="basic")
        return _saved(hf.AutoModelForImageClassification, config, folder)
    return _saved(hf.AutoModel, hf.Dinov2Config(**_SIZES, image_size=8, patch_size=4), folder)


def language_model(folder, chat_template=None):
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = hf.GPT2Tokenizer(vocab={x: i for i, x in enumerate(letters)}, merges=[])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    more = {"vocab_size": 257, "max_position_embeddings": 32, "bos_token_id": 256, "eos_token_id": 256}
    return _saved(hf.AutoModelForCausalLM, hf.LlamaConfig(**_SIZES, **more, tie_word_embeddings=True), folder)


def sentences(path, count, seed):
    """A table of texts, with their kind and their author, who has two. Returns the texts."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        kind = list(WORDS)[number % len(WORDS)]
        rows.append(
            [" ".join(["the", *draw.choices(WORDS[kind], k=draw.randint(2, 7))]), kind, f"{seed}-{number // 2}"]
        )
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["Text", "kind", "author"], *rows])
    return [row[0] for row in rows]


def pictures(folder, count, seed):
    """Red ones and blue ones, of several sizes."""
    draw = np.random.default_rng(seed)
    for number in range(count):
        (name, colour), side = [("red", (200, 0, 0)), ("blue", (0, 0, 200))][number % 2], 6 + number % 5
        (folder / name).mkdir(parents=True, exist_ok=True)
        pixels = draw.integers(0, 55, (side, 9, 3)) + colour
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
