"""The clients' half of the Flower app.

A process may serve many nodes in turn, or be new for each message. So all that changes lives in the
node's `context.state`, and what a process keeps (data and model) is only a cache.
"""

import functools
import os
from typing import cast

import safetensors.torch
from flwr.app import ConfigRecord, Context, Message

from fedsketch.engines.flower.records import unwrap, wrap
from fedsketch.engines.node import Node
from fedsketch.errors import FedsketchError
from fedsketch.protocol import wire
from fedsketch.protocol.settings import Settings, parse

LEDGER_VARIABLE = "FEDSKETCH_LEDGER"  # simulated nodes have no config of their own
_STATE = "fedsketch"
_OWN = ("task", "data-dir", "client-column", "ledger", "device")


@functools.lru_cache(maxsize=16)
def _node(index: int, count: int, own: Settings, run: int) -> Node:
    return Node(index, count, own)


def respond(message: Message, context: Context) -> Message:
    """The replies of this node's clients: node p of n holds clients p, p + n, p + 2n and so on."""
    config = context.node_config
    if not {"partition-id", "num-partitions"} <= config.keys():
        raise FedsketchError("the node config must give partition-id and num-partitions")
    ledger = {"ledger": os.environ[LEDGER_VARIABLE]} if LEDGER_VARIABLE in os.environ else {}
    own = parse(ledger | {key: config[key] for key in _OWN if key in config})
    node = _node(int(config["partition-id"]), int(config["num-partitions"]), own, context.run_id)
    if stored := context.state.config_records.get(_STATE):
        clients = node.clients or node.join(wire.decode(cast(bytes, stored["introduction"])))
        clients.restore(safetensors.torch.load(cast(bytes, stored["clients"])))
    elif node.clients:
        node.clients.restore(None)
    replies = list(node.answer(unwrap(message.content)))
    if node.clients:
        state = safetensors.torch.save({name: x.cpu() for name, x in node.clients.export().items()})
        context.state[_STATE] = ConfigRecord({"introduction": node.introduction, "clients": state})
    return Message(wrap(replies), reply_to=message)
