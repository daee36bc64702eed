"""Dask's comms. Each test runs on Dask's own `tcp://` too, which is the behaviour to match."""

import asyncio
import contextlib

import numpy as np
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.addressing import get_address_host_port, get_local_address_for, resolve_address
from distributed.protocol import Serialized, to_serialize
from kit import black_hole, cancel, child, pattern, turns, until


@pytest.fixture(params=["tcp", "rucx", "rucx over tcp"])
def scheme(request, settings):
    if request.param == "rucx over tcp":
        settings(TLS="tcp")
    return request.param.split()[0]


@contextlib.asynccontextmanager
async def comms(scheme, **options):
    accepted = asyncio.Queue()
    async with listen(f"{scheme}://127.0.0.1", accepted.put, **options) as listener:
        ends = await connect(listener.contact_address), await accepted.get()
    try:
        yield ends
    finally:
        for end in ends:
            end.abort()


async def test_messages_pass_in_order_and_a_write_does_not_wait_for_the_read(scheme):
    async with comms(scheme) as (a, b):
        arrays = [np.arange(9_000_000.0), np.arange(6).reshape(2, 3).T, np.arange(9)[::2], np.zeros(0)]
        for end in (a, b):
            assert await end.write({"arrays": [to_serialize(array) for array in arrays]}) > 72_000_000
            await end.write({"op": "ping", "data": pattern(100_000)})
        for end in (a, b):
            for got, array in zip((await end.read())["arrays"], arrays, strict=True):
                assert got.flags.writeable and np.array_equal(got, array)
            assert await end.read() == {"op": "ping", "data": pattern(100_000)}


async def test_a_listener_can_leave_messages_serialized(scheme):
    async with comms(scheme, deserialize=False) as (a, b):
        await a.write({"x": to_serialize(np.arange(100_000))})
        message = await b.read()
        assert isinstance(message["x"], Serialized)
        await b.write(message)
        assert np.array_equal((await a.read())["x"], np.arange(100_000))


async def test_addresses_have_the_scheme(scheme):
    async with comms(scheme) as (a, b):
        assert (a.local_address, a.peer_address) == (b.peer_address, b.local_address)
        assert a.peer_address.startswith(f"{scheme}://127.0.0.1:") and a.same_host
    assert resolve_address(f"{scheme}://localhost:12") == f"{scheme}://127.0.0.1:12"
    assert get_address_host_port(f"{scheme}://[::1]:12") == ("::1", 12)
    assert get_local_address_for(f"{scheme}://127.0.0.1:12") == f"{scheme}://127.0.0.1"
    async with listen(f"{scheme}://:4321", None, default_host="127.0.0.1") as listener:
        assert listener.listen_address == f"{scheme}://0.0.0.0:4321"
        assert listener.contact_address == f"{scheme}://127.0.0.1:4321"


async def test_close_delivers_what_was_written(scheme):
    async with comms(scheme) as (a, b):
        await a.write({"x": to_serialize(np.ones(3_000_000))})
        await a.write("last")
        closing = asyncio.ensure_future(a.close())
        assert (await b.read())["x"].sum() == 3_000_000 and await b.read() == "last"
        await closing
        for call in (b.read(), a.read(), a.write("late"), b.write("late")):
            with pytest.raises(CommClosedError):
                await call
        assert a.closed() and b.closed()
        await a.close()


async def test_abort_ends_the_reads_of_both_sides_and_keeps_short_writes(scheme):
    async with comms(scheme) as (a, b):
        reading = asyncio.create_task(a.read())
        await turns(1)
        for number in range(5):
            await a.write(number)
        a.abort()
        assert a.closed() and [await b.read() for _ in range(5)] == list(range(5))
        for call in (reading, b.read()):
            with pytest.raises(CommClosedError):
                await call


async def test_an_idle_comm_notices_the_peer_s_close(scheme):
    async with comms(scheme) as (a, b):
        await a.close()
        await until(b.closed)


async def test_a_cancelled_read_closes_the_comm(scheme):
    async with comms(scheme) as (a, _):
        reading = asyncio.create_task(a.read())
        await turns(2)
        await cancel(reading)
        assert a.closed()


@pytest.mark.parametrize("host", ["refusing", "silent"])
async def test_an_unreachable_address_times_out(scheme, host):
    with pytest.raises(OSError, match="Timed out trying to connect"):
        await connect(f"{scheme}://{black_hole() if host == 'silent' else '127.0.0.1'}:1234", timeout=0.3)


async def test_connect_retries_until_the_listener_is_there(scheme):
    connecting = asyncio.create_task(connect(f"{scheme}://127.0.0.1:4322", timeout=30))
    await asyncio.sleep(0.1)
    accepted = asyncio.Queue()
    async with listen(f"{scheme}://127.0.0.1:4322", accepted.put):
        await (await connecting).close()
        await (await accepted.get()).close()


async def test_a_busy_server_does_not_make_connecting_time_out(scheme):
    code = """
        from distributed.comm import listen

        async def main():
            accepted = asyncio.Queue()
            async with listen(sys.argv[1], accepted.put) as listener:
                print(listener.contact_address)
                time.sleep(2.5)
                await (await accepted.get()).write("at last")
                await asyncio.sleep(60)

        asyncio.run(main())
    """
    with child(code, f"{scheme}://127.0.0.1") as server:
        comm = await connect(server.stdout.readline().strip(), timeout=1.5)
        assert await comm.read() == "at last"
        comm.abort()


async def test_required_encryption_is_refused_without_a_secret(scheme):
    with pytest.raises(RuntimeError, match="encryption"):
        listen(f"{scheme}://127.0.0.1", None, require_encryption=True)
    with pytest.raises(RuntimeError, match="encryption"):
        await connect(f"{scheme}://127.0.0.1:1234", require_encryption=True)


async def test_required_encryption_is_honoured_with_a_secret(settings):
    settings(TLS="tcp", SECRET="long and random")
    accepted = asyncio.Queue()
    async with listen("rucx://127.0.0.1", accepted.put, require_encryption=True) as listener:
        client = await connect(listener.contact_address, require_encryption=True)
        server = await accepted.get()
        await client.write("private")
        assert await server.read() == "private"
        assert client._connection.paths()[0]["encrypted"]
        client.abort()
        server.abort()


async def test_required_encryption_is_refused_where_it_is_turned_off(settings):
    settings(SECRET="long and random", ENCRYPTION="off")
    with pytest.raises(RuntimeError, match="ENCRYPTION=off"):
        listen("rucx://127.0.0.1", None, require_encryption=True)


async def test_an_empty_host_listens_on_both_families(scheme):
    accepted = asyncio.Queue()
    async with listen(f"{scheme}://", accepted.put, default_host="127.0.0.1") as listener:
        host, port = get_address_host_port(listener.listen_address)
        assert host == "0.0.0.0"
        for host in ("127.0.0.1", "[::1]"):
            for end in (await connect(f"{scheme}://{host}:{port}"), await accepted.get()):
                end.abort()
