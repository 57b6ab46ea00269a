"""The only private names that these tests use. When the round is rebuilt, change this file and no other here."""

import contextlib
from unittest import mock

from fedsketch.cli import main
from fedsketch.config.nodes import NodeConfig
from fedsketch.engines.node import Node
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.settings import parse


def command(words):
    """Runs `fedsketch WORDS` in this process, and returns its exit status."""
    return main(words)


@contextlib.contextmanager
def listening():
    """Yields a list that gathers the local engine's encoded messages: each of the server's, and then its replies."""
    heard, handle = [], Clients.handle

    def tapped(self, data):
        heard.append(data)
        for reply in handle(self, data):
            heard.append(reply)
            yield reply

    with mock.patch.object(Clients, "handle", tapped):
        yield heard


def node(task):
    """A new node that holds all of a task's clients, as a function from one encoded message to its replies."""
    one = Node(NodeConfig(0, 1, parse({}), task))
    return lambda data: list(one.answer([data]))


def reencoded(data):
    """A message, read and written again."""
    return wire.decode(data).encode()
