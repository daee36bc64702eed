"""Arrays that export themselves by DLPack."""

import asyncio
import ctypes
import gc
import weakref
from typing import Any

import numpy as np
import pytest
from kit import DLPackOnly, Tensor

import rucx

BFLOAT, FLOAT4, POINTER = 4, 17, 3


async def test_every_call_takes_a_tensor(pair: Any) -> None:
    data = np.arange(300_000.0).reshape(3, -1)
    rooms = [np.zeros_like(data) for _ in range(5)]
    async with pair() as (a, b):
        await asyncio.gather(a.send(DLPackOnly(data)), b.recv_into(DLPackOnly(rooms[0])))
        await asyncio.gather(a.write(DLPackOnly(data)), b.read_into(DLPackOnly(rooms[1])))
        with rucx.Region(DLPackOnly(rooms[2]), writable=True) as region:
            await a.put(region.key, DLPackOnly(data))
            await a.get(region.key, DLPackOnly(rooms[3]))
            await a.get_many(region.key, DLPackOnly(rooms[4]), [0], [0], data.nbytes)
        _, frames = await asyncio.gather(a.send_frames([DLPackOnly(data[1])]), b.recv_frames())
    assert all(np.array_equal(room, data) for room in rooms) and frames == [data[1].tobytes()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": BFLOAT, "bits": 16, "shape": [2, 2]}, b"01234567"),
        ({"kind": BFLOAT, "bits": 16, "shape": [], "byte_offset": 3}, b"34"),
        ({"kind": FLOAT4, "bits": 4, "shape": [5]}, b"012"),
        ({"bits": 8, "shape": [1, 3], "strides": [99, 1]}, b"012"),
        ({"bits": 8, "shape": [0, 3], "strides": [1, 7]}, b""),
    ],
)
async def test_types_that_numpy_lacks_work_from_an_old_producer(
    pair: Any, options: Any, expected: bytes
) -> None:
    memory = ctypes.create_string_buffer(b"0123456789")
    async with pair() as (a, b):
        await a.send(Tensor(ctypes.addressof(memory), **options))
        assert await b.recv() == expected


async def test_a_tensor_that_does_not_suit_is_refused(pair: Any) -> None:
    read_only = np.zeros(4)
    read_only.flags.writeable = False
    async with pair() as (a, _):
        with pytest.raises(TypeError, match="read-only"):
            await a.recv_into(DLPackOnly(read_only))
        with pytest.raises(ValueError, match="contiguous"):
            await a.send(DLPackOnly(np.zeros((3, 3)).T))
        with pytest.raises(TypeError, match="pointers"):
            await a.send(Tensor(8, kind=POINTER, bits=64, shape=[1]))
        with pytest.raises(TypeError, match="only host and CUDA"):
            await a.send(Tensor(8, device=10, bits=8, shape=[1]))


def test_a_region_keeps_its_tensor_until_it_is_closed() -> None:
    array = np.zeros(10)
    region, alive = rucx.Region(DLPackOnly(array)), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None
    region.close()
    assert alive() is None
