"""Keeps the text of an error, which may depend on the examples, in the process that holds them."""

import contextlib
import logging
from collections.abc import Iterator

from fedsketch.errors import FedsketchError


class Redacted(FedsketchError):
    """Stands in for an error that must stay in this process. That is its `__context__`, which is never printed."""

    ENDING = ", and the cause is in its own log"


@contextlib.contextmanager
def redact_errors(who: str) -> Iterator[None]:
    """For code that reads examples, since an engine may carry an error to the server."""
    try:
        yield
    except Exception as error:
        logging.getLogger(__name__).error("%s failed: %s", who, error, exc_info=not isinstance(error, FedsketchError))
        raise Redacted(f"{who} failed{Redacted.ENDING}") from None
