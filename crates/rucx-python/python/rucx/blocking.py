"""The blocking API, for scripts and threads. It talks to the asyncio API, and has the same calls.

A call that waits releases the GIL, can be interrupted by Ctrl-C, and raises `TimeoutError` after
`timeout` seconds. Either way it is like a cancelled call of the asyncio API: no message is lost.
Clients are accepted only while some thread is in such a call.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from rucx._common import BaseConnection, BaseListener, blocking_worker
from rucx._types import ALL_BITS, Buffer, Buffers, Integers, Message, Probed

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Connection", "Listener", "accept", "address", "connect", "counters", "listen"]


class Connection(BaseConnection):
    """A connection to one peer, from `connect` or a `Listener`. Any number of threads may use it at once."""

    def send(self, data: Buffers, tag: int = 0, *, timeout: float | None = None) -> None:
        """Send a message. It ends when `data` is free: for a large one, when the peer receives it.

        Over TCP, short messages that follow each other closely are written together, a moment after the call.
        """
        self._native.send_blocking(data, tag, timeout)

    def recv(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> bytes:
        """Receive the oldest message with this tag. With a `mask`, only the bits that are set in it count."""
        if mask is not None:
            return self._native.recv_masked(tag, mask).wait(timeout)[1]
        message = self._native.try_recv(tag)
        return self._native.recv(tag).wait(timeout) if message is None else message

    def recv_into(
        self, buffer: Buffers, tag: int = 0, *, mask: int | None = None, timeout: float | None = None
    ) -> int:
        """Like `recv`, into a buffer or a list of them. It returns the message's length in bytes.

        A message that does not fit raises `ValueError`, and stays for the next receive.
        """
        if mask is not None:
            return self._native.recv_masked_into(buffer, tag, mask).wait(timeout)[1]
        return self._native.recv_into(buffer, tag).wait(timeout)

    def recv_message(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> Message:
        """Like `recv`, and tell the message's tag too."""
        return Message(*self._native.recv_masked(tag, ALL_BITS if mask is None else mask).wait(timeout))

    def probe(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> Probed:
        """Wait for the message that `recv` would give, tell its tag and length, and leave it there."""
        return Probed(*self._native.probe(tag, ALL_BITS if mask is None else mask).wait(timeout))

    def send_frames(self, frames: Iterable[Buffer], *, timeout: float | None = None) -> None:
        """Send several buffers as one message, which `recv_frames` receives."""
        self._native.send_frames(frames).wait(timeout)

    def recv_frames(self, *, timeout: float | None = None) -> list[bytearray]:
        """Receive the oldest message of `send_frames`, each frame in memory of its own."""
        return self._native.recv_frames().wait(timeout)

    def write(self, data: Buffers, *, timeout: float | None = None) -> None:
        """Append all of `data` to the stream."""
        self._native.write(data).wait(timeout)

    def write_eof(self, *, timeout: float | None = None) -> None:
        """End this side's direction of the stream, behind what has been written. All else goes on."""
        self._native.write_eof().wait(timeout)

    def read(self, size: int, *, timeout: float | None = None) -> bytes:
        """Read up to `size` bytes of the stream: at least one, or none after the peer's close."""
        return self._native.read(size, False).wait(timeout)

    def readexactly(self, size: int, *, timeout: float | None = None) -> bytes:
        """Read `size` bytes of the stream. If it ends first this raises, and `read` gets the rest."""
        return self._native.read(size, True).wait(timeout)

    def read_into(self, buffer: Buffers, *, timeout: float | None = None) -> None:
        """Like `readexactly`, filling the whole of `buffer`."""
        self._native.read_into(buffer).wait(timeout)

    def put(
        self,
        key: Buffer,
        data: Buffers,
        offset: int = 0,
        notify: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Write to the peer's `Region` with this key, at byte `offset`. It ends when the data is there.

        The peer then gets an empty message with the tag `notify`, if one is given.
        """
        self._native.put(key, data, offset, notify).wait(timeout)

    def get(self, key: Buffer, buffer: Buffers, offset: int = 0, *, timeout: float | None = None) -> None:
        """Fill `buffer` from the peer's `Region` with this key, from byte `offset` on."""
        self._native.get(key, buffer, offset).wait(timeout)

    def get_many(
        self,
        key: Buffer,
        buffer: Buffer,
        remote_offsets: Integers,
        local_offsets: Integers,
        length: SupportsIndex | Integers,
        notify: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Copy blocks of the peer's `Region` with this key into `buffer`, as one operation.

        The offsets count bytes, and `length` is that of every block or of each. A bad block raises with its index,
        before a byte has moved. Once all have come, the peer gets an empty message with the tag `notify`.
        """
        blocks = (remote_offsets, local_offsets, length)
        self._native.move_blocks(key, buffer, blocks, False, notify).wait(timeout)

    def put_many(
        self,
        key: Buffer,
        buffer: Buffer,
        remote_offsets: Integers,
        local_offsets: Integers,
        length: SupportsIndex | Integers,
        notify: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Like `get_many`, from `buffer` to the `Region`. It ends when the blocks are there."""
        blocks = (remote_offsets, local_offsets, length)
        self._native.move_blocks(key, buffer, blocks, True, notify).wait(timeout)

    def fetch_add(
        self, key: Buffer, offset: int, value: int, *, size: int = 8, timeout: float | None = None
    ) -> int:
        """Add to a word of the peer's `Region`, wrapping around, and return its old value.

        A word is unsigned, has a `size` of 4 or 8 bytes, and must be aligned to that.
        """
        return self._native.atomic("fetch_add", key, offset, size, value, 0).wait(timeout)

    def fetch_and(
        self, key: Buffer, offset: int, value: int, *, size: int = 8, timeout: float | None = None
    ) -> int:
        """Like `fetch_add`, clearing the bits that are clear in `value`."""
        return self._native.atomic("fetch_and", key, offset, size, value, 0).wait(timeout)

    def fetch_or(
        self, key: Buffer, offset: int, value: int, *, size: int = 8, timeout: float | None = None
    ) -> int:
        """Like `fetch_add`, setting the bits that are set in `value`."""
        return self._native.atomic("fetch_or", key, offset, size, value, 0).wait(timeout)

    def fetch_xor(
        self, key: Buffer, offset: int, value: int, *, size: int = 8, timeout: float | None = None
    ) -> int:
        """Like `fetch_add`, flipping the bits that are set in `value`."""
        return self._native.atomic("fetch_xor", key, offset, size, value, 0).wait(timeout)

    def swap(
        self, key: Buffer, offset: int, value: int, *, size: int = 8, timeout: float | None = None
    ) -> int:
        """Like `fetch_add`, replacing the word."""
        return self._native.atomic("swap", key, offset, size, value, 0).wait(timeout)

    def compare_and_swap(
        self,
        key: Buffer,
        offset: int,
        expected: int,
        new: int,
        *,
        size: int = 8,
        timeout: float | None = None,
    ) -> int:
        """Like `swap`, but only if the word equals `expected`."""
        return self._native.atomic("compare_and_swap", key, offset, size, new, expected).wait(timeout)

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until what has been sent has left this process."""
        self._native.flush().wait(timeout)

    def wait_closed(self, *, timeout: float | None = None) -> None:
        """Wait until either side has closed the connection. If it fails instead, this raises."""
        self._native.wait_closed().wait(timeout)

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


def address() -> str:
    """What peers need in order to `connect` to this process without a listener. Treat it as a secret.

    For its own end of such a connection, this side either connects to the peer's address too, or calls `accept`.
    """
    return blocking_worker().address()


def accept(*, timeout: float | None = None) -> Connection:
    """Wait for the next peer that has connected to this process's `address()`."""
    return Connection(blocking_worker().accept().wait(timeout))


def connect(host: str, port: int | None = None, *, timeout: float | None = None) -> Connection:
    """Connect to a listener, or without a port to a worker's `address()`, over the best path that works."""
    worker = blocking_worker()
    native = worker.connect_to_worker(host) if port is None else worker.connect(host, port)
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
