"""Connecting, listening, closing and failing, and life beside the event loop and the interpreter."""

import asyncio
import contextlib
import errno
import gc
import os
import subprocess
import sys

import pytest
from kit import HERE, black_hole, cancel, child, pattern, turns, until

import rucx
import rucx.blocking
from rucx._asyncio import _connect

ECHO = """
    with rucx.blocking.listen("127.0.0.1") as listener:
        print(listener.port)
        with listener.accept() as end:
            for message in end:
                end.send(message)
"""


async def echo(end):
    async for message in end:
        await end.send(message)


async def test_a_handler_serves_each_client(transport):
    async def client(number):
        async with rucx.connect("localhost", listener.port) as end:
            await end.send(b"%d" % number)
            return int(await end.recv())

    async with await rucx.listen(echo) as listener:
        assert listener.host == "127.0.0.1"
        assert await asyncio.gather(*map(client, range(40))) == list(range(40))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_both_ends_know_the_addresses(host):
    async with rucx.listen(host=host) as listener:
        client = await asyncio.create_task(rucx.connect(host, listener.port))
        server = await listener.accept()
        assert client.remote_address == server.local_address == (host, listener.port)
        assert client.local_address == server.remote_address


async def test_another_process_is_reached_over_the_allowed_path(transport):
    with child(ECHO) as server:
        async with rucx.connect("127.0.0.1", int(server.stdout.readline())) as end:
            _, answer = await asyncio.gather(end.send(pattern(3_000_000)), end.recv())
            assert answer == pattern(3_000_000)
            used = [path for path in end.paths() if not path["passed_over"]]
            assert {path["transport"] for path in used} == {transport}
            assert sum(path["bytes_sent"] for path in used) >= 3_000_000
        assert server.wait(10) == 0


async def test_what_was_sent_before_a_close_can_be_received_after_it(pair):
    async with pair() as (a, b):
        sends = asyncio.gather(
            a.send(b"short"), a.send(pattern(3_000_000)), a.send_frames([pattern(400_000)])
        )
        await turns(1)
        await a.close()
        await sends
        await asyncio.sleep(0.02)
        assert a.closed and not b.closed
        assert await b.recv_frames() == [pattern(400_000)]
        assert [message async for message in b] == [b"short", pattern(3_000_000)]
        assert b.closed
        for call in (b.recv(), b.recv_frames(), b.send(b"late")):
            with pytest.raises(ConnectionResetError, match="closed"):
                await call


async def test_a_close_waits_for_a_peer_that_has_no_room(pair, settings):
    settings(MAX_UNEXPECTED="1M")
    async with pair() as (a, b):
        send = asyncio.create_task(a.send(pattern(3_000_000)))
        await turns(1)
        close = asyncio.create_task(a.close())
        assert not (await asyncio.wait([send, close], timeout=0.3))[0]
        assert [message async for message in b] == [pattern(3_000_000)]
        await asyncio.gather(send, close)


async def test_an_abort_that_strands_a_message_fails_on_both_sides(pair, settings):
    settings(MAX_UNEXPECTED="1M")
    async with pair() as (a, b):
        send = asyncio.create_task(a.send(bytes(3_000_000)))
        await until(lambda: b.counters()["unread_messages"] == 1)
        a.abort()
        with pytest.raises(ConnectionError):
            await send
        with pytest.raises(ConnectionResetError, match="with data under way"):
            await anext(b)


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_ending_a_connection_ends_its_own_waits(pair, how):
    async with pair() as (a, _):
        waits = [asyncio.create_task(call) for call in (a.recv(), a.recv(), a.recv_frames(), a.read(1))]
        await turns(1)
        await a.close() if how == "close" else a.abort()
        for call in (*waits, a.send(b""), a.recv()):
            with pytest.raises(ConnectionAbortedError):
                await call
        await a.close()


async def test_a_killed_peer_fails_everything_with_a_reset(transport):
    with child(ECHO) as server:
        end = await rucx.connect("127.0.0.1", int(server.stdout.readline()))
        calls = (end.recv(), anext(end), end.recv_frames(), end.read(1), end.send(bytes(3_000_000), tag=5))
        waits = [asyncio.create_task(call) for call in calls]
        await turns(2)
        server.kill()
        for call in (*waits, end.send(b"late")):
            with pytest.raises(ConnectionResetError, match=r"127\.0\.0\.1"):
                await call


async def test_a_dropped_connection_closes(transport):
    async with rucx.listen(host="127.0.0.1") as listener:
        await (await rucx.connect("127.0.0.1", listener.port)).send(b"last words")
        assert [message async for message in await listener.accept()] == [b"last words"]


async def test_a_closed_port_refuses(transport):
    listener = rucx.listen(host="127.0.0.1")
    with pytest.raises(OSError) as caught:
        rucx.listen(host="127.0.0.1", port=listener.port)
    assert caught.value.errno == errno.EADDRINUSE
    accepting = asyncio.create_task(listener.accept())
    await turns(1)
    listener.close()
    with pytest.raises(ConnectionAbortedError):
        await accepting
    with pytest.raises(ConnectionRefusedError, match=str(listener.port)):
        await rucx.connect("127.0.0.1", listener.port)


async def test_a_silent_host_times_out(transport, settings):
    settings(CONNECT_TIMEOUT="200ms")
    with pytest.raises(TimeoutError, match=black_hole()):
        await rucx.connect(black_hole(), 1234)


async def test_a_connect_can_be_cancelled():
    connecting = asyncio.create_task(rucx.connect(black_hole(), 1234))
    await asyncio.sleep(0.02)
    await cancel(connecting)


async def test_bad_arguments_are_named(settings):
    with pytest.raises(OSError, match=r"no-such-host\.invalid"):
        await rucx.connect("no-such-host.invalid", 1234)
    with pytest.raises(OSError, match=r"10\.1\.2\.3"):
        rucx.listen(host="10.1.2.3")
    with pytest.raises(OverflowError):
        await rucx.connect("127.0.0.1", 65536)
    with pytest.raises(TypeError, match="handler"):
        rucx.listen("127.0.0.1")
    settings(PEER_TIMEOUT="soon")
    with pytest.raises(ValueError, match="RUCX_PEER_TIMEOUT"):
        rucx.Region(b"")


async def test_a_failing_handler_is_reported_and_the_listener_goes_on():
    reports = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reports.append(context["exception"]))

    async def invert(end):
        await end.send(b"%r" % (1 / int(await end.recv())))

    async with rucx.listen(invert, "127.0.0.1") as listener:
        first, second = [await rucx.connect("127.0.0.1", listener.port) for _ in range(2)]
        await first.send(b"0")
        with pytest.raises(ConnectionResetError):
            await first.recv()
        await second.send(b"2")
        assert await second.recv() == b"0.5"
    assert [type(report) for report in reports] == [ZeroDivisionError]


async def test_serve_forever_ends_after_the_close_and_the_handlers():
    listener = rucx.listen(echo, "127.0.0.1")
    serving = asyncio.create_task(listener.serve_forever())
    async with rucx.connect("127.0.0.1", listener.port) as end:
        await end.send(b"before")
        assert await end.recv() == b"before"
        listener.close()
        await end.send(b"after")
        assert await end.recv() == b"after" and not serving.done()
    await serving


async def test_an_idle_loop_is_never_woken(pair, monkeypatch):
    async with pair() as (a, b):
        await a.send(b"warm")
        await b.recv()
        waiting = asyncio.create_task(b.recv())
        await asyncio.sleep(0.1)
        selector, selects = asyncio.get_running_loop()._selector, []
        select = selector.select
        monkeypatch.setattr(selector, "select", lambda timeout: selects.append(timeout) or select(timeout))
        await asyncio.sleep(0.5)
        assert len(selects) <= 3
        await cancel(waiting)


def test_finished_loops_leave_no_descriptors():
    async def talk():
        async with (
            rucx.listen(echo, "127.0.0.1") as listener,
            rucx.connect("127.0.0.1", listener.port) as end,
        ):
            await end.send(b"x")
            await end.recv()

    def count_after(loops):
        for _ in range(loops):
            asyncio.run(talk())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = count_after(1)
    count_after(20)
    asyncio.run(until(lambda: count_after(0) < before + 10))


def test_a_connection_refuses_another_loop():
    async def connect():
        return await rucx.connect("127.0.0.1", (listener := rucx.listen(host="127.0.0.1")).port), listener

    end, _ = asyncio.run(connect())
    with pytest.raises(RuntimeError, match="another event loop"):
        asyncio.run(end.recv())


def test_the_interpreter_exits_quietly_with_everything_open(transport):
    code = """
        import threading
        listener = rucx.blocking.listen("127.0.0.1")
        near = rucx.blocking.connect("127.0.0.1", listener.port)
        threading.Thread(target=listener.accept().recv, daemon=True).start()
        region = rucx.Region(bytearray(10))

        async def main():
            global server, end
            server = rucx.listen(lambda end: end.recv(1), "127.0.0.1")
            end = await rucx.connect("127.0.0.1", server.port)
            tasks = [asyncio.create_task(call) for call in (end.send(bytes(1 << 24)), end.recv())]
            await asyncio.sleep(0.05)

        asyncio.run(main())
    """
    with child(code, stderr=subprocess.STDOUT) as process:
        assert process.communicate(timeout=20)[0] == "" and process.returncode == 0


def test_a_forked_child_starts_afresh_and_leaves_its_parent_alone(transport):
    code = """
        import os
        listener = rucx.blocking.listen("127.0.0.1")
        near, far = rucx.blocking.connect("127.0.0.1", listener.port), listener.accept()
        if os.fork() == 0:
            try:
                near.send(b"from the child")
            except ConnectionAbortedError as error:
                with rucx.blocking.connect("127.0.0.1", listener.port) as own:
                    own.send(str(error).encode())
            sys.exit()
        print(listener.accept().recv().decode())
        assert os.wait()[1] == 0
        near.send(b"from the parent")
        print(far.recv().decode())
    """
    with child(code) as process:
        first, second = process.communicate(timeout=20)[0].splitlines()
        assert "forked" in first and second == "from the parent"


@pytest.mark.parametrize("number", range((HERE / "../../../docs/python.md").read_text().count("```python")))
def test_the_manual_s_examples_run(number, tmp_path):
    blocks = (HERE / "../../../docs/python.md").read_text().split("```python")[1:]
    (tmp_path / "example.py").write_text(blocks[number].split("```")[0])
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=100)


def listeners(*host):
    return [rucx.listen(None, *host), rucx.blocking.listen(*host)]


async def test_a_listener_without_a_host_is_reached_only_through_loopback():
    black_hole()
    for listener in listeners():
        with contextlib.closing(listener):
            assert listener.host == "127.0.0.1"
            with pytest.raises(ConnectionRefusedError):
                await rucx.connect("10.99.0.1", listener.port)
            (await _connect("localhost", listener.port, until_accepted=False)).abort()
    async with rucx.listen(lambda client: client.send(b"hello")) as listener:
        async with rucx.connect("localhost", listener.port) as connection:
            assert await connection.recv() == b"hello"


@pytest.mark.parametrize("host", ["", "0.0.0.0"])
async def test_a_listener_can_ask_for_every_interface(host):
    black_hole()
    for listener in listeners(host):
        with contextlib.closing(listener):
            assert listener.host == "0.0.0.0"
            (await _connect("10.99.0.1", listener.port, until_accepted=False)).abort()
