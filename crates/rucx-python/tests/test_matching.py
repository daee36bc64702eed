"""Masks, probes and scattered buffers."""

import asyncio
from typing import Any

import numpy as np
import pytest
from kit import SIZES, cancel, pattern, turns

import rucx


async def test_a_mask_takes_the_oldest_match_of_any_size(pair: Any) -> None:
    async with pair() as (a, b):
        messages = [(0x100 + index % 3, pattern(size, index)) for index, size in enumerate(SIZES * 2)]
        sends = asyncio.gather(a.send(b"other", 0x200), *(a.send(data, tag) for tag, data in messages))
        room = bytearray(max(SIZES))
        for index, (tag, data) in enumerate(messages):
            assert await b.probe(0x100, mask=0xF00) == rucx.Probed(tag, len(data))
            if index % 3 == 0:
                assert await b.recv_message(0x1FF, mask=0xF00) == rucx.Message(tag, data)
            elif index % 3 == 1:
                assert room[: await b.recv_into(room, 0x100, mask=0xF00)] == data
            else:
                assert await b.recv(0x100, mask=0xF00) == data
        await sends
        assert await b.probe(0x200) == (0x200, 5) and await b.recv_message(mask=0) == (0x200, b"other")


async def test_masked_and_exact_receives_share_the_messages(pair: Any) -> None:
    async with pair() as (a, b):
        messages = [pattern(size, index) for index, size in enumerate(SIZES[1:] * 4)]
        receives = [b.recv(1, mask=[None, 0, 1][index % 3]) for index in range(len(messages))]
        received = asyncio.gather(*receives)
        await turns(2)
        await asyncio.gather(*(a.send(data, 1) for data in messages))
        assert sorted(await received) == sorted(messages)


@pytest.mark.parametrize("delay", range(1, 8))
async def test_a_cancelled_masked_receive_loses_nothing(pair: Any, delay: int) -> None:
    async with pair() as (a, b):
        data = pattern(8_000_000)
        send = asyncio.create_task(a.send(data, 3))
        receive = asyncio.create_task(b.recv_into([bytearray(10), bytearray(len(data))], mask=0))
        await turns(delay)
        if receive.done():
            assert receive.result() == len(data)
        else:
            await cancel(receive)
            assert await b.recv_message(mask=0) == (3, data)
        await send


async def test_masked_receives_end_with_the_connection(pair: Any) -> None:
    async with pair() as (a, b):
        waiting = [asyncio.create_task(call) for call in (b.recv(2, mask=2), b.probe(4, mask=4))]
        await a.send(b"kept", 1)
        await a.close()
        for task in waiting:
            with pytest.raises(ConnectionResetError):
                await task
        assert await b.recv(mask=0) == b"kept"


@pytest.mark.parametrize("size", SIZES)
async def test_lists_of_buffers_are_taken_as_one(pair: Any, size: int) -> None:
    data = pattern(size)
    pieces = data[: size // 3], b"", np.frombuffer(data[size // 3 :], np.uint8)
    async with pair() as (a, b):
        rooms = [bytearray(size // 2), bytearray(size - size // 2)]
        assert (await asyncio.gather(a.send(pieces), b.recv_into(rooms)))[1] == size
        assert b"".join(rooms) == data
        rooms.reverse()
        await asyncio.gather(a.write(pieces), b.read_into(rooms))
        assert b"".join(rooms) == data
        with rucx.Region(bytearray(size), writable=True) as region:
            await a.put(region.key, pieces)
            rooms.reverse()
            await a.get(region.key, rooms)
            assert b"".join(rooms) == data
