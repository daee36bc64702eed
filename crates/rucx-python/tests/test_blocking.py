"""The blocking API."""

import inspect
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kit import SIZES, black_hole, child, pattern

import rucx
from rucx import blocking


@pytest.fixture
def ends(transport):
    with blocking.listen("127.0.0.1") as listener:
        a, b = blocking.connect("127.0.0.1", listener.port), listener.accept()
    yield a, b
    a.abort()
    b.abort()


def test_it_has_the_calls_of_the_asyncio_api():
    def calls(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: [argument for argument in inspect.signature(method).parameters if argument != "timeout"]
            for name, method in methods
            if not name.startswith("_")
        }

    assert calls(blocking.Connection) == calls(rucx.Connection)


@pytest.mark.parametrize("size", SIZES)
def test_every_call_works_between_threads(ends, size):
    a, b = ends
    data, rooms, memory = pattern(size), [bytearray(size) for _ in range(3)], bytearray(size)

    def send():
        with a, rucx.Region(memory, writable=True) as region:
            a.send(data, 1)
            a.send(data, 2)
            a.send_frames([b"head", data])
            a.write(data + data + b"!")
            a.put(region.key, data)
            a.get(region.key, rooms[2])
            a.send(b"end")

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        assert b.recv(1) == data and b.recv_into(rooms[0], 2) == size
        assert b.recv_frames() == [b"head", data]
        assert b.readexactly(size) == data
        b.read_into(rooms[1])
        assert b.read(9) == b"!" and list(b) == [b"end"]
        sending.result()
    assert rooms == [data] * 3 and blocking.counters()["messages_sent"] >= 5


def test_many_threads_share_a_connection(ends):
    a, b = ends

    def ask(tag):
        for number in range(200):
            a.send(b"%d" % number, tag)
            assert a.recv(tag, timeout=30) == b"%d" % number

    def answer(tag):
        for _ in range(200):
            b.send(b.recv(tag, timeout=30), tag)

    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(role, tag) for tag in range(4) for role in (ask, answer)]:
            future.result()


def test_a_timeout_loses_nothing(ends):
    a, b = ends
    with pytest.raises(TimeoutError):
        b.recv(timeout=0.01)
    a.write(b"half")
    with pytest.raises(TimeoutError):
        b.readexactly(8, timeout=0.05)
    with pytest.raises(TimeoutError):
        a.send(pattern(3_000_000), timeout=0.01)
    a.write(b" all")
    assert b.readexactly(8) == b"half all" and b.recv() == pattern(3_000_000)


def test_connecting_and_accepting_time_out():
    with pytest.raises(TimeoutError):
        blocking.connect(black_hole(), 1234, timeout=0.05)
    with blocking.listen("127.0.0.1") as listener, pytest.raises(TimeoutError):
        listener.accept(timeout=0)


def test_a_blocked_thread_lets_others_run_and_is_woken_by_a_close(ends):
    a, _ = ends
    entered = threading.Event()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: entered.set() or a.recv())
        entered.wait()
        time.sleep(0.05)
        a.close()
        assert isinstance(waiting.exception(10), ConnectionAbortedError)


def test_ctrl_c_interrupts_a_wait_and_the_connection_goes_on(transport):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with rucx.blocking.connect("127.0.0.1", int(sys.argv[1])) as end:
            try:
                end.send(b"waiting")
                end.recv()
            except KeyboardInterrupt:
                end.send(b"interrupted")
                end.send(end.recv())
    """
    with blocking.listen("127.0.0.1") as listener, child(code, listener.port) as process:
        end = listener.accept(timeout=30)
        assert end.recv() == b"waiting"
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert end.recv(timeout=10) == b"interrupted"
        end.send(b"again")
        assert list(end) == [b"again"]
