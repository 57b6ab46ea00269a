"""A task of which the server has only the model, and each node only its own examples."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import safetensors.torch
from torch import Tensor, nn

from fedsketch.clipping.model import require_module
from fedsketch.errors import FedsketchError
from fedsketch.problem.objective import OutputFn
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.task import Task
from fedsketch.settings import Settings

_FROZEN = "frozen.safetensors"  # the round itself moves only the weights that train


def _frozen(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model.state_dict(keep_vars=True).items() if not x.requires_grad}


def _elsewhere(*_: object) -> NoReturn:
    raise FedsketchError("the server has neither examples nor a loss")


def server_task(model: nn.Module, weights: Mapping[str, Tensor], clients: int, examples: int) -> Task:
    model = copy.deepcopy(model)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise FedsketchError(f"initial_arrays must be the model's state dict: {' '.join(str(error).split())}") from None
    frozen = {name: x.cpu().clone().contiguous() for name, x in _frozen(model).items()}
    return Task(
        build_model=partial(copy.deepcopy, model),
        loss=_elsewhere,
        score=_elsewhere,
        client_data=_elsewhere,
        train_size=examples,
        # It cannot tell what the model predicts, so it neither scores it nor sizes the clip norm to it.
        recipe=Recipe(name="flower", defaults={"holdout": 0.0}),
        clients=clients,
        files={_FROZEN: safetensors.torch.save(frozen)} if frozen else {},
    )


def client_task(
    model: nn.Module, dataset: Any, loss_fn: OutputFn, nodes: int, asked: Settings, files: Mapping[str, bytes]
) -> Task:
    require_module(model)
    if asked.clients != nodes:  # or one data set would be several clients, and its examples count several times
        raise FedsketchError(f"each node is one client, but clients is {asked.clients} and num-partitions is {nodes}")
    model, frozen = copy.deepcopy(model), safetensors.torch.load(files[_FROZEN]) if _FROZEN in files else {}
    if {name: x.shape for name, x in frozen.items()} != {name: x.shape for name, x in _frozen(model).items()}:
        raise FedsketchError("this node's model and the server's differ in their buffers or frozen parameters")
    model.load_state_dict(frozen, strict=False)
    alone = Task.from_datasets(model, [dataset], loss_fn, examples=0)  # a node has no use for the number
    assert alone.recipe.row_ids
    row_ids = partial(alone.recipe.row_ids, 0)
    recipe = dataclasses.replace(alone.recipe, row_ids=lambda _: row_ids())
    return dataclasses.replace(alone, clients=nodes, client_data=lambda _: alone.client_data(0), recipe=recipe)
