"""Reading and making DLPack capsules.

No capsule has a deleter written in Python, since C could call it at a bad time. A capsule that gk
reads is left unconsumed and kept, so that its own destructor frees the tensor. A capsule that gk
gives out is made by NumPy, over the device's address, and its device field is then corrected.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.layout import Shape, row_major
from ..dtypes import DType

CPU, CUDA, CUDA_HOST, OPENCL, CUDA_MANAGED = 1, 2, 3, 4, 13

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_READ_ONLY, _IS_COPIED = 1, 2

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class Description:
    address: int
    dtype: DType
    shape: Shape
    strides: Shape  # bytes
    writable: bool

    def __post_init__(self) -> None:
        if not self.address and 0 not in self.shape:
            raise TypeError("this array has no memory behind it; pass a copy that has")


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor and its flags."""
    name = _name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError("__dlpack__ gave a capsule that holds no tensor, or a used one")
    managed = _Versioned.from_address(_pointer(capsule, name))
    if managed.major != 1:
        raise BufferError(f"gk reads DLPack 1, not {managed.major}")
    return managed.tensor, managed.flags


def request(exporter: Any, stream: int | None) -> object:
    try:
        return exporter.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # an exporter from before DLPack 1.0 takes no `max_version`
        return exporter.__dlpack__() if stream is None else exporter.__dlpack__(stream=stream)


def read(capsule: object) -> Description:
    tensor, flags = _open(capsule)
    try:
        if tensor.lanes != 1 or tensor.bits % 8:
            raise TypeError
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    except (KeyError, TypeError):
        code, bits = tensor.code, tensor.bits
        name = "bfloat16" if code == 4 else f"DLPack type {code} of {bits} bits"
        raise TypeError(f"gk has no type for {name}") from None
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = row_major(shape, dtype.itemsize)
    if tensor.strides and shape:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    address = tensor.data + tensor.byte_offset if tensor.data else 0
    # If the exporter made a copy, treat it as read-only, since a write would be lost.
    return Description(address, dtype, shape, strides, not flags & (_READ_ONLY | _IS_COPIED))


def make(
    view: Any, device: tuple[int, int], max_version: tuple[int, int] | None, *, copied: bool
) -> object:
    """A capsule for a NumPy array whose address lies on `device`."""
    capsule = view.__dlpack__() if max_version is None else view.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    if not view.size and device[0] != CPU:
        tensor.data = None
    if copied and (name := _name(capsule)) == b"dltensor_versioned":
        _Versioned.from_address(_pointer(capsule, name)).flags |= _IS_COPIED
    return capsule
