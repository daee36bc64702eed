"""What can be a buffer, and how long it is held."""

import array
import asyncio
import gc
import mmap
import tracemalloc
import weakref

import numpy as np
import pyarrow as pa
import pytest
from kit import LARGE, cancel, pattern, turns, until

import rucx

DATA = pattern(48)
KINDS = {
    "bytearray": lambda data: bytearray(data),
    "memoryview": lambda data: memoryview(bytearray(b"ab" + data))[2:],
    "array": lambda data: array.array("d", data),
    "matrix": lambda data: np.frombuffer(data, "f4").reshape(3, 4).copy(),
    "dates": lambda data: np.frombuffer(data, "M8[s]").copy(),
    "records": lambda data: np.frombuffer(data, [("Open", "i4"), ("Close", "f8")]).copy(),
    "arrow": lambda data: pa.py_buffer(bytearray(data)),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_any_contiguous_buffer_sends_and_receives(pair, kind):
    async with pair() as (a, b):
        room = KINDS[kind](bytes(48))
        await a.send(KINDS[kind](DATA))
        assert await b.recv_into(room) == 48
        assert (room.tobytes() if isinstance(room, np.ndarray) else bytes(room)) == DATA


@pytest.mark.parametrize(
    ("room", "error", "text"),
    [
        (b"abcd", TypeError, "'bytes' is read-only"),
        (np.frombuffer(b"abcd", "u1"), TypeError, "read-only"),
        (mmap.mmap(-1, 8, prot=mmap.PROT_READ), TypeError, "read-only"),
        (np.zeros(8)[::2], ValueError, "not C-contiguous"),
        (np.zeros((2, 3)).T, ValueError, "not C-contiguous"),
        (np.zeros(8, object), TypeError, "Python objects"),
        ([0, 0, 0, 0], TypeError, "not 'list'"),
    ],
    ids=["bytes", "frozen", "mapped", "strided", "transposed", "objects", "list"],
)
async def test_a_bad_buffer_is_refused_and_nothing_is_lost(pair, room, error, text):
    async with pair() as (a, b):
        await a.send(b"data")
        with rucx.Region(b"data") as region:
            for call in (b.recv_into(room), b.read_into(room), b.get(region.key, room)):
                with pytest.raises(error, match=text):
                    await call
        with pytest.raises(error, match=text):
            rucx.Region(room, writable=True)
        if "read-only" not in text:
            with pytest.raises(error, match=text):
                await a.send(room)
        assert await b.recv() == b"data"


async def test_a_large_message_is_not_copied(pair):
    async with pair() as (a, b):
        data, room = np.zeros(LARGE, "u1"), np.zeros(LARGE, "u1")
        tracemalloc.start()
        send = asyncio.create_task(a.send(data))
        await until(lambda: b.counters()["unread_messages"])
        # Only a message that is read where it lies can show a change after its send has begun.
        data[:] = 7
        await b.recv_into(room)
        await send
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < LARGE // 8 and (room == 7).all()


async def test_a_buffer_lives_and_keeps_its_size_for_as_long_as_it_is_in_use(pair):
    async with pair() as (a, b):
        data = array.array("B", pattern(3_000_000))
        alive, send = weakref.ref(data), asyncio.create_task(a.send(data))
        await turns(1)
        await cancel(send)
        with pytest.raises(BufferError):
            data.append(0)
        del data, send
        gc.collect()
        assert alive() is not None
        assert await b.recv() == pattern(3_000_000)
        await until(lambda: alive() is None)


async def test_a_buffer_whose_destructor_uses_the_connection_does_not_deadlock(pair):
    async with pair() as (a, b):

        class Closing(bytearray):
            def __del__(self):
                a.abort()

        send = asyncio.create_task(a.send(Closing(3_000_000)))
        await turns(1)
        await cancel(send)
        del send
        gc.collect()
        assert len(await b.recv()) == 3_000_000
        await until(lambda: a.closed)


def test_a_region_holds_its_buffer_until_it_is_closed():
    memory = bytearray(8)
    with rucx.Region(memory), pytest.raises(BufferError):
        memory.append(0)
    memory.append(0)
