"""What can be a buffer, and how long it is held."""

import array
import asyncio
import ctypes
import gc
import mmap
import pickle
import tracemalloc
import weakref

import numpy as np
import pyarrow as pa
import pytest
from kit import LARGE, cancel, pattern, turns, until

import rucx


def record(base, field, **attributes):
    return type("Record", (base,), {"_fields_": [("field", field)], **attributes})


class OnGpu:
    def __init__(self, typestr, **more):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (1,),
            "typestr": typestr,
            "data": (4096, False),
            **more,
        }


DATA = pattern(48)
KINDS = {
    "bytearray": lambda data: bytearray(data),
    "memoryview": lambda data: memoryview(bytearray(b"ab" + data))[2:],
    "array": lambda data: array.array("d", data),
    "matrix": lambda data: np.frombuffer(data, "f4").reshape(3, 4).copy(),
    "dates": lambda data: np.frombuffer(data, "M8[s]").copy(),
    "records": lambda data: np.frombuffer(data, [("Open", "i4"), ("Close", "f8")]).copy(),
    "complex": lambda data: np.frombuffer(data, "c16").copy(),
    "dated records": lambda data: np.frombuffer(data, [("Open", "M8[s]"), ("zXP&", "c8")]).copy(),
    "cast": lambda data: memoryview(np.frombuffer(data, "f8").copy()).cast("B"),
    "ctypes": lambda data: (record(ctypes.Union, ctypes.c_double) * 6).from_buffer_copy(data),
    "arrow": lambda data: pa.py_buffer(bytearray(data)),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_any_contiguous_buffer_sends_and_receives(pair, kind):
    async with pair() as (a, b):
        room = KINDS[kind](bytes(48))
        await a.send(KINDS[kind](DATA))
        assert await b.recv_into(room) == 48
        assert (room.tobytes() if isinstance(room, np.ndarray) else bytes(room)) == DATA


@pytest.mark.parametrize(
    ("room", "error", "text"),
    [
        (b"abcd", TypeError, "'bytes' is read-only"),
        (np.frombuffer(b"abcd", "u1"), TypeError, "read-only"),
        (mmap.mmap(-1, 8, prot=mmap.PROT_READ), TypeError, "read-only"),
        (np.zeros(8)[::2], ValueError, "not C-contiguous"),
        (np.zeros((2, 3)).T, ValueError, "not C-contiguous"),
        (np.zeros(8, object), TypeError, "Python objects"),
        ([0, 0, 0, 0], TypeError, "not '(int|list)'"),
    ],
    ids=["bytes", "frozen", "mapped", "strided", "transposed", "objects", "list"],
)
async def test_a_bad_buffer_is_refused_and_nothing_is_lost(pair, room, error, text):
    async with pair() as (a, b):
        await a.send(b"data")
        with rucx.Region(b"data") as region:
            for call in (b.recv_into(room), b.read_into(room), b.get(region.key, room)):
                with pytest.raises(error, match=text):
                    await call
        with pytest.raises(error, match=text):
            rucx.Region(room, writable=True)
        if "read-only" not in text:
            with pytest.raises(error, match=text):
                await a.send(room)
        assert await b.recv() == b"data"


REFERENCES = {
    "strings": lambda: np.array(["long enough to lie elsewhere"] * 4, np.dtypes.StringDType()),
    "objects": lambda: np.zeros(4, object),
    "object field": lambda: np.zeros(4, [("a", "i8"), ("b", "O")]),
    "object subarray": lambda: np.zeros(4, [("a", [("b", "O", (2,))])]),
    "objects beside dates": lambda: np.zeros(4, [("a", "M8[s]"), ("b", "O")]),
    "object field with a colon": lambda: np.zeros(4, [("a:b", "O")]),
    "unselected object field": lambda: np.zeros(4, [("a", "i8"), ("b", "O")])[["a"]],
    "record with an object": lambda: np.zeros(4, [("a", "i8"), ("b", "O")])[0],
    "view of objects": lambda: memoryview(np.zeros(4, object)),
    "objects cast to bytes": lambda: memoryview(np.zeros(4, object)).cast("B")[8:],
    "objects for pickle": lambda: pickle.PickleBuffer(np.zeros(4, object)).raw(),
    "py_object": lambda: (ctypes.py_object * 4)(1, 2, 3, 4),
    "void pointers": lambda: (ctypes.c_void_p * 4)(),
    "C strings": lambda: (ctypes.c_char_p * 4)(),
    "wide C strings": lambda: (ctypes.c_wchar_p * 4)(),
    "typed pointers": lambda: (ctypes.POINTER(ctypes.c_int) * 4)(),
    "one pointer": lambda: ctypes.pointer(ctypes.c_int()),
    "functions": lambda: (ctypes.CFUNCTYPE(None) * 4)(),
    "structure": lambda: record(ctypes.Structure, ctypes.c_wchar_p)(),
    "packed structure": lambda: record(ctypes.Structure, ctypes.py_object, _pack_=1, _layout_="ms")(),
    "derived structure": lambda: record(record(ctypes.Structure, ctypes.py_object), ctypes.c_int)(),
    "unions": lambda: (record(ctypes.Union, ctypes.c_char_p * 2) * 2)(),
    "view of a union": lambda: memoryview(record(ctypes.Union, ctypes.CFUNCTYPE(None))()),
    "pointers cast to bytes": lambda: memoryview((ctypes.c_char_p * 4)()).cast("B"),
    "GPU objects": lambda: OnGpu("|O8"),
    "GPU strings": lambda: OnGpu("|T16"),
    "GPU records": lambda: OnGpu("|V16", descr=[("a", [("b", "|O", (2,))])]),
}


@pytest.mark.parametrize("kind", REFERENCES)
async def test_a_buffer_that_holds_references_is_refused_by_every_call(kind):
    buffer, refused = REFERENCES[kind](), pytest.raises(TypeError, match="Python objects or pointers")
    async with rucx.listen() as listener, rucx.connect("127.0.0.1", listener.port) as a:
        with rucx.Region(bytearray(64), writable=True) as region:
            sends = (a.send(buffer), a.send_frames([b"", buffer]), a.write(buffer), a.put(region.key, buffer))
            receives = (a.recv_into(buffer), a.read_into(buffer), a.get(region.key, buffer))
            for call in (*sends, *receives, a.put(buffer, b"")):
                with refused:
                    await call
        assert a.counters()["messages_sent"] == 0
    for writable in (False, True):
        with refused:
            rucx.Region(buffer, writable=writable)


async def test_a_large_message_is_not_copied(pair):
    async with pair() as (a, b):
        data, room = np.zeros(LARGE, "u1"), np.zeros(LARGE, "u1")
        tracemalloc.start()
        send = asyncio.create_task(a.send(data))
        await until(lambda: b.counters()["unread_messages"])
        # Only a message that is read where it lies can show a change after its send has begun.
        data[:] = 7
        await b.recv_into(room)
        await send
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < LARGE // 8 and (room == 7).all()


async def test_a_buffer_lives_and_keeps_its_size_for_as_long_as_it_is_in_use(pair):
    async with pair() as (a, b):
        data = array.array("B", pattern(3_000_000))
        alive, send = weakref.ref(data), asyncio.create_task(a.send(data))
        await turns(1)
        await cancel(send)
        with pytest.raises(BufferError):
            data.append(0)
        del data, send
        gc.collect()
        assert alive() is not None
        assert await b.recv() == pattern(3_000_000)
        await until(lambda: alive() is None)


async def test_a_buffer_whose_destructor_uses_the_connection_does_not_deadlock(pair):
    async with pair() as (a, b):

        class Closing(bytearray):
            def __del__(self):
                a.abort()

        send = asyncio.create_task(a.send(Closing(3_000_000)))
        await turns(1)
        await cancel(send)
        del send
        gc.collect()
        assert len(await b.recv()) == 3_000_000
        await until(lambda: a.closed)


def test_a_region_holds_its_buffer_until_it_is_closed():
    memory = bytearray(8)
    with rucx.Region(memory), pytest.raises(BufferError):
        memory.append(0)
    memory.append(0)
