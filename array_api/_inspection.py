"""What the namespace and its devices can do."""

from __future__ import annotations

from typing import Any

from ..dsl.ir.limits import MOST_AXES
from ..runtime.core.backend import Device
from ..runtime.creation import DeviceLike
from ..runtime.device import backend_for, devices
from ..runtime.dtypes import DType
from . import _dtypes

_STANDARD = (
    *(_dtypes.bool_, _dtypes.int8, _dtypes.int16, _dtypes.int32, _dtypes.int64),
    *(_dtypes.uint8, _dtypes.uint16, _dtypes.uint32, _dtypes.uint64),
    *(_dtypes.float32, _dtypes.float64, _dtypes.complex64, _dtypes.complex128),
)


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> Device:
        return backend_for(None).device

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        kinds = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}
        return {name: _dtypes.default(kind, backend_for(device)) for name, kind in kinds.items()}

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def dtypes(
        self, *, device: DeviceLike = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        backend = backend_for(device)
        return {
            dtype.name: dtype
            for dtype in _STANDARD
            if _dtypes.supports(backend, dtype) and (kind is None or _dtypes.isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """The standard's inspection functions."""
    return Info()
