"""The asyncio API."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from rucx import _driver, _native
from rucx._common import BaseConnection, BaseListener
from rucx._types import ALL_BITS, Buffer, Buffers, Integers, Message, Probed

if TYPE_CHECKING:
    from typing_extensions import Self


class Connection(BaseConnection):
    """A connection to one peer, from `connect` or a `Listener`. It belongs to one event loop.

    Each tag, the framed messages and the stream are separate sequences, each in order. Any number
    of tasks may use them at once. Cancelling a receive or a read leaves its data for the next one.
    Cancelling a send, a write or a put only ends the wait: it goes on, and still reads its buffer.
    """

    def __init__(self, native: _native.Connection, driver: _driver.Driver) -> None:
        super().__init__(native)
        self._finish = driver.finish

    async def send(self, data: Buffers, tag: int = 0) -> None:
        """Send a message. It ends when `data` is free: for a large one, when the peer receives it."""
        await self._finish(self._native.send(data, tag))

    async def recv(self, tag: int = 0, *, mask: int | None = None) -> bytes:
        """Receive the oldest message with this tag. With a `mask`, only the bits that are set in it count."""
        if mask is not None:
            return (await self._finish(self._native.recv_masked(tag, mask)))[1]
        return await self._finish(self._native.recv(tag))

    async def recv_into(self, buffer: Buffers, tag: int = 0, *, mask: int | None = None) -> int:
        """Like `recv`, into a buffer or a list of them. It returns the message's length in bytes.

        A message that does not fit raises `ValueError`, and stays for the next receive.
        """
        if mask is not None:
            return (await self._finish(self._native.recv_masked_into(buffer, tag, mask)))[1]
        return await self._finish(self._native.recv_into(buffer, tag))

    async def recv_message(self, tag: int = 0, *, mask: int | None = None) -> Message:
        """Like `recv`, and tell the message's tag too."""
        return Message(*await self._finish(self._native.recv_masked(tag, ALL_BITS if mask is None else mask)))

    async def probe(self, tag: int = 0, *, mask: int | None = None) -> Probed:
        """Wait for the message that `recv` would give, tell its tag and length, and leave it there."""
        return Probed(*await self._finish(self._native.probe(tag, ALL_BITS if mask is None else mask)))

    async def send_frames(self, frames: Iterable[Buffer]) -> None:
        """Send several buffers as one message, which `recv_frames` receives."""
        await self._finish(self._native.send_frames(frames))

    async def recv_frames(self) -> list[bytearray]:
        """Receive the oldest message of `send_frames`, each frame in memory of its own."""
        return await self._finish(self._native.recv_frames())

    async def write(self, data: Buffers) -> None:
        """Append all of `data` to the stream."""
        await self._finish(self._native.write(data))

    async def write_eof(self) -> None:
        """End this side's direction of the stream, behind what has been written. All else goes on."""
        await self._finish(self._native.write_eof())

    async def read(self, size: int) -> bytes:
        """Read up to `size` bytes of the stream: at least one, or none after the peer's close."""
        return await self._finish(self._native.read(size, False))

    async def readexactly(self, size: int) -> bytes:
        """Read `size` bytes of the stream. If it ends first this raises, and `read` gets the rest."""
        return await self._finish(self._native.read(size, True))

    async def read_into(self, buffer: Buffers) -> None:
        """Like `readexactly`, filling the whole of `buffer`."""
        await self._finish(self._native.read_into(buffer))

    async def put(self, key: Buffer, data: Buffers, offset: int = 0, notify: int | None = None) -> None:
        """Write to the peer's `Region` with this key, at byte `offset`. It ends when the data is there.

        The peer then gets an empty message with the tag `notify`, if one is given.
        """
        await self._finish(self._native.put(key, data, offset, notify))

    async def get(self, key: Buffer, buffer: Buffers, offset: int = 0) -> None:
        """Fill `buffer` from the peer's `Region` with this key, from byte `offset` on."""
        await self._finish(self._native.get(key, buffer, offset))

    async def get_many(
        self,
        key: Buffer,
        buffer: Buffer,
        remote_offsets: Integers,
        local_offsets: Integers,
        length: SupportsIndex | Integers,
        notify: int | None = None,
    ) -> None:
        """Copy blocks of the peer's `Region` with this key into `buffer`, as one operation.

        The offsets count bytes, and `length` is that of every block or of each. A bad block raises with its index,
        before a byte has moved. Once all have come, the peer gets an empty message with the tag `notify`.
        """
        blocks = (remote_offsets, local_offsets, length)
        await self._finish(self._native.move_blocks(key, buffer, blocks, False, notify))

    async def put_many(
        self,
        key: Buffer,
        buffer: Buffer,
        remote_offsets: Integers,
        local_offsets: Integers,
        length: SupportsIndex | Integers,
        notify: int | None = None,
    ) -> None:
        """Like `get_many`, from `buffer` to the `Region`. It ends when the blocks are there."""
        blocks = (remote_offsets, local_offsets, length)
        await self._finish(self._native.move_blocks(key, buffer, blocks, True, notify))

    async def fetch_add(self, key: Buffer, offset: int, value: int, *, size: int = 8) -> int:
        """Add to a word of the peer's `Region`, wrapping around, and return its old value.

        A word is unsigned, has a `size` of 4 or 8 bytes, and must be aligned to that.
        """
        return await self._finish(self._native.atomic("fetch_add", key, offset, size, value, 0))

    async def fetch_and(self, key: Buffer, offset: int, value: int, *, size: int = 8) -> int:
        """Like `fetch_add`, clearing the bits that are clear in `value`."""
        return await self._finish(self._native.atomic("fetch_and", key, offset, size, value, 0))

    async def fetch_or(self, key: Buffer, offset: int, value: int, *, size: int = 8) -> int:
        """Like `fetch_add`, setting the bits that are set in `value`."""
        return await self._finish(self._native.atomic("fetch_or", key, offset, size, value, 0))

    async def fetch_xor(self, key: Buffer, offset: int, value: int, *, size: int = 8) -> int:
        """Like `fetch_add`, flipping the bits that are set in `value`."""
        return await self._finish(self._native.atomic("fetch_xor", key, offset, size, value, 0))

    async def swap(self, key: Buffer, offset: int, value: int, *, size: int = 8) -> int:
        """Like `fetch_add`, replacing the word."""
        return await self._finish(self._native.atomic("swap", key, offset, size, value, 0))

    async def compare_and_swap(
        self, key: Buffer, offset: int, expected: int, new: int, *, size: int = 8
    ) -> int:
        """Like `swap`, but only if the word equals `expected`."""
        return await self._finish(self._native.atomic("compare_and_swap", key, offset, size, new, expected))

    async def flush(self) -> None:
        """Wait until what has been sent has left this process."""
        await self._finish(self._native.flush())

    async def wait_closed(self) -> None:
        """Wait until either side has closed the connection. If it fails instead, this raises."""
        await self._finish(self._native.wait_closed())

    async def close(self) -> None:
        """Finish sending, and close. It returns once the peer's host has all that was sent, or raises."""
        await self._finish(self._native.close())

    def __aiter__(self) -> Self:
        """Iterate over the messages with tag 0, until the peer closes."""
        return self

    async def __anext__(self) -> bytes:
        message = await self._finish(self._native.recv_or_end())
        if message is None:
            raise StopAsyncIteration
        return message

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Close, or after an exception abort."""
        if kind is None:
            await self.close()
        else:
            self.abort()


class _Connecting(Coroutine[Any, Any, Connection]):
    """A coroutine that also works in `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Connection]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Connection]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Connection:
        self._connection = await self._coroutine
        return self._connection

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self._connection.__aexit__(kind)


def connect(host: str, port: int | None = None) -> _Connecting:
    """Connect to a listener, or without a port to a worker's `address()`, over the best path that works.

    Use it with `await` or `async with`.
    """
    return _Connecting(_connect(host, port))


async def _connect(host: str, port: int | None, *, until_accepted: bool = True) -> Connection:
    driver = _driver.current()
    native = driver.worker.connect_to_worker(host) if port is None else driver.worker.connect(host, port)
    try:
        await driver.finish(native.connected() if until_accepted else native.heard())
    except BaseException:
        native.abort()
        raise
    return Connection(native, driver)


def address() -> str:
    """What peers need in order to `connect` to the running event loop without a listener. Treat it as a secret.

    For its own end of such a connection, this side either connects to the peer's address too, or calls `accept`.
    """
    return _driver.current().worker.address()


async def accept() -> Connection:
    """Wait for the next peer that has connected to this event loop's `address()`."""
    driver = _driver.current()
    return Connection(await driver.finish(driver.worker.accept()), driver)


Handler = Callable[[Connection], Awaitable[object]]


class Listener(BaseListener):
    """A port that clients can `connect` to, from `listen`.

    Leaving `async with` closes it, and cancels the handlers that are still running.
    """

    def __init__(self, native: _native.Listener, driver: _driver.Driver) -> None:
        super().__init__(native)
        self._driver = driver
        self._tasks: set[asyncio.Task[None]] = set()

    async def accept(self) -> Connection:
        """Wait for the next client of a listener that has no handler."""
        return Connection(await self._driver.finish(self._native.accept()), self._driver)

    async def serve_forever(self) -> None:
        """Wait until the listener is closed and its handlers have returned."""
        await self._driver.finish(self._native.wait_closed())
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _on_client(self, serve: Callable[[Connection], Coroutine[Any, Any, None]]) -> None:
        """Run `serve` in a new task for each client."""

        async def accept_all() -> None:
            with contextlib.suppress(ConnectionAbortedError):
                while True:
                    self._spawn(serve(await self.accept()))

        self._spawn(accept_all())

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._retire)

    def _retire(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler(
                {"message": f"a handler of {self!r} failed", "exception": error}
            )

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        for task in self._tasks:
            task.cancel()
        await self.serve_forever()


def listen(handler: Handler | None = None, host: str = "127.0.0.1", port: int = 0) -> Listener:
    """Listen for clients. Use the result as it is, or with `await` or `async with`.

    Each client gets a task that runs `await handler(connection)` and then closes the connection.
    Without a handler, call `accept`. Port 0 picks a free port.

    By default only this host can connect. The host `""` or `"0.0.0.0"` means every interface.
    """
    if handler is not None and not callable(handler):
        raise TypeError(f"the handler must be an async function or None, not {handler!r}")
    driver = _driver.current()
    listener = Listener(driver.worker.listen(host, port), driver)
    if handler is not None:
        listener._on_client(functools.partial(_handle, handler))
    return listener


async def _handle(handler: Handler, connection: Connection) -> None:
    async with connection:
        await handler(connection)


def counters() -> dict[str, Any]:
    """Like `Connection.counters`, over all the connections that the running event loop has had."""
    return _driver.current().worker.counters()
