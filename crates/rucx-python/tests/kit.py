"""Data and child processes for the tests."""

import asyncio
import contextlib
import ctypes
import pathlib
import random
import struct
import subprocess
import sys
import textwrap
from typing import Any

HERE = pathlib.Path(__file__).parent
SIZES = [0, 1, 1000, 9000, 100_000, 3_000_000]
LARGE = 32 << 20


def pattern(size, seed=0):
    """Bytes in which a shifted, repeated or stale part shows."""
    period = random.Random(seed).randbytes(min(size, 65521))
    return (period * (size // 65521 + 1))[:size]


class DLPackOnly:
    """An array that, like PyTorch's, has DLPack and no buffer protocol."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Tensor:
    """A producer from before DLPack 1, of any type on any device. It notes the streams that it is given."""

    def __init__(
        self,
        address: int,
        *,
        bits: int,
        shape: list[int],
        kind: int = 1,
        device: int = 1,
        strides: list[int] | None = None,
        byte_offset: int = 0,
    ) -> None:
        self.device = device
        self.streams: list[int | None] = []
        self.lists = [(ctypes.c_int64 * len(shape))(*numbers) for numbers in (shape, strides or [])]
        lists = ctypes.addressof(self.lists[0]), ctypes.addressof(self.lists[1]) if strides else 0
        fields = address, device, 0, len(shape), kind, bits, 1, *lists, byte_offset, 0, 0
        self.managed = ctypes.create_string_buffer(struct.pack("PiiiBBHPPQPP", *fields))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device, 0

    def __dlpack__(self, stream: int | None = None) -> Any:
        self.streams.append(stream)
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(self.managed, b"dltensor", None)


@contextlib.contextmanager
def child(code, *arguments, **options):
    """Runs Python code, with `asyncio`, `sys`, `time` and `rucx` imported. It is killed at the end."""
    code = "import asyncio, sys, time, rucx, rucx.blocking\n" + textwrap.dedent(code)
    command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
    options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": HERE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition):
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("the condition never held")


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


def run(command):
    subprocess.run(command.split(), check=True)


def black_hole():
    """An address in the tests' namespace that never answers."""
    if subprocess.run(["ip", "link", "show", "hole"], capture_output=True).returncode != 0:
        run("ip link add hole type veth peer name hole-end")
        run("ip address add 10.99.0.1/24 dev hole")
        run("ip link set hole up")
        run("ip link set hole-end up")
        run("ip neighbour add 10.99.0.2 lladdr 02:00:00:00:00:01 dev hole")
    return "10.99.0.2"
