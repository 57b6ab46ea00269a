"""fedsketch's messages travel as opaque bytes inside Flower's."""

from typing import cast

from flwr.app import ConfigRecord, RecordDict

_KEY = "fedsketch"


def wrap(messages: list[bytes]) -> RecordDict:
    return RecordDict({_KEY: ConfigRecord({"messages": messages})})


def unwrap(content: RecordDict) -> list[bytes]:
    return cast(list[bytes], content.config_records[_KEY]["messages"])
