"""Arrays with `__cuda_array_interface__`, on the strict double of the driver in `tests/gpu`."""

import asyncio
import ctypes
import itertools
import subprocess
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import pytest
from kit import HERE, SIZES, cancel, child, pattern, turns

import rucx


class Cuda:
    """The driver, as an application has it."""

    def __init__(self, path):
        self.path, self.library, context = path, ctypes.CDLL(path), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0

    def copied_on_gpu(self):
        return self.library.double_count(b"bytes copied on GPU")


class Array:
    """Its contents are still on their way, in the default stream, when it has been made."""

    def __init__(self, cuda, data, /, **changes):
        self.cuda, self.address, self.size = cuda, c_uint64(), c_size_t(len(data))
        if data:
            cuda.call("cuMemAlloc_v2", byref(self.address), self.size)
            cuda.call("cuMemcpy", self.address, c_char_p(data), self.size)
        interface = {"shape": (len(data),), "typestr": "|u1", "data": (self.address.value, False)}
        self.__cuda_array_interface__ = interface | {"version": 3, "stream": 1} | changes

    def tobytes(self):
        room = ctypes.create_string_buffer(self.size.value)
        self.cuda.call("cuMemcpy", room, self.address, self.size)
        return room.raw

    def __del__(self):
        # The double aborts if memory is freed under a copy.
        if self.address:
            self.cuda.call("cuStreamSynchronize", None)
            self.cuda.call("cuMemFree_v2", self.address)


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    directory = tmp_path_factory.mktemp("double")
    subprocess.run([HERE / "../../../tests/gpu/double/build", directory], check=True)
    return Cuda(str(directory / "libcuda.so.1"))


@pytest.fixture(params=["shm", "tcp"])
def transport(request, settings):
    settings(TLS=f"{request.param},cuda")


@pytest.mark.parametrize("size", SIZES)
async def test_every_call_takes_gpu_arrays(pair, cuda, size):
    data = pattern(size)
    async with pair() as (a, b):
        rooms = [Array(cuda, bytes(size)) for _ in range(5)]
        await asyncio.gather(a.send(Array(cuda, data)), b.recv_into(rooms[0]))
        await asyncio.gather(a.send(data), b.recv_into(rooms[1]))
        await asyncio.gather(a.write(Array(cuda, data)), b.read_into(rooms[2]))
        with rucx.Region(rooms[3], writable=True) as region:
            await a.put(region.key, Array(cuda, data))
            await a.get(region.key, rooms[4])
        assert [room.tobytes() for room in rooms] == [data] * 5
        assert (await asyncio.gather(a.send(rooms[0]), b.recv()))[1] == data
        assert (await asyncio.gather(a.send_frames([b"x", rooms[0]]), b.recv_frames()))[1] == [b"x", data]


async def test_a_send_waits_for_the_stream_that_the_array_names(pair, cuda):
    async with pair() as (a, b):
        await a.send(Array(cuda, b"named", stream=1))
        await a.send(Array(cuda, b"older", version=2, stream=None))
        await a.send(Array(cuda, b"ready", stream=None))
        assert [await b.recv(), await b.recv()] == [b"named", b"older"]
        # The array said that it had no work pending, so nothing waited for that.
        assert await b.recv() != b"ready"


async def test_the_shape_and_the_type_give_the_length(pair, cuda):
    async with pair() as (a, b):
        await a.send(Array(cuda, pattern(99), shape=(3, 1, 2), typestr="<f8", strides=(16, 999, 8)))
        await a.send(Array(cuda, pattern(99), shape=(), typestr="<M8[s]"))
        assert [await b.recv(), await b.recv()] == [pattern(99)[:48], pattern(99)[:8]]


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"shape": (4,), "strides": (2,)}, ValueError, "not C-contiguous"),
        ({"shape": (2, 4), "strides": (1, 2)}, ValueError, "not C-contiguous"),
        ({"data": (4096, True)}, TypeError, "read-only"),
        ({"mask": object()}, TypeError, "mask"),
        ({"typestr": "|O8"}, TypeError, "not plain data"),
        ({"data": (4096, False)}, ValueError, "0x1000"),
        ({"shape": (1 << 30,)}, ValueError, str(1 << 30)),
    ],
)
async def test_a_bad_array_is_refused_and_nothing_is_lost(pair, cuda, changes, error, text):
    async with pair() as (a, b):
        await a.send(b"data")
        with pytest.raises(error, match=text):
            await b.recv_into(Array(cuda, bytes(8), **changes))
        assert await b.recv() == b"data"


@pytest.mark.parametrize("size", [100, 3_000_000])
@pytest.mark.parametrize(("send", "receive"), [("send", "recv_into"), ("write", "read_into")])
async def test_a_cancelled_receive_into_a_gpu_loses_nothing(pair, cuda, send, receive, size):
    async with pair() as (a, b):
        for delay in itertools.count():
            data, room = pattern(size, delay), Array(cuda, bytes(size))
            receiving = asyncio.create_task(getattr(b, receive)(room))
            sending = asyncio.create_task(getattr(a, send)(Array(cuda, data)))
            await turns(delay)
            if finished := receiving.done():
                receiving.result()
            else:
                await cancel(receiving)
                room = Array(cuda, bytes(size))
                await getattr(b, receive)(room)
            await sending
            assert room.tobytes() == data
            if finished:
                break


async def test_neighbours_copy_from_gpu_to_gpu(cuda):
    code = """
        from test_gpu import Array, Cuda, pattern
        array = Array(Cuda(sys.argv[1]), pattern(3_000_000))
        with rucx.blocking.connect("127.0.0.1", int(sys.argv[2])) as end:
            end.send(array)
    """
    async with rucx.listen(host="127.0.0.1") as listener:
        with child(code, cuda.path, listener.port):
            end, room, before = await listener.accept(), Array(cuda, bytes(3_000_000)), cuda.copied_on_gpu()
            await end.recv_into(room)
            assert room.tobytes() == pattern(3_000_000) and cuda.copied_on_gpu() == before + 3_000_000
