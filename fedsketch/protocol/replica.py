"""A copy of the model that follows the broadcasts. The server and every client run the same one."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from fedsketch import kernels
from fedsketch.clipping import Clipper
from fedsketch.clipping.batches import Batch, LossFn, size_of, take
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.errors import FedsketchError
from fedsketch.methods import METHODS, Options
from fedsketch.methods.base import Tensors
from fedsketch.methods.mask import whole_names
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.task import Task

_UNCLIPPED_MICROBATCH = 1024


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    """Processes on one machine take its GPUs in turn, unless `name` says which."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and gpus == 0):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or local_rank % max(gpus, 1))
    if index >= gpus:
        raise FedsketchError(f"device {name} is not available: torch sees {gpus} CUDA device(s)")
    return torch.device("cuda", index)


def learning_rate(settings: Settings, round: int) -> float:
    assert settings.lr is not None and settings.rounds is not None
    done = round / settings.rounds
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * share[settings.lr_schedule]


def _options(settings: Settings, parameters: dict[str, nn.Parameter]) -> Options:
    patterns = settings.unsketched.split(",") if settings.unsketched else []
    masked = "unsketched" in METHODS[settings.method].takes
    return Options(
        compression=settings.compression or 1,
        rows=settings.rows or 1,
        top_k=settings.top_k,
        top_h=settings.top_h,
        candidates=settings.candidates or 0,
        error_feedback=settings.error_feedback is not False,
        whole=whole_names(parameters, patterns, settings.unsketched_below or 0) if masked else frozenset(),
        momentum=settings.momentum,
        seed=settings.seed,
        clipped=settings.clip_norm is not None,
    )


class Replica:
    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.kernels: str = kernels.backend(device.type).NAME
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.model = task.build_model().to(device)
        refuse_mixing_modules(self.model)
        self.parameters = trainable(self.model)
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters.values()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters.values())  # now views of `weights`
        self.method = METHODS[settings.method](self.model, _options(settings, self.parameters))
        bound = settings.clip_norm or math.inf
        self.clipper = Clipper(self.model, task.loss, bound, microbatch=settings.microbatch, **self.method.folding)
        self.round = 0  # how many broadcasts it has applied
        self.state: Tensors = {}

    def apply(self, broadcast: Tensors) -> None:
        direction = self.method.direction(broadcast, self.round, self.state)
        lr = learning_rate(self.settings, self.round)
        if self.settings.weight_decay:
            self.weights.mul_(1 - lr * self.settings.weight_decay)
        self.weights.sub_(direction, alpha=lr)
        self.round += 1

    def gradient(self, loss: LossFn, batches: Iterable[Batch]) -> Tensors:
        """Summed over the examples, and not clipped."""
        step = self.settings.microbatch or _UNCLIPPED_MICROBATCH
        self.model.zero_grad()
        for batch in batches:
            for start in range(0, size_of(batch), step):
                loss(self.model, take(batch, slice(start, start + step))).sum().backward()
        return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()}
