"""The models of the step benchmark, with random weights and random inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.contenders import Workload

_WORDS, _LETTERS = 16_000, 29


def _classify(out: Tensor, labels: Tensor) -> Tensor:
    """Each example's mean cross-entropy, over its tokens if it has several."""
    return F.cross_entropy(out.flatten(0, -2), labels.flatten(), reduction="none").view(len(labels), -1).mean(1)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.GroupNorm(32, outputs)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [*_conv(inputs, width, 1), nn.ReLU(True), *_conv(width, width, 3, stride)]
        else:
            layers = _conv(inputs, width, 3, stride)
        self.body = nn.Sequential(*layers, nn.ReLU(True), *_conv(width, self.outputs, 1 if bottleneck else 3))
        self.skip = nn.Sequential(*_conv(inputs, self.outputs, 1, stride) if inputs != self.outputs else [])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x), inplace=True)


def _resnet(depths: tuple[int, ...], bottleneck: bool, size: int, batch: int) -> Workload:
    layers, channels = [*_conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for i in range(depth):
            block = _Residual(channels, 64 << stage, 2 if stage and not i else 1, bottleneck)
            layers, channels = [*layers, block], block.outputs
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return Workload(model, (torch.randn(batch, 3, size, size),), torch.randint(10, (batch,)), _classify)


class _Logits(nn.Module):
    """A Hugging Face model. Each example gets its own positions and token types, because Opacus needs that."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        types = {"token_type_ids": torch.zeros_like(ids)} if hasattr(self.model, "bert") else {}
        return self.model(input_ids=ids, position_ids=positions, **types).logits


def _bert(layers: int, width: int, size: int, batch: int) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        hidden_size=width, num_hidden_layers=layers, num_attention_heads=width // 64, intermediate_size=4 * width
    )
    ids = torch.randint(config.vocab_size, (batch, size))
    return Workload(_Logits(BertForSequenceClassification(config)), (ids,), torch.randint(2, (batch,)), _classify)


def _gpt2(size: int, batch: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(use_cache=False)
    ids, labels = torch.randint(config.vocab_size, (2, batch, size))
    return Workload(_Logits(GPT2LMHeadModel(config)), (ids,), labels, _classify)


class _Named(nn.Module):
    """A Hugging Face model that takes its inputs under these names."""

    def __init__(self, model: nn.Module, *names: str, **options: Any) -> None:
        super().__init__()
        self.model, self._names, self._options = model.train(), names, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self._names, inputs, strict=True)), **self._options).logits


def _llama(checkpointing: bool, size: int, batch: int) -> Workload:
    """TinyLlama 1.1B, with 2 of its 22 layers and as much less of its vocabulary."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32_000 * 2 // 22, hidden_size=2048, intermediate_size=5632, num_hidden_layers=2,
        num_attention_heads=32, num_key_value_heads=4,
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ids, labels = torch.randint(config.vocab_size, (2, batch, size))
    return Workload(_Named(model, "input_ids", use_cache=False), (ids,), labels, _classify)


def _t5(size: int, batch: int) -> Workload:
    """T5-base, with 3 of its 12 layers on each side and as much less of its vocabulary."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=32_128 // 4, d_model=768, d_ff=3072, num_layers=3, num_heads=12)
    model = _Named(T5ForConditionalGeneration(config), "input_ids", "decoder_input_ids", use_cache=False)
    source, target, labels = torch.randint(config.vocab_size, (3, batch, size))
    return Workload(model, (source, target), labels, _classify)


def _whisper(size: int, batch: int) -> Workload:
    """Whisper-small, with 2 of its 12 layers on each side and as much less of its vocabulary, on 128 tokens."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    config = WhisperConfig(
        vocab_size=51_865 // 6, d_model=768, encoder_layers=2, decoder_layers=2, encoder_attention_heads=12,
        decoder_attention_heads=12, encoder_ffn_dim=3072, decoder_ffn_dim=3072, max_source_positions=size // 2,
        pad_token_id=0, bos_token_id=0, eos_token_id=0, decoder_start_token_id=0,
    )  # fmt: skip
    model = _Named(WhisperForConditionalGeneration(config), "input_features", "decoder_input_ids", use_cache=False)
    target, labels = torch.randint(config.vocab_size, (2, batch, 128))
    return Workload(model, (torch.randn(batch, 80, size), target), labels, _classify)


def _mixtral(size: int, batch: int) -> Workload:
    """Two layers in Mixtral's proportions at a quarter of its width: 8 experts, of which a token meets 2."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=2000, hidden_size=1024, intermediate_size=3584, num_hidden_layers=2, num_attention_heads=8,
        num_key_value_heads=2,
    )  # fmt: skip
    ids, labels = torch.randint(config.vocab_size, (2, batch, size))
    return Workload(_Named(MixtralForCausalLM(config), "input_ids", use_cache=False), (ids,), labels, _classify)


def _vision(family: str, size: int, batch: int) -> Workload:
    """The whole of Swin-T or ConvNeXt-T, which are the configurations' defaults."""
    import transformers

    config = getattr(transformers, f"{family}Config")(image_size=size, num_labels=1000)
    model = _Named(getattr(transformers, f"{family}ForImageClassification")(config), "pixel_values")
    return Workload(model, (torch.randn(batch, 3, size, size),), torch.randint(1000, (batch,)), _classify)


class _Speech(nn.Module):
    """Convolutions over a spectrogram, then bidirectional LSTMs and a letter for each frame."""

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Sequential(*_conv(1, 32, 11, 2), nn.ReLU(True), nn.Conv2d(32, 32, 5, (2, 1), 2), nn.ReLU(True))
        self.lstm = nn.LSTM(32 * 20, 512, 3, batch_first=True, bidirectional=True)
        self.letters = nn.Linear(1024, _LETTERS)

    def forward(self, spectrogram: Tensor) -> Tensor:
        return self.letters(self.lstm(self.front(spectrogram).flatten(1, 2).mT)[0])


def _speech(size: int, batch: int) -> Workload:
    labels = torch.randint(_LETTERS, (batch, (size + 1) // 2))
    return Workload(_Speech(), (torch.randn(batch, 1, 80, size),), labels, _classify)


class _Translation(nn.Module):
    """An LSTM encoder and decoder with attention."""

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.source, self.target = nn.Embedding(_WORDS, width), nn.Embedding(_WORDS, width)
        self.encoder, self.decoder = (nn.LSTM(width, width, 2, batch_first=True) for _ in range(2))
        self.words = nn.Linear(width, _WORDS)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        memory, state = self.encoder(self.source(source))
        queries = self.decoder(self.target(target), state)[0]
        return self.words(queries + F.scaled_dot_product_attention(queries, memory, memory))


def _translation(size: int, batch: int) -> Workload:
    source, target, labels = torch.randint(_WORDS, (3, batch, size))
    return Workload(_Translation(), (source, target), labels, _classify)


@dataclass(frozen=True)
class Architecture:
    build: Callable[[int, int], Workload]  # from the input size (pixels, tokens or frames) and the batch size
    batches: dict[int, tuple[int, int]]  # for each usual input size, a batch that fills a CPU and one for a GPU


ARCHITECTURES = {
    "resnet18": Architecture(partial(_resnet, (2, 2, 2, 2), False), {32: (128, 512), 224: (16, 128)}),
    "resnet50": Architecture(partial(_resnet, (3, 4, 6, 3), True), {224: (8, 64)}),
    "resnet152": Architecture(partial(_resnet, (3, 8, 36, 3), True), {224: (4, 32)}),
    "bert-base": Architecture(partial(_bert, 12, 768), {256: (8, 64)}),
    "bert-large": Architecture(partial(_bert, 24, 1024), {256: (2, 16)}),
    "gpt2": Architecture(_gpt2, {256: (8, 32)}),
    "llama": Architecture(partial(_llama, False), {256: (4, 32)}),
    "llama-checkpointed": Architecture(partial(_llama, True), {256: (4, 32)}),
    "t5": Architecture(_t5, {128: (8, 64)}),
    "whisper": Architecture(_whisper, {3000: (2, 16)}),
    "swin": Architecture(partial(_vision, "Swin"), {224: (8, 64)}),
    "convnext": Architecture(partial(_vision, "ConvNext"), {224: (8, 64)}),
    "mixtral": Architecture(_mixtral, {256: (4, 32)}),
    "speech-lstm": Architecture(_speech, {100: (16, 128)}),
    "translation-lstm": Architecture(_translation, {32: (32, 256)}),
}
