"""A site's end of the link. It only connects outwards, and only to the holder of the roster's server certificate."""

import contextlib
import itertools
import queue
from collections.abc import Iterator

import grpc

from fedsketch.engines.sites import stream
from fedsketch.engines.sites.stream import Greeting
from fedsketch.errors import FedsketchError
from fedsketch.federation.hub import printable
from fedsketch.federation.roster import TLS_NAME, Identity, Roster

_FINAL = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED)


class Unreachable(FedsketchError):
    """The stream could not be opened, or has ended. Another try may succeed."""


class Session:
    """One open stream."""

    def __init__(self, call: Iterator[bytes], outbox: queue.SimpleQueue[bytes | None], most_bytes: int) -> None:
        self._messages, self._outbox = stream.messages_in(call, lambda: most_bytes), outbox

    def next_batch(self) -> Iterator[bytes]:
        """Waits for the server's next messages, and gives them as they arrive."""
        try:
            for message in self._messages:
                if not isinstance(message, bytes):
                    return
                yield message
        except FedsketchError as fault:
            raise Unreachable(f"hung up on the server, having {fault}") from None
        raise Unreachable("the server has hung up")

    def reply(self, batch: list[bytes]) -> None:
        for chunk in stream.chunks_of(batch):
            self._outbox.put(chunk)

    def say_deciding(self) -> None:
        self._outbox.put(bytes([stream.DECIDING]))


class Connection:
    """gRPC's channel connects again by itself, with pauses that grow to two seconds."""

    def __init__(self, identity: Identity, roster: Roster, most_bytes: int) -> None:
        self._address, self._most_bytes = roster.address, most_bytes
        server, own = (card.certificate.encode() for card in (roster.server, identity.card))
        backoff = [(f"grpc.{name}_reconnect_backoff_ms", ms) for name, ms in (("initial", 200), ("max", 2000))]
        options = [*stream.OPTIONS, *backoff, ("grpc.ssl_target_name_override", TLS_NAME)]
        credentials = grpc.ssl_channel_credentials(server, identity.tls_key, own)
        self._channel = grpc.secure_channel(f"dns:///{roster.address}", credentials, options)

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def session(self, greeting: Greeting) -> Iterator[Session]:
        outbox = queue.SimpleQueue[bytes | None]()
        open_stream = self._channel.stream_stream(f"/{stream.SERVICE}/{stream.METHOD}")
        call = open_stream(itertools.chain([greeting.encode()], iter(outbox.get, None)))
        greeted = False
        try:
            if problem := stream.mismatch(Greeting.read(next(call, b"")), greeting):
                raise FedsketchError(printable(problem))
            greeted = True
            yield Session(call, outbox, self._most_bytes)
            outbox.put(None)
            with contextlib.suppress(grpc.RpcError, grpc.FutureTimeoutError, grpc.FutureCancelledError):
                call.exception(timeout=2)  # so that the last reply is on its way before the process ends
        except grpc.RpcError as error:
            raise self._explained(error, greeted) from None
        finally:
            outbox.put(None)
            call.cancel()

    def _explained(self, error: grpc.RpcError, greeted: bool) -> FedsketchError:
        details = printable(error.details() or "")
        if error.code() in _FINAL:
            return FedsketchError(f"the server at {self._address} turns this site away: {details}")
        if "CERTIFICATE_VERIFY_FAILED" in details:
            return WrongPeer(f"what answers at {self._address} is not the roster's server")
        # TLS 1.3 tells a client nothing when its certificate is turned down.
        hint = ". If this lasts, the server may not have this site's key on its roster"
        is_shut_out = not greeted and any(
            words in details for words in ("Socket closed", "reset by peer", "Broken pipe")
        )
        return Unreachable(
            f"no connection to {self._address}: {details.rpartition('last error: ')[2]}{hint * is_shut_out}"
        )


class WrongPeer(Unreachable):
    """TLS has failed on a certificate. Anyone on the path can make that happen, so it ends only a first try."""
