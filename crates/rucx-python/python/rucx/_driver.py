"""One worker for each event loop, which watches the worker's descriptor like any socket."""

from __future__ import annotations

import asyncio
import os
import weakref
from typing import TypeVar

from rucx import _native
from rucx._common import context

T = TypeVar("T")

# An operation that ends at once does not suspend its task. One in this many does, so that
# other tasks and time-outs get their turn beside a task that never has to wait.
_FAIR_SHARE = 256


class Driver:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.worker = _native.Worker(context())
        self._loop = weakref.ref(loop)
        self._streak = 0
        loop.add_reader(self.worker.fileno(), self._turn)

    def _turn(self) -> None:
        self._streak = 0
        for waker in self.worker.turn():
            if not waker.done():
                waker.set_result(None)

    async def finish(self, operation: _native.Operation[T]) -> T:
        """Wait for an operation. Nothing suspends between taking its result and returning it."""
        try:
            loop = asyncio.get_running_loop()
            if loop is not self._loop():
                raise RuntimeError("this connection or listener belongs to another event loop")
            self._streak += 1
            if self._streak > _FAIR_SHARE:
                self._streak = 0
                operation.reserve()
                await asyncio.sleep(0)
            while True:
                waker = loop.create_future()
                result = operation.poll(waker)
                if result is not NotImplemented:
                    return result
                await waker
        except BaseException:
            operation.abandon()
            raise


# The loop owns its driver, through the reader, and lets go of it when it is closed.
_drivers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[Driver]] = (
    weakref.WeakKeyDictionary()
)
os.register_at_fork(after_in_child=_drivers.clear)


def current() -> Driver:
    """The running loop's driver."""
    loop = asyncio.get_running_loop()
    driver = _drivers[loop]() if loop in _drivers else None
    if driver is None:
        driver = Driver(loop)
        _drivers[loop] = weakref.ref(driver)
    return driver
