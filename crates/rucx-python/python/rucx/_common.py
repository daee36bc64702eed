"""What the asyncio API and the blocking one share: the settings, regions, and all that never waits."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, Protocol

from rucx import _native

if TYPE_CHECKING:
    from typing import TypeAlias

    import typing_extensions
    from typing_extensions import Self

    class _HostArray(Protocol):
        """NumPy declares the buffer protocol to type checkers only from Python 3.12 on."""

        @property
        def __array_interface__(self) -> dict[str, Any]: ...

    class _GpuArray(Protocol):
        @property
        def __cuda_array_interface__(self) -> dict[str, Any]: ...

    Buffer: TypeAlias = typing_extensions.Buffer | _HostArray | _GpuArray


_lock = threading.RLock()
_context: _native.Context | None = None
_blocking_worker: _native.Worker | None = None


def context() -> _native.Context:
    """The settings of this process, read from the environment at first use."""
    global _context
    with _lock:
        _context = _context or _native.Context()
        return _context


def blocking_worker() -> _native.Worker:
    """The one worker of all blocking calls, so that each of them keeps every connection going."""
    global _blocking_worker
    with _lock:
        _blocking_worker = _blocking_worker or _native.Worker(context())
        return _blocking_worker


def start_afresh() -> None:
    global _lock, _context, _blocking_worker
    _lock, _context, _blocking_worker = threading.RLock(), None, None


os.register_at_fork(after_in_child=start_afresh)


class Region:
    """A buffer that peers can `get` from and, if it is `writable`, `put` to.

    They need its `key`. The buffer stays alive until the region is closed or collected.
    """

    def __init__(self, buffer: Buffer, *, writable: bool = False) -> None:
        self._native = _native.Region(context(), buffer, writable)

    @property
    def key(self) -> bytes:
        """What a peer needs in order to reach the buffer. Treat it as a secret."""
        return self._native.key

    def close(self) -> None:
        """Revoke the key, and let go of the buffer."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BaseConnection:
    def __init__(self, native: _native.Connection) -> None:
        self._native = native
        self._local_address, self._remote_address = native.addresses()

    @property
    def local_address(self) -> tuple[str, int]:
        """This side's host and port."""
        return self._local_address

    @property
    def remote_address(self) -> tuple[str, int]:
        """The peer's host and port."""
        return self._remote_address

    @property
    def closed(self) -> bool:
        """Whether this side has closed it, or else it has ended and no message is left to receive."""
        return self._native.closed()

    def abort(self) -> None:
        """End the connection now. Sends that have not ended are lost."""
        self._native.abort()

    def counters(self) -> dict[str, Any]:
        """Messages and bytes, in all and by protocol, with queue depths, credit stalls and fallbacks."""
        return self._native.counters()

    def paths(self) -> list[dict[str, Any]]:
        """The paths in use with their bytes, and those that were passed over with the reason."""
        return self._native.paths()

    def __repr__(self) -> str:
        return f"<rucx connection to {self._remote_address}{', closed' if self.closed else ''}>"


class BaseListener:
    def __init__(self, native: _native.Listener) -> None:
        self._native = native

    @property
    def host(self) -> str:
        """The IP address at which it listens."""
        return self._native.address[0]

    @property
    def port(self) -> int:
        """The port at which it listens, also if that was picked."""
        return self._native.address[1]

    def close(self) -> None:
        """Free the port at once. Connections that have been accepted go on."""
        self._native.close()

    def __repr__(self) -> str:
        return f"<rucx listener at {self._native.address}>"
