"""A cancel at any moment loses nothing, and gives a receive's buffer back at once."""

import asyncio
import contextlib
import itertools
import random

import pytest
from kit import LARGE, cancel, child, pattern, turns, until

import rucx


async def recv_into(end, size, room):
    return bytes(room[: await end.recv_into(room)])


async def read_into(end, size, room):
    await end.read_into(room)
    return bytes(room)


async def recv_frames(end, size, room):
    return b"".join(await end.recv_frames())


def split(data):
    third = len(data) // 3
    return [data[:1], data[1:third], data[third:]]


WAYS = {
    "recv": (lambda end, data: end.send(data), lambda end, size, room: end.recv()),
    "recv_into": (lambda end, data: end.send(data), recv_into),
    "frames": (lambda end, data: end.send_frames(split(data)), recv_frames),
    "readexactly": (lambda end, data: end.write(data), lambda end, size, room: end.readexactly(size)),
    "read_into": (lambda end, data: end.write(data), read_into),
}


@pytest.mark.parametrize("size", [100, 100_000, 5_000_000])
@pytest.mark.parametrize("way", WAYS)
async def test_a_receive_that_is_cancelled_after_any_turn_loses_nothing(pair, way, size):
    send, receive = WAYS[way]
    async with pair() as (a, b):
        for delay in itertools.count(1):
            data, room = pattern(size, delay), bytearray(size)
            receiving = asyncio.create_task(receive(b, size, room))
            await turns(1)
            sends = asyncio.gather(send(a, data), send(a, data[::-1]))
            await turns(delay - 1)
            finished = receiving.done()
            if not finished:
                await cancel(receiving)
                room[:] = bytes(size)
            # The next receive need not be of the same kind.
            again = WAYS["recv" if way == "recv_into" and delay % 2 else way][1]
            assert (receiving.result() if finished else await again(b, size, bytearray(size))) == data
            assert await receive(b, size, bytearray(size)) == data[::-1]
            await sends
            if finished:
                break
            assert room == bytes(size)
        assert delay > 2


async def test_a_timeout_is_prompt_while_the_sender_is_stuck_in_mid_message(settings):
    settings(TLS="tcp", BACKGROUND_PROGRESS="n")
    code = f"""
        import contextlib
        from kit import pattern
        end = rucx.blocking.connect("127.0.0.1", int(sys.argv[1]))
        end.recv()
        with contextlib.suppress(TimeoutError):
            end.send(pattern({4 * LARGE}), timeout=0)
        while input("waiting\\n") == "one turn":
            with contextlib.suppress(TimeoutError):
                end.recv(timeout=0)
        end.close()
    """
    async with rucx.listen(host="127.0.0.1") as listener:
        with child(code, listener.port) as sender:
            end, room = await listener.accept(), bytearray(4 * LARGE)
            await end.send(b"go")
            # This loop is blocked while the sender runs. If it read meanwhile, one turn could move the whole message.
            assert sender.stdout.readline() == "waiting\n"
            receiving = asyncio.create_task(end.recv_into(room))
            while room[:100] != pattern(100):
                await until(lambda: end.counters()["unread_messages"])
                print("one turn", file=sender.stdin, flush=True)
                assert sender.stdout.readline() == "waiting\n"
                await asyncio.sleep(0.1)
            await cancel(receiving)
            assert room[-100:] == bytes(100)
            room.clear()
            print("finish", file=sender.stdin, flush=True)
            assert await end.recv() == pattern(4 * LARGE)


async def test_a_waiting_receiver_gets_the_message_of_a_cancelled_one(pair):
    async with pair() as (a, b):
        first, second = asyncio.create_task(b.recv_into(bytearray(LARGE))), asyncio.create_task(b.recv())
        await turns(1)
        send = asyncio.create_task(a.send(pattern(LARGE)))
        await turns(2)
        await cancel(first)
        assert await second == pattern(LARGE)
        await send


async def test_cancelled_sends_still_arrive_in_order(pair):
    async with pair() as (a, b):
        messages = [pattern(size, size) for size in (3_000_000, 10, 400_000)]
        for message in messages:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(a.send(message), 0.01)
        assert [await b.recv() for _ in messages] == messages


async def test_a_cancelled_get_leaves_its_buffer_alone(pair):
    async with pair() as (a, _):
        with rucx.Region(pattern(LARGE)) as region:
            for delay in range(1, 5):
                room, again = bytearray(LARGE), bytearray(LARGE)
                getting = asyncio.create_task(a.get(region.key, room))
                await turns(delay)
                getting.cancel()
                await asyncio.wait([getting])
                room[:] = bytes(LARGE)
                await a.get(region.key, again)
                assert again == pattern(LARGE) and room == bytes(LARGE)
                room.clear()


async def test_random_cancels_lose_nothing_between_processes(transport):
    code = """
        import random
        from kit import pattern
        sizes = random.Random(1)
        with rucx.blocking.connect("127.0.0.1", int(sys.argv[1])) as end:
            for number in range(300):
                end.send(pattern(int(2 ** sizes.uniform(0, 22)), number))
    """
    sizes, delays, room = random.Random(1), random.Random(2), bytearray(1 << 22)
    async with rucx.listen(host="127.0.0.1") as listener:
        with child(code, listener.port):
            end = await listener.accept()
            for number in range(300):
                while True:
                    task = asyncio.create_task(
                        recv_into(end, 0, room) if delays.random() < 0.7 else end.recv()
                    )
                    await turns(delays.randrange(6))
                    task.cancel()
                    await asyncio.wait([task])
                    if not task.cancelled():
                        break
                assert task.result() == pattern(int(2 ** sizes.uniform(0, 22)), number)


async def test_a_task_that_never_waits_can_still_be_cancelled(pair):
    async with pair() as (a, _):
        with rucx.Region(b"data") as region:

            async def spin():
                while True:
                    await a.get(region.key, bytearray(4))

            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(spin(), 0.05)
