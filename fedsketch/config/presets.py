"""The figures that a run's defaults start from: tuned for a built-in model, or found from the shape of a user's own."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedsketch.clipping.model import trainable
from fedsketch.problem.task import Task
from fedsketch.settings import OWN_FILES, Settings


@dataclass(frozen=True)
class Preset:
    rounds: int
    batch_size: int | None  # None: a tenth of the examples, up to a limit
    compression: float | None  # None: whatever the noise makes free
    step: float  # the best learning rate times the clip norm, for the above at epsilon 3
    drift: float  # the deviation of the noise that a weight gathers in that run, at a step of 1
    unclipped_lr: float = 0.03
    cohort_lr: float = 0  # the same for a large cohort of clients, where it is known to bear more
    packed_from: float = 4  # the compression from which values have 8 bits
    client_rounds: int = 200  # where the unit is the client
    momentum: float = 0.9
    evaluations: int = 20
    rows: int = 1  # for sketches with a middling number of cells
    unsketched: str | None = None  # under automatic compression, which a few parameters have little say in
    clip_norm: float = 0.1  # so small that it clips nearly every gradient
    drift_power: float = 1  # the step falls with this power of the drift
    most_gain: float = 1.5  # the most by which less drift raises the step
    adaptive_walk: float = 0.1  # how far steps of one size, as Adam's are, would carry a weight at random
    model_bytes: float = math.inf  # as float32; infinite where the size decides no default

    def step_at(self, drift: float) -> float:
        """The learning rate times the clip norm, for a run with this much noise."""
        return self.step / max((drift / self.drift) ** self.drift_power, 1 / self.most_gain)


_TUNED = {
    ("digits", "mlp"): Preset(100, 360, 10.0, step=0.28, drift=0.102, unclipped_lr=0.1, packed_from=16),
    ("fashion-mnist", "mlp"): Preset(1172, 2048, 64.0, step=0.8, drift=0.030, cohort_lr=0.14, rows=6),
    ("fashion-mnist", "cnn"): Preset(1172, 2048, 10.0, step=0.4, drift=0.030),
    ("fashion-mnist", "cnn-wide"): Preset(293, 2048, 100.0, step=1.6, drift=0.0094),
    ("fashion-mnist", "scatter"): Preset(293, 8192, 10.0, step=1.6, drift=0.0071),
    ("shakespeare", "cnn"): Preset(100, 512, None, step=1.0, drift=0.016, client_rounds=40),
}
_PRETRAINED = Preset(
    24, 32, 100.0, step=0.26, drift=0.0563, client_rounds=24, momentum=0, evaluations=1, adaptive_walk=0.005
)
_ADAPTED = replace(_PRETRAINED, step=1.04, adaptive_walk=0.1)  # adapters bear a larger step than the weights do
_PRETRAINED_CLASSIFIER = Preset(
    100,
    None,
    None,
    step=0.17,
    drift=0.06,
    most_gain=4,
    momentum=0,
    evaluations=5,
    unsketched="head.*",
    adaptive_walk=0.005,
)
# The head's gain is as much lower as this step is larger, so it moves as fast.
_ADAPTED_CLASSIFIER = replace(_PRETRAINED_CLASSIFIER, step=0.68, unclipped_lr=0.12, adaptive_walk=0.1)
_GENERIC = Preset(200, None, None, step=0.3, drift=0.06)
_ON_FEATURES = Preset(200, None, None, step=0.25, drift=0.1, drift_power=0.75, most_gain=4)
_OF_THE_TASK = ("rounds", "batch_size", "client_rounds", "momentum", "evaluations", "packed_from", "adaptive_walk")
_MOST_FEATURES = 256  # more inputs are likely to be pixels or an embedding
# The norm of the loss's gradient in the outputs, for an example that the model gets wrong.
_WRONG_CLASS, _WRONG_NUMBER = 1.5, 2.5
_ROWS_OF_PERSON = 2  # a person's gradient is the sum over their rows, and this many stay whole


def preset_for(settings: Settings, task: Task) -> Preset:
    """It reads the model's shape and the public test set, and never a client's examples."""
    preset = _for_model(settings, task)
    if settings.method != "aimed":
        return preset
    # Whitened, every model takes the step of a pretrained one.
    share = 1 - (preset.momentum if settings.momentum is None else settings.momentum)
    kept = {name: getattr(preset, name) for name in _OF_THE_TASK}
    step, unclipped_lr = share * _PRETRAINED.step, share * _PRETRAINED.unclipped_lr
    return replace(_PRETRAINED, step=step, unclipped_lr=unclipped_lr, compression=None, **kept)


def _for_model(settings: Settings, task: Task) -> Preset:
    name, model = task.recipe.name, settings.model or ""
    if "/" in model and not task.recipe.before:
        if not isinstance(task.recipe.outputs, int):
            return _ADAPTED if settings.lora_rank or settings.tune == "lora" else _PRETRAINED
        preset = _ADAPTED_CLASSIFIER if settings.tune == "lora" else _PRETRAINED_CLASSIFIER
        return preset if task.recipe.own_model in (None, task.build_model) else replace(preset, unsketched=None)
    preset = _TUNED.get(("fashion-mnist" if name == "mnist" else name, model), _GENERIC)
    is_own = name in ("", *OWN_FILES) and settings.unit != "client" and not task.recipe.before
    if not is_own and settings.compression != "auto":
        return preset
    with torch.random.fork_rng(devices=[]):
        network = task.build_model()
    size = 4 * sum(p.numel() for p in trainable(network).values())
    if is_own and name in ("", "csv") and (clip_norm := _norm_of_a_mistake(network, task)):
        rows = _ROWS_OF_PERSON if settings.unit == "person" else 1
        # A learning rate that is given alone goes with the usual clip norm, and would diverge under a larger one.
        clip_norm = preset.clip_norm if settings.lr else float(f"{clip_norm * rows:.2g}")
        preset = replace(_ON_FEATURES, clip_norm=clip_norm)
    return replace(preset, model_bytes=size)


def _norm_of_a_mistake(model: nn.Module, task: Task) -> float | None:
    """About the norm of a wrong example's gradient, if the model is linear layers over a row of features.

    Below that norm, the few examples of a rare class or a long tail count for less than their share, and risks come
    out many times too low. Above it, there is only more noise.
    """
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    dense = [layer for layer in layers if isinstance(layer, nn.Linear)]
    if not dense or not all(isinstance(layer, nn.Linear | nn.LayerNorm) for layer in layers):
        return None
    inputs, outputs = task.recipe.active_inputs or dense[0].in_features, dense[-1].out_features
    if not task.recipe.active_inputs and inputs > _MOST_FEATURES:
        return None
    squared_norm = task.recipe.active_inputs or _squared_norm(task, inputs) or inputs
    hidden = dense[-1].in_features / 2 if len(dense) > 1 else 0
    is_number = 1 in (task.recipe.outputs, task.recipe.one_output)
    # With many classes, each has fewer examples to outweigh the noise.
    error = _WRONG_NUMBER if is_number else _WRONG_CLASS * math.sqrt(2 / max(outputs, 2))
    return min(error * math.sqrt(squared_norm + hidden + 1), 1e3)


def _squared_norm(task: Task, inputs: int) -> float | None:
    """The mean over the test set's rows, if there is one and its rows are the first layer's inputs."""
    rows = task.test_data[0] if isinstance(task.test_data, tuple) else None
    if not isinstance(rows, Tensor) or rows.shape[1:] != (inputs,):
        return None
    mean = float(rows.double().square().sum(1).nanmean())
    return mean if math.isfinite(mean) else None
