"""Views of PyTorch's and CuPy's arrays for one kernel call, made from the arrays' own attributes.

DLPack and the CUDA array interface take many times as long as a launch. These views cover only the
plain cases. For any other they give their argument back, and exchange.py views it or refuses it.

Allocators reuse addresses, so a device view's layout and block are kept for the next array in the
same place. The block therefore owns nothing. The view's `lease` does: it is a tuple of the
library's object for the allocation, and the array.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ...dsl.types import SCALARS
from ..core.array import Array
from ..core.layout import Layout, Shape, at_address, intern
from ..core.memory import Block
from ..core.pytorch import Borrowed
from ..device import backend_for
from ..dtypes import DType

# The function that views arrays of each class. A subclass is not listed, since it may give other
# meanings to the attributes.
views: dict[type, Callable[[Any], Any]] = {}

_TORCH_DTYPES = {f"torch.{scalar.dtype.name}": scalar.dtype for scalar in SCALARS.values()}

_over = Array.over
Place = tuple[Layout, Block]


def _place(
    library: str, ordinal: int, address: int, dtype: DType, shape: Shape, strides: Shape
) -> Place | None:
    if not address or 0 in shape:
        return None
    backend: Any = backend_for(f"cuda:{ordinal}")
    layout = intern(backend, dtype, shape, strides, address % 16, True)
    block = Block(None, address + layout.low, layout.high - layout.low)
    block.peer = backend.peers[library]
    return layout, block


@lru_cache(maxsize=1024)
def _tensor_fields(kind: object, shape: Shape, steps: Shape) -> tuple[DType, Shape, Shape] | None:
    """A tensor's dtype, shape and strides as NumPy has them."""
    if (dtype := _TORCH_DTYPES.get(str(kind))) is None:
        return None
    return dtype, tuple(shape), tuple([step * dtype.itemsize for step in steps])


@lru_cache(maxsize=4096)
def _tensor_place(
    ordinal: int, address: int, kind: object, shape: Shape, steps: Shape
) -> Place | None:
    fields = _tensor_fields(kind, shape, steps)
    return _place("torch", ordinal, address, *fields) if fields else None


@lru_cache(maxsize=4096)
def _cupy_place(
    ordinal: int, address: int, dtype: DType, shape: Shape, strides: Shape
) -> Place | None:
    plain = dtype.kind in "biufc" and dtype.isnative
    return _place("cupy", ordinal, address, dtype, shape, strides) if plain else None


def _tensor(tensor: Any) -> Any:
    # `pytorch.is_plain` is written out, to save its call.
    kind = tensor.dtype
    if tensor.is_neg() or (kind.is_complex and tensor.is_conj()) or tensor._is_zerotensor():
        return tensor
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        shape, steps = tensor.shape, tensor.stride()
    except RuntimeError:  # it is sparse or nested, or stands for a value that is being traced
        return tensor
    if tensor.is_cuda:
        place = _tensor_place(tensor.get_device(), address, kind, shape, steps)
        return _over(place[0], place[1], address, (storage, tensor)) if place else tensor
    fields = _tensor_fields(kind, shape, steps) if address and tensor.is_cpu else None
    return at_address(address, *fields, Borrowed(storage, tensor)) if fields else tensor


def _cupy(array: Any) -> Any:
    data = array.data
    address = data.ptr
    place = _cupy_place(data.device_id, address, array.dtype, array.shape, array.strides)
    return _over(place[0], place[1], address, (data.mem, array)) if place else array


@lru_cache(maxsize=64)
def _meet(kind: type) -> None:
    """Lists a class if it is one of the plain ones. gk never imports their libraries itself."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        views[kind] = _tensor
    elif cupy and kind is cupy.ndarray:
        views[kind] = _cupy


def view(obj: Any) -> Any:
    """A `gk.Array` or a NumPy array over `obj` that serves for one call, or else `obj` itself."""
    kind: type = type(obj)
    _meet(kind)
    return views[kind](obj) if kind in views else obj
