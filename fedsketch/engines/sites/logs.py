"""A log for an operator, on the terminal and in a file."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Warnings about a site's files go there too. They may quote a cell, so the file is its owner's alone."""
    path.touch(0o600)
    handlers: list[logging.Handler] = [logging.StreamHandler(), logging.FileHandler(path, encoding="utf-8")]
    loggers = [logging.getLogger(name) for name in ("fedsketch", "py.warnings")]
    with contextlib.ExitStack() as stack:
        for handler in handlers:
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            stack.callback(handler.close)
            for logger in loggers:
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
        stack.callback(loggers[0].setLevel, loggers[0].level)
        loggers[0].setLevel(logging.INFO)
        logging.captureWarnings(True)
        stack.callback(logging.captureWarnings, False)
        yield
