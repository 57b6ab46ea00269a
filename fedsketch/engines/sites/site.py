"""A site's resident process: it stays connected, and answers the runs that it accepts."""

import contextlib
import logging
import time
from collections.abc import Callable

from fedsketch.config.offers import Offer
from fedsketch.config.sites import SiteFolder
from fedsketch.engines.sites.connection import Connection, Session, Unreachable, WrongPeer
from fedsketch.engines.sites.participation import Participation, name_of
from fedsketch.engines.sites.stream import Greeting
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.clients import LOST, hello
from fedsketch.federation.hub import printable
from fedsketch.federation.roster import Roster
from fedsketch.federation.wire import Kind

_LOG = logging.getLogger(__name__)
_PAUSE = 0.25  # seconds between two streams
_MOST_REPLIES = 4  # to one batch, of which an honest server needs two


class Site:
    """`accepts` is given a run in plain words. A site that `stays` waits for the next run after each."""

    def __init__(self, folder: SiteFolder, roster: Roster, accepts: Callable[[str], bool], stays: bool = False) -> None:
        self._folder, self._roster, self._accepts, self._stays = folder, roster, accepts, stays
        self._held = range(roster.place_of(folder.identity), 0, len(roster.sites))
        self._greeting = Greeting(roster=roster.fingerprint, offer=Offer.of(folder.policy))
        self._run: Participation | None = None
        self._refusal: str | None = None  # of the run that was last proposed

    def _connection(self) -> contextlib.closing[Connection]:
        most_bytes = 10**6 * self._folder.policy.largest_message_mb
        return contextlib.closing(Connection(self._folder.identity, self._roster, most_bytes))

    def check_connection(self) -> None:
        greeting = self._greeting.model_copy(update={"only_checks": True})
        with self._connection() as connection, connection.session(greeting):
            pass

    def work(self) -> None:
        """Returns when a run has ended, and raises if it is refused, unless the site stays."""
        was_connected, said = False, ""
        with self._connection() as connection:
            while True:
                try:
                    with connection.session(self._greeting) as session:
                        _LOG.info("connected to %s at %s", self._roster.server.name, self._roster.address)
                        was_connected, said = True, ""
                        self._answer(session)
                    break
                except Unreachable as error:
                    if isinstance(error, WrongPeer) and not was_connected:
                        raise
                    if str(error) != said:
                        _LOG.info("%s; trying again", said := str(error))
                    time.sleep(_PAUSE)
        if self._refusal:
            raise FedsketchError(f"this site takes no part: {self._refusal}")

    def _answer(self, session: Session) -> None:
        """Until the stream breaks, or this site has nothing more to do."""
        while True:
            replies: list[bytes] = []
            for data in session.next_batch():
                replies = (replies + self._replies(data, session))[:_MOST_REPLIES]
            session.reply(replies)
            if self._run and self._run.is_finished:
                self._run = None
                if not self._stays:
                    return
            if self._refusal and not self._stays:
                return

    def _replies(self, data: bytes, session: Session) -> list[bytes]:
        """Whatever goes wrong ends this site's part in the run. The server is told only what depends on no row."""
        try:
            if wire.kind_of(data) == Kind.START:
                return self._start(data, session)
            return self._run.answer(data) if self._run and not self._run.is_finished else [LOST]
        except FedsketchError as error:
            self._refusal = printable(str(error))
        except Exception:
            _LOG.exception("cannot answer the server")
            self._refusal = "the site cannot read a message or store a result, and the cause is in its own log"
        self._run = None
        _LOG.warning("refused: %s", self._refusal)
        return [hello(self._held, refusal=self._refusal)]

    def _start(self, data: bytes, session: Session) -> list[bytes]:
        start, self._refusal = wire.decode(data), None
        if self._run is None or self._run.name != name_of(start):
            self._run = None  # first, to free its memory
            self._run = Participation(self._folder, self._roster, start)
        replies = self._run.answer(data)  # a hello, which spends nothing

        def asks(proposal: str) -> bool:
            session.say_deciding()
            return self._accepts(proposal)

        self._run.decide(asks)
        return replies
