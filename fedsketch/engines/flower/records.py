"""fedsketch's messages travel as opaque bytes inside Flower's."""

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsketch.errors import FedsketchError

_KEY, _LONG_KEY = "fedsketch", "fedsketch-long"
# Flower sends a config record in one piece, which cannot exceed 2 GiB, and arrays in chunks of a request each.
_MOST_IN_ONE_PIECE = 2**29


def wrap(training: str, messages: list[bytes]) -> RecordDict:
    """`training` tells one from the next, since Flower keeps a node's state through a series of runs."""
    if sum(map(len, messages)) <= _MOST_IN_ONE_PIECE:
        return RecordDict({_KEY: ConfigRecord({"training": training, "messages": messages})})
    arrays = {str(place): Array("uint8", (len(data),), "bytes", data) for place, data in enumerate(messages)}
    return RecordDict({_KEY: ConfigRecord({"training": training}), _LONG_KEY: ArrayRecord(arrays)})


def unwrap(content: RecordDict) -> tuple[str, list[bytes]]:
    record, arrays = content.config_records.get(_KEY, ConfigRecord()), content.array_records.get(_LONG_KEY)
    training, messages = record.get("training"), record.get("messages") if arrays is None else _in_order(arrays)
    if not (isinstance(training, str) and isinstance(messages, list) and all(isinstance(x, bytes) for x in messages)):
        raise FedsketchError("the message is not fedsketch's: both halves of the Flower app must use fedsketch")
    return training, [x for x in messages if isinstance(x, bytes)]


def _in_order(arrays: ArrayRecord) -> list[bytes] | None:
    names = [str(place) for place in range(len(arrays))]
    return [arrays[name].data for name in names] if set(names) == set(arrays) else None
