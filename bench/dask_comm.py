#!/usr/bin/env python3
"""Round trips of Dask comms between two processes: `rucx://` against Dask's `tcp://`, in alternating slices.

`ucx://` joins in if distributed-ucxx is installed. The exit status is 1 if a goal is missed.
With --tls, `rucx://` over TCP with a secret runs against `tls://` instead.
usage: unshare -rn sh -c 'ip link set lo up && bench/dask_comm.py'
"""

import argparse
import asyncio
import contextlib
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

# Each case's array size in bytes, and how many times as fast as tcp:// it has to be.
CASES = {"small message": (0, 1.5), "1 MiB array": (1 << 20, None), "64 MiB array": (64 << 20, 2.0)}
# Each contender's scheme and environment.
CONTENDERS = {
    "tcp": ("tcp", {}),
    "rucx": ("rucx", {}),
    "rucx on TCP": ("rucx", {"RUCX_TLS": "tcp"}),
    "ucxx": ("ucx", {"UCX_LOG_FILE": "stderr", "UCX_WARN_UNUSED_ENV_VARS": "n"}),
}
ENCRYPTED_GOAL = 1.5


def encrypted_contenders(folder: str) -> dict[str, tuple[str, dict[str, str]]]:
    files = {"CA_FILE": "certificate.pem"}
    for side in ("WORKER", "CLIENT"):
        files |= {f"{side}__CERT": "certificate.pem", f"{side}__KEY": "key.pem"}
    certificates = {
        f"DASK_DISTRIBUTED__COMM__TLS__{name}": f"{folder}/{file}" for name, file in files.items()
    }
    return {
        "tls": ("tls", certificates),
        "rucx": ("rucx", {"RUCX_TLS": "tcp", "RUCX_SECRET": "for a benchmark"}),
    }


async def serve(scheme: str) -> None:
    from distributed import Security
    from distributed.comm import CommClosedError, listen
    from distributed.protocol import to_serialize

    done = asyncio.Event()

    async def echo(comm: Any) -> None:
        with contextlib.suppress(CommClosedError):
            while True:
                message = await comm.read()
                if "array" in message:
                    message["array"] = to_serialize(message["array"])
                await comm.write(message)
        done.set()

    async with listen(f"{scheme}://127.0.0.1", echo, **Security().get_listen_args("worker")) as listener:
        print(listener.contact_address, flush=True)
        await done.wait()


async def ask(address: str, seconds: float) -> None:
    """For each array size that it reads, runs one slice and prints the median round trip."""
    import numpy as np
    from distributed import Security
    from distributed.comm import connect
    from distributed.protocol import to_serialize

    comm = await connect(address, **Security().get_connection_args("client"))
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        array = np.arange(int(line) // 8)
        message: dict[str, Any] = {"op": "ping", "key": "inc-0123456789abcdef"}
        if array.size:
            message["array"] = to_serialize(array)
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < end:
            answer = None
            start = time.perf_counter()
            await comm.write(message)
            answer = await comm.read()
            times.append(time.perf_counter() - start)
        if not (np.array_equal(answer["array"], array) if array.size else answer == message):
            sys.exit(f"{address} changed the message")
        print(statistics.median(times), flush=True)
    await comm.close()


@contextlib.contextmanager
def role(settings: dict[str, str], *arguments: str) -> Iterator[Any]:
    command = [sys.executable, __file__, *arguments]
    environment = os.environ | {"UCX_NET_DEVICES": "lo"} | settings
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def answer_of(process: Any) -> str:
    return process.stdout.readline().strip() or sys.exit("a process of the benchmark has failed")


def compare(rounds: int, seconds: float, tls: str | None) -> bool:
    contenders = encrypted_contenders(tls) if tls else CONTENDERS
    names = [name for name in contenders if name != "ucxx" or importlib.util.find_spec("distributed_ucxx")]
    met = True
    with contextlib.ExitStack() as stack:
        clients = {}
        for name in names:
            scheme, settings = contenders[name]
            address = answer_of(stack.enter_context(role(settings, "--serve", scheme)))
            clients[name] = stack.enter_context(role(settings, "--ask", address, "--seconds", str(seconds)))
        for client in clients.values():
            answer_of(client)
        print(f"{'round trip':14}" + "".join(f"{name:>22}" for name in names))
        for case, (size, clear_goal) in CASES.items():
            goal = ENCRYPTED_GOAL if tls else clear_goal
            times: dict[str, list[float]] = {name: [] for name in names}
            for turn in range(rounds):
                for name in names[:: -1 if turn % 2 else 1]:
                    print(size, file=clients[name].stdin, flush=True)
                    times[name].append(float(answer_of(clients[name])))
            ratios = {
                name: statistics.median(
                    dask / own for dask, own in zip(times[names[0]], times[name], strict=True)
                )
                for name in names
            }
            cells = (f"{statistics.median(times[name]) * 1e6:,.0f} us {ratios[name]:5.2f}x" for name in names)
            missed = goal is not None and ratios["rucx"] < goal
            verdict = f"   goal {goal}x {'MISSED' if missed else 'met'}" if goal else ""
            print(f"{case:14}" + "".join(f"{cell:>22}" for cell in cells) + verdict, flush=True)
            met &= not missed
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="slices for each contender and case")
    parser.add_argument("--seconds", type=float, default=0.1, help="the least length of a slice")
    parser.add_argument("--tls", metavar="FOLDER", help="where a certificate.pem and its key.pem are")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--ask", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        asyncio.run(serve(options.serve))
    elif options.ask:
        asyncio.run(ask(options.ask, options.seconds))
    else:
        sys.exit(0 if compare(options.rounds, options.seconds, options.tls) else 1)


if __name__ == "__main__":
    main()
