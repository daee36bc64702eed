"""Dask's `rucx://` scheme, which it finds by entry point. A Dask message is one framed message."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from distributed.comm import core, utils
from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import CommClosedError, FatalCommClosedError
from distributed.comm.tcp import TCPBackend
from distributed.utils import ensure_memoryview, get_ip

import rucx
from rucx import _common, _dask_gpu
from rucx._asyncio import _connect

logger = logging.getLogger("distributed.comm.rucx")

PREFIX = "rucx://"
# Dask cuts large buffers into shards for its compressors, and copies to join them again.
_NO_SHARDS = 1 << 62


def _every_address() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _address_towards_scheduler(handler: Callable[..., Any]) -> str | None:
    """Dask's worker tells this only to the listeners of its own schemes. The handler is one of its methods."""
    scheduler = getattr(getattr(handler, "__self__", None), "scheduler", None)
    address = getattr(scheduler, "address", None)
    return get_ip(get_address_host(address)) if address else None


class Comm(core.Comm):
    def __init__(self, connection: rucx.Connection, peer: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._connection = connection
        self._native = connection._native
        self._finish = connection._finish
        self._gpu = _dask_gpu.Channel(connection)
        self._has_gpu = _dask_gpu.is_available()
        # Dask's `connect` reads these two by name.
        self._local_addr = PREFIX + unparse_host_port(*connection.local_address)
        self._peer_addr = PREFIX + peer

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    def handshake_info(self) -> dict[str, Any]:
        # A scheduler only passes frames on, and should need no GPU for that.
        return {**super().handshake_info(), "takes-gpu-frames": self._has_gpu and self.deserialize}

    def _broken(self, error: Exception) -> CommClosedError:
        self.abort()
        return CommClosedError(f"in {self}: {type(error).__name__}: {error}")

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames: list[Any] = [
                memoryview(frame) for frame in await self._finish(self._native.recv_frames())
            ]
            if self._has_gpu:
                frames = await self._gpu.complete(frames)
        except OSError as error:
            raise self._broken(error) from error
        except BaseException:
            # As on TCP. Dask's pool would reuse an open comm, and its next user would get this answer.
            self.abort()
            raise
        try:
            return await utils.from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            raise self._broken(error) from error

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        is_direct = self._has_gpu and self.remote_info.get("takes-gpu-frames", False)
        if is_direct and serializers is None:
            serializers = _dask_gpu.SERIALIZERS
        frames = await utils.to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options},
            frame_split_size=None if self.handshake_options.get("compression") else _NO_SHARDS,
        )
        frames = [
            frame if type(frame) is bytes or _dask_gpu.is_on_gpu(frame) else ensure_memoryview(frame)
            for frame in frames
        ]
        try:
            self._native.check()
        except OSError as error:
            raise CommClosedError(f"in {self}: {type(error).__name__}: {error}") from error
        # As on TCP, a write does not wait for the peer to read.
        if is_direct and any(map(_dask_gpu.is_on_gpu, frames)):
            self._gpu.send(frames)
        else:
            self._native.send_frames(frames)
        return sum(map(_dask_gpu.length_of if self._has_gpu else len, frames))

    async def close(self) -> None:
        try:
            await self._connection.close()
        except OSError as error:
            logger.debug("%s was closed with data unsent: %s", self, error)

    def abort(self) -> None:
        self._native.abort()

    def closed(self) -> bool:
        return self._native.closed()


class Connector(core.Connector):
    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> Comm:
        if options.get("require_encryption"):
            _common.require_encryption()
        try:
            # As on TCP, a server that is only busy must not run into Dask's time-out for connecting.
            connection = await _connect(*parse_host_port(address), until_accepted=False)
        except OSError as error:
            # Trying again cannot mend a wrong secret.
            kind = FatalCommClosedError if isinstance(error, PermissionError) else CommClosedError
            raise kind(f"connecting to {PREFIX}{address}: {type(error).__name__}: {error}") from error
        return Comm(connection, address, deserialize)


class Listener(core.BaseListener):
    prefix = PREFIX

    def __init__(
        self,
        address: str,
        handler: Callable[[Comm], Any],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        if options.get("require_encryption"):
            _common.require_encryption()
        self.ip, self.port = parse_host_port(address, default_port)
        self.default_host = default_host
        self.comm_handler = handler
        self.deserialize = deserialize
        self.allow_offload = allow_offload
        self._listener: rucx.Listener | None = None

    async def start(self) -> None:
        self._listener = listener = rucx.listen(None, self.ip or _every_address(), self.port)
        listener._on_client(self._serve)

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    async def _serve(self, connection: rucx.Connection) -> None:
        # After `stop`, nobody else would end the handshake of a client that came just before.
        if self._listener is None:
            connection.abort()
            return
        comm = Comm(connection, unparse_host_port(*connection.remote_address), self.deserialize)
        comm.allow_offload = self.allow_offload
        try:
            await self.on_connection(comm)
        except CommClosedError:
            logger.info("%s left before the end of its handshake", comm.peer_address)
            return
        if isawaitable(result := self.comm_handler(comm)):
            await result

    def get_host_port(self) -> tuple[str, int]:
        if self._listener is None:
            raise ValueError("the listener has not been started")
        return self._listener.host if self.ip else "0.0.0.0", self._listener.port

    @property
    def listen_address(self) -> str:
        return PREFIX + unparse_host_port(*self.get_host_port())

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        if host in ("0.0.0.0", "::") and self.default_host is None:
            self.default_host = _address_towards_scheduler(self.comm_handler)
        return PREFIX + unparse_host_port(utils.ensure_concrete_host(host, self.default_host), port)


class Backend(TCPBackend):
    """Addresses are hosts and ports, exactly as TCP's are."""

    def get_connector(self) -> Connector:
        return Connector()

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **options: Any) -> Listener:
        return Listener(loc, handle_comm, deserialize, **options)
