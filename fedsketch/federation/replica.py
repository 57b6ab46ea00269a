"""A copy of the model that follows the broadcasts. The server and every client run the same one."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.clipping.batches import Batch, LossFn, size_of, take
from fedsketch.clipping.model import refuse_mixing_modules, trainable
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.setup import Setup, cycle_of
from fedsketch.methods import METHODS, Method, Options
from fedsketch.methods.base import Tensors
from fedsketch.methods.mask import whole_names
from fedsketch.problem.task import Task
from fedsketch.settings import Settings
from fedsketch.sketch.quantising import dequantise

_UNCLIPPED_MICROBATCH = 1024
_DRIFT = 1e-4  # of the weights' norm: far above the rounding that devices differ by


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


def _options(settings: Settings, parameters: dict[str, nn.Parameter], compression: float) -> Options:
    patterns = settings.unsketched.split(",") if settings.unsketched else []
    masked = "unsketched" in METHODS[settings.method].takes
    return Options(
        compression=compression,
        rows=settings.rows or 1,
        top_k=settings.top_k,
        top_h=settings.top_h,
        candidates=settings.candidates or 0,
        error_feedback=settings.error_feedback is not False,
        whole=whole_names(parameters, patterns, settings.unsketched_below or 0) if masked else frozenset(),
        momentum=settings.momentum or 0,
        seed=settings.seed,
        held=cycle_of(settings) or 1 if (settings.bands or 1) > 1 else 1,
        clipped=settings.clip_norm is not None or settings.unit == "client",
    )


class Replica:
    def __init__(self, setup: Setup, task: Task, device: torch.device) -> None:
        self.setup, self.settings, self.device = setup, setup.settings, device
        self.kernels: str = kernels.backend(device.type).NAME
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            self.model = task.build_model().to(device).train()
        refuse_mixing_modules(self.model)
        self.parameters = trainable(self.model)
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters.values()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters.values())  # now views of `weights`
        self.round = 0  # the one that is under way, or next
        self.applied = 0  # how many broadcasts it has applied: an abandoned round has none
        self.state: Tensors = {}
        self.compression = 1.0 if self.settings.compression == "auto" else float(self.settings.compression or 1)
        self._methods: dict[float, Method] = {}
        self.method_at(self.compression)

    def method_at(self, compression: float) -> Method:
        if compression not in self._methods:
            options = _options(self.settings, self.parameters, self.setup.in_cells(compression, len(self.weights)))
            try:
                self._methods[compression] = METHODS[self.settings.method](self.model, options)
            except FedsketchError as error:
                if options.compression == compression:
                    raise
                raise FedsketchError(f"{error}, in cells; {compression:g} was asked for in bytes") from None
        return self._methods[compression]

    @property
    def method(self) -> Method:
        return self.method_at(self.compression)

    @property
    def cells_sent(self) -> int:
        """The length of a client's table, with its count if the clip norm adapts."""
        return self.method.cells + bool(self.setup.plan.count_share)

    @property
    def tag(self) -> int:
        """Names the round's hash and the model that it is used on."""
        return kernels.derive(self.method.hash_seed(self.round), self.method.cells, self.applied)

    def steered(self) -> Tensors:
        """What `turn_to` needs in a message."""
        auto = self.settings.compression == "auto"
        return {"compression": torch.tensor([self.compression], dtype=torch.float64)} if auto else {}

    def turn_to(self, message: wire.Message) -> Tensors:
        """Takes the message's round and compression, and returns the rest of it."""
        self.round, rest = message.round, dict(message.tensors)
        if self.settings.compression == "auto":
            self.compression = float(rest.pop("compression"))
        return rest

    def apply(self, update: wire.Message, memories: Iterable[Tensors] = ()) -> None:
        broadcast = dequantise(self.turn_to(update))
        for memory in memories:
            self.method.settle(broadcast, self.round, memory)
        direction = self.method.direction(broadcast, self.round, self.state)
        lr = learning_rate(self.settings, self.round)
        if self.settings.weight_decay:
            self.weights.mul_(1 - lr * self.settings.weight_decay)
        self.weights.sub_(direction, alpha=lr)
        self.round, self.applied = self.round + 1, self.applied + 1

    def fingerprint(self) -> Tensor:
        """Four random projections of the weights, new in each round."""
        hash = kernels.RotatedHash(len(self.weights), 1024, 1, kernels.derive(self.round, 0))
        return kernels.sketch(self.weights, hash).view(4, -1).double().sum(1).cpu()

    def matches(self, fingerprint: Tensor) -> bool:
        return bool((self.fingerprint() - fingerprint.cpu()).norm() <= _DRIFT * self.weights.norm().cpu())

    def export(self) -> Tensors:
        progress = torch.tensor([self.round, self.applied, self.compression], dtype=torch.float64)
        return {"weights": self.weights, "progress": progress, **wire.prefixed("state", self.state)}

    def restore(self, tensors: Tensors) -> None:
        if tensors["weights"].shape != self.weights.shape:
            raise FedsketchError(f"this model has {len(self.weights)} parameters, and the run's has another number")
        self.weights.copy_(tensors["weights"])
        round, applied, self.compression = tensors["progress"].tolist()
        self.round, self.applied = int(round), int(applied)
        self.state = {name: x.to(self.device) for name, x in wire.under("state", tensors).items()}

    def gradient(self, loss: LossFn, batches: Iterable[Batch]) -> Tensors:
        """Summed over the examples, and not clipped."""
        step = self.settings.microbatch or _UNCLIPPED_MICROBATCH
        self.model.zero_grad()
        for batch in batches:
            for start in range(0, size_of(batch), step):
                loss(self.model, take(batch, slice(start, start + step))).sum().backward()
        return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()}
