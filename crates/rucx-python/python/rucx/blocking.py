"""The blocking API, for scripts and threads. It talks to the asyncio API, and has the same calls.

A call that waits releases the GIL, can be interrupted by Ctrl-C, and raises `TimeoutError` after
`timeout` seconds. Either way it is like a cancelled call of the asyncio API: no message is lost.
Connections move, and clients are accepted, only while some thread is in such a call.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rucx._common import BaseConnection, BaseListener, blocking_worker

if TYPE_CHECKING:
    from typing_extensions import Self

    from rucx._common import Buffer

__all__ = ["Connection", "Listener", "connect", "counters", "listen"]


class Connection(BaseConnection):
    """A connection to one peer, from `connect` or a `Listener`. Any number of threads may use it at once."""

    def send(self, data: Buffer, tag: int = 0, *, timeout: float | None = None) -> None:
        """Send a message. It ends when `data` is free: for a large one, when the peer receives it."""
        self._native.send(data, tag).wait(timeout)

    def recv(self, tag: int = 0, *, timeout: float | None = None) -> bytes:
        """Receive the oldest message with this tag."""
        return self._native.recv(tag).wait(timeout)

    def recv_into(self, buffer: Buffer, tag: int = 0, *, timeout: float | None = None) -> int:
        """Receive the oldest message with this tag into `buffer`, and return its length in bytes.

        A message that does not fit raises `ValueError`, and stays for the next receive.
        """
        return self._native.recv_into(buffer, tag).wait(timeout)

    def send_frames(self, frames: Iterable[Buffer], *, timeout: float | None = None) -> None:
        """Send several buffers as one message, which `recv_frames` receives."""
        self._native.send_frames(frames).wait(timeout)

    def recv_frames(self, *, timeout: float | None = None) -> list[bytearray]:
        """Receive the oldest message of `send_frames`, each frame in memory of its own."""
        return self._native.recv_frames().wait(timeout)

    def write(self, data: Buffer, *, timeout: float | None = None) -> None:
        """Append all of `data` to the stream."""
        self._native.write(data).wait(timeout)

    def read(self, size: int, *, timeout: float | None = None) -> bytes:
        """Read up to `size` bytes of the stream: at least one, or none after the peer's close."""
        return self._native.read(size, False).wait(timeout)

    def readexactly(self, size: int, *, timeout: float | None = None) -> bytes:
        """Read `size` bytes of the stream. If it ends first this raises, and `read` gets the rest."""
        return self._native.read(size, True).wait(timeout)

    def read_into(self, buffer: Buffer, *, timeout: float | None = None) -> None:
        """Like `readexactly`, filling the whole of `buffer`."""
        self._native.read_into(buffer).wait(timeout)

    def put(self, key: Buffer, data: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        """Write to the peer's `Region` with this key, at byte `offset`. It ends when the data is there."""
        self._native.put(key, data, offset).wait(timeout)

    def get(self, key: Buffer, buffer: Buffer, offset: int = 0, *, timeout: float | None = None) -> None:
        """Fill `buffer` from the peer's `Region` with this key, from byte `offset` on."""
        self._native.get(key, buffer, offset).wait(timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Finish sending, and close. It returns once the peer's host has all that was sent, or raises."""
        self._native.close().wait(timeout)

    def __iter__(self) -> Self:
        """Iterate over the messages with tag 0, until the peer closes."""
        return self

    def __next__(self) -> bytes:
        message = self._native.recv_or_end().wait(None)
        if message is None:
            raise StopIteration
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Close, or after an exception abort."""
        if kind is None:
            self.close()
        else:
            self.abort()


class Listener(BaseListener):
    """A port that clients can `connect` to, from `listen`."""

    def accept(self, *, timeout: float | None = None) -> Connection:
        """Wait for the next client."""
        return Connection(self._native.accept().wait(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(host: str, port: int, *, timeout: float | None = None) -> Connection:
    """Connect to a listener, over the best path that works."""
    native = blocking_worker().connect(host, port)
    try:
        native.connected().wait(timeout)
    except BaseException:
        native.abort()
        raise
    return Connection(native)


def listen(host: str = "127.0.0.1", port: int = 0) -> Listener:
    """Listen for clients. Port 0 picks a free port.

    By default only this host can connect. The host `""` or `"0.0.0.0"` means every interface.
    """
    return Listener(blocking_worker().listen(host, port))


def counters() -> dict[str, Any]:
    """Like `Connection.counters`, over all the blocking connections that this process has had."""
    return blocking_worker().counters()
