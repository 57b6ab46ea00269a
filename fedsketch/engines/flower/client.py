"""The clients' half of the Flower app.

A process may serve many nodes in turn, or be new for each message. So all that changes lives in the
node's `context.state`, and what a process keeps (data and model) is only a cache.
"""

import functools
from typing import cast

import safetensors.torch
from flwr.app import ConfigRecord, Context, Message

from fedsketch.engines.flower.records import unwrap, wrap
from fedsketch.errors import FedsketchError
from fedsketch.protocol.client import Clients, discreetly
from fedsketch.protocol.replica import pick_device
from fedsketch.protocol.setup import Setup
from fedsketch.tasks import load_task

_STATE = "fedsketch"
_load_task = functools.lru_cache(maxsize=1)(load_task)


@functools.lru_cache(maxsize=16)
def _clients(setup: Setup, node: int, nodes: int) -> Clients:
    settings = setup.settings
    with discreetly(f"loading the task on node {node}"):
        task = _load_task(settings)
    return Clients(setup, task, range(node, settings.clients, nodes), pick_device(settings.device))


def respond(message: Message, context: Context) -> Message:
    """The uploads of this node's clients: node p of n holds clients p, p + n, p + 2n and so on."""
    if not {"partition-id", "num-partitions"} <= context.node_config.keys():
        raise FedsketchError("the node config must give partition-id and num-partitions")
    (data,) = unwrap(message.content)
    stored = context.state.config_records.get(_STATE)
    setup = Setup.from_start(data) if stored is None else Setup.from_json(cast(str, stored["setup"]))
    clients = _clients(setup, int(context.node_config["partition-id"]), int(context.node_config["num-partitions"]))
    clients.restore(None if stored is None else safetensors.torch.load(cast(bytes, stored["replica"])))
    uploads = clients.handle(data)
    replica = safetensors.torch.save({name: x.cpu() for name, x in clients.export().items()})
    context.state[_STATE] = ConfigRecord({"setup": setup.as_json(), "replica": replica})
    return Message(wrap(uploads), reply_to=message)
