"""A copy of the model that follows the broadcasts. The server and every client run the same one."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedsketch import kernels
from fedsketch.clipping.batches import Batch, mapped, take
from fedsketch.clipping.model import for_training, refuse_mixing_modules, trainable
from fedsketch.clipping.state import SteppedState, may_have_state
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.compressed import Compressed
from fedsketch.federation.setup import Setup
from fedsketch.kernels.reference import wide
from fedsketch.methods import Method, WorkerMethod
from fedsketch.methods.aimed import same_notes
from fedsketch.methods.base import Tensors
from fedsketch.privacy.mechanisms.base import Spec
from fedsketch.problem.made_up import probe_of
from fedsketch.problem.task import Task
from fedsketch.sketch.quantising import dequantise, quantise

_DRIFT = 1e-4  # of the weights' norm: far above the rounding that devices differ by


def first_weights_are_public(task: Task) -> bool:
    """A built-in loader's follow from the seed, or are pretrained. A user's model may have learned from its data."""
    return bool(task.recipe.name) and task.recipe.own_model in (None, task.build_model)


def _stay() -> None:
    """Stands in for a recurrent layer's `flatten_parameters`."""


def _keep_weights_in_place(model: nn.Module) -> None:
    """On CUDA a recurrent layer moves its weights to a buffer of its own, where no update would reach them.

    It does so when the model asks, and after every `functional_call`. Without that buffer cuDNN copies the weights.
    """
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters = _stay  # type: ignore[method-assign]
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class Replica:
    def __init__(self, setup: Setup, task: Task, device: torch.device) -> None:
        self.setup, self.device = setup, device
        self.kernels: str = kernels.backend(device.type).NAME
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(setup.seed)
            self.model = for_training(task.build_model().to(device))
        refuse_mixing_modules(self.model)
        _keep_weights_in_place(self.model)
        self.parameters = trainable(self.model)
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters.values()).detach()
        # The parameters become views of `weights`. One of a narrower type than the others is a rounded copy instead.
        self._rounded: list[tuple[nn.Parameter, Tensor]] = []
        runs = self.weights.split([p.numel() for p in self.parameters.values()])
        for p, run in zip(self.parameters.values(), runs, strict=True):
            if p.dtype == run.dtype:
                p.data = run.view(p.shape)
            else:
                self._rounded.append((p, run.view(p.shape)))
        self.may_move_state = may_have_state(self.model) and not first_weights_are_public(task)  # no built-in's moves
        self._model_state = SteppedState(self.model, task.loss)
        self._form: Batch | None = None
        self.round = 0  # the one that is under way, or next
        self.applied = 0  # how many broadcasts it has applied: an abandoned round has none
        self.state: Tensors = {}  # the method's momentum
        self.optimizer_state: Tensors = {}
        self.compression = setup.compression or 1.0
        self.clip_scale = 1.0  # the first clip norm over the present one
        self.statistics = setup.build_statistics(task)
        self.results: dict[int, Tensors] = {}  # of the stages that have one, by their place in the plan
        self._methods: dict[float, Method] = {}
        self.method_at(self.compression)
        self.aim_notes: Tensors = {}  # what the server has sent, or sends, for an aimed sketch
        self._probe, self._first_is_public, self._is_new = probe_of(task), first_weights_are_public(task), True

    def set_weights(self, weights: Tensor) -> None:
        self.weights.copy_(weights)
        self._round_weights()

    def _round_weights(self) -> None:
        for p, exact in self._rounded:
            p.data.copy_(exact)

    def move_state_on(self, like: Batch) -> None:
        """What the forward pass updates then takes a step with each broadcast, on made-up examples like these."""
        self._form = mapped(take(like, slice(0)), lambda x: x.to(self.device))

    def _move_state(self) -> None:
        if self._form is not None:
            self._model_state.step_to(self.applied, self._form)

    def aim(self, notes: Tensors | None = None) -> None:
        """Aims the sketch, if the method's is aimed: as the server's `notes` say, or on the server without any.

        First weights that are not public are among the notes, so that a node's own have no say in its bases.
        """
        if not self.setup.aimer or (notes and same_notes(notes, self.aim_notes)):
            return
        if self.version or not self._is_new:
            raise FedsketchError("the server changed the sketch's aim during the run")
        first = {} if self._first_is_public else {"first": self.weights.to("cpu", copy=True)}
        if notes is not None and (first or "first" in notes):
            if "first" not in notes or notes["first"].shape != self.weights.shape:
                raise FedsketchError("the aimed sketch needs the run's first weights, and the server has sent none")
            first = {"first": notes["first"].cpu()}
            self.set_weights(first["first"])
        rest = None if notes is None else {name: x for name, x in notes.items() if name != "first"}
        self.aim_notes = self.setup.aimer.aim(self.method, self.model, self._probe, rest) | first
        self._after_aiming()

    def _after_aiming(self) -> None:
        """The method's cells may have changed."""

    def method_at(self, compression: float) -> Method:
        if compression not in self._methods:
            self._methods[compression] = self.setup.build_method(self.model, compression)
        return self._methods[compression]

    @property
    def method(self) -> Method:
        return self.method_at(self.compression)

    def spec(self, memories: defaultdict[int, Tensors] | None = None) -> Spec:
        """Describes this round's sum. A client process passes what the method keeps for each of its clients."""
        setup, method = self.setup, self.method
        own = Compressed(method, self.round, setup.upload_bits, memories) if isinstance(method, WorkerMethod) else None
        counts, like = int(setup.plan.count_share > 0), wide(self.weights[:0])
        sizes = method.cells, counts, setup.units, setup.members, setup.upload_bits
        return Spec(self.round, *sizes, like, setup.text, own, rotates=setup.rotates_uploads)

    def spec_of_stage(self, index: int) -> Spec:
        """In messages, stages are numbered on from the last round, whenever they are played."""
        setup, cells, like = self.setup, self.statistics[index].cells(self.model), self.weights[:0].double()
        return Spec(setup.plan.rounds + index, cells, 0, None, setup.members, 32, like, setup.text)

    @property
    def units(self) -> float:
        """What sums are divided by. It is declared or noisy, and never the real number."""
        counts = (float(result["units"]) for _, result in sorted(self.results.items()) if "units" in result)
        return self.setup.units or next(counts, 1.0)

    @property
    def version(self) -> int:
        """How many of the server's updates it has had."""
        return self.applied + len(self.results)

    @property
    def tag(self) -> int:
        """Names the round's hash and the model that it is used on."""
        return kernels.derive(self.method.hash_seed(self.round), self.method.cells, self.version)

    # The messages that keep replicas in step

    def _chosen_compression(self) -> Tensors:
        return {} if self.setup.compression else {"compression": torch.tensor([self.compression], dtype=torch.float64)}

    def ask(self, stage: int | None = None) -> wire.Message:
        """Server: the call for the uploads of this round, or of a stage."""
        if stage is not None:
            return wire.Message(
                wire.Kind.ASK,
                self.setup.plan.rounds + stage,
                {"next_round": torch.tensor([self.round])},
                tag=self.version,
            )
        config = torch.cat([torch.tensor([self.clip_scale], dtype=torch.float64), self.fingerprint()])
        return wire.Message(wire.Kind.ASK, self.round, {"course": config, **self._chosen_compression()}, tag=self.tag)

    def update(self, broadcast: Tensors) -> wire.Message:
        """Server: the message that ends this round."""
        tensors = quantise(broadcast, self.setup.broadcast_bits) | self._chosen_compression()
        return wire.Message(wire.Kind.UPDATE, self.round, tensors, tag=self.version)

    def result(self, stage: int, result: Tensors) -> wire.Message:
        """Server: the message that ends a stage."""
        return wire.Message(wire.Kind.UPDATE, self.setup.plan.rounds + stage, result, tag=self.version)

    def stage_of(self, message: wire.Message) -> int | None:
        """None if the message is about a round of training, or about nothing in the plan."""
        index = message.round - self.setup.plan.rounds
        return index if 0 <= index < len(self.statistics) else None

    def _take_result(self, stage: int, result: Tensors) -> None:
        self.results[stage] = {name: x.to(self.device) for name, x in result.items()}
        with torch.no_grad():
            self.statistics[stage].apply(self.model, self.results[stage])

    def turn_to(self, message: wire.Message) -> Tensors:
        """Takes the message's round and compression, and returns the rest of it."""
        self.round, rest = message.round, dict(message.tensors)
        self.compression = self.setup.compression or float(rest.pop("compression"))
        return rest

    def apply(self, update: wire.Message, memories: Iterable[Tensors] = ()) -> None:
        if (stage := self.stage_of(update)) is not None:
            return self._take_result(stage, update.tensors)
        broadcast, setup, method = dequantise(self.turn_to(update)), self.setup, self.method
        if isinstance(method, WorkerMethod):
            for memory in memories:
                method.reset_error(broadcast, self.round, memory)
        gradient, lr = method.direction(broadcast, self.round, self.state), setup.learning_rate(self.round)
        if setup.weight_decay:
            self.weights.mul_(1 - lr * setup.weight_decay)
        setup.optimizer.step(self.weights, gradient, lr, self.optimizer_state)
        self.round, self.applied = self.round + 1, self.applied + 1
        self._round_weights()
        self._move_state()

    def fingerprint(self) -> Tensor:
        """Four random projections of the weights, new in each round."""
        hash = kernels.RotatedHash(len(self.weights), 1024, 1, kernels.derive(self.round, 0))
        return kernels.sketch(self.weights, hash).view(4, -1).double().sum(1).cpu()

    def matches(self, fingerprint: Tensor) -> bool:
        return bool((self.fingerprint() - fingerprint.cpu()).norm() <= _DRIFT * self.weights.norm().cpu())

    def for_a_start(self, has_first: bool = True) -> Tensors:
        """Server: what a new node restores. `has_first` says whether it can build the first weights for itself."""
        return self.export()

    def export(self) -> Tensors:
        progress = torch.tensor([self.round, self.applied, self.compression], dtype=torch.float64)
        states = wire.prefixed("state", self.state) | wire.prefixed("optimizer", self.optimizer_state)
        states |= wire.prefixed("aim", self.aim_notes)
        return {"weights": self.weights, "progress": progress, **states, **wire.numbered("stage", self.results)}

    def restore(self, tensors: Tensors) -> None:
        if tensors["weights"].shape != self.weights.shape:
            raise FedsketchError(f"this model has {len(self.weights)} parameters, and the run's has another number")
        self.aim(wire.under("aim", tensors))
        self._is_new = False
        self.set_weights(tensors["weights"])
        round, applied, self.compression = tensors["progress"].tolist()
        self.round, self.applied = int(round), int(applied)
        self.state, self.optimizer_state = (wire.under(part, tensors, self.device) for part in ("state", "optimizer"))
        self.results = {}
        for stage, result in sorted(wire.by_number(wire.under("stage", tensors)).items()):
            self._take_result(stage, result)
        self._move_state()
