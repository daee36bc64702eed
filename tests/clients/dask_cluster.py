"""Dask on distributed-ucxx: a scheduler and two worker processes. usage: dask_cluster.py CASE..."""

import operator
import sys

import dask
import numpy as np
from distributed import Client, LocalCluster
from distributed.comm import connect


def closed_port(client: Client) -> None:
    async def attempt() -> None:
        try:
            await connect("ucx://127.0.0.1:9", timeout=1)
        except OSError:
            return
        raise AssertionError("connecting to a closed port raised no OSError")

    client.sync(attempt)
    assert client.submit(operator.neg, 1).result() == -1


def bulk(client: Client) -> None:
    first, second = client.nthreads()
    length = 4 << 20
    array = client.submit(np.arange, length, workers=[first])
    doubled = client.submit(operator.mul, array, 2, workers=[second])
    assert np.array_equal(doubled.result(), np.arange(length) * 2)
    assert set(client.who_has([array])[array.key]) == {first, second}


def many_tasks(client: Client) -> None:
    first, second = client.nthreads()
    arrays = client.map(np.ones, range(50), workers=[first])
    assert client.gather(client.map(np.sum, arrays, workers=[second])) == list(range(50))


def main() -> None:
    cases = {case.__name__: case for case in (closed_port, bulk, many_tasks)}
    # This would drop the second copy of an array at any time, and `bulk` looks for that copy.
    dask.config.set({"distributed.scheduler.active-memory-manager.start": False})
    cluster = LocalCluster(
        protocol="ucx", host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        assert all(address.startswith("ucx://") for address in client.nthreads())
        for name in sys.argv[1:]:
            cases[name](client)
            print("ok", name, flush=True)


if __name__ == "__main__":
    main()
