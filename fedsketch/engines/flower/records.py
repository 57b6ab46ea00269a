"""fedsketch's messages travel as opaque bytes inside Flower's."""

from flwr.app import ConfigRecord, RecordDict

from fedsketch.errors import FedsketchError

_KEY = "fedsketch"


def wrap(training: str, messages: list[bytes]) -> RecordDict:
    """`training` tells one from the next, since Flower keeps a node's state through a series of runs."""
    return RecordDict({_KEY: ConfigRecord({"training": training, "messages": messages})})


def unwrap(content: RecordDict) -> tuple[str, list[bytes]]:
    record = content.config_records.get(_KEY, ConfigRecord())
    training, messages = record.get("training"), record.get("messages")
    if not (isinstance(training, str) and isinstance(messages, list) and all(isinstance(x, bytes) for x in messages)):
        raise FedsketchError("the message is not fedsketch's: both halves of the Flower app must use fedsketch")
    return training, [x for x in messages if isinstance(x, bytes)]
