"""A TCP relay on loopback, for faults that must strike at a known point of a conversation."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self


class Relay:
    """Passes connections on to a test's own server."""

    def __init__(self, host: str, port: int) -> None:
        # Sees each piece that a client sends, before the server does.
        self.on_request: Callable[[bytes], object] = lambda data: None
        self._server = (host, port)
        self._listener = socket.create_server((host, 0))
        self._sockets: list[socket.socket] = []
        self._losing = False
        self.address = f"{host}:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    @contextmanager
    def losing_replies(self) -> Iterator[None]:
        """Drops what the server sends, and at the end cuts every connection."""
        self._losing = True
        yield
        self._hang_up(*self._sockets)
        self._losing = False

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                self._sockets += [client, server]
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                server.connect_ex(self._server)
                for args in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=args, daemon=True).start()

    def _pass_on(self, source: socket.socket, target: socket.socket, is_request: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_request:
                    self.on_request(data)
                if is_request or not self._losing:
                    target.sendall(data)
        self._hang_up(source, target)

    @staticmethod
    def _hang_up(*sockets: socket.socket) -> None:
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
