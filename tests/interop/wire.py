"""The Redis protocol on a bare socket, for comparing replies exactly."""

import socket
from collections.abc import Sequence
from typing import Any

Command = Sequence[bytes]
# A type byte with the value: bytes, or for an aggregate a list of replies.
Reply = tuple[str, Any]

MARK = b"the end of the batch"


def encode(commands: Sequence[Command]) -> bytes:
    """What a client sends."""
    parts = []
    for command in commands:
        parts.append(b"*%d\r\n" % len(command))
        parts += [b"$%d\r\n%b\r\n" % (len(word), word) for word in command]
    return b"".join(parts)


def decode(data: bytes) -> list[Reply]:
    """The replies in `data`, whose strings hold no CRLF."""
    lines = iter(data.split(b"\r\n")[:-1])

    def reply(line: bytes) -> Reply:
        kind, value = chr(line[0]), line[1:]
        if kind in "$=" and value != b"-1":
            text = next(lines)
            assert len(text) == int(value)
            return kind, text
        if kind in "*%~>" and value != b"-1":
            return kind, [reply(next(lines)) for _ in range(int(value) * (1 + (kind == "%")))]
        return (kind + "nil" if kind in "$*" else kind), value

    return [reply(line) for line in lines]


class Wire:
    """A connection that sends commands in batches."""

    def __init__(self, host: str, port: int) -> None:
        self.socket = socket.create_connection((host, port), timeout=60)

    def send(self, commands: Sequence[Command]) -> None:
        """Sends a batch and a mark to end it."""
        self.socket.sendall(encode([*commands, [b"PING", MARK]]))

    def receive(self) -> list[Reply]:
        """Everything up to the mark."""
        data = bytearray()
        while not data.endswith(MARK + b"\r\n"):
            more = self.socket.recv(1 << 20)
            assert more, f"the connection closed after {data[-500:]!r}"
            data += more
        return decode(bytes(data))[:-1]
