"""A copy of the model that follows the broadcasts. The server and every client run the same one."""

import math

import torch

from fedsketch import kernels
from fedsketch.clipping import Clipper
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.errors import FedsketchError
from fedsketch.methods import METHODS, Options
from fedsketch.methods.base import Tensors
from fedsketch.protocol.settings import Settings
from fedsketch.protocol.task import Task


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


class Replica:
    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        assert settings.compression is not None and settings.rows is not None
        self.settings, self.device = settings, device
        self.kernels: str = kernels.backend(device.type).NAME
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.model = task.build_model().to(device)
        refuse_mixing_modules(self.model)
        self.parameters = trainable(self.model)
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters.values()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters.values())  # now views of `weights`
        clip_norm, compression, rows = settings.clip_norm, settings.compression, settings.rows
        options = Options(compression, rows, settings.top_k, settings.momentum, settings.seed, clip_norm is not None)
        self.method = METHODS[settings.method](self.model, options)
        self.clipper = Clipper(
            self.model,
            task.loss,
            clip_norm or math.inf,
            "auto",
            compression,
            rows=rows,
            microbatch=settings.microbatch,
        )
        self.round = 0  # how many broadcasts it has applied
        self.state: Tensors = {}

    def apply(self, broadcast: Tensors) -> None:
        direction = self.method.direction(broadcast, self.round, self.state)
        lr = learning_rate(self.settings, self.round)
        if self.settings.weight_decay:
            self.weights.mul_(1 - lr * self.settings.weight_decay)
        self.weights.sub_(direction, alpha=lr)
        self.round += 1
