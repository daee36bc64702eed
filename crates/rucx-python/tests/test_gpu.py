"""Arrays with `__cuda_array_interface__`, on the strict double of the driver in `tests/gpu`."""

import asyncio
import ctypes
import itertools
import subprocess
import sys
import types
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import pytest
from distributed.comm import CommClosedError
from distributed.protocol import (
    cuda_deserialize,
    cuda_serialize,
    dask_deserialize,
    dask_serialize,
    to_serialize,
)
from kit import HERE, SIZES, Tensor, cancel, child, pattern, turns
from test_dask_comm import comms

import rucx
from rucx import _dask_gpu


class Cuda:
    """The driver, as an application has it."""

    def __init__(self, path):
        self.path, self.library, context = path, ctypes.CDLL(path), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0

    def create_stream(self) -> int:
        stream = c_void_p()
        self.call("cuStreamCreate", byref(stream), 1)
        return stream.value or 0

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

    def __len__(self) -> int:
        return self.size.value

    def start_kernel(self, byte: bytes, stream: int | None = None) -> "Array":
        self.cuda.call("cuMemsetD8Async", self.address, byte[0], self.size, c_void_p(stream))
        return self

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


@pytest.fixture(params=["shm,cuda", "tcp,cuda", "tcp,cuda_copy"])
def transport(request, settings):
    settings(TLS=request.param)


def tensor_of(array):
    """The array's memory, as bfloat16 on a GPU."""
    return Tensor(array.address.value, device=2, kind=4, bits=16, shape=[array.size.value // 2])


async def test_a_gpu_tensor_is_sent_once_its_stream_is_done(pair, cuda):
    source, room = Array(cuda, pattern(100_000)), Array(cuda, bytes(100_000))
    tensors = tensor_of(source), tensor_of(room)
    async with pair() as (a, b):
        await asyncio.gather(a.send(tensors[0]), b.recv_into(tensors[1]))
    assert room.tobytes() == pattern(100_000) and [tensor.streams for tensor in tensors] == [[1], [1]]


@pytest.mark.parametrize(("near_gpu", "far_gpu"), [(True, True), (True, False), (False, True)])
async def test_batches_take_gpu_memory_at_either_end(pair, cuda, near_gpu, far_gpu):
    def memory(on_gpu, data):
        return Array(cuda, data) if on_gpu else memoryview(bytearray(data))

    data, length = pattern(100 * 9000), 9000
    forwards, backwards = range(0, len(data), length), range(len(data) - length, -1, -length)
    near, far = memory(near_gpu, bytes(len(data))), memory(far_gpu, data)
    reverse = b"".join(data[start : start + length] for start in backwards)
    async with pair() as (a, b):
        with rucx.Region(far, writable=True) as region:
            await a.get_many(region.key, near, backwards, forwards, length, notify=1)
            assert near.tobytes() == reverse
            await a.put_many(region.key, near, forwards, forwards, length, notify=1)
            assert [await b.recv(1), await b.recv(1)] == [b"", b""]
            assert far.tobytes() == reverse


async def test_a_message_is_scattered_over_gpu_arrays(pair, cuda):
    rooms = [Array(cuda, bytes(size)) for size in (10, 0, 70_000)]
    async with pair() as (a, b):
        await asyncio.gather(a.send(pattern(70_010)), b.recv_into(rooms))
        with pytest.raises(ValueError, match="mix"):
            await b.recv_into([rooms[0], bytearray(1)])
    assert rooms[0].tobytes() + rooms[2].tobytes() == pattern(70_010)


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
        own = cuda.create_stream()
        for changes, stream in [({"stream": 1}, None), ({"stream": 2}, 2), ({"stream": own}, own)]:
            await a.send(Array(cuda, b"old", **changes).start_kernel(b"n", stream))
            assert await b.recv() == b"nnn"
        await a.send(Array(cuda, b"old", version=2, stream=None).start_kernel(b"n"))
        assert await b.recv() == b"nnn"
        # The array says that it has no work pending, so nothing waits for that.
        array = Array(cuda, b"old", stream=None).start_kernel(b"n", own)
        await a.send(array)
        cuda.call("cuStreamSynchronize", c_void_p(own))
        assert await b.recv() == b"old"


async def test_a_default_stream_is_waited_for_in_the_threads_context_too(pair, cuda):
    async with pair() as (a, b):
        array, context = Array(cuda, b"old"), c_void_p()
        await a.send(array)
        cuda.call("cuCtxCreate_v2", byref(context), 0, 1)
        try:
            await a.send(array.start_kernel(b"n"))
            assert [await b.recv(), await b.recv()] == [b"old", b"nnn"]
        finally:
            cuda.call("cuCtxDestroy_v2", context)


@pytest.mark.parametrize("has_buffer_protocol", [False, True])
async def test_pinned_memory_waits_for_its_stream_too(pair, cuda, has_buffer_protocol):
    class Bytes(ctypes.c_char * 3):
        pass

    address, stream = c_uint64(), cuda.create_stream()
    cuda.call("cuMemHostAlloc", byref(address), c_size_t(3), 0)
    array = Bytes.from_address(address.value) if has_buffer_protocol else types.SimpleNamespace()
    interface = {"shape": (3,), "typestr": "|u1", "data": (address.value, False), "version": 3}
    array.__cuda_array_interface__ = interface | {"stream": stream}
    async with pair() as (a, b):
        cuda.call("cuMemsetD8Async", address, ord("n"), c_size_t(3), c_void_p(stream))
        await a.send(array)
        assert await b.recv() == b"nnn"


async def test_a_pytorch_tensor_waits_for_the_current_stream(pair, cuda, monkeypatch):
    class Tensor(Array):
        device = "cuda:0"

    streams = {"cuda:0": types.SimpleNamespace(cuda_stream=cuda.create_stream())}
    torch = types.SimpleNamespace(Tensor=Tensor, cuda=types.SimpleNamespace(current_stream=streams.get))
    monkeypatch.setitem(sys.modules, "torch", torch)
    async with pair() as (a, b):
        tensor = Tensor(cuda, b"old", version=2, stream=None)
        cuda.call("cuStreamSynchronize", None)
        await a.send(tensor.start_kernel(b"n", streams["cuda:0"].cuda_stream))
        assert await b.recv() == b"nnn"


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
        ({"stream": 0}, ValueError, "stream 0"),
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


class Columns:
    """Buffers on a GPU that Dask serializes as it does cuDF's tables. They come through the host as bytes."""

    def __init__(self, buffers: list) -> None:
        self.buffers = buffers


cuda_serialize.register(Columns)(lambda columns: ({}, columns.buffers))
cuda_deserialize.register(Columns)(lambda _, frames: Columns(frames))
dask_serialize.register(Columns)(lambda columns: ({}, [array.tobytes() for array in columns.buffers]))
dask_deserialize.register(Columns)(lambda _, frames: Columns([bytes(frame) for frame in frames]))


def contents(cuda: Cuda, array) -> bytes:
    interface = array.__cuda_array_interface__
    room = ctypes.create_string_buffer(*interface["shape"])
    cuda.call("cuMemcpy", room, c_uint64(interface["data"][0]), c_size_t(len(room)))
    return room.raw


@pytest.fixture
def allocators(monkeypatch):
    """Sets the array libraries that Dask's comms find."""
    _dask_gpu._allocator.cache_clear()
    for name in ("rmm", "cupy"):
        monkeypatch.setitem(sys.modules, name, None)
    yield lambda name, **members: monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    _dask_gpu._allocator.cache_clear()


@pytest.mark.parametrize("tls", ["shm,cuda", "cuda_ipc,cuda_copy,tcp"])
async def test_dask_moves_gpu_frames_from_gpu_to_gpu(cuda, settings, allocators, tls):
    settings(TLS=tls)
    data = [pattern(3_000_000), b"", b"short", pattern(1_000_000, 1)]
    async with comms("rucx") as (a, b):
        before = cuda.copied_on_gpu()
        for _ in range(2):
            columns = to_serialize(Columns([Array(cuda, part) for part in data]))
            assert await a.write({"columns": columns, "host": to_serialize(pattern(50_000))}) > 4_050_000
            await a.write("between")
        for _ in range(2):
            message = await b.read()
            assert [contents(cuda, array) for array in message["columns"].buffers] == data
            assert message["host"] == pattern(50_000) and await b.read() == "between"
        assert cuda.copied_on_gpu() == before + 2 * 4_000_000


async def test_dask_receives_into_rmm_before_cupy(cuda, allocators):
    class DeviceBuffer(Array):
        def __init__(self, size: int) -> None:
            super().__init__(cuda, bytes(size))

    allocators("cupy", empty=lambda length, _: Array(cuda, bytes(length)))
    for kind in (Array, DeviceBuffer):
        async with comms("rucx") as (a, b):
            await a.write(to_serialize(Columns([Array(cuda, b"data")])))
            (array,) = (await b.read()).buffers
            assert type(array) is kind and array.tobytes() == b"data"
        allocators("rmm", DeviceBuffer=DeviceBuffer)
        _dask_gpu._allocator.cache_clear()


@pytest.mark.parametrize(("tls", "deserialize"), [("all", False), ("tcp", True)])
async def test_dask_goes_through_the_host_to_a_scheduler_or_without_cuda(cuda, settings, tls, deserialize):
    settings(TLS=tls)
    async with comms("rucx", deserialize=deserialize) as (a, b):
        await a.write({"x": to_serialize(Columns([Array(cuda, b"data")]))})
        message = await b.read()
        if not deserialize:
            await b.write(message)
            message = await a.read()
        assert message["x"].buffers == [b"data"]


async def test_a_gpu_frame_that_cannot_be_sent_closes_the_comm(cuda, allocators):
    async with comms("rucx") as (a, b):
        array = Array(cuda, b"data")
        cuda.library.double_fail(b"cuMemcpyAsync", ctypes.c_long(0), 700)
        try:
            await a.write(to_serialize(Columns([array])))
            with pytest.raises(CommClosedError):
                await b.read()
        finally:
            cuda.library.double_fail(b"cuMemcpyAsync", ctypes.c_long(0), 0)
