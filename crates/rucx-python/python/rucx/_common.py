"""What the asyncio API and the blocking one share: the settings, regions, and all that never waits."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from rucx import _native
from rucx._types import Buffer

if TYPE_CHECKING:
    from typing_extensions import Self

# How long the process's exit waits for a peer to take the last messages of a burst.
_EXIT_SECONDS = 5.0
# The socket address of a connection that was made from a worker's address.
_NO_ADDRESS = ("", 0)

_lock = threading.RLock()
_settings: dict[str, str] = {}
_context: _native.Context | None = None
_blocking_worker: _native.Worker | None = None


def configure(**settings: str | int | float | bool) -> None:
    """Give settings in code, as in `configure(tls="tcp", peer_timeout="5s")`. They win over the environment.

    Call it before the first connection, listener or region. A bad name or value raises `ValueError`.
    """
    texts = {name.upper(): _as_text(value) for name, value in settings.items()}
    with _lock:
        _native.Context.check(_settings | texts)
        if _context is not None and _settings | texts != _settings:
            raise RuntimeError("the settings are in use; call configure() before anything else of rucx")
        _settings.update(texts)


def _as_text(value: str | int | float | bool) -> str:
    return "ny"[value] if isinstance(value, bool) else str(value)


def require_encryption() -> None:
    """See to it that nothing leaves the host in the clear, or raise `RuntimeError`."""
    global _context
    with _lock:
        if _context is None and _native.Context.encrypts_under_secret(_settings):
            _context = _native.Context(_settings | {"ENCRYPTION": "required"})
        if not context().encrypts_tcp():
            raise RuntimeError(
                "encryption is required: give every process the same RUCX_SECRET, and no ENCRYPTION=off"
            )
        if context().may_use_rdma():
            raise RuntimeError("encryption is required, but RDMA is in use; set RUCX_ENCRYPTION=required")


def context() -> _native.Context:
    """The settings of this process, read at first use."""
    global _context
    with _lock:
        _context = _context or _native.Context(_settings)
        return _context


def blocking_worker() -> _native.Worker:
    """The one worker of all blocking calls, so that each of them keeps every connection going."""
    global _blocking_worker
    with _lock:
        if _blocking_worker is None:
            _blocking_worker = _native.Worker(context())
            # A child of `multiprocessing` runs these, and may run no `atexit` handler.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, _flush_bursts, exitpriority=0)
        return _blocking_worker


@atexit.register
def _flush_bursts() -> None:
    # Only a close reports whether everything has arrived.
    with contextlib.suppress(OSError):
        if _blocking_worker is not None:
            _blocking_worker.flush_bursts().wait(_EXIT_SECONDS)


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
        local, remote = native.addresses()
        self._local_address, self._remote_address = local or _NO_ADDRESS, remote or _NO_ADDRESS

    @property
    def local_address(self) -> tuple[str, int]:
        """This side's host and port, or `("", 0)` if the connection was made from a worker's address."""
        return self._local_address

    @property
    def remote_address(self) -> tuple[str, int]:
        """The peer's host and port, likewise."""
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
        peer = "a worker" if self._remote_address == _NO_ADDRESS else self._remote_address
        return f"<rucx connection to {peer}{', closed' if self.closed else ''}>"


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
