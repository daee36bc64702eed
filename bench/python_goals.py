"""The Python package's goals: KV-cache transfers beside NIXL on its own UCX, and short messages beside pyzmq.

Contenders take turns in slices, and are stopped in between. The exit status is 1 if a goal is missed.
`bench/python` installs what this needs, and runs it.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

BLOCKS = 2000
# For each size of block, how many times as fast as NIXL a get has to be.
GET_GOALS = {4 << 10: 5.0, 64 << 10: 2.5}
POOL_BYTES = 2 * BLOCKS * max(GET_GOALS)
# Ten times the blocks may take this many times as long.
LINEAR_GOAL, LINEAR_BLOCK = 15.0, 512
MESSAGES, MESSAGE_GOAL = 200_000, 1.5
SLICES, SLICE_SECONDS = 7, 0.15

Move = Callable[[bool, Any, Any, int], None]
"""Gets or puts blocks, given their remote and local slots and their size, and notifies the owner."""


def new_pool() -> Any:
    return np.arange(POOL_BYTES // 8)


class Rucx:
    def __init__(self, pool: Any) -> None:
        import rucx.blocking

        self.pool, self.region, self.api = pool, rucx.Region(pool, writable=True), rucx.blocking

    def offer(self) -> Any:
        return self.api.address(), self.region.key

    def reach(self, offer: Any) -> Move:
        connection, key = self.api.connect(offer[0]), offer[1]

        def move(is_get: bool, remote: Any, local: Any, size: int) -> None:
            call = connection.get_many if is_get else connection.put_many
            call(key, self.pool, remote * size, local * size, size, notify=1)

        return move


class Nixl:
    def __init__(self, pool: Any) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config  # type: ignore[import-not-found]

        self.agent, self.address = nixl_agent(str(os.getpid()), nixl_agent_config()), pool.ctypes.data
        self.agent.register_memory([(self.address, pool.nbytes, 0, "")], "DRAM")

    def offer(self) -> Any:
        return self.agent.get_agent_metadata(), self.address

    def reach(self, offer: Any) -> Move:
        agent, owner = self.agent, self.agent.add_remote_agent(offer[0])

        def prepare(name: str, address: int, size: int) -> Any:
            slots = [(address + offset, size, 0) for offset in range(0, POOL_BYTES, size)]
            return agent.prep_xfer_dlist(name, slots, "DRAM")

        # As in vLLM, every slot is described once, ahead of time.
        ours = {size: prepare("NIXL_INIT_AGENT", self.address, size) for size in GET_GOALS}
        theirs = {size: prepare(owner, offer[1], size) for size in GET_GOALS}

        def move(is_get: bool, remote: Any, local: Any, size: int) -> None:
            handle = agent.make_prepped_xfer(
                "READ" if is_get else "WRITE", ours[size], local, theirs[size], remote, b"1"
            )
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE", state
            agent.release_xfer_handle(handle)

        return move


def own_cache(library: type[Rucx | Nixl], pipe: Connection) -> None:
    pool = new_pool()
    owner = library(pool)
    pipe.send(owner.offer())
    pipe.recv()


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def move_blocks(library: type[Rucx | Nixl], pipe: Connection) -> None:
    """Answers each case with the median time of a slice's transfers, and the process's peak memory."""
    pool, random = new_pool(), np.random.default_rng(1)
    move = library(pool).reach(pipe.recv())
    while True:
        is_get, count, size = pipe.recv()
        rows, times = pool.reshape(-1, size // 8), list[float]()
        while sum(times) < SLICE_SECONDS:
            # Gets read the owner's lower half and puts write its upper one. No two blocks are neighbours at both ends.
            remote = random.permutation(len(rows) // 2)[:count].astype(np.int32) + (
                0 if is_get else len(rows) // 2
            )
            local = 2 * random.permutation(len(rows) // 2)[:count].astype(np.int32)
            began = time.perf_counter()
            move(is_get, remote, local, size)
            times.append(time.perf_counter() - began)
        assert not is_get or (rows[local, -1] == (remote + 1) * (size // 8) - 1).all(), "a block is wrong"
        pipe.send((statistics.median(times), peak_bytes()))


def open_socket(library: str, pipe: Connection, listens: bool) -> Any:
    """One end of a TCP connection, which has `send` and `recv`."""
    if library == "rucx":
        from rucx import blocking

        if not listens:
            return blocking.connect("127.0.0.1", pipe.recv())
        listener = blocking.listen()
        pipe.send(listener.port)
        return listener.accept()
    import zmq

    socket = zmq.Context.instance().socket(zmq.PULL if listens else zmq.PUSH)
    if listens:
        pipe.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    else:
        socket.connect(f"tcp://127.0.0.1:{pipe.recv()}")
    return socket


def send_messages(library: str, pipe: Connection) -> None:
    send = open_socket(library, pipe, listens=False).send
    while True:
        for _ in range(pipe.recv()):
            send(b"8 bytes.")


def receive_messages(library: str, pipe: Connection) -> None:
    recv = open_socket(library, pipe, listens=True).recv
    while True:
        count, _, began = pipe.recv(), recv(), time.perf_counter()
        for _ in range(count - 1):
            message = recv()
        assert message == b"8 bytes."
        pipe.send((count - 1) / (time.perf_counter() - began))


class Contender:
    """Two processes. The first makes an offer, which the second is given."""

    def __init__(self, roles: tuple[Any, Any], library: Any, environment: dict[str, str]) -> None:
        self.pipes: list[Connection] = []
        self.processes: list[Any] = []
        os.environ.update(environment)
        for role in roles:
            ours, theirs = multiprocessing.Pipe()
            self.pipes.append(ours)
            self.processes.append(
                multiprocessing.get_context("spawn").Process(target=role, args=[library, theirs])
            )
            self.processes[-1].start()
            theirs.close()
        for name in environment:
            del os.environ[name]

    def signal(self, number: int) -> None:
        for process in self.processes:
            os.kill(process.pid, number)

    def ask(self, question: Any, asked: tuple[int, ...]) -> Any:
        """Runs the processes until the first of those that are asked has answered."""
        self.signal(signal.SIGCONT)
        for index in asked:
            self.pipes[index].send(question)
        if not self.pipes[asked[0]].poll(60):
            raise TimeoutError("a contender has not answered")
        answer = self.pipes[asked[0]].recv()
        self.signal(signal.SIGSTOP)
        return answer


@contextlib.contextmanager
def started(
    roles: tuple[Any, Any], entries: dict[str, tuple[Any, dict[str, str]]]
) -> Iterator[dict[str, Contender]]:
    contenders: dict[str, Contender] = {}
    try:
        for name, entry in entries.items():
            contenders[name] = contender = Contender(roles, *entry)
            contender.pipes[1].send(contender.pipes[0].recv())
        yield contenders
    finally:
        for contender in contenders.values():
            contender.signal(signal.SIGKILL)


def race(contenders: dict[str, Contender], measure: Callable[[Contender], float]) -> dict[str, list[float]]:
    """Each one's results, after a slice to warm up."""
    rounds = [{name: measure(contender) for name, contender in contenders.items()} for _ in range(1 + SLICES)]
    return {name: [results[name] for results in rounds[1:]] for name in contenders}


def ratio(above: list[float], below: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(above, below, strict=True))


def report(row: str, is_met: bool | None, goal: str) -> bool:
    print(row if is_met is None else f"{row}  {'ok' if is_met else 'MISSED'} ({goal})", flush=True)
    return is_met is not False


def cache_rows(path: str, settings: dict[str, str], libucp: str | None) -> Iterator[bool]:
    settings = settings | {"NIXL_LOG_LEVEL": "ERROR"}
    entries: dict[str, tuple[Any, dict[str, str]]] = {"NIXL": (Nixl, settings), "rucx": (Rucx, settings)}
    if libucp:
        entries["NIXL on rucx"] = (Nixl, settings | {"LD_PRELOAD": os.path.realpath(libucp)})
    with started((own_cache, move_blocks), entries) as contenders:
        for case in [(is_get, BLOCKS, size) for is_get in (True, False) for size in GET_GOALS]:
            times = race(contenders, lambda contender: contender.ask(case, (1,))[0])  # noqa: B023
            (is_get, _, size), speed_up = case, ratio(times["NIXL"], times["rucx"])
            row = f"{path:8} {'get' if is_get else 'put'} {BLOCKS} x {size >> 10:2} KiB"
            for name, own in times.items():
                row += f"  {name} {statistics.median(own) * 1e3:6.2f} ms" + (
                    f" {ratio(times['NIXL'], own):5.2f}x" if name != "NIXL" else ""
                )
            yield report(row, speed_up >= GET_GOALS[size] if is_get else None, f"goal {GET_GOALS[size]}")
        (few, before), (many, after) = (
            contenders["rucx"].ask((True, count, LINEAR_BLOCK), (1,)) for count in (20_000, 200_000)
        )
        row = f"{path:8} get 20,000 and 200,000 x {LINEAR_BLOCK} B  rucx {few * 1e3:.1f} and {many * 1e3:.1f} ms, {(after - before) / 180_000:.0f} B of memory a block"
        yield report(row, many / few <= LINEAR_GOAL, f"at most {LINEAR_GOAL} times as long")


def message_row() -> bool:
    entries = {name: (name, {"UCX_TLS": "tcp"}) for name in ("pyzmq", "rucx")}
    with started((receive_messages, send_messages), entries) as contenders:
        rates = race(contenders, lambda contender: contender.ask(MESSAGES, (0, 1)))
    speed_up = ratio(rates["rucx"], rates["pyzmq"])
    row = "TCP      8-byte messages" + "".join(
        f"  {name} {statistics.median(own) / 1e6:.2f} M/s" for name, own in rates.items()
    )
    return report(f"{row} {speed_up:5.2f}x", speed_up >= MESSAGE_GOAL, f"goal {MESSAGE_GOAL}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["host", "tcp", "messages"], help="run one group of rows")
    parser.add_argument("--lib", metavar="LIBUCP", help="also time NIXL on this libucp.so")
    arguments, verdicts = parser.parse_args(), list[bool]()
    if arguments.only in (None, "host"):
        verdicts += cache_rows("one host", {}, arguments.lib)
    if arguments.only in (None, "tcp"):
        verdicts += cache_rows("TCP", {"UCX_TLS": "tcp"}, arguments.lib)
    if arguments.only in (None, "messages"):
        verdicts.append(message_row())
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
