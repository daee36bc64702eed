"""`get_many` and `put_many`."""

import array
import asyncio
import os
import signal
import time
from typing import Any

import numpy as np
import pytest
from kit import DLPackOnly, cancel, child, pattern, turns

import rucx
from rucx import blocking

OWNER = """
    from kit import pattern
    cache = bytearray(pattern(int(sys.argv[1])))
    with rucx.blocking.listen() as listener, rucx.Region(cache, writable=True) as region:
        print(listener.port)
        connection = listener.accept()
        connection.send(region.key)
        connection.flush()
        input()
        print(connection.recv_message(7))
"""


def scattered(count: int, length: int) -> tuple[Any, Any]:
    """Remote and local offsets, in two orders, within `2 * count * length` bytes."""
    random = np.random.default_rng(1)
    return random.permutation(count) * 2 * length, random.permutation(2 * count)[:count] * length


def gathered(source: bytes, remote: Any, local: Any, length: int) -> bytes:
    rows = np.zeros((len(source) // length, length), np.uint8)
    rows[local // length] = np.frombuffer(source, np.uint8).reshape(-1, length)[remote // length]
    return rows.tobytes()


@pytest.mark.parametrize(("count", "length"), [(1, 1), (30, 100), (2000, 4096), (100, 65536), (200_000, 16)])
async def test_blocks_go_both_ways_and_the_notice_follows_them(pair: Any, count: int, length: int) -> None:
    data, (remote, local) = pattern(2 * count * length), scattered(count, length)
    room, target = bytearray(len(data)), bytearray(len(data))
    async with pair() as (a, b):
        with rucx.Region(data) as source, rucx.Region(target, writable=True) as sink:
            await a.get_many(source.key, room, remote, local, length, notify=5)
            assert await b.recv(5) == b"" and room == gathered(data, remote, local, length)
            put = asyncio.create_task(a.put_many(sink.key, data, local, remote, length, 6))
            assert await b.recv(6) == b"" and target == room
            await put


@pytest.mark.parametrize(
    "kind",
    [
        list,
        tuple,
        lambda values: array.array("H", values),
        lambda values: np.array(values, np.int8),
        lambda values: np.array(values, np.uint32),
        lambda values: np.array(values, ">i8"),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: list(np.array(values)),
        lambda values: DLPackOnly(np.array(values, np.int32)),
    ],
)
async def test_offsets_and_lengths_are_any_integers(pair: Any, kind: Any) -> None:
    async with pair() as (a, _):
        with rucx.Region(b"0123456789") as region:
            room = bytearray(b"........")
            await a.get_many(region.key, room, kind([7, 0, 4]), kind([0, 5, 3]), kind([3, 2, 0]))
            assert room == b"789..01."
            await a.get_many(region.key, room, range(0, 10, 5), kind([1, 0]), np.int64(1))
            await a.get_many(region.key, room, [], [], 4)
            assert room == b"509..01."


@pytest.mark.parametrize(
    ("remote", "local", "length", "error", "text"),
    [
        ([0, 0, 97], [0, 4, 8], 4, PermissionError, "block 2"),
        ([0, 0, 0], [0, 47, 8], 4, ValueError, "block 1"),
        (np.array([0, -4]), [0, 4], 4, ValueError, "block 1: the remote offset is -4"),
        ([0, 4], [0, 1 << 64], 4, ValueError, "block 1: the local offset"),
        (np.array([0, 2**64 - 1], np.uint64), [0, 4], 4, PermissionError, "block 1"),
        ([0, 4], [0, 4], [4, -1], ValueError, "block 1: the length"),
        (np.array([0.0, 4.0]), [0, 4], 4, TypeError, "block 0"),
        ([0, 4], [0], 4, ValueError, "2 remote offsets and 1 local"),
        ([0, 4], [0, 4], [4], ValueError, "2 remote offsets and 1 lengths"),
        (0, 0, 4, TypeError, "remote offset"),
        ([0], [0], 4.0, TypeError, "the length"),
    ],
)
async def test_a_bad_block_is_named_and_nothing_moves(
    pair: Any, remote: Any, local: Any, length: Any, error: type[Exception], text: str
) -> None:
    theirs, ours = bytearray(b"t" * 100), bytearray(b"o" * 50)
    async with pair() as (a, b):
        with rucx.Region(theirs, writable=True) as region:
            for move in (a.get_many, a.put_many):
                with pytest.raises(error, match=text):
                    await move(region.key, ours, remote, local, length, notify=1)
            await a.send(b"first", 1)
            assert (await b.recv(1), theirs, ours) == (b"first", b"t" * 100, b"o" * 50)


@pytest.mark.parametrize("delay", [1, 2, 4, 12])
async def test_a_cancelled_get_writes_no_more_and_the_connection_goes_on(pair: Any, delay: int) -> None:
    data, (remote, local) = pattern(24_000_000), scattered(12_000, 1000)
    room = bytearray(len(data))
    async with pair() as (a, _):
        with rucx.Region(data) as region:
            get = asyncio.create_task(a.get_many(region.key, room, remote, local, 1000))
            await turns(delay)
            if not get.done():
                await cancel(get)
            room[:] = bytes(len(room))
            other = bytearray(len(data))
            await a.get_many(region.key, other, remote, local, 1000)
            assert other == gathered(data, remote, local, 1000) and room == bytes(len(room))


def test_an_owner_that_makes_no_call_serves_and_is_notified(transport: str) -> None:
    data, (remote, local) = pattern(500 * 2 * 65536), scattered(500, 65536)
    with (
        child(OWNER, len(data)) as owner,
        blocking.connect("127.0.0.1", int(owner.stdout.readline())) as peer,
    ):
        key, room = peer.recv(), bytearray(len(data))
        for _ in range(3):
            peer.get_many(key, room, remote, local, 65536, timeout=60)
            assert room == gathered(data, remote, local, 65536)
        peer.put_many(key, room, remote + 65536, local, 65536, notify=7, timeout=60)
        again = bytearray(len(data))
        peer.get_many(key, again, remote + 65536, local, 65536)
        assert again == room
        print(file=owner.stdin, flush=True)
        assert owner.stdout.readline().strip() == "Message(tag=7, data=b'')"


def test_an_owner_that_is_stopped_or_killed_hangs_nobody(transport: str) -> None:
    data, (remote, local) = pattern(500 * 2 * 65536), scattered(500, 65536)
    with child(OWNER, len(data)) as owner:
        peer = blocking.connect("127.0.0.1", int(owner.stdout.readline()))
        key, room = peer.recv(), bytearray(len(data))
        peer.get_many(key, room, remote, local, 65536)
        owner.send_signal(signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        try:
            peer.get_many(key, room, remote, local, 65536, timeout=0.3)
            assert peer.counters()["direct"]["bytes_received"] > 0
        except TimeoutError:
            room[:] = bytes(len(room))
            owner.send_signal(signal.SIGCONT)
            peer.get(key, bytearray(1))
            time.sleep(0.1)
            assert room == bytes(len(room))
        owner.kill()
        owner.wait()
        with pytest.raises(ConnectionResetError):
            peer.get_many(key, room, remote, local, 65536, timeout=60)
