"""`fedsketch join`."""

import logging
import sys
from pathlib import Path

from fedsketch.config.sites import SiteFolder
from fedsketch.engines.sites.logs import logging_to
from fedsketch.errors import FedsketchError
from fedsketch.federation import checkpoints, roster
from fedsketch.privacy.accounting import rounded_up

_LOG = logging.getLogger(__name__)


def _accept_any(proposal: str) -> bool:
    _LOG.info("%s", proposal)
    return True


def _ask(proposal: str) -> bool:
    _LOG.info("%s", proposal)
    print("Take part? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        _LOG.warning("there is nobody to ask: --accept takes every run that fits site.toml")
    return answer.strip().lower() in ("y", "yes")


def _terms(site: SiteFolder) -> str:
    own, terms = site.policy, site.ledger.terms
    spent = rounded_up(site.ledger.epsilon_of(site.ledger.statement()[1]))
    return (
        f"up to epsilon {own.epsilon:g} in a run for each {own.unit}, trusting {own.trust}; the ledger has spent "
        f"{spent} of {terms.epsilon:g}"
    )


def main(folder: Path, roster_file: Path, accept: bool = False, wait: bool = False, check: bool = False) -> None:
    from fedsketch.engines.sites.site import Site

    own, members = SiteFolder.open(folder.expanduser()), roster.read(roster.Roster, roster_file.expanduser())
    site = Site(own, members, _accept_any if accept else _ask, wait)
    with logging_to(own.path / "join.log"):
        _LOG.info(
            "roster: %s, with the server %s and the sites %s",
            members.fingerprint,
            members.server.name,
            ", ".join(members.names),
        )
        _LOG.info("data: %s", own.check_data())
        _LOG.info("policy: %s", _terms(own))
        if check:
            site.check_connection()
            _LOG.info("connection: the server answers, with the same roster and release. Nothing was spent")
            return
        with checkpoints.locked(own.path):
            _pin(own.path / roster.ROSTER, members)
            site.work()


def _pin(path: Path, members: roster.Roster) -> None:
    """The site works from its own copy, which also shows when the federation has changed."""
    try:
        before = roster.read(roster.Roster, path).fingerprint
    except FedsketchError:
        before = None
    if before != members.fingerprint:
        change = f"has changed from {before}" if before else "is new to this site"
        _LOG.warning("the roster %s: compare its fingerprint with the other operators, not through the server", change)
    members.write(path)
