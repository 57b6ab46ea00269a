"""Hugging Face models as they come, at a small size, with none taking the general path."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fedsketch import Clipper
from tests.oracle import MODES, assert_matches

hf = pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def text(labels):
    mask = (torch.arange(7) < torch.tensor([7, 3, 5, 2])[:, None]).long()
    ids = torch.randint(1, 200, (4, 7)) * mask
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.masked_fill(mask == 0, -100) if labels == "tokens" else labels,
    }


def loss(model, batch):
    logits, labels = model(**{key: x for key, x in batch.items() if key != "labels"}).logits, batch["labels"]
    if labels.dim() == 1:
        return F.cross_entropy(logits, labels, reduction="none")
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none").sum(1) / labels[:, 1:].ge(0).sum(1)


def gpt2(kind="GPT2LMHeadModel"):
    config = hf.GPT2Config(
        vocab_size=200, n_positions=12, n_embd=16, n_layer=2, n_head=2, pad_token_id=0, bos_token_id=1, eos_token_id=1
    )
    return getattr(hf, kind)(config)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


def bert(kind):
    return getattr(hf, kind)(hf.BertConfig(vocab_size=200, max_position_embeddings=12, **SMALL))


CLASSES = torch.tensor([0, 1, 1, 0])
CASES = {
    "gpt2": lambda: (gpt2(), text("tokens")),
    "gpt2 classifier": lambda: (gpt2("GPT2ForSequenceClassification"), text(CLASSES)),
    "gpt2 lora": lambda: (with_lora(gpt2(), target_modules=["c_attn", "wte"], fan_in_fan_out=True), text("tokens")),
    "bert": lambda: (bert("BertForSequenceClassification"), text(CLASSES)),
    "bert masked": lambda: (bert("BertForMaskedLM"), text("tokens")),
    "bert lora": lambda: (with_lora(bert("BertForSequenceClassification"), task_type="SEQ_CLS"), text(CLASSES)),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SMALL)),
        {"pixel_values": torch.randn(4, 3, 8, 8), "labels": CLASSES},
    ),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, **SMALL)), text("tokens")),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", CASES)
def test_the_model_matches_the_oracle_and_trains_with_dropout(device, name):
    model, batch = CASES[name]()
    model, batch = model.eval().to(device), {key: x.to(device) for key, x in batch.items()}
    for mode in MODES:
        assert_matches(model, loss, batch, mode)
    assert_matches(model, loss, batch, compression=4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pass of its own")
        assert Clipper(model.train(), loss, 1.0, compression=4)(batch).norms.gt(0).all()
