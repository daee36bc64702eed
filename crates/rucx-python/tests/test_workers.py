"""Workers' addresses, settings in code, ends of connections, atomics, and bursts of blocking sends."""

import asyncio
import subprocess
import time
from typing import Any

import numpy as np
import pytest
from kit import child, turns, until

import rucx
from rucx import blocking


def test_a_peer_that_connects_by_address_is_accepted_with_all_it_has_sent(transport: str) -> None:
    code = """
        with rucx.blocking.connect(sys.argv[1]) as connection:
            connection.send(b"hello", 4)
            connection.write(b"stream")
    """
    with child(code, blocking.address()) as peer:
        assert peer.wait(60) == 0
    connection = blocking.accept(timeout=60)
    assert (connection.recv(4), connection.read(9), connection.read(9)) == (b"hello", b"stream", b"")
    connection.wait_closed(timeout=60)
    with pytest.raises(ConnectionResetError):
        connection.recv(timeout=60)
    assert connection.closed and connection.remote_address == ("", 0)


async def test_two_workers_that_connect_to_each_other_share_one_connection(transport: str) -> None:
    code = """
        connection = rucx.blocking.connect(sys.argv[1])
        connection.send(b"early")
        print(rucx.blocking.address())
        connection.send(connection.recv() * 2)
        connection.close()
        input()
    """
    with child(code, rucx.address()) as peer:
        address = await asyncio.to_thread(peer.stdout.readline)
        await until(lambda: rucx.counters()["unread_messages"] == 1)
        async with rucx.connect(address.strip()) as connection:
            await connection.send(b"echo")
            assert [message async for message in connection] == [b"early", b"echoecho"]
            assert connection.paths()[0]["transport"] == transport
            with pytest.raises(ConnectionResetError):
                await connection.send(b"late")


def test_a_host_without_a_port_is_explained() -> None:
    with pytest.raises(ValueError, match="give a host and a port"):
        blocking.connect("localhost")


def test_settings_in_code_win_and_are_checked(settings: Any) -> None:
    settings(TLS="shm")
    code = """
        import pytest
        for wrong in ({"no_such_setting": 1}, {"peer_timeout": "soon"}):
            pytest.raises(ValueError, rucx.configure, **wrong)
        rucx.configure(tls="tcp", background_progress=False)
        rucx.configure(MAX_UNEXPECTED=1 << 20)
        listener = rucx.blocking.listen()
        print(rucx.blocking.connect("127.0.0.1", listener.port).paths()[0]["transport"])
        rucx.configure(tls="tcp")
        pytest.raises(RuntimeError, rucx.configure, tls="shm")
    """
    with child(code) as process:
        assert (process.stdout.read(), process.wait()) == ("tcp\n", 0)


async def test_wait_closed_tells_a_close_from_a_failure(pair: Any) -> None:
    async with pair() as (a, b):
        waiting = asyncio.gather(a.wait_closed(), b.wait_closed(), b.wait_closed())
        await turns(20)
        assert not waiting.done()
        await a.close()
        await waiting
    async with pair() as (a, b):
        a.abort()
        with pytest.raises(ConnectionResetError):
            await b.wait_closed()


async def test_serve_forever_waits_for_the_close_without_a_handler() -> None:
    listener = rucx.listen()
    serving = asyncio.create_task(listener.serve_forever())
    await turns(20)
    assert not serving.done()
    listener.close()
    await serving


async def test_a_stream_can_be_half_closed(pair: Any) -> None:
    async with pair() as (a, b):
        await a.write(b"question")
        await a.write_eof()
        assert (await b.readexactly(8), await b.read(1)) == (b"question", b"")
        await b.write(b"answer")
        assert await a.readexactly(6) == b"answer"
        with pytest.raises(ConnectionAbortedError):
            await a.write(b"more")


async def test_a_put_can_bring_a_notice(pair: Any) -> None:
    room = bytearray(3_000_000)
    async with pair() as (a, b):
        with rucx.Region(room, writable=True) as region:
            put = asyncio.create_task(a.put(region.key, b"x" * len(room), notify=9))
            assert await b.recv(9) == b"" and room[-1:] == b"x"
            await put


@pytest.mark.parametrize("size", [4, 8])
async def test_atomics_give_the_old_word(pair: Any, size: int) -> None:
    words = np.array([7, 12, 7], f"u{size}")
    async with pair() as (a, _):
        with rucx.Region(words, writable=True) as region:
            key, olds = region.key, []
            for atomic, value in (
                (a.fetch_and, 6),
                (a.fetch_or, 1),
                (a.fetch_xor, 3),
                (a.fetch_add, -7),
                (a.swap, 2),
            ):
                olds.append(await atomic(key, size, value, size=size))
            olds += [await a.compare_and_swap(key, size, expected, 9, size=size) for expected in (1, 2)]
            assert olds == [12, 4, 5, 6, (1 << 8 * size) - 1, 2, 2] and list(words) == [7, 9, 7]
            for offset, value, width in ((1, 1, size), (0, 1 << 8 * size, size), (0, 1, 2)):
                with pytest.raises(ValueError):
                    await a.fetch_add(key, offset, value, size=width)


SENDER = """
    import multiprocessing
    def burst():
        global connection
        connection = rucx.blocking.connect("127.0.0.1", int(sys.argv[1]))
        for number in range(3000):
            connection.send(number.to_bytes(8, "little"))
        # Nothing closes it, not even the interpreter's end.
        import ctypes
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
"""


@pytest.mark.parametrize(
    "ending",
    [
        "burst(); time.sleep(100)",
        "burst()",
        "burst(); connection.flush(); import os; os._exit(0)",
        "process = multiprocessing.get_context('fork').Process(target=burst); process.start(); process.join()",
    ],
)
@pytest.mark.parametrize("in_background", ["y", "n"])
def test_the_end_of_a_burst_leaves_with_no_further_call(
    settings: Any, ending: str, in_background: str
) -> None:
    settings(TLS="tcp", BACKGROUND_PROGRESS=in_background)
    with blocking.listen() as listener, child(f"{SENDER}\n    {ending}", listener.port):
        connection = listener.accept(timeout=60)
        assert [int.from_bytes(connection.recv(timeout=20), "little") for _ in range(3000)] == [*range(3000)]


def test_a_burst_shares_its_writes(settings: Any) -> None:
    def segments() -> int:
        names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith("Tcp:"))
        return int(values[names.index("OutSegs")])

    settings(TLS="tcp")
    with (
        blocking.listen() as listener,
        child(f"{SENDER}\n    burst(); print(); input()", listener.port) as sender,
    ):
        connection, before = listener.accept(timeout=60), segments()
        for _ in range(3000):
            connection.recv(timeout=60)
        assert sender.stdout.readline() and segments() - before < 1000


async def test_a_plain_dask_client_fails_plainly_and_the_listener_logs_why() -> None:
    from distributed.comm import CommClosedError, connect

    code = """
        listener = rucx.blocking.listen()
        print(listener.port)
        time.sleep(100)
    """
    with child(code, stderr=subprocess.PIPE) as server:
        began = time.monotonic()
        with pytest.raises(CommClosedError):
            await connect(f"tcp://127.0.0.1:{int(server.stdout.readline())}", timeout=30)
        assert "rucx://" in server.stderr.readline() and time.monotonic() - began < 30
