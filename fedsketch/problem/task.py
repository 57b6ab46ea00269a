"""What the round needs to know about a learning problem."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, LossFn
from fedsketch.clipping.model import copy_of
from fedsketch.errors import FedsketchError
from fedsketch.problem.datasets import ClientDatasets, read
from fedsketch.problem.hugging_face import Columns, arguments_of
from fedsketch.problem.metrics import Metric
from fedsketch.problem.objective import Objective, OwnObjective
from fedsketch.problem.outputs import OutputFn
from fedsketch.problem.people import People
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.scorer import Score


def _takes_labels(model: nn.Module) -> bool:
    return "labels" in (arguments_of(model) or inspect.signature(model.forward).parameters)


@dataclass(frozen=True, kw_only=True)
class Task:
    """A model, a loss and the clients' data. `Task.from_datasets` builds one from ordinary torch objects.

    A batch is a tuple or a dict of tensors whose first axis runs over the examples.
    """

    build_model: Callable[[], nn.Module]  # a new network at each call
    loss: LossFn  # (model, batch) -> one loss for each example
    score: Score  # (model, batch) -> each metric, for each example
    client_data: Callable[[int], Batch]  # all of a client's examples; no example belongs to two clients
    train_size: (
        int  # examples, or people if they have ids, over all clients. Public; 0 will do if the unit is the client
    )
    clients: int
    test_data: Batch | None = None  # the server's own, and public
    model: str = ""  # the name of the network, among those of the task
    redrawn_data: Callable[[int, int], Batch] | None = None  # by client and epoch, if examples change clients
    client_name: Callable[[int], str] = lambda _: "unnamed"  # in a ledger: the same in every run on this data
    files: Mapping[str, bytes] = field(default_factory=dict)  # public files that a run stores beside its model
    example: str = "an item of a client's data set"  # what one is, for the privacy statement
    person_ids: Callable[[int], Tensor] | None = None  # an int64 for each of a client's examples: whose it is
    recipe: Recipe = field(default_factory=Recipe)  # private
    has_fixed_rows: bool = False  # private: whether every reading is known to give the same bytes

    def __post_init__(self) -> None:
        if self.clients < 1 or self.train_size < 0:
            raise FedsketchError(
                f"a task needs clients and training examples, and has {self.clients} and {self.train_size}"
            )
        if self.person_ids and self.redrawn_data:
            raise FedsketchError("a task whose examples change clients cannot have person_ids, which are by client")

    @classmethod
    def from_datasets(
        cls,
        model: nn.Module | Callable[[], nn.Module],
        client_datasets: Sequence[Any] | Mapping[str, Any],
        loss_fn: OutputFn | None = None,
        test_dataset: Any = None,
        metrics: Mapping[str, Metric] | None = None,
        examples: int | None = None,
        *,
        person_ids: Sequence[Any] | Mapping[str, Any] | None = None,
    ) -> "Task":
        """A task from a data set for each client, each read only when that client is needed.

        `model` is a module, which is copied, or a function that builds one. `loss_fn` takes (outputs, targets). So
        does each of `metrics`, unless it is an object with `update`, `compute` and `reset`, as torchmetrics' are.
        Without `loss_fn` the model's own loss is used, which it must return when it is given `labels`.
        `examples` declares the number of training examples, so that nobody has to count them.
        `person_ids` is laid out like `client_datasets`, with an id for each example. The unit is then the person, and
        `examples` counts people.
        """
        if not callable(model):
            raise FedsketchError(f"model must be a module or a function that builds one, not a {type(model).__name__}")
        if loss_fn is None and isinstance(model, nn.Module) and not _takes_labels(model):
            raise FedsketchError("the model takes no labels and so has no loss of its own: it needs a loss_fn")
        objective = OwnObjective(metrics or {}) if loss_fn is None else Objective(loss_fn, metrics or {})
        columns = Columns.of(model)
        test_data = None if test_dataset is None else read(test_dataset, "the test set", columns)
        if test_dataset is not None and test_data is None:
            raise FedsketchError("the test set is empty: pass None to train without one")
        clients = ClientDatasets(client_datasets, test_data, columns)
        people = None if person_ids is None else People(person_ids, clients)
        return cls(
            build_model=partial(copy_of, model) if isinstance(model, nn.Module) else model,
            loss=objective.loss,
            score=objective.score,
            client_data=clients.data,
            train_size=(people or clients).count() if examples is None else examples,
            clients=len(clients),
            test_data=test_data,
            client_name=clients.name,
            person_ids=people.ids if people else None,
            recipe=Recipe(one_output=objective.one_output, row_ids=clients.row_ids, check_loss=objective.check_loss),
        )
