"""Hugging Face models as they come, at a small size, with none taking the general path."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fedsketch import Clipper
from fedsketch.clipping import routing
from fedsketch.clipping.strict import StrictClipper
from tests.oracle import MODES, assert_matches, tables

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


def translation(family, **options):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "use_cache": False}
    config = getattr(hf, f"{family}Config")(vocab_size=200, **sizes, **options)
    batch = text("tokens")
    return getattr(hf, f"{family}ForConditionalGeneration")(config), batch | {"decoder_input_ids": batch["input_ids"]}


def decoder(family, **options):
    config = getattr(hf, f"{family}Config")(vocab_size=200, num_key_value_heads=1, use_cache=False, **SMALL, **options)
    return getattr(hf, f"{family}ForCausalLM")(config), text("tokens")


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = hf.WhisperConfig(
        vocab_size=200, d_model=16, num_mel_bins=5, max_source_positions=12, max_target_positions=9, pad_token_id=0,
        bos_token_id=1, eos_token_id=1, decoder_start_token_id=1,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )  # fmt: skip
    ids = torch.randint(200, (4, 6))
    batch = {"input_features": torch.randn(4, 5, 24), "decoder_input_ids": ids, "labels": ids}
    return hf.WhisperForConditionalGeneration(config), batch


def pictures(family, **options):
    model = getattr(hf, f"{family}ForImageClassification")(getattr(hf, f"{family}Config")(patch_size=2, **options))
    return model, {"pixel_values": torch.randn(4, 3, 12, 12), "labels": CLASSES}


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
SWIN = {"image_size": 12, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}
NEWER = {
    "t5": lambda: translation("T5"),
    "whisper": whisper,
    "swin": lambda: pictures("Swin", **SWIN),
    "convnext": lambda: pictures("ConvNext", num_stages=2, hidden_sizes=[16, 24], depths=[1, 1]),
    "mixtral": lambda: decoder("Mixtral", num_local_experts=4),
    "mixtral, eager": lambda: decoder("Mixtral", num_local_experts=4, experts_implementation="eager"),
    "qwen": lambda: decoder(
        "Qwen2Moe", num_experts=6, moe_intermediate_size=8, shared_expert_intermediate_size=8
    ),
    "switch": lambda: translation(
        "SwitchTransformers", num_decoder_layers=1, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1,
        num_experts=3, expert_capacity=3,
    ),
}  # fmt: skip


def loss_in_any_precision(model, batch):
    """Torch's grouped product does not take the oracle's float64."""
    if next(model.parameters()).dtype == torch.float64:
        model.set_experts_implementation("eager")
    return loss(model, batch)


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("name", NEWER)
def test_the_newer_model_matches_the_oracle(device, name):
    model, batch = NEWER[name]()
    model, batch = model.eval().to(device), {key: x.to(device) for key, x in batch.items()}
    assert_matches(model, loss_in_any_precision, batch, compression=2)


def test_sorted_experts_with_no_capacity_are_not_checked_in_every_pass(monkeypatch):
    (model, batch), checked = NEWER["mixtral"](), []
    monkeypatch.setattr(routing, "require_same_in_halves", lambda *_: checked.append(True))
    clipper = Clipper(model.eval(), loss, 1.0)
    clipper(batch)
    clipper(batch)
    assert len(checked) == 1


@pytest.mark.filterwarnings("error:.*pass of its own", "ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("name", ["llama", "switch"])
def test_checkpointing_changes_nothing_even_with_dropout(device, name):
    model, batch = (CASES | NEWER)[name]()
    model, batch, found = model.train().to(device), {key: x.to(device) for key, x in batch.items()}, []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(Clipper(model, loss, 1.0, compression=2)(batch).table)
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("error:.*pass of its own", "ignore:`gradient_checkpointing_enable`")
def test_padding_in_one_example_changes_no_bit_of_another_in_a_strict_pass():
    """With no padding in a batch, the model would drop its mask. It also has position biases and checkpoints."""
    model, batch = translation("T5", dropout_rate=0.0)
    model.gradient_checkpointing_enable()
    clipper = StrictClipper(model.train(), loss, 1.0, 32, compression=2)
    assert clipper.shape_for(batch).width == 32
    together, alone = clipper(batch), [clipper({key: x[[i]] for key, x in batch.items()}) for i in range(4)]
    assert (together.table - sum(each.table for each in alone)).norm() < 1e-12
    torch.testing.assert_close(together.norms, tables(model, loss, batch, 2).norm(dim=1), rtol=1e-4, atol=0)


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
