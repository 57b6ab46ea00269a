"""The server's end of the link. It admits only the roster's sites, and each only as itself."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

from fedsketch.config.offers import Offer
from fedsketch.engines.sites import stream
from fedsketch.engines.sites.stream import Greeting
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.hub import LARGEST_HELLO, Done, Link, printable
from fedsketch.federation.roster import Identity, Roster, canonical

_LOG = logging.getLogger(__name__)
_MOST_STREAMS = 3  # of one site: its own, one that is replacing it, and a check
_MOST_IN_A_BATCH = 8  # replies
_PAUSE = 0.2  # the fewest seconds between two of a site's streams
_LONGEST_NAP = 0.05


@dataclass
class _Peer:
    """One stream. A site that connects again is a new node, since it may have lost its state."""

    site: int
    batches: queue.SimpleQueue[list[bytes] | None] = field(default_factory=queue.SimpleQueue)  # None ends the stream
    allowed: int = 0  # how many more replies it may send to the latest batch
    fault: str | None = None  # why it was closed


class Listener(Link):
    def __init__(self, identity: Identity, roster: Roster, address: str) -> None:
        self._names, self._greeting = roster.names, Greeting(roster=roster.fingerprint)
        self._sites = {card.certificate: site for site, card in enumerate(roster.sites)}
        self._lock, self._arrived = threading.Lock(), threading.Event()
        self._inbox = queue.SimpleQueue[tuple[int, bytes | Done]]()
        self._peers: dict[int, _Peer] = {}  # those that are connected
        self._site_of: dict[int, int] = {}
        self._ids, self._streams, self._last_stream = itertools.count(), Counter[int](), dict[int, float]()
        self.offers: dict[str, Offer] = {}
        self.refusing: set[int] = set()  # sites
        self.most_bytes: Callable[[], int] = lambda: 0  # in a reply, besides a hello
        threads = _MOST_STREAMS * len(self._names) + 4
        handler = {stream.METHOD: grpc.stream_stream_rpc_method_handler(self._session)}
        options = [*stream.OPTIONS, ("grpc.so_reuseport", 0), ("grpc.max_concurrent_streams", _MOST_STREAMS)]
        handlers = [grpc.method_handlers_generic_handler(stream.SERVICE, handler)]
        self._server = grpc.server(
            ThreadPoolExecutor(threads), handlers, options=options, maximum_concurrent_rpcs=threads
        )
        own = [(identity.tls_key, identity.card.certificate.encode())]
        try:
            self._server.add_secure_port(address, grpc.ssl_server_credentials(own, "".join(self._sites).encode(), True))
        except RuntimeError:
            raise FedsketchError(f"cannot listen on {address}: is it in use? --listen names another") from None
        self._server.start()

    def close(self) -> None:
        for node in self.nodes():
            self._drop(node, None)
        self._server.stop(1).wait()

    # The hub's side

    def nodes(self) -> list[int]:
        with self._lock:
            return list(self._peers)

    def site_of(self, node: int) -> int:
        return self._site_of[node]

    def name_of(self, node: int) -> str:
        return self._names[self._site_of[node]]

    def is_idle(self, node: int) -> bool:
        return (peer := self._peers.get(node)) is not None and not peer.allowed

    def send(self, node: int, letter: list[bytes]) -> None:
        with self._lock:
            if peer := self._peers.get(node):
                peer.allowed = _MOST_IN_A_BATCH
                peer.batches.put(letter)
            else:
                self._post(node, Done("its connection is lost"))

    def poll(self) -> Iterator[tuple[int, bytes | Done]]:
        self._arrived.clear()
        while not self._inbox.empty():
            yield self._inbox.get()

    def nap(self, seconds: float) -> None:
        self._arrived.wait(_LONGEST_NAP)

    def _post(self, node: int, reply: bytes | Done) -> None:
        self._inbox.put((node, reply))
        self._arrived.set()

    # gRPC's side, on its threads

    def _session(self, chunks: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """TLS has proved that the caller holds the key of a certificate. That must be one of the roster's own."""
        certificates = context.auth_context().get("x509_pem_cert") or []
        if (site := self._sites.get(canonical(certificates[0])) if certificates else None) is None:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "this site is not on the server's roster")
        assert site is not None
        with self._admitted(site, context):
            try:
                greeting = Greeting.read(next(chunks, b""))
                if problem := stream.mismatch(self._greeting, greeting):
                    raise FedsketchError(problem)
            except FedsketchError as error:
                _LOG.warning("%s is turned away: %s", self._names[site], printable(str(error)))
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            yield self._greeting.encode()
            if greeting.only_checks:
                return
            node, peer = self._connect(site, greeting.offer)
            if not context.add_callback(lambda: self._drop(node, "its connection is lost")):
                self._drop(node, "its connection is lost")
            threading.Thread(target=self._read, args=(node, peer, chunks), daemon=True).start()
            for batch in iter(peer.batches.get, None):
                yield from stream.chunks_of(batch)
            if peer.fault:
                context.abort(grpc.StatusCode.ABORTED, peer.fault)

    @contextlib.contextmanager
    def _admitted(self, site: int, context: grpc.ServicerContext) -> Iterator[None]:
        with self._lock:
            now = time.monotonic()
            if self._streams[site] >= _MOST_STREAMS or now < self._last_stream.get(site, -_PAUSE) + _PAUSE:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "this site connects too often")
            self._streams[site], self._last_stream[site] = self._streams[site] + 1, now
        try:
            yield
        finally:
            with self._lock:
                self._streams[site] -= 1

    def _connect(self, site: int, offer: Offer) -> tuple[int, _Peer]:
        for node in [node for node in self.nodes() if self._site_of[node] == site]:
            self._drop(node, "it has connected again")
        with self._lock:
            node = next(self._ids)
            self._site_of[node], self._peers[node], self.offers[self._names[site]] = site, _Peer(site), offer
            absent = set(self._names) - {self._names[peer.site] for peer in self._peers.values()}
            self._arrived.set()
            _LOG.info(
                "%s is connected%s", self._names[site], f"; not connected: {', '.join(sorted(absent))}" * bool(absent)
            )
            return node, self._peers[node]

    def _drop(self, node: int, fault: str | None) -> None:
        with self._lock:
            if peer := self._peers.pop(node, None):
                peer.fault = fault
                peer.batches.put(None)
                if peer.allowed:
                    self._post(node, Done(fault or "the server has stopped"))
                elif fault:
                    _LOG.info("%s has left: %s", self._names[peer.site], fault)

    def _read(self, node: int, peer: _Peer, chunks: Iterator[bytes]) -> None:
        fault = "it has hung up"
        try:
            for reply in stream.messages_in(chunks, lambda: max(self.most_bytes(), LARGEST_HELLO)):
                if isinstance(reply, bytes) and wire.kind_of(reply) == wire.Kind.HELLO:
                    self._check_hello(peer.site, reply)
                with self._lock:
                    if node not in self._peers:
                        return
                    if peer.allowed <= (reply != stream.ENDS_BATCH):
                        raise FedsketchError("it has sent more than it was asked for")
                    peer.allowed = 0 if reply == stream.ENDS_BATCH else peer.allowed - 1
                    if reply == stream.DECIDING:
                        _LOG.info("%s is waiting for its operator to accept the run", self._names[peer.site])
                    else:
                        self._post(node, reply if isinstance(reply, bytes) else Done())
        except FedsketchError as error:
            fault = printable(str(error))
        except grpc.RpcError:
            fault = "its connection is lost"
        finally:
            self._drop(node, fault)

    def _check_hello(self, site: int, data: bytes) -> None:
        """The hub takes a hello's word for which client a node holds, so it must be the one that TLS has shown."""
        tensors = wire.decode(data).tensors if len(data) <= LARGEST_HELLO else {}
        if "held" not in tensors or tensors["held"].tolist() != [site, len(self._names)] or "refusal" not in tensors:
            raise FedsketchError("its hello does not give its own place in the roster")
        if tensors["refusal"].numel():
            self.refusing.add(site)
        elif "real" not in tensors or tensors["real"].tolist() != [True]:
            raise FedsketchError("it claims to be a simulation")
        else:
            self.refusing.discard(site)
            _LOG.info("%s takes part", self._names[site])
