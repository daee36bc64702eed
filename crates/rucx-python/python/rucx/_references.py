"""Finds references that a buffer's format does not show, for the native module."""

import functools
import sys
from typing import Any


def hidden_in(exporter: Any) -> bool:
    """Whether the type of a NumPy array or a ctypes object says that its items hold references."""
    if getattr(getattr(exporter, "dtype", None), "hasobject", False):
        return True
    # Some builds of Python lack ctypes, and until it is imported it has no objects.
    kind: Any = type(exporter)
    return "ctypes" in sys.modules and _in_ctype(kind)


@functools.lru_cache(maxsize=256)
def _in_ctype(kind: Any) -> bool:
    """ctypes gives a union or a packed structure the format of bytes, and leaves out a base's fields."""
    import _ctypes
    import ctypes

    if issubclass(kind, ctypes.Array):
        return _in_ctype(kind._type_)
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        return any(_in_ctype(field[1]) for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
    if issubclass(kind, ctypes._SimpleCData):
        return getattr(kind, "_type_", None) in ("O", "P", "z", "Z")
    return issubclass(kind, (ctypes._Pointer, _ctypes.CFuncPtr))
