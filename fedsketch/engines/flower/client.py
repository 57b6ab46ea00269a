"""The clients' half of the Flower app.

A process may serve many nodes in turn, or be new for each message. So all that changes lives in the
node's `context.state`, and what a process keeps (data and model) is only a cache.
"""

import functools
import os
from typing import Any, cast

import safetensors.torch
from flwr.app import ConfigRecord, Context, Message
from torch import nn

from fedsketch.config.nodes import NodeConfig
from fedsketch.config.plugins import with_names
from fedsketch.engines.flower.cache import NodeCache
from fedsketch.engines.flower.halves import client_task
from fedsketch.engines.flower.records import unwrap, wrap
from fedsketch.engines.node import Node
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.problem.objective import OutputFn
from fedsketch.settings import Settings, parse

# Simulated nodes have no config of their own, and one person starts them and the server.
SIMULATION_VARIABLE, LEDGER_VARIABLE = "FEDSKETCH_SIMULATION", "FEDSKETCH_LEDGER"
_STATE = "fedsketch"
_LARGEST_STATE = 2**31 - 2**24  # a SuperNode gets it back in one protobuf message
_NODES = NodeCache()
_OWN = (
    "task", "model", "partition", "data-dir", "clients", "client-column", "schema", "label", "windows", "ledger",
    "device", "microbatch", "method", "optimizer", "encoding", "person-column", "classes", "site", "roster",
    "columns", "ignore", "categorical", "text-column", "prompt-column", "context",
)  # fmt: skip


def _is_simulated() -> bool:
    return os.environ.get(SIMULATION_VARIABLE) == "1"


def _operators_choices(context: Context, keys: tuple[str, ...], **given: str) -> tuple[int, int, Settings]:
    config = {key.lower().replace("_", "-"): value for key, value in context.node_config.items()}
    index, count = config.get("partition-id"), config.get("num-partitions")
    if not (isinstance(index, int) and isinstance(count, int) and 0 <= index < count):
        raise FedsketchError("the node config must give num-partitions, and a partition-id from 0 to one less")
    ledger = {"ledger": os.environ[LEDGER_VARIABLE]} if LEDGER_VARIABLE in os.environ else {}
    return index, count, parse(ledger | {key: config[key] for key in keys if key in config} | given)


def _reply(node: Node, message: Message, context: Context) -> Message:
    training, letter = unwrap(message.content)
    stored = context.state.config_records.get(_STATE)
    if stored and stored["training"] == training:
        clients = node.clients or node.join(wire.decode(cast(bytes, stored["introduction"])))
        clients.restore(safetensors.torch.load(cast(bytes, stored["clients"])))
    elif node.clients:
        node.clients.restore(None)
    replies = list(node.answer(letter))
    if node.clients:
        state = safetensors.torch.save({name: x.cpu().clone() for name, x in node.clients.export().items()})
        if len(state) + len(node.introduction) > _LARGEST_STATE and not _is_simulated():
            raise FedsketchError(
                "a SuperNode keeps at most 2 GiB between messages, and the trained weights with their momentum are "
                "more: train fewer of them, or use fedsketch serve"
            )
        context.state[_STATE] = ConfigRecord(
            {"training": training, "introduction": node.introduction, "clients": state}
        )
    return Message(wrap(training, replies), reply_to=message)


def _node(index: int, count: int, own: Settings, training: str) -> Node:
    config = NodeConfig(index, count, own, trusting=_is_simulated(), simulated=_is_simulated())
    return _NODES.get((index, count, own, training), lambda: Node(config))


def respond(message: Message, context: Context) -> Message:
    """The replies of this node's clients: node p of n holds clients p, p + n, p + 2n and so on."""
    training, _ = unwrap(message.content)
    return _reply(_node(*_operators_choices(context, _OWN), training), message, context)


def respond_with(
    message: Message,
    context: Context,
    model: nn.Module,
    dataset: Any,
    loss_fn: OutputFn,
    *,
    method: object = None,
    optimizer: object = None,
) -> Message:
    """The reply to `SketchStrategy` of a node that is one client. `model` is copied, and gets the server's weights.

    `method` and `optimizer` are plug-ins that the server may ask for, besides those in the node config.
    """
    names, objects = with_names({k: x for k, x in {"method": method, "optimizer": optimizer}.items() if x is not None})
    keys = ("data-dir", "ledger", "device", "microbatch", "method", "optimizer", "site", "roster")
    index, count, own = _operators_choices(context, keys, **names)
    task = functools.partial(client_task, model, dataset, loss_fn, count)
    config = NodeConfig(index, count, own, task, trusting=_is_simulated(), simulated=_is_simulated(), objects=objects)
    return _reply(Node(config), message, context)
