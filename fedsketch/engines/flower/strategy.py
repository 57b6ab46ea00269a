"""The server's half of a Flower app that has its own model, loss and data."""

from collections.abc import Callable, Iterable
from logging import INFO
from typing import Any

import safetensors.torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

from fedsketch.clipping.model import require_module
from fedsketch.config.plugins import with_names
from fedsketch.config.preparation import prepare
from fedsketch.engines.driver import drive
from fedsketch.engines.flower.halves import server_task
from fedsketch.engines.flower.link import GridLink
from fedsketch.engines.flower.server import server_settings
from fedsketch.errors import FedsketchError
from fedsketch.reports import folder
from fedsketch.settings import OF_NAMED_TASKS, flag_name

_ONLY_START = "a round may take several exchanges and must be accounted, so call start: no other strategy can wrap this"


class SketchStrategy(Strategy):
    """Private, compressed training, by default at epsilon 3 for each example. Nodes answer with `respond_with`.

    `clients` and `examples`, over all clients, are declared and public. Where the unit is the client, `examples` may be
    left out, and is never used. `settings` are the command's, with `_` for `-`.
    """

    def __init__(self, model: nn.Module, *, clients: int, examples: int | None = None, **settings: Any) -> None:
        require_module(model)
        settings, self._objects = with_names(settings)
        self._model, self._values = model, {"clients": clients, "examples": examples, **settings}
        parsed = server_settings(self._values)
        given = parsed.model_fields_set
        if parsed.unit == "client":
            del self._values["examples"]
        elif examples is None:
            raise FedsketchError("SketchStrategy needs examples, their number over all clients, for the sample rate")
        if idle := [name for name in OF_NAMED_TASKS if name in given]:
            raise FedsketchError(f"SketchStrategy runs your own objects, so it takes no {flag_name(idle[0])}")
        if parsed.method == "aimed":
            raise FedsketchError(
                "method aimed runs the model on inputs like the task's, and SketchStrategy knows nothing of those: "
                "use fresh, or run a named task with serve and respond"
            )
        if given & {"rounds", "timeout"}:
            raise FedsketchError("give num_rounds and timeout to start, as with any strategy")

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Trains from `initial_arrays`, the model's state dict. `evaluate_fn` runs first, and after each round."""
        if train_config or evaluate_config:
            raise FedsketchError("nodes read no train_config or evaluate_config: give settings to SketchStrategy")
        settings = server_settings(self._values | {"task": "python", "rounds": num_rounds, "timeout": timeout})
        assert settings.clients
        task = server_task(self._model, initial_arrays.to_torch_state_dict(), settings.clients, settings.examples or 0)
        job, result = prepare(settings, "flower", task, self._objects), Result()
        replica = job.server.replica
        self.summary()

        def evaluate() -> bool:
            if evaluate_fn:
                metrics = evaluate_fn(replica.round, ArrayRecord(replica.model.state_dict()))
                if metrics is not None:
                    result.evaluate_metrics_serverapp[replica.round] = metrics
            return True

        if not job.resumes:
            evaluate()
        drive(job, GridLink(grid, timeout), evaluate)
        if (job.out / folder.SUMMARY).exists():  # perhaps from before
            replica.model.load_state_dict(safetensors.torch.load_file(job.out / folder.MODEL))
        result.arrays = ArrayRecord(replica.model.state_dict())
        return result

    def summary(self) -> None:
        log(INFO, "SketchStrategy: %s", ", ".join(f"{name}={value}" for name, value in self._values.items()))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        raise FedsketchError(_ONLY_START)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        raise FedsketchError(_ONLY_START)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Nobody is asked: a node's metrics would be a release that epsilon does not cover."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None
