"""NIXL moves blocks of a KV cache between two processes, as vLLM's connector does. usage: nixl_cache.py CASE..."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

SLOTS, BLOCK = 1024, 16 << 10
SLOT_NUMBERS = np.arange(SLOTS, dtype=np.uint32)


class Cache:
    """An agent with one registered pool. Each word of a slot starts as the slot's number, plus `first`."""

    def __init__(self, name: str, first: int) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config  # type: ignore[import-not-found]

        self.agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
        self.pool = np.repeat(SLOT_NUMBERS + first, BLOCK // 4).reshape(SLOTS, -1)
        self.agent.register_memory([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")

    def slots_at(self, agent: str, address: int) -> Any:
        return self.agent.prep_xfer_dlist(
            agent, [(address + i * BLOCK, BLOCK, 0) for i in range(SLOTS)], "DRAM"
        )


def own(pipe: Connection) -> None:
    """The owner makes no call until it is asked for a notice, which it answers with its pool."""
    cache = Cache("owner", 0)
    pipe.send((cache.agent.get_agent_metadata(), cache.pool.ctypes.data))
    while pipe.recv():
        notices = until(cache.agent.get_new_notifs)
        pipe.send((notices, cache.pool))


def until(result: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 30
    while not (value := result()):
        assert time.monotonic() < deadline, "it has not ended after 30 s"
        time.sleep(0.001)
    return value


class Pair:
    def __init__(self, name: str) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.owner = multiprocessing.get_context("spawn").Process(target=own, args=[theirs], daemon=True)
        self.owner.start()
        theirs.close()
        self.name, self.cache = name, Cache(name, SLOTS)
        metadata, address = self.pipe.recv()
        owner = self.cache.agent.add_remote_agent(metadata)
        self.sides = (
            self.cache.slots_at("NIXL_INIT_AGENT", self.cache.pool.ctypes.data),
            self.cache.slots_at(owner, address),
        )

    def transfer(self, operation: str, count: int) -> tuple[Any, Any]:
        """Returns the local and the remote slots."""
        agent, random = self.cache.agent, np.random.default_rng(count)
        local, remote = (random.permutation(SLOTS)[:count].astype(np.int32) for _ in range(2))
        handle = agent.make_prepped_xfer(operation, self.sides[0], local, self.sides[1], remote, b"done")
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise ConnectionError(state)
        agent.release_xfer_handle(handle)
        return local, remote

    def check(self, operation: str, count: int) -> None:
        local, remote = self.transfer(operation, count)
        self.pipe.send(True)
        notices, theirs = self.pipe.recv()
        self.pipe.send(False)
        self.owner.join()
        assert self.owner.exitcode == 0 and notices == {self.name: [b"done"]}, notices
        here, there = SLOT_NUMBERS + SLOTS, SLOT_NUMBERS.copy()
        if operation == "READ":
            here[local] = there[remote]
        else:
            there[remote] = here[local]
        assert (self.cache.pool.T == here).all() and (theirs.T == there).all(), "a block is wrong"


def read_bulk() -> None:
    Pair("reader").check("READ", 700)


def write() -> None:
    Pair("writer").check("WRITE", 300)


def write_list() -> None:
    os.environ["NIXL_UCX_SGL_ENABLE"] = "y"
    Pair("lister").check("WRITE", 300)
    del os.environ["NIXL_UCX_SGL_ENABLE"]


def owner_dies() -> None:
    pair = Pair("survivor")
    pair.transfer("READ", 10)
    pair.owner.kill()
    pair.owner.join()
    try:
        pair.transfer("READ", 100)
    except Exception as error:
        print(f"the transfer failed, as it must: {error!r}")
    else:
        raise AssertionError("a read from a dead owner succeeded")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {case.__name__: case for case in (read_bulk, write, write_list, owner_dies)}[name]()
        print("ok", name, flush=True)
