"""Tagged messages, framed messages, streams and remote memory, on every transport."""

import asyncio

import numpy as np
import pytest
from kit import SIZES, cancel, pattern, turns, until

import rucx


@pytest.mark.parametrize("size", SIZES)
async def test_a_message_arrives_whole(pair, size):
    async with pair() as (a, b):
        data, room = pattern(size), bytearray(b"x" * (size + 3))
        _, received = await asyncio.gather(a.send(data), b.recv())
        assert type(received) is bytes and received == data
        _, length = await asyncio.gather(b.send(data, tag=2**64 - 1), a.recv_into(room, tag=2**64 - 1))
        assert length == size and room == data + b"xxx"


async def test_each_tag_keeps_its_order_whatever_the_sizes(pair):
    async with pair() as (a, b):
        messages = [pattern(size, size) for size in SIZES + SIZES[::-1]]
        sends = asyncio.gather(
            *[a.send(message + bytes([tag]), tag) for message in messages for tag in (1, 2)]
        )
        for tag in (2, 1):
            assert [await b.recv(tag) for _ in messages] == [message + bytes([tag]) for message in messages]
        await sends


async def test_waiting_receivers_are_served_in_order(pair):
    async with pair() as (a, b):
        receives = asyncio.gather(*[b.recv() for _ in range(3000)])
        for number in range(3000):
            await a.send(b"%d" % number)
        assert await receives == [b"%d" % number for number in range(3000)]


async def test_connections_do_not_hear_each_other(pair):
    async with pair() as (a, b), pair() as (c, d):
        await a.send(b"to b")
        await c.send(b"to d")
        assert (await d.recv(), await b.recv()) == (b"to d", b"to b")


@pytest.mark.parametrize("size", [10, 3_000_000])
async def test_a_message_that_does_not_fit_is_kept(pair, size):
    async with pair() as (a, b):
        send = asyncio.create_task(a.send(pattern(size)))
        with pytest.raises(ValueError, match=f"{size} bytes does not fit a buffer of 9"):
            await b.recv_into(bytearray(9))
        assert await b.recv() == pattern(size)
        await send


@pytest.mark.parametrize("sizes", [[], [0], SIZES, [7] * 50_000, [300_000, 5] * 40], ids=len)
async def test_frames_keep_their_bounds(pair, sizes):
    async with pair() as (a, b):
        frames = [pattern(size, place % 50) for place, size in enumerate(sizes)]
        sends = asyncio.gather(a.send_frames(iter(frames)), a.send_frames([b"next"]), a.send(b"tagged"))
        assert await b.recv() == b"tagged"
        assert await b.recv_frames() == frames
        assert await b.recv_frames() == [b"next"]
        await sends


async def test_a_bad_frame_sends_nothing(pair):
    async with pair() as (a, b):
        with pytest.raises(TypeError, match="not 'str'"):
            await a.send_frames([pattern(100_000), "text"])
        await a.send_frames([b"good"])
        assert await b.recv_frames() == [b"good"]


async def test_a_stream_has_no_bounds(pair):
    async with pair() as (a, b):
        data, room = pattern(3_000_000), bytearray(2_000_000)
        writes = asyncio.gather(a.write(b"one, "), a.write(b"two"), a.write(data), a.write(b"end"))
        assert await b.readexactly(6) == b"one, t"
        assert await b.read(0) == b""
        assert await b.readexactly(2) == b"wo"
        await b.read_into(room)
        assert room + await b.readexactly(1_000_000) == data
        await writes
        await a.close()
        with pytest.raises(ConnectionResetError):
            await b.readexactly(4)
        assert [await b.read(100), await b.read(100)] == [b"end", b""]


@pytest.mark.parametrize("size", SIZES)
async def test_put_and_get_reach_a_region(pair, size):
    async with pair() as (a, _):
        memory, room = bytearray(size + 8), bytearray(size)
        with rucx.Region(memory, writable=True) as region:
            await a.put(region.key, pattern(size), offset=5)
            assert memory == bytes(5) + pattern(size) + bytes(3)
            await a.get(region.key, room, offset=5)
            assert room == pattern(size)


async def test_a_forbidden_access_fails_and_touches_nothing(pair):
    async with pair() as (a, _):
        memory = bytearray(b"12345678")
        writable, read_only = rucx.Region(memory, writable=True), rucx.Region(memory)
        with pytest.raises(PermissionError):
            await a.put(read_only.key, b"x")
        with pytest.raises(PermissionError, match="outside"):
            await a.put(writable.key, b"xx", offset=7)
        with pytest.raises(ValueError, match="remote key"):
            await a.get(b"not a key", bytearray(1))
        writable.close()
        with pytest.raises(PermissionError):
            await a.put(writable.key, b"x")
        room = np.zeros(8, "u1")
        await a.get(read_only.key, room)
        assert room.tobytes() == memory == b"12345678"


async def test_a_slow_receiver_holds_its_sender_back(pair, settings):
    settings(MAX_UNEXPECTED="1M")
    async with pair() as (a, b):
        sent = 0

        async def flood():
            nonlocal sent
            for sent in range(1, 20_001):
                await a.send(pattern(4000, sent % 7))

        sender = asyncio.create_task(flood())
        await until(lambda: a.counters()["rendezvous"]["messages_sent"] > 0)
        await turns(100)
        assert sent < 2000 and rucx.counters()["unread_bytes"] < 4 << 20
        for number in range(1, 3000):
            assert await b.recv() == pattern(4000, number % 7)
        await cancel(sender)


async def test_counters_follow_the_traffic(pair):
    async with pair() as (a, b):
        before = rucx.counters()["bytes_sent"]
        await a.send(b"12345", tag=1)
        await asyncio.gather(a.send(bytes(3_000_000)), b.recv())
        sent, received = a.counters(), b.counters()
        assert (sent["messages_sent"], sent["bytes_sent"], sent["pending_sends"]) == (2, 3_000_005, 0)
        assert (sent["inline"]["bytes_sent"], sent["rendezvous"]["bytes_sent"]) == (5, 3_000_000)
        assert (received["bytes_received"], received["unread_messages"]) == (3_000_005, 1)
        assert rucx.counters()["bytes_sent"] == before + 3_000_005
