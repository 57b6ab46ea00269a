"""A relay on loopback between one site and the server, which can be made to fail as a network does."""

import contextlib
import socket
import threading
import time


class Relay:
    def __init__(self, server_port: int) -> None:
        self._listener, self._server_port = socket.create_server(("127.0.0.1", 0)), server_port
        self.port = self._listener.getsockname()[1]
        self._sockets: list[socket.socket] = []
        self._silent_until = 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self, seconds: float) -> None:
        """Nothing passes for so long, and neither end is told."""
        self._silent_until = time.monotonic() + seconds

    def cut(self) -> None:
        """Ends the connections that are open."""
        sockets, self._sockets = self._sockets, []
        _shut(*sockets)

    def close(self) -> None:
        _shut(self._listener)
        self.cut()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                site = self._listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", self._server_port))
                except OSError:
                    site.close()
                    continue
                self._sockets += [site, server]
                for ends in ((site, server), (server, site)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                data = source.recv(2**16)
                time.sleep(max(0, self._silent_until - time.monotonic()))
                if not data:
                    break
                sink.sendall(data)
        _shut(source, sink)


def _shut(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
