"""Running out of memory raises, and loses no data in silence. Each test has a process with a limit of its own."""

import textwrap

import pytest
from kit import child

PRELUDE = """
import contextlib, itertools, resource
MiB = 1 << 20

@contextlib.contextmanager
def out_of_memory(spare, error=MemoryError):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) for line in status if line.startswith("VmData")) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + spare, before[1]))
    try:
        yield
    except error:
        pass
    else:
        sys.exit("the call raised nothing")
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

def start(send, data):
    with contextlib.suppress(TimeoutError):
        send(data, timeout=0)

listener = rucx.blocking.listen()
a, b = rucx.blocking.connect("127.0.0.1", listener.port), listener.accept()
"""

CASES = {
    "a message stays for the next receive": """
        start(a.send, bytes(64 * MiB))
        with out_of_memory(16 * MiB):
            b.recv()
        assert len(b.recv()) == 64 * MiB
    """,
    "a large frame stays for the next receive": """
        start(a.send_frames, [b"first", bytes(64 * MiB)])
        with out_of_memory(16 * MiB):
            b.recv_frames()
        assert list(map(len, b.recv_frames())) == [5, 64 * MiB]
    """,
    "too many frames to receive end the connection": """
        start(a.send_frames, itertools.repeat(b"", 1_000_000))
        with out_of_memory(24 * MiB):
            b.recv_frames()
        assert b.closed
    """,
    "too many frames to send leave the connection usable": """
        with out_of_memory(8 * MiB):
            a.send_frames(itertools.repeat(b"frame", 5_000_000))
        frames = [b"%d" % number for number in range(2500)] + [bytes(20_000), b"last"]
        start(a.send_frames, frames)
        assert b.recv_frames() == frames
    """,
    "a read of any size leaves the stream as it was": """
        a.write(b"data")
        for size in (64 * MiB, 2**63 - 1, 2**64 - 1):
            with out_of_memory(16 * MiB):
                b.read(size)
        assert b.read(10) == b"data"
    """,
    "a read that cannot put its bytes back ends the connection": """
        read = b._native.read_into(bytearray(65 * MiB))
        assert read.poll(None) is NotImplemented
        a.write(bytes(64 * MiB))
        a.send(b"after the stream")
        b.recv()
        with out_of_memory(16 * MiB, ConnectionAbortedError):
            read.abandon()
            b.read(1)
    """,
    "a huge key is refused without a copy": """
        key = bytes(64 * MiB)
        with out_of_memory(16 * MiB, ValueError):
            a.put(key, b"")
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_when_memory_runs_out(transport, case):
    with child(PRELUDE + textwrap.dedent(CASES[case])) as process:
        assert process.wait() == 0
