"""A Flower federation in this process, with no network."""

import contextlib
from unittest import mock

from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity


def context_of(node_config=None, run_config=None):
    return Context(1, 1, node_config or {}, RecordDict(), run_config or {})


class _Grid:
    def __init__(self, app, contexts):
        self._app, self._contexts, self._replies, self._sent = app, contexts, [], 0

    def get_node_ids(self):
        return range(len(self._contexts))

    def push_messages(self, messages):
        for message in messages:
            self._sent += 1
            vars(message.metadata)["_message_id"] = str(self._sent)
            self._replies.append(self._app(message, self._contexts[message.metadata.dst_node_id]))
            yield str(self._sent)

    def pull_messages(self, ids):
        replies, self._replies = self._replies, []
        return replies


@contextlib.contextmanager
def grid_of(app, node_configs):
    """A node for each config, which answers with `app(message, context)`."""
    places = ({"partition-id": index, "num-partitions": len(node_configs)} for index in range(len(node_configs)))
    contexts = [context_of(place | config) for place, config in zip(places, node_configs, strict=True)]
    with mock.patch.multiple(TaskIdentity, _run_id=1, _node_id=1, _task_id=1):
        yield _Grid(app, contexts)
