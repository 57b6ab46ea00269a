"""Notes that a node keeps about its clients until a run ends. They are its operator's: never sent, nor in `--out`."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import platformdirs

_WAIT_SECONDS = 10  # for the other nodes on this machine


def state_folder() -> Path:
    return platformdirs.user_state_path("fedsketch")


class Notes:
    """A text for each client, in an SQLite file in the state folder. Trouble with it is logged, and stops nothing."""

    def __init__(self, kind: str) -> None:
        self._kind, self._warned = kind, False

    def path(self, run: str) -> Path:
        return state_folder() / f".{run}.{self._kind}"

    def read(self, run: str, clients: Iterable[int]) -> dict[int, str]:
        """Of those that have one."""
        with self._forgiving():
            if run and self.path(run).exists():
                with self._transaction(run) as db:
                    rows = (db.execute("SELECT * FROM notes WHERE client = ?", (c,)).fetchone() for c in clients)
                    return dict(filter(None, rows))
        return {}

    def write(self, run: str, notes: Mapping[int, str]) -> None:
        if not (run and notes):
            return
        with self._forgiving():
            self.path(run).parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path(run).touch(0o600)
            with self._transaction(run) as db:
                db.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", notes.items())

    def forget(self, run: str) -> None:
        with self._forgiving():
            self.path(run).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _transaction(self, run: str) -> Iterator[sqlite3.Connection]:
        """It does not wait for the disk: a note that a power cut loses only leaves a check undone."""
        with contextlib.closing(sqlite3.connect(self.path(run), _WAIT_SECONDS)) as db, db:
            db.execute("PRAGMA synchronous=OFF")
            db.execute("CREATE TABLE IF NOT EXISTS notes (client INTEGER PRIMARY KEY, note TEXT)")
            yield db

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, sqlite3.Error) as error:  # RuntimeError: the user has no home folder
            if not self._warned:
                logging.getLogger(__name__).warning(
                    "cannot keep this run's %s, so --resume cannot check them: %s", self._kind, error
                )
            self._warned = True
