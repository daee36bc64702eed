"""Reads `__cuda_array_interface__`, for the native module."""

import math
import re
import sys
from typing import Any

from rucx import _references

_LEGACY_STREAM = 1


def describe(array: Any) -> tuple[int, int, bool, bool, int | None]:
    """An array's address and bytes, whether it is read-only and C-contiguous, and the stream to wait for."""
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(f"a bytes-like object or an array is required, not {type(array).__name__!r}")
    if interface.get("mask") is not None:
        raise TypeError("a masked GPU array has two buffers; pass its data and its mask separately")
    if any(map(_has_references, (interface["typestr"], interface.get("descr")))) or _references.hidden_in(
        array
    ):
        raise TypeError(
            "the GPU array holds Python objects or pointers, not plain data; serialize them first"
        )
    kind = re.match(r"[<>|=]([A-Za-z])(\d+)", interface["typestr"])
    if kind is None:
        raise TypeError(f"the GPU array's type {interface['typestr']!r} is not plain data")
    step = int(kind[2]) * (4 if kind[1] == "U" else 1)
    shape, strides = interface["shape"], interface.get("strides")
    length = math.prod(shape) * step
    contiguous = True
    if strides is not None and length > 0:
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            contiguous &= size == 1 or stride == step
            step *= size
    address, read_only = interface["data"]
    return address or 0, length, bool(read_only), contiguous, _stream(array, interface)


def _stream(array: Any, interface: dict[str, Any]) -> int | None:
    """The stream in which work on the array may be pending."""
    stream: int | None = interface.get("stream")
    if stream == 0:
        raise ValueError("the GPU array names stream 0, which the interface forbids as ambiguous")
    if stream is not None:
        return stream
    # PyTorch names no stream, and works in the one that `torch.cuda.stream` has selected.
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "Tensor") and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(array.device).cuda_stream) or _LEGACY_STREAM
    # Before version 3 an array could not name its stream. Most such producers use the default one.
    return _LEGACY_STREAM if interface["version"] < 3 else None


def _has_references(kind: Any) -> bool:
    """Whether a type's string, or a list of fields, names objects (`O`) or strings that lie elsewhere (`T`)."""
    if isinstance(kind, str):
        return kind.lstrip("<>|=").startswith(("O", "T", "StringDType"))
    # A type with metadata is a pair.
    if isinstance(kind, tuple) and kind and isinstance(kind[0], str):
        return _has_references(kind[0])
    return any(_has_references(field[1]) for field in kind or ())
