"""Dask's GPU frames, which travel from GPU to GPU.

A message that has any starts with one more frame, the manifest, and has empty frames in their places. Each of them
follows as a tagged message, so that the receiver can make room for it on its GPU first.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import itertools
import struct
from collections.abc import Callable
from typing import Any

import rucx
from rucx import _common, _cuda, _native

SERIALIZERS = ("cuda", "dask", "pickle")

# Dask's first frame is msgpack, which never uses this byte.
_MANIFEST = b"\xc1"
# A frame's index, its length and its tag.
_ENTRY = struct.Struct("<QQQ")


def is_available() -> bool:
    """Whether the host has a GPU's driver, and the settings allow its memory."""
    return _common.context().may_use_gpus()


def is_on_gpu(frame: Any) -> bool:
    return hasattr(frame, "__cuda_array_interface__")


def length_of(frame: Any) -> int:
    return _cuda.describe(frame)[1] if is_on_gpu(frame) else len(frame)


@functools.cache
def _allocator() -> Callable[[int], Any]:
    """Where RMM is installed, Dask's deserializers insist on its buffers."""
    for name, allocate in (
        ("rmm", lambda rmm, length: rmm.DeviceBuffer(size=length)),
        ("cupy", lambda cupy, length: cupy.empty(length, "u1")),
    ):
        try:
            return functools.partial(allocate, importlib.import_module(name))
        except ImportError:
            continue
    return lambda length: _native.GpuBytes(_common.context(), length)


class Channel:
    """The GPU frames of one connection."""

    def __init__(self, connection: rucx.Connection) -> None:
        self._connection = connection
        # No tag is used twice, so no frame can pass for one that was lost.
        self._tags = itertools.count()
        self._sends: set[asyncio.Future[None]] = set()

    def send(self, frames: list[Any]) -> None:
        """Start to send a message, some of whose frames are on a GPU."""
        native = self._connection._native
        apart = {index: next(self._tags) for index, frame in enumerate(frames) if is_on_gpu(frame)}
        entries = (_ENTRY.pack(index, length_of(frames[index]), tag) for index, tag in apart.items())
        manifest = _MANIFEST + b"".join(entries)
        native.send_frames([manifest, *(b"" if i in apart else frame for i, frame in enumerate(frames))])
        try:
            for index, tag in apart.items():
                send = asyncio.ensure_future(self._connection._finish(native.send(frames[index], tag)))
                self._sends.add(send)
                send.add_done_callback(self._end_send)
        except BaseException:
            native.abort()
            raise

    def _end_send(self, send: asyncio.Future[None]) -> None:
        self._sends.discard(send)
        # The peer would wait for the frame for ever.
        if not send.cancelled() and send.exception() is not None:
            self._connection.abort()

    async def complete(self, frames: list[Any]) -> list[Any]:
        """The frames of a message that has come, with those that are on a GPU in their places."""
        if not frames or frames[0][:1] != _MANIFEST:
            return frames
        manifest, *frames = frames
        entries = list(_ENTRY.iter_unpack(manifest[1:]))
        for index, length, _ in entries:
            frames[index] = _allocator()(length)
        await asyncio.gather(*(self._connection.recv_into(frames[index], tag) for index, _, tag in entries))
        return frames
