"""The dtypes, which are NumPy's, and how they combine, which is as in NumPy 2."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..dsl.errors import DeviceError
from ..runtime.core.array import Array
from ..runtime.core.backend import Backend
from ..runtime.dtypes import DType, natural

Number = bool | int | float | complex
Scalar = Number | np.generic

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
float16, float32, float64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
complex64, complex128 = np.dtype("c8"), np.dtype("c16")

# Sets of dtypes, as strings of NumPy's kind letters.
ANY, NUMERIC, ORDERED, REAL, BITS = "biufc", "iufc", "biuf", "iuf", "biu"
INTEGER, FLOATING, REAL_FLOATING = "iu", "fc", "f"
KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": INTEGER,
    "real floating": REAL_FLOATING,
    "complex floating": "c",
    "numeric": NUMERIC,
}
_WORDS = {"b": "bool", "i": "integer", "u": "integer", "f": "real floating", "c": "complex"}
_NUMBERS = {bool: "b", int: "i", float: "f", complex: "c"}


def require(dtype: DType, kinds: str, what: str) -> DType:
    """Returns `dtype`. TypeError unless it is of one of the `kinds`."""
    if dtype.kind not in kinds:
        *others, last = dict.fromkeys(_WORDS[kind] for kind in kinds)
        wanted = f"{', '.join(others)} or {last}" if others else last
        raise TypeError(f"{what} takes {wanted} dtypes, not {dtype}")
    return dtype


def as_dtype(dtype: Any, what: str) -> DType:
    if dtype is None or isinstance(dtype, Array):
        raise TypeError(f"{what} takes a dtype, not {type(dtype).__name__}")
    return require(natural(dtype), ANY, what)


def supports(backend: Backend, dtype: DType) -> bool:
    return backend.target.f64 or dtype not in (float64, complex128)


def supported(backend: Backend, dtype: DType) -> DType:
    if not supports(backend, dtype):
        raise DeviceError(
            f"{backend.spec} has no double precision, so it cannot compute {dtype}; "
            "if that dtype comes from promotion, convert the operands with astype"
        )
    return dtype


def default(kind: str, backend: Backend | None = None) -> DType:
    """The dtype for Python numbers of a kind."""
    double = backend is None or backend.target.f64
    real, pair = (float64, complex128) if double else (float32, complex64)
    return {"b": bool_, "i": int64, "u": uint64, "f": real, "c": pair}[kind]


def floating(dtype: DType, backend: Backend | None = None) -> DType:
    """The dtype, or for integers and bools the default float."""
    return default("f", backend) if dtype.kind in BITS else dtype


def working(dtype: DType) -> DType:
    """The dtype to accumulate in. float16 overflows too soon for a count or a running sum."""
    return float32 if dtype == float16 else dtype


def part(dtype: DType) -> DType:
    """The dtype, or for a complex one that of its real part."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def number(value: Any, what: str) -> Number:
    """The value as a Python number."""
    if type(value) in _NUMBERS:
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    for kind in _NUMBERS:
        if isinstance(value, kind):
            return kind(value)  # type: ignore[no-any-return]
    raise TypeError(f"{what} takes a gk.Array or a number, not {type(value).__name__}")


def scalar(value: Any, what: str) -> Scalar:
    """A Python number, which adapts to an array's dtype, or a NumPy scalar, which has its own."""
    if isinstance(value, np.number | np.bool_):
        as_dtype(value.dtype, what)
        return value
    return number(value, what)


def kind_of(value: Number) -> str:
    return _NUMBERS[type(value)]


def _typed(operands: Sequence[Any]) -> list[Any]:
    """Replaces each operand with its dtype. Python's numbers have none, and stay as they are."""
    return [
        x if type(x) in _NUMBERS else require(getattr(x, "dtype", x), ANY, "promotion")
        for x in operands
    ]


def _on_device(dtype: DType, typed: Sequence[Any], backend: Backend | None) -> DType:
    """Narrows a promoted dtype for a device without f64, if no operand has a float dtype itself."""
    if backend is None or supports(backend, dtype):
        return dtype
    given = np.result_type(bool_, *(x for x in typed if type(x) not in _NUMBERS))
    return default(dtype.kind, backend) if given.kind in BITS else dtype


def common(*operands: Array | DType | Scalar, backend: Backend | None = None) -> DType:
    """The dtype that arrays, dtypes and scalars promote to."""
    typed = _typed(operands)
    # Only the class of a Python number matters, so its zero stands in for it.
    dtype = np.result_type(bool_, *(type(x)() if type(x) in _NUMBERS else x for x in typed))
    return _on_device(dtype, typed, backend)


def loop(ufunc: np.ufunc, operands: Sequence[Array | Scalar], backend: Backend) -> list[DType]:
    """The dtype to which NumPy's function converts each operand. TypeError if it has none."""
    typed = _typed(operands)
    weak: dict[type, Any] = {bool: bool_, int: int, float: float, complex: complex}
    *found, _ = ufunc.resolve_dtypes((*(weak.get(type(x), x) for x in typed), None))
    return [_on_device(natural(dtype), typed, backend) for dtype in found]


def require_exact(backend: Backend, dtype: DType, operands: Sequence[Any]) -> None:
    """Raises DeviceError if a device without f64 would compare wide integers as rounded float32."""
    for x in operands:
        if isinstance(x, Array) and dtype.kind in FLOATING:
            supported(backend, np.promote_types(x.dtype, dtype))


def _fitted(low: int, high: int, dtype: DType, value: Any) -> int:
    whole = int(value)
    if not low <= whole <= high:
        shown = whole if whole.bit_length() < 256 else "a huge integer"
        raise OverflowError(f"{shown} does not fit {dtype} ({low} to {high})")
    return whole


@lru_cache(maxsize=32)
def converter(dtype: DType) -> Callable[[Any], Number]:
    """A function that converts a number to what a kernel takes for `dtype`. Integers must fit."""
    if dtype.kind in INTEGER:
        return partial(_fitted, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), dtype)
    return next(python for python, kind in _NUMBERS.items() if kind == dtype.kind)


def _dtype_of(x: Any, what: str) -> DType:
    return require(x.dtype, ANY, what) if isinstance(x, Array) else as_dtype(x, what)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these arrays, dtypes and numbers promote to."""
    numbers = (*_NUMBERS, np.number, np.bool_)
    operands = [
        scalar(x, "result_type") if isinstance(x, numbers) else _dtype_of(x, "result_type")
        for x in arrays_and_dtypes
    ]
    if all(type(x) in _NUMBERS for x in operands):
        raise ValueError("result_type needs at least one array or dtype")
    backends = (x.layout.backend for x in arrays_and_dtypes if isinstance(x, Array))
    return common(*operands, backend=next(backends, None))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion leads from one dtype to the other."""
    return bool(np.can_cast(_dtype_of(from_, "can_cast"), as_dtype(to, "can_cast")))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is of a kind: a dtype, a name such as "real floating", or a tuple of them."""
    found = np.dtype(dtype)
    if isinstance(kind, tuple):
        return any([isdtype(found, item) for item in kind])  # noqa: C419, so that all are checked
    if not isinstance(kind, str):
        return bool(found == as_dtype(kind, "isdtype"))
    if kind not in KINDS:
        raise ValueError(f"{kind!r} is no kind of dtype; the kinds are {', '.join(KINDS)}")
    return found.kind in KINDS[kind]


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of a complex one's parts."""
    info = np.finfo(require(_dtype_of(type, "finfo"), FLOATING, "finfo"))
    eps, high, low, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, high, low, tiny, info.dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    info = np.iinfo(require(_dtype_of(type, "iinfo"), INTEGER, "iinfo"))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)
