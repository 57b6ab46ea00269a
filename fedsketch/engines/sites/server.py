"""The server's process: it waits for the roster's sites, plays the run, and sees that each gets the result."""

import contextlib
import logging
import math
from dataclasses import replace
from pathlib import Path

from fedsketch.config.offers import with_offers
from fedsketch.config.preparation import Job, prepare
from fedsketch.engines.driver import drive
from fedsketch.engines.sites.listener import Listener
from fedsketch.errors import FedsketchError
from fedsketch.federation import checkpoints, roster, wire
from fedsketch.federation.hub import wait_until
from fedsketch.federation.wire import Kind, Message
from fedsketch.reports import folder
from fedsketch.settings import Settings

_LOG = logging.getLogger(__name__)
SITES, DELIVERED = "sites.txt", "delivered.txt"
_LINGER = 60.0  # the most seconds for which a finished run waits for sites that are away


def listening_address(address: str) -> str:
    """All of this machine's interfaces, unless the sites are told to connect to its loopback."""
    host, _, port = address.rpartition(":")
    return address if host in ("localhost", "[::1]") or host.startswith("127.") else f"[::]:{port}"


def serve(hub: Path, settings: Settings, listen: str | None = None) -> None:
    """A run that has begun in `settings.out` goes on, so that a service can simply be started again."""
    identity, members = roster.Identity(hub), roster.read(roster.Roster, hub / roster.ROSTER)
    if members.server != identity.card:
        raise FedsketchError(f"{hub / roster.ROSTER} is not this server's roster")
    has_begun = settings.out is not None and (settings.out / checkpoints.JOURNAL).exists()
    settings = settings.model_copy(update={"roster": hub / roster.ROSTER, "resume": has_begun})
    patience = settings.timeout if "timeout" in settings.model_fields_set else math.inf  # people may have to accept
    address = listen or listening_address(members.address)
    with contextlib.closing(Listener(identity, members, address)) as link:
        _LOG.info("listening on %s, with the roster %s", address, members.fingerprint)
        if not has_begun:
            folder.require_free(settings.out)
            _LOG.info("waiting for %s", ", ".join(members.names))
            if (
                not wait_until(
                    lambda: not list(link.poll()) and len(link.offers) == len(members.sites), patience, link.nap
                )
                and not link.offers
            ):
                raise FedsketchError(f"no site has connected in {patience:g} s")
            settings = with_offers(settings, dict(link.offers), len(members.sites))
        job = prepare(settings, "sites")
        job = replace(job, outline=replace(job.outline, sites=tuple(members.names)))
        _require_same_sites(job, members.names)
        link.most_bytes = lambda: job.server.largest_reply
        was_finished = (job.out / folder.SUMMARY).exists()
        drive(job, link, patience=patience, keeps_checkpoint=True)
        if (job.out / folder.SUMMARY).exists() and (job.out / checkpoints.CHECKPOINT).exists():
            with checkpoints.locked(job.out):
                if was_finished:
                    checkpoints.restore(job.out, job.server)
                _deliver(job, link, members.names)


def _require_same_sites(job: Job, names: list[str]) -> None:
    """Keys may be replaced between two parts of a run, and sites may not."""
    path = job.out / SITES
    if job.resumes and path.exists() and (before := path.read_text(encoding="utf-8").splitlines()) != names:
        raise FedsketchError(f"the run in {job.out} has the sites {', '.join(before)}, and the roster has others")
    if job.server.setup.plan.clients != len(names):
        raise FedsketchError(f"the run has {job.server.setup.plan.clients} clients, and the roster {len(names)} sites")
    job.out.mkdir(parents=True, exist_ok=True)
    checkpoints.write_whole(path, "".join(f"{name}\n" for name in names).encode())


def _deliver(job: Job, link: Listener, names: list[str]) -> None:
    """The last checkpoint is kept until every site has the result, so that one that is away can fetch it later."""
    server, path = job.server, job.out / DELIVERED
    delivered = set(path.read_text(encoding="utf-8").splitlines() if path.exists() else ())
    finish = Message(Kind.FINISH, server.replica.round, {}, tag=server.replica.version).encode()
    tries: dict[int, int] = {}

    def missing() -> list[str]:
        return [name for site, name in enumerate(names) if name not in delivered and site not in link.refusing]

    def all_served() -> bool:
        for node, reply in link.poll():
            if isinstance(reply, bytes) and wire.kind_of(reply) == Kind.FINISH:
                delivered.add(link.name_of(node))
                checkpoints.write_whole(path, "".join(f"{name}\n" for name in sorted(delivered)).encode())
                _LOG.info("%s has the result", link.name_of(node))
        for node in link.nodes():
            if (
                link.is_idle(node)
                and tries.get(node, 0) < 2
                and link.site_of(node) not in link.refusing
                and (node not in tries or link.name_of(node) not in delivered)
            ):
                link.send(node, [server.start(has_first=False), finish] if node in tries else [finish])
                tries[node] = tries.get(node, 0) + 1
        return not missing()

    if not wait_until(all_served, 1, link.nap):
        _LOG.info("waiting for %s to fetch the result", ", ".join(missing()))
        wait_until(all_served, min(job.timeout, _LINGER), link.nap)
    if missing():
        _LOG.warning("%s did not get the result; the same command offers it again", ", ".join(missing()))
    else:
        (job.out / checkpoints.CHECKPOINT).unlink()
