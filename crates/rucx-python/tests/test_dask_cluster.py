"""A Dask cluster from the command line, with each process in a network namespace of its own."""

import contextlib
import pathlib
import subprocess
import sys
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from kit import run

DASK = pathlib.Path(sys.executable).with_name("dask")
SCHEDULER = "rucx://10.98.0.2:8786"


@contextlib.contextmanager
def host(number, arguments):
    """Runs `dask` at 10.98.0.NUMBER, on the switch. Its default route leads elsewhere."""
    script = f"""echo; read
        ip link set lo up; ip address add 10.98.0.{number}/24 dev eth0; ip link set eth0 up
        ip link add office up type veth peer name unplugged; ip link set unplugged up
        ip address add 192.168.7.{number}/24 dev office; ip route add default via 192.168.7.1
        exec {DASK} {arguments} --no-dashboard"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", "unshare", "-n", "bash", "-c", script], **pipes
    ) as process:
        try:
            process.stdout.readline()
            run(
                f"ip link add port{process.pid} master switch up type veth peer name eth0 netns {process.pid}"
            )
            process.stdin.close()
            yield process
        finally:
            process.kill()


@pytest.fixture(params=["all", "tcp"])
def cluster(request, settings):
    settings(TLS=request.param)
    with contextlib.ExitStack() as stack:
        run("ip link add switch up type bridge")
        stack.callback(run, "ip link delete switch")
        run("ip address add 10.98.0.1/24 dev switch")
        stack.enter_context(host(2, "scheduler --protocol rucx"))
        worker = f"worker {SCHEDULER} --nthreads 1 --no-nanny --name"
        workers = {
            f"w{number}": stack.enter_context(host(number, f"{worker} w{number}")) for number in (3, 4, 5)
        }
        client = stack.enter_context(Client(SCHEDULER, timeout=90))
        while len(client.nthreads()) < 3:
            assert all(process.poll() is None for process in workers.values())
            time.sleep(0.1)
        yield client, workers


@pytest.mark.timeout(300)
def test_a_job_finishes_although_a_worker_is_killed(cluster):
    client, workers = cluster
    addresses = {info["name"]: address for address, info in client.scheduler_info()["workers"].items()}
    assert [addresses[name].rsplit(":", 1)[0] for name in workers] == [
        f"rucx://10.98.0.{n}" for n in (3, 4, 5)
    ]

    table = pd.DataFrame({"key": np.random.default_rng(1).integers(0, 1000, 200_000), "row": range(200_000)})
    matrix = np.arange(1500.0 * 1500).reshape(1500, 1500)

    def start(delay):
        def slowly(block):
            time.sleep(delay)
            return block

        array = da.arange(1500.0 * 1500, chunks=1500 * 250).reshape(1500, 1500).rechunk(250)
        array = array.map_blocks(slowly, meta=matrix[:0, :0])
        frame = dd.from_pandas(table, npartitions=12).map_partitions(slowly, meta=table[:0])
        frame = frame.shuffle("key").map_partitions(
            lambda part, partition_info=None: part.assign(
                part=partition_info["number"] if partition_info else 0
            )
        )
        return client.compute(array + 2 * array.T), client.compute(frame)

    def check(futures):
        transposed, shuffled = client.gather(futures)
        assert np.array_equal(transposed, matrix + 2 * matrix.T)
        assert (shuffled.groupby("key")["part"].nunique() == 1).all() and shuffled["part"].nunique() > 1
        assert shuffled.sort_values("row")[["key", "row"]].equals(table)

    check(start(0))

    def bytes_sent():
        import rucx

        return rucx.counters()["bytes_sent"]

    assert all(count > 1_000_000 for count in client.run(bytes_sent).values())

    futures = start(0.15)
    while not any(key[0].startswith("slowly") for key in client.has_what()[addresses["w3"]]):
        time.sleep(0.01)
    assert not all(future.done() for future in futures)
    workers["w3"].kill()
    check(futures)
    assert len(client.nthreads()) == 2
