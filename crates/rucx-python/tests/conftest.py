"""Runs every test in a private network namespace, and `async def` tests in an event loop of their own."""

import asyncio
import contextlib
import ctypes
import inspect
import os
import subprocess

import pytest

import rucx

CLONE_NEWNET = 0x40000000


def pytest_configure():
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        pytest.exit("the tests make network namespaces: run them as root, or as `unshare -r pytest`", 1)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    unhandled = []

    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        await test(**arguments)

    asyncio.run(run())
    assert not unhandled
    return True


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """Each test reads the settings anew. Call this to set some, also for child processes."""
    for name in [name for name in os.environ if name.startswith(("UCX_", "RUCX_"))]:
        if not name.startswith("RUCX_TEST_"):
            monkeypatch.delenv(name)
    rucx._common.start_afresh()

    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"RUCX_{name}", value)
        rucx._common.start_afresh()

    return change


@pytest.fixture(params=["shm", "mm", "tcp"])
def transport(request, settings):
    """Shared memory with and without cross-memory access, and TCP. Gives the name that paths have."""
    settings(TLS=request.param)
    return "tcp" if request.param == "tcp" else "shm"


@pytest.fixture
def pair(transport):
    """`async with pair() as (a, b)` gives the two ends of a connection."""

    @contextlib.asynccontextmanager
    async def connect():
        async with rucx.listen(host="127.0.0.1") as listener:
            ends = await asyncio.gather(rucx.connect("127.0.0.1", listener.port), listener.accept())
        try:
            yield ends
        finally:
            for end in ends:
                end.abort()

    return connect
