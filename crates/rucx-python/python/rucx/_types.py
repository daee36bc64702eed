"""The types of arguments and results."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, SupportsIndex, TypeAlias


class _Exporter(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _HostArray(Protocol):
    """NumPy declares the buffer protocol to type checkers only from Python 3.12 on."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


class _GpuArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...


Buffer: TypeAlias = _Exporter | _HostArray | _GpuArray | _Tensor
"""Contiguous plain data: an object with the buffer protocol, DLPack or `__cuda_array_interface__`."""

# A `list` would not take a list of one kind of buffer, though only it and a `tuple` work.
Buffers: TypeAlias = Buffer | Sequence[Buffer]
Integers: TypeAlias = Buffer | Sequence[SupportsIndex]

ALL_BITS = (1 << 64) - 1


class Message(NamedTuple):
    """A message, with the tag that its sender gave it."""

    tag: int
    data: bytes


class Probed(NamedTuple):
    """The tag and the length in bytes of a message that waits."""

    tag: int
    length: int
